//! A device's context: entering it from any thread, and its pool of events.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::{process, ptr};

use cudarc::driver::sys::{CUcontext, CUevent, CUresult};
use cudarc::driver::{CudaContext, CudaStream, DriverError};
use millpond_alloc_core::internal::lock;
use millpond_alloc_core::{Error, Result};

use crate::driver::{NOT_READY, call, check, code, cudarc_error};

const CAPTURE_MODE_RELAXED: u32 = 2;
const EVENT_DISABLE_TIMING: u32 = 2;

#[derive(Debug)]
pub(crate) struct Context {
    native: ManuallyDrop<Arc<CudaContext>>,
    /// The process that opened it. A forked child must not call the driver.
    process: u32,
    spare_events: Mutex<Vec<CUevent>>,
}

// SAFETY: events are handles that the driver lets any thread use.
unsafe impl Send for Context {}
// SAFETY: as above, and the list is under a lock.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn new(native: Arc<CudaContext>) -> Arc<Self> {
        let native = ManuallyDrop::new(native);
        Arc::new(Self { native, process: process::id(), spare_events: Mutex::default() })
    }

    /// A device's primary context.
    pub(crate) fn primary(index: usize) -> Result<Arc<Self>> {
        let (mut device, mut context) = (0, ptr::null_mut());
        let _restore = Restore(current()?);
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(cuDeviceGet(&mut device, index as i32))?;
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        // SAFETY: the context is retained.
        let native = unsafe { call!(cuCtxSetCurrent(context)) }.and_then(|()| {
            CudaContext::new(index).map_err(|why| cudarc_error("opening a context", &why))
        });
        // SAFETY: this undoes the retain above. cudarc has its own.
        let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(device)) };
        native.map(Self::new)
    }

    pub(crate) fn native(&self) -> &Arc<CudaContext> {
        &self.native
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        match self.process == process::id() {
            true => Ok(()),
            false => Err(Error::DeviceLost("a CUDA context does not survive a fork".into())),
        }
    }

    /// Makes the context current, and lets the thread make calls that a capture would forbid,
    /// until the guard drops. Guards nest.
    pub(crate) fn enter(&self) -> Result<Entered> {
        self.check_process()?;
        let ours = self.native.cu_ctx();
        let previous = current()?;
        let mut entered = Entered { _context: None, mode: None };
        if previous != ours {
            // SAFETY: `native` keeps the context alive.
            unsafe { call!(cuCtxSetCurrent(ours)) }?;
            entered._context = Some(Restore(previous));
        }
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        entered.mode = Some(mode);
        Ok(entered)
    }

    pub(crate) fn has_spare_event(&self) -> bool {
        !lock(&self.spare_events).is_empty()
    }

    pub(crate) fn event(self: &Arc<Self>, _: &Entered) -> Result<Event> {
        let mut raw = lock(&self.spare_events).pop().unwrap_or(ptr::null_mut());
        if raw.is_null() {
            // SAFETY: the pointer is to a local.
            unsafe { call!(cuEventCreate(&mut raw, EVENT_DISABLE_TIMING)) }?;
        }
        Ok(Event { raw, context: Arc::clone(self) })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // With no driver to talk to, the context is leaked: cudarc's drop would call it.
        let Ok(mut entered) = self.enter() else { return };
        for event in lock(&self.spare_events).drain(..) {
            // SAFETY: the event is ours alone, and the driver lets a pending one be destroyed.
            let _ = unsafe { call!(cuEventDestroy_v2(event)) };
        }
        // The mode goes back while the context lives, and the thread's context after cudarc's drop.
        let _restore = entered._context.take();
        drop(entered);
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.native) };
    }
}

/// Lets go of a cudarc stream. Its drop would leave a failure's code for cudarc's next call, which
/// makes an enum of it, so that code is discarded as those of our own drops are.
pub(crate) fn drop_stream(stream: Arc<CudaStream>) {
    let Some(stream) = Arc::into_inner(stream) else { return };
    let context = Arc::clone(stream.context());
    let earlier = context.check_err();
    drop(stream);
    context.record_err(earlier.and(Err::<(), _>(DriverError(CUresult::CUDA_SUCCESS))));
}

fn current() -> Result<CUcontext> {
    let mut context = ptr::null_mut();
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuCtxGetCurrent(&mut context)) }?;
    Ok(context)
}

/// Makes a context current again when it drops, which cudarc never does.
#[derive(Debug)]
struct Restore(CUcontext);

impl Drop for Restore {
    fn drop(&mut self) {
        // SAFETY: this was the thread's context a moment ago, or is null, which unbinds.
        let _ = unsafe { call!(cuCtxSetCurrent(self.0)) };
    }
}

/// Proof that the thread is in a context, in relaxed capture mode.
#[derive(Debug)]
pub(crate) struct Entered {
    _context: Option<Restore>,
    mode: Option<u32>,
}

impl Entered {
    /// Waits for all the context's work, before an error after which memory is taken to be idle.
    /// It is a last resort, since it spoils any capture. If it fails too, no work runs any more.
    #[cold]
    pub(crate) fn drain(&self) {
        // SAFETY: the call has no arguments, and a context is current.
        let _ = unsafe { call!(cuCtxSynchronize()) };
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some(mode) = &mut self.mode {
            // SAFETY: the pointer is to our field.
            let _ = unsafe { call!(cuThreadExchangeStreamCaptureMode(mode)) };
        }
    }
}

/// An event on loan from its context's pool.
#[derive(Debug)]
pub(crate) struct Event {
    raw: CUevent,
    context: Arc<Context>,
}

// SAFETY: the driver lets any thread use an event, and several at once.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    pub(crate) fn has_passed(&self, _: &Entered) -> Result<bool> {
        // SAFETY: the event is alive.
        match unsafe { code!(cuEventQuery(self.raw)) } {
            NOT_READY => Ok(false),
            code => check("cuEventQuery", code).map(|()| true),
        }
    }
}

impl Deref for Event {
    type Target = CUevent;

    fn deref(&self) -> &CUevent {
        &self.raw
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        lock(&self.context.spare_events).push(self.raw);
    }
}
