//! Finds the labels whose live bytes rise from step to step.
//!
//! Bytes are compared at the ends of steps, once set-up and warm-up are over. A label grows if it
//! ends higher, rises repeatedly and seldom falls, and its lowest point in the later half of the
//! steps is above that of the earlier half. The last rule excuses a cache that fills and empties.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::history::Life;

/// With fewer, growth cannot be told from set-up.
pub(super) const MIN_STEPS: u64 = 3;

#[derive(Debug)]
pub(super) struct Growth {
    pub(super) label: usize,
    /// Bytes gained over `steps` steps, in `rises` of which the label rose.
    pub(super) bytes: u64,
    pub(super) steps: u64,
    pub(super) rises: u64,
    /// Of the blocks that those steps left behind, the size that holds the most, and its count.
    pub(super) left_behind: Option<(u64, u64)>,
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
    /// The labels that changed in this step, so that a step does not cost a look at every label.
    touched: Vec<usize>,
    step: u64,
    /// The first step of the earlier and of the later half.
    halves: [u64; 2],
}

impl GrowthWatch {
    pub(super) fn new(steps: u64) -> Self {
        let first = if steps > MIN_STEPS { 2 } else { 1 };
        let halves = [first, (first + steps) / 2 + 1];
        Self { tracks: Vec::new(), touched: Vec::new(), step: 0, halves }
    }

    pub(super) fn live_mut(&mut self, label: usize) -> &mut u64 {
        self.tracks.resize(self.tracks.len().max(label + 1), Track::default());
        let track = &mut self.tracks[label];
        if !std::mem::replace(&mut track.touched, true) {
            self.touched.push(label);
        }
        &mut track.live
    }

    pub(super) fn end_step(&mut self) {
        self.step += 1;
        let half = usize::from(self.step >= self.halves[1]);
        for label in self.touched.drain(..) {
            let track = &mut self.tracks[label];
            track.rises += u64::from(track.live > track.last);
            track.falls += u64::from(track.live < track.last);
            track.floors[half] = track.floors[half].min(track.live);
            (track.last, track.touched) = (track.live, false);
        }
        if self.step == self.halves[half] {
            for track in &mut self.tracks {
                track.floors[half] = track.live;
                if half == 0 {
                    (track.first, track.rises, track.falls) = (track.live, 0, 0);
                }
            }
        }
    }

    /// The labels that grow, fastest first; `None` if there are too few steps to tell.
    pub(super) fn finish(self, lives: &[Life], step_ends: &[u64]) -> Option<Vec<Growth>> {
        if self.step < MIN_STEPS {
            return None;
        }
        let (from, to) = (step_ends[self.halves[0] as usize - 1], *step_ends.last()?);
        let left_behind = left_behind(lives, from, to);
        let mut growth: Vec<_> = (0..)
            .zip(&self.tracks)
            .filter(|(_, track)| track.grows())
            .map(|(label, track)| Growth {
                label,
                bytes: track.last - track.first,
                steps: self.step - self.halves[0],
                rises: track.rises,
                left_behind: left_behind.get(&label).copied(),
            })
            .collect();
        growth.sort_by_key(|growth| Reverse(growth.bytes));
        Some(growth)
    }
}

impl Track {
    fn grows(&self) -> bool {
        self.last > self.first
            && self.rises >= 2
            && self.rises > 2 * self.falls
            && self.floors[1] > self.floors[0]
    }
}

/// For each label, the size and count that hold the most, of blocks born after `from` and live at `to`.
fn left_behind(lives: &[Life], from: u64, to: u64) -> HashMap<usize, (u64, u64)> {
    let mut counts = HashMap::new();
    for life in lives.iter().filter(|life| life.born > from && life.is_live_at(to)) {
        *counts.entry((life.label, life.size)).or_insert(0) += 1;
    }
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_unstable_by_key(|&((_, size), count)| (size * count, size));
    // A label's later entries replace its earlier ones.
    counts.into_iter().map(|((label, size), count)| (label, (size, count))).collect()
}
