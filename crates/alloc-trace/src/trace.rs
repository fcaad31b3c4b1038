//! A checked trace in memory, laid out for a fast replay: 16 bytes a row, and no id to look up.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::Arc;

use crate::input::budget::Room;
use crate::{Demand, Event, InvalidEvent, Recorded};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Op {
    Alloc,
    Free,
    Use,
    Step,
    Limit,
    NoLimit,
    Fail,
    Trim,
    Sync,
    SyncAll,
}

/// One event. A *slot* is a block's place in a table of live blocks; freed slots are taken again
/// at once, so that the table stays in the processor's cache.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Row {
    pub(crate) size: u64,
    pub(crate) slot: u32,
    /// The index of a [`Style`], in three bytes.
    style: [u8; 3],
    pub(crate) op: Op,
}

impl Row {
    const MAX_STYLES: usize = 1 << 24;

    #[inline]
    pub(crate) fn style(&self) -> usize {
        let [low, middle, high] = self.style;
        u32::from_le_bytes([low, middle, high, 0]) as usize
    }
}

/// All of a request but its size. Traces have few distinct ones, so rows share them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Style {
    /// An index into the trace's streams.
    pub(crate) stream: usize,
    /// An index into the trace's labels.
    pub(crate) label: Option<usize>,
    /// So is this.
    pub(crate) stack: Option<usize>,
    pub(crate) align: Option<u64>,
    pub(crate) long_lived: bool,
}

impl Style {
    const PLAIN: Self =
        Self { stream: 0, label: None, stack: None, align: None, long_lived: false };
}

/// A sequence of [`Event`]s in which every free and use names a live block.
#[derive(Clone)]
pub struct Trace {
    pub(crate) rows: Vec<Row>,
    /// The id of each allocation, in order.
    pub(crate) ids: Vec<u64>,
    pub(crate) styles: Vec<Style>,
    /// The recording's stream numbers; the first is always 0.
    pub(crate) streams: Vec<u64>,
    pub(crate) labels: Vec<Arc<str>>,
    pub(crate) slots: usize,
    /// `(row, line)` wherever a row does not stand on the line after the row before it.
    line_jumps: Vec<(usize, u64)>,
    events: u64,
    steps: u64,
    peak_live: u64,
    pub(crate) recorded_reserved: Option<u64>,
    pub(crate) recorded: Recorded,
    /// Whether the recorder had to stop before the program did.
    pub(crate) lost: bool,
    pub(crate) warnings: Vec<String>,
}

impl Trace {
    /// The most rows that a trace may have.
    pub(crate) const MAX_ROWS: usize = 200_000_000;
    /// The most distinct streams that a trace may name.
    pub(crate) const MAX_STREAMS: usize = 4096;
    /// Frames past so many bytes of one stack are left out, outermost first.
    pub(crate) const MAX_STACK_BYTES: usize = 128 << 10;
    /// The most bytes that a trace's distinct labels may take together.
    pub(crate) const MAX_LABEL_BYTES: usize = 256 << 20;

    /// How many allocations, frees, uses and failed requests there are. Other entries are not
    /// counted.
    pub fn event_count(&self) -> u64 {
        self.events
    }

    /// How many steps end in the trace.
    pub fn step_count(&self) -> u64 {
        self.steps
    }

    /// How many streams the trace has. The default stream always counts.
    pub fn stream_count(&self) -> usize {
        self.streams.len()
    }

    /// The most requested bytes that are live at once.
    pub fn peak_live(&self) -> u64 {
        self.peak_live
    }

    /// The most bytes that the recorded allocator reserved, where the file tells.
    pub fn recorded_reserved(&self) -> Option<u64> {
        self.recorded_reserved
    }

    /// What else the file tells of that allocator, and of when the recording began.
    pub fn recorded(&self) -> &Recorded {
        &self.recorded
    }

    /// Sets the size of each failed request to 0 if it passed on a retry, and returns the sizes that
    /// those had. A retry is the next allocation, if that has the same size.
    pub fn forget_retried_failures(&mut self) -> Vec<u64> {
        let (mut next, mut retried) = (None, Vec::new());
        for row in self.rows.iter_mut().rev() {
            match row.op {
                Op::Alloc => next = Some(row.size),
                Op::Step => next = None,
                Op::Fail if next == Some(row.size) => retried.push(std::mem::take(&mut row.size)),
                _ => {}
            }
        }
        retried
    }

    /// Notes that so many of the first events were live when the recording began, if they are all allocations.
    pub(crate) fn start_after(&mut self, events: u64) {
        let first = self.rows.iter().filter(|row| row.op.is_event()).take(events as usize);
        self.recorded.earlier = first.take_while(|row| row.op == Op::Alloc).count() as u64;
    }

    /// What a user should know about how the file was read: a device chosen, a row left out.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    pub(crate) fn mark_lost(&mut self) {
        const WARNING: &str = "THE RECORDING IS INCOMPLETE: its recorder could not go on writing, \
            as on a full disk. All later events are missing, so figures from it are only a lower bound";

        self.lost = true;
        self.warnings.insert(0, WARNING.to_owned());
    }

    /// Every entry, steps and limits included, in order.
    pub fn events(&self) -> impl Iterator<Item = Event<'_>> {
        let mut id_in_slot = vec![0; self.slots];
        let mut allocations = 0;
        self.rows.iter().map(move |row| match row.op {
            Op::Alloc => {
                let id = self.ids[allocations];
                allocations += 1;
                id_in_slot[row.slot as usize] = id;
                Event::Alloc { id, demand: self.demand(row) }
            }
            Op::Free => Event::Free { id: id_in_slot[row.slot as usize] },
            Op::Use => {
                Event::Use { id: id_in_slot[row.slot as usize], stream: self.demand(row).stream }
            }
            Op::Step => Event::Step,
            Op::Limit => Event::Limit(Some(row.size)),
            Op::NoLimit => Event::Limit(None),
            Op::Fail => Event::Fail(self.demand(row)),
            Op::Trim => Event::Trim,
            Op::Sync => Event::Sync(Some(self.demand(row).stream)),
            Op::SyncAll => Event::Sync(None),
        })
    }

    /// The index of the stream that a row names. For a free, that is its block's own.
    pub(crate) fn stream_of(&self, row: &Row) -> usize {
        self.styles[row.style()].stream
    }

    fn demand(&self, row: &Row) -> Demand<'_> {
        let style = &self.styles[row.style()];
        Demand {
            size: row.size,
            stream: self.streams[style.stream],
            align: style.align,
            label: style.label.map(|label| &*self.labels[label]),
            stack: style.stack.map(|stack| &*self.labels[stack]),
            long_lived: style.long_lived,
        }
    }

    /// The line of its file that a row came from.
    pub(crate) fn line_of(&self, row: usize) -> Option<u64> {
        let jump = self.line_jumps.partition_point(|&(from, _)| from <= row).checked_sub(1)?;
        let (from, line) = self.line_jumps[jump];
        Some(line + (row - from) as u64)
    }
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trace")
            .field("events", &self.events)
            .field("steps", &self.steps)
            .field("peak_live", &self.peak_live)
            .finish_non_exhaustive()
    }
}

/// Makes a [`Trace`], checking each event against those before it.
#[derive(Debug)]
pub struct TraceBuilder {
    trace: Trace,
    /// The row that allocated each live id.
    live: HashMap<u64, u32>,
    live_bytes: u64,
    free_slots: Vec<u32>,
    styles: HashMap<Style, usize>,
    streams: HashMap<u64, usize>,
    labels: HashMap<Arc<str>, usize>,
    label_bytes: usize,
    /// By its address, the label that a long text last was. Comparing a stack beats hashing it.
    guesses: Vec<usize>,
}

impl Default for TraceBuilder {
    fn default() -> Self {
        Self::new()
    }
}

impl TraceBuilder {
    /// Starts an empty trace.
    pub fn new() -> Self {
        Self {
            trace: Trace {
                rows: Vec::new(),
                ids: Vec::new(),
                styles: vec![Style::PLAIN],
                streams: vec![0],
                labels: Vec::new(),
                slots: 0,
                line_jumps: Vec::new(),
                events: 0,
                steps: 0,
                peak_live: 0,
                recorded_reserved: None,
                recorded: Recorded::default(),
                lost: false,
                warnings: Vec::new(),
            },
            live: HashMap::new(),
            live_bytes: 0,
            free_slots: Vec::new(),
            styles: HashMap::from([(Style::PLAIN, 0)]),
            streams: HashMap::from([(0, 0)]),
            labels: HashMap::new(),
            label_bytes: 0,
            guesses: Vec::new(),
        }
    }

    /// Appends an event.
    ///
    /// # Errors
    ///
    /// If the event contradicts earlier ones or passes a limit. It is then left out, and the
    /// builder stays usable.
    pub fn push(&mut self, event: Event<'_>) -> Result<(), InvalidEvent> {
        if self.trace.rows.len() == Trace::MAX_ROWS {
            return Err(InvalidEvent::TooManyRows);
        }
        make_room(&mut self.trace.rows)?;
        let bare = |op, size| Row { size, slot: 0, style: [0; 3], op };
        let row = match event {
            Event::Alloc { id, demand } => self.alloc(id, demand)?,
            Event::Free { id } => {
                make_room(&mut self.free_slots)?;
                let born = self.live.remove(&id).ok_or(InvalidEvent::NotLive(id))?;
                let born = self.trace.rows[born as usize];
                self.live_bytes -= born.size;
                self.free_slots.push(born.slot);
                Row { op: Op::Free, ..born }
            }
            Event::Use { id, stream } => {
                let born = *self.live.get(&id).ok_or(InvalidEvent::NotLive(id))?;
                let style = self.style(Demand { stream, ..Demand::new(0) })?;
                Row { op: Op::Use, style, ..self.trace.rows[born as usize] }
            }
            Event::Step => bare(Op::Step, 0),
            Event::Limit(Some(bytes)) => bare(Op::Limit, bytes),
            Event::Limit(None) => bare(Op::NoLimit, 0),
            Event::Fail(demand) => {
                Row { style: self.style(demand)?, ..bare(Op::Fail, demand.size) }
            }
            Event::Trim => bare(Op::Trim, 0),
            Event::Sync(Some(stream)) => {
                Row { style: self.style(Demand { stream, ..Demand::new(0) })?, ..bare(Op::Sync, 0) }
            }
            Event::Sync(None) => bare(Op::SyncAll, 0),
        };
        self.trace.events += u64::from(row.op.is_event());
        self.trace.steps += u64::from(row.op == Op::Step);
        self.trace.rows.push(row);
        Ok(())
    }

    /// The finished trace. Blocks may still be live at its end.
    pub fn finish(mut self) -> Trace {
        self.trace.rows.shrink_to_fit();
        self.trace.ids.shrink_to_fit();
        self.trace
    }

    /// About how much memory it has taken. This never falls.
    pub(crate) fn bytes(&self) -> usize {
        /// What the tables spend on a live block or on a style.
        const ENTRY: usize = 64;

        let trace = &self.trace;
        size_of_val(&trace.rows[..])
            + size_of_val(&trace.ids[..])
            + size_of_val(&trace.line_jumps[..])
            + (trace.slots + 2 * trace.styles.len()) * ENTRY
            + self.label_bytes
    }

    pub(crate) fn event_count(&self) -> u64 {
        self.trace.events
    }

    /// The streams named so far.
    pub(crate) fn streams(&self) -> &[u64] {
        &self.trace.streams
    }

    /// Appends an event, and remembers its line for a replay's errors.
    pub(crate) fn push_line(&mut self, line: u64, event: Event<'_>) -> Result<(), InvalidEvent> {
        let row = self.trace.rows.len();
        self.push(event)?;
        let expected = self.trace.line_jumps.last().map(|&(from, at)| at + (row - from) as u64);
        if expected != Some(line) {
            make_room(&mut self.trace.line_jumps)?;
            self.trace.line_jumps.push((row, line));
        }
        Ok(())
    }

    fn alloc(&mut self, id: u64, demand: Demand<'_>) -> Result<Row, InvalidEvent> {
        let size = demand.size;
        let style = self.style(demand)?;
        make_room(&mut self.live)?;
        make_room(&mut self.trace.ids)?;
        let Entry::Vacant(entry) = self.live.entry(id) else {
            return Err(InvalidEvent::RepeatedId(id));
        };
        self.live_bytes = self.live_bytes.checked_add(size).ok_or(InvalidEvent::Overflow(size))?;
        self.trace.peak_live = self.trace.peak_live.max(self.live_bytes);
        // `MAX_ROWS` keeps rows, and so slots, within 32 bits.
        entry.insert(self.trace.rows.len() as u32);
        self.trace.ids.push(id);
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.trace.slots += 1;
            self.trace.slots as u32 - 1
        });
        Ok(Row { size, slot, style, op: Op::Alloc })
    }

    fn style(&mut self, demand: Demand<'_>) -> Result<[u8; 3], InvalidEvent> {
        if demand == Demand::new(demand.size) {
            return Ok([0; 3]);
        }
        if let Some(align) = demand.align.filter(|align| !align.is_power_of_two()) {
            return Err(InvalidEvent::Alignment(align));
        }
        let style = Style {
            stream: self.stream(demand.stream)?,
            label: demand.label.map(|label| self.label(label)).transpose()?,
            stack: demand.stack.map(|stack| self.stack(stack)).transpose()?,
            align: demand.align,
            long_lived: demand.long_lived,
        };
        make_room(&mut self.styles)?;
        make_room(&mut self.trace.styles)?;
        let next = self.trace.styles.len();
        let index = match self.styles.entry(style) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(_) if next == Row::MAX_STYLES => return Err(InvalidEvent::TooManyLabels),
            Entry::Vacant(new) => {
                self.trace.styles.push(style);
                *new.insert(next)
            }
        };
        let [low, middle, high, _] = (index as u32).to_le_bytes();
        Ok([low, middle, high])
    }

    fn stream(&mut self, stream: u64) -> Result<usize, InvalidEvent> {
        let next = self.trace.streams.len();
        match self.streams.entry(stream) {
            Entry::Occupied(known) => Ok(*known.get()),
            Entry::Vacant(_) if next == Trace::MAX_STREAMS => Err(InvalidEvent::TooManyStreams),
            Entry::Vacant(new) => {
                self.trace.streams.push(stream);
                Ok(*new.insert(next))
            }
        }
    }

    fn stack(&mut self, stack: &str) -> Result<usize, InvalidEvent> {
        const GUESSES: usize = 16381;

        self.guesses.resize(GUESSES, usize::MAX);
        let at = stack.as_ptr().addr() % GUESSES;
        if self.trace.labels.get(self.guesses[at]).is_none_or(|guess| **guess != *stack) {
            self.guesses[at] = self.label(stack)?;
        }
        Ok(self.guesses[at])
    }

    fn label(&mut self, label: &str) -> Result<usize, InvalidEvent> {
        /// What the tables spend on a label, beside its text.
        const OVERHEAD: usize = 64;

        if let Some(&known) = self.labels.get(label) {
            return Ok(known);
        }
        let bytes = self.label_bytes + label.len() + OVERHEAD;
        if bytes > Trace::MAX_LABEL_BYTES {
            return Err(InvalidEvent::TooManyLabels);
        }
        make_room(&mut self.labels)?;
        make_room(&mut self.trace.labels)?;
        self.label_bytes = bytes;
        let (index, label) = (self.trace.labels.len(), Arc::<str>::from(label));
        self.labels.insert(Arc::clone(&label), index);
        self.trace.labels.push(label);
        Ok(index)
    }
}

#[inline]
fn make_room(table: &mut impl Room) -> Result<(), InvalidEvent> {
    table.make_room(1).map_err(|_| InvalidEvent::OutOfMemory)
}

impl Op {
    /// Whether the row counts among a trace's events.
    pub(crate) fn is_event(self) -> bool {
        matches!(self, Self::Alloc | Self::Free | Self::Use | Self::Fail)
    }

    /// Whether every stream is taken to have finished its work at this row. Emptying a cache waits
    /// for the device.
    pub(crate) fn finishes_all(self) -> bool {
        matches!(self, Self::Step | Self::Trim | Self::SyncAll)
    }
}
