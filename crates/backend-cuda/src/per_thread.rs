//! CUDA's per-thread default stream: one handle, and another stream in each thread.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use millpond_alloc_core::Result;

use crate::driver;
use crate::native::{Native, Need, PER_THREAD};
use crate::streams::Streams;
use crate::timeline::{Timeline, is_capturing};

thread_local!(static OWN: RefCell<Vec<Own>> = const { RefCell::new(Vec::new()) });

/// Closes a thread's stream when the thread ends, so that its memory can serve others.
struct Own(Weak<Streams>, Weak<Timeline>);

impl Streams {
    /// Gives this thread's stream a number.
    pub(crate) fn open_per_thread(self: &Arc<Self>) -> Result<Arc<Timeline>> {
        let entered = self.context.enter()?;
        self.sweep(&entered);
        let serial = match is_capturing(&entered, PER_THREAD)? {
            true => None,
            // SAFETY: a context is current, and the stream is not capturing.
            false => unsafe { driver::serial_of(PER_THREAD) }?,
        };
        let timeline = self.insert(Native::borrow(PER_THREAD), true);
        serial.inspect(|&serial| _ = timeline.serial.set(serial));
        // A thread that is already ending leaves its stream open.
        let _ = OWN.try_with(|own| {
            let mut own = own.borrow_mut();
            own.retain(|own| own.1.strong_count() > 0);
            own.push(Own(Arc::downgrade(self), Arc::downgrade(&timeline)));
        });
        Ok(timeline)
    }
}

impl Drop for Own {
    fn drop(&mut self) {
        let (Some(streams), Some(timeline)) = (self.0.upgrade(), self.1.upgrade()) else { return };
        let Ok(entered) = streams.context.enter() else { return };
        // If the driver has cleared up after the thread first, the handle now makes a new stream.
        let serial = |raw| {
            is_capturing(&entered, raw).is_ok_and(|is| !is).then_some(())?;
            // SAFETY: a context is current, and the stream is not capturing.
            unsafe { driver::serial_of(raw) }.ok()?
        };
        match timeline.touch(Need::Ask, serial).flatten() {
            Some(now) if timeline.serial.get() == Some(&now) => {
                streams.wind_up(&entered, &timeline)
            }
            _ => streams.orphan(&timeline),
        }
    }
}
