//! Blocks that grow, shrink and fork where they are.

use millpond_alloc_core::internal::{Destination, Free, events};
use millpond_alloc_core::{
    Allocator, Block, Error, Paging, PlanExit, Request, Result, Reuse, Stream,
};

use super::budget::Cache;
use super::supply::Tries;
use super::{Engine, State};
use crate::attempt::Attempt;
use crate::blocks::{Backing, check_growth, flag, no_space_after};
use crate::free_lists::Freed;
use crate::front::Front;
use crate::growables::{Left, Shape};
use crate::lock::Guard;
use crate::memory::DeviceGuard;
use crate::piece::{RegionIndex, Slot, Want};
use crate::placement::{Claim, Site};

impl<P: Front> Engine<P> {
    pub(super) fn serve_growable(&self, request: &Request, max_size: u64) -> Result<Block> {
        self.settings.generation.check()?;
        let bound = self.memory.span(request, max_size)?;
        if bound <= self.memory.page()? {
            // All that it may ever need is no more than its first page would be.
            return self.serve(request, Some(max_size)).map(|(block, _)| block);
        }
        let mut block = self.open_range(request, request.stream, bound, None)?;
        if let Err(error) = self.grow_in_place(&mut block, request.size) {
            self.deallocate(block)?;
            return Err(error);
        }
        events::allocated(&self.settings.facts.name, request, false);
        Ok(block)
    }

    pub(super) fn serve_fork(
        &self,
        from: &Block,
        request: &Request,
        max_size: u64,
    ) -> Result<Block> {
        self.settings.generation.check()?;
        let (bound, page) = (self.memory.span(request, max_size)?, self.memory.page()?);
        let size = request.size.min(from.size()) / page * page;
        let token =
            from.location().map(|_| from.token(self.settings.owner).ok_or(Error::ForeignBlock));
        match token.transpose()?.map(Backing::of) {
            _ if self.backend().paging().is_some_and(Paging::is_anonymous) => {
                Err(Error::Unsupported("this device's pages have one address each".into()))
            }
            Some(Backing::Growable(parent)) if size > 0 => self
                .open_range(request, from.stream(), bound, Some((parent, size)))
                .inspect(|_| events::allocated(&self.settings.facts.name, request, false)),
            _ => Err(Error::Unsupported("the block has no whole page of its own to share".into())),
        }
    }

    /// Makes a block of no bytes, or of those that it shares with another's range.
    fn open_range(
        &self,
        request: &Request,
        stream: Stream,
        bound: u64,
        parent: Option<(RegionIndex, u64)>,
    ) -> Result<Block> {
        self.deferred.notice_fork(stream, &**self.backend());
        let mut state = self.state();
        self.check_thawed()?;
        let prefix =
            parent.map_or_else(Vec::new, |(range, size)| state.growables.prefix(range, size));
        // A graph may be launched on any stream.
        let shape = Shape {
            bound,
            prefix,
            stream: self.deferred.capture_on(stream).map_or(Some(stream), |_| None),
        };
        let hand_out = |state: &mut State<P>, range| {
            let mut block = state.blocks.hand_out_growable(range, stream);
            state.blocks.label(&mut block, request);
            self.deferred.join_capture(&block, stream);
            if let Some((parent, size)) = parent {
                self.resize_range(state, &mut block, range, size);
                [parent, range].into_iter().for_each(|one| state.growables.share(one, size));
            }
            block
        };
        let growables = &mut state.growables;
        if let Some(range) =
            growables.choose(&shape, false).filter(|&one| growables.is_ready(one, &shape))
        {
            growables.open(range, &shape);
            return Ok(hand_out(&mut state, range));
        }
        drop(state);
        self.ask_about_pages()?;
        self.retry((request.size, 0), |device, _| {
            self.check_thawed()?;
            let range = self.shape_range(device, &shape, parent.map(|(range, _)| range))?;
            let state = &mut *self.state();
            state.blocks.counters.misses += 1;
            Ok(Attempt::Done(hand_out(state, range)))
        })
    }

    /// Opens a range, idle or new, and gives it the shape.
    fn shape_range(
        &self,
        device: &mut DeviceGuard<'_>,
        shape: &Shape,
        parent: Option<RegionIndex>,
    ) -> Result<RegionIndex> {
        let mut state = self.state();
        let range = match state.growables.choose(shape, self.deferred.can_release()) {
            Some(range) => range,
            None => {
                drop(state);
                let area = device.reserve_growable(shape)?;
                state = self.state();
                state.blocks.set_region(area.index, Some(device.region(area.index).clone()));
                state.growables.add(area)
            }
        };
        let wrong = state.growables.open(range, shape);
        let size = shape.prefix.len() as u64 * state.growables.page_size();
        let missing: Vec<_> = state.growables.missing(range, size).collect();
        drop(state);
        // SAFETY: no work can touch a range that is chosen with anything in the way. The parent's
        // block is borrowed, so its pages stay, and the missing places are empty.
        let shaped = unsafe {
            device.drop_pages(&wrong).and_then(|()| {
                runs(&missing).try_for_each(|run| {
                    let (from, to) = ((parent.unwrap_or(range), run[0]), (range, run[0]));
                    device.share_pages(from, to, run.len())?;
                    let growables = &mut self.state().growables;
                    run.iter()
                        .for_each(|&at| growables.attach((range, at), Some(shape.prefix[at])));
                    Ok(())
                })
            })
        };
        let left = || Left { range: Some(range), ..Left::default() };
        shaped.map(|()| range).inspect_err(|_| self.state().growables.take_back(left(), None))
    }

    pub(super) fn grow_in_place(&self, block: &mut Block, size: u64) -> Result<()> {
        let Some(token) = check_growth(block, self.settings.owner, size)? else { return Ok(()) };
        match Backing::of(token) {
            Backing::Growable(range) => self.grow_range(block, range, size),
            Backing::Piece(slot) => self.grow_piece(block, token, slot, size),
        }
    }

    fn grow_range(&self, block: &mut Block, range: RegionIndex, size: u64) -> Result<()> {
        let mut state = self.state();
        self.check_thawed()?;
        let shared = || Error::Unsupported("the block ends in a page that a fork shares".into());
        let bound = state.growables.bound(range).ok_or_else(shared)?;
        if size > bound {
            return Err(Error::OutOfBounds { start: 0, len: size, bound });
        } else if state.growables.missing(range, size).next().is_none() {
            self.resize_range(&mut state, block, range, size);
            return Ok(());
        }
        drop(state);
        let whole = self.memory.committed(size);
        let more = whole - self.memory.committed(block.size());
        self.before_growing(Cache::Growables, more);
        self.ask_about_pages()?;
        self.retry((size - block.size(), whole), |device, _| {
            self.check_thawed()?;
            if self.is_hopeless(device, more) {
                return Ok(Attempt::Hopeless);
            }
            self.fill_range(device, range, size, more)?;
            self.resize_range(&mut self.state(), block, range, size);
            Ok(Attempt::Done(()))
        })
    }

    /// Puts a page at each place that a block of `size` bytes lacks, as it grows by `more`.
    fn fill_range(
        &self,
        device: &mut DeviceGuard<'_>,
        range: RegionIndex,
        size: u64,
        more: u64,
    ) -> Result<()> {
        let (page, spared, state) = (self.memory.page()?, Some((range, size)), self.state());
        let missing: Vec<_> = state.growables.missing(range, size).collect();
        let most = if self.deferred.can_release() { missing.len() } else { 0 };
        let (idle, allowance) = (
            state.growables.settled(spared).take(most).count(),
            state.growables.allowance(more / page),
        );
        drop(state);
        let (needed, room) = (missing.len() - idle, self.memory.room() / page);
        if needed as u64 > room {
            return Err(Error::DeviceFull((needed as u64 - room) * page));
        }
        let mut new = needed.max(allowance.min(room).min(missing.len() as u64) as usize);
        // The device may have less than the limit allows.
        match self.add_pages(device, range, &missing[..new]) {
            Err(Error::DeviceFull(_)) if new > needed => {
                new = needed;
                self.add_pages(device, range, &missing[..new])
            }
            added => added,
        }?;
        for &at in &missing[new..] {
            // Another thread's block may have grown into the page that was counted on.
            let from = self.state().growables.withdraw(spared).ok_or(Error::DeviceFull(page))?;
            // SAFETY: the page is idle, no work can touch it, and the place is empty.
            unsafe { device.move_page(&from, (range, at)) }?;
            self.state().growables.attach((range, at), None);
        }
        Ok(())
    }

    /// Maps a new page at each of these missing positions: all or nothing.
    fn add_pages(
        &self,
        device: &mut DeviceGuard<'_>,
        range: RegionIndex,
        at: &[usize],
    ) -> Result<()> {
        let (mut added, bytes) = (Vec::new(), at.len() as u64 * self.memory.page()?);
        for run in runs(at) {
            // SAFETY: the places are empty, and no work knows of the pages that were just added.
            unsafe {
                if let Err(error) = device.add_pages((range, run[0]), run.len()) {
                    let _ = device.drop_pages(&added);
                    return Err(if let Error::DeviceFull(_) = error {
                        Error::DeviceFull(bytes)
                    } else {
                        error
                    });
                }
            }
            added.extend(run.iter().map(|&at| (range, at)));
        }
        let growables = &mut self.state().growables;
        added.into_iter().for_each(|place| growables.attach(place, None));
        Ok(())
    }

    /// Gives a block a size that lacks no page, and returns the pages that it leaves.
    fn resize_range(
        &self,
        State { growables, blocks, .. }: &mut State<P>,
        block: &mut Block,
        range: RegionIndex,
        size: u64,
    ) -> Left {
        let (before, pages) = (growables.live(), growables.resize(range, size));
        blocks.resized(block, before, growables.live());
        // SAFETY: its range has a page behind each of these bytes, which is the block's own or is
        // shared by forks.
        unsafe { block.reframe(0, size) };
        Left { pages, ..Left::default() }
    }

    fn grow_piece(&self, block: &mut Block, token: u64, slot: Slot, size: u64) -> Result<()> {
        let (old, stream, apart) = (block.size(), block.stream(), token & flag::LONG_LIVED != 0);
        let mut finish = |state: &mut State<P>, padded| {
            state.blocks.resized(block, (old, 0), (size, padded));
            let offset = block.location().map_or(0, |at| at.offset);
            // SAFETY: its piece now reaches `size` bytes.
            unsafe { block.reframe(offset, size) };
        };
        let mut state = self.state();
        self.check_thawed()?;
        let held = state.placement.piece(slot).size;
        if size <= held {
            finish(&mut state, 0);
            return Ok(());
        }
        drop(state);
        self.retry((size - old, size), |device, _| {
            self.check_thawed()?;
            let mut state = self.state();
            let State { placement, blocks, lists, .. } = &mut *state;
            placement.flush(&self.caches, blocks, Some(PlanExit::OtherUse));
            let list = lists.serving(stream, apart, self.deferred.capture_on(stream));
            let want = Want { size: placement.round(size) - held, align: 1, list };
            let Claim::Pages(window) = placement.claim(want, Site::After(slot)) else {
                return Err(no_space_after());
            };
            drop(state);
            let backed = self.back(device, window, &mut Tries::default())?;
            Ok(backed.map(|_| finish(&mut self.state(), want.size)))
        })
    }

    pub(super) fn shrink_in_place(&self, block: &mut Block, size: u64) -> Result<()> {
        let (old, offset) = (block.size(), block.location().map(|at| at.offset));
        if size > old {
            return Err(Error::Invalid(format!("a block of {old} bytes cannot shrink to {size}")));
        }
        let Some(offset) = offset else { return Ok(()) };
        let token = block.token(self.settings.owner).ok_or(Error::ForeignBlock)?;
        match Backing::of(token) {
            Backing::Growable(range) => {
                let mut state = self.state();
                let left = self.resize_range(&mut state, block, range, size);
                if !left.pages.is_empty() {
                    self.leave(state, block, left);
                }
            }
            Backing::Piece(_) if token & flag::ODD_SIZE != 0 => {
                self.state().blocks.resized(block, (old, 0), (size, 0));
                // SAFETY: these are the first of the bytes that it had.
                unsafe { block.reframe(offset, size) };
            }
            Backing::Piece(_) => {
                return Err(Error::Unsupported("the block is not growable".into()));
            }
        }
        Ok(())
    }

    pub(super) fn free_range(&self, mut block: Block, token: u64, range: RegionIndex) {
        let mut state = self.state();
        let left = self.resize_range(&mut state, &mut block, range, 0);
        state.blocks.count_free(token, 0, 0);
        self.leave(state, &block, Left { range: Some(range), ..left });
    }

    /// Passes on what a block has left: at once to its own stream, or else after its fences.
    fn leave(&self, mut state: Guard<'_, State<P>>, block: &Block, left: Left) {
        let (own, reuse) = (block.stream(), self.settings.facts.reuse);
        let is_capped = state.max_cached.is_some();
        if block.is_unmarked() && reuse != Reuse::AfterFence {
            state.growables.take_back(left, (reuse == Reuse::SameStream).then_some(own));
            drop(state);
        } else {
            let streams = block.other_streams().into_iter().chain([own]).collect();
            // Forks may share the pages, so the record of them counts their bytes.
            let free = Free::new(Freed::Pages(left), 0, Destination::Cache);
            self.deferred.push(Free { streams, captures: block.captures(), ..free });
            drop(state);
            self.after_deferring();
        }
        if (is_capped || self.over_limit() > 0) && self.deferred.can_release() {
            self.catch_up();
        }
    }
}

/// The stretches of consecutive positions.
fn runs(positions: &[usize]) -> impl Iterator<Item = &[usize]> {
    positions.chunk_by(|a, b| a + 1 == *b)
}
