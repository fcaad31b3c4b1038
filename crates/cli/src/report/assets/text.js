// Numbers as text, and text as elements. Strings reach the page only as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const count = (value) => Math.round(value).toLocaleString("en-US");
const percent = (ratio) => `${(100 * ratio).toFixed(1)}%`;

/** Spelled as in the terminal, unless `decimals` is given. */
function bytes(value, decimals) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
  const power = value < 1 ? 0 : Math.floor(Math.log2(value) / 10);
  const scaled = value / 1024 ** power;
  const whole = power === 0 || Number.isInteger(scaled);
  return `${scaled.toFixed(whole ? 0 : (decimals ?? (scaled < 10 ? 2 : 1)))} ${units[power]}`;
}

function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

const styled = (className, node) => Object.assign(node, { className });
const amountOf = (group) => `${bytes(group.bytes)} in ${count(group.blocks)} block${group.blocks === 1 ? "" : "s"}`;

function button(text, act, className = "") {
  return Object.assign(element("button", text), { className, onclick: act });
}

/** Sums the `blocks` and `bytes` of items with one key. The most bytes come first. */
function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, { key, members: [], blocks: 0, bytes: 0 });
    const group = groups.get(key);
    group.members.push(item);
    group.blocks += item.blocks;
    group.bytes += item.bytes;
  }
  return [...groups.values()].sort((a, b) => b.bytes - a.bytes);
}

/** Shows the first items in `list`, and in `parent` a button that says how many remain. */
function appendSome(parent, list, items, show, noun, from = 0) {
  const to = from + (from === 0 ? 10 : 100);
  const nodes = items.slice(from, to).map(show);
  list.append(...nodes);
  if (to >= items.length) return nodes;
  const more = button(`Show more: ${count(items.length - to)} ${noun} remain`, () => {
    more.remove();
    appendSome(parent, list, items, show, noun, to)[0].querySelector("button, summary")?.focus();
  });
  parent.append(styled("more", more));
  return nodes;
}

function fillTable(parent, header, items, cellsOf) {
  parent.replaceChildren();
  if (items.length === 0) return;
  const row = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, cell)));
  const table = element("table", row("th", header));
  parent.append(table);
  appendSome(parent, table, items, (item) => row("td", cellsOf(item)), "rows");
}

function shareBar(ratio, text) {
  const bar = styled("share", element("span", text));
  bar.style.setProperty("--share", percent(ratio));
  return bar;
}

