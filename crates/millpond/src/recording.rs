//! The `record` setting: wrapping a pool in a recorder, with a file of its own.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{env, io};

use millpond_alloc_core::internal::lock;
use millpond_alloc_pool::Pool;
use millpond_alloc_trace::Recorder;
use millpond_file::tagged;

/// The variables for a rank and the count of ranks: torchrun's, Open MPI's, MPICH's and srun's.
const LAUNCHERS: [[&str; 2]; 4] = [
    ["RANK", "WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
];

/// Records all that `pool` does to a file, or else its `last` events when it runs out of memory.
pub(crate) fn wrap(pool: Pool, path: &Path, last: Option<usize>) -> io::Result<Pool> {
    if last.is_none() && path.extension().is_some_and(|end| end.eq_ignore_ascii_case("gz")) {
        let why = format!("{}: a full recording is plain CSV, not gzip", path.display());
        return Err(io::Error::other(why));
    }
    let mut path = std::path::absolute(path)?;
    if !millpond_file::is_stream(&path) {
        if let Some(tag) = pool.stats().tag {
            path = tagged(&path, &tag.replace(|c: char| !c.is_alphanumeric() && c != '-', "_"));
        }
        path = for_pool(&path, &pool.backend().facts().name);
        if let Some(rank) = rank() {
            path = tagged(&path, &format!("rank{rank}"));
        }
    }
    Ok(Pool::from_allocator(match last {
        Some(events) => {
            let recorder = Recorder::to_ring(pool, events);
            recorder.dump_on_out_of_memory(path)?;
            recorder
        }
        None => Recorder::to_file(pool, path)?,
    }))
}

/// This process's rank, if it is one of several.
fn rank() -> Option<u64> {
    let number = |name| env::var(name).ok()?.parse::<u64>().ok();
    LAUNCHERS.into_iter().find_map(|[rank, count]| {
        number(rank).filter(|&rank| rank > 0 || number(count).is_some_and(|count| count > 1))
    })
}

/// `path` for the first pool of this process that asks; later ones add their device's name.
fn for_pool(path: &Path, device: &str) -> PathBuf {
    static CLAIMED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let device = device.replace(':', "");
    let mut claimed = lock(&CLAIMED);
    let mut names = (0..).map(|count| match count {
        0 => path.to_owned(),
        1 => tagged(path, &device),
        _ => tagged(path, &format!("{device}.{count}")),
    });
    names.find(|name| claimed.insert(name.clone())).unwrap_or_default()
}
