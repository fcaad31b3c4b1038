//! Writes a trace as a memory snapshot that PyTorch's viewer opens.

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};

use super::frames::describe;
use super::layout::Layout;
use super::pickle::op;
use super::{EARLIER_KEY, FRAME_FILE, LABEL_FILE, LOST_KEY, RESERVED_KEY, STEP};
use crate::{Demand, Event, Trace};

/// Where the one segment starts.
const BASE: u64 = 1 << 40;
/// The viewer appends a batch in one call, whose arguments are limited.
const BATCH: usize = 1000;

impl Trace {
    /// Writes the trace as a PyTorch memory snapshot, for <https://pytorch.org/memory_viz>.
    ///
    /// Sizes, streams, labels, stacks, steps, trims and failures are kept. Addresses are made up, by best
    /// fit in one segment. The format has no place for uses, limits, syncs, alignment or lifetime.
    ///
    /// # Errors
    ///
    /// If `output` fails, or the blocks need more than 4 PiB.
    pub fn write_snapshot(&self, output: impl Write) -> io::Result<()> {
        let mut out = Pickler { output: BufWriter::new(output), memo: HashMap::new() };
        let (offsets, total) = self.lay_out()?;
        out.ops(&[op::PROTO, 2, op::EMPTY_DICT, op::MARK])?;
        out.numbers(&[(RESERVED_KEY, self.recorded_reserved.unwrap_or(0))])?;
        out.numbers(&[(EARLIER_KEY, self.recorded.earlier)])?;
        if self.lost {
            out.numbers(&[(LOST_KEY, 1)])?;
        }

        out.text("device_traces")?;
        out.ops(&[op::EMPTY_LIST, op::MARK, op::EMPTY_LIST, op::MARK])?;
        out.entry("segment_alloc", ("addr", BASE), Demand::new(total), 0)?;
        let (mut live, mut steps) = (HashMap::new(), Vec::new());
        let mut offsets = offsets.into_iter();
        for (time, event) in (1..).zip(self.events()) {
            out.batch(time as usize * 2)?;
            match event {
                Event::Alloc { id, demand } => {
                    let address = BASE + offsets.next().unwrap_or(0);
                    live.insert(id, (address, demand));
                    out.entry("alloc", ("addr", address), demand, time)?;
                }
                Event::Free { id } => {
                    let Some((address, demand)) = live.remove(&id) else { continue };
                    out.entry("free_requested", ("addr", address), demand, time)?;
                    out.entry("free_completed", ("addr", address), demand, time)?;
                }
                Event::Fail(demand) => out.entry("oom", ("device_free", 0), demand, time)?,
                Event::Step => steps.push(time),
                // Of no bytes, since the one segment has to stay.
                Event::Trim => {
                    out.entry("segment_unmap", ("addr", BASE + total), Demand::new(0), time)?;
                }
                Event::Use { .. } | Event::Limit(_) | Event::Sync(_) => {}
            }
        }
        out.ops(&[op::APPENDS, op::APPENDS])?;

        out.steps(&steps)?;
        out.segments(live.into_values().collect(), total)?;
        out.ops(&[op::SETITEMS, op::STOP])?;
        out.output.flush()
    }

    /// The offset of each allocation, and the size of the segment that holds them.
    fn lay_out(&self) -> io::Result<(Vec<u64>, u64)> {
        let (mut layout, mut offsets, mut live) = (Layout::default(), Vec::new(), HashMap::new());
        for event in self.events() {
            if let Event::Alloc { id, demand } = event {
                let too_large = || io::Error::other("a snapshot cannot hold more than 4 PiB");
                let offset = layout.take(demand.size).ok_or_else(too_large)?;
                offsets.push(offset);
                live.insert(id, (offset, demand.size));
            } else if let Event::Free { id } = event
                && let Some((offset, size)) = live.remove(&id)
            {
                layout.give(offset, size);
            }
        }
        Ok((offsets, Layout::room(layout.peak)))
    }
}

/// The file, line and function of a frame, if they read back as this text.
fn parts_of(frame: &str) -> Option<(&str, u64, &str)> {
    let (place, function) = frame.rsplit_once(' ')?;
    let (file, line) = place.rsplit_once(':')?;
    let line: u64 = line.parse().ok()?;
    (describe(file, line.into(), function)?.1 == frame).then_some((file, line, function))
}

#[derive(PartialEq, Eq, Hash)]
enum Shared<'a> {
    Text(&'a str),
    Frame(&'a str),
    Stack(Option<&'a str>, Option<&'a str>),
}

struct Pickler<'a, W: Write> {
    output: BufWriter<W>,
    memo: HashMap<Shared<'a>, u32>,
}

impl<'a, W: Write> Pickler<'a, W> {
    fn ops(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.output.write_all(bytes)
    }

    fn with_argument(&mut self, opcode: u8, argument: u32) -> io::Result<()> {
        self.ops(&[opcode])?;
        self.ops(&argument.to_le_bytes())
    }

    /// Starts a new batch of the open list, if `count` items fill one.
    fn batch(&mut self, count: usize) -> io::Result<()> {
        if count.is_multiple_of(BATCH) { self.ops(&[op::APPENDS, op::MARK]) } else { Ok(()) }
    }

    /// Writes a value the first time, and a reference to it after that.
    fn shared(
        &mut self,
        key: Shared<'a>,
        write: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        match self.memo.get(&key) {
            Some(&index @ ..256) => self.ops(&[op::BINGET, index as u8]),
            Some(&index) => self.with_argument(op::LONG_BINGET, index),
            None => {
                write(self)?;
                let index = self.memo.len() as u32;
                self.memo.insert(key, index);
                self.with_argument(op::LONG_BINPUT, index)
            }
        }
    }

    fn fresh_text(&mut self, text: &str) -> io::Result<()> {
        self.with_argument(op::BINUNICODE, text.len() as u32)?;
        self.ops(text.as_bytes())
    }

    fn text(&mut self, text: &'a str) -> io::Result<()> {
        self.shared(Shared::Text(text), |out| out.fresh_text(text))
    }

    fn texts(&mut self, texts: &[&'a str]) -> io::Result<()> {
        texts.iter().try_for_each(|text| self.text(text))
    }

    fn number(&mut self, number: u64) -> io::Result<()> {
        if number < 1 << 31 {
            return self.with_argument(op::BININT, number as u32);
        }
        // One bit more than the number has, for the sign.
        let length = (number.ilog2() as usize + 2).div_ceil(8);
        self.ops(&[op::LONG1, length as u8])?;
        self.ops(&u128::from(number).to_le_bytes()[..length])
    }

    fn numbers(&mut self, fields: &[(&'a str, u64)]) -> io::Result<()> {
        fields.iter().try_for_each(|&(key, number)| {
            self.text(key)?;
            self.number(number)
        })
    }

    /// Opens a dict, which `SETITEMS` closes.
    fn dict(&mut self, texts: &[&'a str], numbers: &[(&'a str, u64)]) -> io::Result<()> {
        self.ops(&[op::EMPTY_DICT, op::MARK])?;
        self.texts(texts)?;
        self.numbers(numbers)
    }

    /// Closes a dict with a stack, whose first frame is the label.
    fn end_with_frames(&mut self, Demand { label, stack, .. }: Demand<'a>) -> io::Result<()> {
        self.text("frames")?;
        self.shared(Shared::Stack(label, stack), |out| {
            out.ops(&[op::EMPTY_LIST, op::MARK])?;
            label.map_or(Ok(()), |label| out.frame((LABEL_FILE, 0, label)))?;
            for line in stack.unwrap_or_default().lines() {
                let parts = parts_of(line).unwrap_or((FRAME_FILE, 0, line));
                out.shared(Shared::Frame(line), |out| out.frame(parts))?;
            }
            out.ops(&[op::APPENDS])
        })?;
        self.ops(&[op::SETITEMS])
    }

    fn frame(&mut self, (file, line, name): (&'a str, u64, &'a str)) -> io::Result<()> {
        self.dict(&["filename", file, "name", name], &[("line", line)])?;
        self.ops(&[op::SETITEMS])
    }

    fn entry(
        &mut self,
        action: &'a str,
        place: (&'a str, u64),
        demand: Demand<'a>,
        time: u64,
    ) -> io::Result<()> {
        let numbers = [place, ("size", demand.size), ("stream", demand.stream), ("time_us", time)];
        self.dict(&["action", action], &numbers)?;
        self.end_with_frames(demand)
    }

    fn steps(&mut self, times: &[u64]) -> io::Result<()> {
        self.text("external_annotations")?;
        self.ops(&[op::EMPTY_LIST, op::MARK])?;
        for (step, &time) in times.iter().enumerate() {
            self.dict(&["stage", "END"], &[("device", 0), ("time_us", time)])?;
            self.text("name")?;
            self.fresh_text(&format!("{STEP}{step}"))?;
            self.ops(&[op::SETITEMS])?;
            self.batch(step + 1)?;
        }
        self.ops(&[op::APPENDS])
    }

    fn segments(&mut self, mut live: Vec<(u64, Demand<'a>)>, total: u64) -> io::Result<()> {
        live.sort_unstable_by_key(|&(address, _)| address);
        let taken = live.iter().map(|(_, demand)| Layout::room(demand.size)).sum();
        let requested = live.iter().map(|(_, demand)| demand.size).sum();
        self.text("segments")?;
        self.ops(&[op::EMPTY_LIST, op::MARK])?;
        self.dict(&["segment_type", "large"], &[("device", 0), ("stream", 0), ("address", BASE)])?;
        self.numbers(&[("total_size", total), ("requested_size", requested)])?;
        self.numbers(&[("allocated_size", taken), ("active_size", taken)])?;
        self.text("segment_pool_id")?;
        self.number(0)?;
        self.number(0)?;
        self.ops(&[op::TUPLE2])?;
        self.text("blocks")?;
        self.ops(&[op::EMPTY_LIST, op::MARK])?;
        let mut end = BASE;
        for (count, (address, demand)) in (1..).zip(live) {
            self.block("inactive", end, address - end, Demand::new(0))?;
            self.block("active_allocated", address, Layout::room(demand.size), demand)?;
            end = address + Layout::room(demand.size);
            self.batch(count * 2)?;
        }
        self.block("inactive", end, BASE + total - end, Demand::new(0))?;
        self.ops(&[op::APPENDS, op::SETITEMS, op::APPENDS])
    }

    fn block(&mut self, state: &'a str, at: u64, room: u64, demand: Demand<'a>) -> io::Result<()> {
        if room == 0 {
            return Ok(());
        }
        let numbers = [("address", at), ("size", room), ("requested_size", demand.size)];
        self.dict(&["state", state], &numbers)?;
        self.end_with_frames(demand)
    }
}
