// Where blocks were allocated, and the dialog that shows whole stacks.

class Sites {
  constructor({ frames, stacks }) {
    Object.assign(this, { frames, stacks });
  }

  label(site) {
    return this.frames[this.stacks[site][0]] || "(no label)";
  }

  /** Innermost first. */
  stack(site) {
    const frames = this.stacks[site].slice(1).map((frame) => this.frames[frame]);
    return frames.length > 0 ? frames : [this.label(site)];
  }

  /** A button that opens some sites of one line. Its callers tell it from others of that line. */
  link(entries, withCallers = false) {
    const { site } = entries[0];
    const link = button(this.label(site), () => this.open(entries), "link");
    const stack = this.stack(site);
    const callers = stack.slice(stack.indexOf(this.label(site)) + 1 || stack.length);
    const own = callers.filter((frame) => !frame.startsWith("torch/")).slice(0, 2);
    if (withCallers && own.length > 0) link.append(element("small", own.map((frame) => `← ${frame}`).join(" ")));
    return link;
  }

  open(entries) {
    const label = this.label(entries[0].site);
    byId("stacks-title").textContent = label;
    const show = ({ site, note }) => {
      const frames = this.stack(site).map((frame) => element("li", frame === label ? element("b", frame) : frame));
      return element("div", element("p", note), element("ol", ...frames));
    };
    byId("stacks-list").replaceChildren();
    appendSome(byId("stacks-list"), byId("stacks-list"), entries, show, "stacks");
    byId("stacks").showModal();
  }
}

const data = JSON.parse(byId("data").textContent);
document.title = `${data.name} · millpond`;
byId("name").textContent = data.name;

