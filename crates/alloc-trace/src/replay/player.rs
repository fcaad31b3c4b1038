//! The loop that turns rows into calls. It is timed with the allocator, so it does next to nothing:
//! requests are made beforehand, and a block is found by its slot.

use std::ops::Range;
use std::slice;

use millpond_alloc_core::{Allocator, Block, Error, NullDevice, Request, Result, Stream};

use super::watch::{Unwatched, Watch};
use super::work::{self, Work};
use crate::Trace;
use crate::trace::{Op, Row};

pub(super) struct Player<'a> {
    trace: &'a Trace,
    allocator: &'a dyn Allocator,
    null: Option<&'a NullDevice>,
    /// One for each of the trace's styles; only the size changes.
    requests: Vec<Request>,
    slots: Vec<Option<Block>>,
    /// The device's stream for each of the trace's.
    streams: Vec<Stream>,
    /// Where a null device is told of work. A real one is as busy as it is.
    work: Vec<Work>,
    /// Overrides the limits in the trace.
    fixed_limit: Option<u64>,
    own_limit: Option<u64>,
    limit_changed: bool,
}

impl<'a> Player<'a> {
    pub(super) fn new(
        trace: &'a Trace,
        allocator: &'a dyn Allocator,
        null: Option<&'a NullDevice>,
        fixed_limit: Option<u64>,
    ) -> Result<Self> {
        let mut player = Self {
            trace,
            allocator,
            null,
            requests: Vec::with_capacity(trace.styles.len()),
            slots: (0..trace.slots).map(|_| None).collect(),
            streams: vec![Stream::DEFAULT],
            work: null.map_or(Vec::new(), |_| work::starts(trace)),
            fixed_limit,
            own_limit: allocator.stats().limit,
            limit_changed: false,
        };
        for _ in 1..trace.streams.len() {
            player.streams.push(allocator.backend().create_stream()?);
        }
        for style in &trace.styles {
            let mut request = Request::new(0).stream(player.streams[style.stream]);
            request.align = style.align.unwrap_or(request.align);
            request.label = style.label.map(|label| trace.labels[label].clone().into());
            request.long_lived = style.long_lived;
            player.requests.push(request);
        }
        Ok(player)
    }

    pub(super) fn stats(&self) -> millpond_alloc_core::Stats {
        self.allocator.stats()
    }

    /// Begins a pass, with idle streams and the first limit.
    pub(super) fn start(&mut self) -> Result<()> {
        self.finish_streams();
        if self.fixed_limit.is_some() || self.limit_changed {
            self.set_limit(self.fixed_limit.or(self.own_limit))?;
        }
        Ok(())
    }

    /// Plays these rows of the trace. An error comes with the index of its row.
    pub(super) fn play(
        &mut self,
        mut rows: Range<usize>,
        watch: &mut impl Watch,
    ) -> Result<(), (usize, Error)> {
        let mut next = self.work.partition_point(|work| work.row < rows.start);
        while let Some(&Work { row, stream }) = self.work.get(next).filter(|w| w.row < rows.end) {
            self.play_run(rows.start..row, watch)?;
            if let Some(null) = self.null {
                null.queue_work(self.streams[stream]);
            }
            (rows.start, next) = (row, next + 1);
        }
        self.play_run(rows, watch)
    }

    fn play_run(
        &mut self,
        rows: Range<usize>,
        watch: &mut impl Watch,
    ) -> Result<(), (usize, Error)> {
        let mut rest = self.trace.rows[rows.clone()].iter();
        loop {
            let played = match self.play_events(&mut rest, watch) {
                Ok(Some(row)) => self.play_rare(row, watch),
                Ok(None) => return Ok(()),
                Err(error) => Err(error),
            };
            played.map_err(|error| (rows.end - rest.len() - 1, error))?;
        }
    }

    /// Plays allocations and frees, and returns the first row that is neither.
    #[inline(never)]
    fn play_events<'r>(
        &mut self,
        rows: &mut slice::Iter<'r, Row>,
        watch: &mut impl Watch,
    ) -> Result<Option<&'r Row>> {
        let (allocator, requests, slots) = (self.allocator, &mut *self.requests, &mut *self.slots);
        for row in rows {
            let slot = row.slot as usize;
            if row.op == Op::Alloc {
                let request = &mut requests[row.style()];
                request.size = row.size;
                let place = &mut slots[slot];
                // Moved straight to its slot: each copy on the way would stall on the one before.
                // The slot is empty, so there is nothing to drop.
                std::mem::forget(place.replace(allocator.allocate(request)?));
                if let Some(block) = place {
                    watch.allocated(slot, request, block)?;
                }
            } else if row.op == Op::Free {
                free(allocator, slot, &mut slots[slot], watch)?;
            } else {
                return Ok(Some(row));
            }
        }
        Ok(None)
    }

    fn play_rare(&mut self, row: &Row, watch: &mut impl Watch) -> Result<()> {
        match row.op {
            Op::Use => {
                let (slot, stream) = (row.slot as usize, self.requests[row.style()].stream);
                let Some(block) = &self.slots[slot] else { return Ok(()) };
                watch.used(slot, stream);
                self.allocator.mark_used(block, stream)
            }
            Op::Step => {
                self.finish_streams();
                self.allocator.end_step();
                Ok(())
            }
            Op::Limit | Op::NoLimit if self.fixed_limit.is_none() => {
                self.set_limit((row.op == Op::Limit).then_some(row.size))
            }
            Op::Fail => {
                let request = &mut self.requests[row.style()];
                request.size = row.size;
                Ok(self.allocator.deallocate(self.allocator.allocate(request)?)?)
            }
            Op::Trim => {
                self.finish_streams();
                self.allocator.trim().map(drop)
            }
            Op::Sync => self.synchronize(self.requests[row.style()].stream),
            Op::SyncAll if self.null.is_some() => {
                self.finish_streams();
                Ok(())
            }
            Op::SyncAll => self.streams.iter().try_for_each(|&stream| self.synchronize(stream)),
            Op::Limit | Op::NoLimit | Op::Alloc | Op::Free => Ok(()),
        }
    }

    /// Frees what the trace leaves live.
    pub(super) fn free_leftovers(&mut self, watch: &mut impl Watch) -> Result<()> {
        for (slot, block) in self.slots.iter_mut().enumerate() {
            free(self.allocator, slot, block, watch)?;
        }
        self.finish_streams();
        Ok(())
    }

    /// On a null device this makes no call, so that the waits that are counted are the pool's.
    fn synchronize(&self, stream: Stream) -> Result<()> {
        let Some(null) = self.null else { return self.allocator.backend().synchronize(stream) };
        null.finish(stream);
        Ok(())
    }

    fn finish_streams(&self) {
        if let Some(null) = self.null {
            null.finish_all();
        }
    }

    fn set_limit(&mut self, limit: Option<u64>) -> Result<()> {
        self.limit_changed = true;
        self.allocator.set_limit(limit)
    }
}

#[inline(always)]
fn free(
    allocator: &dyn Allocator,
    slot: usize,
    block: &mut Option<Block>,
    watch: &mut impl Watch,
) -> Result<()> {
    if let Some(block) = block {
        watch.freeing(slot, block)?;
    }
    match block.take() {
        Some(block) => Ok(allocator.deallocate(block)?),
        None => Ok(()),
    }
}

impl Drop for Player<'_> {
    fn drop(&mut self) {
        // The replay has its result, or a first error, which matters more than one from tidying up.
        let _ = self.free_leftovers(&mut Unwatched);
        for &stream in self.streams.iter().filter(|&&stream| stream != Stream::DEFAULT) {
            self.allocator.backend().close_stream(stream);
        }
        if self.limit_changed {
            let _ = self.allocator.set_limit(self.own_limit);
        }
    }
}
