//! Programs that ask for far more than they touch, or that grow and shrink. Peak memory is what counts.

use std::hint::black_box;
use std::thread;

use anyhow::{Result, ensure};

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

pub type Program = fn() -> Result<Vec<f32>>;

pub const ALL: [(&str, Program); 7] = [
    ("untouched", untouched),
    ("capped", capped),
    ("pushed", pushed),
    ("shrunk", shrunk),
    ("sparse", sparse),
    ("after small temporaries", || after_temporaries(12 * MIB)),
    ("after equal temporaries", || after_temporaries(64 * MIB)),
];

fn holding(bytes: usize, capacity: usize) -> Vec<u8> {
    let mut buffer = Vec::with_capacity(capacity);
    buffer.resize(bytes, 1);
    black_box(buffer)
}

fn sums(buffers: &[Vec<u8>]) -> Vec<f32> {
    let sum = |bytes: &Vec<u8>| bytes.iter().step_by(4096).map(|&byte| f32::from(byte)).sum();
    buffers.iter().map(sum).collect()
}

fn untouched() -> Result<Vec<f32>> {
    let output = sums(&Vec::from_iter((0..24).map(|_| holding(1, GIB))));
    let mut large = holding(1, 8 * GIB);
    large.try_reserve_exact(16 * GIB)?;
    black_box(large);
    Ok(output)
}

/// As under `ulimit -v 3100000`.
fn capped() -> Result<Vec<f32>> {
    let cap = libc::rlimit { rlim_cur: 3_100_000 << 10, rlim_max: 3_100_000 << 10 };
    // SAFETY: the pointer is to a local.
    ensure!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &cap) } == 0, "cannot cap the addresses");
    let first = holding(MIB, MIB);
    let small = || Vec::from_iter((0..20_000).map(|_| holding(1000, 1000)));
    let threads: Vec<_> = (0..8).map(|_| thread::spawn(small)).collect();
    let kept: Vec<_> = threads.into_iter().flat_map(|one| one.join()).collect();
    ensure!(kept.len() == 8, "a thread failed");
    Ok(sums(&[first]))
}

fn pushed() -> Result<Vec<f32>> {
    let mut both = [Vec::new(), Vec::new()];
    for chunk in 0..520 * 256 {
        both.iter_mut().for_each(|one| one.extend_from_slice(&[chunk as u8; 4096]));
    }
    Ok(sums(&both))
}

fn shrunk() -> Result<Vec<f32>> {
    let mut buffer = holding(2000 * MIB, 2000 * MIB);
    buffer.truncate(1000 * MIB);
    buffer.shrink_to_fit();
    // The peak stays at 2,000 MiB only if the other half went back.
    Ok(sums(&[buffer, holding(1000 * MIB, 1000 * MIB)]))
}

fn sparse() -> Result<Vec<f32>> {
    Ok(sums(&Vec::from_iter((0..2000).map(|_| holding(100, MIB)))))
}

/// Each buffer that is kept can take over the pages of the temporary before it.
fn after_temporaries(size: usize) -> Result<Vec<f32>> {
    let one = |_| {
        drop(holding(size, size));
        holding(100, 64 * MIB)
    };
    Ok(sums(&Vec::from_iter((0..24).map(one))))
}
