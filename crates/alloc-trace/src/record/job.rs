//! When this process's job began. Recordings from before then are an earlier run's.

use std::thread;
use std::time::{Duration, SystemTime};

/// The most by which a file's time lags the clock.
const LAG: Duration = Duration::from_millis(20);

/// A time after all that earlier runs wrote, and before all that this job records.
///
/// It waits, if the job is so young that a file written now could pass for older.
pub(super) fn beginning() -> SystemTime {
    #[cfg(target_os = "linux")]
    let began = linux::beginning().unwrap_or_else(SystemTime::now);
    #[cfg(not(target_os = "linux"))]
    let began = SystemTime::now();
    thread::sleep((began + LAG).duration_since(SystemTime::now()).unwrap_or_default());
    began
}

#[cfg(target_os = "linux")]
mod linux {
    use std::path::PathBuf;
    use std::time::{Duration, SystemTime};
    use std::{fs, iter};

    use rustix::time::{ClockId, clock_gettime};

    const SETTING: &[u8] = b"MILLPOND_CONF=";
    /// `PF_FORKNOEXEC`: the process still runs its parent's program.
    const ONLY_FORKED: u64 = 0x40;

    /// The start of the job's first process, rounded up.
    pub(super) fn beginning() -> Option<SystemTime> {
        let first = iter::successors(Process::read("self"), Process::parent_in_job).last()?;
        let ticks = u32::try_from(rustix::param::clock_ticks_per_second()).ok()?;
        let after_boot = Duration::from_secs(first.started + 1).checked_div(ticks)?;
        // A pause between the two clocks makes the answer early, so the latest is the best.
        let boot = |_| {
            let now = SystemTime::now();
            now.checked_sub(clock_gettime(ClockId::Boottime).try_into().ok()?)
        };
        Some((0..3).filter_map(boot).max()? + after_boot)
    }

    struct Process {
        parent: u64,
        group: u64,
        session: u64,
        flags: u64,
        /// In ticks since boot.
        started: u64,
        program: Option<PathBuf>,
        /// As the process got it, and not as it has set it for its children.
        setting: Option<Vec<u8>>,
    }

    impl Process {
        fn read(id: &str) -> Option<Self> {
            let stat = fs::read(format!("/proc/{id}/stat")).ok()?;
            let stat = String::from_utf8_lossy(&stat);
            // Numbered as in proc(5). The second is the name, which may hold anything.
            let field = |n: usize| stat.rsplit_once(") ")?.1.split(' ').nth(n - 3)?.parse().ok();
            let variables = fs::read(format!("/proc/{id}/environ")).ok()?;
            let setting = variables.split(|&byte| byte == 0).find(|v| v.starts_with(SETTING));
            Some(Self {
                parent: field(4)?,
                group: field(5)?,
                session: field(6)?,
                flags: field(9)?,
                started: field(22)?,
                program: fs::read_link(format!("/proc/{id}/exe")).ok(),
                setting: setting.map(<[u8]>::to_vec),
            })
        }

        /// The parent, if it would record under the same name: from the setting that both got, or
        /// from the code that both run. Whoever chose the name for this process starts a new job.
        fn parent_in_job(&self) -> Option<Self> {
            let parent = Self::read(&self.parent.to_string())?;
            let shares_name = parent.setting == self.setting
                && (self.setting.is_some() || parent.program == self.program);
            // So does a shell at a prompt, which gives each command a group of its own.
            let prompt = parent.session == self.session && parent.group != self.group;
            (self.flags & ONLY_FORKED != 0 || shares_name && !prompt).then_some(parent)
        }
    }
}
