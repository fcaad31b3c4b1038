// Each block as a rectangle of address against time. Pixels are written directly, which is far
// faster than a canvas call for each block, and each remembers its block for the tooltip.

// For lines of code alone. Blue is millpond's, and red is for what was refused.
const PALETTE = ["#e08a1e", "#2f9e6e", "#9a5fc0", "#d9c22e", "#e58fc2", "#8c6d46", "#6fd0c5"];
const OTHER_LINES = "#7d8590";

class AddressMap extends Plot {
  zoomsSpace = true;

  constructor(...args) {
    super(...args);
    const blocks = (this.blocks = this.report.map);
    let event = -1;
    this.start = blocks.born.map((gap) => (event += gap));
    const end = blocks.address.reduce((end, at, block) => Math.max(end, at + blocks.size[block]), 0);
    this.space = new Axis(end, Math.max(1024, end / 2 ** 30));
    this.chooseColors();
    const omitted = `${count(blocks.left_out)} of the smallest and shortest-lived are left out, to keep this file small.`;
    this.view.part("map-note").textContent =
      "Click one, or use the arrow keys and Enter, for its stack. Pages may have two addresses, so height is not memory. " +
      (blocks.left_out > 0 ? omitted : "");
    this.canvas.addEventListener("keydown", (event) => this.key(event));
    this.canvas.addEventListener("blur", () => (byId("tip").hidden = true));
  }

  /** By the lines that hold the most at the peak, or by length of life if there are no labels. */
  chooseColors() {
    const { site, span } = this.blocks;
    const { sites, lines, report } = this.view;
    let entries;
    if (lines.some(({ key }) => key !== "(no label)")) {
      const largest = lines.slice(0, PALETTE.length);
      const ranks = new Map(largest.map(({ key }, rank) => [key, rank]));
      this.kind = site.map((site) => ranks.get(sites.label(site)) ?? PALETTE.length);
      entries = largest.map((line) => this.view.link(line));
      if (this.kind.includes(PALETTE.length)) entries[PALETTE.length] = "other lines";
    } else {
      entries = ["live at the end", "lives for under 1% of the trace", "lives longer"];
      this.kind = span.map((span, block) =>
        this.start[block] + span >= report.events ? 0 : span < report.events / 100 ? 1 : 2,
      );
    }
    const colors = [...PALETTE, OTHER_LINES];
    entries.forEach((entry, kind) => {
      const swatch = element("i");
      swatch.style.background = colors[kind];
      this.view.part("map-legend").append(element("span", swatch, entry));
    });
    // Three tints of each color tell neighbours apart.
    const tint = (color, white) => {
      const channel = (at) => parseInt(color.slice(at, at + 2), 16) * (1 - white) + 255 * white;
      return new Uint32Array(Uint8Array.of(channel(1), channel(3), channel(5), 255).buffer)[0];
    };
    this.tints = colors.map((color) => [0, 0.14, 0.28].map((white) => tint(color, white)));
  }

  paint() {
    const columns = Math.ceil(this.width * devicePixelRatio);
    const rows = Math.ceil(this.height * devicePixelRatio);
    const owners = this.findOwners(columns, rows);
    this.grid = { columns, rows, owners };
    const image = new ImageData(columns, rows);
    const pixels = new Uint32Array(image.data.buffer);
    const { kind, tints } = this;
    for (let pixel = 0; pixel < owners.length; pixel++) {
      const block = owners[pixel];
      if (block >= 0) pixels[pixel] = tints[kind[block]][block % 3];
    }
    const layer = Object.assign(element("canvas"), { width: columns, height: rows });
    layer.getContext("2d").putImageData(image, 0, 0);
    this.context.drawImage(layer, 0, 0, this.width, this.height);
    if (this.selected === undefined) return;
    this.context.strokeStyle = themed("ink");
    this.context.lineWidth = 2;
    this.context.strokeRect(...this.box(this.selected));
  }

  box(block) {
    const { span, address, size } = this.blocks;
    const [left, top] = [this.x(this.start[block]), this.y(address[block] + size[block])];
    return [left, top, this.x(this.start[block] + span[block]) - left, this.y(address[block]) - top];
  }

  /** The block at each pixel, or -1. A block that is thinner than a pixel takes only an empty one. */
  findOwners(columns, rows) {
    const { start, time, space } = this;
    const { span, address, size } = this.blocks;
    const owners = new Int32Array(columns * rows).fill(-1);
    const [perEvent, perByte] = [columns / time.span, rows / space.span];
    for (let block = 0; block < start.length && start[block] < time.to; block++) {
      const x0 = (start[block] - time.from) * perEvent;
      const x1 = x0 + span[block] * perEvent;
      const y1 = (space.to - address[block]) * perByte;
      const y0 = y1 - size[block] * perByte;
      if (x1 <= 0 || y1 <= 0 || y0 >= rows) continue;
      const left = Math.min(Math.max(Math.round(x0), 0), columns - 1);
      const top = Math.min(Math.max(Math.round(y0), 0), rows - 1);
      const right = Math.min(Math.round(x1), columns);
      const bottom = Math.min(Math.round(y1), rows);
      const thin = right <= left || bottom <= top;
      const width = Math.max(right - left, 1);
      for (let row = top; row < Math.max(bottom, top + 1); row++) {
        const first = row * columns + left;
        for (let pixel = first; pixel < first + width; pixel++) {
          if (!thin || owners[pixel] < 0) owners[pixel] = block;
        }
      }
    }
    return owners;
  }

  liveAt(event) {
    const live = [];
    for (let block = 0; this.start[block] < event; block++) {
      if (this.start[block] + this.blocks.span[block] >= event) live.push(block);
    }
    return live;
  }

  groupsAt(event) {
    const { site, size } = this.blocks;
    const blocks = this.liveAt(event).map((block) => ({ site: site[block], blocks: 1, bytes: size[block] }));
    return groupBy(blocks, (block) => `${block.site} ${block.bytes}`).map(({ members: [first], blocks, bytes }) => {
      return { site: first.site, size: first.bytes, blocks, bytes };
    });
  }

  /** Narrows the addresses to those of the blocks that come or go in view. */
  fitChanges() {
    const { span, address, size } = this.blocks;
    const isInView = (event) => event > this.time.from && event < this.time.to;
    let [low, high] = [Infinity, 0];
    this.start.forEach((start, block) => {
      if (!isInView(start) && !isInView(start + span[block])) return;
      [low, high] = [Math.min(low, address[block]), Math.max(high, address[block] + size[block])];
    });
    if (low < high) this.space.show(low, high);
  }

  key(event) {
    const { view, time } = this;
    const along = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const across = { ArrowDown: -1, ArrowUp: 1 }[event.key];
    if (!along && !across && event.key !== "Enter") return;
    event.preventDefault();
    if (event.key === "Enter") return this.open(this.selected);
    if (along) view.pick(view.moment + along * (event.shiftKey ? 1 : Math.ceil(time.span / 100)));
    const { address } = this.blocks;
    const live = this.liveAt(view.moment).sort((a, b) => address[a] - address[b]);
    this.selected = live.at((live.indexOf(this.selected) + (across ?? 0)) % live.length);
    this.draw();
    if (this.selected === undefined) return;
    const { left, top } = this.canvas.getBoundingClientRect();
    const y = Math.min(Math.max(this.box(this.selected)[1], 0), this.height);
    this.tell(this.facts(this.selected), left + Plot.margin.left + this.x(view.moment), top + Plot.margin.top + y);
  }

  blockAt(at) {
    const { columns, rows, owners } = this.grid;
    const block = owners[Math.floor((1 - at.y) * rows) * columns + Math.floor(at.x * columns)];
    return block >= 0 ? block : undefined;
  }

  choose(at) {
    this.selected = this.blockAt(at);
    this.draw();
    this.open(this.selected);
  }

  open(block) {
    if (block === undefined) return;
    byId("tip").hidden = true;
    this.view.sites.open([{ site: this.blocks.site[block], note: this.facts(block).slice(1).join(", ") }]);
  }

  describe(at) {
    const block = this.blockAt(at);
    return block === undefined ? [] : this.facts(block);
  }

  facts(block) {
    const { site, size, span } = this.blocks;
    const born = this.start[block] + 1;
    const died = born + span[block];
    const birth = born === 1 ? "live from the start" : `allocated at event ${count(born)}`;
    const fate = died > this.report.events ? "live at the end" : `freed at ${count(died)}`;
    return [this.view.sites.label(site[block]), `${bytes(size[block])} (${count(size[block])} bytes)`, `${birth}, ${fate}`];
  }
}

