//! Storage that two processes share, on CUDA and on the CPU. The other is this program again.
#![cfg(target_os = "linux")]

use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use millpond::cuda::{Cuda, Graph};
use millpond::*;
use millpond_cuda_test_driver::harness::{Session, start};

type Outcome<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const MIB: usize = 1 << 20;
const ROLE: &str = "MILLPOND_TEST_OTHER";

fn open(kind: &str) -> Result<(Device, Pool)> {
    let device = match kind {
        "cuda" => Device::new(Cuda::open(0)?),
        _ => Device::new(std::sync::Arc::new(cpu::Mapped::new().with_capacity(64 << 30))),
    };
    let pool = if kind == "cuda" { device.tag("sent")? } else { device.shareable_pool()? };
    Ok((device, pool))
}

/// The work that fills it is still queued.
fn filled(pool: &Pool, size: usize, byte: u8) -> Result<Storage> {
    // SAFETY: it is filled at once.
    let mut made = unsafe { Storage::uninit(pool, &[size], DType::U8) }?;
    made.fill(byte).map(|()| made)
}

/// Its first and last bytes, which most tests make stand for all.
fn ends(storage: &Storage) -> Result<[u8; 2]> {
    let at = |index| Ok::<_, Error>(storage.view(index..=index)?.to_bytes()?[0]);
    Ok([at(0)?, at(storage.len() - 1)?])
}

fn holds(storage: &Storage, byte: u8) -> Result<bool> {
    Ok(storage.to_bytes()? == vec![byte; storage.size_bytes() as usize])
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").expect("Linux has it").count()
}

#[track_caller]
fn soon(is_so: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never came about");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The other process's whole life: a line in, and a line out.
fn obey(kind: &str) -> Outcome {
    let mut socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let ((device, pool), mut all, mut exports) = (open(kind)?, Vec::new(), Vec::new());
    for line in BufReader::new(socket.try_clone()?).lines() {
        let line = line?;
        let mut answer = || -> Outcome<String> {
            match line.split_once(' ').unwrap_or((&line, "")) {
                ("import", handle) => all.push(Storage::import(&device, handle, DType::U8)?),
                ("export", size) => {
                    all.push(filled(&pool, size.parse()?, 5)?);
                    exports.push(all[all.len() - 1].export()?);
                    return Ok(exports[exports.len() - 1].handle().into());
                }
                ("fill", byte) => {
                    all[0].fill::<u8>(byte.parse()?)?;
                    all[0].span()?.synchronize()?;
                }
                ("queue", byte) => all[0].fill::<u8>(byte.parse()?)?,
                ("holds", byte) => return Ok(holds(&all[0], byte.parse()?)?.to_string()),
                ("ends", _) => return Ok(format!("{:?}", ends(&all[all.len() - 1])?)),
                ("drop", _) => all.clear(),
                ("descriptors", _) => return Ok(descriptors().to_string()),
                ("churn", handle) => loop {
                    drop(Storage::import(&device, handle, DType::U8)?);
                },
                // SAFETY: the child only waits until the test hangs up.
                ("fork", _) => unsafe {
                    if libc::fork() == 0 {
                        libc::read(0, [0u8].as_mut_ptr().cast(), 1);
                        libc::_exit(0);
                    }
                },
                _ => panic!("{line}"),
            }
            Ok("ok".into())
        };
        writeln!(socket, "{}", answer().unwrap_or_else(|why| why.to_string()))?;
    }
    Ok(())
}

struct Other(Child, BufReader<UnixStream>);

impl Other {
    fn spawn(device: &Device) -> Outcome<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--exact", "writes_show_both_ways"]).stdout(Stdio::null());
        command.env(ROLE, device.name().trim_end_matches(":0")).stdin(OwnedFd::from(theirs));
        Ok(Self(command.spawn()?, BufReader::new(ours)))
    }

    fn tell(&mut self, line: &str) -> Outcome {
        Ok(self.1.get_mut().write_all(format!("{line}\n").as_bytes())?)
    }

    fn ask(&mut self, line: &str) -> Outcome<String> {
        let mut answer = String::new();
        self.tell(line)?;
        self.1.read_line(&mut answer)?;
        Ok(answer.trim().into())
    }

    #[track_caller]
    fn does(&mut self, line: &str) -> Outcome {
        assert_eq!(self.ask(line)?, "ok");
        Ok(())
    }

    fn kill(&mut self) -> Outcome {
        self.0.kill()?;
        Ok(self.0.wait().map(drop)?)
    }

    /// It checks for violations and leaks as it ends.
    fn end(mut self) -> Outcome {
        self.1.get_ref().shutdown(std::net::Shutdown::Write)?;
        assert!(self.0.wait()?.success());
        Ok(())
    }
}

fn on(kinds: &[&str], test: impl Fn(&Session, &Device, &Pool) -> Outcome) -> Outcome {
    if let Ok(kind) = std::env::var(ROLE) {
        let _session = start();
        return obey(&kind);
    }
    for kind in kinds {
        println!("on {kind}");
        let (session, (device, pool)) = (start(), open(kind)?);
        test(&session, &device, &pool)?;
        soon(|| device.budget().is_ok_and(|all| all.stats().iter().all(|pool| pool.active == 0)));
    }
    Ok(())
}

const BOTH: &[&str] = &["cpu", "cuda"];

#[test]
fn writes_show_both_ways() -> Outcome {
    on(BOTH, |_, device, pool| {
        let _neighbour = filled(pool, 1000, 1)?;
        let mut ours = filled(pool, 3 * MIB + 7, 2)?;
        let (export, mut other) = (ours.export()?, Other::spawn(device)?);
        other.does(&format!("import {}", export.handle()))?;
        assert_eq!((other.ask("holds 2")?.as_str(), export.importers()), ("true", 1));
        other.does("fill 3")?;
        assert!(holds(&ours, 3)? && holds(&_neighbour, 1)?);
        ours.fill(4u8)?;
        ours.span()?.synchronize()?;
        assert_eq!(other.ask("holds 4")?, "true");
        other.does("queue 5")?;
        other.does("drop")?;
        assert!(export.importers() == 0 && holds(&ours, 5)?);
        other.end()
    })
}

#[test]
fn a_view_of_a_stitched_block_passes_and_so_do_no_bytes() -> Outcome {
    on(&["cuda"], |_, device, pool| {
        let pairs = (0..4).map(|_| Ok((filled(pool, 4 * MIB, 0)?, filled(pool, 2 * MIB, 1)?)));
        let walls: Vec<_> =
            pairs.collect::<Result<Vec<_>>>()?.into_iter().map(|pair| pair.1).collect();
        let values: Vec<u32> = (0..4 << 20).collect();
        let stitched = Storage::from_slice(pool, &values)?;
        assert_eq!(pool.stats().reserved, 24 << 20, "it is not stitched");
        for range in [0..values.len(), 600_001..3_000_003, 9..9] {
            let export = stitched.view(range.clone())?.export()?;
            let imported = Storage::import(device, export.handle(), DType::U32)?;
            assert!(imported.to_vec::<u32>()? == values[range]);
        }
        let (export, mut other) = (stitched.export()?, Other::spawn(device)?);
        other.does(&format!("import {}", export.handle()))?;
        other.does("fill 9")?;
        assert!(
            holds(&stitched, 9)? && walls.iter().all(|wall| matches!(holds(wall, 1), Ok(true)))
        );
        other.end()
    })
}

#[test]
fn a_block_returns_when_its_last_importer_lets_go_or_dies() -> Outcome {
    on(BOTH, |_, device, pool| {
        let export = filled(pool, 4 * MIB, 2)?.export()?;
        let (mut first, mut second) = (Other::spawn(device)?, Other::spawn(device)?);
        first.does(&format!("import {}", export.handle()))?;
        second.does(&format!("import {}", export.handle()))?;
        drop(export);
        first.does("drop")?;
        pool.trim()?;
        filled(pool, 4 * MIB, 0xEE)?.span()?.synchronize()?;
        assert_eq!((second.ask("holds 2")?.as_str(), pool.stats().live), ("true", 4 << 20));
        // Its child has its socket too, and outlives it.
        second.does("fork")?;
        second.kill()?;
        soon(|| pool.stats().live == 0);
        first.end()
    })
}

#[test]
fn an_import_outlives_its_exporter_whose_handles_are_then_refused() -> Outcome {
    on(BOTH, |_, device, _| {
        let mut other = Other::spawn(device)?;
        let (taken, late) = (other.ask("export 5000000")?, other.ask("export 1")?);
        let mut imported = Storage::import(device, &taken, DType::U8)?;
        other.does("fork")?;
        other.kill()?;
        let refused = || Storage::import(device, &late, DType::U8).map(drop).unwrap_err();
        assert!(refused().to_string().contains("has ended"), "{}", refused());
        assert!(holds(&imported, 5)?);
        imported.fill(6u8)?;
        assert!(holds(&imported, 6)?);
        drop(imported);
        assert!(matches!(refused(), Error::Unavailable(_)));
        Ok(())
    })
}

#[test]
fn either_side_may_be_killed_at_any_moment() -> Outcome {
    on(BOTH, |_, device, pool| {
        let (mut rng, ours) = (fastrand::Rng::with_seed(19), filled(pool, 4 * MIB, 2)?);
        let export = ours.export()?;
        let kept = Storage::import(device, export.handle(), DType::U8)?;
        let before = descriptors();
        for _ in 0..25 {
            let mut importer = Other::spawn(device)?;
            importer.does("drop")?;
            importer.tell(&format!("churn {}", export.handle()))?;
            std::thread::sleep(Duration::from_micros(rng.u64(..3000)));
            importer.kill()?;
            soon(|| export.importers() == 1);

            let (mut exporter, delay) = (Other::spawn(device)?, rng.u64(..3000));
            let handle = exporter.ask("export 5000000")?;
            drop(Storage::import(device, &handle, DType::U8)?);
            let killer = std::thread::spawn(move || {
                std::thread::sleep(Duration::from_micros(delay));
                exporter.kill().is_ok()
            });
            loop {
                match Storage::import(device, &handle, DType::U8) {
                    Ok(imported) => assert_eq!(ends(&imported)?, [5, 5]),
                    Err(Error::Unavailable(_)) => break,
                    Err(other) => return Err(other.into()),
                }
            }
            assert!(killer.join().unwrap());
        }
        soon(|| descriptors() <= before);
        assert!(holds(&ours, 2)? && holds(&kept, 2)?);
        Ok(())
    })
}

#[test]
fn no_drop_waits_for_an_import_or_twice_for_an_exporter_that_has_stopped() -> Outcome {
    on(&["cpu"], |_, device, _| {
        let mut other = Other::spawn(device)?;
        let (handle, id) = (other.ask("export 100")?, other.0.id() as i32);
        let import = || Storage::import(device, &handle, DType::U8);
        let mut all = (0..3000).map(|_| import()).collect::<Result<Vec<_>>>()?;
        // SAFETY: it is our own child.
        let signal = |number| assert_eq!(unsafe { libc::kill(id, number) }, 0);
        signal(libc::SIGSTOP);
        all.truncate(2500);
        std::thread::scope(|scope| {
            let waiting = scope.spawn(import);
            let parts = [(); 5].map(|()| all.split_off(all.len() - 500));
            parts
                .map(|part| scope.spawn(|| drop(part)))
                .into_iter()
                .for_each(|thread| thread.join().unwrap());
            signal(libc::SIGCONT);
            assert!(holds(&waiting.join().unwrap()?, 5)?);
            Outcome::Ok(())
        })?;
        other.end()
    })
}

#[test]
fn ten_thousand_hand_overs_leak_no_descriptor() -> Outcome {
    on(BOTH, |_, device, pool| {
        let (mut other, mut before) = (Other::spawn(device)?, None);
        for byte in (0..=255).cycle().take(10_000) {
            let export = filled(pool, 100, byte)?.export()?;
            other.does(&format!("import {}", export.handle()))?;
            drop(export);
            assert_eq!(other.ask("ends")?, format!("{:?}", [byte; 2]));
            other.does("drop")?;
            assert_eq!(pool.stats().live, 0);
            before = before.or_else(|| Some((descriptors(), other.ask("descriptors").ok()?)));
        }
        let (ours, theirs) = before.unwrap();
        assert_eq!(other.ask("descriptors")?, theirs);
        soon(|| descriptors() <= ours);
        other.end()
    })
}

#[test]
fn eight_gibibytes_pass_under_a_limit_of_1024_files_and_so_do_thousands_of_blocks() -> Outcome {
    on(BOTH, |session, device, _| {
        // SAFETY: the pointer is to a local.
        let limit = unsafe {
            libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: 1024, rlim_max: 1024 })
        };
        assert_eq!(limit, 0);
        session.controls().inspect(|driver| driver.set_capacity(0, 16 << 30));
        let (device, shareable) = &open(if device.name() == "cpu" { "cpu" } else { "cuda" })?;
        // This mode makes a handle of each page.
        let paged = Pool::builder(device).paging(PagingMode::Move).build()?;
        let pool = if device.name() == "cpu" { shareable } else { &paged };
        // SAFETY: only the bytes that are written are read.
        let mut large = unsafe { Storage::uninit(pool, &[8 << 30], DType::U8) }?;
        large.view_mut(..1)?.fill(1u8)?;
        large.view_mut((8 << 30) - 1..)?.fill(2u8)?;
        let (export, mut other) = (large.export()?, Other::spawn(device)?);
        other.does(&format!("import {}", export.handle()))?;
        assert_eq!(other.ask("ends")?, "[1, 2]");
        other.does("drop")?;
        for _ in 0..2000 {
            let export = large.view(..1)?.export()?;
            other.does(&format!("import {}", export.handle()))?;
        }
        assert_eq!(other.ask("ends")?, "[1, 1]");
        other.end()
    })
}

#[test]
fn a_bad_handle_gets_a_clear_error_and_the_exporter_carries_on() -> Outcome {
    on(BOTH, |_, device, pool| {
        let ours = filled(pool, 100, 2)?;
        let (stale, export) = (ours.export()?.handle().to_owned(), ours.export()?);
        let (good, mut other) = (export.handle(), Other::spawn(device)?);
        let flipped = |at: usize| {
            format!(
                "{}{}{}",
                &good[..at],
                if &good[at..=at] == "0" { 1 } else { 0 },
                &good[at + 1..]
            )
        };
        for (bad, why) in [
            (stale, "stale"),
            (flipped(good.len() - 1), "never given out"),
            (flipped(15), "has ended"),
            (good[..good.len() - 1].into(), "not a whole handle"),
            (String::new(), "not a whole handle"),
        ] {
            let said = other.ask(&format!("import {bad}"))?;
            assert!(said.contains(why), "{said}");
        }
        let (elsewhere, _) = open(if device.name() == "cpu" { "cuda" } else { "cpu" })?;
        let misplaced = Storage::import(elsewhere, good, DType::U8).unwrap_err();
        assert!(misplaced.to_string().contains("another kind of device"), "{misplaced}");
        assert!(Storage::import(device, good, DType::F64).is_err());
        other.does(&format!("import {good}"))?;
        assert_eq!((other.ask("holds 2")?.as_str(), export.importers()), ("true", 1));
        other.end()
    })
}

#[test]
fn shared_bytes_are_never_behind_a_slice() -> Outcome {
    on(&["cpu"], |_, device, pool| {
        let mut ours = filled(pool, 100, 2)?;
        let mut imported = Storage::import(device, ours.export()?.handle(), DType::U8)?;
        for storage in [&mut ours, &mut imported] {
            assert!(storage.as_slice::<u8>().is_err() && storage.as_mut_slice::<u8>().is_err());
            let copy = storage.copy_to(Device::open("cpu")?.default_pool()?)?;
            assert_eq!(copy.as_slice::<u8>()?, [2; 100]);
            assert!(copy.export().is_err_and(|why| why.to_string().contains("shareable pool")));
        }
        assert!(imported.export().is_err());
        let tensor = filled(pool, 100, 2)?.into_dlpack(&[100], Stream::DEFAULT)?;
        assert!(Storage::from_dlpack(tensor, device, Stream::DEFAULT)?.as_slice::<u8>().is_err());
        assert!(HostBuffer::<u8>::from_storage(ours).is_err());
        assert!(HostBuffer::<u8>::from_storage(imported).is_err());
        Ok(())
    })
}

#[test]
fn a_shareable_block_has_its_handle_to_itself_and_counts_in_the_budget() -> Outcome {
    on(&["cuda"], |_, device, _| {
        let (pool, budget) = (device.shareable_pool()?, device.budget()?);
        budget.set_limit(Some(6 << 20))?;
        let (small, large) = (filled(&pool, 100, 1)?, filled(&pool, 3 * MIB, 2)?);
        for (storage, size) in [(&small, 2 << 20), (&large, 4 << 20)] {
            // SAFETY: no work touches it.
            let import = unsafe { share::Import::new(device, storage.export()?.handle()) }?;
            assert_eq!(import.location().map(|at| (at.offset, at.region.size())), Some((0, size)));
        }
        assert!(matches!(filled(&pool, 1, 3), Err(Error::OutOfMemory(_))));
        drop((small, large));
        assert_eq!(budget.reserved(), 0);
        Ok(())
    })
}

#[test]
fn a_pool_pauses_between_imports_and_not_under_one() -> Outcome {
    on(&["cuda"], |_, device, pool| {
        // SAFETY: no other thread uses its bytes.
        let pause = || unsafe { pool.pause(Keep::Contents) };
        let (export, mut other) = (filled(pool, 4 * MIB, 2)?.export()?, Other::spawn(device)?);
        let import = format!("import {}", export.handle());
        other.does(&import)?;
        assert!(pause().is_err_and(|why| why.to_string().contains("other processes")));
        other.does("drop")?;
        pause()?;
        assert!(other.ask(&import)?.contains("paused in the exporter"));
        pool.resume()?;
        other.does(&import)?;
        assert_eq!(other.ask("holds 2")?, "true");
        other.end()
    })
}

#[test]
fn an_import_that_is_dropped_during_a_capture_is_let_go_after_it() -> Outcome {
    let _session = start();
    let device = Cuda::open(0)?;
    let (pool, stream) = (Pool::builder(&device).build()?, device.context().new_stream()?);
    let export = filled(&pool, 4096, 1)?.export()?;
    let import = || Storage::import(&device, export.handle(), DType::U8);
    for _ in 0..3 {
        let imported = import()?;
        imported.mark_used(device.adopt_stream(&stream)?)?;
        let drop_it = || -> Result<()> {
            drop(imported);
            Ok(())
        };
        // SAFETY: it makes no storage.
        unsafe { Graph::capture(&pool, &stream, drop_it) }?;
        assert_eq!(export.importers(), 1);
    }
    assert!(holds(&import()?, 1)?);
    assert_eq!(export.importers(), 0);
    Ok(())
}

#[test]
fn a_fault_at_any_driver_call_of_an_import_leaks_nothing() -> Outcome {
    on(&["cuda"], |session, device, pool| {
        let Some(driver) = session.controls_or_skip() else { return Ok(()) };
        let export = filled(pool, 6 * MIB, 2)?.export()?;
        let import = || Storage::import(device, export.handle(), DType::U8);
        assert!(holds(&import()?, 2)?);
        let before = driver.leaks();
        let each = ["cuMemExportToShareableHandle", "cuMemImportFromShareableHandle", "cuMemMap"];
        let once = ["cuMemAddressReserve", "cuMemSetAccess"].map(|call| (call, 1));
        for (call, nth) in each.into_iter().flat_map(|call| [(call, 1), (call, 3)]).chain(once) {
            driver.fail_nth(call, nth, 999);
            assert!(import().is_err_and(|why| why.to_string().contains(call)), "{call} {nth}");
            assert_eq!((driver.leaks(), export.importers()), (before.clone(), 0));
        }
        assert!(holds(&import()?, 2)?);
        Ok(())
    })
}

#[test]
fn pages_have_the_abilities_that_the_driver_grants() -> Outcome {
    for (refused, granted) in
        [("", "export rdma"), ("rdma", "export"), ("export", "rdma"), ("export rdma", "")]
    {
        on(&["cuda"], |session, _, pool| {
            let Some(driver) = session.controls_or_skip() else { return Ok(()) };
            refused.split_whitespace().for_each(|ability| driver.refuse(0, ability));
            let first = filled(pool, 2 * MIB, 1)?;
            let calls = driver.count("cuMemCreate");
            let second = filled(pool, 2 * MIB, 1)?;
            assert_eq!(driver.count("cuMemCreate"), calls + 1);
            assert_eq!(pool.stats().paging, PagingMode::Stitch);
            for storage in [first, second] {
                assert_eq!(driver.made_for(storage.address().unwrap()), granted);
                assert_eq!(storage.export().is_ok(), granted.contains("export"));
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn no_thread_starts_before_the_first_export() -> Outcome {
    on(BOTH, |_, device, pool| {
        let (export, mut other) = (filled(pool, 100, 2)?.export()?, Other::spawn(device)?);
        let tasks = format!("/proc/{}/task", other.0.id());
        let is_serving = || {
            let name =
                |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("comm")).ok();
            let mut names = std::fs::read_dir(&tasks).unwrap().flatten().filter_map(name);
            names.any(|name| name.trim() == "millpond-share")
        };
        other.does(&format!("import {}", export.handle()))?;
        assert!(!is_serving());
        other.ask("export 1")?;
        soon(is_serving);
        other.end()
    })
}
