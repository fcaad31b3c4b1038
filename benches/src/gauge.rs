//! Measures the waste of any allocator in the same way.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};

use crate::Subject;

/// A subject, with the peaks of what was asked of it and of what it needed.
pub(crate) struct Gauge<'a, S: ?Sized> {
    subject: &'a S,
    live: AtomicU64,
    peak_live: AtomicU64,
    peak_reserved: AtomicU64,
}

impl<'a, S: ?Sized> Gauge<'a, S> {
    pub(crate) fn new(subject: &'a S) -> Self {
        Self { subject, live: 0.into(), peak_live: 0.into(), peak_reserved: 0.into() }
    }

    /// Peak live bytes, and peak reserved bytes.
    pub(crate) fn peaks(self) -> (u64, u64) {
        (self.peak_live.into_inner(), self.peak_reserved.into_inner())
    }
}

impl<S: Subject + ?Sized> Subject for Gauge<'_, S> {
    type Block = (S::Block, u64);

    fn take(&self, size: u64) -> Result<Self::Block> {
        let block = self.subject.take(size)?;
        let reserved = self.subject.reserved(&block, size);
        self.peak_reserved.fetch_max(reserved.context("it cannot say what it reserves")?, Relaxed);
        self.peak_live.fetch_max(self.live.fetch_add(size, Relaxed) + size, Relaxed);
        Ok((block, size))
    }

    fn give_back(&self, (block, size): Self::Block) -> Result<()> {
        self.live.fetch_sub(size, Relaxed);
        self.subject.give_back(block)
    }
}

#[cfg(test)]
mod tests {
    use millpond_alloc_core::{Allocator, Direct, NullDevice};
    use millpond_alloc_trace::{Meter, Replay, Trace};

    use super::*;
    use crate::Script;

    #[test]
    fn a_gauged_script_finds_the_peaks_that_a_replay_does() -> Result<()> {
        let trace = Trace::open(concat!(env!("CARGO_MANIFEST_DIR"), "/traces/vit-infer.csv.gz"))?;
        let direct = || NullDevice::builder().build().map(|null| Direct::new(Meter::new(null)));
        let replayed = Replay::new(&trace).once().run(&*direct()?)?.whole;

        let subject = direct()?;
        let gauge = Gauge::<dyn Allocator>::new(&*subject);
        Script::of(&trace).play(&gauge)?;
        assert_eq!(gauge.peaks(), (trace.peak_live(), replayed.peak_reserved));
        assert_eq!(subject.stats().live, 0);
        Ok(())
    }
}
