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
}

/// All that `program` prints.
fn run(conf: &str) -> io::Result<String> {
    let mut command = Command::new(env::current_exe()?);
    let output = command.args(["--ignored", "--nocapture"]).env("MILLPOND_CONF", conf).output()?;
    assert!(output.status.success(), "{output:?}");
    Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

#[test]
fn the_limit_is_obeyed_and_the_cache_stays_bounded() -> io::Result<()> {
    assert!(run("limit=16MB")?.contains("fits: false, caps: Some((Some(16000000), true))"));
    Ok(())
}

#[test]
fn large_blocks_are_recorded() -> io::Result<()> {
    let path = env::temp_dir().join(format!("millpond-host-{}.csv", process::id()));
    run(&format!("record={}", path.display()))?;
    assert!(fs::read_to_string(&path)?.contains("33000000"));
    fs::remove_file(path)
}

#[test]
fn a_bad_setting_is_named_and_the_program_runs_on() -> io::Result<()> {
    let printed = run("limt=1GiB")?;
    assert!(printed.contains("limt") && printed.contains("fits: true, caps: None"), "{printed}");
    Ok(())
}
