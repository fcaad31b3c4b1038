//! How much memory this process may use.

#[cfg(target_os = "linux")]
mod cgroup;

/// Physical memory or the cgroup's limit, whichever is less; `u64::MAX` if neither is known.
pub(crate) fn detect() -> u64 {
    let total = physical().unwrap_or(u64::MAX);
    #[cfg(target_os = "linux")]
    let total = total.min(cgroup::limit().unwrap_or(u64::MAX));
    total
}

#[cfg(any(target_os = "linux", target_os = "android", target_os = "freebsd", target_os = "macos"))]
fn physical() -> Option<u64> {
    // SAFETY: `sysconf` only reports a number.
    let ask = |name| u64::try_from(unsafe { libc::sysconf(name) }).ok().filter(|&n| n > 0);
    ask(libc::_SC_PHYS_PAGES)?.checked_mul(ask(libc::_SC_PAGESIZE)?)
}

#[cfg(windows)]
fn physical() -> Option<u64> {
    use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};

    let dw_length = size_of::<MEMORYSTATUSEX>() as u32;
    let mut status = MEMORYSTATUSEX { dwLength: dw_length, ..Default::default() };
    // SAFETY: the structure is ours, and states its own size.
    (unsafe { GlobalMemoryStatusEx(&mut status) } != 0).then_some(status.ullTotalPhys)
}

#[cfg(not(any(
    target_os = "linux",
    target_os = "android",
    target_os = "freebsd",
    target_os = "macos",
    windows
)))]
fn physical() -> Option<u64> {
    None
}
