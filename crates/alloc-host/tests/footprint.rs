//! What the global pool keeps resident. Each test runs itself again, alone in a process.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

use std::collections::VecDeque;
use std::hint::black_box;
use std::io::{self, Write};
use std::process::Command;
use std::{env, fs, thread};

use millpond_alloc_core::{Request, Result};
use millpond_alloc_host::GlobalPool;
use millpond_alloc_pool::{Policy, Pool};

#[global_allocator]
static HEAP: GlobalPool = GlobalPool::new();

const MIB: usize = 1 << 20;

/// Runs `work` in a new process, after the shell command `first`.
fn alone(first: &str, work: fn() -> Result<()>) -> Result<()> {
    if env::var_os("ALONE").is_some() {
        return work();
    }
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{first} && exec \"$0\" --exact \"$1\"")]).env("ALONE", "1");
    let test = thread::current().name().map(String::from);
    let output = shell.args(env::current_exe()).args(test).output().expect("there is a shell");
    assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
    Ok(())
}

fn mib(figure: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").expect("this is Linux");
    let line = status.lines().find_map(|line| line.strip_prefix(figure)?.strip_suffix("kB"));
    line.and_then(|kib| kib[1..].trim().parse::<usize>().ok()).expect("it has the figure") >> 10
}

#[track_caller]
fn under(figure: &str, bound: usize) {
    assert!(mib(figure) < bound, "{figure} is {} MiB", mib(figure));
}

fn holding(bytes: usize, capacity: usize) -> Vec<u8> {
    let mut buffer = Vec::with_capacity(capacity);
    buffer.resize(bytes, 1);
    black_box(buffer)
}

#[test]
fn untouched_capacity_costs_nothing() -> Result<()> {
    alone("true", || {
        let mut large = Vec::from_iter((0..64).map(|_| holding(1, 1024 * MIB)));
        large[0].reserve_exact(2047 * MIB);
        let _zeros = black_box(vec![0u8; 1024 * MIB]);
        let _sparse = Vec::from_iter((0..2000).map(|_| holding(100, MIB)));
        assert!(HEAP.stats()?.live > 66 << 30 && large[0] == [1]);
        under("VmHWM", 48);
        Ok(())
    })
}

/// Whether the kernel has been asked for huge pages where `byte` lies.
fn is_advised(byte: *const u8) -> bool {
    let maps = fs::read_to_string("/proc/self/smaps").expect("this is Linux");
    let has_it = |line: &str| {
        let (first, end) = line.split(' ').next()?.split_once('-')?;
        let [first, end] = [first, end].map(|hex| usize::from_str_radix(hex, 16).ok());
        (first?..end?).contains(&byte.addr()).then_some(())
    };
    let mut lines = maps.lines().skip_while(|line| has_it(line).is_none());
    lines.find(|line| line.starts_with("VmFlags:")).expect("it is mapped").contains(" hg")
}

#[test]
fn blocks_get_huge_pages_from_their_start_only_while_they_are_filled() -> Result<()> {
    let size = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
    if !size.is_ok_and(|size| size.trim() == (2 * MIB).to_string()) {
        let name = "blocks_get_huge_pages_from_their_start_only_while_they_are_filled";
        writeln!(io::stderr(), "SKIPPED {name}: this kernel has no huge pages of 2 MiB").unwrap();
        return Ok(());
    }
    alone("true", || {
        let full = Vec::from_iter((0..8).map(|_| filled(32 * MIB, 32 * MIB)));
        assert!(full.iter().all(|one| is_advised(one.as_ptr())));
        let untouched = Vec::from_iter((0..8).map(|_| holding(1, 32 * MIB)));
        assert_eq!(untouched.iter().filter(|one| is_advised(one.as_ptr())).count(), 4);
        assert!(untouched.iter().all(|one| is_advised(one.as_ptr().wrapping_add(8 * MIB))));
        Ok(())
    })
}

#[test]
fn untouched_capacity_costs_nothing_as_it_comes_and_goes_among_filled_blocks() -> Result<()> {
    alone("true", || {
        let mut untouched = VecDeque::new();
        for round in 0..400 {
            filled(12 * MIB, 12 * MIB);
            untouched.push_back(holding(1, (32 + round * 37 % 200) * MIB));
            if untouched.len() > 64 {
                untouched.pop_front();
            }
        }
        under("VmRSS", 96);
        Ok(())
    })
}

/// It grows if `bytes` are more than `capacity`.
fn filled(bytes: usize, capacity: usize) -> Vec<u8> {
    let mut buffer = Vec::with_capacity(capacity);
    (0..bytes / 4096).for_each(|_| buffer.extend_from_slice(&[1; 4096]));
    black_box(buffer)
}

/// Keeps a block after each use of 48 MiB. Only the first may hold on to those pages.
fn do_not_pile_up(temporaries: fn(), keep: fn() -> Vec<u8>) -> Result<()> {
    let kept = Vec::from_iter((0..12).map(|_| (temporaries(), keep()).1));
    under("VmHWM", 3 * 48);
    assert!(kept.iter().all(|one| one.chunks(4096).all(|chunk| chunk == [one[0]; 4096])));
    Ok(())
}

fn temporary() {
    filled(48 * MIB, 48 * MIB);
}

#[test]
fn old_pages_do_not_pile_up_under_empty_blocks() -> Result<()> {
    alone("true", || do_not_pile_up(|| (0..3).for_each(|_| temporary()), || filled(4096, 48 * MIB)))
}

#[test]
fn old_pages_do_not_pile_up_under_zeros() -> Result<()> {
    alone("true", || do_not_pile_up(temporary, || black_box(vec![0; 48 * MIB])))
}

#[test]
fn old_pages_do_not_pile_up_under_a_short_head() -> Result<()> {
    alone("true", || do_not_pile_up(temporary, || filled(2 * MIB, 512 * MIB)))
}

#[test]
fn old_pages_do_not_pile_up_under_what_a_block_gains() -> Result<()> {
    fn grown() -> Vec<u8> {
        let mut buffer = filled(MIB / 4, MIB / 4);
        buffer.reserve(48 * MIB);
        black_box(buffer)
    }
    alone("true", || do_not_pile_up(temporary, grown))
}

#[test]
fn old_pages_do_not_pile_up_from_small_or_growing_temporaries() -> Result<()> {
    fn temporaries() {
        drop(Vec::from_iter((0..12).map(|_| filled(4 * MIB, 4 * MIB))));
        filled(32 * MIB, 0);
    }
    alone("true", || do_not_pile_up(temporaries, || filled(4096, 40 * MIB)))
}

/// How many of so many temporaries, each with room to spare, lose the pages of the one before.
fn losing(count: usize) -> usize {
    let one = |_: &usize| {
        let before = mib("VmRSS");
        let mut temporary = filled(0, 20 * MIB);
        let has_lost = mib("VmRSS") + 4 < before;
        (0..4096).for_each(|_| temporary.extend_from_slice(&[1; 4096]));
        black_box(temporary);
        has_lost
    };
    (0..count).filter(one).count()
}

#[test]
fn temporaries_reuse_pages_again_after_a_block_that_is_never_written() -> Result<()> {
    alone("true", || {
        assert_eq!(losing(8), 0);
        let mut kept = Vec::new();
        // It takes longer each time, so that rare blocks of the kind add up very slowly.
        for wary in [16, 64] {
            kept.push(filled(0, 20 * MIB));
            assert_eq!(losing(wary), wary - 1);
            assert_eq!(losing(8), 0);
        }
        // Once it has been written or freed, it is no reason to be wary.
        let mut late = filled(0, 20 * MIB);
        assert_eq!(losing(4), 3);
        (0..4096).for_each(|_| late.extend_from_slice(&[2; 4096]));
        assert_eq!(losing(8), 0);
        let (small, large) = (filled(0, 10 * MIB), filled(0, 64 * MIB));
        assert_eq!(losing(4), 3);
        drop((small, large));
        assert_eq!(losing(8), 0);
        Ok(())
    })
}

#[test]
fn a_block_that_loses_its_old_pages_spares_its_neighbours_and_its_own_bytes() -> Result<()> {
    alone("true", || {
        filled(16 * MIB, 16 * MIB);
        let _unwritten = filled(0, 16 * MIB);
        let odd = 5 * MIB + 4096;
        let [mut left, middle, right] = [odd, 3 * odd, odd].map(|size| filled(size, size));
        let (place, home) = (middle.as_ptr(), left.as_ptr());
        drop(middle);
        let before = mib("VmRSS");
        let mut middle = filled(0, 3 * odd);
        assert!(middle.as_ptr() == place && mib("VmRSS") + 8 < before);
        middle.resize(3 * odd, 2);
        drop(black_box(middle));
        left.reserve_exact(3 * odd);
        assert!(left.as_ptr() == home && mib("VmRSS") + 8 < before);
        assert!([left, right].iter().all(|one| one.chunks(4096).all(|it| it == [1; 4096])));
        Ok(())
    })
}

#[test]
fn a_cap_on_addresses_leaves_room_for_small_blocks_threads_and_one_large_block() -> Result<()> {
    alone("ulimit -v 3100000", || {
        let _first = holding(MIB, MIB);
        let small = || Vec::from_iter((0..2000).map(|_| holding(1000, 1000))).len();
        let threads: Vec<_> = (0..8).map(|_| thread::spawn(small)).collect();
        assert_eq!(threads.into_iter().flat_map(|one| one.join()).sum::<usize>(), 16_000);
        holding(1, 1000 * MIB).reserve_exact(1800 * MIB);
        assert_eq!(HEAP.stats()?.live, MIB as u64);
        Ok(())
    })
}

#[test]
fn growing_moves_pages_and_keeps_no_old_copy() -> Result<()> {
    alone("true", || {
        let mut both = [Vec::new(), Vec::new()];
        for chunk in 0..130 * 256 {
            both.iter_mut().for_each(|one| one.extend_from_slice(&[chunk as u8; 4096]));
        }
        let is_right = |(index, chunk): (usize, &[u8])| chunk == [index as u8; 4096];
        assert!(both.iter().all(|one| one.chunks(4096).enumerate().all(is_right)));
        under("VmHWM", 260 + 48);
        Ok(())
    })
}

#[test]
fn shrinking_gives_pages_back() -> Result<()> {
    alone("true", || {
        let mut buffer = holding(400 * MIB, 400 * MIB);
        buffer.truncate(200 * MIB);
        buffer.shrink_to_fit();
        under("VmHWM", 400 + 32);
        under("VmRSS", 200 + 32);
        assert!(buffer.chunks(4096).all(|chunk| chunk == [1; 4096]));
        Ok(())
    })
}

#[test]
#[cfg(target_env = "gnu")]
fn a_trim_gives_small_regions_and_bookkeeping_back() -> Result<()> {
    alone("true", || {
        let by_class = [Policy::Pow2, Policy::Bucket, Policy::Direct].map(|p| (p, 64 << 10, 3000));
        for (policy, size, count) in by_class.into_iter().chain([(Policy::BestFit, 16, 400_000)]) {
            let pool = Pool::builder(millpond_backend_cpu::open()?).policy(policy).build()?;
            let blocks = (0..count).map(|_| pool.allocate_zeroed(&Request::new(size)));
            let blocks = blocks.collect::<Result<Vec<_>>>()?;
            // It pins the top of the system's heap, as a real program's next block would.
            let _later = holding(64 << 10, 64 << 10);
            assert!(mib("VmRSS") > 64, "{policy:?}");
            blocks.into_iter().try_for_each(|block| pool.deallocate(block))?;
            HEAP.trim()?;
            pool.trim()?;
            under("VmRSS", 32);
        }
        Ok(())
    })
}

#[test]
fn three_thousand_pools_work() -> Result<()> {
    alone("true", || {
        let cpu = millpond_backend_cpu::open()?;
        let pools = (0..3000).map(|_| Pool::builder(&cpu).build()).collect::<Result<Vec<_>>>()?;
        for pool in &pools {
            pool.deallocate(pool.allocate(&Request::new(4 << 20))?)?;
        }
        Ok(())
    })
}

#[test]
fn zeros_that_are_only_read_or_touched_here_and_there_cost_nothing() -> Result<()> {
    alone("true", || {
        let zeros = || black_box(vec![0u8; 512 * MIB]);
        assert!(zeros().iter().step_by(4096).all(|&byte| byte == 0));
        let mut sparse = zeros();
        for _ in 0..2 {
            let _wall = holding(1, 64 * MIB);
            sparse.reserve_exact(sparse.capacity() - sparse.len() + 4096);
            sparse.iter_mut().step_by(2 * MIB).for_each(|byte| *byte += 1);
        }
        assert_eq!(sparse[2 * MIB..][..2], [2, 0]);
        under("VmHWM", 48);
        Ok(())
    })
}

#[test]
fn a_block_of_the_pool_doubles_past_the_machines_memory() -> Result<()> {
    alone("true", || {
        let size = millpond_backend_cpu::open()?.facts().total as usize / 4 * 3;
        let (mut large, _wall) = (holding(1, size), holding(1, 64 * MIB));
        assert!(large.try_reserve_exact(2 * size).is_ok() && large == [1]);
        Ok(())
    })
}

#[test]
fn under_a_cap_on_addresses_a_few_blocks_pin_little_and_a_move_touches_nothing() -> Result<()> {
    alone("ulimit -v 4194304", || {
        let all = Vec::from_iter((0..3000).map(|_| holding(1, MIB)));
        let _few = Vec::from_iter(all.into_iter().step_by(32));
        let mut large = holding(1, 100 * MIB);
        assert!(large.try_reserve_exact(2048 * MIB).is_ok() && large == [1]);
        under("VmHWM", 48);
        Ok(())
    })
}
