//! One process's share of a recorder. A forked child never takes its parent's lock or log: it
//! starts a journal of its own, from the blocks that it inherited.

use std::io;
use std::path::PathBuf;
use std::sync::Mutex;
use std::{mem, process};

use millpond_alloc_core::Stream;
use millpond_alloc_core::internal::{Locked, lock};
use once_cell::race::OnceBox;

use super::awaited::{Awaited, Question};
use super::file;
use super::ledger::{Copies, Key, Ledger, Live};
use super::log::{Entry, Log, Sink};

#[derive(Debug)]
pub(super) struct Journal {
    process: u32,
    sink: Sink,
    ledger: Copies,
    /// `None` until a forked child first needs it, so that only one of its threads opens a file.
    state: Mutex<Option<State>>,
    /// Set only in a child's memory.
    forked: OnceBox<Self>,
}

#[derive(Debug)]
struct State {
    log: Log,
    next_id: u64,
    awaited: Awaited,
    /// The first failure to write. An allocation cannot report it, so it waits here.
    fault: Option<io::Error>,
    dump_has_failed: bool,
}

impl Journal {
    pub(super) fn new(sink: Sink, log: io::Result<Log>, limit: Option<u64>) -> Self {
        let ledger = Ledger { limit, ..Ledger::default() };
        let state = State::new(log, &ledger);
        Self::with(sink, ledger, Some(state))
    }

    fn with(sink: Sink, ledger: Ledger, state: Option<State>) -> Self {
        let (ledger, state) = (Copies::new(ledger), Mutex::new(state));
        Self { process: process::id(), sink, ledger, state, forked: OnceBox::new() }
    }

    /// Locks the journal of the calling process.
    pub(super) fn open(&self) -> Open<'_> {
        if self.forked.get().is_some() || self.process != process::id() {
            let inherit = || Self::with(self.sink.clone(), self.ledger.read().clone(), None);
            return self.forked.get_or_init(|| Box::new(inherit())).open();
        }
        Open { journal: self, state: lock(&self.state) }
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        // The parent's may be half changed, and dropping it would flush and unlock its file.
        if self.process != process::id() {
            mem::forget((mem::take(&mut self.state), mem::take(&mut self.ledger)));
        }
    }
}

pub(super) struct Open<'a> {
    journal: &'a Journal,
    state: Locked<'a, Option<State>>,
}

impl Open<'_> {
    fn state(&mut self) -> &mut State {
        let Journal { sink, ledger, .. } = self.journal;
        self.state.get_or_insert_with(|| State::new(Log::open(sink), &ledger.read()))
    }

    pub(super) fn note(&mut self, entry: Entry) {
        self.state().note(entry);
    }

    pub(super) fn change<R>(&mut self, change: impl Fn(&mut Ledger) -> R) -> R {
        // A child's log starts from the ledger as it was inherited.
        self.state();
        self.journal.ledger.change(change)
    }

    pub(super) fn live(&self, key: Key) -> Option<Live> {
        self.journal.ledger.read().live.get(&key).cloned()
    }

    pub(super) fn enter(&mut self, key: Key, live: Live) {
        let live = Live { id: self.state().next_id, ..live };
        // An entry that is still there was freed straight to the upstream, or has a new size.
        if let Some(old) = self.change(|ledger| ledger.live.insert(key, live.clone())) {
            self.leave(&old);
        }
        self.state().enter(&live);
    }

    pub(super) fn leave(&mut self, live: &Live) {
        self.state().awaited.free(live.request.stream, &live.other_streams);
        self.note(Entry::Free(live.id));
    }

    pub(super) fn questions(&mut self, own: Stream) -> Vec<Question> {
        self.state().awaited.questions(own)
    }

    pub(super) fn finish(&mut self, asked: Question) {
        if self.state().awaited.finish(asked) {
            self.note(Entry::Sync(asked.stream));
        }
    }

    pub(super) fn dump(&mut self) {
        let Some(target) = self.journal.ledger.read().dump_to.clone() else { return };
        let state = self.state();
        if let Err(error) = state.log.trace().and_then(|trace| file::dump(&trace, &target)) {
            // A program may run out of memory all day.
            if !mem::replace(&mut state.dump_has_failed, true) {
                say(format_args!("no out-of-memory dump: {error}"));
            }
            state.fault.get_or_insert(error);
        }
    }

    pub(super) fn trace(&mut self) -> io::Result<crate::Trace> {
        self.state().log.trace()
    }

    pub(super) fn path(&mut self) -> Option<PathBuf> {
        self.state().log.path()
    }

    pub(super) fn take_error(&mut self) -> Option<io::Error> {
        self.state().fault.take()
    }
}

impl State {
    /// Starts the log with all that `ledger` holds.
    fn new(log: io::Result<Log>, ledger: &Ledger) -> Self {
        let mut state = Self {
            log: Log::Off,
            next_id: 0,
            awaited: Awaited::default(),
            fault: None,
            dump_has_failed: false,
        };
        match log {
            Ok(log) => state.log = log,
            Err(error) => state.fail("this process is not recorded", error),
        }
        let mut live: Vec<_> = ledger.live.values().collect();
        live.sort_unstable_by_key(|live| live.id);
        live.into_iter().for_each(|live| state.enter(live));
        // After the blocks, which may be from before it was lowered.
        if let Some(limit) = ledger.limit {
            state.note(Entry::Limit(Some(limit)));
        }
        state
    }

    fn enter(&mut self, live: &Live) {
        self.next_id = live.id + 1;
        self.note(Entry::Alloc(live.id, live.request.clone()));
        live.other_streams.iter().for_each(|&stream| self.note(Entry::Use(live.id, stream)));
    }

    fn note(&mut self, entry: Entry) {
        if matches!(entry, Entry::Step | Entry::Trim) {
            self.awaited.finish_all();
        }
        if let Err(error) = self.log.push(entry) {
            self.fail("the recording stops here, and is not whole", error);
        }
    }

    fn fail(&mut self, outcome: &str, error: io::Error) {
        say(format_args!("{outcome}: {error}"));
        self.fault.get_or_insert(error);
    }
}

/// Prints without std's lock on standard error. Its holder may be waiting for this recorder, as
/// the global allocator, or may be a thread that a fork left behind.
fn say(message: impl std::fmt::Display) {
    let line = format!("millpond: {message}\n");
    #[cfg(unix)]
    let _ = rustix::io::write(io::stderr(), line.as_bytes());
    #[cfg(windows)]
    let _ = std::os::windows::io::AsHandle::as_handle(&io::stderr())
        .try_clone_to_owned()
        .and_then(|handle| io::Write::write_all(&mut std::fs::File::from(handle), line.as_bytes()));
}
