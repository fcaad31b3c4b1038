// Each block as a rectangle of address against time. Pixels are written directly, which is far
// faster than a canvas call for each block, and each remembers its block for the tooltip.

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
    byId("map-note").textContent =
      `${count(blocks.size.length)} blocks, where best-fit puts them with no limit. ` +
      (blocks.left_out > 0 ? omitted : "");
  }

  /** By label, or by length of life if there are no labels. */
  chooseColors() {
    const { labels, label, span } = this.blocks;
    const { events } = this.report;
    let names;
    if (labels.some((text) => text !== "")) {
      names = labels.slice(0, PALETTE.length).map((text) => text || "(no label)");
      if (labels.length > PALETTE.length) names.push("other labels");
      this.kind = label.map((rank) => Math.min(rank, PALETTE.length));
    } else {
      names = ["never freed", "lives for under 1% of the trace", "lives longer"];
      this.kind = span.map((span, block) =>
        this.start[block] + span >= events ? 0 : span < events / 100 ? 1 : 2,
      );
    }
    const colors = [...PALETTE, "#9aa5b1"];
    names.forEach((name, kind) => {
      const swatch = element("i");
      swatch.style.background = colors[kind];
      byId("map-legend").append(Object.assign(element("label", swatch, name), { title: name }));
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

  describe(at) {
    const { columns, rows, owners } = this.grid;
    const block = owners[Math.floor((1 - at.y) * rows) * columns + Math.floor(at.x * columns)];
    if (!(block >= 0)) return [];
    const { labels, label, size, span, address } = this.blocks;
    const born = this.start[block] + 1;
    const died = born + span[block];
    const fate = died > this.report.events ? "never freed" : `freed at ${count(died)}`;
    return [
      labels[label[block]] || "(no label)",
      `${bytes(size[block])} (${count(size[block])} bytes) at 0x${address[block].toString(16)}`,
      `allocated at event ${count(born)}, ${fate}`,
    ];
  }
}

