//! The memory that a trace needs if its streams never wait for each other.

use std::collections::HashMap;
use std::mem;

use crate::Trace;
use crate::trace::Op;

impl Trace {
    /// The fewest bytes in which a pool can run the trace, if it adds no wait and no dependency
    /// between streams. It takes the device to be as late as the trace allows, as a replay does.
    ///
    /// - A stream *finishes* at a [`Sync`](crate::Event::Sync) of it, at a step and at a trim.
    /// - Freed bytes serve their own stream at once, and any other after their own has finished.
    /// - Those of a block that was [used](crate::Event::Use) on other streams serve nobody until
    ///   each of those has finished after the free.
    ///
    /// With no syncs this is the sum of each stream's peak within the worst step, plus what uses
    /// hold back. With one stream it is [`peak_live`](Self::peak_live). Sizes are not rounded, and
    /// failed requests are left out.
    pub fn floor(&self) -> u64 {
        let mut tally = Tally::default();
        let mut marks = vec![Vec::new(); self.slots];
        let mut floor = 0;
        for row in &self.rows {
            let (stream, size) = (self.stream_of(row), u128::from(row.size));
            match row.op {
                Op::Alloc => tally.take(stream, size),
                Op::Use => marks[row.slot as usize].push(stream),
                Op::Free => tally.free(stream, size, mem::take(&mut marks[row.slot as usize])),
                Op::Sync => tally.finish(stream),
                op if op.finishes_all() => tally.finish_all(),
                _ => {}
            }
            floor = floor.max(tally.held);
        }
        floor.try_into().unwrap_or(u64::MAX)
    }
}

#[derive(Default)]
struct Share {
    /// Freed bytes that only this stream may take again, since it may still be at work on them.
    spare: u128,
    /// The deferred frees that wait for this stream, by index.
    holds_back: Vec<usize>,
}

/// A freed block that other streams may still use.
struct Deferred {
    stream: usize,
    size: u128,
    /// How many of them have not finished since.
    others: usize,
    /// Whether its own stream has not.
    is_in_use_at_home: bool,
}

#[derive(Default)]
struct Tally {
    /// Of the streams that have work which memory waits for.
    shares: HashMap<usize, Share>,
    deferred: Vec<Deferred>,
    live: u128,
    /// What is live, deferred or spare.
    held: u128,
}

impl Tally {
    fn take(&mut self, stream: usize, size: u128) {
        let spare = &mut self.shares.entry(stream).or_default().spare;
        let reused = size.min(*spare);
        *spare -= reused;
        self.live += size;
        self.held += size - reused;
    }

    fn free(&mut self, stream: usize, size: u128, mut others: Vec<usize>) {
        self.live -= size;
        others.retain(|&other| other != stream);
        if others.is_empty() {
            self.shares.entry(stream).or_default().spare += size;
            return;
        }
        let index = self.deferred.len();
        self.deferred.push(Deferred {
            stream,
            size,
            others: others.len(),
            is_in_use_at_home: true,
        });
        for user in others.into_iter().chain([stream]) {
            self.shares.entry(user).or_default().holds_back.push(index);
        }
    }

    fn finish(&mut self, stream: usize) {
        let Some(share) = self.shares.remove(&stream) else { return };
        self.held -= share.spare;
        for index in share.holds_back {
            let block = &mut self.deferred[index];
            if block.stream == stream {
                block.is_in_use_at_home = false;
                continue;
            }
            block.others -= 1;
            if block.others == 0 && block.is_in_use_at_home {
                self.shares.entry(block.stream).or_default().spare += block.size;
            } else if block.others == 0 {
                self.held -= block.size;
            }
        }
    }

    fn finish_all(&mut self) {
        *self = Self { live: self.live, held: self.live, ..Self::default() };
    }
}
