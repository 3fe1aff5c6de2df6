// The state and geometry of a tree. Python lays out the rows. Zooming, folding and stepping happen
// here, so they work while the kernel is busy, and in a report that has no kernel.

export const MARGIN = { left: 14, top: 24 };
const LABEL_GAP = 22;
const WIDEST_BLOCK = 180;
const FOLD_HEIGHT = 18;

/** What is on show: the open rows, the selected request and block, and the zoom. */
export class Scene {
  /** With a `selection`, only the paths of its requests are on show. */
  constructor(data, selection) {
    Object.assign(this, data);
    this.branches = data.branches.map(([parent, start, end, wrongFrom, wrongSince, history, breaks, resumes], number) => (
      { parent, start, end, wrongFrom, wrongSince, history, breaks, resumes, number }));
    this.rows = data.rows.map(([branches, start, parent, group, label, opens]) => (
      { branches, start, parent, group, label, opens, end: this.branches[branches.at(-1)]?.end }));
    for (const row of this.rows) for (const number of row.branches) this.branches[number].row = row;
    for (const row of this.rows) row.root = this.rows[row.parent]?.root ?? row;
    this.open = new Set([0]);
    [this.colouring] = this.colourings;
    this.zoom = 1;
    this.left = 0;
    this.revealed = new Set();
    const wanted = selection && new Set(selection.requests);
    this.order = [...this.steps.keys()].filter((index) => !wanted || wanted.has(this.requestNumbers[index]));
    this.lit = selection && new Set(this.order.flatMap((index) => [...this.lineage(this.steps[index].branch)]));
    this.litTwins = selection?.kind === "adapter" ? this.twinsOf(this.order) : new Map();
    this.select(-1);
  }

  /** For each branch that holds these steps' tokens under another key, the block at which that ends. */
  twinsOf(indexes) {
    const ends = new Map();
    const own = new Set(indexes);
    for (const [index, { branch, twin, twin_blocks: end }] of this.steps.entries()) {
      const other = own.has(index) ? twin : this.lit.has(this.branches[twin]) ? branch : null;
      for (const each of this.lineage(other)) if (each.start < end) ends.set(each, Math.max(end, ends.get(each) ?? 0));
    }
    return ends;
  }

  select(index) {
    this.index = index;
    this.step = this.steps[index];
    this.request = this.requestNumbers[index] ?? -1;
    this.path = this.lineage(this.step?.branch);
    const twins = [...this.lineage(this.step?.twin)].map((branch) => [branch, this.step.twin_blocks]);
    this.twins = this.step ? new Map(twins) : this.litTwins;
    this.bright = this.step ? this.path : this.lit;
    this.arrange();
  }

  lineage(number) {
    const found = new Set();
    for (let branch = this.branches[number]; branch; branch = this.branches[branch.parent]) {
      found.add(branch);
    }
    return found;
  }

  arrange() {
    const branches = [...this.path, ...this.twins.keys(), ...this.revealed, ...(this.lit ?? [])];
    const needed = new Set(branches.map((branch) => branch.row));
    this.shown = this.rows.filter((row) => needed.has(row)
      || (!this.lit && this.open.has(row.group) && !(row.opens && this.open.has(row.opens))));
    // A selection's own rows come before those that are there only as their twins.
    const own = new Set([...(this.lit ?? [])].map((branch) => branch.row.root));
    this.shown.sort((one, two) => own.has(two.root) - own.has(one.root));
    this.height = MARGIN.top;
    this.depth = 1;
    for (const row of this.shown) {
      row.top = this.height;
      row.height = row.opens ? FOLD_HEIGHT : this.rowHeight;
      this.height += row.height;
      this.depth = Math.max(this.depth, row.end ?? 0);
    }
  }

  /** The widest blocks with which each row and its label still fit. */
  fit(widthOf) {
    const room = (row) => Math.max(this.width - MARGIN.left - LABEL_GAP - widthOf(row.label), this.width / 2);
    this.fitted = this.shown.reduce((most, row) => Math.min(most, room(row) / (row.end ?? row.start)), WIDEST_BLOCK);
  }

  /** The block up to which a branch is cached at the selected step, or null before it is stored. */
  cachedEnd(branch) {
    const known = this.step ? branch.history.findLast(([step]) => step <= this.index) : branch.history.at(-1);
    return known ? Math.min(Math.max(known[1], branch.start), branch.end) : null;
  }

  get scale() { return this.fitted * this.zoom; }
  get hasRoomForText() { return this.scale > 36; }
  x(position) { return MARGIN.left + (position - this.left) * this.scale; }
  position(x) { return (x - MARGIN.left) / this.scale + this.left; }

  zoomAt(x, factor) {
    const held = this.position(x);
    this.zoom = Math.min(Math.max(this.zoom * factor, 1), Math.max(this.depth / 2, 2));
    this.panTo(held - (x - MARGIN.left) / this.scale);
  }

  panTo(left) { this.left = Math.max(0, Math.min(left, this.depth * (1 - 1 / this.zoom))); }

  /** The fold or the block at a point. */
  pick(x, y) {
    const row = this.shown.find((each) => y >= each.top && y < each.top + each.height);
    if (row?.opens) return { row };
    const block = Math.floor(this.position(x));
    return block >= row?.start && block < row.end ? this.blockOf(row, block) : null;
  }

  blockOf(row, wanted) {
    if (row.opens) return { row };
    const block = Math.min(Math.max(wanted, row.start), row.end - 1);
    return { row, block, branch: row.branches.find((number) => block < this.branches[number].end) };
  }
}
