//! Noticing that the process is a forked child, with no system call.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use millpond_alloc_core::{Error, Facts, MemoryKind, Result};

/// How many forks lie between this process and the first that made a pool on a device.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The last generation of processes that can use a pool's memory. No driver survives a fork, and
/// a hit would hand out its memory without hearing of that.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Generation(u32);

impl Generation {
    pub(crate) fn of(facts: &Facts) -> Self {
        if !matches!(facts.kind, MemoryKind::Device | MemoryKind::Pinned) {
            return Self(u32::MAX);
        }
        #[cfg(unix)]
        {
            extern "C" fn count() {
                FORKS.fetch_add(1, Relaxed);
            }
            static WATCH: std::sync::Once = std::sync::Once::new();
            // SAFETY: the handler only adds to an atomic, which a child may do.
            WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count)) });
        }
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_alive(self) -> bool {
        FORKS.load(Relaxed) <= self.0
    }

    pub(crate) fn check(self) -> Result<()> {
        match self.is_alive() {
            true => Ok(()),
            false => Err(Error::DeviceLost("a device's memory does not survive a fork".into())),
        }
    }
}
