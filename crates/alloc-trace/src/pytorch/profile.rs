//! Reads the Chrome-trace JSON of `torch.profiler` as a stream, keeping only what bears on memory.

use std::collections::HashMap;
use std::fmt;
use std::io::{self, BufReader, Read};
use std::rc::Rc;

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::STEP;
use super::frames::{Rank, file_name, rank_file};
use super::scalar::Scalar;
use crate::Trace;
use crate::error::Fault;
use crate::history::{Action, DeviceName, Devices, Entry, Labels};
use crate::input::budget::{Budget, Room};

const MAX_NESTING: usize = 128;
const MAX_EVENT_BYTES: usize = 16 << 20;

pub(crate) fn read(
    input: impl Read,
    budget: &Budget,
    device: Option<&str>,
) -> Result<Trace, Fault> {
    let mut profile = Profile {
        budget,
        changes: Vec::new(),
        calls: HashMap::new(),
        step_ends: Vec::new(),
        labels: Labels::default(),
    };
    let bounded = Bounded { input, depth: 0, run: 0, in_string: false, escaped: false };
    let mut json = serde_json::Deserializer::from_reader(BufReader::new(bounded));
    (&mut profile).deserialize(&mut json).and_then(|()| json.end()).map_err(|error| {
        let cut = if error.is_eof() { "the JSON is cut off: " } else { "" };
        Fault::anywhere(format!("{cut}{error}"))
    })?;
    if profile.changes.is_empty() {
        return Err(Fault::anywhere(
            "the JSON has no `[memory]` events; run torch.profiler with profile_memory=True",
        ));
    }
    profile.into_devices()?.into_trace(device, budget)
}

/// Any event. Other tools' events may put anything in these fields, so types are checked late.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "a trace event")]
struct RawEvent {
    name: Scalar,
    cat: Scalar,
    pid: Scalar,
    tid: Scalar,
    ts: Scalar,
    dur: Scalar,
    args: Option<RawArgs>,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an event's args")]
struct RawArgs {
    #[serde(rename = "Addr")]
    address: Scalar,
    #[serde(rename = "Bytes")]
    bytes: Scalar,
    #[serde(rename = "Device Type")]
    kind: Scalar,
    #[serde(rename = "Device Id")]
    index: Scalar,
    #[serde(rename = "Total Allocated")]
    allocated: Scalar,
    #[serde(rename = "Total Reserved")]
    reserved: Scalar,
}

fn time(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.parse().ok()).filter(|time| time.is_finite())
}

/// Process and thread.
type Thread = (Option<i64>, Option<i64>);

struct Change {
    time: f64,
    /// Its place in the file, which breaks ties: a stable sort would abort if refused memory.
    order: usize,
    thread: Thread,
    device: DeviceName,
    entry: Entry,
    /// The allocator's own counts, just after the change.
    allocated: Option<u64>,
    reserved: Option<u64>,
}

/// A call of a function or an operator.
struct Call {
    start: f64,
    end: f64,
    order: usize,
    rank: Rank,
    label: Rc<str>,
}

/// One thread's calls: those yet to start, latest first, and those under way.
#[derive(Default)]
struct Calls {
    waiting: Vec<Call>,
    open: Vec<Call>,
}

impl Calls {
    /// The label at `now`, which never goes back.
    fn label_at(&mut self, now: f64) -> io::Result<Option<Rc<str>>> {
        while let Some(mut call) = self.waiting.pop_if(|call| call.start <= now) {
            while self.open.pop_if(|outer| outer.end <= call.start).is_some() {}
            // The outermost operator is the one that the program called.
            let tells_more = |outer: &&Call| outer.rank > call.rank || call.rank == Rank::Operator;
            if let Some(outer) = self.open.last().filter(tells_more) {
                (call.rank, call.label) = (outer.rank, Rc::clone(&outer.label));
            }
            self.open.make_room(1)?;
            self.open.push(call);
        }
        while self.open.pop_if(|call| call.end < now).is_some() {}
        Ok(self.open.last().map(|call| Rc::clone(&call.label)))
    }
}

struct Profile<'a> {
    budget: &'a Budget,
    changes: Vec<Change>,
    calls: HashMap<Thread, Calls>,
    step_ends: Vec<f64>,
    labels: Labels,
}

impl Profile<'_> {
    fn add(&mut self, event: RawEvent) -> io::Result<()> {
        // Even an empty event takes time.
        self.budget.work(64);
        let (name, category) =
            (event.name.as_str().unwrap_or("").trim(), event.cat.as_str().map(str::trim));
        let thread = (event.pid.as_i64(), event.tid.as_i64());
        if name == "[memory]" || name == "[OutOfMemory]" {
            let change = change(&event, thread, self.changes.len(), name != "[memory]");
            return self.budget.push(&mut self.changes, change.map_err(io::Error::other)?);
        }
        let (Some(start), Some(length)) = (time(&event.ts), time(&event.dur)) else {
            return Ok(());
        };
        let (rank, label) = match (category, name.split_once(".py(")) {
            // The GPU's timeline repeats the annotations.
            (Some("gpu_user_annotation"), _) => return Ok(()),
            _ if name.starts_with(STEP) => {
                return self.budget.push(&mut self.step_ends, start + length);
            }
            (Some("python_function"), Some((path, rest))) => {
                (rank_file(path), format!("{}.py:{}", file_name(path), rest.replacen("):", "", 1)))
            }
            (Some("cpu_op"), _) => match name.strip_prefix("autograd::engine::evaluate_function: ")
            {
                // On the CPU the backward pass runs inside one line of the program.
                Some(node) => (Rank::Program, node.to_owned()),
                None => (Rank::Operator, name.to_owned()),
            },
            _ => return Ok(()),
        };
        let label = self.labels.share(&label, self.budget)?;
        if !self.calls.contains_key(&thread) {
            self.budget.keep(size_of::<(Thread, Calls, [Call; 4])>())?;
            self.calls.make_room(1)?;
        }
        let waiting = &mut self.calls.entry(thread).or_default().waiting;
        let call = Call { start, end: start + length, order: waiting.len(), rank, label };
        self.budget.push(waiting, call)
    }

    fn into_devices(mut self) -> Result<Devices, Fault> {
        self.changes.sort_unstable_by(|a, b| a.time.total_cmp(&b.time).then(a.order.cmp(&b.order)));
        self.step_ends.sort_unstable_by(f64::total_cmp);
        for calls in self.calls.values_mut() {
            calls.waiting.sort_unstable_by(|a, b| {
                b.start
                    .total_cmp(&a.start)
                    .then(a.end.total_cmp(&b.end))
                    .then(a.order.cmp(&b.order))
            });
        }
        let (mut devices, mut last_reserved) = (Devices::default(), HashMap::new());
        for Change { time, thread, device, mut entry, allocated, reserved, .. } in self.changes {
            let history = devices.history(device)?;
            if history.is_empty() {
                history.bytes_at_start = allocated.map_or(0, |after| match entry.action {
                    Action::Alloc => after.saturating_sub(entry.size),
                    Action::Free | Action::FreeOnStream => after.saturating_add(entry.size),
                    Action::Fail | Action::Trim => after,
                });
            }
            history.peak_reserved = history.peak_reserved.max(reserved);
            if let Some(calls) = self.calls.get_mut(&thread) {
                entry.label = calls.label_at(time)?;
            }
            entry.step = self.step_ends.partition_point(|&end| end < time);
            if let Some(now) = reserved
                && last_reserved.insert(device, now).is_some_and(|before| now < before)
            {
                history.release(entry.step, self.budget)?;
            }
            history.push(entry, self.budget)?;
        }
        devices.steps = self.step_ends.len();
        Ok(devices)
    }
}

fn change(event: &RawEvent, thread: Thread, order: usize, failed: bool) -> Result<Change, String> {
    let lacks = |field| format!("a memory event has no valid `{field}`");
    let args = event.args.as_ref().ok_or_else(|| lacks("args"))?;
    let bytes = args.bytes.as_i64().ok_or_else(|| lacks("Bytes"))?;
    let address = args.address.as_u64().or(args.address.as_i64().map(i64::cast_unsigned));
    let (action, address) = match bytes {
        _ if failed => (Action::Fail, Some(0)),
        ..0 => (Action::Free, address),
        _ => (Action::Alloc, address),
    };
    // The numbers of `c10::DeviceType`.
    let kind = match args.kind.as_u64().ok_or_else(|| lacks("Device Type"))? {
        0 => "cpu",
        1 => "cuda",
        6 => "hip",
        12 => "xpu",
        13 => "mps",
        _ => "other",
    };
    let address = address.ok_or_else(|| lacks("Addr"))?;
    Ok(Change {
        time: time(&event.ts).ok_or_else(|| lacks("ts"))?,
        order,
        thread,
        device: (kind, args.index.as_u64().filter(|_| kind != "cpu")),
        entry: Entry { action, address, size: bytes.unsigned_abs(), ..Entry::default() },
        allocated: args.allocated.as_u64(),
        reserved: args.reserved.as_u64(),
    })
}

impl<'de> DeserializeSeed<'de> for &mut Profile<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Profile<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of trace events")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            if key == "traceEvents" {
                map.next_value_seed(&mut *self)?;
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<(), A::Error> {
        while let Some(event) = events.next_element()? {
            self.add(event).map_err(de::Error::custom)?;
        }
        Ok(())
    }
}

/// Bounds nesting and the size of one event, which the JSON parser does not do for what it skips.
struct Bounded<R> {
    input: R,
    depth: usize,
    /// Bytes since an event, or anything as shallow, last ended.
    run: usize,
    in_string: bool,
    escaped: bool,
}

impl<R: Read> Read for Bounded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        for &byte in &buffer[..count] {
            self.run += 1;
            match byte {
                _ if self.escaped => self.escaped = false,
                b'"' => self.in_string = !self.in_string,
                _ if self.in_string => self.escaped = byte == b'\\',
                b'[' | b'{' if self.depth == MAX_NESTING => {
                    return Err(io::Error::other(
                        "the JSON passes the limit of 128 levels of nesting",
                    ));
                }
                b'[' | b'{' => self.depth += 1,
                b']' | b'}' => {
                    self.depth = self.depth.saturating_sub(1);
                    if self.depth <= 2 {
                        self.run = 0;
                    }
                }
                _ => {}
            }
        }
        if self.run > MAX_EVENT_BYTES {
            return Err(io::Error::other("the JSON passes the limit of 16 MiB for one event"));
        }
        Ok(count)
    }
}
