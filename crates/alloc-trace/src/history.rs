//! Another allocator's log, which names blocks by address and may begin mid-run, made into a trace.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::rc::Rc;

use crate::error::Fault;
use crate::input::budget::{Budget, Room};
use crate::{Changes, Demand, Event, InvalidEvent, Trace, TraceBuilder};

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

/// Where a block was allocated.
#[derive(Debug)]
pub(crate) struct Site {
    label: Option<Rc<str>>,
    stack: Option<Rc<str>>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Entry {
    pub(crate) action: Action,
    pub(crate) address: u64,
    pub(crate) size: u64,
    pub(crate) stream: u64,
    pub(crate) site: Option<Rc<Site>>,
    /// How many steps ended before it.
    pub(crate) step: usize,
}

impl Entry {
    fn demand(&self) -> Demand<'_> {
        let site = self.site.as_deref();
        let label = site.and_then(|site| site.label.as_deref());
        let stack = site.and_then(|site| site.stack.as_deref());
        Demand { stream: self.stream, label, stack, ..Demand::new(self.size) }
    }
}

/// One of the allocator's figures, known by its last value and by how it changed before that.
#[derive(Debug, Default)]
pub(crate) struct Level {
    pub(crate) at_end: u64,
    /// After so many entries, by so many bytes.
    changes: Vec<(usize, i64)>,
}

impl Level {
    pub(crate) fn change(&mut self, after: usize, by: i128, budget: &Budget) -> io::Result<()> {
        let by = by.clamp(-(i64::MAX as i128), i64::MAX.into()) as i64;
        if self.changes.pop_if(|last| *last == (after, -by)).is_some() || by == 0 {
            return Ok(());
        }
        budget.push(&mut self.changes, (after, by))
    }

    /// Each value, with the count of entries before it. None if it is always 0.
    fn values(&self) -> impl Iterator<Item = (usize, u64)> {
        let growth: i128 = self.changes.iter().map(|&(_, by)| i128::from(by)).sum();
        let mut value = (i128::from(self.at_end) - growth).max(0);
        let first = (self.at_end > 0 || !self.changes.is_empty()).then_some((0, 0));
        first.into_iter().chain(self.changes.iter().copied()).map(move |(after, by)| {
            value += i128::from(by);
            (after, value.clamp(0, u64::MAX.into()) as u64)
        })
    }

    /// `events` has the count of events after each count of entries.
    fn by_event(&self, events: &[u32]) -> io::Result<Changes> {
        let mut changes = Vec::new();
        changes.make_room(self.changes.len() + 1)?;
        changes.extend(self.values().map(|(after, bytes)| (events[after].into(), bytes)));
        Ok(changes)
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
    pub(crate) reserved: Level,
    pub(crate) waiting: Level,
    pub(crate) in_graphs: Level,
    /// Each failure on a full device: the count of entries before it, and the device's free bytes.
    pub(crate) full: Vec<(usize, u64)>,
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

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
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
                budget.push(&mut earlier, Entry { site: None, ..entry.clone() })?;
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
            let label = block.demand().label.or(Some(EARLIER));
            numbering.alloc(Some(block.address), Demand { label, ..block.demand() })?;
        }
        // A trace's rows are within 32 bits.
        let mut events = Vec::new();
        events.make_room(self.entries.len() + 1)?;
        events.push(numbering.builder.event_count() as u32);
        for entry in &self.entries {
            numbering.reach_step(entry.step)?;
            match entry.action {
                Action::Alloc => numbering.alloc(Some(entry.address), entry.demand())?,
                Action::Free => numbering.free(entry.address, None)?,
                Action::FreeOnStream => numbering.free(entry.address, Some(entry.stream))?,
                Action::Fail => numbering.push(Event::Fail(entry.demand()))?,
                Action::Trim => numbering.push(Event::Trim)?,
            }
            events.push(numbering.builder.event_count() as u32);
        }
        numbering.reach_step(steps.max(self.steps))?;
        for block in &self.live_at_end {
            let lost =
                mentioned.contains(&block.address) && !numbering.ids.contains_key(&block.address);
            numbering.gaps += u64::from(lost);
        }
        let mut trace = numbering.builder.finish();
        trace.recorded_reserved = self.reserved.values().map(|(_, bytes)| bytes).max();
        trace.recorded.reserved = self.reserved.by_event(&events)?;
        trace.recorded.waiting = self.waiting.by_event(&events)?;
        trace.recorded.in_graphs = self.in_graphs.by_event(&events)?;
        trace.start_after(events[0].into());
        for &(entry, free) in &self.full {
            let (before, reserved) = (events[entry].into(), &trace.recorded.reserved);
            let so_far = &reserved[..reserved.partition_point(|&(after, _)| after <= before)];
            let room = so_far.last().map(|&(_, bytes)| (before + 1, bytes.saturating_add(free)));
            trace.recorded.room.make_room(1)?;
            trace.recorded.room.extend(room);
        }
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

/// Which of a file's devices to read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wanted<'a> {
    /// Such as `cuda:1`, `1` or `cuda`.
    pub(crate) name: Option<&'a str>,
    /// Whether to take all that match, or only the busiest.
    pub(crate) all: bool,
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

    /// At least one trace.
    pub(crate) fn into_traces(
        mut self,
        wanted: Wanted<'_>,
        budget: &Budget,
    ) -> Result<Vec<Trace>, Fault> {
        // A snapshot lists devices that the program never touched.
        let is_used =
            |history: &History| history.busyness() != (0, 0) || history.reserved.at_end > 0;
        if self.histories.values().any(is_used) {
            self.histories.retain(|_, history| is_used(history));
        }
        let names = self.histories.keys().map(|&name| spell(name)).collect::<Vec<_>>().join(", ");
        let name = wanted.name.map(|name| name.trim().to_ascii_lowercase());
        self.histories.retain(|&(kind, index), _| {
            name.as_deref().is_none_or(|name| {
                name == kind
                    || name == spell((kind, index))
                    || index.is_some_and(|index| name.parse() == Ok(index))
            })
        });
        // Reversed, so that a tie goes to the first device.
        let busiest = self.histories.iter().rev().max_by_key(|(_, history)| history.busyness());
        let Some((&busiest, _)) = busiest else {
            return Err(Fault::anywhere(match name {
                Some(name) if !names.is_empty() => {
                    format!("the file has no device `{name}`, only {names}")
                }
                _ => "the file records no memory on any device".to_owned(),
            }));
        };
        let warning = (!wanted.all && self.histories.len() > 1).then(|| {
            format!("the file has the devices {names}; took the busiest, {}", spell(busiest))
        });
        let chosen = self.histories.into_iter().filter(|&(name, _)| wanted.all || name == busiest);
        let traces = chosen.map(|(name, history)| {
            let mut trace = history.into_trace(self.steps, budget)?;
            trace.recorded.device = Some(spell(name));
            trace.warnings.extend(warning.clone());
            Ok(trace)
        });
        traces.collect()
    }
}

/// One copy of each label and stack.
#[derive(Debug, Default)]
pub(crate) struct Labels {
    known: HashSet<Rc<str>>,
    bytes: usize,
}

impl Labels {
    pub(crate) fn site(
        &mut self,
        label: Option<Rc<str>>,
        stack: &str,
        budget: &Budget,
    ) -> io::Result<Option<Rc<Site>>> {
        budget.keep(2 * size_of::<Site>())?;
        let stack = (!stack.is_empty()).then(|| self.share(stack, budget)).transpose()?;
        Ok((label.is_some() || stack.is_some()).then(|| Rc::new(Site { label, stack })))
    }

    pub(crate) fn share(&mut self, label: &str, budget: &Budget) -> io::Result<Rc<str>> {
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
