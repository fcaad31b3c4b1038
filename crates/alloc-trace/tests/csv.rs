//! The CSV format: what is read, what is refused, and that writing loses nothing.

use std::io::{self, Read, Write};

use flate2::{Compression, write::GzEncoder};
use millpond_alloc_trace::{Demand, Event, InvalidEvent, ReadError, Trace, TraceBuilder};

const CLEAN: &str = "op,id,size,stream\nalloc,7,1024,0\nuse,7,,1\nstep,,,\nlimit,,4096,\n\
                     fail,,8192,2\nlimit,,,\nsync,,,2\nsync,,,\ntrim,,,\nfree,7,,\n";

fn read(bytes: impl AsRef<[u8]>) -> Result<Trace, ReadError> {
    Trace::read(bytes.as_ref(), "t.csv")
}

fn as_csv(trace: &Trace) -> io::Result<String> {
    let mut bytes = Vec::new();
    trace.write_csv(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn gzip(text: &str) -> io::Result<Vec<u8>> {
    let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
    packed.write_all(text.as_bytes())?;
    packed.finish()
}

fn each_line(change: impl Fn(&str) -> String) -> Vec<u8> {
    CLEAN.lines().flat_map(|line| (change(line) + "\n").into_bytes()).collect()
}

#[test]
fn only_requests_frees_and_uses_count_as_events() {
    let trace = read(CLEAN).unwrap();
    assert_eq!((trace.event_count(), trace.step_count(), trace.peak_live()), (4, 1, 1024));
}

#[test]
fn files_as_people_save_them_read_like_the_clean_one() {
    let utf16 = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let (head, tail) = CLEAN.split_at(30);
    let variants: Vec<(&str, Vec<u8>)> = vec![
        ("clean", CLEAN.into()),
        ("gzip", gzip(CLEAN).unwrap()),
        ("two gzip members", [gzip(head).unwrap(), gzip(tail).unwrap()].concat()),
        ("byte-order mark", format!("\u{feff}{CLEAN}").into()),
        ("UTF-16", utf16),
        ("CRLF", CLEAN.replace('\n', "\r\n").into()),
        ("CR", CLEAN.replace('\n', "\r").into()),
        ("no last break", CLEAN.trim_end().into()),
        ("semicolons", CLEAN.replace(',', ";").into()),
        ("tabs", CLEAN.replace(',', "\t").into()),
        ("upper case", CLEAN.to_uppercase().into()),
        ("spaces", CLEAN.replace(',', " , ").into()),
        ("blank rows", CLEAN.replace('\n', "\n\n,,,\n").into()),
        ("comments", CLEAN.replace('\n', "\n# a, b\n").into()),
        ("title", format!("Run 4, \"final\n\n{CLEAN}").into()),
        ("data frame floats", CLEAN.replace("1024", "1024.0").into()),
        ("exponents that hide no digit", CLEAN.replace("1024", "1.0240E+03").into()),
        ("hexadecimal ids", CLEAN.replace(",7,", ",0x7,").into()),
        ("short rows", each_line(|line| line.trim_end_matches(',').into())),
        ("quotes", each_line(|line| format!("\"{}\"", line.replace(',', "\",\"")))),
        ("reordered", each_line(|line| line.rsplit(',').collect::<Vec<_>>().join(","))),
        ("extra column", each_line(|line| format!("\"a, b\",{line}"))),
    ];
    for (name, bytes) in variants {
        let trace = read(bytes).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!(as_csv(&trace).unwrap(), CLEAN, "{name}");
    }
}

#[test]
fn a_bad_row_is_refused_with_its_line_and_cause() {
    let cases = [
        ("grow,1,8,0", "unknown op `grow`"),
        ("free,2,,", "id 2 is not live"),
        ("use,2,,1", "id 2 is not live"),
        ("use,1,,", "stream is missing"),
        ("alloc,1,8,0", "id 1 is repeated"),
        ("alloc,2,,0", "size is missing"),
        ("alloc,2,-8,0", "is negative"),
        ("alloc,2,big,0", "not a whole number"),
        ("alloc,2,\"1,024\",0", "ambiguous"),
        ("alloc,2,1.000,0", "ambiguous"),
        ("alloc,2,1.5E+09,0", "ambiguous"),
        ("alloc,2,1.04858E+06,0", "ambiguous"),
        ("alloc,2,1.0245E+03,0", "ambiguous"),
        ("alloc,2,1,024,0", "5 cells"),
        ("alloc,2,18446744073709551616,0", "64 bits"),
        ("alloc,2,18446744073709551615,0", "live bytes beyond 64 bits"),
        ("limit,4096,,", "size column"),
        ("sync,3,,", "stream column"),
        ("sync,,3,", "stream column"),
        ("step,,,\"oops", "never closed"),
    ];
    for (row, cause) in cases {
        for ending in ["\n", "\r\n", "\r"] {
            let text = format!("title\nop,id,size,stream\nalloc,1,8,0\n\n{row}\nstep,,,\n");
            let error = read(text.replace('\n', ending)).unwrap_err().to_string();
            assert!(
                error.starts_with("t.csv: line 5: ") && error.contains(cause),
                "{row}: {error}"
            );
        }
    }
}

#[test]
fn a_bad_file_is_refused_with_its_cause() {
    let packed = gzip(CLEAN).unwrap();
    let mut damaged = packed.clone();
    damaged[packed.len() - 6] ^= 1;
    let cases: [(&[u8], &str); 9] = [
        (b"", "empty"),
        (b"alloc,1,8,0\n", "no header"),
        (b"op,id,bytes\n", "no `size` column"),
        (b"op,id,size,Size\n", "`size` twice"),
        (b"PK\x03\x04", "zip archive"),
        (b"op,id,size,align\nalloc,1,8,48\n", "power of two"),
        (b"op,id,size,long_lived\nalloc,1,8,maybe\n", "neither true nor false"),
        (&packed[..packed.len() - 12], "cut off"),
        (&damaged, "damaged"),
    ];
    for (bytes, cause) in cases {
        let error = read(bytes).unwrap_err();
        assert!(error.cause.contains(cause), "{cause}: {error}");
    }
}

#[test]
fn an_endless_row_is_refused() {
    for start in ["", CLEAN] {
        let error = Trace::read(start.as_bytes().chain(io::repeat(b'9')), "t.csv").unwrap_err();
        assert!(error.cause.contains("limit of 1 MiB"), "{error}");
    }
}

#[test]
fn a_stream_beyond_the_limit_is_refused() {
    let mut builder = TraceBuilder::new();
    builder.push(Event::alloc(0, Demand::new(1))).unwrap();
    let limit = 4096;
    (0..limit).for_each(|stream| builder.push(Event::use_on(0, stream)).unwrap());
    let beyond = builder.push(Event::use_on(0, limit));
    assert_eq!(beyond, Err(InvalidEvent::TooManyStreams));
}

#[test]
fn random_traces_survive_saving_and_opening() {
    let labels = [
        None,
        Some("kv"),
        Some("a,\"b\";\nc"),
        Some("#größe"),
        Some("=1+1"),
        Some("'=x"),
        Some("'a"),
        Some("\t@b"),
    ];
    for seed in 0..20 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut events, mut live) = (Vec::new(), Vec::new());
        for _ in 0..300 {
            let mut demand = Demand::new(rng.u64(..1 << 40));
            demand.stream = rng.u64(..3) << 40;
            demand.label = labels[rng.usize(..labels.len())];
            demand.align = rng.bool().then(|| 1 << rng.u32(..20));
            demand.long_lived = rng.bool();
            let id = rng.u64(..30);
            events.push(match (rng.u8(..8), live.iter().position(|&other| other == id)) {
                (0, _) => Event::Step,
                (1, _) => match rng.u8(..3) {
                    0 => Event::Limit(rng.bool().then_some(demand.size)),
                    1 => Event::Sync(rng.bool().then_some(demand.stream)),
                    _ => Event::Trim,
                },
                (2, _) => Event::Fail(demand),
                (3, Some(_)) => Event::use_on(id, demand.stream),
                (_, Some(at)) => Event::free(live.swap_remove(at)),
                (_, None) => {
                    live.push(id);
                    Event::alloc(id, demand)
                }
            });
        }
        let mut builder = TraceBuilder::new();
        events.iter().for_each(|&event| builder.push(event).unwrap());
        let end = if seed % 2 == 0 { "csv" } else { "csv.gz" };
        let path = format!("{}/round-trip.{end}", env!("CARGO_TARGET_TMPDIR"));
        builder.finish().save(&path).unwrap();
        assert_eq!(std::fs::read(&path).unwrap().starts_with(b"op,"), end == "csv");
        assert_eq!(Trace::open(&path).unwrap().events().collect::<Vec<_>>(), events, "seed {seed}");
    }
}
