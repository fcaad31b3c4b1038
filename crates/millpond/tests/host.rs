//! `MILLPOND_CONF` and the global pool. Each setting needs a process of its own.

use std::hint::black_box;
use std::process::{self, Command};
use std::{env, fs, io};

use millpond::host::{self, GlobalPool};

#[global_allocator]
static HEAP: GlobalPool = GlobalPool::new().setup(host::from_env);

#[test]
#[ignore = "the other tests run it, each with its own settings"]
fn program() {
    let fits = black_box(&mut Vec::<u8>::new()).try_reserve_exact(33_000_000).is_ok();
    let caps = HEAP.stats().map(|stats| (stats.limit, stats.max_cached.is_some()));
    println!("fits: {fits}, caps: {:?}", caps.ok());
    println!("paging: {:?}", HEAP.stats().map(|stats| (stats.paging, stats.peak_live > 0)).ok());
}

/// All that `program` prints.
fn run(conf: &str) -> io::Result<String> {
    run_program("program", conf)
}

fn run_program(program: &str, conf: &str) -> io::Result<String> {
    let mut command = Command::new(env::current_exe()?);
    let output =
        command.args([program, "--ignored", "--nocapture"]).env("MILLPOND_CONF", conf).output()?;
    assert!(output.status.success(), "{output:?}");
    Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

#[test]
fn the_limit_is_obeyed_and_the_cache_stays_bounded() -> io::Result<()> {
    assert!(run("limit=16MB")?.contains("fits: false, caps: Some((Some(16000000), true))"));
    Ok(())
}

#[test]
fn paging_can_be_turned_off_and_host_memory_is_never_stitched() -> io::Result<()> {
    assert!(run("paging=off")?.contains("paging: Some((Off, true))"));
    let moves = run("paging=stitch")?.contains("paging: Some((Move, true))");
    assert!(moves || !cfg!(target_os = "linux"));
    Ok(())
}

#[test]
fn large_blocks_are_recorded() -> io::Result<()> {
    let path = env::temp_dir().join(format!("millpond-host-{}.csv", process::id()));
    run(&format!("record={}", path.display()))?;
    assert!(fs::read_to_string(&path)?.contains("33000000"));
    fs::remove_file(path)
}

#[cfg(unix)]
#[test]
#[ignore = "the next test runs it"]
fn forks_among_busy_threads() {
    let churn = || drop(black_box(Vec::<u8>::with_capacity(1 << 20)));
    // SAFETY: it only ends this process, should it hang.
    unsafe { libc::alarm(120) };
    churn();
    for _ in 0..2 {
        std::thread::spawn(move || std::iter::repeat_with(churn).count());
    }
    for _ in 0..20 {
        let inherited = black_box(Vec::<u8>::with_capacity(33_000_000));
        let mut status = -1;
        // SAFETY: the child only frees a block, which the global pool allows, and exits.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(60);
                drop(inherited);
                libc::_exit(0);
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 0);
    }
}

#[cfg(unix)]
#[test]
fn each_fork_of_the_global_pool_gets_a_whole_recording() -> io::Result<()> {
    let folder = tempfile::tempdir()?;
    let conf = format!("record={}", folder.path().join("run.csv").display());
    run_program("forks_among_busy_threads", &conf)?;
    assert_eq!(fs::read_dir(&folder)?.count(), 21);
    for file in fs::read_dir(&folder)? {
        let trace = millpond::trace::Trace::open(file?.path()).map_err(io::Error::other)?;
        assert!(trace.peak_live() >= 33_000_000);
    }
    Ok(())
}

#[test]
fn a_bad_setting_is_named_and_the_program_runs_on() -> io::Result<()> {
    let printed = run("limt=1GiB")?;
    assert!(printed.contains("limt") && printed.contains("fits: true, caps: None"), "{printed}");
    Ok(())
}
