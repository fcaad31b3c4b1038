// Live and reserved bytes against time. Each pixel shows the most in its stretch, so no peak is lost.

class Timeline extends Plot {
  constructor(...args) {
    super(...args);
    const { live, need, pools, recorded_reserved: recorded } = this.report;
    this.series = [
      { name: "live", color: "#b9c6d4", curve: live, peak: need, filled: true },
      ...pools.map(({ name, reserved, peak }, index) => ({
        name,
        color: PALETTE[(index + 5) % PALETTE.length],
        curve: reserved,
        peak,
      })),
    ];
    if (recorded !== null) {
      const curve = { stride: this.time.end, points: [recorded] };
      this.series.push({ name: "recorded reserved", color: "#1c2530", curve, peak: recorded, dashed: true });
    }
    for (const series of this.series) byId("timeline-legend").append(this.toggle(series));
  }

  toggle(series) {
    // A pool that is far above the rest would flatten them, so it starts hidden.
    series.shown = series.peak <= 2 * this.report.need || series.name === "best-fit";
    const box = Object.assign(element("input"), { type: "checkbox", checked: series.shown });
    box.style.accentColor = series.color;
    box.addEventListener("change", () => {
      series.shown = box.checked;
      this.draw();
    });
    return element("label", box, series.name);
  }

  get shown() {
    return this.series.filter((series) => series.shown);
  }

  draw() {
    const top = Math.max(1, ...this.shown.map((series) => series.peak));
    const limits = this.report.limits.map(([, limit]) => limit).filter((limit) => limit < 2 * top);
    this.space = new Axis(1.05 * Math.max(top, ...limits), 1);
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
    for (const { curve, color, filled, dashed } of this.shown) {
      context.fillStyle = context.strokeStyle = color;
      context.setLineDash(dashed ? [5, 4] : []);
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
    this.paintLimits();
  }

  paintLimits() {
    const { context, report } = this;
    context.fillStyle = "#c62828";
    context.textAlign = "left";
    report.limits.forEach(([from, limit], index) => {
      const left = Math.max(this.x(from), 0);
      const right = Math.min(this.x(report.limits[index + 1]?.[0] ?? report.events), this.width);
      if (limit === null || right <= left) return;
      context.fillRect(left, this.y(limit), right - left, 1.5);
      if (right - left > 90) context.fillText(`limit ${bytes(limit)}`, left + 4, this.y(limit) + 13);
    });
  }

  describe(at) {
    const column = Math.floor(at.x * this.width);
    const values = this.shown.map(({ name, curve }) => {
      const value = this.most(curve, column);
      return `${name}: ${value === undefined ? "did not get this far" : bytes(value)}`;
    });
    return [`around event ${count(Math.floor(this.time.at(at.x)) + 1)}`, ...values];
  }
}

