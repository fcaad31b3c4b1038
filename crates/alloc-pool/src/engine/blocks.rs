//! A block's life: handing it out, growing it and taking it back.

use millpond_alloc_core::internal::{Destination, Free, events};
use millpond_alloc_core::{Allocator, Block, Error, PlanExit, Request, Result, Reuse, Stream};

use super::supply::Tries;
use super::{Engine, State};
use crate::attempt::Attempt;
use crate::blocks::{Backing, check_growth, flag, no_space_after};
use crate::free_lists::{Freed, Role, free_of};
use crate::front::Front;
use crate::memory::Fresh;
use crate::piece::{Piece, Slot, Sources, Want};
use crate::placement::{Claim, Site};

/// Smaller requests take spare memory without asking whether their stream's own has come back.
const WORTH_A_POLL: u64 = 2 << 20;

/// Plain blocks, which have nothing but a size and a stream. The default stream gets an inlined
/// copy of each path, in which its list is a constant.
impl<P: Front> Engine<P> {
    #[inline(always)]
    pub(super) fn allocate_plainly(&self, request: &Request) -> Result<Block> {
        if let Some(block) = P::take_kept(&self.caches, request) {
            events::allocated(&self.settings.facts.name, request, true);
            Ok(block)
        } else if !P::KEEPS_BLOCKS && request.stream == Stream::DEFAULT {
            self.allocate_on(Stream::DEFAULT, request)
        } else {
            out_of_line(|| self.allocate_on(request.stream, request))
        }
    }

    #[inline(always)]
    fn allocate_on(&self, stream: Stream, request: &Request) -> Result<Block> {
        let mut guard = self.state();
        let state = &mut *guard;
        if self.deferred.can_release() {
            let size = state.placement.round(request.size);
            let want = Want { size, align: 1, list: state.lists.of(stream) };
            if let Some(piece) =
                state.placement.hit((&self.caches, &mut state.blocks), want, stream)
            {
                let block = state.blocks.hand_out(piece, request, 0);
                drop(guard);
                events::allocated(&self.settings.facts.name, request, true);
                return Ok(block);
            }
        }
        drop(guard);
        self.allocate_slowly(request, false)
    }

    /// The block's own stream can reuse it at once.
    #[inline(always)]
    pub(super) fn free_plainly(&self, block: Block, token: u64) {
        let Some(block) = P::keep(&self.caches, block) else { return };
        if !P::KEEPS_BLOCKS && block.stream() == Stream::DEFAULT {
            self.free_on(Stream::DEFAULT, block, token as Slot);
        } else {
            out_of_line(|| self.free_on(block.stream(), block, token as Slot));
        }
    }

    #[inline(always)]
    fn free_on(&self, stream: Stream, mut block: Block, slot: Slot) {
        let mut guard = self.state();
        let State { placement, lists, blocks, .. } = &mut *guard;
        let list = lists.of(stream);
        if P::KEEPS_BLOCKS && self.deferred.can_release() {
            let Some(refused) = placement.offer((&self.caches, blocks), block, slot, list) else {
                return;
            };
            block = refused;
        }
        blocks.counters.freed(block.size(), placement.put(slot, list));
        blocks.keep_header(block);
        if placement.is_over_cap() {
            drop(guard);
            self.evict_if_needed();
        }
    }
}

#[inline(never)]
fn out_of_line<T>(work: impl FnOnce() -> T) -> T {
    work()
}

/// All other blocks, and misses.
impl<P: Front> Engine<P> {
    #[inline(never)]
    pub(super) fn allocate_slowly(&self, request: &Request, zeroed: bool) -> Result<Block> {
        self.count_failure(self.serve(request).and_then(|(block, fresh)| {
            let Some(at) = block.location().filter(|_| zeroed) else { return Ok(block) };
            // SAFETY: these are the bytes of a new block, which is safe to use on its own stream.
            let Err(error) = (unsafe { self.memory.zero(at, block.size(), block.stream(), fresh) })
            else {
                return Ok(block);
            };
            self.deallocate(block)?;
            Err(error)
        }))
    }

    pub(super) fn count_failure<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|_| self.state().blocks.counters.failures += 1)
    }

    fn serve(&self, request: &Request) -> Result<(Block, Fresh)> {
        self.settings.generation.check()?;
        let facts = &self.settings.facts;
        let align = request.checked_align(facts.alignment)?;
        if facts.padded(request.size)? == 0 {
            return self
                .check_thawed()
                .map(|()| (Block::empty(align, request.stream), Fresh::new()));
        }
        let align = if align > facts.alignment { align } else { 1 };
        self.deferred.notice_fork(request.stream, &**self.backend());
        let mut tries = Tries::default();
        let cached = match request.address {
            Some(address) => Some(self.take_scratch_at(address.get(), request, align)?),
            None => self.take_cached(request, align)?,
        };
        let (block, hit) = match cached {
            Some(block) => (block, true),
            None => self.retry(request.size, |device, gathered| {
                let mut state = self.state();
                let (want, from, mut cached) = self.take(&mut state, request, align)?;
                if cached.is_none()
                    && (gathered || from.has_far() || !state.lists.sets_apart(request))
                {
                    cached = state.placement.borrow(want, from);
                }
                if cached.is_none() && tries.stitch_failed {
                    cached = from
                        .far
                        .into_iter()
                        .find_map(|list| state.placement.take(Want { list, ..want }));
                }
                drop(state);
                let supplied = self.supply(device, (want, from), cached, &mut tries)?;
                Ok(supplied.map(|piece| {
                    let state = &mut *self.state();
                    state.blocks.counters.misses += u64::from(cached.is_none());
                    (self.hand_out(state, piece, want, request), cached.is_some())
                }))
            })?,
        };
        events::allocated(&facts.name, request, hit);
        Ok((block, tries.fresh))
    }

    fn take_cached(&self, request: &Request, align: u64) -> Result<Option<Block>> {
        if let Some(mut block) = (align == 1).then(|| P::take_kept(&self.caches, request)).flatten()
        {
            if request.label.is_some() {
                self.state().blocks.label(&mut block, request);
            }
            return Ok(Some(block));
        }
        let mut guard = self.state();
        let state = &mut *guard;
        let (want, from, mut piece) = self.take(state, request, align)?;
        // A stream's own blocks that wait for a fence come before what others could use.
        let may_borrow = want.size < WORTH_A_POLL || !self.deferred.is_returning();
        if piece.is_none() && may_borrow && !state.lists.sets_apart(request) {
            piece = state.placement.borrow(want, from);
        }
        if let Some(piece) = piece {
            return Ok(Some(self.hand_out(state, piece, want, request)));
        }
        let list = state.lists.of(request.stream);
        if state.placement.missed((&self.caches, &mut state.blocks), list) {
            drop(guard);
            (self.on_start)(self);
        }
        Ok(None)
    }

    #[cold]
    fn take_scratch_at(&self, address: u64, request: &Request, align: u64) -> Result<Block> {
        let state = &mut *self.state();
        self.check_thawed()?;
        let (size, stream) = (request.size, request.stream);
        let is_aligned = address.is_multiple_of(align.max(self.settings.facts.alignment));
        let taken = self.deferred.capture_on(stream).filter(|_| is_aligned).and_then(|capture| {
            let list = state.lists.serving(stream, false, Some(capture));
            let want = Want { size: state.placement.round(size), align, list };
            let scratch = state.lists.sources(stream, list, Some(capture)).near;
            Some((state.placement.take_at(want, state.blocks.locate(address)?, &scratch)?, want))
        });
        let (piece, want) = taken.ok_or_else(|| {
            let why = "are not all scratch of a capture that the stream is in";
            Error::Invalid(format!("the {size} bytes at {address:#x} {why}"))
        })?;
        Ok(self.hand_out(state, piece, want, request))
    }

    /// Tries the request's first list. Lists come and go, so they are looked up afresh under each
    /// hold of the lock.
    fn take(
        &self,
        state: &mut State<P>,
        request: &Request,
        align: u64,
    ) -> Result<(Want, Sources, Option<Piece>)> {
        self.check_thawed()?;
        let State { placement, lists, .. } = state;
        let capture = self.deferred.capture_on(request.stream);
        let list = match lists.sets_apart(request) {
            false if capture.is_none() => lists.of(request.stream),
            apart => lists.serving(request.stream, apart, capture),
        };
        let want = Want { size: placement.round(request.size), align, list };
        let from = lists.sources(request.stream, list, capture);
        Ok((want, from, if from.has_far() { None } else { placement.take(want) }))
    }

    fn check_thawed(&self) -> Result<()> {
        if self.deferred.is_frozen() { Err(Error::Frozen) } else { Ok(()) }
    }

    fn hand_out(&self, state: &mut State<P>, piece: Piece, want: Want, request: &Request) -> Block {
        let capture = self.deferred.capture_on(request.stream);
        if capture.is_none() {
            if P::SPLITS && !state.lists.sets_apart(request) {
                state.lists.adopt_spare(&mut state.placement, want.list);
            }
            state.placement.served(piece, want);
        }
        let flags = u64::from(capture.is_some()) * flag::MADE_IN_CAPTURE
            + u64::from(state.lists.sets_apart(request)) * flag::LONG_LIVED
            + u64::from(P::KEEPS_BLOCKS && want.align > 1) * flag::OVER_ALIGNED;
        let mut block = state.blocks.hand_out(piece, request, flags);
        state.blocks.label(&mut block, request);
        capture.inspect(|&capture| block.note_capture(capture));
        block
    }

    #[inline(never)]
    pub(super) fn free_slowly(&self, block: Block, token: u64) {
        let (own, backing) = (block.stream(), Backing::of(token));
        let (mut streams, mut fences, captures) =
            (block.other_streams(), Vec::new(), block.captures());
        if token & flag::ANY == 0 && block.is_unmarked() && self.deferred.capture_on(own).is_none()
        {
            match self.backend().record(own) {
                Ok(None) => return self.free_plainly(block, token),
                Ok(Some(fence)) => fences.push(fence),
                Err(_) => streams.push(own),
            }
        } else if matches!(backing, Backing::Growable(_))
            || !matches!(self.settings.facts.reuse, Reuse::Immediate | Reuse::SameStream)
        {
            streams.push(own);
        }
        let mut guard = self.state();
        let State { placement, lists, blocks, .. } = &mut *guard;
        let free = match backing {
            Backing::Growable(range) => Free::new(
                Freed::Range(range),
                self.memory.committed(block.size()),
                Destination::Device,
            ),
            Backing::Piece(slot) => {
                let (piece, role) =
                    (placement.piece(slot), lists.role(own, token & flag::LONG_LIVED != 0));
                let made_inside = token & flag::MADE_IN_CAPTURE != 0;
                let reuse = match captures[..] {
                    [] => Some(role),
                    [only] if made_inside && self.deferred.capture_on(own) == Some(only) => {
                        Some(Role::Capture(only, Some(own)))
                    }
                    _ => None,
                };
                if let Some(role) = reuse.filter(|_| streams.is_empty() && fences.is_empty()) {
                    lists.put(placement, &[piece], role);
                    blocks.take_back(block, token, piece.size);
                    drop(guard);
                    return self.evict_if_needed();
                }
                // The next graph of its group may be launched on any stream.
                let is_scratch = made_inside && self.settings.facts.reuse == Reuse::SameStream;
                streams.extend(is_scratch.then_some(own));
                Free { is_scratch, ..free_of(vec![piece], role, Destination::Cache) }
            }
        };
        blocks.take_back(block, token, free.bytes);
        self.deferred.push(Free { streams, fences, captures, ..free });
        drop(guard);
        self.after_deferring();
    }
}

/// Growing in place.
impl<P: Front> Engine<P> {
    pub(super) fn serve_growable(&self, request: &Request, max_size: u64) -> Result<Block> {
        let span @ 1.. = self.memory.span(request, max_size)? else {
            return Ok(Block::empty(
                request.checked_align(self.settings.facts.alignment)?,
                request.stream,
            ));
        };
        self.deferred.notice_fork(request.stream, &**self.backend());
        let mut block = self.retry(request.size, |device, _| {
            self.check_thawed()?;
            let range = device.reserve_growable(span)?;
            let blocks = &mut self.state().blocks;
            blocks.set_region(range, Some(device.region(range).clone()));
            let mut block = blocks.hand_out_growable(range, request.stream);
            blocks.label(&mut block, request);
            self.deferred.join_capture(&block, request.stream);
            Ok(Attempt::Done(block))
        })?;
        if let Err(error) = self.grow_in_place(&mut block, request.size) {
            self.deallocate(block)?;
            return Err(error);
        }
        Ok(block)
    }

    pub(super) fn grow_in_place(&self, block: &mut Block, size: u64) -> Result<()> {
        let Some((token, offset)) = check_growth(block, self.settings.owner, size)? else {
            return Ok(());
        };
        let more = size - block.size();
        self.retry(more, |device, _| {
            self.check_thawed()?;
            let mut state = self.state();
            let padded = match Backing::of(token) {
                Backing::Growable(range) => {
                    let len = self.memory.committed(size) - self.memory.committed(block.size());
                    drop(state);
                    if self.is_hopeless(device, len) {
                        return Ok(Attempt::Hopeless);
                    }
                    Attempt::Done(device.grow(range, len).map(|()| len)?)
                }
                Backing::Piece(slot) => {
                    let held = state.placement.piece(slot).size;
                    if size <= held {
                        state.blocks.grown(token, more, 0);
                        return Ok(Attempt::Done(()));
                    }
                    let State { placement, blocks, .. } = &mut *state;
                    placement.flush(&self.caches, blocks, Some(PlanExit::OtherUse));
                    let State { lists, .. } = &mut *state;
                    let (stream, apart) = (block.stream(), token & flag::LONG_LIVED != 0);
                    let list = lists.serving(stream, apart, self.deferred.capture_on(stream));
                    let want = Want { size: state.placement.round(size) - held, align: 1, list };
                    let Claim::Pages(window) = state.placement.claim(want, Site::After(slot))
                    else {
                        return Err(no_space_after());
                    };
                    drop(state);
                    self.back(device, window, &mut Tries::default())?.map(|_| want.size)
                }
            };
            Ok(padded.map(|padded| self.state().blocks.grown(token, more, padded)))
        })?;
        // SAFETY: its memory now reaches `size` bytes, all backed and the block's own.
        unsafe { block.reframe(offset, size) };
        Ok(())
    }
}
