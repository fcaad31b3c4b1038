//! One stream: its native handle while it is open, and its fences.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, RwLock};

use cudarc::driver::sys::CUstream;
use millpond_alloc_core::internal::{lock, unpoisoned};
use millpond_alloc_core::{Error, Result, Stream};

use crate::context::{Context, Entered};
use crate::driver::{self, call};
use crate::events::{Events, Progress};
use crate::native::{Key, Native, Need};
use crate::threads::Users;

thread_local! {
    /// The stream that the call in progress names, which is alive until that call returns.
    pub(crate) static NAMED: Cell<*const Timeline> = const { Cell::new(ptr::null()) };
}

#[derive(Debug)]
pub(crate) struct Timeline {
    pub(crate) id: Stream,
    /// `None` once closed. Shared to queue work; exclusive to close or to begin a capture, so that
    /// neither comes between a look at the stream and the call that relies on it.
    pub(crate) native: RwLock<Option<Native>>,
    /// The driver's own number for it, which unlike a handle is never used again.
    pub(crate) serial: OnceLock<u64>,
    /// Whether it takes turns with the default stream.
    pub(crate) is_blocking: bool,
    pub(crate) users: Users,
    /// Whether the owner of a bare handle has said that it will close it before destroying it.
    pub(crate) is_vouched_for: AtomicBool,
    /// Whether it closes as soon as we hold the last handle.
    adopted: bool,
    /// Whether it was asked to close, which must wait while it is capturing or lent. Only a hint
    /// to try again: the locks order all else.
    closing: AtomicBool,
    /// The original of every [`Loan`].
    loans: Mutex<Arc<()>>,
    events: Mutex<Events>,
    /// Follows from the events, for hits to read without their lock.
    has_promises: AtomicBool,
}

/// Keeps a stream from closing while cudarc may put work on it that we do not see. That work would
/// come after the stream's last fence.
#[derive(Debug)]
pub(crate) struct Loan {
    pub(crate) id: Stream,
    _share: Arc<()>,
}

impl Timeline {
    pub(crate) fn new(id: Stream, native: Native, is_blocking: bool) -> Arc<Self> {
        Arc::new(Self {
            id,
            adopted: id != Stream::DEFAULT && matches!(native.key(), Some(Key::Shared(_))),
            native: RwLock::new(Some(native)),
            serial: OnceLock::new(),
            is_blocking,
            users: Users::default(),
            is_vouched_for: AtomicBool::new(false),
            closing: AtomicBool::new(false),
            loans: Mutex::default(),
            events: Mutex::default(),
            has_promises: AtomicBool::new(false),
        })
    }

    /// Makes `call` with its handle, if it is open and this thread may touch it now.
    pub(crate) fn touch<R>(&self, need: Need, call: impl FnOnce(CUstream) -> R) -> Option<R> {
        self.reach(unpoisoned(self.native.read()).as_ref()?, need).map(call)
    }

    pub(crate) fn reach(&self, native: &Native, need: Need) -> Option<CUstream> {
        // Another thread's work for a per-thread stream goes on the default one, where a query
        // would miss it. An event does not, and is used once the stream has several users.
        if need == Need::Order && matches!(native.key(), Some(Key::Thread(_))) {
            self.users.add_this_thread();
        }
        let alive = ptr::eq(NAMED.get(), self) || self.is_vouched_for.load(Ordering::Relaxed);
        native.reach(need, alive)
    }

    pub(crate) fn events<R>(&self, change: impl FnOnce(&mut Events) -> R) -> R {
        let mut events = lock(&self.events);
        let result = change(&mut events);
        self.has_promises.store(events.has_promises(), Ordering::Relaxed);
        result
    }

    /// The value of a fence after all its work, or `None` if that is known to be done.
    pub(crate) fn record(&self, context: &Arc<Context>, entered: &Entered) -> Result<Option<u64>> {
        match unpoisoned(self.native.read()).as_ref().map(|native| self.reach(native, Need::Ask)) {
            Some(Some(raw)) => self.push(context, entered, raw).map(Some),
            Some(None) => Ok(Some(self.events(Events::promise))),
            None => Ok(self.events(|events| events.pending())),
        }
    }

    pub(crate) fn has_promises(&self) -> bool {
        self.has_promises.load(Ordering::Relaxed)
    }

    /// Records an event, which also serves the fences that were promised.
    pub(crate) fn push(
        &self,
        context: &Arc<Context>,
        entered: &Entered,
        raw: CUstream,
    ) -> Result<u64> {
        let refuse_capture = || match is_capturing(entered, raw)? {
            true => Err(Error::Recording(self.id)),
            false => Ok(()),
        };
        refuse_capture()?;
        self.events(|events| {
            if !context.has_spare_event() {
                events.retire(entered)?;
            }
            events.make_room();
            let event = context.event(entered)?;
            // SAFETY: both are alive and of this device's context, and no one else has the event.
            unsafe { call!(cuEventRecord(*event, raw)) }?;
            // If another thread has just begun a capture, the record did no harm. A query would.
            refuse_capture().map(|()| events.push(event))
        })
    }

    pub(crate) fn progress(&self, value: u64) -> Result<Progress> {
        let progress = lock(&self.events).progress(value);
        progress.ok_or_else(|| Error::Invalid(format!("{} has no fence {value}", self.id)))
    }

    /// Keeps it open, unless it is closed already.
    pub(crate) fn lend(&self) -> Option<Loan> {
        let native = unpoisoned(self.native.read());
        native.as_ref().map(|_| Loan { id: self.id, _share: lock(&self.loans).clone() })
    }

    /// Whether it should close now: it was asked to, or its user has dropped it. Never blocks.
    pub(crate) fn is_abandoned(&self) -> bool {
        // Unlike a look at the counts, `get_mut` orders us after the user's last call.
        let dropped = || {
            let native = self.native.try_write();
            native.is_ok_and(|mut native| {
                native.as_mut().and_then(|native| Arc::get_mut(native.shared.as_mut()?)).is_some()
            })
        };
        self.closing.load(Ordering::Relaxed) || self.adopted && dropped()
    }

    /// Records a last fence, and hands over the native stream, which gets no further call.
    /// Fails while it is lent or capturing.
    pub(crate) fn close(
        &self,
        context: &Arc<Context>,
        entered: &Entered,
    ) -> Result<Option<Native>> {
        let mut native = unpoisoned(self.native.write());
        // The owner of a bare handle hears of a failure, and may go on using the stream.
        if !matches!(native.as_ref().and_then(Native::key), Some(Key::Handle(_))) {
            self.closing.store(true, Ordering::Relaxed);
        }
        if Arc::get_mut(&mut *lock(&self.loans)).is_none() {
            return Err(Error::Recording(self.id));
        }
        match native.as_ref().map(|native| self.reach(native, Need::Order)) {
            Some(Some(raw)) => _ = self.push(context, entered, raw)?,
            Some(None) => _ = self.events(Events::promise),
            None => {}
        }
        self.closing.store(true, Ordering::Relaxed);
        Ok(native.take())
    }

    /// Closes a stream that was destroyed unannounced, and may have left work behind.
    pub(crate) fn orphan(&self) -> Option<Native> {
        let mut native = unpoisoned(self.native.write());
        native.take().inspect(|_| _ = self.events(Events::promise))
    }

    /// Whether it is closed, and all its fences are known to have passed.
    pub(crate) fn is_finished(&self) -> bool {
        self.native.try_read().is_ok_and(|native| native.is_none())
            && lock(&self.events).pending().is_none()
    }
}

/// Whether work on `native` would go into a graph, or spoil one.
pub(crate) fn is_capturing(_: &Entered, native: CUstream) -> Result<bool> {
    // SAFETY: the caller keeps the stream alive, and a context is current.
    unsafe { driver::is_capturing(native) }
}
