//! Aligned columns for the terminal.

use std::fmt;

/// A header and rows. The first `text_columns` are flush left, and the rest, numbers, flush right.
#[derive(Debug)]
pub(crate) struct Table {
    rows: Vec<Vec<String>>,
    text_columns: usize,
}

impl Table {
    pub(crate) fn new(header: &[&str], text_columns: usize) -> Self {
        Self { rows: vec![header.iter().map(|&name| name.to_owned()).collect()], text_columns }
    }

    pub(crate) fn push(&mut self, row: Vec<String>) {
        self.rows.push(row);
    }

    fn width(&self, column: usize) -> usize {
        let cells = self.rows.iter().filter_map(|row| row.get(column));
        cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pad = |(column, cell): (usize, &String)| match self.width(column) {
            width if column < self.text_columns => format!("{cell:<width$}"),
            width => format!("{cell:>width$}"),
        };
        let line = |row: &Vec<String>| {
            row.iter().enumerate().map(pad).collect::<Vec<_>>().join("  ").trim_end().to_owned()
        };
        f.write_str(&self.rows.iter().map(line).collect::<Vec<_>>().join("\n"))
    }
}

/// A count with its thousands marked: `34,120`.
pub(crate) fn count(value: u64) -> String {
    indicatif::HumanCount(value).to_string()
}
