//! A block's life: handing it out and taking it back.

use millpond_alloc_core::internal::{Destination, Free, events};
use millpond_alloc_core::{Allocator, Block, Error, PagingMode, Request, Result, Reuse, Stream};

use super::budget::Cache;
use super::supply::Tries;
use super::{Engine, State};
use crate::blocks::{Backing, flag};
use crate::free_lists::{Role, free_of};
use crate::front::Front;
use crate::memory::Fresh;
use crate::piece::{Piece, Slot, Sources, Want};

/// Smaller requests take spare memory without asking whether their stream's own has come back.
const WORTH_A_POLL: u64 = 2 << 20;

/// What a request's piece must have.
#[derive(Clone, Copy)]
struct Needs {
    room: u64,
    /// One, unless the device's own alignment is too little.
    align: u64,
    is_growable: bool,
}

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
        if self.deferred.can_hit() {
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
        self.count_failure(self.serve(request, None).and_then(|(block, fresh)| {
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

    /// A block that is to grow and shrink inside its piece gets one of `max_size`.
    pub(super) fn serve(&self, request: &Request, max_size: Option<u64>) -> Result<(Block, Fresh)> {
        let room = max_size.unwrap_or(request.size);
        self.settings.generation.check()?;
        let facts = &self.settings.facts;
        let align = request.checked_align(facts.alignment)?;
        if facts.padded(room)? == 0 {
            return self
                .check_thawed()
                .map(|()| (Block::empty(align, request.stream), Fresh::new()));
        }
        let align = if align > facts.alignment { align } else { 1 };
        self.deferred.notice_fork(request.stream, &**self.backend());
        let mut tries = Tries::default();
        let needs = Needs { room, align, is_growable: max_size.is_some() };
        let cached = match request.address {
            Some(address) => Some(self.take_scratch_at(address.get(), request, needs)?),
            None => self.take_cached(request, needs)?,
        };
        let (block, hit) = match cached {
            Some(block) => (block, true),
            None => self.retry(self.before_a_miss(room), |device, gathered| {
                let mut state = self.state();
                let (want, from, mut cached) = self.take(&mut state, request, needs)?;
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
                    (self.hand_out(state, piece, want, request, needs), cached.is_some())
                }))
            })?,
        };
        events::allocated(&facts.name, request, hit);
        Ok((block, tries.fresh))
    }

    /// Returns `size`, and the least that the pool must reserve in order to hold it.
    fn before_a_miss(&self, size: u64) -> (u64, u64) {
        self.before_growing(Cache::Blocks, size);
        let has_pages = self.memory.paging() != PagingMode::Off;
        (
            size,
            if has_pages {
                self.memory.committed(size)
            } else {
                self.state().placement.round(size)
            },
        )
    }

    fn take_cached(&self, request: &Request, needs: Needs) -> Result<Option<Block>> {
        let is_usual = needs.align == 1 && !needs.is_growable;
        if let Some(mut block) = is_usual.then(|| P::take_kept(&self.caches, request)).flatten() {
            if request.label.is_some() {
                self.state().blocks.label(&mut block, request);
            }
            return Ok(Some(block));
        }
        let mut guard = self.state();
        let state = &mut *guard;
        let (want, from, mut piece) = self.take(state, request, needs)?;
        // A stream's own blocks that wait for a fence come before what others could use.
        let may_borrow = want.size < WORTH_A_POLL || !self.deferred.is_returning();
        if piece.is_none() && may_borrow && !state.lists.sets_apart(request) {
            piece = state.placement.borrow(want, from);
        }
        if let Some(piece) = piece {
            return Ok(Some(self.hand_out(state, piece, want, request, needs)));
        }
        let list = state.lists.of(request.stream);
        if state.placement.missed((&self.caches, &mut state.blocks), list) {
            drop(guard);
            (self.on_start)(self);
        }
        Ok(None)
    }

    #[cold]
    fn take_scratch_at(&self, address: u64, request: &Request, needs: Needs) -> Result<Block> {
        let state = &mut *self.state();
        self.check_thawed()?;
        let (Needs { room: size, align, .. }, stream) = (needs, request.stream);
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
        Ok(self.hand_out(state, piece, want, request, needs))
    }

    /// Tries the request's first list. Lists come and go, so they are looked up afresh under each
    /// hold of the lock.
    fn take(
        &self,
        state: &mut State<P>,
        request: &Request,
        Needs { room, align, .. }: Needs,
    ) -> Result<(Want, Sources, Option<Piece>)> {
        self.check_thawed()?;
        let State { placement, lists, .. } = state;
        let capture = self.deferred.capture_on(request.stream);
        let list = match lists.sets_apart(request) {
            false if capture.is_none() => lists.of(request.stream),
            apart => lists.serving(request.stream, apart, capture),
        };
        let want = Want { size: placement.round(room), align, list };
        let from = lists.sources(request.stream, list, capture);
        Ok((want, from, if from.has_far() { None } else { placement.take(want) }))
    }

    pub(super) fn check_thawed(&self) -> Result<()> {
        if self.deferred.is_frozen() { Err(Error::Frozen) } else { self.check_unpaused() }
    }

    pub(super) fn check_unpaused(&self) -> Result<()> {
        if self.deferred.is_paused() { Err(Error::Paused) } else { Ok(()) }
    }

    fn hand_out(
        &self,
        state: &mut State<P>,
        piece: Piece,
        want: Want,
        request: &Request,
        needs: Needs,
    ) -> Block {
        let capture = self.deferred.capture_on(request.stream);
        if capture.is_none() {
            if P::SPLITS && !state.lists.sets_apart(request) {
                state.lists.adopt_spare(&mut state.placement, want.list);
            }
            state.placement.served(piece, want);
        }
        let flags = u64::from(capture.is_some()) * flag::MADE_IN_CAPTURE
            + u64::from(state.lists.sets_apart(request)) * flag::LONG_LIVED
            + u64::from(P::KEEPS_BLOCKS && want.align > 1 || needs.is_growable) * flag::ODD_SIZE;
        let mut block = state.blocks.hand_out(piece, request, flags);
        state.blocks.label(&mut block, request);
        capture.inspect(|&capture| block.note_capture(capture));
        block
    }

    #[inline(never)]
    pub(super) fn free_slowly(&self, block: Block, token: u64) {
        let (own, slot) = match Backing::of(token) {
            Backing::Piece(slot) => (block.stream(), slot),
            Backing::Growable(range) => return self.free_range(block, token, range),
        };
        let (mut streams, mut fences, captures) =
            (block.other_streams(), Vec::new(), block.captures());
        if token & flag::ANY == 0 && block.is_unmarked() && self.deferred.capture_on(own).is_none()
        {
            match self.backend().record(own) {
                Ok(None) => return self.free_plainly(block, token),
                Ok(Some(fence)) => fences.push(fence),
                Err(_) => streams.push(own),
            }
        } else if !matches!(self.settings.facts.reuse, Reuse::Immediate | Reuse::SameStream) {
            streams.push(own);
        }
        let mut guard = self.state();
        let State { placement, lists, blocks, .. } = &mut *guard;
        let (piece, role) = (placement.piece(slot), lists.role(own, token & flag::LONG_LIVED != 0));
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
        let free = free_of(vec![piece], role, Destination::Cache);
        blocks.take_back(block, token, free.bytes);
        self.deferred.push(Free { streams, fences, captures, is_scratch, ..free });
        drop(guard);
        self.after_deferring();
    }
}
