//! Freed blocks, whose boxes the next ones reuse.

use millpond_alloc_core::Block;

/// A stack. `Vec::push` would do, but is not always inlined, and then costs a hit a tenth more.
///
/// A husk's region may be gone, so not even `Debug` may look at it.
#[derive(Default)]
pub(super) struct Husks {
    places: Vec<Option<Block>>,
    len: usize,
}

impl Husks {
    #[inline(always)]
    pub(super) fn push(&mut self, husk: Block) {
        match self.places.get_mut(self.len) {
            // The place is empty, so there is nothing to drop.
            Some(place) => std::mem::forget(place.replace(husk)),
            None => self.extend(husk),
        }
        self.len += 1;
    }

    #[cold]
    fn extend(&mut self, husk: Block) {
        self.places.push(Some(husk));
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<Block> {
        let husk = self.places.get_mut(self.len.wrapping_sub(1))?.take();
        self.len -= 1;
        husk
    }
}
