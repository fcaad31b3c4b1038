//! Turns the rows of a CSV file into events.

use std::collections::HashMap;

use super::table::{Cells, Table};
use super::{COLUMNS, LOST, START, cell, cut, formula};
use crate::error::Fault;
use crate::input::budget::{Budget, Room};
use crate::{Demand, Event, Trace, TraceBuilder};

pub(super) fn read(mut table: Table<'_>, budget: &Budget) -> Result<Trace, Fault> {
    let [op, id, size, stream, label, align, long_lived, stack_id, stack] =
        COLUMNS.map(|name| table.column(name));
    let columns = Columns {
        op: op?,
        id: id?,
        size: size?,
        stream: stream?,
        label: label?,
        align: align?,
        long_lived: long_lived?,
        stack_id: stack_id?,
        stack: stack?,
    };
    let mut stacks = HashMap::new();
    let mut builder = TraceBuilder::new();
    let (mut warning, mut lost, mut earlier) = (None, false, 0);
    while let Some(row) = table.next_row()? {
        if columns.may_be_cut(&row, builder.streams()) {
            warning = Some(cut::warning(row.line));
            continue;
        }
        let [label, stack] =
            [columns.label, columns.stack].map(|at| (at, row.text(at, columns.size)));
        let [label, stack] = [&label, &stack]
            .map(|(at, text)| formula::unescape(text, row.raw(*at).ends_with(b" ")));
        let at_row = |cause| Fault::at(row.line, cause);
        let stack = match cell::number("stack_id", row.get(columns.stack_id)).map_err(at_row)? {
            None => &*stack,
            Some(id) => {
                if !stack.is_empty() {
                    budget.keep(64 + stack.len())?;
                    stacks.make_room(1)?;
                    stacks.insert(id, stack.into_owned());
                }
                let unknown = || at_row(format!("no row so far has the stack of stack_id {id}"));
                let stack = stacks.get(&id).ok_or_else(unknown)?;
                // It is looked up by its text.
                budget.work(stack.len() / 64);
                stack
            }
        };
        let stack = &stack[..stack.floor_char_boundary(Trace::MAX_STACK_BYTES)];
        let Some(event) = columns.event(&row, &label, stack).map_err(at_row)? else {
            budget.work(64);
            if cell::bare(row.get(columns.op)).eq_ignore_ascii_case(LOST.as_bytes()) {
                lost = true;
            } else {
                earlier = builder.event_count();
            }
            continue;
        };
        let before = builder.bytes();
        builder.push_line(row.line, event).map_err(|cause| Fault::at(row.line, cause))?;
        budget.keep(builder.bytes() - before).map_err(|cause| Fault::at(row.line, cause))?;
    }
    let mut trace = builder.finish();
    trace.start_after(earlier);
    trace.warnings.extend(warning);
    if lost {
        trace.mark_lost();
    }
    Ok(trace)
}

/// Where this file keeps each column.
struct Columns {
    op: Option<usize>,
    id: Option<usize>,
    size: Option<usize>,
    stream: Option<usize>,
    label: Option<usize>,
    align: Option<usize>,
    long_lived: Option<usize>,
    stack_id: Option<usize>,
    stack: Option<usize>,
}

impl Columns {
    /// Whether the file stops in this row at a place where more text could change a number.
    fn may_be_cut(&self, row: &Cells<'_>, streams: &[u64]) -> bool {
        let is = |ops: &[&str]| {
            let op = cell::bare(row.get(self.op));
            ops.iter().any(|name| op.eq_ignore_ascii_case(name.as_bytes()))
        };
        row.is_short() && !is(&["step", "trim", LOST, START])
            || row.stops_in(self.id) && is(&["alloc", "free", "use"])
            || row.stops_in(self.size) && is(&["alloc", "fail", "limit"])
            || row.stops_in(self.stack_id) && !row.get(self.stack_id).is_empty()
            || row.stops_in(self.align) && !row.get(self.align).is_empty()
            || row.stops_in(self.stream)
                && is(&["alloc", "fail", "use", "sync"])
                && (is(&["use"]) && row.get(self.stream).is_empty()
                    || !cut::is_whole_stream(row.get(self.stream), streams.iter().copied()))
    }

    /// `None` for a `lost` or `start` row.
    fn event<'a>(
        &self,
        row: &Cells<'_>,
        label: &'a str,
        stack: &'a str,
    ) -> Result<Option<Event<'a>>, String> {
        let op = cell::bare(row.get(self.op));
        let is = |name: &str| op.eq_ignore_ascii_case(name.as_bytes());
        let optional = |name, column| cell::number(name, row.get(column));
        let required = |name, column| {
            optional(name, column)?
                .ok_or_else(|| format!("the {name} is missing from this {} row", cell::quoted(op)))
        };
        let demand = || -> Result<_, String> {
            Ok(Demand {
                size: required("size", self.size)?,
                stream: optional("stream", self.stream)?.unwrap_or(0),
                align: optional("align", self.align)?.filter(|&align| align != 0),
                label: Some(label).filter(|label| !label.is_empty()),
                stack: Some(stack).filter(|stack| !stack.is_empty()),
                long_lived: cell::flag("long_lived", row.get(self.long_lived))?,
            })
        };
        Ok(Some(if is("alloc") {
            Event::Alloc { id: required("id", self.id)?, demand: demand()? }
        } else if is("free") {
            Event::Free { id: required("id", self.id)? }
        } else if is("use") {
            Event::Use { id: required("id", self.id)?, stream: required("stream", self.stream)? }
        } else if is("step") {
            Event::Step
        } else if is("limit") {
            let bytes = optional("size", self.size)?;
            if bytes.is_none() && optional("id", self.id)?.is_some() {
                return Err("a limit's bytes belong in the size column, not under id".to_owned());
            }
            Event::Limit(bytes)
        } else if is("fail") {
            Event::Fail(demand()?)
        } else if is("trim") {
            Event::Trim
        } else if is("sync") {
            let stream = optional("stream", self.stream)?;
            if stream.is_none()
                && optional("id", self.id)?.or(optional("size", self.size)?).is_some()
            {
                return Err("a sync's stream belongs in the stream column".to_owned());
            }
            Event::Sync(stream)
        } else if is(LOST) || is(START) {
            return Ok(None);
        } else {
            let op = cell::quoted(op);
            return Err(format!(
                "unknown op {op}: expected alloc, free, use, step, limit, fail, trim, sync, start or lost"
            ));
        }))
    }
}
