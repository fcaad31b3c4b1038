//! Traces as releases wrote them. These files must open for good, so never change one: add another.

use millpond_alloc_trace::{Demand, Event, Trace};

const FULL: &[u8] = include_bytes!("fixtures/release-0.1.csv");
const GZIPPED: &[u8] = include_bytes!("fixtures/release-0.1.csv.gz");
/// With none of the optional columns.
const PLAIN: &[u8] = include_bytes!("fixtures/release-0.1-plain.csv");

fn demand(size: u64, stream: u64, label: &str, align: Option<u64>) -> Demand<'_> {
    let mut demand = Demand::new(size);
    (demand.stream, demand.label, demand.align) = (stream, Some(label), align);
    demand
}

#[test]
fn every_op_and_column_of_0_1_keeps_its_meaning() {
    let mut weights = demand(4096, 0, "weights", Some(256));
    weights.long_lived = true;
    let events = [
        Event::Limit(Some(1 << 20)),
        Event::alloc(0, weights),
        Event::alloc(1, Demand::new(0)),
        Event::Step,
        Event::alloc(u64::MAX, demand(1000, 7, "größe, \"a\"\nb", None)),
        Event::use_on(u64::MAX, 0),
        Event::Fail(demand(2 << 20, 7, "=logits", Some(64))),
        Event::free(1),
        Event::alloc(1, demand(8, 0, "'-x", None)),
        Event::Limit(None),
        Event::free(u64::MAX),
    ];
    for file in [FULL, GZIPPED] {
        let trace = Trace::read(file, "0.1").unwrap();
        assert_eq!(trace.events().collect::<Vec<_>>(), events);
        assert!(trace.warnings().is_empty(), "{:?}", trace.warnings());
    }
}

#[test]
fn a_trace_of_0_1_needs_no_optional_column() {
    let events = [Event::alloc(7, Demand::new(1024)), Event::use_on(7, 1), Event::free(7)];
    assert_eq!(Trace::read(PLAIN, "0.1").unwrap().events().collect::<Vec<_>>(), events);
}

#[test]
fn traces_of_0_1_are_written_the_same() {
    for file in [FULL, PLAIN] {
        let mut written = Vec::new();
        Trace::read(file, "0.1").unwrap().write_csv(&mut written).unwrap();
        assert_eq!(str::from_utf8(&written), str::from_utf8(file));
    }
}
