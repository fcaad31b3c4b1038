//! The exporter's side: a thread that accepts, and one for each importing process, since an answer
//! may wait for a stream.

use std::collections::HashMap;
use std::fs::File;
use std::time::Duration;
use std::{io, thread};

use millpond_alloc_core::{Error, Result};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::message::{self, Question};
use super::socket::{BATCH, Socket, is_readable};
use crate::offer::Grant;

/// How long an importer may take to end, after its connection has. One that calls `exec` never does.
const DYING: Duration = Duration::from_secs(5);

pub(super) fn start(name: u64) -> io::Result<()> {
    let (listener, mut spare) = (Socket::listen(name)?, Some(Socket::spare()?));
    spawn(move || {
        loop {
            match listener.accept() {
                Ok(socket) => _ = spawn(move || serve(&socket)),
                // With no descriptor left, hanging up is better than leaving the importer to wait.
                Err(why) if why.raw_os_error() == Some(libc::EMFILE) && spare.take().is_some() => {
                    let _ = listener.accept();
                }
                Err(_) => thread::sleep(Duration::from_millis(10)),
            }
            spare = spare.or_else(|| Socket::spare().ok());
        }
    })
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name("millpond-share".into()).spawn(work).map(drop)
}

fn serve(socket: &Socket) {
    let Some(process) = socket.peer() else { return };
    let process = Pid::from_raw(process).filter(|&id| id != rustix::process::getpid());
    let process = process.and_then(|id| pidfd_open(id, PidfdFlags::empty()).ok());
    let mut grants = HashMap::new();
    while let Some((serial, question)) =
        socket.receive().ok().and_then(|(bytes, _)| Question::decode(&bytes))
    {
        let mut files = Vec::new();
        let answer = answer(&mut grants, serial, question, &mut files);
        let sent = socket.send(&message::encode(serial, &answer), &files).or_else(|why| {
            socket.send(&message::encode(serial, &Err(super::failed("send descriptors", why))), &[])
        });
        // An importer that is slow to hear of a close hangs up first, and its other closes still count.
        if sent.is_err() && !matches!(question, Question::Close { .. }) {
            break;
        }
    }
    if let Some(process) = process.filter(|_| !grants.is_empty()) {
        // A dying process may lose its socket while its kernels still run.
        let _ = is_readable(process, Some(DYING));
    }
}

fn answer(
    grants: &mut HashMap<u64, Grant>,
    serial: u64,
    question: Question,
    files: &mut Vec<File>,
) -> Result<Vec<u64>> {
    match question {
        Question::Open { secret } if !grants.contains_key(&serial) => {
            let why = "the exporter does not know this handle: it is stale, or was never given out";
            let claimed = super::claim(secret).ok_or_else(|| Error::Invalid(why.into()))?;
            let grant = Grant::new(claimed.1.clone())?;
            let (kind, whole) =
                (grant.offer.backend.facts().kind, grant.handles.iter().map(|one| one.size).sum());
            let words = vec![kind as u64, whole, grant.offset, grant.offer.size];
            grants.insert(serial, grant);
            Ok(words)
        }
        Question::Parts { lease, first } if grants.contains_key(&lease) => {
            let sizes;
            (*files, sizes) = grants[&lease].export(first as usize, BATCH)?.into_iter().unzip();
            Ok(sizes)
        }
        Question::Close { lease } if grants.remove(&lease).is_some() => Ok(Vec::new()),
        _ => Err(Error::Invalid("the question names the wrong lease".into())),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::Arc;

    use millpond_alloc_core::internal::Account;
    use millpond_alloc_core::{AllocGuard, Direct, Request, Span};

    use super::*;
    use crate::{Export, Import};

    fn export() -> Result<Export> {
        let pool = Direct::with_account(millpond_backend_cpu::open()?, Account::default(), true);
        let block = Arc::new(AllocGuard::zeroed(&pool, &Request::new(100))?);
        // SAFETY: the pool made the block, which the owner keeps.
        unsafe { Export::new(&Span::new(&*pool, &block), block.clone()) }
    }

    fn still_serves(export: &Export) -> Result<()> {
        // SAFETY: no work touches it.
        let import = unsafe { Import::new(millpond_backend_cpu::open()?, export.handle()) }?;
        assert_eq!(import.size(), 100);
        Ok(())
    }

    #[test]
    fn nonsense_and_silence_get_no_descriptor_and_hold_nobody_up() -> Result<()> {
        let export = export()?;
        let connect = || Socket::connect(export.handle.server).unwrap();
        let _silent = connect();
        for nonsense in [&b"x"[..], &[0xFF; 32], &[0; 33], &[7; 4096]] {
            let socket = connect();
            socket.send(nonsense, &[]).unwrap();
            assert!(socket.receive().is_err());
        }
        let (socket, secret) = (connect(), export.handle.secret ^ 1);
        let parts = Question::Parts { lease: 0, first: 0 };
        for question in [Question::Open { secret }, parts, Question::Close { lease: 0 }] {
            socket.send(&question.encode(0), &[]).unwrap();
            let (bytes, files) = socket.receive().unwrap();
            assert!(matches!(message::decode(&bytes), Some((0, Err(Error::Invalid(_))))));
            assert!(files.is_empty());
        }
        still_serves(&export)
    }

    #[test]
    fn an_importer_that_hangs_up_at_any_stage_leaves_nothing() -> Result<()> {
        let export = export()?;
        let secret = export.handle.secret;
        let questions = [Question::Open { secret }, Question::Parts { lease: 0, first: 0 }];
        for (asked, heard) in [(0, 0), (1, 0), (1, 1), (2, 1), (2, 2)] {
            let socket = Socket::connect(export.handle.server).unwrap();
            (0..asked).for_each(|at| socket.send(&questions[at].encode(at as u64), &[]).unwrap());
            (0..heard).for_each(|files| assert_eq!(socket.receive().unwrap().1.len(), files));
            assert!(heard == 0 || export.importers() > 0);
            drop(socket);
            let is_back = |_| {
                thread::sleep(Duration::from_millis(5));
                export.importers() == 0
            };
            assert!((0..10_000).any(is_back));
        }
        still_serves(&export)
    }

    #[test]
    fn an_exporter_that_hangs_up_or_lies_at_any_stage_is_an_error() -> Result<()> {
        let (name, device) =
            (u64::from_ne_bytes(crate::system::random()?), millpond_backend_cpu::open()?);
        let (listener, kind) = (Socket::listen(name).unwrap(), device.facts().kind as u64);
        let (offer, beyond) = (vec![kind, 4096, 0, 100], vec![kind, 4096, 4000, 100]);
        let unsealed = File::open("/proc/self/exe").unwrap();
        for answers in
            [vec![], vec![vec![]], vec![beyond], vec![offer.clone()], vec![offer, vec![4096]]]
        {
            let imported = thread::scope(|scope| {
                scope.spawn(|| {
                    let socket = listener.accept().unwrap();
                    for (serial, words) in (0..).zip(answers) {
                        socket.receive().unwrap();
                        let files = std::slice::from_ref(&unsealed);
                        socket.send(&message::encode(serial, &Ok(words)), files).unwrap();
                    }
                });
                crate::system::import(device.clone(), crate::Handle { server: name, secret: 0 })
            });
            assert!(matches!(imported, Err(Error::Invalid(_) | Error::Unavailable(_))));
        }
        Ok(())
    }

    #[test]
    fn another_user_gets_nothing_even_with_the_handle() -> Result<()> {
        if !rustix::process::geteuid().is_root() {
            let name = "another_user_gets_nothing_even_with_the_handle";
            writeln!(io::stderr(), "SKIPPED {name}: only root can become another user").unwrap();
            return Ok(());
        }
        let export = export()?;
        let (handle, device) = (export.handle, millpond_backend_cpu::open()?);
        let stranger = thread::spawn(move || {
            // SAFETY: unlike libc's function, the system call changes only this thread's user.
            assert_eq!(unsafe { libc::syscall(libc::SYS_setresuid, -1, 65534, -1) }, 0);
            let socket = Socket::connect(handle.server).unwrap();
            let _ = socket.send(&Question::Open { secret: handle.secret }.encode(0), &[]);
            assert!(socket.receive().is_err());
            crate::system::import(device, handle).unwrap_err().to_string()
        });
        assert!(stranger.join().unwrap().contains("another user"));
        still_serves(&export)
    }
}
