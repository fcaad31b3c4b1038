//! Physical memory that several processes have.
//!
//! At its first export a backing moves into one sparse file for the whole process, so that the
//! driver keeps no descriptor for each. An exported descriptor is that file, opened afresh and
//! positioned at the backing's header.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::rc::{Rc, Weak};

const MAGIC: u64 = u64::from_le_bytes(*b"cuHandle");
const HEADER: u64 = 4096;

/// The files that backings lie in, for as long as any does.
#[derive(Default)]
pub(crate) struct Files {
    own: Weak<File>,
    imported: BTreeMap<u64, Weak<File>>,
}

/// A backing's place in a file. Bytes are stored xor `fresh`, so that a hole reads as new memory does.
pub(crate) struct Shared {
    file: Rc<File>,
    header: u64,
    fresh: u8,
}

impl Files {
    pub(crate) fn add(&mut self, device: usize, size: u64, fresh: u8) -> io::Result<Shared> {
        let file = self.own.upgrade().map_or_else(|| create().map(Rc::new), Ok)?;
        self.own = Rc::downgrade(&file);
        let header = file.metadata()?.len();
        file.set_len(header + HEADER + size)?;
        let words = [MAGIC, device as u64, size, fresh.into()];
        file.write_all_at(words.map(u64::to_ne_bytes).as_flattened(), header)?;
        Ok(Shared { file, header, fresh })
    }

    /// The memory behind an exported descriptor, with its device and its size.
    pub(crate) fn open(&mut self, mut exported: &File) -> io::Result<(Shared, usize, u64)> {
        let (header, mut words) = (exported.stream_position()?, [[0; 8]; 4]);
        exported.read_exact_at(words.as_flattened_mut(), header)?;
        let [MAGIC, device, size, fresh] = words.map(u64::from_ne_bytes) else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        self.imported.retain(|_, file| file.strong_count() > 0);
        let known = self.imported.entry(exported.metadata()?.ino()).or_default();
        let file = known.upgrade().map_or_else(|| exported.try_clone().map(Rc::new), Ok)?;
        *known = Rc::downgrade(&file);
        Ok((Shared { file, header, fresh: fresh as u8 }, device as usize, size))
    }
}

impl Shared {
    pub(crate) fn export(&self) -> io::Result<File> {
        let path = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let mut file = File::options().read(true).write(true).open(path)?;
        file.seek(SeekFrom::Start(self.header)).map(|_| file)
    }

    pub(crate) fn read(&self, offset: u64, length: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        self.file.read_exact_at(&mut bytes, self.header + HEADER + offset)?;
        bytes.iter_mut().for_each(|byte| *byte ^= self.fresh);
        Ok(bytes)
    }

    pub(crate) fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let stored: Vec<_> = bytes.iter().map(|byte| byte ^ self.fresh).collect();
        self.file.write_all_at(&stored, self.header + HEADER + offset)
    }
}

fn create() -> io::Result<File> {
    // SAFETY: the name is a C string.
    match unsafe { libc::memfd_create(c"cuda-test-driver".as_ptr(), libc::MFD_CLOEXEC) } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new.
        descriptor => Ok(unsafe { File::from_raw_fd(descriptor) }),
    }
}
