// Reads the findings, and fills the page with them.

function showVerdict({ name, summary, verdict, warnings }) {
  document.title = `${name} · millpond report`;
  byId("name").textContent = name;
  byId("summary").textContent = summary;
  byId("headline").textContent = verdict[0];
  byId("verdict").append(...verdict.slice(1).map((sentence) => element("li", sentence)));
  byId("warnings").append(...warnings.map((warning) => element("li", warning)));
}

function showTables({ need, peak_by_label, peak_by_size, pools, growth, growth_note }) {
  const amounts = (row) => [count(row.blocks), bytes(row.bytes), shareBar(row.bytes / need)];
  fillTable(
    "peak-by-label",
    ["label", "blocks", "bytes", "share"],
    peak_by_label.map((row) => [row.label, ...amounts(row)]),
  );
  fillTable(
    "peak-by-size",
    ["label", "size", "blocks", "bytes", "share"],
    peak_by_size.map((row) => [row.label, row.size === null ? "" : bytes(row.size), ...amounts(row)]),
  );
  fillTable(
    "pools",
    ["pool", "peak reserved", "waste", "device calls"],
    pools.map(({ name, peak, device_calls: calls }) =>
      calls === null
        ? [name, "does not fit", "", ""]
        : [name, bytes(peak), percent(peak / need - 1), count(calls)],
    ),
  );
  byId("growth-note").textContent = growth_note;
  fillTable(
    "growth",
    ["label", "each step", "in all", "rose in", "most left behind"],
    growth.map(({ label, bytes: gained, steps, rises, left_behind: left }) => [
      label,
      bytes(Math.ceil(gained / steps)),
      bytes(gained),
      `${count(rises)} of ${count(steps)} steps`,
      left ? `${count(left[1])} × ${bytes(left[0])}` : "",
    ]),
  );
}

function showCharts(report) {
  const time = new Axis(report.events, 8);
  const redraw = () => [timeline, map].forEach((plot) => plot.draw());
  const timeline = new Timeline(byId("timeline"), report, time, redraw);
  const map = new AddressMap(byId("map"), report, time, redraw);
  const show = (from, to) => {
    time.show(from, to);
    map.space.show(0, map.space.end);
    redraw();
  };
  const showAll = () => show(0, time.end);
  const reach = time.end / 30;
  byId("to-peak").addEventListener("click", () => show(report.peak_event - reach, report.peak_event + reach));
  byId("reset").addEventListener("click", showAll);
  for (const plot of [timeline, map]) plot.canvas.addEventListener("dblclick", showAll);
  addEventListener("resize", redraw);
  redraw();
}

const report = JSON.parse(byId("data").textContent);
showVerdict(report);
if (report.need > 0) {
  showTables(report);
  showCharts(report);
} else {
  byId("findings").hidden = true;
}
