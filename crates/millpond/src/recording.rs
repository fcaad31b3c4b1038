//! The `record` setting: wrapping a pool in a recorder, with a file of its own.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use millpond_alloc_pool::Pool;
use millpond_alloc_trace::Recorder;

/// Records all that `pool` does to a file, or else its `last` events when it runs out of memory.
pub(crate) fn wrap(pool: Pool, path: &Path, last: Option<usize>) -> io::Result<Pool> {
    let gzipped = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("gz"));
    let path = claim(path, &pool.backend().facts().name);
    Ok(Pool::from_allocator(match last {
        Some(events) => {
            let recorder = Recorder::to_ring(pool, events);
            recorder.dump_on_out_of_memory(path);
            recorder
        }
        None if gzipped => return Err(io::Error::other("a full recording is plain CSV, not gzip")),
        None => Recorder::to_file(pool, path)?,
    }))
}

/// `path` for the first pool of this process that asks; later ones add their device's name.
fn claim(path: &Path, device: &str) -> PathBuf {
    static CLAIMED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let (stem, ending) = name.split_at(name.find('.').unwrap_or(name.len()));
    let device = device.replace(':', "");
    let mut claimed = CLAIMED.lock().unwrap_or_else(PoisonError::into_inner);
    let mut names = (0..).map(|count| match count {
        0 => path.to_owned(),
        1 => path.with_file_name(format!("{stem}.{device}{ending}")),
        _ => path.with_file_name(format!("{stem}.{device}.{count}{ending}")),
    });
    names.find(|name| claimed.insert(name.clone())).unwrap_or_default()
}
