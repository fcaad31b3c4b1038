//! Getting memory from the device for a request that nothing cached can serve.

use millpond_alloc_core::internal::{Destination, Free};
use millpond_alloc_core::{Error, PagingMode, Result, Stats};

use super::{Engine, State};
use crate::attempt::Attempt;
use crate::free_lists::{Freed, Role};
use crate::front::Front;
use crate::memory::{DeviceGuard, Fresh};
use crate::piece::{Area, Piece, RegionIndex, Sources, Want};
use crate::placement::{Claim, Pick, Site, Window};

/// Slots have 32 bits, and each block can leave a free node and a gap beside it.
const MAX_BLOCKS: u64 = 1 << 30;

/// A pool stitches, or moves the CPU's pages, rather than reserve more than its live bytes and this fraction of them.
const SLACK: u64 = 200;

/// Past this fraction, it leaves its plan rather than grow.
const PLAN_SLACK: u64 = 100;

/// What one request has been through, from try to try.
#[derive(Default)]
pub(super) struct Tries {
    /// The bytes of its piece that the last try got from the device.
    pub(super) fresh: Fresh,
    /// Whether it is for a plan, which then does not give way to it.
    pub(super) is_arena: bool,
    asked: bool,
    shed: bool,
    pub(super) stitch_failed: bool,
    refused: bool,
}

impl<P: Front> Engine<P> {
    /// Whether `size` more bytes are out of reach, even with all the memory that is not in use.
    pub(super) fn is_hopeless(&self, device: &mut DeviceGuard<'_>, size: u64) -> bool {
        if !P::SPLITS && size <= self.memory.room() {
            return false;
        }
        let Stats { cached, pending, active, .. } = self.totals(&self.state());
        let lacking = size.saturating_sub(cached + pending);
        lacking > device.room_for(lacking) || active >= MAX_BLOCKS
    }

    /// One try at getting the wanted piece, unless it was `cached`.
    pub(super) fn supply(
        &self,
        device: &mut DeviceGuard<'_>,
        (want, from): (Want, Sources),
        cached: Option<Piece>,
        tries: &mut Tries,
    ) -> Result<Attempt<Piece>> {
        tries.fresh.clear();
        if let Some(piece) = cached {
            return Ok(Attempt::Done(piece));
        } else if self.is_hopeless(device, want.size) {
            return Ok(Attempt::Hopeless);
        }
        let mut state = self.state();
        let Stats { live, peak_live, reserved, .. } =
            if P::SPLITS { self.totals(&state) } else { Stats::default() };
        let (needed, grown) = (peak_live.max(live + want.size), reserved + want.size);
        // A plan's idle memory must not cost the pool more than it could have saved.
        let is_dear = grown > needed + needed / PLAN_SLACK
            && (self.memory.paging() == PagingMode::Stitch || state.lists.has_several());
        if is_dear && !tries.is_arena && state.placement.relax(grown) {
            return Ok(Attempt::Again(None));
        } else if !std::mem::replace(&mut tries.asked, true) && state.lists.has_several() {
            return Ok(Attempt::Ask(state.lists.stream(want.list), want.size));
        }
        let headroom = if tries.stitch_failed || !P::SPLITS {
            u64::MAX
        } else if from.has_far() {
            0
        } else {
            (needed + needed / SLACK).saturating_sub(reserved).min(self.memory.room())
        };
        let mut claim = state.placement.claim(want, Site::Anywhere { from, headroom });
        if let Claim::Pages(window) = &mut claim
            && self.memory.moves_cheaply()
        {
            window.move_from = reserved.saturating_add(headroom);
        }
        if P::SPLITS
            && matches!(claim, Claim::Region(_))
            && !std::mem::replace(&mut tries.shed, true)
        {
            // Empty regions that could have served it, had they been large enough, go first.
            return Ok(Attempt::Again(self.release_idle(&mut state, want.list)));
        }
        drop(state);
        let outcome = self.fulfil(device, want, claim, tries);
        // A driver may offer paging and then refuse it. Once could be chance.
        let Some(why) = device.take_refusal() else { return outcome };
        if !std::mem::replace(&mut tries.refused, true) {
            return Ok(Attempt::Again(None));
        }
        let Ok(area) = device.stop_paging(want, why) else { return outcome };
        let mut state = self.state();
        state.placement.stop_paging();
        state.lists.separate_long_lived();
        drop(state);
        self.fulfil(device, want, self.admit(device, area, want), tries)
    }

    fn fulfil(
        &self,
        device: &mut DeviceGuard<'_>,
        want: Want,
        claim: Claim,
        tries: &mut Tries,
    ) -> Result<Attempt<Piece>> {
        let lacking = || want.size.saturating_sub(self.memory.room());
        let area = match claim {
            Claim::Ready(piece) => return Ok(Attempt::Done(piece)),
            Claim::Blocked => return Ok(Attempt::Hopeless),
            Claim::Pages(window) => return self.back(device, window, tries),
            Claim::Region(_) if !self.settings.evict_at_limit && lacking() > 0 => {
                return Ok(Attempt::Short(lacking()));
            }
            Claim::Region(size) => {
                device.acquire(want, size).inspect(|area| tries.fresh.push(0..area.size))?
            }
            // No page can move now, so a new range would stay empty.
            Claim::Addresses if !self.deferred.can_release() && lacking() > 0 => {
                return Ok(Attempt::Short(want.size));
            }
            Claim::Addresses => device.reserve(want)?,
        };
        self.fulfil(device, want, self.admit(device, area, want), tries)
    }

    fn admit(&self, device: &DeviceGuard<'_>, area: Area, want: Want) -> Claim {
        let mut state = self.state();
        state.blocks.set_region(area.index, Some(device.region(area.index).clone()));
        state.placement.claim(want, Site::New(area))
    }

    /// Puts memory behind a window: new pages while there is room, then idle ones from elsewhere.
    pub(super) fn back(
        &self,
        device: &mut DeviceGuard<'_>,
        mut window: Window,
        tries: &mut Tries,
    ) -> Result<Attempt<Piece>> {
        let backed = device
            .commit(&mut window, &mut tries.fresh)
            .and_then(|()| self.move_into(device, &mut window))
            .and_then(|()| match std::mem::replace(&mut window.move_from, u64::MAX) {
                u64::MAX => Ok(()),
                _ => device.commit(&mut window, &mut tries.fresh),
            });
        let outcome = backed.and_then(|()| match window.missing() {
            0 if window.needs_stitch() => match self.stitch(device, &mut window) {
                // With no room for the mappings, the next try grows instead.
                Err(Error::DeviceFull(_) | Error::TooLarge { .. }) => {
                    tries.stitch_failed = true;
                    Ok(Attempt::Again(None))
                }
                stitched => {
                    // What is fresh goes by its home offsets.
                    tries.fresh.clear();
                    stitched.map(Attempt::Done)
                }
            },
            0 => Ok(Attempt::Done(())),
            // Room is made while the window still stands, so that its own pages are not chosen.
            lacking => self.make_room(device, lacking),
        });
        let settled = self.state().placement.settle(window);
        if let Err(Some(range)) = settled {
            self.release_range(device, range)?;
        }
        Ok(outcome?.map(|()| settled.unwrap_or_else(|_| unreachable!("it lacked nothing"))))
    }

    /// Even bare addresses go back only outside a capture's scope, so they queue.
    fn release_range(&self, device: &mut DeviceGuard<'_>, range: RegionIndex) -> Result<()> {
        self.deferred.push(Free::new(Freed::Range(range), 0, Destination::Device));
        self.release_ready(device)
    }

    /// Maps a window's pages side by side, and sends off the stitches that pass their bound.
    fn stitch(&self, device: &mut DeviceGuard<'_>, window: &mut Window) -> Result<()> {
        let pieces = window.mapped();
        let area = device.reserve_stitch(&pieces)?;
        // SAFETY: a window maps whole handles.
        if let Err(error) = unsafe { device.stitch(area, &pieces) } {
            return self.release_range(device, area.index).and(Err(error));
        }
        window.stitch = Some(area);
        let state = &mut *self.state();
        state.blocks.set_region(area.index, Some(device.region(area.index).clone()));
        let old = self.withdraw(state, Pick::Excess, |_| true);
        self.send(state, old, Destination::Device);
        Ok(())
    }

    fn move_into(&self, device: &mut DeviceGuard<'_>, window: &mut Window) -> Result<()> {
        while let Some(gap) = window.next_gap().filter(|_| self.memory.paging() == PagingMode::Move)
        {
            let sources = self
                .withdraw(&mut self.state(), Pick::Idle(gap.size), |s| s.is_none())
                .into_pieces();
            if sources.is_empty() {
                break;
            }
            for (index, &source) in sources.iter().enumerate() {
                // SAFETY: these are whole pages of lists that no queued work can touch, and no
                // more of them than the gap holds. Once moved, they are gone from where they were.
                let moved = unsafe {
                    // A range that they leave empty has no pages, so its release cannot fail.
                    device.move_pages(source, window).map(|()| _ = self.forget(device, source))
                };
                if let Err(error) = moved {
                    let State { placement, lists, .. } = &mut *self.state();
                    lists.put(placement, &sources[index..], Role::Spare);
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}
