//! Finds whether live bytes rise from step to step, and at which sites.
//!
//! Bytes are compared at the ends of steps, once set-up and warm-up are over. A site grows if it
//! ends higher, rises repeatedly and seldom falls, and its lowest point in the later half of the
//! steps is above that of the earlier half. The last rule excuses a cache that fills and empties.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::history::Life;

/// With fewer, growth cannot be told from set-up.
pub(super) const MIN_STEPS: u64 = 3;

#[derive(Debug)]
pub(super) struct Growth {
    pub(super) site: usize,
    /// Bytes gained over `steps` steps, in `rises` of which the site rose.
    pub(super) bytes: u64,
    pub(super) steps: u64,
    pub(super) rises: u64,
    /// Of the blocks that those steps left behind, the size that holds the most, and its count.
    pub(super) left_behind: Option<(u64, u64)>,
}

/// Growth of all live bytes, however many sites share it.
#[derive(Debug)]
pub(super) struct Leak {
    pub(super) per_step: u64,
    /// The site that is most to blame, and its share.
    pub(super) site: usize,
    pub(super) site_per_step: u64,
    /// How many sites gained.
    pub(super) sites: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Track {
    live: u64,
    touched: bool,
    first: u64,
    last: u64,
    /// The fewest bytes in the earlier and the later half.
    floors: [u64; 2],
    rises: u64,
    falls: u64,
}

#[derive(Debug)]
pub(super) struct GrowthWatch {
    tracks: Vec<Track>,
    whole: Track,
    /// The sites that changed in this step, so that a step does not cost a look at every site.
    touched: Vec<usize>,
    step: u64,
    /// The first step of the earlier and of the later half.
    halves: [u64; 2],
}

impl GrowthWatch {
    pub(super) fn new(steps: u64) -> Self {
        let first = if steps > MIN_STEPS { 2 } else { 1 };
        let halves = [first, (first + steps) / 2 + 1];
        Self { tracks: Vec::new(), whole: Track::default(), touched: Vec::new(), step: 0, halves }
    }

    pub(super) fn live_mut(&mut self, site: usize) -> &mut u64 {
        self.tracks.resize(self.tracks.len().max(site + 1), Track::default());
        let track = &mut self.tracks[site];
        if !std::mem::replace(&mut track.touched, true) {
            self.touched.push(site);
        }
        &mut track.live
    }

    pub(super) fn end_step(&mut self, live: u64) {
        self.step += 1;
        let half = usize::from(self.step >= self.halves[1]);
        self.whole.live = live;
        self.whole.end_step(half);
        self.touched.drain(..).for_each(|site| self.tracks[site].end_step(half));
        if self.step == self.halves[half] {
            for track in self.tracks.iter_mut().chain([&mut self.whole]) {
                track.floors[half] = track.live;
                if half == 0 {
                    (track.first, track.rises, track.falls) = (track.live, 0, 0);
                }
            }
        }
    }

    /// The sites that grow, fastest first; `None` if there are too few steps to tell.
    pub(super) fn sites_that_grow(&self, lives: &[Life], step_ends: &[u64]) -> Option<Vec<Growth>> {
        if self.step < MIN_STEPS {
            return None;
        }
        let (from, to) = (step_ends[self.halves[0] as usize - 1], *step_ends.last()?);
        let left_behind = left_behind(lives, from, to);
        let mut growth: Vec<_> = (0..)
            .zip(&self.tracks)
            .filter(|(_, track)| track.grows())
            .map(|(site, track)| Growth {
                site,
                bytes: track.last - track.first,
                steps: self.step - self.halves[0],
                rises: track.rises,
                left_behind: left_behind.get(&site).copied(),
            })
            .collect();
        growth.sort_by_key(|growth| Reverse(growth.bytes));
        Some(growth)
    }

    pub(super) fn leak(&self) -> Option<Leak> {
        let gain = |track: &Track| track.last.saturating_sub(track.first);
        if self.step < MIN_STEPS || gain(&self.whole) == 0 {
            return None;
        }
        // Blocks of changing size can hide a small leak from the whole, but not from its site.
        let steady = self.tracks.iter().filter(|track| track.grows()).map(gain).sum::<u64>();
        let bytes = if self.whole.grows() { gain(&self.whole) } else { steady };
        let steps = (bytes > 0).then(|| self.step - self.halves[0])?;
        let blame = |(_, track): &(usize, &Track)| {
            (track.grows() && gain(track) >= bytes / 10, gain(track))
        };
        let (site, track) = self.tracks.iter().enumerate().max_by_key(blame)?;
        Some(Leak {
            per_step: bytes.div_ceil(steps),
            site,
            site_per_step: gain(track).div_ceil(steps),
            sites: self.tracks.iter().filter(|track| gain(track) > 0).count() as u64,
        })
    }
}

impl Track {
    fn end_step(&mut self, half: usize) {
        self.rises += u64::from(self.live > self.last);
        self.falls += u64::from(self.live < self.last);
        self.floors[half] = self.floors[half].min(self.live);
        (self.last, self.touched) = (self.live, false);
    }

    fn grows(&self) -> bool {
        self.last > self.first
            && self.rises >= 2
            && self.rises > 2 * self.falls
            && self.floors[1] > self.floors[0]
    }
}

/// For each site, the size and count that hold the most, of blocks born after `from` and live at `to`.
fn left_behind(lives: &[Life], from: u64, to: u64) -> HashMap<usize, (u64, u64)> {
    let mut counts = HashMap::new();
    for life in lives.iter().filter(|life| life.born > from && life.is_live_at(to)) {
        *counts.entry((life.site, life.size)).or_insert(0) += 1;
    }
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_unstable_by_key(|&((_, size), count)| (size * count, size));
    // A site's later entries replace its earlier ones.
    counts.into_iter().map(|((site, size), count)| (site, (size, count))).collect()
}
