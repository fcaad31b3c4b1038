// What is live, as a tree of calls from the outermost in. A run of calls that does not branch is one row.

/** `groups` each have a site, blocks and bytes. */
function callTree(sites, groups, total) {
  const paths = groups.map((group) => ({ ...group, frames: sites.stack(group.site).reverse() }));
  const root = element("div");
  branch(root, paths, 0, true);
  return root;

  function branch(parent, paths, depth, isLargest) {
    // A stack that ends here gets a row of its own.
    const branches = groupBy(paths, (path) => path.frames[depth] ?? path.site);
    appendSome(parent, parent, branches, (one) => row(one, depth, isLargest && one === branches[0]), "branches");
  }

  function row({ members, bytes: size, blocks }, from, isLargest) {
    const [first] = members;
    let to = from + 1;
    while (to < first.frames.length && members.every(({ frames }) => frames[to] === first.frames[to])) to++;
    const run = first.frames.slice(Math.min(from, first.frames.length - 1), to);
    const own = run.filter((frame) => !/^(torch\/|aten::)/.test(frame));
    const names = own.length > 0 ? own : run.slice(-1);
    const text = (names.length > 3 ? [names[0], "…", ...names.slice(-2)] : names).join(" → ");
    const amount = shareBar(size / total, bytes(size));
    if (members.every(({ frames }) => frames.length <= to)) {
      const entries = members.map((path) => ({ site: path.site, note: amountOf(path) }));
      return styled("leaf", element("div", amount, button(text, () => sites.open(entries), "link")));
    }
    const node = element("details", element("summary", amount, element("span", text)));
    node.title = amountOf({ bytes: size, blocks });
    // The way to the largest stack starts open. Other branches are made when they are opened.
    const fill = () => node.children.length === 1 && branch(node, members, to, isLargest);
    node.addEventListener("toggle", fill);
    node.open = isLargest && from < 60;
    if (node.open) fill();
    return node;
  }
}

