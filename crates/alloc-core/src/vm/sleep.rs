//! One pause of a page table: its live bytes go to the host while its pages go to the driver, and
//! come back while they are mapped again.

use std::collections::VecDeque;
use std::sync::Arc;

use super::table::{Key, PageTable, Ranges};
use super::{Keep, Pausing};
use crate::{AllocGuard, Backend, Error, Loan, Region, Request, Result, Stream};

/// The bytes of one block of the copy. The driver maps or unmaps this many while others are copied.
const CHUNK: u64 = 128 << 20;

/// How many chunks' copies are queued before the first is waited for, so that the bus never idles.
const AHEAD: usize = 4;

const FIRST: Key = (0, 0);
const LAST: Key = (u64::MAX, 0);

/// Bytes of a range: its id and an offset, and a length.
pub type Run = (Key, u64);

/// One block of the copy, and the runs that lie in it side by side.
#[derive(Debug)]
struct Chunk {
    /// Keeps the host's pool from pausing too, and drops before the block.
    _loan: Loan,
    host: AllocGuard,
    runs: Vec<Run>,
}

impl Chunk {
    fn end(&self) -> Key {
        self.runs.last().map_or(FIRST, |&((range, offset), len)| (range, offset + len))
    }

    /// Each run, with its offset in the block.
    fn places(&self) -> impl Iterator<Item = (Run, u64)> {
        self.runs.iter().scan(0, |at, &run| Some((run, std::mem::replace(at, *at + run.1))))
    }
}

/// What a resume must put back. Whatever call fails, each live byte that was to be kept is in a
/// handle or in a saved chunk.
#[derive(Debug, Default)]
pub struct Sleep {
    chunks: Vec<Chunk>,
    /// How many of them are whole.
    saved: usize,
    /// Whether some bytes are gone for good, so that all must be zeroed.
    is_dropped: bool,
    keeps: bool,
    /// Copies may be running that could not be waited for.
    is_unsettled: bool,
}

/// The table, with all its ranges and the runs in them that are in use, in order.
#[derive(Debug)]
pub struct Sleeper<'a> {
    table: &'a mut PageTable,
    backend: Arc<dyn Backend>,
    ranges: Ranges<'a>,
    live: Vec<Run>,
}

impl Sleep {
    /// Takes the host memory for a copy of `live`, unless `keep` wants none.
    pub fn new(live: Vec<Run>, keep: &Keep) -> Result<Self> {
        let mut sleep = Self::default();
        let Keep::ContentsIn(host) = keep else { return Ok(sleep) };
        sleep.keeps = true;
        let mut rest = VecDeque::from(merged(live));
        while !rest.is_empty() {
            let (mut runs, mut size) = (Vec::new(), 0);
            while let Some(((range, offset), len)) = rest.pop_front_if(|_| size < CHUNK) {
                let part = len.min(CHUNK - size);
                runs.push(((range, offset), part));
                size += part;
                if part < len {
                    rest.push_front(((range, offset + part), len - part));
                }
            }
            let host = AllocGuard::new(host, &Request::new(size))?;
            // SAFETY: the block is live, and the chunk drops it after the loan.
            sleep.chunks.push(Chunk { _loan: unsafe { Loan::new(host.location()) }?, host, runs });
        }
        Ok(sleep)
    }

    /// The bytes of the copy.
    pub fn kept(&self) -> u64 {
        self.chunks.iter().map(|chunk| chunk.host.size()).sum()
    }

    /// Whether it has no copy of bytes that are not gone yet.
    pub fn is_dropping(&self) -> bool {
        !self.keeps && !self.is_dropped
    }

    /// Gives up the copy. The result holds its blocks, which may be freed once no lock is held.
    pub fn forget_contents(&mut self) -> Option<Self> {
        (!self.is_unsettled).then(|| std::mem::replace(self, Self::dropped()))
    }

    fn dropped() -> Self {
        let mut sleep = Self::default();
        sleep.is_dropped = true;
        sleep
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if self.is_unsettled {
            self.chunks.drain(..).for_each(std::mem::forget);
        }
    }
}

impl<'a> Sleeper<'a> {
    /// `live` names each byte of memory at one of its addresses.
    pub fn new(
        table: &'a mut PageTable,
        ranges: impl Iterator<Item = &'a Region>,
        live: Vec<Run>,
    ) -> Self {
        let (backend, ranges) = (table.backend(), ranges.map(|one| (one.id(), one)).collect());
        Self { table, backend, ranges, live: merged(live) }
    }

    /// Gives all pages back. After an error some may be left, and either call may come next.
    ///
    /// # Safety
    /// Neither the host nor queued work touches the table's memory until it has been resumed.
    pub unsafe fn pause(&mut self, sleep: &mut Sleep) -> Result<()> {
        self.settle(sleep)?;
        if sleep.saved < sleep.chunks.len() {
            // SAFETY: the caller's promise is passed on.
            self.on_a_stream(sleep, |this, sleep, stream| unsafe { this.save(sleep, stream) })?;
        }
        // Handles that have no copy stay until nothing more can fail.
        let destroy = sleep.keeps || sleep.is_dropped;
        // SAFETY: as above, and the bytes are saved or given up.
        unsafe { self.table.switch_off(&self.ranges, FIRST..LAST, destroy) }?;
        self.table.destroy_unmapped();
        sleep.is_dropped = !sleep.keeps;
        Ok(())
    }

    /// Maps all pages and fills them. After an error some may be mapped, and either call may come next.
    ///
    /// # Safety
    /// As for [`pause`](Self::pause).
    pub unsafe fn resume(&mut self, sleep: &mut Sleep) -> Result<()> {
        self.settle(sleep)?;
        // SAFETY: the caller's promise is passed on.
        self.on_a_stream(sleep, |this, sleep, stream| unsafe { this.load(sleep, stream) })
    }

    /// # Safety
    /// As for [`pause`](Self::pause).
    unsafe fn save(&mut self, sleep: &mut Sleep, stream: Stream) -> Result<()> {
        let (backend, mut fences, mut done) = (self.backend.clone(), VecDeque::new(), FIRST);
        while let Some(oldest) = sleep.chunks.get(sleep.saved) {
            while let Some(chunk) = sleep.chunks.get(sleep.saved + fences.len())
                && fences.len() < AHEAD
                // A copy that is already over need not wait for more to join it.
                && fences.back() != Some(&None)
            {
                // SAFETY: the caller's promise is passed on, and what is not saved stays mapped.
                unsafe { self.copy(chunk, stream, true) }?;
                fences.push_back(backend.record(stream)?);
            }
            fences.pop_front().flatten().map_or(Ok(()), |fence| backend.wait(fence))?;
            sleep.saved += 1;
            let stretch = std::mem::replace(&mut done, oldest.end())..done;
            // SAFETY: as above. A handle goes with its last mapping, and so after its bytes.
            unsafe { self.table.switch_off(&self.ranges, stretch, true) }?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`pause`](Self::pause).
    unsafe fn load(&mut self, sleep: &Sleep, stream: Stream) -> Result<()> {
        let mut done = FIRST;
        for chunk in &sleep.chunks[..sleep.saved] {
            self.table.switch_on(&self.ranges, std::mem::replace(&mut done, chunk.end())..done)?;
            // SAFETY: the caller's promise is passed on.
            unsafe { self.copy(chunk, stream, false) }?;
        }
        self.table.switch_on(&self.ranges, done..LAST)?;
        if sleep.is_dropped && !self.backend.facts().fresh_is_zero {
            for &((range, offset), len) in &self.live {
                // SAFETY: as above, and live bytes are mapped.
                unsafe { self.backend.fill(self.ranges[&range].at(offset), len, 0, stream) }?;
            }
        }
        Ok(())
    }

    /// Queues the copies of those of a chunk's bytes that are still live.
    ///
    /// # Safety
    /// As for [`pause`](Self::pause), and they are mapped.
    unsafe fn copy(&self, chunk: &Chunk, stream: Stream, to_host: bool) -> Result<()> {
        let (pausing, Some(host)) = (pausing(&*self.backend)?, chunk.host.location()) else {
            return Ok(());
        };
        for (((range, start), len), place) in chunk.places() {
            let first =
                self.live.partition_point(|&((r, at), len)| (r, at + len) <= (range, start));
            let overlapping =
                self.live[first..].iter().take_while(|run| run.0 < (range, start + len));
            for &((_, offset), live) in overlapping {
                let (from, end) = (offset.max(start), (offset + live).min(start + len));
                let device = self.ranges[&range].at(from);
                let host = host.region.at(host.offset + place + from - start);
                // SAFETY: the caller vouches for the device's bytes, and the block is the chunk's.
                unsafe {
                    match to_host {
                        true => pausing.save(device, host, end - from, stream),
                        false => pausing.load(host, device, end - from, stream),
                    }
                }?;
            }
        }
        Ok(())
    }

    /// Runs `work` on a stream of its own, and waits for all that it queued, even if it fails.
    fn on_a_stream(
        &mut self,
        sleep: &mut Sleep,
        work: impl FnOnce(&mut Self, &mut Sleep, Stream) -> Result<()>,
    ) -> Result<()> {
        let stream = self.backend.create_stream()?;
        sleep.is_unsettled = true;
        let result = work(self, sleep, stream);
        let waited = self.backend.synchronize(stream);
        sleep.is_unsettled = waited.is_err();
        self.backend.close_stream(stream);
        result.and(waited).and(self.settle(sleep))
    }

    fn settle(&self, sleep: &mut Sleep) -> Result<()> {
        if sleep.is_unsettled {
            let waited = pausing(&*self.backend)?.synchronize_all();
            sleep.is_unsettled = !matches!(waited, Ok(()) | Err(Error::DeviceLost(_)));
            return waited;
        }
        Ok(())
    }
}

/// The device's calls for a pause, or the error that says that it has none.
pub fn pausing(backend: &dyn Backend) -> Result<&dyn Pausing> {
    backend.paging().and_then(|paging| paging.pausing()).ok_or_else(|| {
        Error::Unsupported(format!("{} cannot pause its memory", backend.facts().name))
    })
}

/// The runs in order, with neighbours joined.
fn merged(mut runs: Vec<Run>) -> Vec<Run> {
    runs.retain(|&(_, len)| len > 0);
    runs.sort_unstable();
    runs.dedup_by(|(next, more), ((range, offset), len)| {
        let joins = (*range, *offset + *len) == *next;
        *len += if joins { *more } else { 0 };
        joins
    });
    runs
}
