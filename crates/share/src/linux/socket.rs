//! Unix sockets that carry whole messages with descriptors. Their names are abstract, so a process
//! that is killed leaves no file.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use millpond_alloc_core::internal::unpoisoned;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

/// The most descriptors in a message, and so the most that an import has open at once.
pub(super) const BATCH: usize = 32;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(BATCH));
const LONGEST: usize = 4096;

/// All our sockets. A fork takes this lock, so it finds each one listed.
pub(super) struct Open(MutexGuard<'static, BTreeSet<RawFd>>);

impl Open {
    pub(super) fn lock() -> Self {
        static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
        Self(unpoisoned(OPEN.lock()))
    }

    /// In a forked child, whose copies would hide its parent's death. Each becomes a socket that
    /// leads nowhere, since its number still has an owner.
    pub(super) fn disown(self) {
        if let Ok(nowhere) = unconnected(SocketFlags::empty()) {
            for &number in self.0.iter() {
                // SAFETY: both are open, and nothing else runs in this process yet.
                unsafe { libc::dup3(nowhere.as_raw_fd(), number, libc::O_CLOEXEC) };
            }
        }
    }
}

fn unconnected(flags: SocketFlags) -> rustix::io::Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags | SocketFlags::CLOEXEC, None)
}

fn address(name: u64) -> rustix::io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("millpond-{name:016x}").as_bytes())
}

/// With the process that opened it.
#[derive(Debug)]
pub(super) struct Socket(OwnedFd, u32);

impl Socket {
    fn new(open: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> io::Result<Self> {
        let (mut all, socket) = (Open::lock(), open()?);
        all.0.insert(socket.as_raw_fd());
        Ok(Self(socket, std::process::id()))
    }

    /// One that only takes up a descriptor.
    pub(super) fn spare() -> io::Result<Self> {
        Self::new(|| unconnected(SocketFlags::empty()))
    }

    pub(super) fn listen(name: u64) -> io::Result<Self> {
        let socket = Self::new(|| unconnected(SocketFlags::NONBLOCK))?;
        net::bind(&socket.0, &address(name)?)?;
        net::listen(&socket.0, libc::SOMAXCONN)?;
        Ok(socket)
    }

    pub(super) fn connect(name: u64) -> io::Result<Self> {
        let (socket, address) = (Self::spare()?, address(name)?);
        retry_on_intr(|| net::connect(&socket.0, &address))?;
        Ok(socket)
    }

    pub(super) fn accept(&self) -> io::Result<Self> {
        is_readable(self, None)?;
        Self::new(|| net::accept_with(&self.0, SocketFlags::CLOEXEC))
    }

    /// The process at the other end if it is this user's, with 0 for one in another namespace.
    pub(super) fn peer(&self) -> Option<i32> {
        let (mut peer, mut size) =
            (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as _);
        let (socket, out) = (self.0.as_raw_fd(), (&raw mut peer).cast());
        // SAFETY: the pointers are to locals, of the size that is given.
        let failed = unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut size)
        };
        (failed == 0 && peer.uid == rustix::process::geteuid().as_raw()).then_some(peer.pid)
    }

    pub(super) fn send(&self, bytes: &[u8], files: &[File]) -> io::Result<()> {
        let (files, mut space): (Vec<_>, _) =
            (files.iter().map(File::as_fd).collect(), [MaybeUninit::uninit(); CONTROL_BYTES]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let bytes = [IoSlice::new(&bytes[..bytes.len().min(LONGEST)])];
        retry_on_intr(|| net::sendmsg(&self.0, &bytes, &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    pub(super) fn receive(&self) -> io::Result<(Vec<u8>, Vec<File>)> {
        let (mut bytes, mut space) = (vec![0; LONGEST], [MaybeUninit::uninit(); CONTROL_BYTES]);
        let (mut control, flags) = (RecvAncillaryBuffer::new(&mut space), RecvFlags::CMSG_CLOEXEC);
        let message = retry_on_intr(|| {
            net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)
        })?;
        let mut files = Vec::new();
        for item in control.drain() {
            if let RecvAncillaryMessage::ScmRights(all) = item {
                files.extend(all.map(File::from));
            }
        }
        bytes.truncate(message.bytes);
        if bytes.is_empty() {
            Err(io::ErrorKind::ConnectionReset.into())
        } else if message.flags.contains(ReturnFlags::CTRUNC) {
            Err(io::Error::from_raw_os_error(libc::EMFILE))
        } else {
            Ok((bytes, files))
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let mut all = Open::lock();
        // A fork between this and the close would keep the connection.
        if self.1 == std::process::id() {
            let _ = net::shutdown(&self.0, net::Shutdown::Both);
        }
        all.0.remove(&self.0.as_raw_fd());
    }
}

/// Waits for something to read, or for the end.
pub(super) fn is_readable(file: impl AsFd, patience: Option<Duration>) -> io::Result<bool> {
    let patience = patience.and_then(|time| Timespec::try_from(time).ok());
    Ok(retry_on_intr(|| poll(&mut [PollFd::new(&file, PollFlags::IN)], patience.as_ref()))? > 0)
}
