//! Reads the Chrome-trace JSON of `torch.profiler` as a stream, keeping only what bears on memory.

use std::collections::HashMap;
use std::fmt;
use std::io::{self, Read};
use std::rc::Rc;

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::frames::{self, Rank};
use super::scalar::Scalar;
use super::{OPTIMIZER_STEP, STEP, json};
use crate::Trace;
use crate::error::Fault;
use crate::history::{Action, DeviceName, Devices, Entry, Labels, Site, Wanted, clip};
use crate::input::budget::{Budget, Room};

/// Python stops at this depth too.
const MAX_FRAMES: usize = 1000;

pub(crate) fn read(
    input: impl Read,
    budget: &Budget,
    wanted: Wanted<'_>,
) -> Result<Vec<Trace>, Fault> {
    let mut profile = Profile {
        budget,
        changes: Vec::new(),
        calls: HashMap::new(),
        step_ends: Vec::new(),
        optimizer_ends: Vec::new(),
        labels: Labels::default(),
    };
    let mut parser = json::parser(input, 2);
    (&mut profile).deserialize(&mut parser).and_then(|()| parser.end()).map_err(json::fault)?;
    if profile.changes.is_empty() {
        return Err(Fault::anywhere(
            "the JSON has no `[memory]` events; run torch.profiler with profile_memory=True",
        ));
    }
    profile.into_devices()?.into_traces(wanted, budget)
}

/// Any event. Other tools' events may put anything in these fields, so types are checked late.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "a trace event")]
struct RawEvent {
    name: Scalar,
    cat: Scalar,
    ph: Scalar,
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
    frame: Rc<str>,
    /// Of the frame that tells most, among this one and those around it.
    rank: Rank,
    label: Rc<str>,
    /// Once it has allocated.
    site: Option<Rc<Site>>,
}

/// One thread's calls: those yet to start, latest first, and those under way.
#[derive(Default)]
struct Calls {
    waiting: Vec<Call>,
    open: Vec<Call>,
}

impl Calls {
    /// The stack at `now`, which never goes back.
    fn site_at(
        &mut self,
        now: f64,
        labels: &mut Labels,
        budget: &Budget,
    ) -> io::Result<Option<Rc<Site>>> {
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
        let Some(call) = self.open.last() else { return Ok(None) };
        if call.site.is_some() {
            return Ok(call.site.clone());
        }
        let stack = frames::join(self.open.iter().rev().take(MAX_FRAMES).map(|call| &*call.frame));
        let site = labels.site(Some(Rc::clone(&call.label)), &stack, budget)?;
        budget.keep(stack.len() / 64)?;
        if let Some(call) = self.open.last_mut() {
            call.site.clone_from(&site);
        }
        Ok(site)
    }
}

struct Profile<'a> {
    budget: &'a Budget,
    changes: Vec<Change>,
    calls: HashMap<Thread, Calls>,
    step_ends: Vec<f64>,
    /// They stand in for steps in a profile that marks none.
    optimizer_ends: Vec<f64>,
    labels: Labels,
}

impl Profile<'_> {
    fn add(&mut self, event: RawEvent) -> io::Result<()> {
        // Even an empty event takes time.
        self.budget.work(64);
        let (name, category) =
            (event.name.as_str().unwrap_or("").trim(), event.cat.as_str().map(str::trim));
        let thread = (event.pid.whole(), event.tid.whole());
        if name == "[memory]" || name == "[OutOfMemory]" {
            let change = change(&event, thread, self.changes.len(), name != "[memory]");
            return self.budget.push(&mut self.changes, change.map_err(io::Error::other)?);
        }
        let (start, length) = (time(&event.ts), time(&event.dur));
        // The GPU's timeline repeats the annotations.
        if (name.starts_with(STEP) || name.starts_with(OPTIMIZER_STEP))
            && category != Some("gpu_user_annotation")
        {
            // With no time, it stands where the file has it.
            let place = self.changes.last().map_or(f64::MIN, |change| change.time);
            let end = start.map_or(place, |start| start + length.unwrap_or(0.0));
            let begins = event.ph.as_str() == Some("B");
            let ends =
                if name.starts_with(STEP) { &mut self.step_ends } else { &mut self.optimizer_ends };
            return if begins { Ok(()) } else { self.budget.push(ends, end) };
        }
        let (Some(start), Some(length)) = (start, length) else { return Ok(()) };
        let python = name.rsplit_once("): ").and_then(|(place, function)| {
            let (path, line) = place.rsplit_once('(')?;
            frames::describe(path, line.parse().ok()?, function)
        });
        let (rank, label) = match (category, python) {
            (Some("python_function"), Some((rank, frame))) => (rank.min(Rank::Program), frame),
            (Some("cpu_op"), _) => match name.strip_prefix("autograd::engine::evaluate_function: ")
            {
                // On the CPU the backward pass runs inside one line of the program.
                Some(node) => (Rank::Program, node.to_owned()),
                None => (Rank::Operator, name.to_owned()),
            },
            _ => return Ok(()),
        };
        let label = self.labels.share(clip(&label), self.budget)?;
        if !self.calls.contains_key(&thread) {
            self.budget.keep(size_of::<(Thread, Calls, [Call; 4])>())?;
            self.calls.make_room(1)?;
        }
        let waiting = &mut self.calls.entry(thread).or_default().waiting;
        let (end, order, frame) = (start + length, waiting.len(), Rc::clone(&label));
        let call = Call { start, end, order, frame, rank, label, site: None };
        self.budget.push(waiting, call)
    }

    fn into_devices(mut self) -> Result<Devices, Fault> {
        self.changes.sort_unstable_by(|a, b| a.time.total_cmp(&b.time).then(a.order.cmp(&b.order)));
        if self.step_ends.is_empty() {
            self.step_ends = self.optimizer_ends;
        }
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
            if history.len() == 0 {
                history.bytes_at_start = allocated.map_or(0, |after| match entry.action {
                    Action::Alloc => after.saturating_sub(entry.size),
                    Action::Free | Action::FreeOnStream => after.saturating_add(entry.size),
                    Action::Fail | Action::Trim => after,
                });
            }
            if let Some(calls) =
                self.calls.get_mut(&thread).filter(|_| entry.action != Action::Free)
            {
                entry.site = calls.site_at(time, &mut self.labels, self.budget)?;
            }
            entry.step = self.step_ends.partition_point(|&end| end < time);
            if let Some(now) = reserved {
                let before = last_reserved.insert(device, now).unwrap_or(now);
                if now < before {
                    history.release(entry.step, self.budget)?;
                }
                history.reserved.at_end = now;
                let by = i128::from(now) - i128::from(before);
                history.reserved.change(history.len(), by, self.budget)?;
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
    let bytes = args.bytes.whole::<i64>().ok_or_else(|| lacks("Bytes"))?;
    let address = args.address.whole().or(args.address.whole().map(i64::cast_unsigned));
    let (action, address) = match bytes {
        _ if failed => (Action::Fail, Some(0)),
        ..0 => (Action::Free, address),
        _ => (Action::Alloc, address),
    };
    // The numbers of `c10::DeviceType`.
    let kind = match args.kind.whole::<u64>().ok_or_else(|| lacks("Device Type"))? {
        0 => "cpu",
        1 => "cuda",
        6 => "hip",
        12 => "xpu",
        13 => "mps",
        _ => "other",
    };
    let address = address.ok_or_else(|| {
        let cure = ", so frees cannot be matched to allocations. PyTorch writes it from 1.10 on: \
                    record again with a later one, or take a memory snapshot";
        lacks("Addr") + if args.address.is_null() { cure } else { "" }
    })?;
    Ok(Change {
        time: time(&event.ts).ok_or_else(|| lacks("ts"))?,
        order,
        thread,
        device: (kind, args.index.whole::<u64>().filter(|_| kind != "cpu")),
        entry: Entry { action, address, size: bytes.unsigned_abs(), ..Entry::default() },
        allocated: args.allocated.whole::<u64>(),
        reserved: args.reserved.whole::<u64>(),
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
