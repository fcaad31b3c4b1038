//! Recordings of jobs with several processes, and on a disk that fills.
#![cfg(test)]
#![cfg(unix)]

use std::collections::BTreeMap;
use std::io::Write;
use std::process::Command;
use std::{env, fs, io, thread};

use millpond::trace::{Event, Recorder, Trace};
use millpond::{Device, Pool, Request, Settings};
use tempfile::TempDir;

const RECORD: &str = "record=run.csv";
const DUMP: &str = "record=run.csv,record_last=100";
/// With the setting, and in the program's code.
const WAYS: [&str; 3] = [RECORD, DUMP, ""];

/// Does what the words of `STEPS` say, in order. Those in brackets are a child's.
#[test]
#[ignore = "the other tests run it, each with its own steps"]
fn program() {
    follow(&env::var("STEPS").unwrap(), None, Vec::new());
}

fn follow(mut steps: &str, mut pool: Option<Pool>, mut blocks: Vec<millpond::Block>) {
    // SAFETY: it only ends this process, should it hang.
    unsafe { libc::alarm(60) };
    while let Some((word, rest)) = steps.split_once(' ') {
        steps = rest;
        let mut bracketed = || {
            let mut depth = 1;
            let end = rest.find(|c| {
                depth += i32::from(c == '[') - i32::from(c == ']');
                depth == 0
            });
            steps = &rest[end.unwrap() + 2..];
            &rest[..end.unwrap()]
        };
        match word {
            "spawn[" => assert!(command(bracketed()).status().unwrap().success()),
            "fork[" => {
                let steps = bracketed();
                fork(|| follow(steps, pool.take(), std::mem::take(&mut blocks)));
            }
            "free" => pool.as_ref().unwrap().deallocate(blocks.pop().unwrap()).unwrap(),
            "close" => pool = None,
            "chdir" => env::set_current_dir("/").unwrap(),
            "rmdir" => fs::remove_dir("sub").unwrap(),
            "fail" => fail(pool.as_ref().unwrap()),
            "busy" => keep_busy(pool.clone().unwrap()),
            "hold-stderr" => {
                thread::spawn(|| std::mem::forget(io::stderr().lock())).join().unwrap()
            }
            _ if word.starts_with("room=") => leave_room(word[5..].parse().unwrap()),
            size => {
                let request = Request::new(size.parse().unwrap());
                blocks.push(pool.get_or_insert_with(open).allocate(&request).unwrap());
            }
        }
    }
    // So that there is a dump.
    pool.filter(|_| env::var(Settings::VARIABLE).is_ok_and(|conf| conf == DUMP)).inspect(fail);
}

fn open() -> Pool {
    let pool = Settings::from_env().unwrap().pool(Device::open("null").unwrap()).unwrap();
    match env::var(Settings::VARIABLE) {
        Ok(_) => pool,
        Err(_) => Pool::from_allocator(Recorder::to_file(pool, "run.csv").unwrap()),
    }
}

fn fail(pool: &Pool) {
    pool.allocate(&Request::new(u64::MAX / 2)).unwrap_err();
}

/// Has a thread hold the recorder's lock for good: it fills a pipe that nobody reads.
fn keep_busy(pool: Pool) {
    thread::spawn(move || pool.allocate(&Request::new(1).label("x".repeat(4 << 20))));
    let mut pipe = fs::File::open("run.csv").unwrap();
    io::Read::read_exact(&mut pipe, &mut [0; 1000]).unwrap();
}

fn fork(child: impl FnOnce()) {
    let mut status = -1;
    // SAFETY: the child runs on what the test has set up for it, and never returns.
    unsafe {
        let id = libc::fork();
        if id == 0 {
            libc::_exit(
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).is_err().into(),
            );
        }
        libc::waitpid(id, &mut status, 0);
    }
    assert_eq!(status, 0);
}

/// As a disk that is full once a file has `bytes`.
fn leave_room(bytes: libc::rlim_t) {
    // SAFETY: both calls take plain values, and change only this process.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        assert_eq!(
            libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: bytes, rlim_max: bytes }),
            0
        );
    }
}

const ARGS: [&str; 4] = ["program", "--exact", "--ignored", "--nocapture"];

fn command(steps: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(ARGS).env("STEPS", format!("{} ", steps.trim()));
    command
}

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// Runs a job as a user's shell does, and returns standard error.
    #[track_caller]
    fn run_after(&self, setup: &str, conf: &str, steps: &str) -> String {
        let conf = if conf.is_empty() { String::new() } else { format!("MILLPOND_CONF={conf}") };
        let mut shell = Command::new("sh");
        shell.arg("-c").arg(format!("{setup}\n{conf} \"$0\" \"$@\"; exit $?"));
        shell.arg(env::current_exe().unwrap()).args(ARGS).env("STEPS", format!("{steps} "));
        let output = shell.current_dir(&self.0).output().unwrap();
        let err = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{conf} {steps}: {}: {err}", output.status);
        err
    }

    #[track_caller]
    fn run(&self, conf: &str, steps: &str) -> String {
        self.run_after("", conf, steps)
    }

    fn text(&self) -> String {
        fs::read_to_string(self.0.path().join("run.csv")).unwrap()
    }

    /// The requests and frees of each file, by name.
    fn files(&self) -> BTreeMap<String, String> {
        let word = |event: Event<'_>| match event {
            Event::Alloc { demand, .. } => Some(demand.size.to_string()),
            Event::Free { .. } => Some("free".to_owned()),
            _ => None,
        };
        let read = |file: io::Result<fs::DirEntry>| {
            let file = file.unwrap();
            let trace = Trace::open(file.path()).unwrap();
            assert_eq!(trace.warnings(), [""; 0]);
            let words: Vec<_> = trace.events().filter_map(word).collect();
            (file.file_name().into_string().unwrap(), words.join(" "))
        };
        fs::read_dir(&self.0).unwrap().map(read).collect()
    }
}

/// Checks what `run.csv` holds, and the other files in sorted order.
#[track_caller]
fn check(steps: &str, named: &str, others: &[&str]) {
    for conf in WAYS {
        let folder = Folder::new();
        assert_eq!(folder.run(conf, steps), "");
        let mut files = folder.files();
        let first = files.remove("run.csv");
        let mut found: Vec<_> = files.values().map(String::as_str).collect();
        found.sort_unstable();
        assert_eq!((first.as_deref(), &*found), (Some(named), others), "{conf}: {steps}");
    }
}

fn can_tell_jobs_apart(test: &str) -> bool {
    if !cfg!(target_os = "linux") {
        let _ = writeln!(io::stderr(), "SKIPPED {test}: only Linux says when a job began");
    }
    cfg!(target_os = "linux")
}

#[test]
fn a_lone_process_keeps_the_name_and_replaces_its_last_run() {
    for conf in WAYS {
        let folder = Folder::new();
        for steps in ["1 2 free", "3", "4 free", "5"] {
            folder.run(conf, steps);
            assert_eq!(folder.files(), [("run.csv".into(), steps.into())].into(), "{conf}");
        }
    }
}

#[test]
fn a_spawned_child_leaves_its_running_parent_s_file_alone() {
    if can_tell_jobs_apart("a_spawned_child_leaves_its_running_parent_s_file_alone") {
        check("1 fail spawn[ 2 free ] 3", "1 3", &["2 free"]);
    }
}

#[test]
fn processes_of_one_job_that_never_overlap_keep_a_file_each() {
    if can_tell_jobs_apart("processes_of_one_job_that_never_overlap_keep_a_file_each") {
        check("spawn[ 1 ] 2", "1", &["2"]);
        check("spawn[ 1 ] spawn[ 2 ] spawn[ spawn[ 3 ] ]", "1", &["2", "3"]);
        check("fork[ 1 ] fork[ 2 ] 3", "1", &["2", "3"]);
        check("1 fail close spawn[ 2 ]", "1", &["2"]);
    }
}

#[test]
fn a_forked_child_gets_a_whole_trace_with_the_blocks_that_it_inherited() {
    check("1 2 free 3 fork[ free 4 ] 5", "1 2 free 3 5", &["1 3 free 4"]);
    check("1 fork[ 2 fork[ free free ] ] free", "1 free", &["1 2", "1 2 free free"]);
}

#[test]
fn a_forked_child_that_only_drops_its_pool_leaves_the_file_alone() {
    check("1 fork[ close ] 2", "1 2", &[]);
}

#[test]
fn a_forked_child_never_waits_for_a_thread_that_was_recording() {
    let setup = "mkfifo run.csv; exec 3<>run.csv";
    let err = Folder::new().run_after(setup, RECORD, "1 busy hold-stderr fork[ free 2 ]");
    assert!(err.lines().count() == 1 && err.contains("this process is not recorded"), "{err}");
}

#[test]
fn ranks_are_named_for_their_rank_whenever_they_run() {
    for conf in [RECORD, DUMP] {
        let folder = Folder::new();
        folder.run_after("export RANK=0 WORLD_SIZE=2", conf, "1");
        folder.run_after("export RANK=1 WORLD_SIZE=2", conf, "2");
        folder.run_after("export SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=3", conf, "3");
        folder.run_after("export RANK=0 WORLD_SIZE=1", conf, "4");
        let files = [
            ("run.rank0.csv", "1"),
            ("run.rank1.csv", "2"),
            ("run.rank2.csv", "3"),
            ("run.csv", "4"),
        ];
        assert_eq!(folder.files(), files.map(|(name, size)| (name.into(), size.into())).into());
    }
}

#[test]
fn processes_that_a_script_starts_at_once_get_a_file_each() {
    if !can_tell_jobs_apart("processes_that_a_script_starts_at_once_get_a_file_each") {
        return;
    }
    for conf in [RECORD, DUMP] {
        let folder = Folder::new();
        let mut script = Command::new("sh");
        script.args(["-c", "for n in 1 2 3 4 5 6; do STEPS=\"$n \" \"$0\" \"$@\" & done; wait"]);
        script.arg(env::current_exe().unwrap()).args(ARGS).env(Settings::VARIABLE, conf);
        script.current_dir(&folder.0).output().unwrap();
        let mut found: Vec<_> = folder.files().into_values().collect();
        found.sort_unstable();
        assert_eq!(found, ["1", "2", "3", "4", "5", "6"], "{conf}");
    }
}

#[test]
fn a_relative_name_survives_a_change_of_folder() {
    check("1 chdir fork[ 2 ] 3", "1 3", &["1 2"]);
}

#[test]
fn a_full_disk_gives_one_message_and_a_last_row_that_says_so() {
    let steps = "1000 free ".repeat(20);
    let folder = Folder::new();
    folder.run(RECORD, steps.trim());
    let whole = folder.text();
    // Every place in a request's row and a free's.
    for room in 200..235 {
        let err = folder.run(RECORD, &format!("hold-stderr room={room} {}", steps.trim()));
        let named = err.contains("run.csv: File too large");
        assert!(err.lines().count() == 1 && named, "{err}");
        let text = folder.text();
        let kept = text.strip_suffix("lost,,,,,,\n").expect(&text);
        assert!(kept.ends_with('\n') && whole.starts_with(kept) && kept.len() > 160, "{text}");
    }
}

#[test]
fn a_dump_that_fails_gives_one_message_and_cuts_no_earlier_one() {
    let folder = Folder::new();
    let err = folder.run_after("mkdir sub", "record=sub/a.csv,record_last=9", "1 rmdir fail fail");
    assert!(err.lines().count() == 1 && err.contains("a.csv: its folder does not exist"), "{err}");
    for earlier in [&[][..], &["1"]] {
        let err = folder.run(DUMP, "room=20 2 fail fail");
        assert!(err.lines().count() == 1 && err.contains("run.csv: File too large"), "{err}");
        assert_eq!(Vec::from_iter(folder.files().into_values()), earlier);
        folder.run(DUMP, "1");
    }
}
