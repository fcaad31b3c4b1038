//! A set of live blocks, replaced at random.

use std::hint::black_box;
use std::ops::Range;

use anyhow::Result;

use crate::Subject;

/// The fewest replacements that are drawn.
pub(crate) const SCRIPT_LENGTH: usize = 1 << 14;

/// Live blocks, and the replacements to come. These are drawn ahead, to keep the generator out of
/// the timing, and repeat when they run out.
#[derive(Debug)]
pub struct Churn<'a, S: Subject + ?Sized> {
    subject: &'a S,
    first_sizes: Vec<u32>,
    /// The block to free, and the size to take.
    script: Vec<(u32, u32)>,
    next: usize,
    live: Vec<S::Block>,
}

impl<'a, S: Subject + ?Sized> Churn<'a, S> {
    /// Draws sizes that are spread evenly over the powers of two. It takes no block yet, but all
    /// the heap that it will need itself.
    pub fn new(subject: &'a S, blocks: u32, sizes: Range<u32>, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let (low, high) = (f64::from(sizes.start).log2(), f64::from(sizes.end).log2());
        let mut draw = || {
            let power = low + random.f64() * (high - low);
            (random.u32(..blocks), power.exp2() as u32)
        };
        let script = (0..SCRIPT_LENGTH.max(blocks as usize)).map(|_| draw()).collect();
        let first_sizes = (0..blocks).map(|_| draw().1).collect();
        Self { subject, first_sizes, script, next: 0, live: Vec::with_capacity(blocks as usize) }
    }

    /// Takes the first blocks.
    pub fn fill(&mut self) -> Result<()> {
        for &size in &self.first_sizes {
            self.live.push(self.subject.take(size.into())?);
        }
        Ok(())
    }

    /// Frees a block and takes another, `pairs` times. It must have been filled.
    pub fn replace(&mut self, pairs: u64) -> Result<()> {
        let mut left = pairs as usize;
        while left > 0 {
            let run = left.min(self.script.len() - self.next);
            for &(victim, size) in &self.script[self.next..][..run] {
                self.subject.give_back(self.live.swap_remove(victim as usize))?;
                self.live.push(self.subject.take(size.into())?);
            }
            black_box(&self.live);
            self.next = (self.next + run) % self.script.len();
            left -= run;
        }
        Ok(())
    }

    /// Frees every block.
    pub fn finish(self) -> Result<()> {
        self.live.into_iter().try_for_each(|block| self.subject.give_back(block))
    }
}
