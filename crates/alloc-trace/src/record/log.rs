//! Where a recording goes: a file, or a ring in memory.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io;

use millpond_alloc_core::{Request, Stream};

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
        }
    }
}

fn demand(request: &Request) -> Demand<'_> {
    Demand {
        size: request.size,
        stream: request.stream.id(),
        align: Some(request.align).filter(|&align| align > 1),
        label: request.label.as_deref(),
        long_lived: request.long_lived,
    }
}

#[derive(Debug)]
pub(super) enum Log {
    /// `None` after a failure: rows written after a lost one would make a false trace.
    File(Option<Box<CsvWriter<File>>>),
    Ring(Ring),
}

impl Log {
    pub(super) fn push(&mut self, entry: Entry) -> io::Result<()> {
        match self {
            Self::File(None) => Ok(()),
            Self::File(Some(writer)) => {
                let written = writer.write(entry.event()).and_then(|()| writer.flush());
                written.inspect_err(|_| *self = Self::File(None))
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
    pub(super) fn new(capacity: usize) -> Self {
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
