// Fills the page with each device's findings.

/** One device's part of the page. */
class View {
  constructor(report) {
    Object.assign(this, { report, sites: new Sites(report.sites), moment: report.peak_event });
    this.root = byId("device").content.firstElementChild.cloneNode(true);
    byId("devices").append(this.root);
    const list = (sentences) => sentences.map((sentence) => element("li", sentence));
    this.part("headline").textContent = report.verdict[0];
    this.part("verdict").append(...list(report.verdict.slice(1)));
    this.part("caveats").append(...list(report.caveats));
    this.part("findings").hidden = report.need === 0;
    if (report.need === 0) return;
    for (const name of ["charts", "picker", "replayed"]) this.part(name).hidden = report.is_one_moment;
    this.lines = groupBy(report.at_peak, ({ site }) => this.sites.label(site));
    if (!report.is_one_moment) this.showCharts();
    this.showPools();
    this.showGrowth();
    this.showLive();
  }

  part(name) {
    return this.root.querySelector(`.${name}`);
  }

  showCharts() {
    const { events, peak_event: peak } = this.report;
    const time = (this.time = new Axis(events, 8));
    this.map = new AddressMap(this.part("map"), this);
    this.plots = [new Timeline(this.part("timeline"), this), this.map];
    const showAll = () => {
      time.show(0, time.end);
      this.map.space.show(0, this.map.space.end);
      this.redraw();
    };
    this.part("to-peak").addEventListener("click", () => {
      const reach = Math.max(time.end / 30, 4);
      time.show(peak - reach, peak + reach);
      this.map.fitChanges();
      this.pick(peak);
    });
    this.part("reset").addEventListener("click", showAll);
    this.part("timeline").addEventListener("dblclick", showAll);
    Object.assign(this.part("moment"), { max: events, value: peak });
    this.part("moment").addEventListener("input", ({ target }) => this.pick(target.valueAsNumber));
    this.part("at-peak").addEventListener("click", () => this.pick(peak));
    this.part("at-end").addEventListener("click", () => this.pick(events));
    addEventListener("resize", () => this.redraw());
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.redraw());
    this.redraw();
  }

  redraw() {
    byId("tip").hidden = true;
    for (const plot of this.plots) plot.draw();
  }

  pick(event) {
    this.moment = Math.min(Math.max(event, 1), this.report.events);
    this.part("moment").value = this.moment;
    this.showLive();
    this.redraw();
  }

  showLive() {
    const { report, sites, moment } = this;
    const isPeak = moment === report.peak_event;
    const sized = isPeak ? report.at_peak : this.map.groupsAt(moment);
    const total = sized.reduce((sum, group) => sum + group.bytes, 0);
    const when = isPeak ? "at the peak" : moment === report.events ? "at the end" : `at event ${count(moment)}`;
    this.part("moment-title").textContent = `Live ${report.is_one_moment ? "at that moment" : when}: ${bytes(total)}`;
    const failed = isPeak && report.failures.find(([event]) => event === moment);
    const partial = !isPeak && report.map.left_out > 0;
    this.part("moment-note").textContent =
      (failed ? `This counts the failed request for ${bytes(failed[2])}. ` : "") +
      (partial ? "This leaves out the blocks that the chart does." : "");

    const amounts = (row) => [count(row.blocks), shareBar(row.bytes / total, bytes(row.bytes))];
    const kinds = groupBy(sized, ({ site }) => report.kinds[site]);
    const tells = kinds.some(({ key }) => key !== report.kinds[0]);
    const kindRow = (row) => [row.key, ...amounts(row)];
    fillTable(this.part("kinds"), ["use, going by the stacks", "blocks", "bytes"], tells ? kinds : [], kindRow);
    this.part("tree").replaceChildren(callTree(sites, bySite(sized), total));
    const lines = groupBy(sized, ({ site }) => sites.label(site));
    fillTable(this.part("by-line"), ["line", "blocks", "bytes"], lines, (row) => [this.link(row), ...amounts(row)]);
    fillTable(this.part("by-size"), ["line, and its callers", "size", "blocks", "bytes"], sized, (row) => [
      sites.link([{ site: row.site, note: amountOf(row) }], true),
      row.size === null ? "" : bytes(row.size),
      ...amounts(row),
    ]);
  }

  /** Opens all the stacks of a line. */
  link({ members }) {
    return this.sites.link(bySite(members).map((group) => ({ site: group.site, note: amountOf(group) })));
  }

  showPools() {
    const { pools, need } = this.report;
    fillTable(this.part("pools"), ["pool", "reserved", "waste", "driver calls"], pools, (pool) => {
      const [name, peak] = [pool.name + (pool.is_default ? " (default)" : ""), peakOf(pool.reserved)];
      if (pool.device_calls === null) return [name, "does not fit", "", ""];
      return [name, bytes(peak), percent(peak / need - 1), count(pool.device_calls)];
    });
  }

  showGrowth() {
    const { growth } = this.report;
    this.part("grown").hidden = growth.length === 0;
    fillTable(this.part("growth"), ["line, and its callers", "each step", "rose in", "left behind"], growth, (row) => [
      this.sites.link([{ site: row.site, note: `${bytes(row.bytes)} gained in all` }], true),
      bytes(Math.ceil(row.bytes / row.steps)),
      `${count(row.rises)} of ${count(row.steps)}`,
      row.left_behind ? `${count(row.left_behind[1])} × ${bytes(row.left_behind[0])}` : "",
    ]);
  }
}

const bySite = (groups) => groupBy(groups, ({ site }) => site).map((group) => ({ ...group, site: group.key }));

// The chart has moved from under it.
addEventListener("scroll", () => (byId("tip").hidden = true), { passive: true });
const views = data.devices.map((report) => new View(report));
appendSome(byId("others"), byId("others"), data.others, (headline) => element("li", headline), "devices");
