// Fills the page of a diff.

const sites = new Sites(data.sites);
const signed = (value, spell) => (value < 0 ? "−" : "+") + spell(Math.abs(value));
byId("headline").textContent = data.headline;
byId("left-out").textContent = data.left_out > 0 ? `The ${count(data.left_out)} smallest changes are left out.` : "";
for (const [id, rows] of [
  ["gains", data.rows.filter((row) => row.bytes >= 0)],
  ["falls", data.rows.filter((row) => row.bytes < 0)],
]) {
  byId(id).parentElement.hidden = rows.length === 0;
  fillTable(byId(id), ["line, and its callers", "blocks", "bytes"], rows, (row) => {
    const note = signed(row.bytes, bytes);
    return [sites.link([{ site: row.site, note }], true), signed(row.blocks, count), note];
  });
}
