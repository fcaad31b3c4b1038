//! Each rule of the test driver, reached through the real cudarc.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]
#![allow(clippy::unwrap_used)]

/// Makes a driver call, and gives its code.
macro_rules! raw {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: host pointers in these tests are valid, and the driver checks all the rest.
        unsafe { cudarc::driver::sys::$name($($argument),*) as u32 }
    };
}

/// Makes a call that must succeed.
macro_rules! ok {
    ($($call:tt)*) => { assert_eq!(raw!($($call)*), 0) };
}

/// Makes a call that must succeed, and gives what it put in its first parameter.
macro_rules! get {
    ($name:ident($($argument:expr),*)) => {{
        let mut out = Default::default();
        ok!($name(&mut out $(, $argument)*));
        out
    }};
}

/// Makes a call that must fail with this code, and one violation that holds these words.
macro_rules! breaks {
    ($rig:expr, $code:expr, $words:expr, $($call:tt)*) => {{
        assert_eq!(raw!($($call)*), $code);
        let violations = $rig.controls().take_violations();
        assert!(matches!(&violations[..], [one] if one.contains($words)), "{violations:?}");
    }};
}

mod capture;
mod contexts;
mod controls;
mod kernels;
mod memory;
mod paging;
mod streams;

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUevent, CUstream};
use cudarc::driver::{CudaContext, CudaStream};
use millpond_cuda_test_driver::harness::{self, Controls, Session};

const LEGACY: CUstream = null_mut();
const NOT_READY: u32 = 600;

/// Device 0 with two non-blocking streams, an event and 16 bytes. It may leak them.
struct Rig {
    a: CUstream,
    b: CUstream,
    event: CUevent,
    memory: u64,
    context: Arc<CudaContext>,
    session: Session,
}

impl Rig {
    fn new() -> Self {
        let session = harness::start_on_test_driver();
        session.controls().unwrap().allow_leaks();
        let context = CudaContext::new(0).unwrap();
        let (a, b) = (get!(cuStreamCreate(1)), get!(cuStreamCreate(1)));
        let (event, memory) = (get!(cuEventCreate(2)), get!(cuMemAlloc_v2(16)));
        Self { a, b, event, memory, context, session }
    }

    fn controls(&self) -> &Controls {
        self.session.controls().unwrap()
    }

    fn fill(&self, value: u8, stream: CUstream) {
        ok!(cuMemsetD8Async(self.memory, value, 16, stream));
    }

    /// The first byte, read on the legacy stream, which non-blocking streams do not hold up.
    fn peek(&self) -> u8 {
        peek(self.memory)
    }

    fn stream(&self) -> Arc<CudaStream> {
        self.context.default_stream()
    }
}

fn peek(address: u64) -> u8 {
    let mut byte = 0_u8;
    ok!(cuMemcpyDtoH_v2((&raw mut byte).cast(), address, 1));
    byte
}

fn on_another_thread(work: impl FnOnce() -> u32 + Send) -> u32 {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}
