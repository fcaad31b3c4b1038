//! Getting memory from the device for a request that nothing cached can serve.

use millpond_alloc_core::{Error, Paging, Region, Result};

use super::ladder::Attempt;
use super::lanes::SPARE;
use super::pending::{Parked, Then};
use super::serve::Fresh;
use super::state::State;
use super::{AtLimit, Engine, Turn};
use crate::best_fit::{Ranges, Window};
use crate::lock::Guard;
use crate::placement::{Lane, Piece, Placement, Want};

/// Addresses are plentiful but not endless: a process has 128 TiB of them, for all its pools.
const MAX_RANGE: u64 = 1 << 40;

/// Slots have 32 bits, and each block can leave a free node and a gap beside it.
const MAX_BLOCKS: u64 = 1 << 30;

impl<P: Placement> Engine<P> {
    /// One try at getting the wanted piece, unless it was `cached`. `shed` lasts from try to try.
    pub(super) fn supply(
        &self,
        turn: &Turn<'_>,
        mut state: Guard<'_, State<P>>,
        want: Want,
        cached: Option<Piece>,
        shed: &mut bool,
        fresh: &mut Fresh,
    ) -> Result<Attempt<Piece>> {
        let reachable = state.room(self.facts.total).saturating_add(state.books.cached());
        let hopeless = want.size > reachable.saturating_add(state.books.pending)
            || state.books.active() >= MAX_BLOCKS;
        let paged = state.is_paged();
        drop(state);
        match cached {
            Some(piece) => Ok(Attempt::Done(piece)),
            None if hopeless => Ok(Attempt::Hopeless),
            None if paged => self.supply_pages(turn, want, fresh),
            None if P::SPLITS && !std::mem::replace(shed, true) => self.shed(turn, want.lane),
            None => self.supply_region(turn, want, fresh),
        }
    }

    pub(super) fn paging(&self) -> Result<&dyn Paging> {
        self.backend.paging().ok_or_else(|| {
            Error::Unsupported(format!("{} has no paging, so blocks cannot grow", self.facts.name))
        })
    }

    /// Asks for `size` bytes, halving down to `need` while the device refuses. Devices refuse
    /// sizes that they advertise, and `ulimit -v` refuses addresses.
    pub(super) fn haggle(
        &self,
        (need, mut size): (u64, u64),
        grain: u64,
        ask: impl Fn(u64) -> Result<Region>,
    ) -> Result<Option<Region>> {
        if self.state().regions.len() >= self.facts.max_regions {
            return Ok(None);
        }
        loop {
            let answer = ask(size);
            self.state().books.device_calls += 1;
            match answer {
                Ok(region) => return Ok(Some(region)),
                Err(Error::DeviceFull(_) | Error::TooLarge { .. }) if size > need => {
                    size = need.max(size / 2 / grain * grain);
                }
                Err(Error::DeviceFull(_)) => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }

    /// Gives back the empty regions that could have served `lane`, had they been large enough.
    fn shed(&self, turn: &Turn<'_>, lane: Lane) -> Result<Attempt<Piece>> {
        let mut state = self.state();
        let own = state.lanes.stream(lane);
        let empty = state.withdraw_idle(u64::MAX, |stream| stream.is_none() || stream == own);
        drop(state);
        Ok(self.settle(turn, empty, Then::Release)?.pop().map_or(Attempt::Again, Attempt::After))
    }

    fn supply_region(
        &self,
        turn: &Turn<'_>,
        want: Want,
        fresh: &mut Fresh,
    ) -> Result<Attempt<Piece>> {
        let state = self.state();
        let (grain, room) = (self.facts.alignment, state.room(self.facts.total));
        let wished =
            state.placement.region_size(want.size, state.books.reserved(), state.regions.len());
        drop(state);
        if want.size > room && self.at_limit == AtLimit::Fail {
            return Ok(Attempt::Short(want.size - room));
        } else if want.size > room {
            return self.make_room(turn, want.size - room);
        }
        let size = (wished.min(room).min(self.facts.max_region) / grain * grain).max(want.size);
        let acquire = |size| self.backend.acquire(size, want.align);
        let Some(region) = self.haggle((want.size, size), grain, acquire)? else {
            return self.make_room(turn, want.size);
        };
        fresh.push(0..region.size());
        let mut state = self.state();
        state.books.acquired(region.size());
        let area = state.regions.add(region);
        Ok(Attempt::Done(state.placement.add_region(area, want)))
    }

    fn supply_pages(
        &self,
        turn: &Turn<'_>,
        want: Want,
        fresh: &mut Fresh,
    ) -> Result<Attempt<Piece>> {
        let claimed = self.state().placement.ranges().and_then(|r| r.claim(want, SPARE));
        if let Some(window) = claimed {
            return self.back_window(turn, window, fresh);
        }
        let state = self.state();
        if !state.is_calm() && want.size > state.room(self.facts.total) {
            // No page can move now, so a new range would stay empty.
            return Ok(Attempt::Short(want.size));
        }
        drop(state);
        let paging = self.paging()?;
        let page = paging.page_size();
        let need = (want.size + want.align.saturating_sub(page)).next_multiple_of(page);
        // Moving pages leaves gaps behind, so a range needs more addresses than there is memory.
        let wished = self.facts.total.saturating_mul(2).min(MAX_RANGE).min(self.facts.max_region);
        let sizes = (need, need.max(wished / page * page));
        let Some(range) = self.haggle(sizes, page, |size| paging.reserve(size))? else {
            return self.make_room(turn, u64::MAX);
        };
        let mut state = self.state();
        let area = state.regions.add(range);
        let claimed = state.placement.ranges().map(|ranges| ranges.add_range(area, want));
        drop(state);
        claimed.map_or(Ok(Attempt::Hopeless), |window| self.back_window(turn, window, fresh))
    }

    /// Puts memory behind a window: new pages while there is room, then idle ones from elsewhere.
    pub(super) fn back_window(
        &self,
        turn: &Turn<'_>,
        mut window: Window,
        fresh: &mut Fresh,
    ) -> Result<Attempt<Piece>> {
        let backed = self.commit_into(&mut window, fresh);
        let backed = backed.and_then(|()| self.move_into(turn, &mut window));
        if window.missing() == 0 {
            let piece = self.state().placement.ranges().map(|ranges| ranges.complete(window));
            return Ok(piece.map_or(Attempt::Hopeless, Attempt::Done));
        }
        // Room is made while the window still stands, so that its own pages are not chosen.
        let outcome = backed.and_then(|()| self.make_room(turn, window.missing()));
        let abandon = |ranges: &mut Ranges| ranges.abandon(window, SPARE);
        let emptied = self.state().placement.ranges().and_then(abandon);
        if let Some(region) = emptied {
            // Even bare addresses go back only outside a capture's scope.
            let range = vec![Piece { slot: region, region, offset: 0, size: 0 }];
            self.state().pending.due.push(Parked::new(range, Then::ReleaseRange, Vec::new()));
            self.release_due(turn)?;
        }
        outcome
    }

    fn commit_into(&self, window: &mut Window, fresh: &mut Fresh) -> Result<()> {
        let mut most = u64::MAX;
        while let Some(gap) = window.next_gap() {
            let paging = self.paging()?;
            let state = self.state();
            let len = gap.size.min(most).min(state.room(self.facts.total.min(state.ceiling)));
            let (len, range) =
                (len & !(paging.page_size() - 1), state.regions.get(gap.region).clone());
            drop(state);
            if len == 0 {
                break;
            }
            // SAFETY: the window holds these whole pages of the range, and none is committed.
            let committed = unsafe { paging.commit(range.at(gap.offset), len) };
            let mut state = self.state();
            state.books.device_calls += 1;
            match committed {
                Ok(()) => {
                    state.books.acquired(len);
                    window.advance(len);
                    fresh.push(gap.offset..gap.offset + len);
                }
                // Others use the device too, so only asking tells how much it has left.
                Err(Error::DeviceFull(_)) => most = len / 2,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn move_into(&self, turn: &Turn<'_>, window: &mut Window) -> Result<()> {
        while let Some(gap) = window.next_gap() {
            let sources = self.state().withdraw_idle(gap.size, |stream| stream.is_none());
            if sources.is_empty() {
                break;
            }
            let mut offset = gap.offset;
            let mut moved = Ok(());
            for (source, _) in sources {
                moved = moved.and_then(|()| self.move_pages(turn, source, Piece { offset, ..gap }));
                match moved {
                    Ok(()) => window.advance(source.size),
                    Err(_) => drop(self.state().placement.put(source.slot, SPARE)),
                }
                offset += source.size;
            }
            moved?;
        }
        Ok(())
    }

    fn move_pages(&self, turn: &Turn<'_>, from: Piece, to: Piece) -> Result<()> {
        let mut state = self.state();
        state.books.device_calls += 1;
        let [source, target] = [from, to].map(|piece| state.regions.get(piece.region).clone());
        drop(state);
        // SAFETY: `from` is whole pages withdrawn from a lane that no queued work can touch, and
        // `to` starts at least as many uncommitted pages that a window holds.
        unsafe {
            self.paging()?.move_pages(source.at(from.offset), target.at(to.offset), from.size)
        }?;
        drop((source, target));
        self.forget(turn, from, 0);
        Ok(())
    }
}
