//! Chooses the driver for a test, and fails the test if it broke a rule or leaked.
//!
//! ```
//! // First in the test, so that it is dropped last.
//! let cuda = millpond_cuda_test_driver::harness::start();
//! // On a GPU this reports a skip.
//! let Some(controls) = cuda.controls_or_skip() else { return };
//! controls.set_capacity(0, 100 << 20);
//! ```
//!
//! `MILLPOND_CUDA_DRIVER` set to `gpu` or `test` forces the choice.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, Once, OnceLock, PoisonError};

const FILE: &str = "libmillpond_cuda_test_driver.so";
const CONTROL: &CStr = c"millpond_test_driver_control";

type Control = unsafe extern "C" fn(*const c_char) -> *const c_char;

/// Starts a test on a GPU if the machine has one, and otherwise on the test driver.
///
/// Call it once, before anything looks for CUDA. Tests that hold a session run one at a time.
///
/// # Panics
/// If neither driver can be loaded.
pub fn start() -> Session {
    static ANNOUNCE: Once = Once::new();
    let session = Session::begin(std::env::var("MILLPOND_CUDA_DRIVER").ok().as_deref());
    let what = if session.on_gpu() { "a GPU" } else { "the test driver, not a GPU" };
    ANNOUNCE.call_once(|| say(&format!("CUDA tests run on: {what}")));
    session
}

/// Like [`start`], but never on a GPU. Every test of the program must then start this way.
///
/// # Panics
/// If the test driver cannot be loaded.
pub fn start_on_test_driver() -> Session {
    Session::begin(Some("test"))
}

/// Where the test driver is: beside the running program, or in a `deps` folder near it.
///
/// # Panics
/// If it has not been built.
pub fn library() -> PathBuf {
    let program = std::env::current_exe().unwrap_or_default();
    let near = program.ancestors().skip(1).take(2).flat_map(|at| [at.join("deps"), at.into()]);
    // A doctest runs from a temporary folder, but cargo puts `deps` on this path.
    let path = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let mut files = near.chain(std::env::split_paths(&path)).map(|folder| folder.join(FILE));
    let found = files.find(|file| file.exists());
    found.unwrap_or_else(|| panic!("there is no {FILE} near {}", program.display()))
}

/// One test's use of CUDA. Dropping it panics on any violation or leak.
#[derive(Debug)]
#[must_use = "the test is checked when this is dropped"]
pub struct Session {
    controls: Option<Controls>,
    _turn: MutexGuard<'static, ()>,
}

impl Session {
    fn begin(choice: Option<&str>) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        static LOADED: OnceLock<Option<Control>> = OnceLock::new();
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let control = *LOADED.get_or_init(|| load(choice));
        assert!(control.is_some() || choice != Some("test"), "a GPU's driver is already loaded");
        let controls = control.map(|control| Controls { control, may_leak: Cell::new(false) });
        if let Some(controls) = &controls {
            controls.send("begin");
        }
        Self { controls, _turn: turn }
    }

    /// Whether the test runs on real hardware.
    pub fn on_gpu(&self) -> bool {
        self.controls.is_none()
    }

    /// The test driver's controls, or `None` on a GPU.
    pub fn controls(&self) -> Option<&Controls> {
        self.controls.as_ref()
    }

    /// The controls, for a test that cannot do without. On a GPU it reports the test as skipped.
    pub fn controls_or_skip(&self) -> Option<&Controls> {
        if self.on_gpu() {
            self.skip("it needs the test driver's controls");
        }
        self.controls()
    }

    /// Reports the running test as skipped.
    pub fn skip(&self, why: &str) {
        let thread = std::thread::current();
        say(&format!("SKIPPED {}: {why}", thread.name().unwrap_or("a CUDA test")));
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let Some(controls) = &self.controls else { return };
        controls.finish_work();
        let violations = controls.take_violations();
        if std::thread::panicking() {
            return;
        }
        assert!(violations.is_empty(), "the test broke CUDA's rules:\n{}", violations.join("\n"));
        let leaks = controls.leaks();
        assert!(controls.may_leak.get() || leaks.is_empty(), "the test leaked {leaks:?}");
    }
}

/// Steers and questions the test driver. Each session starts with two healthy devices of 4 GiB.
///
/// Calls are named as in `cuda.h`, without `_v2`. A method panics on a device or stream that does
/// not exist.
#[derive(Debug)]
pub struct Controls {
    control: Control,
    may_leak: Cell<bool>,
}

impl Controls {
    /// Sets a device's memory, in bytes.
    pub fn set_capacity(&self, device: usize, bytes: u64) {
        self.send(&format!("capacity {device} {bytes}"));
    }

    /// Sets whether a device has the virtual memory calls.
    pub fn set_virtual_memory(&self, device: usize, supported: bool) {
        self.send(&format!("virtual-memory {device} {}", u8::from(supported)));
    }

    /// Has a device refuse to make handles for `"export"`, or for `"rdma"`, as WSL2 does.
    pub fn refuse(&self, device: usize, ability: &str) {
        self.send(&format!("refuse {device} {ability}"));
    }

    /// Which of those two the memory at an address was made for.
    pub fn made_for(&self, address: u64) -> String {
        self.send(&format!("made-for {address}")).trim().into()
    }

    /// Fails the `nth` call from now of this name, counting from 1. `"*"` matches any name.
    pub fn fail_nth(&self, call: &str, nth: u64, code: u32) {
        assert!(nth > 0, "calls are counted from 1");
        self.send(&format!("fail {call} {nth} {code}"));
    }

    /// Fails every call of this name, until [`clear_faults`](Self::clear_faults).
    pub fn fail_always(&self, call: &str, code: u32) {
        self.send(&format!("fail {call} 0 {code}"));
    }

    /// Fails the `nth` call from now of this name, and all later ones.
    pub fn fail_from(&self, call: &str, nth: u64, code: u32) {
        self.send(&format!("fail-from {call} {nth} {code}"));
    }

    /// Has every stream report this capture status, until [`clear_faults`](Self::clear_faults).
    pub fn report_capture_status(&self, status: u32) {
        self.send(&format!("capture-status {status}"));
    }

    /// Cancels the failures that were asked for.
    pub fn clear_faults(&self) {
        self.send("clear-faults");
    }

    /// Fails all further use of a device with `ECC_UNCORRECTABLE`. Leaks are then allowed.
    pub fn lose_device(&self, device: usize) {
        self.send(&format!("lose {device}"));
        self.allow_leaks();
    }

    /// Answers every further call with `DEINITIALIZED`, as at exit. Leaks are then allowed.
    pub fn deinitialize(&self) {
        self.send("deinitialize");
        self.allow_leaks();
    }

    /// Undoes [`deinitialize`](Self::deinitialize), so that a test can clear up.
    pub fn reinitialize(&self) {
        self.send("reinitialize");
    }

    /// Keeps polls from finishing the work of a `CUstream`. A synchronisation still finishes it.
    pub fn hold_stream<T>(&self, stream: *mut T) {
        self.send(&format!("hold {}", stream.addr()));
    }

    /// Undoes [`hold_stream`](Self::hold_stream).
    pub fn release_stream<T>(&self, stream: *mut T) {
        self.send(&format!("release {}", stream.addr()));
    }

    /// Gives new streams the handles of those that are destroyed from now on, as a real driver may.
    pub fn reuse_stream_handles(&self) {
        self.send("reuse-streams");
    }

    /// Begins a relaxed capture on a `CUstream` just after `cuStreamIsCapturing` has next said that
    /// there is none, as another thread could.
    pub fn race_a_capture<T>(&self, stream: *mut T) {
        self.send(&format!("race-capture {}", stream.addr()));
    }

    /// Runs work as soon as it is queued, unless it is held, as a GPU that outruns the host does.
    pub fn run_promptly(&self) {
        self.send("prompt");
    }

    /// Runs all queued work, as if time had passed. It is not counted as a call.
    pub fn finish_work(&self) {
        self.send("finish");
    }

    /// How often each call was made in this session.
    pub fn calls(&self) -> BTreeMap<String, u64> {
        self.table("calls")
    }

    /// How often one call was.
    pub fn count(&self, call: &str) -> u64 {
        self.calls().get(call.trim_end_matches("_v2")).copied().unwrap_or(0)
    }

    /// How often the host asked to wait: for a stream, an event or a context.
    pub fn waits(&self) -> u64 {
        self.calls().iter().filter(|(call, _)| call.ends_with("Synchronize")).map(|(_, n)| n).sum()
    }

    /// How many calls there were in all.
    pub fn total_calls(&self) -> u64 {
        self.calls().values().sum()
    }

    /// Calls on memory, a stream or an event whose context was not current. CUDA allows these.
    pub fn foreign_context_calls(&self) -> BTreeMap<String, u64> {
        self.table("foreign-calls")
    }

    /// The bytes of a device's memory that this session holds.
    pub fn used_bytes(&self, device: usize) -> u64 {
        self.send(&format!("used {device}")).parse().expect("the driver answers with a number")
    }

    /// What this session has yet to give back: `allocations`, `pinned`, `mappings`, `ranges`,
    /// `handles`, `streams`, `events`, `captures`, `graphs`, `modules` and `contexts`.
    pub fn leaks(&self) -> BTreeMap<String, u64> {
        self.table("leaks")
    }

    /// Lets the session end with objects alive, as a process-wide pool's are.
    pub fn allow_leaks(&self) {
        self.may_leak.set(true);
    }

    /// The violations so far, which then no longer fail the test.
    pub fn take_violations(&self) -> Vec<String> {
        self.send("violations").lines().map(str::to_owned).collect()
    }

    fn table(&self, command: &str) -> BTreeMap<String, u64> {
        let row = |line: &str| {
            let (name, count) = line.split_once(' ')?;
            Some((name.to_owned(), count.parse().ok()?))
        };
        self.send(command).lines().filter_map(row).collect()
    }

    fn send(&self, command: &str) -> String {
        let command = CString::new(command).unwrap_or_default();
        // SAFETY: both are C strings, and no other command can replace the answer while we copy
        // it: there is one session at a time, and its controls stay on one thread.
        let answer = unsafe { CStr::from_ptr((self.control)(command.as_ptr())) }.to_string_lossy();
        assert!(!answer.starts_with("error:"), "CUDA test driver: {answer}");
        answer.into_owned()
    }
}

/// Writes past libtest's capture, in one piece.
fn say(line: &str) {
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Loads a driver for good, and returns the controls if it is ours.
fn load(choice: Option<&str>) -> Option<Control> {
    assert!(matches!(choice, None | Some("gpu" | "test")), "MILLPOND_CUDA_DRIVER is gpu or test");
    if choice != Some("test") && has_gpu() {
        return None;
    }
    assert!(choice != Some("gpu"), "MILLPOND_CUDA_DRIVER is gpu, but there is no GPU");
    let file = CString::new(library().as_os_str().as_bytes()).unwrap_or_default();
    assert!(open(&file).is_some(), "cannot load {file:?}");
    // By the name that cudarc asks for, so that we steer the very library that it gets.
    let control = open(c"libcuda.so").and_then(|library| symbol(library, CONTROL));
    let control = control.expect("another libcuda.so was loaded before the test driver");
    // SAFETY: this crate defines the symbol, with this signature.
    Some(unsafe { std::mem::transmute::<*mut c_void, Control>(control) })
}

fn has_gpu() -> bool {
    // Not `libcuda.so`, which would then stand in the test driver's way if there is no device.
    let Some(library) = open(c"libcuda.so.1") else { return false };
    let symbols = [CONTROL, c"cuInit", c"cuDeviceGetCount"].map(|name| symbol(library, name));
    let [None, Some(init), Some(get_count)] = symbols else { return false };
    let mut count = 0;
    // SAFETY: these are the signatures in `cuda.h`.
    unsafe {
        let init = std::mem::transmute::<*mut c_void, extern "C" fn(u32) -> u32>(init);
        let get = std::mem::transmute::<*mut c_void, extern "C" fn(&mut c_int) -> u32>(get_count);
        init(0) == 0 && get(&mut count) == 0 && count > 0
    }
}

fn open(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the name is a C string, and a CUDA driver is safe to load.
    Some(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) }).filter(|at| !at.is_null())
}

fn symbol(library: *mut c_void, name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the library came from `open`, and is never closed.
    Some(unsafe { libc::dlsym(library, name.as_ptr()) }).filter(|at| !at.is_null())
}
