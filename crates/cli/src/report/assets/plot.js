// What both charts share: axes, marks, zooming, moving and the tooltip.

/** A visible range within 0..end. */
class Axis {
  constructor(end, shortest) {
    this.end = Math.max(end, 1);
    this.shortest = Math.min(shortest, this.end);
    this.show(0, this.end);
  }

  show(from, to) {
    this.span = Math.min(Math.max(to - from, this.shortest), this.end);
    this.from = Math.min(Math.max(from, 0), this.end - this.span);
    this.to = this.from + this.span;
  }

  at(fraction) {
    return this.from + fraction * this.span;
  }

  zoom(fraction, factor) {
    const span = Math.max(this.span * factor, this.shortest);
    const from = this.at(fraction) - fraction * span;
    this.show(from, from + span);
  }

  ticks(step) {
    const first = Math.ceil(this.from / step);
    const length = Math.floor(this.to / step) - first + 1;
    return Array.from({ length }, (_, index) => (first + index) * step);
  }
}

/** A chart against events; event n covers n-1..n. Subclasses give `paint`, `describe` and `choose`. */
class Plot {
  static margin = { left: 66, right: 10, top: 18, bottom: 22 };

  constructor(canvas, view) {
    Object.assign(this, { canvas, view, report: view.report, time: view.time, context: canvas.getContext("2d") });
    canvas.addEventListener("pointerdown", (event) => this.press(event));
    canvas.addEventListener("pointermove", (event) => this.move(event));
    canvas.addEventListener("pointerup", (event) => this.release(event));
    canvas.addEventListener("pointercancel", () => this.endDrag());
    canvas.addEventListener("pointerleave", () => (byId("tip").hidden = true));
    canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
  }

  x(event) {
    return ((event - this.time.from) / this.time.span) * this.width;
  }

  y(value) {
    return (1 - (value - this.space.from) / this.space.span) * this.height;
  }

  draw() {
    const { canvas, context } = this;
    const { left, right, top, bottom } = Plot.margin;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    this.width = Math.max(canvas.clientWidth - left - right, 1);
    this.height = Math.max(canvas.clientHeight - top - bottom, 1);
    context.scale(devicePixelRatio, devicePixelRatio);
    context.translate(left, top);
    context.font = "11px system-ui, sans-serif";
    this.drawAxes();
    context.save();
    context.beginPath();
    context.rect(0, 0, this.width, this.height);
    context.clip();
    this.paint();
    context.restore();
    const { peak_event: peak, failures } = this.report;
    const failure = failures[0]?.[0];
    if (failure) this.mark(failure, failure === peak ? "peak, failed" : "failed", "refused");
    if (peak !== failure) this.mark(peak, "peak", "faint");
    if (this.view.moment !== peak) this.mark(this.view.moment, "▼", "faint");
  }

  drawAxes() {
    const { context, space, time } = this;
    const rule = (x, y, width, height, color) => {
      context.fillStyle = themed(color);
      context.fillRect(Math.round(x), Math.round(y), width, height);
      context.fillStyle = themed("faint");
    };
    const byteStep = 2 ** Math.max(Math.ceil(Math.log2(space.span / 7)), 0);
    const unit = 1024 ** Math.floor(Math.log2(Math.max(space.to, 1)) / 10);
    const decimals = Math.min(Math.max(Math.ceil(Math.log10(unit / byteStep)), 1), 6);
    context.textAlign = "right";
    for (const value of space.ticks(byteStep)) {
      rule(0, this.y(value), this.width, 1, "line");
      context.fillText(bytes(value, decimals), -6, this.y(value) + 4);
    }
    context.fillText("event", -24, this.height + 17);
    const rough = Math.max((time.span * 90) / this.width, 1);
    const decade = 10 ** Math.floor(Math.log10(rough));
    const eventStep = decade * [1, 2, 5, 10].find((factor) => factor * decade >= rough);
    context.textAlign = "center";
    for (const event of time.ticks(eventStep)) {
      rule(this.x(event), this.height, 1, 4, "faint");
      context.fillText(count(event), Math.min(this.x(event), this.width - 16), this.height + 17);
    }
    const steps = this.report.steps.filter((end) => end >= time.from && end <= time.to);
    if (steps.length < this.width / 12) {
      for (const end of steps) rule(this.x(end), 0, 1, this.height, "line");
    }
  }

  mark(event, name, color) {
    const x = this.x(event - 0.5);
    if (x < 0 || x > this.width) return;
    this.context.fillStyle = themed(color);
    this.context.fillRect(Math.round(x), -4, 1, this.height + 4);
    this.context.fillText(name, Math.min(x, this.width - 24), -7);
  }

  /** The pointer as fractions of the chart, from its lower left corner. */
  locate(event) {
    const box = this.canvas.getBoundingClientRect();
    return {
      x: (event.clientX - box.left - Plot.margin.left) / this.width,
      y: 1 - (event.clientY - box.top - Plot.margin.top) / this.height,
    };
  }

  press(event) {
    if (event.button !== 0) return;
    if (event.isTrusted) this.canvas.setPointerCapture(event.pointerId);
    this.drag = { start: event, last: this.locate(event), moves: event.shiftKey };
    byId("tip").hidden = true;
  }

  move(event) {
    if (!this.drag) this.hover(event);
    else if (this.drag.moves) this.pan(this.locate(event));
    else this.outline(this.drag.start, event);
  }

  pan(to) {
    const shift = (axis, by) => axis.show(axis.at(by), axis.at(1 + by));
    shift(this.time, this.drag.last.x - to.x);
    if (this.zoomsSpace) shift(this.space, this.drag.last.y - to.y);
    this.drag.last = to;
    this.view.redraw();
  }

  outline(start, end) {
    const top = this.canvas.getBoundingClientRect().top + Plot.margin.top;
    const [y0, y1] = this.zoomsSpace ? [start.clientY, end.clientY] : [top, top + this.height];
    byId("selection").hidden = false;
    Object.assign(byId("selection").style, {
      left: `${Math.min(start.clientX, end.clientX)}px`,
      width: `${Math.abs(start.clientX - end.clientX)}px`,
      top: `${Math.min(y0, y1)}px`,
      height: `${Math.abs(y0 - y1)}px`,
    });
  }

  release(event) {
    const drag = this.drag;
    this.endDrag();
    if (!drag || drag.moves) return;
    const [a, b] = [this.locate(drag.start), this.locate(event)];
    if (Math.hypot(event.clientX - drag.start.clientX, event.clientY - drag.start.clientY) <= 6) {
      if (Plot.isInside(b)) this.choose(b);
      return;
    }
    const select = (axis, p, q, pixels) => {
      if (Math.abs(p - q) * pixels > 6) axis.show(axis.at(Math.min(p, q)), axis.at(Math.max(p, q)));
    };
    select(this.time, a.x, b.x, this.width);
    if (this.zoomsSpace) select(this.space, a.y, b.y, this.height);
    this.view.redraw();
  }

  endDrag() {
    this.drag = null;
    byId("selection").hidden = true;
  }

  wheel(event) {
    // A plain wheel scrolls the page. A pinch arrives with Ctrl set.
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const at = this.locate(event);
    const factor = Math.exp(Math.min(Math.max(event.deltaY, -40), 40) / 100);
    this.time.zoom(at.x, factor);
    if (this.zoomsSpace) this.space.zoom(at.y, factor);
    this.view.redraw();
    this.hover(event);
  }

  static isInside({ x, y }) {
    return x >= 0 && x < 1 && y > 0 && y <= 1;
  }

  hover(event) {
    const at = this.locate(event);
    this.tell(Plot.isInside(at) ? this.describe(at) : [], event.clientX, event.clientY);
  }

  /** Shows the tooltip beside a point of the window, and wholly inside it. */
  tell(lines, x, y) {
    const tip = byId("tip");
    tip.hidden = lines.length === 0;
    tip.textContent = lines.join("\n");
    const beside = (point, size, room) => {
      const start = point + size + 18 > room ? point - size - 14 : point + 14;
      return `${Math.max(Math.min(start, room - size - 4), 4)}px`;
    };
    const { clientWidth, clientHeight } = document.documentElement;
    tip.style.left = beside(x, tip.offsetWidth, clientWidth);
    tip.style.top = beside(y, tip.offsetHeight, clientHeight);
  }
}

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

