//! Where in a trace its streams turn busy. It is worked out beforehand, to keep it off the clock.

use crate::Trace;
use crate::trace::Op;

/// From this row on, the stream with this index has work queued.
#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    pub(super) row: usize,
    pub(super) stream: usize,
}

/// A trace has no kernels, and one may touch a block until its free. So a free counts as work too,
/// on each of the block's streams.
pub(super) fn starts(trace: &Trace) -> Vec<Work> {
    let mut starts = Vec::new();
    // A stream is busy if it has the number of this round; a round ends when all streams finish.
    let (mut round, mut busy_in) = (1, vec![0; trace.streams.len()]);
    let mut marks = vec![Vec::new(); trace.slots];
    for (index, row) in trace.rows.iter().enumerate() {
        let stream = trace.stream_of(row);
        let mut start = |stream: usize| {
            if std::mem::replace(&mut busy_in[stream], round) != round {
                starts.push(Work { row: index, stream });
            }
        };
        if row.op.is_event() {
            start(stream);
        }
        match row.op {
            Op::Use => marks[row.slot as usize].push(stream),
            Op::Free => marks[row.slot as usize].drain(..).for_each(start),
            Op::Sync => busy_in[stream] = 0,
            op if op.finishes_all() => round += 1,
            _ => {}
        }
    }
    starts
}
