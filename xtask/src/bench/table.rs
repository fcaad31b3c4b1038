//! Lays figures and targets out as Markdown tables.

/// A heading and a line for each item, built a column at a time.
pub(super) struct Table<'a, T> {
    items: &'a [T],
    /// The heading, the items, and the closing line if there is one.
    lines: Vec<Vec<String>>,
}

impl<'a, T> Table<'a, T> {
    pub(super) fn new(corner: &str, items: &'a [T], name: impl Fn(&T) -> &str) -> Self {
        let names = [corner].into_iter().chain(items.iter().map(name));
        Self { items, lines: names.map(|name| vec![name.to_owned()]).collect() }
    }

    /// Adds a line for totals. Call it before adding columns.
    pub(super) fn closing(mut self, name: &str) -> Self {
        self.lines.push(vec![name.to_owned()]);
        self
    }

    /// Adds a column, unless none of it was measured.
    pub(super) fn column(&mut self, name: &str, cell: impl Fn(&T) -> Option<String>) {
        self.totalled(name, cell, None);
    }

    /// The same, with a cell for the closing line.
    pub(super) fn totalled(
        &mut self,
        name: &str,
        cell: impl Fn(&T) -> Option<String>,
        total: Option<String>,
    ) {
        let cells: Vec<_> = self.items.iter().map(cell).collect();
        if cells.iter().any(Option::is_some) {
            let cells = [Some(name.to_owned())].into_iter().chain(cells).chain([total]);
            for (line, cell) in self.lines.iter_mut().zip(cells) {
                line.push(cell.unwrap_or_default());
            }
        }
    }

    /// Nothing at all, if it has no figures.
    pub(super) fn render(self, title: &str) -> String {
        if self.lines[0].len() > 1 { render(title, self.lines, true) } else { String::new() }
    }
}

/// Padded, so that it reads well in a terminal too.
fn render(title: &str, mut lines: Vec<Vec<String>>, figures: bool) -> String {
    let width = |column: usize| lines.iter().map(|line| line[column].len().max(2)).max();
    let widths: Vec<usize> = (0..lines[0].len()).filter_map(width).collect();
    let on_right = |column| figures && column > 0;
    let rule = |(column, width)| format!("{:->width$}", if on_right(column) { ":" } else { "" });
    lines.insert(1, widths.iter().copied().enumerate().map(rule).collect());

    let mut text = format!("### {title}\n\n");
    for line in &lines {
        for (column, (cell, width)) in line.iter().zip(&widths).enumerate() {
            text += &match on_right(column) {
                true => format!("| {cell:>width$} "),
                false => format!("| {cell:<width$} "),
            };
        }
        text += "|\n";
    }
    text + "\n"
}

/// What is aimed at, and, if its figures were measured, whether it is met and what they are.
pub(super) type Target = (String, Option<(bool, String)>);

pub(super) fn targets(title: &str, targets: Vec<Target>) -> String {
    let mut lines = vec![["target", "result", "measured"].map(String::from).to_vec()];
    for (target, verdict) in targets {
        let (result, measured) = match verdict {
            Some((met, measured)) => (if met { "met" } else { "MISSED" }, measured),
            None => ("not measured", String::new()),
        };
        lines.push(vec![target, result.into(), measured]);
    }
    render(title, lines, false)
}

/// The positions of the targets that are missed or not measured.
#[cfg(test)]
pub(super) fn unmet(targets: &[Target]) -> Vec<usize> {
    (0..targets.len()).filter(|&index| !matches!(targets[index].1, Some((true, _)))).collect()
}

/// With a decimal only where it says something.
pub(super) fn number(figure: f64) -> String {
    if figure < 99.95 { format!("{figure:.1}") } else { thousands(figure) }
}

/// A whole number, with commas.
pub(super) fn thousands(figure: f64) -> String {
    let mut digits = format!("{figure:.0}");
    for at in (1..digits.len().saturating_sub(2)).rev().step_by(3) {
        digits.insert(at, ',');
    }
    digits
}

pub(super) fn percent(figure: f64) -> String {
    format!("{figure:.1}%")
}

pub(super) fn times(ratio: f64) -> String {
    if ratio < 10.0 { format!("{ratio:.2}x") } else { format!("{ratio:.1}x") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_numbers_are_whole_and_grouped() {
        let shown = [7.26, 99.96, 999.0, 1000.0, 1_234_567.0].map(number);
        assert_eq!(shown, ["7.3", "100", "999", "1,000", "1,234,567"]);
    }

    #[test]
    fn a_column_with_no_figure_is_left_out() {
        let mut table = Table::new("pool", &["a", "b"], |name| name);
        table.column("gone", |_| None);
        table.column("ns", |&name| (name == "a").then(|| "1.5".into()));
        let lines = "| pool |  ns |\n| ---- | --: |\n| a    | 1.5 |\n| b    |     |\n";
        assert_eq!(table.render("T"), format!("### T\n\n{lines}\n"));
    }
}
