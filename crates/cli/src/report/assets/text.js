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

function fillTable(id, header, rows) {
  if (rows.length === 0) return;
  const row = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, cell)));
  byId(id).append(row("th", header), ...rows.map((cells) => row("td", cells)));
}

function shareBar(ratio) {
  const bar = element("span", percent(ratio));
  bar.className = "share";
  bar.style.setProperty("--share", percent(ratio));
  return bar;
}

