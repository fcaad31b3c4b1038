//! The importer's side: one connection to each exporter, for as long as it has any of its blocks.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use millpond_alloc_core::internal::{sharing, unpoisoned};
use millpond_alloc_core::{Backend, Error, Result};

use super::message::{self, Question};
use super::socket::{Socket, is_readable};
use super::{failed, tables};
use crate::{Handle, Import};

/// How long a drop waits to hear that the exporter has taken note.
const CLOSING: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) struct Connection {
    server: u64,
    socket: Socket,
    process: u32,
    serial: AtomicU64,
    /// Held from a question to its answer, so that neither side's buffer can fill. It has the serial of
    /// a question whose answer is overdue.
    turn: Mutex<Option<u64>>,
    /// Leases that have been dropped, for whoever has the turn to close.
    dropped: Mutex<Vec<u64>>,
}

impl Connection {
    fn to(server: u64) -> Result<Arc<Self>> {
        if let Some(open) = tables().connections.get(&server).and_then(std::sync::Weak::upgrade) {
            return Ok(open);
        }
        let socket = Socket::connect(server).map_err(broken)?;
        socket.peer().ok_or_else(|| Error::Invalid("the handle is another user's".into()))?;
        let (serial, turn, dropped) = Default::default();
        let new =
            Arc::new(Self { server, socket, process: std::process::id(), serial, turn, dropped });
        tables().connections.insert(server, Arc::downgrade(&new));
        Ok(new)
    }

    fn tell(&self, question: Question) -> Result<u64> {
        let serial = self.serial.fetch_add(1, Relaxed);
        self.socket.send(&question.encode(serial), &[]).map(|()| serial).map_err(broken)
    }

    /// Passes over the answers that nobody waited for.
    fn hear(&self, serial: u64, patience: Option<Duration>) -> Result<(Vec<u64>, Vec<File>)> {
        while is_readable(&self.socket, patience).map_err(broken)? {
            let (bytes, files) = self.socket.receive().map_err(broken)?;
            let (to, answer) = message::decode(&bytes).ok_or_else(nonsense)?;
            if to == serial {
                return Ok((answer?, files));
            }
        }
        Err(broken(io::ErrorKind::TimedOut.into()))
    }

    fn ask(&self, question: Question) -> Result<(u64, Vec<u64>, Vec<File>)> {
        let mut turn = unpoisoned(self.turn.lock());
        let answer = self.tell(question).and_then(|serial| Ok((serial, self.hear(serial, None)?)));
        *turn = None;
        drop(turn);
        self.close_dropped();
        answer.map(|(serial, (words, files))| (serial, words, files))
    }

    /// It waits for each answer, so that the block is back before this process can say so by other
    /// means. It waits neither for another thread's import, nor twice for an exporter that has stopped.
    fn close_dropped(&self) {
        let dropped = || unpoisoned(self.dropped.lock());
        let is_late = |serial, patience| {
            is_readable(&self.socket, Some(patience)).is_ok_and(|is| !is) || {
                let _ = self.hear(serial, Some(Duration::ZERO));
                false
            }
        };
        while !dropped().is_empty()
            && let Ok(mut overdue) = self.turn.try_lock()
        {
            *overdue = overdue.filter(|&serial| is_late(serial, Duration::ZERO));
            let Some(lease) = overdue.is_none().then(|| dropped().pop()).flatten() else { return };
            *overdue = self
                .tell(Question::Close { lease })
                .ok()
                .filter(|&serial| is_late(serial, CLOSING));
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let connections = &mut tables().connections;
        if connections.get(&self.server).is_some_and(|known| known.strong_count() == 0) {
            connections.remove(&self.server);
        }
    }
}

/// Has the exporter keep a block.
#[derive(Debug)]
pub(crate) struct Lease(Arc<Connection>, u64);

impl Drop for Lease {
    fn drop(&mut self) {
        if self.0.process == std::process::id() {
            unpoisoned(self.0.dropped.lock()).push(self.1);
            self.0.close_dropped();
        }
    }
}

fn open(Handle { server, secret }: Handle) -> Result<(Lease, Vec<u64>)> {
    let connection = Connection::to(server)?;
    let (serial, words, _) = connection.ask(Question::Open { secret })?;
    Ok((Lease(connection, serial), words))
}

pub(crate) fn acknowledge(handle: Handle) -> Result<()> {
    open(handle).map(drop)
}

pub(crate) fn import(backend: Arc<dyn Backend>, handle: Handle) -> Result<Import> {
    let (sharing, (lease, words)) = (sharing(&*backend)?, open(handle)?);
    let [kind, whole, offset, size] = words[..] else { return Err(nonsense()) };
    if kind != backend.facts().kind as u64 {
        let name = &backend.facts().name;
        return Err(Error::Invalid(format!("the handle is of another kind of device than {name}")));
    } else if offset.checked_add(size).is_none_or(|end| end > whole) {
        return Err(nonsense());
    }
    let (mut batch, mut first, mut left) = (Vec::new().into_iter(), 0, whole);
    let mut next = || {
        if batch.len() == 0 {
            let (_, sizes, files) = lease.0.ask(Question::Parts { lease: lease.1, first })?;
            batch = files.into_iter().zip(sizes).collect::<Vec<_>>().into_iter();
        }
        first += 1;
        batch.next().ok_or_else(nonsense)
    };
    let mut parts = std::iter::from_fn(|| {
        let part = (left > 0).then(&mut next)?;
        left = part.as_ref().map_or(0, |&(_, size)| left.saturating_sub(size));
        Some(part)
    });
    let region = (whole > 0).then(|| sharing.import(whole, &mut parts)).transpose()?;
    Ok(Import { backend, region, offset, size, _lease: lease })
}

fn broken(why: io::Error) -> Error {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset};
    let why = match why.kind() {
        ConnectionRefused => "has ended, or is in another network namespace",
        BrokenPipe | ConnectionReset => "has ended, or has too many files open",
        _ => return failed("talk to the exporter", why),
    };
    Error::Unavailable(format!("the process that exported the block {why}"))
}

fn nonsense() -> Error {
    Error::Invalid("the exporter's answer makes no sense".into())
}
