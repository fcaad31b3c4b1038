//! Lays the measurements out as Markdown tables.

use super::replay::Run;
use super::{Row, Side, geometric_mean, mean};

type Pick<T> = fn(&Row) -> Option<&T>;

/// Every allocator that ran with no limit.
const RUNS: [(&str, Pick<Run>); 4] = [
    ("millpond", |row| Some(&row.ours.run)),
    ("millpond, fixed regions", |row| Some(&row.ours_fixed)),
    ("PyTorch", |row| Some(&row.peer.as_ref()?.default.run)),
    ("PyTorch, expandable", |row| Some(&row.peer.as_ref()?.expandable.run)),
];

/// Every allocator that also ran under a limit.
const SIDES: [(&str, Pick<Side>); 3] = [
    ("millpond", |row| Some(&row.ours)),
    ("PyTorch", |row| Some(&row.peer.as_ref()?.default)),
    ("PyTorch, expandable", |row| Some(&row.peer.as_ref()?.expandable)),
];

pub(super) fn tables(rows: &[Row], rounds: u32) -> String {
    [waste(rows), fits(rows), device_calls(rows), time(rows, rounds)].concat()
}

fn waste(rows: &[Row]) -> String {
    let mut table = Table::new(rows, Some("mean"));
    let gib = |row: &Row| row.ours.run.peak_live as f64 / f64::from(1 << 30);
    table.column("peak live", |row| Some(format!("{:.2} GiB", gib(row))), None);
    for (name, pick) in RUNS {
        let waste = |row: &Row| pick(row).map(Run::waste);
        let show = |waste| format!("{waste:.1}%");
        table.column(name, |row| waste(row).map(show), mean(rows, waste).map(show));
    }
    table.render("Waste: peak reserved over peak live")
}

fn fits(rows: &[Row]) -> String {
    let mut table = Table::new(rows, Some("finished"));
    for (name, pick) in SIDES {
        let count = rows.iter().filter_map(pick).filter(|side| side.fits).count();
        let total = format!("{count} of {}", rows.len());
        table.column(name, |row| Some(yes_or_no(pick(row)?.fits)), Some(total));
    }
    table.render("Finishes in 1.01 x peak live")
}

fn device_calls(rows: &[Row]) -> String {
    let mut table = Table::new(rows, None);
    table.column("steps repeat", |row| Some(yes_or_no(row.steps_repeat)), None);
    for (name, pick) in RUNS {
        let calls = |run: &Run| match run.steady_device_calls {
            Some(steady) => format!("{} ({steady})", run.device_calls),
            None => run.device_calls.to_string(),
        };
        table.column(name, |row| pick(row).map(calls), None);
    }
    table.render("Device calls (and steady ones, in the last quarter of the steps)")
}

fn time(rows: &[Row], rounds: u32) -> String {
    let mut table = Table::new(rows, Some("geometric mean"));
    for (name, pick) in RUNS {
        let ns = |row: &Row| Some(pick(row)?.ns_per_event);
        let show = |ns| format!("{ns:.1}");
        table.column(name, |row| ns(row).map(show), geometric_mean(rows, ns).map(show));
    }
    let show = |times| format!("{times:.1}x");
    let overall = geometric_mean(rows, Row::speed_up).map(show);
    table.column("speed-up over the faster mode", |row| row.speed_up().map(show), overall);
    table.render(&format!("Nanoseconds per event, best of {rounds}"))
}

fn yes_or_no(answer: bool) -> String {
    if answer { "yes" } else { "no" }.to_owned()
}

/// A heading, a line for each trace and perhaps a closing line, built a column at a time.
struct Table<'a> {
    rows: &'a [Row],
    lines: Vec<Vec<String>>,
}

impl<'a> Table<'a> {
    fn new(rows: &'a [Row], closing: Option<&str>) -> Self {
        let names = ["trace"].into_iter().chain(rows.iter().map(|row| &*row.trace)).chain(closing);
        Self { rows, lines: names.map(|name| vec![name.to_owned()]).collect() }
    }

    /// Adds a column, unless its figure was not measured.
    fn column(&mut self, name: &str, cell: impl Fn(&Row) -> Option<String>, last: Option<String>) {
        let Some(cells) = self.rows.iter().map(cell).collect::<Option<Vec<_>>>() else { return };
        let cells = [name.to_owned()].into_iter().chain(cells).chain([last.unwrap_or_default()]);
        for (line, cell) in self.lines.iter_mut().zip(cells) {
            line.push(cell);
        }
    }

    /// Padded, so that it reads well in a terminal too.
    fn render(mut self, title: &str) -> String {
        let width = |column: usize| self.lines.iter().map(|line| line[column].len()).max();
        let widths: Vec<usize> = (0..self.lines[0].len()).filter_map(width).collect();
        let mut rule: Vec<String> =
            widths.iter().map(|width| "-".repeat(width - 1) + ":").collect();
        rule[0] = "-".repeat(widths[0]);
        self.lines.insert(1, rule);

        let mut text = format!("### {title}\n\n");
        for line in &self.lines {
            text += &format!("| {:<1$} |", line[0], widths[0]);
            for (cell, width) in line.iter().zip(&widths).skip(1) {
                text += &format!(" {cell:>width$} |");
            }
            text += "\n";
        }
        text + "\n"
    }
}
