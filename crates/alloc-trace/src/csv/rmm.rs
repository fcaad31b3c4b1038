//! Reads the CSV log of the RAPIDS Memory Manager.

use std::collections::{HashMap, HashSet};

use super::table::{Cells, Table};
use super::{cell, cut};
use crate::error::Fault;
use crate::history::{Action, Entry, History};
use crate::input::budget::{Budget, Room};
use crate::{InvalidEvent, Trace};

pub(super) const REQUIRED: [&str; 3] = ["action", "pointer", "size"];
/// CUDA's other name for stream 0.
const LEGACY_STREAM: u64 = 1;
/// The handle that stands for another stream in each thread.
const PER_THREAD_STREAM: u64 = 2;
/// Leaves half of a trace's streams to those with handles of their own.
const MAX_THREADS: usize = Trace::MAX_STREAMS / 2;

pub(super) fn read(mut table: Table<'_>, budget: &Budget) -> Result<Trace, Fault> {
    let [thread, action, pointer, size, stream] =
        ["thread", "action", "pointer", "size", "stream"].map(|name| table.column(name));
    let columns = Columns {
        thread: thread?,
        action: action?,
        pointer: pointer?,
        size: size?,
        stream: stream?,
    };
    let mut history = History::default();
    let (mut is_live, mut streams) = (HashMap::new(), HashSet::new());
    let mut threads = Threads::default();
    let mut warning = None;
    while let Some(row) = table.next_row()? {
        if row.is_short()
            || [columns.action, columns.pointer, columns.size].iter().any(|&at| row.stops_in(at))
            || row.stops_in(columns.stream)
                && !cut::is_whole_stream(row.get(columns.stream), streams.iter().copied())
        {
            warning = Some(cut::warning(row.line));
            continue;
        }
        let mut entry = columns.entry(&row).map_err(|cause| Fault::at(row.line, cause))?;
        if entry.action != Action::Fail {
            // Requests for nothing all share the null pointer.
            if (entry.address, entry.size) == (0, 0) {
                continue;
            }
            let allocates = entry.action == Action::Alloc;
            is_live.make_room(1)?;
            if is_live.insert(entry.address, allocates) == Some(allocates) {
                let what = if allocates { "allocated while still live" } else { "freed twice" };
                return Err(Fault::at(row.line, format!("pointer {:#x} is {what}", entry.address)));
            }
        }
        streams.insert(entry.stream);
        if streams.len() > Trace::MAX_STREAMS {
            return Err(Fault::at(row.line, InvalidEvent::TooManyStreams));
        }
        entry.stream = match entry.stream {
            LEGACY_STREAM => 0,
            PER_THREAD_STREAM => threads.stream(cell::bare(row.get(columns.thread))),
            handle => handle,
        };
        history.push(entry, budget).map_err(|cause| Fault::at(row.line, cause))?;
    }
    drop(is_live);
    let mut trace = history.into_trace(0, budget)?;
    trace.warnings.extend(warning);
    if threads.mixed {
        trace.warnings.push(format!(
            "some threads' default streams (0x2) are taken for one: \
             rows name no thread, or there are more than {MAX_THREADS} threads"
        ));
    }
    Ok(trace)
}

/// Numbers the threads that use their own default stream.
#[derive(Default)]
struct Threads {
    numbers: HashMap<Vec<u8>, usize>,
    /// Whether some had to share a stream.
    mixed: bool,
}

impl Threads {
    /// The first thread keeps the handle. The others' streams end like it, as no pointer does.
    fn stream(&mut self, thread: &[u8]) -> u64 {
        let thread = &thread[..thread.len().min(64)];
        let next = self.numbers.len();
        let number = self.numbers.get(thread).copied().unwrap_or(next);
        if number == next && next < MAX_THREADS {
            self.numbers.insert(thread.to_vec(), next);
        }
        self.mixed |= thread.is_empty() || number == MAX_THREADS;
        (number as u64) << 32 | PER_THREAD_STREAM
    }
}

struct Columns {
    thread: Option<usize>,
    action: Option<usize>,
    pointer: Option<usize>,
    size: Option<usize>,
    stream: Option<usize>,
}

impl Columns {
    fn entry(&self, row: &Cells<'_>) -> Result<Entry, String> {
        let name = cell::bare(row.get(self.action));
        let actions = [
            ("allocate", Action::Alloc),
            ("free", Action::FreeOnStream),
            ("allocate failure", Action::Fail),
        ];
        let Some(&(_, action)) =
            actions.iter().find(|(known, _)| name.eq_ignore_ascii_case(known.as_bytes()))
        else {
            let name = cell::quoted(name);
            return Err(format!(
                "unknown action {name}: expected allocate, free or allocate failure"
            ));
        };
        let missing = |column| format!("the {column} is missing from this row");
        let address = pointer("pointer", row.get(self.pointer))?;
        Ok(Entry {
            action,
            address: address
                .or((action == Action::Fail).then_some(0))
                .ok_or_else(|| missing("pointer"))?,
            size: cell::number("size", row.get(self.size))?.ok_or_else(|| missing("size"))?,
            stream: pointer("stream", row.get(self.stream))?.unwrap_or(0),
            ..Entry::default()
        })
    }
}

/// A pointer as C prints it.
fn pointer(column: &str, cell: &[u8]) -> Result<Option<u64>, String> {
    if cell::bare(cell).eq_ignore_ascii_case(b"(nil)") {
        Ok(Some(0))
    } else {
        cell::number(column, cell)
    }
}
