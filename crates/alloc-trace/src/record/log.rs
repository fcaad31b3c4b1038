//! Where a recording goes: a file, or a ring in memory.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::PathBuf;

use millpond_alloc_core::{Request, Stream};

use super::file::Rows;
use super::target::{Claim, Target};
use crate::csv::CsvWriter;
use crate::{Demand, Event, Trace, TraceBuilder};

/// An [`Event`] that owns its label.
#[derive(Debug)]
pub(super) enum Entry {
    Alloc(u64, Request),
    Free(u64),
    Use(u64, Stream),
    Step,
    Limit(Option<u64>),
    Fail(Request),
    Trim,
    Sync(Stream),
}

impl Entry {
    fn event(&self) -> Event<'_> {
        match self {
            Self::Alloc(id, request) => Event::Alloc { id: *id, demand: demand(request) },
            Self::Free(id) => Event::Free { id: *id },
            Self::Use(id, stream) => Event::Use { id: *id, stream: stream.id() },
            Self::Step => Event::Step,
            Self::Limit(limit) => Event::Limit(*limit),
            Self::Fail(request) => Event::Fail(demand(request)),
            Self::Trim => Event::Trim,
            Self::Sync(stream) => Event::Sync(Some(stream.id())),
        }
    }
}

fn demand(request: &Request) -> Demand<'_> {
    Demand {
        size: request.size,
        stream: request.stream.id(),
        align: Some(request.align).filter(|&align| align > 1),
        label: request.label.as_deref(),
        stack: None,
        long_lived: request.long_lived,
    }
}

/// What kind of log each process gets.
#[derive(Clone, Debug)]
pub(super) enum Sink {
    File(Target),
    Ring(usize),
}

#[derive(Debug)]
pub(super) enum Log {
    /// The writer is `None` after a failure.
    File(PathBuf, Option<Box<CsvWriter<Rows>>>),
    Ring(Ring),
    /// No file could be opened.
    Off,
}

impl Log {
    pub(super) fn open(sink: &Sink) -> io::Result<Self> {
        match sink {
            Sink::File(target) => Self::file(target.claim()?.ok_or_else(|| target.taken())?),
            Sink::Ring(capacity) => Ok(Self::Ring(Ring::new(*capacity))),
        }
    }

    pub(super) fn file(claim: Claim) -> io::Result<Self> {
        let path = claim.path.clone();
        let mut writer = CsvWriter::new(Rows::new(claim)?)?;
        writer.flush()?;
        Ok(Self::File(path, Some(Box::new(writer))))
    }

    pub(super) fn path(&self) -> Option<PathBuf> {
        if let Self::File(path, _) = self { Some(path.clone()) } else { None }
    }

    pub(super) fn push(&mut self, entry: Entry) -> io::Result<()> {
        match self {
            Self::Off => Ok(()),
            Self::File(_, open) => {
                let Some(writer) = open else { return Ok(()) };
                let written = writer.write(entry.event()).and_then(|()| writer.flush());
                written.inspect_err(|_| *open = None)
            }
            Self::Ring(ring) => {
                ring.push(entry);
                Ok(())
            }
        }
    }

    pub(super) fn trace(&self) -> io::Result<Trace> {
        let Self::Ring(ring) = self else {
            return Err(io::Error::other("this recording is in a file, and has no ring"));
        };
        let mut builder = TraceBuilder::new();
        for entry in ring.limit.iter().chain(ring.earlier.values()).chain(&ring.recent) {
            builder.push(entry.event()).map_err(io::Error::other)?;
        }
        Ok(builder.finish())
    }
}

#[derive(Debug)]
pub(super) struct Ring {
    capacity: usize,
    recent: VecDeque<Entry>,
    /// What the entries that fell out leave behind: the limit, and the blocks still live, by id.
    limit: Option<Entry>,
    earlier: BTreeMap<u64, Entry>,
}

impl Ring {
    fn new(capacity: usize) -> Self {
        Self { capacity, recent: VecDeque::new(), limit: None, earlier: BTreeMap::new() }
    }

    fn push(&mut self, entry: Entry) {
        self.recent.push_back(entry);
        if self.recent.len() > self.capacity {
            match self.recent.pop_front() {
                Some(entry @ Entry::Alloc(id, _)) => drop(self.earlier.insert(id, entry)),
                Some(Entry::Free(id)) => drop(self.earlier.remove(&id)),
                limit @ Some(Entry::Limit(_)) => self.limit = limit,
                _ => {}
            }
        }
    }
}
