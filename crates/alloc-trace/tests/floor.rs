//! The least memory that a trace needs when its streams do not wait for each other.
#![cfg(test)]

use millpond_alloc_trace::Trace;

#[track_caller]
fn check(rows: &str, floor: u64) {
    let text = format!("op,id,size,stream\n{}\n", rows.replace(' ', "\n"));
    assert_eq!(Trace::read(text.as_bytes(), "t.csv").unwrap().floor(), floor);
}

#[test]
fn one_stream_needs_its_peak() {
    check("alloc,1,5 alloc,2,7 use,2,,0 free,2 alloc,3,4 fail,,99 step alloc,4,2", 12);
}

#[test]
fn streams_share_only_what_a_finished_stream_has_freed() {
    let turns = |between: &str| format!("alloc,1,10,1 free,1 {between} alloc,2,7,2");
    for between in ["sync,,,1", "sync", "step", "trim"] {
        check(&turns(between), 10);
    }
    check(&turns("sync,,,2"), 17);
    check("alloc,1,10,1 sync,,,1 free,1 alloc,2,7,2", 17);
}

#[test]
fn a_used_block_serves_nobody_until_its_other_streams_finish() {
    let after = |rows: &str| format!("alloc,1,10,0 use,1,,1 use,1,,2 use,1,,1 sync free,1 {rows}");
    check(&after("sync,,,0 sync,,,1 alloc,2,7,0"), 17);
    check(&after("sync,,,1 sync,,,2 alloc,2,7,0"), 10);
    check(&after("sync,,,1 sync,,,2 alloc,2,7,1"), 17);
    check(&after("sync,,,1 sync,,,2 sync,,,0 alloc,2,7,1"), 10);
    check(&after("sync,,,0 sync,,,1 sync,,,2 alloc,2,7,1"), 10);
    check(&after("step alloc,2,7,1"), 10);
}

#[test]
fn a_floor_beyond_64_bits_saturates() {
    check(&format!("alloc,1,{0},1 free,1 alloc,2,{0},2", u64::MAX), u64::MAX);
}
