//! Reads a PyTorch memory snapshot: the segments at its end, and the history that led there.

use std::collections::{HashMap, HashSet};
use std::io::BufRead;

use super::frames::Stacks;
use super::pickle::{Pickle, Record, Value};
use super::{LOST_KEY, RESERVED_KEY, STEP};
use crate::Trace;
use crate::error::Fault;
use crate::history::{Action, Devices, Entry};
use crate::input::budget::{Budget, Room};

/// About what a record takes in the tables that lead from it to a trace.
const RECORD_BYTES: usize = 64;

pub(crate) fn read(
    input: impl BufRead,
    budget: &Budget,
    device: Option<&str>,
) -> Result<Trace, Fault> {
    let (pickle, root) = Pickle::read(input, budget)?;
    let mut reader = Reader {
        pickle: &pickle,
        budget,
        devices: Devices::default(),
        stacks: Stacks::new(budget),
        walked: HashSet::new(),
    };
    // `torch.cuda.memory_snapshot()` gives the segments alone.
    if pickle.list(root).is_some() {
        reader.segments(Some(root))?;
        return reader.devices.into_trace(device, budget);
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
    let mut trace = reader.devices.into_trace(device, budget)?;
    if let Some(bytes) = root.optional(RESERVED_KEY)? {
        trace.recorded_reserved = (bytes > 0).then_some(bytes);
    }
    if root.get(LOST_KEY).is_some() {
        trace.mark_lost();
    }
    Ok(trace)
}

struct Reader<'a> {
    pickle: &'a Pickle,
    budget: &'a Budget,
    devices: Devices,
    stacks: Stacks<'a>,
    walked: HashSet<Value>,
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
            let mut address = segment.required("address")?;
            let mut live = Vec::new();
            for &block in self.walk(segment.get("blocks"), "blocks")? {
                let block = self.pickle.record(block, "a block")?;
                address = block.optional("address")?.unwrap_or(address);
                if block.text("state") == "active_allocated" {
                    let entry = Entry { address, stream, ..self.block(block)? };
                    self.budget.push(&mut live, entry)?;
                }
                address = address.saturating_add(block.required("size")?);
            }
            let history =
                self.devices.history(("cuda", segment.optional("device")?.or(Some(0))))?;
            history.live_at_end.make_room(live.len())?;
            history.live_at_end.append(&mut live);
            let reserved = history.peak_reserved.get_or_insert(0);
            *reserved = reserved.saturating_add(segment.required("total_size")?);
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
            label: self.stacks.label(self.pickle, request.get("frames"))?,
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
                name if name.starts_with("Optimizer.step#") => &mut optimizer,
                _ => continue,
            };
            if let (Ok(device), Ok(time)) = (note.required("device"), note.required("time_us")) {
                times.make_room(1)?;
                self.budget.push(times.entry(device).or_default(), time)?;
            }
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
        let mut requested = HashSet::new();
        let (mut growth, mut peak_growth) = (0i128, 0);
        for &entry in entries {
            let entry = self.pickle.record(entry, "a trace entry")?;
            let now = entry.optional("time_us")?.unwrap_or(0);
            let step = steps.partition_point(|&end| end < now);
            let action = match entry.text("action") {
                "alloc" => {
                    requested.remove(&entry.required("addr")?);
                    Action::Alloc
                }
                "free_requested" => {
                    requested.make_room(1)?;
                    requested.insert(entry.required("addr")?);
                    Action::Free
                }
                "free_completed" if requested.remove(&entry.required("addr")?) => continue,
                "free_completed" | "free" => Action::Free,
                "oom" => Action::Fail,
                "segment_alloc" | "segment_map" => {
                    growth += i128::from(entry.required("size")?);
                    peak_growth = peak_growth.max(growth);
                    continue;
                }
                "segment_free" | "segment_unmap" => {
                    growth -= i128::from(entry.required("size")?);
                    history.release(step, self.budget)?;
                    continue;
                }
                _ => continue,
            };
            let stack = entry.get("frames").filter(|_| action != Action::Free);
            let entry = Entry {
                action,
                address: if action == Action::Fail { 0 } else { entry.required("addr")? },
                size: entry.required("size")?,
                stream: entry.optional("stream")?.unwrap_or(0),
                label: self.stacks.label(self.pickle, stack)?,
                step,
            };
            history.push(entry, self.budget)?;
        }
        let at_start = (i128::from(history.peak_reserved.unwrap_or(0)) - growth).max(0);
        history.peak_reserved = (at_start + peak_growth).try_into().ok();
        Ok(())
    }
}
