//! A run that was recorded as it ran out of memory, replayed by the program.
#![cfg(test)]

use std::fs;
use std::process::Command;

use millpond::trace::Recorder;
use millpond::{Allocator, NullDevice, Policy, Pool, Request, Stream};

const MIB: u64 = 1 << 20;

#[test]
fn a_replay_keeps_the_streams_and_names_the_event_that_ran_out_of_memory() {
    let folder = tempfile::tempdir().unwrap();
    let device = NullDevice::builder().manual_fences().build().unwrap();
    let pool = Pool::builder(device).policy(Policy::BestFit).build().unwrap();
    let recorder = Recorder::to_file(pool, folder.path().join("run.csv")).unwrap();
    recorder.set_limit(Some(64 * MIB)).unwrap();
    let streams = [Stream::DEFAULT, recorder.backend().create_stream().unwrap()];
    for stream in streams.into_iter().cycle().take(28) {
        let block = recorder.allocate(&Request::new(4 * MIB).stream(stream)).unwrap();
        recorder.deallocate(block).unwrap();
    }
    recorder.allocate(&Request::new(65 * MIB).stream(streams[1])).unwrap_err();

    let replay = |more: &[&str]| {
        let mut replay = Command::new(env!("CARGO_BIN_EXE_millpond"));
        replay.args(["replay", "run.csv", "--pool", "best-fit"]).args(more);
        replay.current_dir(&folder).output().unwrap()
    };
    let run = replay(&[]);
    let err = String::from_utf8(run.stderr).unwrap();
    assert!(run.status.code() == Some(3) && err.contains("event 57 "), "{err}");

    // A stream takes its own freed bytes again, but not those that the other may still be using.
    assert!(replay(&["--limit", "1GiB", "--placements", "p.csv"]).status.success());
    let placements = fs::read_to_string(folder.path().join("p.csv")).unwrap();
    let places: Vec<_> = placements.lines().skip(1).map(|l| l.split_once(',').unwrap().1).collect();
    assert_ne!(places[0], places[1]);
    assert_eq!(places, places[..2].repeat(14));
}
