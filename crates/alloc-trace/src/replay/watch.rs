//! What a pass does with each block besides allocating and freeing it. A timed pass does nothing,
//! and pays nothing.

use std::collections::HashMap;
use std::slice;

use millpond_alloc_core::{Block, Request, Result, Stream};

use super::Placement;
use super::check::Checker;
use crate::Trace;

pub(super) trait Watch {
    #[inline]
    fn allocated(&mut self, _slot: usize, _request: &Request, _block: &Block) -> Result<()> {
        Ok(())
    }

    fn used(&mut self, _slot: usize, _stream: Stream) {}

    #[inline]
    fn freeing(&mut self, _slot: usize, _block: &Block) -> Result<()> {
        Ok(())
    }
}

pub(super) struct Unwatched;

impl Watch for Unwatched {}

/// Checks blocks, reports their placements, or both.
pub(super) struct Inspector<'a, 'c> {
    ids: slice::Iter<'a, u64>,
    checker: Option<Checker<'c>>,
    on_placement: Option<Box<dyn FnMut(Placement) + 'a>>,
    /// Region ids are shared by the whole process; these numbers depend on the replay alone.
    region_numbers: HashMap<u64, u64>,
}

impl<'a, 'c> Inspector<'a, 'c> {
    pub(super) fn new(
        trace: &'a Trace,
        checker: Option<Checker<'c>>,
        on_placement: Option<Box<dyn FnMut(Placement) + 'a>>,
    ) -> Self {
        Self { ids: trace.ids.iter(), checker, on_placement, region_numbers: HashMap::new() }
    }
}

impl Watch for Inspector<'_, '_> {
    fn allocated(&mut self, slot: usize, request: &Request, block: &Block) -> Result<()> {
        let id = self.ids.next().copied().unwrap_or_default();
        if let Some(report) = &mut self.on_placement {
            let at = block.location().map(|at| {
                let next = self.region_numbers.len() as u64;
                (*self.region_numbers.entry(at.region.id()).or_insert(next), at.offset)
            });
            report(Placement { id, at });
        }
        self.checker.as_mut().map_or(Ok(()), |checker| checker.admit(slot, id, request, block))
    }

    fn used(&mut self, slot: usize, stream: Stream) {
        if let Some(checker) = &mut self.checker {
            checker.mark(slot, stream);
        }
    }

    fn freeing(&mut self, slot: usize, block: &Block) -> Result<()> {
        self.checker.as_mut().map_or(Ok(()), |checker| checker.dismiss(slot, block))
    }
}
