//! Blocks that grow where they are.

use millpond_alloc_core::{Allocator, Block, Bytes, Error, PlanExit, Request, Result};

use super::ladder::Attempt;
use super::lanes::SPARE;
use super::serve::Fresh;
use super::{Engine, Turn, flag};
use crate::placement::{Piece, Placement, RegionIndex, Slot, Want};

impl<P: Placement> Engine<P> {
    /// Gives the block an address range of its own, in which nothing can come after it.
    pub(super) fn reserve_growable(&self, request: &Request, max_size: u64) -> Result<Block> {
        let paging = self.paging()?;
        let page = paging.page_size();
        let align = request.checked_align(self.facts.alignment)?;
        if align > page {
            let why = format!("a growable block is aligned to {} at most", Bytes(page));
            return Err(Error::Unsupported(why));
        }
        if request.size > max_size {
            return Err(Error::OutOfBounds { start: 0, len: request.size, bound: max_size });
        }
        let span = self.facts.padded(max_size)?.next_multiple_of(page);
        if span == 0 {
            return Ok(Block::empty(align, request.stream));
        }
        let mut block = self.climb(request.size, |turn, _| {
            if self.state().frozen {
                return Err(Error::Frozen);
            }
            let Some(range) = self.haggle((span, span), page, |size| paging.reserve(size))? else {
                return self.make_room(turn, u64::MAX);
            };
            let mut state = self.state();
            let index = state.regions.add(range).index;
            state.growables.insert(index, 0);
            state.books.misses += 1;
            let piece = Piece { slot: index, region: index, offset: 0, size: 0 };
            let mut empty = request.clone();
            empty.size = 0;
            Ok(Attempt::Done(self.hand_out(&mut state, piece, &empty, flag::GROWABLE)))
        })?;
        if let Err(error) = self.grow_in_place(&mut block, request.size) {
            self.deallocate(block)?;
            return Err(error);
        }
        Ok(block)
    }

    pub(super) fn grow_in_place(&self, block: &mut Block, size: u64) -> Result<()> {
        let Some(more) = size.checked_sub(block.size()) else {
            return Err(Error::Invalid(format!(
                "a block of {} bytes cannot grow to {size}",
                block.size()
            )));
        };
        let (Some(at), Some(token)) = (block.location(), block.token(self.owner)) else {
            return match block.location() {
                Some(_) => Err(Error::ForeignBlock),
                None if more == 0 => Ok(()),
                None => Err(no_space_after()),
            };
        };
        let (offset, bound) = (at.offset, at.region.size() - at.offset);
        let growable = token & flag::GROWABLE != 0;
        if size > bound {
            return Err(match growable {
                true => Error::OutOfBounds { start: 0, len: size, bound },
                false => no_space_after(),
            });
        }
        self.climb(more, |turn, _| {
            if self.state().frozen {
                Err(Error::Frozen)
            } else if growable {
                self.commit_to(turn, token as RegionIndex, size)
            } else {
                self.extend(turn, block, token, size)
            }
        })?;
        let mut state = self.state();
        state.books.grown(more, 0);
        if let Some((_, labelled)) = state.labels.get_mut(&token) {
            *labelled = size;
        }
        // SAFETY: the piece now reaches `size` bytes, all backed and the block's own.
        unsafe { block.reframe(offset, size) };
        Ok(())
    }

    /// Commits a growable block's range up to `size` bytes.
    fn commit_to(&self, turn: &Turn<'_>, index: RegionIndex, size: u64) -> Result<Attempt<()>> {
        let paging = self.paging()?;
        let state = self.state();
        let committed = state.growables.get(&index).copied().unwrap_or(0);
        let len = size.next_multiple_of(paging.page_size()).saturating_sub(committed);
        let (room, range) = (state.room(self.facts.total), state.regions.get(index).clone());
        let reachable = room.saturating_add(state.books.cached() + state.books.pending);
        drop(state);
        if len == 0 {
            return Ok(Attempt::Done(()));
        } else if len > reachable {
            return Ok(Attempt::Hopeless);
        } else if len > room {
            return self.make_room(turn, len - room);
        }
        // SAFETY: these are whole pages of the block's own range, past all that it committed.
        let answer = unsafe { paging.commit(range.at(committed), len) };
        self.state().books.device_calls += 1;
        match answer {
            Err(Error::DeviceFull(_)) => return self.make_room(turn, len),
            answer => answer?,
        }
        let mut state = self.state();
        state.growables.insert(index, committed + len);
        state.books.acquired(len);
        state.books.grown(0, len);
        Ok(Attempt::Done(()))
    }

    /// Extends an ordinary block over the free or unbacked bytes after it.
    fn extend(&self, turn: &Turn<'_>, block: &Block, token: u64, size: u64) -> Result<Attempt<()>> {
        let mut state = self.state();
        let slot = token as Slot;
        let held = state.placement.piece(slot).size;
        if size <= held {
            return Ok(Attempt::Done(()));
        }
        state.leave_plan(PlanExit::OtherUse);
        let lane = state.lanes.of(block.stream(), token & flag::LONG_LIVED != 0);
        let want = Want { size: state.placement.round(size) - held, align: 1, lane };
        let ranges = state.placement.ranges();
        let window = ranges.and_then(|ranges| ranges.claim_after(slot, want, SPARE));
        drop(state);
        let backed =
            self.back_window(turn, window.ok_or_else(no_space_after)?, &mut Fresh::new())?;
        Ok(backed.map(|added| {
            let mut state = self.state();
            state.books.grown(0, added.size);
            if let Some(ranges) = state.placement.ranges() {
                ranges.join(slot);
            }
        }))
    }
}

fn no_space_after() -> Error {
    Error::Unsupported("the bytes after the block are taken, so it cannot grow in place".into())
}
