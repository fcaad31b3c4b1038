//! Writes events as CSV, one at a time or a whole trace.

use std::collections::HashMap;
use std::io::{self, Write};
use std::iter;

use super::{COLUMNS, LOST, START, formula};
use crate::{Demand, Event, Trace};

/// The columns before `label`, which every trace has.
const PLAIN_COLUMNS: usize = 4;
/// The columns before those of stacks.
const LABEL_COLUMNS: usize = 7;

/// Writes a trace as its events happen, without keeping them.
#[derive(Debug)]
pub(crate) struct CsvWriter<W: Write> {
    csv: csv::Writer<W>,
    columns: usize,
    /// The id of each stack that has been spelled.
    stacks: HashMap<Box<str>, usize>,
}

impl<W: Write> CsvWriter<W> {
    /// Starts a trace that has a column for all that a request can say.
    pub(crate) fn new(output: W) -> io::Result<Self> {
        Self::with_columns(output, LABEL_COLUMNS)
    }

    fn with_columns(output: W, columns: usize) -> io::Result<Self> {
        let mut csv = csv::Writer::from_writer(output);
        csv.write_record(&COLUMNS[..columns])?;
        Ok(Self { csv, columns, stacks: HashMap::new() })
    }

    pub(crate) fn write(&mut self, event: Event<'_>) -> io::Result<()> {
        let none = Demand::new(0);
        let (op, id, size, stream, demand) = match event {
            Event::Alloc { id, demand } => {
                ("alloc", Some(id), Some(demand.size), Some(demand.stream), demand)
            }
            Event::Free { id } => ("free", Some(id), None, None, none),
            Event::Use { id, stream } => ("use", Some(id), None, Some(stream), none),
            Event::Step => ("step", None, None, None, none),
            Event::Limit(bytes) => ("limit", None, bytes, None, none),
            Event::Fail(demand) => ("fail", None, Some(demand.size), Some(demand.stream), demand),
            Event::Trim => ("trim", None, None, None, none),
            Event::Sync(stream) => ("sync", None, None, stream, none),
        };
        if self.columns == PLAIN_COLUMNS {
            self.csv.serialize((op, id, size, stream))?;
        } else {
            let long_lived = demand.long_lived.then_some(1);
            let label = demand.label.map(formula::escape);
            let row = (op, id, size, stream, label.as_deref(), demand.align, long_lived);
            if self.columns == LABEL_COLUMNS {
                self.csv.serialize(row)?;
            } else {
                let new = demand.stack.filter(|&stack| !self.stacks.contains_key(stack));
                let next = self.stacks.len();
                self.stacks.extend(new.map(|stack| (stack.into(), next)));
                let id = demand.stack.and_then(|stack| self.stacks.get(stack));
                self.csv.serialize((row, id, new.map(formula::escape).as_deref()))?;
            }
        }
        Ok(())
    }

    fn mark(&mut self, op: &str) -> io::Result<()> {
        Ok(self.csv.write_record([op].into_iter().chain(iter::repeat_n("", self.columns - 1)))?)
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        self.csv.flush()
    }
}

impl Trace {
    /// Writes the trace as CSV, with the optional columns only if it uses any.
    ///
    /// # Errors
    ///
    /// If `output` fails.
    pub fn write_csv(&self, output: impl Write) -> io::Result<()> {
        let plain =
            self.styles.iter().all(|s| s.label.is_none() && s.align.is_none() && !s.long_lived);
        let columns = match self.styles.iter().any(|style| style.stack.is_some()) {
            true => COLUMNS.len(),
            false if plain => PLAIN_COLUMNS,
            false => LABEL_COLUMNS,
        };
        let mut writer = CsvWriter::with_columns(output, columns)?;
        let mut earlier = self.recorded.earlier;
        for (event, row) in self.events().zip(&self.rows) {
            writer.write(event)?;
            if earlier == 1 && row.op.is_event() {
                writer.mark(START)?;
            }
            earlier = earlier.saturating_sub(row.op.is_event().into());
        }
        if self.lost {
            writer.mark(LOST)?;
        }
        writer.flush()
    }
}
