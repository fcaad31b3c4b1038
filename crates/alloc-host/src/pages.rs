//! The pages under a heap's blocks, where the system lets us at them.

#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
pub(crate) use millpond_backend_cpu::Mapped as Pages;

/// Other systems have no such back end.
#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
#[derive(Debug)]
pub(crate) enum Pages {}

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
mod elsewhere {
    use millpond_alloc_core::{Block, Result};

    impl super::Pages {
        pub(crate) const MOVABLE: usize = 1;

        pub(crate) fn for_heap() -> millpond_backend_cpu::Heap {
            millpond_backend_cpu::Heap::aligned()
        }

        pub(crate) fn address_limit() -> Option<u64> {
            None
        }

        pub(crate) fn advise_block(&self, _: &Block, _: bool) {}

        pub(crate) fn forget_block(&self, _: &Block) -> bool {
            true
        }

        pub(crate) fn watches(&self, _: &Block) -> bool {
            false
        }

        pub(crate) unsafe fn keep_or_discard(&self, _: &Block, _: usize) {}

        pub(crate) fn unmark(&self, _: &Block) {}

        pub(crate) unsafe fn copy_sparsely(from: *mut u8, to: *mut u8, len: usize) {
            // SAFETY: the caller's promise is passed on.
            unsafe { std::ptr::copy_nonoverlapping(from, to, len) }
        }

        pub(crate) unsafe fn discard_from(&self, _: &Block, _: usize) {}

        pub(crate) unsafe fn transplant(&self, _: &Block, _: &Block, _: usize) -> Result<bool> {
            Ok(false)
        }
    }
}
