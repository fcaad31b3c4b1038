//! The limits of every reader, with an allowance small enough to be reached quickly.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};

use super::budget::Room;
use super::*;
use crate::PackingProblem;

const ALLOWANCE: u64 = 1 << 20;
const TRACE: &[u8] = b"op,id,size\n";
const RMM: &[u8] = b"Thread,Time,Action,Pointer,Size,Stream\n";
const PROBLEM: &[u8] = b"id,lower,upper,size\n";
const PROFILE: &[u8] = b"{\"traceEvents\":[";
const PICKLE: &[u8] = b"\x80\x04]";

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = GzEncoder::new(Vec::new(), Compression::default());
    packed.write_all(bytes).unwrap();
    packed.finish().unwrap()
}

/// `start`, and then `unit` for about `bytes`, gzipped.
fn packed(start: &[u8], unit: &[u8], bytes: usize) -> Vec<u8> {
    let member = unit.repeat((256 << 10) / unit.len());
    [gzip(start), gzip(&member).repeat(bytes / member.len())].concat()
}

/// Reads `file` with the reader for files that begin with `start`.
fn read(start: &[u8], file: &[u8]) -> Result<(), String> {
    let budget = &Budget::with_allowance(ALLOWANCE);
    let read = if start == PROBLEM {
        PackingProblem::read_within(file, budget).map(drop)
    } else {
        read_any(file, budget, Wanted { name: None, all: false }).map(drop)
    };
    read.map_err(|fault| fault.in_file("t").cause)
}

#[track_caller]
fn assert_refused(start: &[u8], file: &[u8], cause: &str) {
    let error = read(start, file).unwrap_err();
    assert!(error.contains(cause), "{}: {error}", start.escape_ascii());
}

#[test]
fn a_small_gzip_cannot_take_much_memory_in_any_reader() {
    let long_id = [&[b'x'; 100_000][..], b",0,1,8\n"].concat();
    for (start, unit) in [
        (TRACE, &b"step\n"[..]),
        (TRACE, b"alloc,1,8\nfree,1\n"),
        (RMM, b"1,,allocate,8,8\n1,,free,8,8\n"),
        (PROBLEM, b"a,0,1,8\n"),
        (PROBLEM, &long_id),
        (PICKLE, b"]0"),
    ] {
        let cause =
            "limit of 1 MiB in memory, plus 256 times its own size; if you trust it, unpack";
        assert_refused(start, &packed(start, unit, 8 << 20), cause);
    }
}

#[test]
fn a_trace_that_is_refused_while_gzipped_opens_once_unpacked() {
    let file = [TRACE, &b"step\n".repeat(200_000)].concat();
    assert_refused(TRACE, &gzip(&file), "unpack it first");
    assert_eq!(read(TRACE, &file), Ok(()));
}

#[test]
fn a_gzipped_trace_of_a_real_run_may_pass_the_allowance() {
    let mut rng = fastrand::Rng::with_seed(1);
    let rows: String =
        (0..80_000).map(|id| format!("alloc,{id},{}\nfree,{id}\n", 512 << rng.u8(..8))).collect();
    assert_eq!(read(TRACE, &gzip(&[TRACE, rows.as_bytes()].concat())), Ok(()));
}

#[test]
fn content_that_tells_nothing_is_refused_in_any_reader_gzipped_or_not() {
    let rows = [&b",,,\n"[..], b" \n", b"# note\n"];
    let tables = [TRACE, RMM, PROBLEM].into_iter().flat_map(|start| rows.map(|row| (start, row)));
    for (start, unit) in tables.chain([
        (RMM, &b"1,t,allocate,0,0,0\n"[..]),
        (PROFILE, b" "),
        (PROFILE, b"{},"),
        (PICKLE, b"N0"),
        (PICKLE, b"(e"),
        (PICKLE, b"."),
    ]) {
        let plain = [start, &unit.repeat((4 << 20) / unit.len())].concat();
        for file in [plain, packed(start, unit, 4 << 20)] {
            assert_refused(start, &file, "limit of about 1 MiB of blank rows");
        }
    }
}

#[test]
fn empty_gzip_members_are_refused() {
    let file = [gzip(TRACE), gzip(b"").repeat(10_000)].concat();
    assert_refused(TRACE, &file, "limit of about 1 MiB of blank rows");
}

#[test]
fn a_small_gzip_of_padded_rows_is_refused() {
    for padding in [b' ', b','] {
        let row = [&b"step"[..], &[padding; 10_000], b"\n"].concat();
        assert_refused(TRACE, &packed(TRACE, &row, 16 << 20), "limit of 4 MiB of text");
    }
}

#[test]
fn a_small_gzip_of_countless_calls_is_refused() {
    let file = packed(PROFILE, br#"{"cat":"cpu_op","ts":1,"dur":1},"#, 8 << 20);
    assert_refused(PROFILE, &file, "times its own size");
}

#[test]
fn the_search_for_a_header_ends_after_a_mebibyte() {
    let title = [&[b'x'; 600_000][..], b"\n"].concat();
    let error = Trace::read(&[&title, &title, TRACE].concat()[..], "t").unwrap_err();
    assert!(error.cause.contains("no header found within the limit"), "{error}");
}

#[test]
fn no_file_however_large_passes_the_fixed_limits() {
    let budget = Budget::new();
    budget.supply(768 << 20, false).unwrap();
    for _ in 0..16 {
        budget.keep(384 << 20).unwrap();
        (0..8).for_each(|_| budget.unpack(128 << 20).and_then(|()| budget.keep(0)).unwrap());
    }
    assert!(budget.keep(1 << 20).unwrap_err().to_string().contains("limit of 6 GiB"));
    assert!(budget.unpack(1).unwrap_err().to_string().contains("limit of 16 GiB"));

    // A larger file may take more, up to a bound of its own.
    let budget = Budget::new();
    (0..8).for_each(|_| budget.supply(1 << 30, false).unwrap());
    (0..32).for_each(|_| budget.keep(1 << 30).unwrap());
    assert!(budget.keep(1 << 20).unwrap_err().to_string().contains("limit of 32 GiB"));
}

#[test]
fn memory_that_the_system_refuses_is_an_error() {
    let error = Vec::<u64>::new().make_room(usize::MAX).unwrap_err();
    assert!(error.to_string().contains("limit on this process's memory"));
}
