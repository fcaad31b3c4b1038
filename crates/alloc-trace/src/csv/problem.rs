//! A packing problem as CSV, in MiniMalloc's columns, and the same table written back with offsets.

use std::borrow::Cow;
use std::io::{self, Read, Write};
use std::ops::Range;

use super::table::{Cells, Table};
use super::{cell, formula};
use crate::ReadError;
use crate::error::Fault;
use crate::input::budget::{Budget, Room};
use crate::input::unpack;

const MAX_BUFFERS: usize = 10_000_000;
/// Ends a stored cell. UTF-8 never has this byte.
const CELL_END: u8 = 0xff;
/// Pairs of columns that mark the header of a problem, even of one that lacks a third.
const MARKS: [[&str; 2]; 5] = [
    ["lower", "size"],
    ["start", "size"],
    ["begin", "size"],
    ["upper", "size"],
    ["lower", "upper"],
];

/// One row of a [`PackingProblem`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lifetime {
    /// When the buffer is live. The end is not included.
    pub live: Range<u64>,
    /// Its size in bytes.
    pub size: u64,
    /// What its offset must be a multiple of.
    pub align: u64,
}

/// Buffers with known lifetimes, from CSV with the header `id,lower,upper,size`.
#[derive(Clone, Debug)]
pub struct PackingProblem {
    lifetimes: Vec<Lifetime>,
    /// Each column's name, and whether it has a name or a value, without which it is left out.
    columns: Vec<(String, bool)>,
    /// Every cell of every row, as it is written back.
    cells: Vec<u8>,
}

impl PackingProblem {
    /// Whether a file that starts with `head` is a packing problem, rather than a trace.
    pub fn recognises(head: &[u8]) -> bool {
        marks_in(head).is_some()
    }

    /// Reads a problem, plain or gzipped, as tolerantly as a trace. Errors call it `name`.
    ///
    /// # Errors
    ///
    /// If the input cannot be read, is malformed or passes a limit.
    pub fn read(input: impl Read, name: &str) -> Result<Self, ReadError> {
        Self::read_within(input, &Budget::new()).map_err(|fault| fault.in_file(name))
    }

    pub(crate) fn read_within(mut input: impl Read, budget: &Budget) -> Result<Self, Fault> {
        let mut head = Vec::new();
        input.by_ref().take(1 << 20).read_to_end(&mut head)?;
        let marks = marks_in(&head).unwrap_or(MARKS[0]);
        let text = unpack(head.as_slice().chain(input), budget)?;
        Self::from_table(Table::open(text, budget, &[&marks])?.1, budget)
    }

    /// Its buffers, in the order of the file.
    pub fn lifetimes(&self) -> &[Lifetime] {
        &self.lifetimes
    }

    /// Writes the table back as plain CSV, with an `offset` column in place of any that it had.
    /// Text that a spreadsheet would run as a formula gets a `'` in front.
    ///
    /// # Errors
    ///
    /// If there is not one offset for each buffer, or `output` fails.
    pub fn write(&self, offsets: &[u64], output: impl Write) -> io::Result<()> {
        if offsets.len() != self.lifetimes.len() {
            return Err(io::Error::other("there must be one offset for each buffer"));
        }
        let mut writer = csv::Writer::from_writer(output);
        let names = self.columns.iter().filter(|(_, used)| *used).map(|(name, _)| name.as_str());
        writer.write_record(names.chain(["offset"]))?;
        let mut cells = self.cells.split(|&byte| byte == CELL_END);
        for offset in offsets {
            for (_, cell) in self.columns.iter().zip(&mut cells).filter(|((_, used), _)| *used) {
                writer.write_field(cell)?;
            }
            writer.write_record([offset.to_string()])?;
        }
        writer.flush()
    }

    fn from_table(mut table: Table<'_>, budget: &Budget) -> Result<Self, Fault> {
        let columns = Columns::find(&table)?;
        let names = table.names().to_vec();
        let kept: Vec<usize> = (0..names.len()).filter(|&at| names[at] != "offset").collect();
        let header =
            kept.iter().map(|&at| (formula::guard(&names[at]).into(), !names[at].is_empty()));
        let mut problem =
            Self { lifetimes: Vec::new(), columns: header.collect(), cells: Vec::new() };
        while let Some(row) = table.next_row()? {
            if problem.lifetimes.len() == MAX_BUFFERS {
                return Err(Fault::at(row.line, format!("more than {MAX_BUFFERS} buffers")));
            }
            let lifetime = columns.lifetime(&row, &names);
            let lifetime = lifetime.map_err(|cause| Fault::at(row.line, cause))?;
            let cells: Vec<_> = kept.iter().map(|&column| columns.plain(&row, column)).collect();
            problem.push(lifetime, &cells, budget).map_err(|cause| Fault::at(row.line, cause))?;
        }
        Ok(problem)
    }

    fn push(
        &mut self,
        lifetime: Lifetime,
        cells: &[Cow<'_, str>],
        budget: &Budget,
    ) -> io::Result<()> {
        // Split on another separator, the line is one cell that starts with its first number's sign.
        let mut may_start_call = cells.iter().any(|cell| cell.contains(['(', '|']));
        for (cell, (_, used)) in cells.iter().zip(&mut self.columns) {
            let is_safe =
                !cell.contains(formula::SIGNS) || !may_start_call && formula::is_number(cell);
            let cell = if is_safe { Cow::from(&**cell) } else { formula::guard(cell) };
            *used |= !cell.is_empty();
            may_start_call &= cell.is_empty();
            // An empty cell counts too, or short rows under a wide header would run on.
            budget.keep(cell.len() + 8)?;
            self.cells.make_room(cell.len() + 1)?;
            self.cells.extend_from_slice(cell.as_bytes());
            self.cells.push(CELL_END);
        }
        budget.push(&mut self.lifetimes, lifetime)
    }
}

fn marks_in(head: &[u8]) -> Option<[&'static str; 2]> {
    MARKS.into_iter().find(|marks| {
        let budget = &Budget::new();
        let text = unpack(head, budget).ok();
        let table = text.and_then(|text| Table::open(text, budget, &[marks]).ok());
        table.is_some_and(|(_, table)| matches!(table.column("op"), Ok(None)))
    })
}

/// Where this file keeps each column.
struct Columns {
    id: Option<usize>,
    lower: usize,
    upper: usize,
    /// A column named `end` holds the last moment of a life, and `upper` the one after.
    inclusive: bool,
    size: usize,
    align: Option<usize>,
}

impl Columns {
    fn find(table: &Table<'_>) -> Result<Self, Fault> {
        let optional = |names: &[&str]| {
            let mut found = None;
            for name in names {
                found = found.or(table.column(name)?);
            }
            Ok::<_, Fault>(found)
        };
        let required = |names: &[&str]| {
            optional(names)?.ok_or_else(|| {
                let name = names[0];
                Fault::anywhere(format!(
                    "the header has no `{name}` column; a packing problem needs lower, upper, size"
                ))
            })
        };
        Ok(Self {
            id: optional(&["id"])?,
            lower: required(&["lower", "start", "begin"])?,
            upper: required(&["upper", "end"])?,
            inclusive: table.column("upper")?.is_none(),
            size: required(&["size"])?,
            align: optional(&["alignment", "align"])?,
        })
    }

    fn lifetime(&self, row: &Cells<'_>, names: &[String]) -> Result<Lifetime, String> {
        if row.is_short()
            && [self.lower, self.upper, self.size].iter().any(|&at| row.stops_in(Some(at)))
        {
            return Err("the file is cut off in the middle of this row".to_owned());
        }
        // A spreadsheet's row of sums would pass for one more buffer.
        if cell::bare(row.get(self.id)).eq_ignore_ascii_case(b"total") {
            return Err("this looks like a row of totals; remove it, or change its id".to_owned());
        }
        let required = |column: usize| {
            let name = &names[column];
            cell::number(name, row.get(Some(column)))?
                .ok_or_else(|| format!("`{name}` is missing from this row"))
        };
        let (lower, written) = (required(self.lower)?, required(self.upper)?);
        if written < lower {
            return Err(format!("the buffer ends at {written}, before it starts at {lower}"));
        }
        let upper = written.checked_add(self.inclusive.into()).ok_or("`end` is too large")?;
        let align = cell::number("alignment", row.get(self.align))?.unwrap_or(1).max(1);
        Ok(Lifetime { live: lower..upper, size: required(self.size)?, align })
    }

    /// A cell to write back, with our own numbers in the spelling that every tool reads.
    fn plain<'a>(&self, row: &'a Cells<'_>, column: usize) -> Cow<'a, str> {
        let content = row.get(Some(column));
        let ours =
            [self.lower, self.upper, self.size].contains(&column) || self.align == Some(column);
        match ours.then(|| cell::number("", content)) {
            Some(Ok(number)) => number.map_or("".into(), |number| number.to_string().into()),
            _ => row.text(Some(column), Some(self.size)),
        }
    }
}
