//! Draws each allocator's mean waste against its time per event, as an SVG.

use std::cmp::Ordering;

use super::{COMPARED, Replays};
use crate::bench::table::{percent, thousands};

const SIZE: (f64, f64) = (760.0, 440.0);
/// The plot's edges.
const LEFT: f64 = 70.0;
const RIGHT: f64 = 735.0;
const TOP: f64 = 55.0;
const BOTTOM: f64 = 385.0;
/// Roughly what a letter of a label takes.
const LETTER: (f64, f64) = (7.0, 15.0);

/// It has a background of its own, so it is legible even where the page's theme is not the system's.
const STYLE: &str = "
svg { --paper: #fff; --ink: #1f2328; --faint: #59636e; --grid: #d8dee4; --ours: #0860ca; font: 13px sans-serif }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #f0f6fc; --faint: #9198a1; --grid: #30363d; --ours: #58a6ff }
}
rect { fill: var(--paper) } line { stroke: var(--grid) } text, circle { fill: var(--ink) }
.faint { fill: var(--faint) } .ours { fill: var(--ours); font-weight: bold }
";

/// A logarithmic scale that ends at ticks of 1, 2 or 5 times a power of ten.
struct Axis {
    ticks: Vec<f64>,
    from: f64,
    to: f64,
}

impl Axis {
    fn new(figures: impl Iterator<Item = f64>, from: f64, to: f64) -> Self {
        let (least, most) = figures.fold((f64::MAX, 0.0), |(a, b), x| (x.min(a), x.max(b)));
        let all = (-2..9).flat_map(|power| [1.0, 2.0, 5.0].map(|tick| tick * 10f64.powi(power)));
        let mut ticks: Vec<f64> = all.collect();
        ticks.truncate(ticks.partition_point(|&tick| tick < most * 1.1) + 1);
        ticks.drain(..ticks.partition_point(|&tick| tick < least / 1.1).saturating_sub(1));
        Self { ticks, from, to }
    }

    fn place(&self, figure: f64) -> f64 {
        let (first, last) = (self.ticks[0], self.ticks[self.ticks.len() - 1]);
        self.from + (self.to - self.from) * (figure / first).ln() / (last / first).ln()
    }
}

/// `None` if no allocator was measured.
pub(super) fn draw(replays: &Replays) -> Option<String> {
    let (traces, _) = replays.by_streams();
    // No waste at all has no place on a logarithmic scale.
    let point = |subject| {
        Some((
            subject,
            replays.mean_ns(subject, traces)?,
            replays.mean_waste(subject, traces)?.max(0.1),
        ))
    };
    let points: Vec<_> = COMPARED.iter().copied().filter_map(point).collect();
    points.first()?;
    let across = Axis::new(points.iter().map(|point| point.1), LEFT, RIGHT);
    let up = Axis::new(points.iter().map(|point| point.2), BOTTOM, TOP);

    let (width, height) = SIZE;
    let title = format!(
        "Waste and time on {} traces with one stream: lower and further left is better",
        traces.len()
    );
    let mut lines = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img">"#
        ),
        format!("<title>{title}</title>\n<style>{STYLE}</style>"),
        format!(r#"<rect width="{width}" height="{height}" rx="8"/>"#),
        format!(r#"<text x="{LEFT}" y="32" font-size="16" font-weight="bold">{title}</text>"#),
        text(
            (LEFT + RIGHT) / 2.0,
            height - 14.0,
            "middle",
            "faint",
            "nanoseconds per event, geometric mean (log scale)",
        ),
        format!(
            r#"<g transform="rotate(-90)">{}</g>"#,
            text(-(TOP + BOTTOM) / 2.0, 20.0, "middle", "faint", "mean waste (log scale)")
        ),
    ];
    for &tick in &across.ticks {
        let x = across.place(tick);
        lines.push(format!(r#"<line x1="{x:.0}" x2="{x:.0}" y1="{TOP}" y2="{BOTTOM}"/>"#));
        lines.push(text(x, BOTTOM + 18.0, "middle", "faint", &thousands(tick)));
    }
    for &tick in &up.ticks {
        let y = up.place(tick);
        lines.push(format!(r#"<line x1="{LEFT}" x2="{RIGHT}" y1="{y:.0}" y2="{y:.0}"/>"#));
        let label = if tick < 1.0 { percent(tick) } else { thousands(tick) + "%" };
        lines.push(text(LEFT - 8.0, y + 4.0, "end", "faint", &label));
    }

    let spots: Vec<_> =
        points.iter().map(|&(_, ns, waste)| (across.place(ns), up.place(waste))).collect();
    let mut taken: Vec<Area> = spots.iter().map(|&(x, y)| Area::around(x, y, 12.0, 12.0)).collect();
    for ((subject, ..), (x, y)) in points.into_iter().zip(spots) {
        let class = if subject.is_ours() { "ours" } else { "peer" };
        lines.push(format!(r#"<circle cx="{x:.0}" cy="{y:.0}" r="5" class="{class}"/>"#));
        let label = place_label(x, y, subject.name, &mut taken);
        // Anchored at the end nearest its point, since its true width depends on the font.
        let (anchor, at) = match label.x.total_cmp(&x) {
            Ordering::Greater => ("start", label.x - label.width / 2.0),
            Ordering::Less => ("end", label.x + label.width / 2.0),
            Ordering::Equal => ("middle", x),
        };
        lines.push(text(at, label.y + 4.5, anchor, class, subject.name));
    }
    Some(lines.join("\n") + "\n</svg>\n")
}

fn text(x: f64, y: f64, anchor: &str, class: &str, words: &str) -> String {
    format!(r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}" class="{class}">{words}</text>"#)
}

/// A rectangle, by its centre.
#[derive(Clone, Copy)]
struct Area {
    x: f64,
    y: f64,
    width: f64,
    height: f64,
}

impl Area {
    fn around(x: f64, y: f64, width: f64, height: f64) -> Self {
        Self { x, y, width, height }
    }

    fn overlaps(&self, other: &Self) -> bool {
        (self.x - other.x).abs() < (self.width + other.width) / 2.0
            && (self.y - other.y).abs() < (self.height + other.height) / 2.0
    }
}

/// Where a label goes: on the first side of its point that is clear and inside the plot.
fn place_label(x: f64, y: f64, label: &str, taken: &mut Vec<Area>) -> Area {
    let width = label.len() as f64 * LETTER.0;
    let (aside, apart) = (width / 2.0 + 10.0, LETTER.1);
    let sides =
        [(aside, 0.0), (-aside, 0.0), (0.0, -apart), (0.0, apart), (aside, -apart), (aside, apart)];
    let areas = sides.map(|(right, down)| Area::around(x + right, y + down, width, LETTER.1));
    let is_clear = |area: &Area| {
        (LEFT + width / 2.0..RIGHT - width / 2.0).contains(&area.x)
            && !taken.iter().any(|other| area.overlaps(other))
    };
    let area = areas.into_iter().find(is_clear).unwrap_or(areas[2]);
    taken.push(area);
    area
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_axis_encloses_its_figures_with_round_ticks() {
        let axis = Axis::new([31.0, 310.0].into_iter(), 0.0, 100.0);
        assert_eq!(axis.ticks, [20.0, 50.0, 100.0, 200.0, 500.0]);
        assert_eq!([20.0, 100.0, 500.0].map(|tick| axis.place(tick).round()), [0.0, 50.0, 100.0]);
    }

    #[test]
    fn labels_of_one_spot_go_to_different_sides() {
        let mut taken = Vec::new();
        let [first, second] = [(); 2].map(|()| place_label(400.0, 200.0, "pool", &mut taken));
        assert!(first.x > 400.0 && second.x < 400.0);
    }
}
