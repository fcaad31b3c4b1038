//! Seeded runs of growing, shrinking, forking and pausing, checked by the device's own pages.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use fastrand::Rng;
use millpond_alloc_core::{Backend, Block, Error, Fence, Keep, Request, Result, Stream};
use millpond_alloc_pool::Pool;

use crate::support::*;

const PAGE: u64 = 4 * KIB;
const MOST: u64 = 12 * PAGE;

struct Buffer {
    block: Block,
    /// A number for what each page holds, which forks share.
    contents: Vec<u64>,
}

/// Work that was queued on a page, through one of its addresses.
struct Work {
    fence: Fence,
    at: Extent,
    page: u128,
    contents: u64,
    /// The range of the block that it was queued on, while that block lives.
    owner: Option<u64>,
}

struct Run {
    device: Device,
    pool: Pool,
    buffers: Vec<Buffer>,
    work: Vec<Work>,
    next: u64,
}

fn page_of(block: &Block, index: usize) -> Extent {
    Extent { start: index as u64 * PAGE, end: (index as u64 + 1) * PAGE, ..Extent::of(block) }
}

impl Run {
    fn physical(&self, at: Extent) -> u128 {
        at.memory(&self.device).first().unwrap_or_else(|| panic!("no memory is at {at:?}")).start
    }

    fn touch(&mut self, index: usize, stream: Stream) -> Result<()> {
        let Buffer { block, contents } = &self.buffers[index];
        self.pool.mark_used(block, stream)?;
        let fence = self.device.record(stream)?.expect("manual fences");
        for (position, &contents) in contents.iter().enumerate() {
            let at = page_of(block, position);
            self.work.push(Work {
                fence,
                at,
                page: self.physical(at),
                contents,
                owner: Some(at.region),
            });
        }
        Ok(())
    }

    fn check(&mut self) -> Result<()> {
        balanced(&self.pool, &self.device)?;
        self.work.retain(|work| !self.device.poll(work.fence).expect("no fault"));
        for work in &self.work {
            assert_eq!(self.physical(work.at), work.page, "a page moved under queued work");
        }
        for buffer in &mut self.buffers {
            let count = buffer.block.size().div_ceil(PAGE) as usize;
            buffer.contents.resize_with(count, || {
                self.next += 1;
                self.next
            });
        }
        let mut owners = HashMap::new();
        for Buffer { block, contents } in &self.buffers {
            for (position, &contents) in contents.iter().enumerate() {
                let at = page_of(block, position);
                let page = self.physical(at);
                assert_eq!(*owners.entry(page).or_insert(contents), contents, "two owners");
                let mut earlier =
                    self.work.iter().filter(|work| work.page == page && work.contents != contents);
                let is_ordered = |work: &Work| {
                    work.fence.stream() == block.stream() || work.owner == Some(at.region)
                };
                assert!(earlier.all(is_ordered), "{at:?} was taken from under another stream");
            }
        }
        let stats = self.pool.stats();
        assert_eq!(stats.live + stats.padding, owners.len() as u64 * PAGE);
        Ok(())
    }

    fn step(&mut self, rng: &mut Rng, streams: &[Stream], armed: &AtomicBool) -> Result<()> {
        let (pool, stream) = (self.pool.clone(), streams[rng.usize(..streams.len())]);
        let index = rng.usize(..self.buffers.len().max(1));
        let (kind, size) =
            (rng.u8(..if self.buffers.is_empty() { 1 } else { 20 }), rng.u64(..=MOST));
        if let 12..15 = kind {
            let own = self.buffers[index].block.stream();
            return self.touch(index, if rng.u8(..4) == 0 { stream } else { own });
        }
        armed.store(true, Relaxed);
        let result = match kind {
            0..2 => pool
                .allocate_growable(&Request::new(size).stream(stream), MOST << rng.u32(..2))
                .map(|block| {
                    self.buffers.push(Buffer { block, contents: Vec::new() });
                }),
            // SAFETY: no byte is ever touched.
            2..5 => unsafe { pool.fork(&self.buffers[index].block, &Request::new(size), MOST) }
                .map(|block| {
                    let contents =
                        self.buffers[index].contents[..(block.size() / PAGE) as usize].to_vec();
                    self.buffers.push(Buffer { block, contents });
                }),
            5..9 => match &mut self.buffers[index].block {
                block if size < block.size() => pool.shrink(block, size),
                block => pool.grow(block, size),
            },
            9..12 | 15 => {
                let block = self.buffers.swap_remove(index).block;
                let its = self
                    .work
                    .iter_mut()
                    .filter(|work| work.owner == Some(Extent::of(&block).region));
                its.for_each(|work| work.owner = None);
                free(&pool, [block])
            }
            16..19 => {
                self.device.finish(stream);
                Ok(())
            }
            _ => match rng.u8(..4) {
                0 => pool.trim().map(drop),
                1 => pool.set_max_cached(rng.bool().then_some(size)),
                // SAFETY: as above.
                _ => unsafe { pool.pause(Keep::Contents) }.and_then(|()| pool.resume()),
            },
        };
        armed.store(false, Relaxed);
        match result {
            Ok(()) | Err(Error::OutOfMemory(_) | Error::Unsupported(_)) => pool.resume(),
            Err(Error::Device(cause)) if cause == "injected" => pool.resume(),
            Err(error) => Err(error),
        }
    }
}

#[test]
fn no_page_has_two_owners_or_leaves_queued_work() -> Result<()> {
    let seeds = std::env::var("MILLPOND_SEEDS").ok().and_then(|n| n.parse().ok()).unwrap_or(40);
    for seed in 0..seeds {
        println!("seed {seed}");
        let (armed, calls) = (Arc::new(AtomicBool::new(false)), AtomicU64::new(0));
        let is_armed = armed.clone();
        let fault = move |_| match seed % 2 == 1
            && is_armed.load(Relaxed)
            && calls.fetch_add(1, Relaxed) % 37 == 0
        {
            true => Err(Error::Device("injected".into())),
            false => Ok(()),
        };
        let builder = null().page_size(PAGE).manual_fences().on_call(fault);
        let device = builder.capacity(if seed % 3 == 0 { 40 * PAGE } else { GIB }).build()?;
        let streams = [Stream::DEFAULT, device.create_stream()?, device.create_stream()?];
        let (pool, mut rng) = (Pool::builder(&device).build()?, Rng::with_seed(seed));
        let mut run = Run { device, pool, buffers: Vec::new(), work: Vec::new(), next: 0 };
        for _ in 0..600 {
            run.step(&mut rng, &streams[..1 + seed as usize / 2 % 3], &armed)?;
            run.check()?;
        }
        free(&run.pool, run.buffers.into_iter().map(|buffer| buffer.block))?;
        run.pool.trim()?;
        assert_eq!((run.device.counts().reserved, run.device.counts().regions), (0, 0));
    }
    Ok(())
}
