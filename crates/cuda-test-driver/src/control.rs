//! The commands by which a test steers and questions the driver.
//!
//! They are text, because the test and the loaded library are two copies of this crate.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use crate::driver::{self, Driver};
use crate::{memory, status};

const DEFAULT_CAPACITY: u64 = 4 << 30;

/// A call that is to fail.
pub(crate) struct Fault {
    /// `*` for any.
    call: String,
    /// How many more calls until it does, counting that one. Zero fails them all.
    countdown: u64,
    /// Whether later calls fail too.
    lasts: bool,
    code: u32,
}

/// Runs a command. The answer lasts until the next one, and starts with `error:` if it failed.
///
/// # Safety
/// `command` must be a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn millpond_test_driver_control(command: *const c_char) -> *const c_char {
    static ANSWER: Mutex<Option<CString>> = Mutex::new(None);
    // SAFETY: the caller's promise.
    let command = unsafe { CStr::from_ptr(command) }.to_string_lossy();
    let answer = driver::lock().command(&command);
    let answer = answer.unwrap_or_else(|| format!("error: cannot do `{command}`"));
    let mut kept = ANSWER.lock().unwrap_or_else(PoisonError::into_inner);
    kept.insert(CString::new(answer).unwrap_or_default()).as_ptr()
}

fn table(counts: &BTreeMap<&'static str, u64>) -> String {
    let rows = counts.iter().filter(|(_, count)| **count > 0);
    rows.map(|(name, count)| format!("{name} {count}\n")).collect()
}

impl Driver {
    pub(crate) fn from_environment() -> Self {
        let mut driver = Self::default();
        driver.begin_test();
        let setup = std::env::var("MILLPOND_CUDA_TEST_SETUP").unwrap_or_default();
        for command in setup.split(';').filter(|command| !command.trim().is_empty()) {
            let done = driver.command(command).is_some();
            assert!(done, "MILLPOND_CUDA_TEST_SETUP: cannot do `{command}`");
        }
        driver
    }

    /// Restores the settings. Objects stay, since a process-wide pool may outlive a test.
    fn begin_test(&mut self) {
        for device in &mut self.devices {
            device.capacity = DEFAULT_CAPACITY;
            device.inherited = device.used;
            device.virtual_memory = true;
            device.abilities = memory::Abilities { export: true, rdma: true };
            device.lost = None;
        }
        for stream in self.streams.values_mut() {
            (stream.held, stream.capture) = (false, None);
        }
        self.deinitialized = false;
        self.prompt = false;
        (self.longest_copy, self.memory.fresh) = (None, memory::FRESH);
        self.capture_status = None;
        self.spare_streams = None;
        self.racing_capture = None;
        self.captures.clear();
        self.calls.clear();
        self.faults.clear();
        self.violations.clear();
        self.foreign_calls.clear();
        self.abandoned.clear();
        self.baseline = self.census();
    }

    pub(crate) fn injected_fault(&mut self) -> Option<u32> {
        let mut code = None;
        self.faults.retain_mut(|fault| {
            if fault.call != "*" && fault.call != self.call {
                return true;
            }
            let countdown = fault.countdown;
            fault.countdown = countdown.saturating_sub(1);
            code = code.or((countdown <= 1).then_some(fault.code));
            countdown != 1 || fault.lasts
        });
        code
    }

    fn leaks(&self) -> BTreeMap<&'static str, u64> {
        let mut counts = self.census();
        for (what, count) in &mut counts {
            *count += self.abandoned.get(what).unwrap_or(&0);
            *count = count.saturating_sub(self.baseline[what]);
        }
        counts
    }

    fn stream_named(&mut self, stream: &str) -> Option<driver::Handle> {
        match stream.parse().ok()? {
            default @ 0..=2 => self.stream(default).ok(),
            handle => Some(self.heirs.get(&handle).copied().unwrap_or(handle)),
        }
    }

    fn command(&mut self, command: &str) -> Option<String> {
        let index =
            |word: &str| word.parse::<usize>().ok().filter(|&index| index < driver::DEVICES);
        match *command.split_whitespace().collect::<Vec<_>>() {
            ["begin"] => self.begin_test(),
            ["capacity", at, bytes] => self.devices[index(at)?].capacity = bytes.parse().ok()?,
            ["virtual-memory", at, on @ ("0" | "1")] => {
                self.devices[index(at)?].virtual_memory = on == "1";
            }
            ["refuse", at, "export"] => self.devices[index(at)?].abilities.export = false,
            ["refuse", at, "rdma"] => self.devices[index(at)?].abilities.rdma = false,
            ["lose", at] => self.devices[index(at)?].lost = Some(status::ECC_UNCORRECTABLE),
            ["deinitialize"] => self.deinitialized = true,
            ["reinitialize"] => self.deinitialized = false,
            [verb @ ("fail" | "fail-from"), call, nth, code] => self.faults.push(Fault {
                call: call.trim_end_matches("_v2").to_owned(),
                countdown: nth.parse().ok()?,
                lasts: verb == "fail-from",
                code: code.parse().ok()?,
            }),
            ["longest-copy", bytes] => self.longest_copy = Some(bytes.parse().ok()?),
            ["fresh", byte] => self.memory.fresh = byte.parse().ok()?,
            ["prompt"] => self.prompt = true,
            ["capture-status", status] => self.capture_status = Some(status.parse().ok()?),
            ["clear-faults"] => (self.faults, self.capture_status) = (Vec::new(), None),
            [verb @ ("hold" | "release"), stream] => {
                let stream = self.stream_named(stream)?;
                self.streams.get_mut(&stream)?.held = verb == "hold";
            }
            ["reuse-streams"] => self.spare_streams = Some(Vec::new()),
            ["race-capture", stream] => self.racing_capture = Some(self.stream_named(stream)?),
            ["finish"] => {
                self.call = "the end of all queued work";
                self.drain_all();
            }
            ["used", at] => {
                let device = &self.devices[index(at)?];
                return Some(device.used.saturating_sub(device.inherited).to_string());
            }
            ["open-to", address] => {
                let (_, span) = self.memory.span_at(address.parse().ok()?)?;
                let open = (0..).zip(span.access).filter(|&(_, rights)| rights != 0);
                return Some(open.map(|(device, _): (u32, _)| format!("{device} ")).collect());
            }
            ["made-for", address] => {
                let (_, span) = self.memory.span_at(address.parse().ok()?)?;
                let abilities = self.memory.backings.get(&span.backing)?.abilities;
                let all = [("export ", abilities.export), ("rdma ", abilities.rdma)];
                return Some(all.iter().filter(|one| one.1).map(|one| one.0).collect());
            }
            ["calls"] => return Some(table(&self.calls)),
            ["foreign-calls"] => return Some(table(&self.foreign_calls)),
            ["leaks"] => return Some(table(&self.leaks())),
            ["violations"] => {
                let forked = driver::origin().1.swap(0, Relaxed);
                if forked > 0 {
                    self.violations.push(format!("a forked child made {forked} driver calls"));
                }
                return Some(std::mem::take(&mut self.violations).join("\n"));
            }
            _ => return None,
        }
        Some(String::new())
    }
}
