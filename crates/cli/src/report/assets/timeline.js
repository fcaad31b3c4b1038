// Live and reserved bytes against time. Each pixel shows the most in its stretch, so no peak is lost.

const peakOf = (curve) => Math.max(0, ...curve.points);

class Timeline extends Plot {
  constructor(...args) {
    super(...args);
    const { live, recorded, pools } = this.report;
    const ours = pools.find((pool) => pool.is_default);
    const others = pools.filter((pool) => !pool.is_default).map(({ name, reserved }, index) => {
      return { name: `${name} pool`, color: "faint", curve: reserved, dash: [1 + 3 * index, 3] };
    });
    this.series = [
      { name: "live", color: "live", curve: live, filled: true, shown: true },
      ...(recorded ? [{ name: "reserved, as recorded", color: "ink", curve: recorded, shown: true }] : []),
      { name: "millpond", color: "millpond", curve: ours.reserved, shown: true },
      ...others,
    ];
    this.view.part("timeline-legend").append(...this.series.map((series) => this.toggle(series)));
  }

  toggle(series) {
    const box = Object.assign(element("input"), { type: "checkbox", checked: Boolean(series.shown) });
    box.style.accentColor = `var(--${series.color})`;
    box.addEventListener("change", () => {
      series.shown = box.checked;
      this.draw();
    });
    return element("label", box, series.name);
  }

  get shown() {
    return this.series.filter((series) => series.shown);
  }

  /** Once zoomed, the bytes axis spans only what is in view. */
  draw() {
    const { time, report } = this;
    const inView = ({ curve: { stride, points } }) =>
      points.slice(Math.floor(time.from / stride), Math.ceil(time.to / stride));
    const failed = report.failures.filter(([event]) => event > time.from && event <= time.to + 1);
    const values = [...this.shown.flatMap(inView), ...failed.map(([, live, size]) => live + size)];
    const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), values[0] ?? 0));
    const limits = report.limits.map(([, limit]) => limit).filter((limit) => limit < 2 * high);
    const top = time.span < time.end ? high : Math.max(high, ...limits);
    const bottom = time.span < time.end ? low : 0;
    const margin = Math.max((top - bottom) / 20, top / 1000, 1);
    this.space = new Axis(top + margin, 1);
    this.space.show(Math.max(bottom - margin, 0), top + margin);
    super.draw();
  }

  /** The most bytes under a column of pixels; undefined past the end of the curve. */
  most({ stride, points }, column) {
    const first = Math.floor(this.time.at(column / this.width) / stride);
    const end = Math.ceil(this.time.at((column + 1) / this.width) / stride);
    return first < points.length ? Math.max(...points.slice(first, Math.max(end, first + 1))) : undefined;
  }

  paint() {
    const { context } = this;
    context.lineWidth = 1.5;
    context.lineJoin = "round";
    for (const { curve, color, filled, dash } of this.shown) {
      context.fillStyle = context.strokeStyle = themed(color);
      context.setLineDash(dash ?? []);
      context.beginPath();
      for (let column = 0; column < this.width; column++) {
        const value = this.most(curve, column);
        if (value === undefined) break;
        context.lineTo(column, this.y(value));
      }
      if (filled) {
        context.lineTo(this.width, this.height);
        context.lineTo(0, this.height);
        context.fill();
      } else {
        context.stroke();
      }
    }
    context.fillStyle = themed("refused");
    for (const [event, live, size] of this.report.failures) {
      const width = Math.max(this.x(event) - this.x(event - 1), 4);
      context.fillRect(this.x(event) - width, this.y(live + size), width, this.y(live) - this.y(live + size));
    }
    this.paintLimits();
  }

  paintLimits() {
    const { context, report } = this;
    context.textAlign = "left";
    report.limits.forEach(([from, limit], index) => {
      const left = Math.max(this.x(from), 0);
      const right = Math.min(this.x(report.limits[index + 1]?.[0] ?? report.events), this.width);
      if (limit === null || right <= left) return;
      context.fillRect(left, this.y(limit), right - left, 1.5);
      if (right - left > 90) context.fillText(`limit ${bytes(limit)}`, left + 4, this.y(limit) + 13);
    });
  }

  eventAt(at) {
    return Math.floor(this.time.at(at.x)) + 1;
  }

  choose(at) {
    this.view.pick(this.eventAt(at));
  }

  describe(at) {
    const column = Math.floor(at.x * this.width);
    const values = this.shown.map(({ name, curve }) => {
      const value = this.most(curve, column);
      return `${name}: ${value === undefined ? "did not get this far" : bytes(value)}`;
    });
    return [`around event ${count(this.eventAt(at))}`, ...values];
  }
}

