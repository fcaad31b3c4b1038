//! Another allocator's log, which names blocks by address and may begin mid-run, made into a trace.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::rc::Rc;

use crate::error::Fault;
use crate::input::budget::{Budget, Room};
use crate::{Demand, Event, InvalidEvent, Trace, TraceBuilder};

const MAX_DEVICES: usize = 4096;
/// Labels the blocks that are older than the log and have no stack of their own.
const EARLIER: &str = "(before the recording)";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Action {
    #[default]
    Alloc,
    Free,
    /// A free that takes effect after the work on the entry's stream, which may still use the block.
    FreeOnStream,
    Fail,
    Trim,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Entry {
    pub(crate) action: Action,
    pub(crate) address: u64,
    pub(crate) size: u64,
    pub(crate) stream: u64,
    pub(crate) label: Option<Rc<str>>,
    /// How many steps ended before it.
    pub(crate) step: usize,
}

impl Entry {
    fn demand(&self) -> Demand<'_> {
        Demand { stream: self.stream, label: self.label.as_deref(), ..Demand::new(self.size) }
    }
}

/// What a file says about one device.
#[derive(Debug, Default)]
pub(crate) struct History {
    entries: Vec<Entry>,
    /// The blocks that were live when the file was written, if it lists them.
    pub(crate) live_at_end: Vec<Entry>,
    /// The bytes that were live before the first entry, if the file counts them.
    pub(crate) bytes_at_start: u64,
    pub(crate) peak_reserved: Option<u64>,
    pub(crate) steps: usize,
}

impl History {
    pub(crate) fn push(&mut self, entry: Entry, budget: &Budget) -> io::Result<()> {
        budget.push(&mut self.entries, entry)
    }

    /// Notes that the allocator gave memory back. An emptied cache does so many times in a row.
    pub(crate) fn release(&mut self, step: usize, budget: &Budget) -> io::Result<()> {
        match self.entries.last() {
            Some(last) if last.action == Action::Trim && last.step == step => Ok(()),
            _ => self.push(Entry { action: Action::Trim, step, ..Entry::default() }, budget),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Events come first: a device that only holds memory has little to replay.
    fn busyness(&self) -> (usize, u128) {
        let events = self.entries.iter().filter(|entry| entry.action != Action::Trim).count();
        (events, self.live_at_end.iter().map(|block| u128::from(block.size)).sum())
    }

    /// The blocks that predate the log, and the addresses that the log mentions.
    fn earlier_blocks(&self, budget: &Budget) -> io::Result<(Vec<Entry>, HashSet<u64>)> {
        let (mut earlier, mut mentioned) = (Vec::new(), HashSet::new());
        for entry in &self.entries {
            let names_block = !matches!(entry.action, Action::Fail | Action::Trim);
            mentioned.make_room(1)?;
            if names_block && mentioned.insert(entry.address) && entry.action != Action::Alloc {
                // Its stack, if it has one, may be that of the free.
                budget.push(&mut earlier, Entry { label: None, ..entry.clone() })?;
            }
        }
        for block in self.live_at_end.iter().filter(|block| !mentioned.contains(&block.address)) {
            budget.push(&mut earlier, block.clone())?;
        }
        earlier.sort_unstable_by_key(|block| block.address);
        Ok((earlier, mentioned))
    }

    /// The trace, in which at least `steps` steps end.
    pub(crate) fn into_trace(self, steps: usize, budget: &Budget) -> Result<Trace, Fault> {
        let (earlier, mentioned) = self.earlier_blocks(budget)?;
        let builder = TraceBuilder::new();
        let mut numbering =
            Numbering { builder, budget, ids: HashMap::new(), next_id: 0, steps: 0, gaps: 0 };
        let unlisted =
            earlier.iter().fold(self.bytes_at_start, |rest, block| rest.saturating_sub(block.size));
        if unlisted > 0 {
            numbering.alloc(None, Demand { label: Some(EARLIER), ..Demand::new(unlisted) })?;
        }
        for block in &earlier {
            let label = block.label.as_deref().or(Some(EARLIER));
            numbering.alloc(Some(block.address), Demand { label, ..block.demand() })?;
        }
        for entry in &self.entries {
            numbering.reach_step(entry.step)?;
            match entry.action {
                Action::Alloc => numbering.alloc(Some(entry.address), entry.demand())?,
                Action::Free => numbering.free(entry.address, None)?,
                Action::FreeOnStream => numbering.free(entry.address, Some(entry.stream))?,
                Action::Fail => numbering.push(Event::Fail(entry.demand()))?,
                Action::Trim => numbering.push(Event::Trim)?,
            }
        }
        numbering.reach_step(steps.max(self.steps))?;
        for block in &self.live_at_end {
            let lost =
                mentioned.contains(&block.address) && !numbering.ids.contains_key(&block.address);
            numbering.gaps += u64::from(lost);
        }
        let mut trace = numbering.builder.finish();
        trace.recorded_reserved = self.peak_reserved.filter(|&bytes| bytes > 0);
        if numbering.gaps > 0 {
            trace.warnings.push(format!(
                "the recording has gaps, so the peak may be off: allocations or frees missing: {}",
                numbering.gaps
            ));
        }
        Ok(trace)
    }
}

/// Gives each block an id of its own, since addresses come back.
struct Numbering<'a> {
    builder: TraceBuilder,
    budget: &'a Budget,
    /// The id and the stream of the block at each address.
    ids: HashMap<u64, (u64, u64)>,
    next_id: u64,
    steps: usize,
    gaps: u64,
}

impl Numbering<'_> {
    fn push(&mut self, event: Event<'_>) -> Result<(), Fault> {
        let before = self.builder.bytes();
        self.builder.push(event)?;
        Ok(self.budget.keep(self.builder.bytes() - before)?)
    }

    fn reach_step(&mut self, step: usize) -> Result<(), Fault> {
        while self.steps < step {
            self.push(Event::Step)?;
            self.steps += 1;
        }
        Ok(())
    }

    fn alloc(&mut self, address: Option<u64>, demand: Demand<'_>) -> Result<(), Fault> {
        let id = self.next_id;
        self.next_id += 1;
        self.ids.make_room(1)?;
        // An address that is handed out again must have been freed unseen.
        if let Some((id, _)) = address.and_then(|at| self.ids.insert(at, (id, demand.stream))) {
            self.gaps += 1;
            self.push(Event::Free { id })?;
        }
        self.push(Event::Alloc { id, demand })
    }

    fn free(&mut self, address: u64, on: Option<u64>) -> Result<(), Fault> {
        let Some((id, home)) = self.ids.remove(&address) else {
            self.gaps += 1;
            return Ok(());
        };
        if let Some(stream) = on.filter(|&stream| stream != home) {
            self.push(Event::Use { id, stream })?;
        }
        self.push(Event::Free { id })
    }
}

/// A kind of device, such as `cuda`, and its number if the kind has several.
pub(crate) type DeviceName = (&'static str, Option<u64>);

fn spell((kind, index): DeviceName) -> String {
    index.map_or_else(|| kind.to_owned(), |index| format!("{kind}:{index}"))
}

/// The histories of all the devices in a file.
#[derive(Debug, Default)]
pub(crate) struct Devices {
    histories: BTreeMap<DeviceName, History>,
    /// How many steps end on every device.
    pub(crate) steps: usize,
}

impl Devices {
    pub(crate) fn history(&mut self, device: DeviceName) -> Result<&mut History, Fault> {
        if self.histories.len() == MAX_DEVICES && !self.histories.contains_key(&device) {
            let cause = format!("the file has more than the limit of {MAX_DEVICES} devices");
            return Err(Fault::anywhere(cause));
        }
        Ok(self.histories.entry(device).or_default())
    }

    /// The trace of the `wanted` device, or else of the busiest.
    pub(crate) fn into_trace(self, wanted: Option<&str>, budget: &Budget) -> Result<Trace, Fault> {
        let names = self.histories.keys().map(|&name| spell(name)).collect::<Vec<_>>().join(", ");
        let wanted = wanted.map(|name| name.trim().to_ascii_lowercase());
        let matches = |&(kind, index): &DeviceName| {
            wanted.as_deref().is_none_or(|wanted| {
                wanted == kind
                    || wanted == spell((kind, index))
                    || index.is_some_and(|index| wanted.parse() == Ok(index))
            })
        };
        let several = self.histories.keys().filter(|name| matches(name)).count() > 1;
        // Reversed, so that a tie goes to the first device.
        let candidates = self.histories.into_iter().rev().filter(|(name, _)| matches(name));
        let Some((name, history)) = candidates.max_by_key(|(_, history)| history.busyness()) else {
            return Err(Fault::anywhere(match wanted {
                Some(wanted) if !names.is_empty() => {
                    format!("the file has no device `{wanted}`, only {names}")
                }
                _ => "the file records no memory on any device".to_owned(),
            }));
        };
        let mut trace = history.into_trace(self.steps, budget)?;
        if several {
            let name = spell(name);
            trace
                .warnings
                .push(format!("the file has the devices {names}; took the busiest, {name}"));
        }
        Ok(trace)
    }
}

/// One copy of each label.
#[derive(Debug, Default)]
pub(crate) struct Labels {
    known: HashSet<Rc<str>>,
    bytes: usize,
}

impl Labels {
    pub(crate) fn share(&mut self, label: &str, budget: &Budget) -> io::Result<Rc<str>> {
        let label = clip(label);
        if let Some(known) = self.known.get(label) {
            return Ok(Rc::clone(known));
        }
        self.bytes += label.len();
        if self.bytes > Trace::MAX_LABEL_BYTES {
            return Err(io::Error::other(InvalidEvent::TooManyLabels));
        }
        budget.keep(label.len() + 64)?;
        self.known.make_room(1)?;
        let label = Rc::<str>::from(label);
        self.known.insert(Rc::clone(&label));
        Ok(label)
    }
}

/// Bounds the work on a name that a file spells once and may refer to endlessly.
pub(crate) fn clip(name: &str) -> &str {
    &name[..name.floor_char_boundary(1024)]
}
