//! Allocation beyond the plain hit: labels, hints, captures, zeroing and misses.

use std::ops::Range;

use millpond_alloc_core::{Allocator, Block, Error, Owner, Request, Result, Stream};

use super::cache::{LEAST_BATCH, Wish, shelf_bits};
use super::ladder::Attempt;
use super::lanes::SPARE;
use super::state::State;
use super::{Engine, Turn, flag};
use crate::placement::{Piece, Placement, Slot, Want};

/// Offsets of a region whose memory came from the device in this very call.
pub(super) type Fresh = Vec<Range<u64>>;

#[inline]
pub(super) fn token<P: Placement>(piece: Piece, stream: Stream, flags: u64) -> u64 {
    let shelf = if P::THREAD_CACHES { shelf_bits(piece.size, stream) } else { 0 };
    u64::from(piece.slot) | flags | shelf
}

impl<P: Placement> Engine<P> {
    #[inline(always)]
    pub(super) fn block(
        &self,
        state: &mut State<P>,
        piece: Piece,
        request: &Request,
        flags: u64,
    ) -> Block {
        let token = token::<P>(piece, request.stream, flags);
        state.block(piece, request.size, request.stream, self.owner, token)
    }

    /// Enters a taken piece in the books, and makes its block.
    pub(super) fn hand_out(
        &self,
        state: &mut State<P>,
        piece: Piece,
        request: &Request,
        mut flags: u64,
    ) -> Block {
        state.books.allocated(request.size, piece.size);
        if state.captures.recording_on(request.stream).is_some() {
            flags |= flag::MADE_IN_CAPTURE;
        }
        if self.sets_apart(state, request) {
            flags |= flag::LONG_LIVED;
        }
        if P::THREAD_CACHES && request.align > self.facts.alignment {
            flags |= flag::OVER_ALIGNED;
        }
        let flags = state.note_label(piece, request, flags);
        let block = self.block(state, piece, request, flags);
        state.join_capture(&block, request.stream);
        block
    }

    /// A long-lived block would pin a shared region. Pages are too small for that to matter.
    fn sets_apart(&self, state: &mut State<P>, request: &Request) -> bool {
        request.long_lived && P::SPLITS && !state.is_paged()
    }

    /// The thread may only have used another pool last.
    #[inline(never)]
    pub(super) fn allocate_past_thread(&self, request: &Request) -> Result<Block> {
        match self.switch_cache().then(|| self.take_from_thread(request)).flatten() {
            Some(block) => {
                self.announce(request, true);
                Ok(block)
            }
            None => self.allocate_plainly(request),
        }
    }

    /// Serves a request that [is plain](Self::is_plain).
    #[inline(always)]
    pub(super) fn allocate_plainly(&self, request: &Request) -> Result<Block> {
        if request.stream == Stream::DEFAULT {
            self.allocate_on(Stream::DEFAULT, request)
        } else {
            self.allocate_on_other_stream(request)
        }
    }

    /// A copy of its own, so that the default stream's has a constant for its lane.
    #[inline(never)]
    fn allocate_on_other_stream(&self, request: &Request) -> Result<Block> {
        self.allocate_on(request.stream, request)
    }

    #[inline(always)]
    fn allocate_on(&self, stream: Stream, request: &Request) -> Result<Block> {
        let mut guard = self.state();
        let state = &mut *guard;
        if state.is_calm() {
            let size = state.placement.round(request.size);
            let lane = state.lanes.of(stream, false);
            let want = Want { size, align: self.facts.alignment, lane };
            if let Some(piece) = state.placement.hit(want) {
                state.books.allocated(request.size, piece.size);
                let block = self.block(state, piece, request, 0);
                if let Some(classes) = state.placement.size_classes()
                    && let Some(kind) = classes.kind_to_lend(piece.slot, lane)
                    && let free @ LEAST_BATCH.. = classes.free_of(kind)
                {
                    let wish = Wish { class: size, stream, kind };
                    self.stock_cache(state, |cache, state| cache.refill(state, wish, free));
                }
                drop(guard);
                self.announce(request, true);
                return Ok(block);
            }
        }
        drop(guard);
        self.allocate_slowly(request, false)
    }

    #[inline(never)]
    pub(super) fn allocate_slowly(&self, request: &Request, zeroed: bool) -> Result<Block> {
        self.count_failure(self.serve(request).and_then(|(block, fresh)| {
            if zeroed && let Err(error) = self.zero(&block, fresh) {
                self.deallocate(block)?;
                return Err(error);
            }
            Ok(block)
        }))
    }

    fn serve(&self, request: &Request) -> Result<(Block, Fresh)> {
        let align = request.checked_align(self.facts.alignment)?;
        self.facts.padded(request.size)?;
        if P::THREAD_CACHES
            && request.size > 0
            && align == self.facts.alignment
            && self.find_cache()
            && let Some(block) = self.take_shelved(request)
        {
            self.announce(request, true);
            return Ok((block, Fresh::new()));
        }
        let mut state = self.state();
        if request.size == 0 && !state.frozen {
            return Ok((Block::empty(align, request.stream), Fresh::new()));
        }

        let want = self.want(&mut state, request, align)?;
        if let Some(piece) = state.take_cached(want, request) {
            state.placement.served(piece, want);
            let block = self.hand_out(&mut state, piece, request, 0);
            drop(state);
            self.announce(request, true);
            return Ok((block, Fresh::new()));
        }
        drop(state);
        self.start_plan(request.stream);
        let mut shed = false;
        let (block, fresh, hit) = self.climb(request.size, |turn, gathered| {
            self.attempt(turn, request, align, gathered, &mut shed)
        })?;
        self.announce(request, hit);
        Ok((block, fresh))
    }

    /// Takes a block that this thread keeps, for a request with a label or a hint too.
    fn take_shelved(&self, request: &Request) -> Option<Block> {
        let block = self.take_from_thread(request)?;
        if request.label.is_none() {
            return Some(block);
        }
        let mut state = self.state();
        let piece = state.placement.piece(block.token(self.owner)? as Slot);
        let flags = state.note_label(piece, request, 0);
        state.husks.push(block);
        Some(self.block(&mut state, piece, request, flags))
    }

    /// The lane is looked up afresh under each hold of the lock, since lanes come and go.
    fn want(&self, state: &mut State<P>, request: &Request, align: u64) -> Result<Want> {
        if state.frozen {
            return Err(Error::Frozen);
        }
        let long_lived = self.sets_apart(state, request);
        let lane = state.lanes.of(request.stream, long_lived);
        Ok(Want { size: state.placement.round(request.size), align, lane })
    }

    /// One try at a block. It comes with its fresh bytes, and with whether it was a hit.
    fn attempt(
        &self,
        turn: &Turn<'_>,
        request: &Request,
        align: u64,
        gathered: bool,
        shed: &mut bool,
    ) -> Result<Attempt<(Block, Fresh, bool)>> {
        let mut state = self.state();
        let want = self.want(&mut state, request, align)?;
        let apart = self.sets_apart(&mut state, request);
        let cached = state.take_cached(want, request).or_else(|| {
            (!apart || gathered).then(|| state.placement.take(Want { lane: SPARE, ..want }))?
        });
        let mut fresh = Fresh::new();
        let supplied = self.supply(turn, state, want, cached, shed, &mut fresh)?;
        Ok(supplied.map(|piece| {
            let mut state = self.state();
            state.books.misses += u64::from(cached.is_none());
            if P::SPLITS && !apart {
                // Spare ranges merge with nothing, so leaving them would fragment the pool.
                state.move_lane(SPARE, want.lane);
            }
            state.placement.served(piece, want);
            (self.hand_out(&mut state, piece, request, 0), fresh, cached.is_some())
        }))
    }

    /// Zeroes the bytes of a new block that the system did not zero for us.
    fn zero(&self, block: &Block, mut fresh: Fresh) -> Result<()> {
        let Some(at) = block.location() else { return Ok(()) };
        let (mut from, end) = (at.offset, at.offset + block.size());
        if !self.facts.fresh_is_zero {
            fresh.clear();
        }
        for skipped in fresh.into_iter().chain(std::iter::once(end..end)) {
            let len = skipped.start.min(end).saturating_sub(from);
            if len > 0 {
                // SAFETY: these bytes lie in a new block, which is safe to use on its own stream.
                unsafe { self.backend.fill(at.region.at(from), len, 0, block.stream()) }?;
            }
            from = skipped.end;
        }
        Ok(())
    }
}

impl<P: Placement> State<P> {
    /// Makes the block for a piece that was just taken. `owner` is the engine's.
    #[inline(always)]
    pub(super) fn block(
        &mut self,
        piece: Piece,
        size: u64,
        stream: Stream,
        owner: Owner,
        token: u64,
    ) -> Block {
        let at = self.regions.get(piece.region).at(piece.offset);
        // SAFETY: the piece is backed and nobody else's. Its region stays in its `Arc` until every
        // piece of it is free, and is leaked if we are dropped first. Husks are unmarked blocks of
        // our own.
        unsafe {
            match self.husks.pop() {
                Some(mut husk) => {
                    husk.renew(at, size, stream, token);
                    husk
                }
                None => {
                    std::hint::cold_path();
                    Block::new(at, size, stream, owner, token)
                }
            }
        }
    }

    /// Remembers the request's label, if it has one, and returns the block's flags.
    fn note_label(&mut self, piece: Piece, request: &Request, flags: u64) -> u64 {
        let Some(label) = &request.label else { return flags };
        let flags = flags | flag::LABELLED;
        self.labels.insert(token::<P>(piece, request.stream, flags), (label.clone(), request.size));
        flags
    }

    pub(super) fn is_paged(&mut self) -> bool {
        self.placement.ranges().is_some_and(|ranges| ranges.is_paged())
    }

    /// Takes what a capture on the request's stream has freed, or else what the stream has.
    fn take_cached(&mut self, want: Want, request: &Request) -> Option<Piece> {
        if let Some(scope) = self.captures.recording_on(request.stream)
            && let Some(piece) = self.placement.take(Want { lane: scope.lane, ..want })
        {
            self.books.held -= piece.size;
            return Some(piece);
        }
        self.placement.take(want)
    }
}
