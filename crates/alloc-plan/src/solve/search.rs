//! Improves a packing by changing priorities and packing again.
//!
//! The first tries follow fixed rules, which settle most real models at once. Each later try
//! nudges the items at moments where the packing sticks out, and is kept unless it is clearly
//! worse.

use super::regions;
use super::skyline::{Item, Skyline};

/// How much a rule favours items that live long, are large, and are live when the load is high.
const RULES: [[f32; 3]; 6] = [
    [1.0, 0.01, 0.0],
    [1.0, 1.0, 1000.0],
    [1.0, 1.0, 0.0],
    [1.0, 0.3, 10.0],
    [1.0, 0.01, 1000.0],
    [0.01, 1.0, 0.0],
];

/// The share by which a try may be worse, on average, and still be built on.
const TOLERANCE: f64 = 0.01;

/// Tries for each item after which a search that has stopped gaining starts again from a rule.
const PATIENCE: usize = 8;

#[derive(Debug)]
pub(super) struct Search<'a> {
    items: &'a [Item],
    loads: &'a [u64],
    stride: u64,
    lower_bound: u64,
    skyline: Skyline<'a>,
    random: fastrand::Rng,
    tries: usize,
    /// The least overflow since the last start, and the try that reached it.
    record: (f64, usize),
    current: Try,
    best: Try,
}

#[derive(Clone, Debug)]
struct Try {
    priorities: Vec<f32>,
    offsets: Vec<u64>,
    size: u64,
    overflow: f64,
}

impl<'a> Search<'a> {
    pub(super) fn new(items: &'a [Item], loads: &'a [u64], stride: u64, seed: u64) -> Self {
        let none = Try {
            priorities: Vec::new(),
            offsets: Vec::new(),
            size: u64::MAX,
            overflow: f64::INFINITY,
        };
        Self {
            items,
            loads,
            stride,
            lower_bound: loads.iter().copied().max().unwrap_or(0),
            skyline: Skyline::new(items, loads.len(), stride),
            random: fastrand::Rng::with_seed(seed),
            tries: 0,
            record: (f64::INFINITY, 0),
            current: none.clone(),
            best: none,
        }
    }

    pub(super) fn best(&self) -> &[u64] {
        &self.best.offsets
    }

    /// Packs once more, and returns the best size so far.
    pub(super) fn try_again(&mut self) -> u64 {
        let mut rule = RULES.get(self.tries);
        if rule.is_none() && self.tries - self.record.1 > PATIENCE * self.items.len() {
            rule = self.random.choice(&RULES);
            (self.current.overflow, self.record.0) = (f64::INFINITY, f64::INFINITY);
        }
        let priorities = match rule {
            Some(&rule) => self.by_rule(rule),
            None => self.nudged(),
        };
        self.tries += 1;
        let mut offsets = vec![0; self.items.len()];
        self.skyline.pack(&priorities, &mut offsets);
        let size = regions(self.items, &offsets, self.stride).iter().sum();
        let latest = Try { overflow: self.overflow(&offsets), priorities, offsets, size };
        if latest.overflow < self.record.0 {
            self.record = (latest.overflow, self.tries);
        }
        if size < self.best.size {
            self.best = latest.clone();
        }
        if latest.overflow <= self.current.overflow * (1.0 - TOLERANCE * self.random.f64().ln()) {
            self.current = latest;
        }
        self.best.size
    }

    /// The area above the lower bound, weighted by height. Unlike the size, which only the top
    /// item changes, it rewards every small gain.
    fn overflow(&self, offsets: &[u64]) -> f64 {
        let above = |height: u64| (height.saturating_sub(self.lower_bound) as f64).powi(2);
        let area = |(item, &offset): (&Item, &u64)| {
            (above(offset + item.size) - above(offset)) * f64::from(item.end - item.start)
        };
        self.items.iter().zip(offsets).map(area).sum::<f64>().sqrt()
    }

    fn by_rule(&self, [long, large, busy]: [f32; 3]) -> Vec<f32> {
        let priority = |(item, peak): (&Item, u64)| {
            long * ((item.end - item.start) as f32).ln()
                + large * (item.size as f32).ln()
                + busy * (peak as f32 / self.lower_bound as f32 - 1.0)
        };
        self.items.iter().zip(range_maxima(self.loads, self.items)).map(priority).collect()
    }

    /// How many moments, how many items and how far are all drawn over a wide range, so that one
    /// search suits a hundred items and a hundred thousand.
    fn nudged(&mut self) -> Vec<f32> {
        let Self { items, current, random, .. } = self;
        let bar = self.lower_bound + random.u64(..(current.size - self.lower_bound).max(1));
        let sticks_out = |index: &usize| current.offsets[*index] + items[*index].size > bar;
        let high: Vec<usize> = (0..items.len()).filter(sticks_out).collect();
        let picks = if random.bool() { (high.len() as f32).powf(random.f32()) as usize } else { 1 };
        // How many chosen moments come before each column.
        let mut chosen = vec![0u32; self.loads.len() + 1];
        for _ in 0..picks {
            let item = items[random.choice(&high).copied().unwrap_or(0)];
            chosen[random.u32(item.start..item.end) as usize + 1] = 1;
        }
        (1..chosen.len()).for_each(|column| chosen[column] += chosen[column - 1]);

        let strength = (random.f32() * 4.0 - 1.0).exp2();
        let (share, promote_only) = ((random.f32() * -4.0).exp2(), random.f32() < 0.3);
        let mut priorities = current.priorities.clone();
        for (index, item) in items.iter().enumerate() {
            if chosen[item.end as usize] == chosen[item.start as usize] {
                continue;
            } else if promote_only && sticks_out(&index) {
                priorities[index] += strength * random.f32();
            } else if !promote_only && random.f32() < share {
                priorities[index] += strength * (random.f32() - 0.25);
            }
        }
        priorities
    }
}

/// The largest of `values` during each item.
fn range_maxima(values: &[u64], items: &[Item]) -> Vec<u64> {
    let mut maxima = vec![0; items.len()];
    // After `level` rounds, each entry is the largest of the 2^level that start there.
    let mut table = values.to_vec();
    for level in 0..=values.len().ilog2() {
        let width = 1 << level;
        for (item, max) in items.iter().zip(&mut maxima) {
            if (item.end - item.start).ilog2() == level {
                *max = table[item.start as usize].max(table[item.end as usize - width]);
            }
        }
        for at in 0..table.len() - width {
            table[at] = table[at].max(table[at + width]);
        }
    }
    maxima
}
