//! The driver's state, its contexts, and what happens around every call.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::Write;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use crate::capture::{Capture, Mode};
use crate::control::Fault;
use crate::memory::{Abilities, Kind, Memory};
use crate::ptx::Kernel;
use crate::queue::{Event, Stream, Work};
use crate::status::{self, Failure, Result, refusal, require, violation};

/// A context, stream, event or other object. None is used twice, so a stale one is noticed, except
/// the numbers from `cuMemCreate`, which come back as a real driver's do.
pub(crate) type Handle = u64;

pub(crate) const DEVICES: usize = 2;

#[derive(Default)]
pub(crate) struct Device {
    pub(crate) capacity: u64,
    pub(crate) used: u64,
    /// What earlier tests still hold, which does not count against this one's capacity.
    pub(crate) inherited: u64,
    pub(crate) virtual_memory: bool,
    /// What its handles can be made for.
    pub(crate) abilities: Abilities,
    /// The code that every call gets once the device has failed.
    pub(crate) lost: Option<u32>,
    pub(crate) primary: Handle,
    pub(crate) retains: u64,
    pub(crate) runtime_started: bool,
    pub(crate) release_threshold: u64,
}

impl Device {
    pub(crate) fn free(&self) -> u64 {
        self.capacity.saturating_sub(self.used.saturating_sub(self.inherited))
    }
}

pub(crate) struct Context {
    pub(crate) device: usize,
    pub(crate) legacy: Handle,
    /// Each thread's default stream.
    pub(crate) per_thread: BTreeMap<u64, Handle>,
    /// Devices whose plain memory this context's kernels may use.
    pub(crate) peers: Vec<usize>,
}

#[derive(Default)]
pub(crate) struct Thread {
    pub(crate) contexts: Vec<Handle>,
    pub(crate) mode: Mode,
}

#[derive(Default)]
pub(crate) struct Driver {
    pub(crate) initialized: bool,
    pub(crate) deinitialized: bool,
    /// Work runs as soon as it is queued.
    pub(crate) prompt: bool,
    /// Longer copies and fills are checked and move no byte, so that a large job fits the host.
    pub(crate) longest_copy: Option<u64>,
    /// The capture status that every stream reports, in place of its own.
    pub(crate) capture_status: Option<u32>,
    pub(crate) devices: [Device; DEVICES],
    pub(crate) contexts: BTreeMap<Handle, Context>,
    /// Every context there has been.
    pub(crate) primaries: Vec<Handle>,
    pub(crate) streams: BTreeMap<Handle, Stream>,
    /// The handles of destroyed streams, if a test has asked for new streams to get them.
    pub(crate) spare_streams: Option<Vec<Handle>>,
    /// The streams that have such a handle.
    pub(crate) heirs: BTreeMap<Handle, Handle>,
    /// A stream on which a capture begins right after the next look at its status.
    pub(crate) racing_capture: Option<Handle>,
    /// Each green context's device.
    pub(crate) greens: BTreeMap<Handle, usize>,
    pub(crate) events: BTreeMap<Handle, Event>,
    pub(crate) captures: BTreeMap<Handle, Capture>,
    pub(crate) graphs: BTreeMap<Handle, Vec<Work>>,
    pub(crate) executables: BTreeMap<Handle, Vec<Work>>,
    /// Each module's context.
    pub(crate) modules: BTreeMap<Handle, Handle>,
    /// Each function's module and code.
    pub(crate) functions: BTreeMap<Handle, (Handle, Rc<Kernel>)>,
    pub(crate) memory: Memory,
    threads: BTreeMap<u64, Thread>,
    handles: Handle,

    /// The call in progress.
    pub(crate) call: &'static str,
    pub(crate) calls: BTreeMap<&'static str, u64>,
    pub(crate) faults: Vec<Fault>,
    pub(crate) violations: Vec<String>,
    /// Calls on an object whose context was not current. Legal, but some tests care.
    pub(crate) foreign_calls: BTreeMap<&'static str, u64>,
    /// What only went away because its context did.
    pub(crate) abandoned: BTreeMap<&'static str, u64>,
    /// What was alive when the test began.
    pub(crate) baseline: BTreeMap<&'static str, u64>,
}

// SAFETY: every clone of an `Rc` inside stays inside, behind the one lock.
unsafe impl Send for Driver {}

thread_local! {
    /// The device of the thread's context, as of its last call.
    pub(crate) static DEVICE: Cell<usize> = const { Cell::new(0) };
}

/// Tells threads apart. It has no destructor, so calls from other destructors still work.
pub(crate) fn thread_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static ID: Cell<u64> = const { Cell::new(0) });
    if ID.get() == 0 {
        ID.set(NEXT.fetch_add(1, Relaxed));
    }
    ID.get()
}

pub(crate) fn lock() -> MutexGuard<'static, Driver> {
    static DRIVER: OnceLock<Mutex<Driver>> = OnceLock::new();
    let driver = DRIVER.get_or_init(|| Mutex::new(Driver::from_environment()));
    driver.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The process that first called the driver, and a count of calls that its forks share with it.
pub(crate) fn origin() -> (u32, &'static AtomicU64) {
    static ORIGIN: OnceLock<(u32, &'static AtomicU64)> = OnceLock::new();
    *ORIGIN.get_or_init(|| {
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping replaces nothing.
        let page = unsafe { libc::mmap(std::ptr::null_mut(), 8, access, flags, -1, 0) };
        assert!(page != libc::MAP_FAILED, "the CUDA test driver cannot map one page");
        // SAFETY: the page is zeroed, aligned, and never unmapped.
        (std::process::id(), unsafe { AtomicU64::from_ptr(page.cast()) })
    })
}

/// Runs one call of the API, and returns its code.
pub(crate) fn enter(symbol: &'static str, body: impl FnOnce(&mut Driver) -> Result) -> u32 {
    let (process, calls_after_fork) = origin();
    // Before the lock, which a thread that the fork left behind may hold.
    if process != std::process::id() {
        calls_after_fork.fetch_add(1, Relaxed);
        return status::NOT_INITIALIZED;
    }
    let mut driver = lock();
    driver.call = symbol.trim_end_matches("_v2");
    // The runtime starts the driver by itself.
    driver.initialized |= symbol.trim_start_matches('_').starts_with("cuda");
    let outcome = driver.admit().and_then(|()| body(&mut driver));
    let context = driver.thread().contexts.last().copied().unwrap_or(0);
    DEVICE.set(driver.contexts.get(&context).map_or(0, |context| context.device));
    outcome.map_or_else(|failure| driver.report(failure), |()| 0)
}

pub(crate) fn unknown(what: &str, handle: Handle) -> Failure {
    violation(status::INVALID_HANDLE, format!("{what} {handle:#x} was destroyed, or never made"))
}

impl Driver {
    fn admit(&mut self) -> Result {
        *self.calls.entry(self.call).or_default() += 1;
        if self.deinitialized {
            return Err(refusal(status::DEINITIALIZED));
        }
        if let Some(code) = self.injected_fault() {
            return Err(refusal(code));
        }
        let allowed = self.initialized || matches!(self.call, "cuInit" | "cuDriverGetVersion");
        require!(allowed, NOT_INITIALIZED, "cuInit has not been called");
        Ok(())
    }

    /// Records the failure if it is a violation, and returns its code.
    pub(crate) fn report(&mut self, failure: Failure) -> u32 {
        if let Some(rule) = failure.violation {
            let line = format!("{}: {rule}", self.call);
            // A closed standard error must not abort the program under test.
            let text = format!("CUDA test driver: violation in {line}\n");
            let _ = std::io::stderr().write_all(text.as_bytes());
            self.violations.push(line);
        }
        failure.code
    }

    pub(crate) fn new_handle(&mut self) -> Handle {
        self.handles += 0x10;
        0x1000 + self.handles
    }

    pub(crate) fn thread(&mut self) -> &mut Thread {
        self.threads.entry(thread_id()).or_default()
    }

    pub(crate) fn healthy(&self, device: usize) -> Result {
        self.devices[device].lost.map_or(Ok(()), |code| Err(refusal(code)))
    }

    /// The device of a context that is alive and has not failed.
    pub(crate) fn device_of(&self, context: Handle) -> Result<usize> {
        let Some(Context { device, .. }) = self.contexts.get(&context) else {
            let rule = format!("context {context:#x} has been released");
            return Err(violation(status::CONTEXT_IS_DESTROYED, rule));
        };
        self.healthy(*device).map(|()| *device)
    }

    /// The calling thread's context, which must be usable.
    pub(crate) fn current(&mut self) -> Result<Handle> {
        let context = self.thread().contexts.last().copied().unwrap_or(0);
        require!(context != 0, INVALID_CONTEXT, "no context is current on this thread");
        self.device_of(context).map(|_| context)
    }

    /// Notes a call on an object of this context, and returns its device.
    pub(crate) fn owned_by(&mut self, context: Handle) -> Result<usize> {
        if self.thread().contexts.last() != Some(&context) {
            *self.foreign_calls.entry(self.call).or_default() += 1;
        }
        self.device_of(context)
    }

    pub(crate) fn retain_primary(&mut self, device: usize) -> Handle {
        if self.devices[device].retains == 0 {
            let (context, legacy) = (self.new_handle(), self.new_handle());
            self.streams.insert(legacy, Stream::default_of(context, false));
            self.contexts.insert(
                context,
                Context { device, legacy, per_thread: BTreeMap::new(), peers: Vec::new() },
            );
            self.devices[device].primary = context;
            self.primaries.push(context);
        }
        self.devices[device].retains += 1;
        self.devices[device].primary
    }

    /// The last release destroys what the context owns, which then counts as leaked.
    pub(crate) fn release_primary(&mut self, device: usize) -> Result {
        let Device { retains, primary: context, .. } = self.devices[device];
        require!(retains > 0, INVALID_CONTEXT, "device {device}'s context is not retained");
        self.devices[device].retains -= 1;
        if retains > 1 {
            return Ok(());
        }
        self.drain(context);
        let before = self.census();
        self.events.retain(|_, event| event.context != context);
        self.modules.retain(|_, owner| *owner != context);
        self.captures.retain(|_, capture| capture.context != context);
        self.streams.retain(|_, stream| stream.context != context || stream.is_default);
        let owned = self.memory.spans.iter().filter(|(_, span)| span.context == Some(context));
        for address in owned.map(|(&address, _)| address).collect::<Vec<_>>() {
            self.remove_span(address);
        }
        for (what, left) in self.census() {
            *self.abandoned.entry(what).or_default() += before[what] - left;
        }
        self.streams.retain(|_, stream| stream.context != context);
        self.contexts.remove(&context);
        Ok(())
    }

    /// How many objects of each kind the program has yet to give back.
    pub(crate) fn census(&self) -> BTreeMap<&'static str, u64> {
        let spans = |kinds: &[Kind]| {
            self.memory.spans.values().filter(|s| kinds.contains(&s.kind) && !s.freed).count()
        };
        let streams = self.streams.values().filter(|s| !s.destroyed && !s.is_default).count();
        [
            ("allocations", spans(&[Kind::Plain, Kind::Ordered, Kind::Graph])),
            ("pinned", spans(&[Kind::Pinned, Kind::Registered])),
            ("mappings", spans(&[Kind::Mapped])),
            ("ranges", self.memory.ranges.len()),
            ("handles", self.memory.handles.len()),
            ("streams", streams),
            ("events", self.events.len()),
            ("captures", self.captures.len()),
            ("graphs", self.graphs.len() + self.executables.len()),
            ("modules", self.modules.len()),
            ("contexts", self.devices.iter().map(|device| device.retains as usize).sum()),
        ]
        .map(|(what, count)| (what, count as u64))
        .into()
    }
}
