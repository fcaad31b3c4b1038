//! Reads a PyTorch memory snapshot: the segments at its end, and the history that led there.

use std::collections::{HashMap, HashSet};
use std::io::{BufRead, Read};

use super::frames::Stacks;
use super::graphs::PrivatePools;
use super::pickle::{Pickle, Record, Value};
use super::{EARLIER_KEY, LOST_KEY, OPTIMIZER_STEP, RESERVED_KEY, STEP, from_json};
use crate::error::Fault;
use crate::history::{Action, Devices, Entry, Wanted};
use crate::input::budget::{Budget, Room};
use crate::{Recorded, Trace};

/// About what a record takes in the tables that lead from it to a trace.
const RECORD_BYTES: usize = 64;
/// PyTorch asks the driver for up to this much more than a request.
const LARGEST_ROUNDING: u64 = 20 << 20;

pub(crate) fn read_pickle(
    input: impl BufRead,
    budget: &Budget,
    wanted: Wanted<'_>,
) -> Result<Vec<Trace>, Fault> {
    read(Pickle::read(input, budget)?, budget, wanted)
}

pub(crate) fn read_json(
    input: impl Read,
    budget: &Budget,
    wanted: Wanted<'_>,
) -> Result<Vec<Trace>, Fault> {
    read(from_json::read(input, budget)?, budget, wanted)
}

fn read(
    (pickle, root): (Pickle, Value),
    budget: &Budget,
    wanted: Wanted<'_>,
) -> Result<Vec<Trace>, Fault> {
    let mut reader = Reader {
        pickle: &pickle,
        budget,
        devices: Devices::default(),
        stacks: Stacks::new(budget),
        walked: HashSet::new(),
        private: HashMap::new(),
    };
    // `torch.cuda.memory_snapshot()` gives the segments alone.
    if pickle.list(root).is_some() {
        reader.segments(Some(root))?;
        return reader.devices.into_traces(wanted, budget);
    }
    let root = pickle.record(root, "the outermost value")?;
    if root.get("segments").is_none() && root.get("device_traces").is_none() {
        return Err(Fault::anywhere("not a memory snapshot: it has no `segments`"));
    }
    reader.segments(root.get("segments"))?;
    let steps = reader.step_times(root)?;
    for (index, &entries) in (0..).zip(reader.walk(root.get("device_traces"), "device_traces")?) {
        reader.history(index, entries, steps.get(&index).map_or(&[], Vec::as_slice))?;
    }
    let (reserved, earlier) = (root.optional(RESERVED_KEY)?, root.optional(EARLIER_KEY)?);
    let (is_lost, devices) = (root.get(LOST_KEY).is_some(), reader.devices);
    drop(reader.stacks);
    drop(pickle);
    let mut traces = devices.into_traces(wanted, budget)?;
    for trace in &mut traces {
        if let Some(bytes) = reserved {
            trace.recorded_reserved = (bytes > 0).then_some(bytes);
            trace.recorded = Recorded::default();
            trace.start_after(earlier.unwrap_or(0));
        }
        if is_lost {
            trace.mark_lost();
        }
    }
    Ok(traces)
}

struct Reader<'a> {
    pickle: &'a Pickle,
    budget: &'a Budget,
    devices: Devices,
    stacks: Stacks<'a>,
    walked: HashSet<Value>,
    private: HashMap<u64, PrivatePools>,
}

impl<'a> Reader<'a> {
    /// A list's items, at most once: shared lists would let a small file stand for endless work.
    fn walk(&mut self, list: Option<Value>, name: &str) -> Result<&'a [Value], Fault> {
        let Some(list) = list else { return Ok(&[]) };
        let fault = |cause| Fault::anywhere(format!("not a memory snapshot: `{name}` {cause}"));
        let items = self.pickle.list(list).ok_or_else(|| fault("is not a list"))?;
        self.walked.make_room(1)?;
        if !items.is_empty() && !self.walked.insert(list) {
            return Err(fault("uses one list twice"));
        }
        self.budget.keep(items.len().saturating_mul(RECORD_BYTES))?;
        Ok(items)
    }

    fn segments(&mut self, segments: Option<Value>) -> Result<(), Fault> {
        for &segment in self.walk(segments, "segments")? {
            let segment = self.pickle.record(segment, "a segment")?;
            let stream = segment.optional("stream")?.unwrap_or(0);
            let (start, total) = (segment.required("address")?, segment.required("total_size")?);
            let (mut address, mut live, mut taken, mut waiting) = (start, Vec::new(), 0u64, 0u64);
            for &block in self.walk(segment.get("blocks"), "blocks")? {
                let block = self.pickle.record(block, "a block")?;
                address = block.optional("address")?.unwrap_or(address);
                if block.text("state").starts_with("active") {
                    let entry = Entry { address, stream, ..self.block(block)? };
                    taken = taken.saturating_add(entry.size);
                    if block.text("state") == "active_allocated" {
                        self.budget.push(&mut live, entry)?;
                    } else {
                        waiting = waiting.saturating_add(entry.size);
                    }
                }
                address = address.saturating_add(block.required("size")?);
            }
            let device = segment.optional("device")?.unwrap_or(0);
            let history = self.devices.history(("cuda", Some(device)))?;
            history.live_at_end.make_room(live.len())?;
            history.live_at_end.append(&mut live);
            history.reserved.at_end = history.reserved.at_end.saturating_add(total);
            history.waiting.at_end = history.waiting.at_end.saturating_add(waiting);
            let pool = segment.get("segment_pool_id").and_then(|id| self.pickle.list(id));
            if pool.is_some_and(|id| {
                id.iter().take(2).any(|&part| self.pickle.number(part) != Some(0))
            }) {
                let pools = self.private.entry(device).or_default();
                pools.add(start, total, taken);
                history.in_graphs.at_end = pools.idle_at_end;
            }
        }
        Ok(())
    }

    fn block(&mut self, block: Record<'_>) -> Result<Entry, Fault> {
        // Before PyTorch 2.1, the request and its stack were in a list of their own.
        let old = block.get("history").and_then(|history| self.pickle.list(history)?.first());
        let (request, size) = match old {
            Some(&old) => (self.pickle.record(old, "a block's history")?, "real_size"),
            None => (block, "requested_size"),
        };
        Ok(Entry {
            size: request.optional(size)?.unwrap_or(block.required("size")?),
            site: self.stacks.site(self.pickle, request.get("frames"), "")?,
            ..Entry::default()
        })
    }

    /// When each device's iterations end: by the profiler's marks, or else by the optimizer's.
    fn step_times(&mut self, root: Record<'_>) -> Result<HashMap<u64, Vec<u64>>, Fault> {
        let (mut profiler, mut optimizer) = (HashMap::<_, Vec<_>>::new(), HashMap::new());
        for &note in self.walk(root.get("external_annotations"), "external_annotations")? {
            let note = self.pickle.record(note, "an annotation")?;
            let times = match note.text("name") {
                _ if note.text("stage") != "END" => continue,
                name if name.starts_with(STEP) => &mut profiler,
                name if name.starts_with(OPTIMIZER_STEP) => &mut optimizer,
                _ => continue,
            };
            times.make_room(1)?;
            let ends: &mut Vec<u64> =
                times.entry(note.required("device").unwrap_or(0)).or_default();
            // With no time, it is known only to follow the mark before it.
            let time = note.required("time_us").unwrap_or(ends.last().copied().unwrap_or(u64::MAX));
            self.budget.push(ends, time)?;
        }
        let mut times = if profiler.is_empty() { optimizer } else { profiler };
        times.values_mut().for_each(|times| times.sort_unstable());
        Ok(times)
    }

    fn history(&mut self, device: u64, entries: Value, steps: &[u64]) -> Result<(), Fault> {
        let entries = self.walk(Some(entries), "device_traces")?;
        let Some(&first) = entries.first() else { return Ok(()) };
        let history = self.devices.history(("cuda", Some(device)))?;
        // Annotations outlast the history, which is a ring.
        let start = self.pickle.record(first, "a trace entry")?.optional("time_us")?;
        let steps = &steps[steps.partition_point(|&end| start.is_none_or(|start| end < start))..];
        history.steps = steps.len();
        let mut private = self.private.remove(&device);
        for (index, &entry) in entries.iter().enumerate() {
            let Some(pools) = &mut private else { break };
            let entry = self.pickle.record(entry, "a trace entry")?;
            if matches!(entry.text("action"), "segment_free" | "segment_unmap") {
                pools.note_release(index, entry.required("addr")?, entry.required("size")?);
            }
        }
        let (mut requested, budget) = (HashSet::new(), self.budget);
        for (index, &entry) in entries.iter().enumerate() {
            let entry = self.pickle.record(entry, "a trace entry")?;
            let now = entry.optional("time_us")?.unwrap_or(0);
            let step = steps.partition_point(|&end| end < now);
            let place = || Ok::<_, Fault>((entry.required("addr")?, entry.required("size")?));
            // What it is to the trace, and whether it adds to or takes from: reserved, waiting, idle.
            let (action, signs) = match entry.text("action") {
                "alloc" => {
                    requested.remove(&place()?.0);
                    (Some(Action::Alloc), [0, 0, -1])
                }
                "free_requested" => {
                    requested.make_room(1)?;
                    requested.insert(place()?.0);
                    (Some(Action::Free), [0, 1, 0])
                }
                "free_completed" if requested.remove(&place()?.0) => (None, [0, -1, 1]),
                "free_completed" | "free" => (Some(Action::Free), [0, 0, 1]),
                "oom" => (Some(Action::Fail), [0; 3]),
                "segment_alloc" | "segment_map" => (None, [1, 0, 1]),
                "segment_free" | "segment_unmap" => {
                    history.release(step, budget)?;
                    (None, [-1, 0, 0])
                }
                _ => continue,
            };
            let fails = action == Some(Action::Fail);
            let (address, size) = if fails { (0, entry.required("size")?) } else { place()? };
            if fails {
                // With room on the device, it was a cap of the program's that refused.
                let free = entry.optional("device_free").ok().flatten();
                if let Some(free) =
                    free.filter(|&free| free < size.saturating_add(LARGEST_ROUNDING))
                {
                    let room = (history.len(), free);
                    budget.push(&mut history.full, room)?;
                }
            }
            if let Some(action) = action {
                let site = match action {
                    Action::Free => None,
                    _ => self.stacks.site(
                        self.pickle,
                        entry.get("frames"),
                        entry.text("user_metadata"),
                    )?,
                };
                let stream = entry.optional("stream")?.unwrap_or(0);
                history.push(Entry { action, address, size, stream, site, step }, budget)?;
            }
            let (after, [reserved, waiting, idle]) =
                (history.len(), signs.map(|sign| sign * i128::from(size)));
            history.reserved.change(after, reserved, budget)?;
            history.waiting.change(after, waiting, budget)?;
            if private.as_ref().is_some_and(|pools| pools.has(index, address)) {
                history.in_graphs.change(after, idle, budget)?;
            }
        }
        Ok(())
    }
}
