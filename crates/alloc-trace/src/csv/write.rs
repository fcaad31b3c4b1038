//! Writes events as CSV, one at a time or a whole trace.

use std::io::{self, Write};
use std::iter;

use super::{COLUMNS, LOST, formula};
use crate::{Demand, Event, Trace};

/// The columns before `label`, which every trace has.
const PLAIN_COLUMNS: usize = 4;

/// Writes a trace as its events happen, without keeping them.
#[derive(Debug)]
pub(crate) struct CsvWriter<W: Write> {
    csv: csv::Writer<W>,
    columns: usize,
}

impl<W: Write> CsvWriter<W> {
    /// Starts a trace that has every optional column.
    pub(crate) fn new(output: W) -> io::Result<Self> {
        Self::with_columns(output, COLUMNS.len())
    }

    fn with_columns(output: W, columns: usize) -> io::Result<Self> {
        let mut csv = csv::Writer::from_writer(output);
        csv.write_record(&COLUMNS[..columns])?;
        Ok(Self { csv, columns })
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
            self.csv.serialize((
                op,
                id,
                size,
                stream,
                label.as_deref(),
                demand.align,
                long_lived,
            ))?;
        }
        Ok(())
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
        let columns = if plain { PLAIN_COLUMNS } else { COLUMNS.len() };
        let mut writer = CsvWriter::with_columns(output, columns)?;
        self.events().try_for_each(|event| writer.write(event))?;
        if self.lost {
            writer.csv.write_record([LOST].into_iter().chain(iter::repeat_n("", columns - 1)))?;
        }
        writer.flush()
    }
}
