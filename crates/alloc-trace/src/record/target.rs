//! The name of a recording: the one given, unless that would overwrite another process's.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::process;
use std::time::SystemTime;

use once_cell::race::OnceBox;

use super::job;

/// Where a recording is wanted.
#[derive(Clone, Debug)]
pub(super) struct Target {
    /// Absolute, since the program may change its folder.
    path: PathBuf,
    /// The process that asked. Its forks leave the plain name to it.
    process: u32,
    job_began: SystemTime,
}

impl Target {
    pub(super) fn new(path: &Path) -> Self {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        Self { path, process: process::id(), job_began: job::beginning() }
    }

    pub(super) fn check(&self) -> io::Result<()> {
        millpond_file::check(&self.path).map_err(|error| in_file(&self.path, &error))
    }

    /// Opens a file that is this process's alone, and leaves its content. For a pipe or a device
    /// no other name would do, so there it is `None` if another process has it.
    pub(super) fn claim(&self) -> io::Result<Option<Claim>> {
        let (id, forked) = (process::id(), process::id() != self.process);
        if millpond_file::is_stream(&self.path) {
            return if forked { Ok(None) } else { Claim::lock(&self.path, true) };
        }
        let mut count = u32::from(forked);
        loop {
            let path = match count {
                0 => self.path.clone(),
                1 => millpond_file::tagged(&self.path, &id.to_string()),
                _ => millpond_file::tagged(&self.path, &format!("{id}.{count}")),
            };
            if let Some(claim) = Claim::lock(&path, false)?.filter(|_| self.may_replace(&path)) {
                return Ok(Some(claim));
            }
            count += 1;
        }
    }

    /// Asked by name and under the lock, since a dump may have replaced the file that was opened.
    fn may_replace(&self, path: &Path) -> bool {
        let Ok(file) = fs::metadata(path) else { return true };
        let earlier_run = file.modified().is_ok_and(|time| time <= self.job_began);
        file.len() == 0 || earlier_run || Written::has(path)
    }

    pub(super) fn taken(&self) -> io::Error {
        in_file(&self.path, &io::Error::other("another recording goes there"))
    }
}

pub(super) fn in_file(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display()))
}

/// An open file, which no other recorder takes meanwhile.
#[derive(Debug)]
pub(super) struct Claim {
    pub(super) file: File,
    pub(super) path: PathBuf,
    pub(super) is_stream: bool,
}

impl Claim {
    /// `None` if another recorder has it.
    fn lock(path: &Path, is_stream: bool) -> io::Result<Option<Self>> {
        let mut options = File::options();
        options.write(true).append(is_stream).create(!is_stream).truncate(false);
        // A lock on Windows would shut out readers too, so there the file is opened to all but
        // writers (`FILE_SHARE_READ | FILE_SHARE_DELETE`), who get `ERROR_SHARING_VIOLATION`.
        #[cfg(windows)]
        std::os::windows::fs::OpenOptionsExt::share_mode(&mut options, 0b101);
        let file = match options.open(path) {
            Err(error) if cfg!(windows) && error.raw_os_error() == Some(32) => return Ok(None),
            opened => opened.map_err(|error| in_file(path, &error))?,
        };
        // On a file system with no locks, the file's time still protects it.
        let taken = cfg!(unix) && matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        Ok((!taken).then(|| Self { file, path: path.to_owned(), is_stream }))
    }

    /// Notes that the content is this process's, which may therefore replace it.
    pub(super) fn keep(&self) {
        Written::add(&self.path);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // Closing is not enough while a child has a copy of the descriptor.
        let _ = self.file.unlock();
    }
}

/// A list of the files that this process has recorded to. It has no lock for a fork to inherit.
struct Written {
    process: u32,
    path: PathBuf,
    next: OnceBox<Self>,
}

static WRITTEN: OnceBox<Written> = OnceBox::new();

impl Written {
    fn is(&self, path: &Path) -> bool {
        self.path == path && self.process == process::id()
    }

    fn has(path: &Path) -> bool {
        std::iter::successors(WRITTEN.get(), |file| file.next.get()).any(|file| file.is(path))
    }

    fn add(path: &Path) {
        let new =
            || Box::new(Self { process: process::id(), path: path.into(), next: OnceBox::new() });
        let mut file = WRITTEN.get_or_init(new);
        while !file.is(path) {
            file = file.next.get_or_init(new);
        }
    }
}
