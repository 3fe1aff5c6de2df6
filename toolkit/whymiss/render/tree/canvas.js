// The block tree on a canvas. Python lays it out. Zooming, folding and stepping happen here, so
// they work while the kernel is busy, and in a report that has no kernel.

const MARGIN = { left: 14, top: 24 };
const LABEL_GAP = 22;
const WIDEST_BLOCK = 180;
const MAX_HEIGHT = 720;
const FOLD_HEIGHT = 18;
const LINE = 11.5;
const DIAMOND = 5;
const STEM = "#9aa0a6";

function element(name, className, properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), { className }, properties);
  made.append(...children);
  return made;
}

function button(label, title, onclick) {
  return element("button", "", { title, ariaLabel: title, onclick }, label);
}

/** What is on show: the open rows, the selected request and block, and the zoom. */
class Scene {
  constructor(data) {
    Object.assign(this, data);
    this.branches = data.branches.map(([parent, start, end, wrongFrom, history, breaks], at) => (
      { parent, start, end, wrongFrom, history, breaks, resumes: data.resumes[at] }));
    this.rows = data.rows.map(([branches, start, parent, group, label, opens]) => (
      { branches, start, parent, group, label, opens, end: this.branches[branches.at(-1)]?.end }));
    for (const row of this.rows) for (const number of row.branches) this.branches[number].row = row;
    this.open = new Set([0]);
    [this.colouring] = this.colourings;
    this.zoom = 1;
    this.left = 0;
    this.select(-1);
  }

  select(index) {
    this.index = index;
    this.step = this.steps[index];
    this.path = this.lineage(this.step?.branch);
    this.twins = this.lineage(this.step?.twin);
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
    const needed = new Set([...this.path, ...this.twins].map((branch) => branch.row));
    this.shown = this.rows.filter((row) => needed.has(row)
      || (this.open.has(row.group) && !(row.opens && this.open.has(row.opens))));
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

class Painter {
  constructor(canvas, scene) {
    this.canvas = canvas;
    this.scene = scene;
    this.pen = canvas.getContext("2d");
  }

  paint(scroll, height, cursor) {
    const { canvas, pen, scene } = this;
    const style = getComputedStyle(canvas);
    this.ink = style.color;
    canvas.width = scene.width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `11px ${style.fontFamily}`;
    scene.fit((label) => pen.measureText(label).width);
    pen.textBaseline = "middle";
    pen.translate(0, -scroll);
    for (const row of scene.shown) if (row.parent !== null) this.stem(row);
    for (const row of scene.shown) {
      if (row.top + row.height > scroll && row.top < scroll + height) this.row(row);
    }
    if (cursor) this.cursor(cursor);
    pen.translate(0, scroll);
    this.axis();
  }

  axis() {
    const { pen, scene } = this;
    pen.clearRect(0, 0, scene.width, MARGIN.top - 6);
    const every = 2 ** Math.max(0, Math.ceil(Math.log2(70 / scene.scale)));
    for (let at = Math.ceil(scene.left / every) * every; at <= scene.depth; at += every) {
      const tokens = (at * scene.blockSize).toLocaleString("en");
      this.fill(this.ink, 0.4, scene.x(at), 3, 1, 14);
      this.words(at ? tokens : "token 0", scene.x(at) + 3, 10, 0.7);
    }
  }

  stem(row) {
    const above = this.scene.rows[row.parent];
    const x = this.scene.x(row.start);
    const back = Math.min(8, Math.max(this.scene.scale / 2, 4));
    const [top, middle] = [above.top + above.height - 6, row.top + row.height / 2 - 2];
    this.fill(STEM, 1, x - back, top, 1, middle - top);
    this.fill(STEM, 1, x - back, middle, back, 1);
  }

  row(row) {
    const { scene } = this;
    for (const number of row.branches) this.branch(number, row.top, row.height - 6);
    // They are known only for the pool as the last request left it.
    if (!scene.step) for (const number of row.branches) this.resumes(scene.branches[number], row);
    if (!scene.step) for (const number of row.branches) this.breaks(scene.branches[number], row);
    const label = row.opens ? `▸ ${row.label}` : row.label;
    const x = Math.max(scene.x(row.end ?? row.start) + 7, 2);
    this.words(label, x, row.top + row.height / 2 - 2, row.opens ? 1 : 0.75);
  }

  branch(number, top, height) {
    const { scene } = this;
    const branch = scene.branches[number];
    const cachedEnd = scene.cachedEnd(branch);
    const onPath = scene.path.has(branch);
    const twinEnd = scene.twins.has(branch) && !onPath ? scene.step.twin_blocks : 0;
    const apart = scene.scale >= 5;
    const coat = scene.colouring.coats[number];
    const marks = [...coat.map(([start]) => start), cachedEnd, branch.wrongFrom, twinEnd, branch.end];
    const cuts = marks.filter((at) => at !== null && at >= branch.start && at <= branch.end);
    const last = Math.min(branch.end, scene.position(scene.width));
    for (let from = Math.max(branch.start, Math.floor(scene.position(0))); from < last;) {
      const to = apart ? from + 1 : Math.min(...cuts.filter((at) => at > from));
      const box = [scene.x(from), top, Math.max((to - from) * scene.scale - (apart ? 2 : 0.5), 1), height];
      const colour = scene.paints[coat.findLast(([start]) => start <= from)[1]];
      const strength = !scene.step || onPath || from < twinEnd ? 1 : 0.35;
      if (cachedEnd === null) this.fill(this.ink, 0.04, ...box);
      else {
        if (from < cachedEnd) this.fill(colour, 0.55 * strength, ...box);
        this.outline(colour, strength, 1, box);
        if (from < twinEnd) this.outline(this.ink, 1, 1.5, box, [4, 3]);
        if (from >= (branch.wrongFrom ?? Infinity)) this.outline(scene.wrong, strength, 3, box);
        const text = scene.texts[number]?.[from - branch.start];
        if (text && scene.scale > 36) this.wrapped(text, box, strength * (from < cachedEnd ? 1 : 0.6));
      }
      from = to;
    }
    if (onPath) this.outcome(branch, top, height);
  }

  /** A line through the row, over a triangle, wherever a prompt broke its prefix. */
  breaks(branch, row) {
    const { pen, scene } = this;
    const y = row.top + row.height - 9;
    for (const x of branch.breaks.map((point) => scene.x(point))) {
      this.fill(scene.wrong, 1, x - 1, scene.scale > 36 ? y : row.top, 2, scene.scale > 36 ? 2 : y - row.top + 2);
      pen.beginPath();
      for (const [right, down] of [[0, 0], [5, 8], [-5, 8]]) pen.lineTo(x + right, y + down);
      pen.fill();
    }
  }

  /** A diamond at each boundary from which a model with windows or state can resume. */
  resumes(branch, row) {
    const { pen, scene } = this;
    const y = row.top + row.height - 6;
    let last = -Infinity;
    Object.assign(pen, { fillStyle: this.ink, globalAlpha: 1 }).beginPath();
    for (const point of branch.resumes ?? []) {
      const x = scene.x(point) - (scene.scale >= 5 ? 1 : 0);
      if (x < 0 || x > scene.width || x - last < 1) continue;
      pen.moveTo(x - DIAMOND, y);
      for (const [right, down] of [[0, -1], [1, 0], [0, 1]]) pen.lineTo(x + right * DIAMOND, y + down * DIAMOND);
      last = x;
    }
    pen.fill();
  }

  /** Under the selected request's blocks: what hit, what missed, and where it diverged. */
  outcome(branch, top, height) {
    const { scene } = this;
    const { hit, prompt, divergence } = scene.step;
    for (const [colour, start, end] of [[scene.hit, 0, hit], [scene.miss, hit, prompt]]) {
      const [from, to] = [Math.max(start, branch.start), Math.min(end, branch.end)];
      if (from < to) this.fill(colour, 1, scene.x(from), top + height + 1, (to - from) * scene.scale, 4);
    }
    if (divergence !== null && divergence >= branch.start && divergence < branch.end) {
      this.words("▲", scene.x(divergence) - 5, top + height + 2, 1);
    }
  }

  cursor({ row, block }) {
    const { scene } = this;
    if (!scene.shown.includes(row)) return;
    const width = row.opens ? 80 : Math.max(scene.scale - 2, 2);
    this.outline(this.ink, 1, 2, [scene.x(block ?? row.start), row.top, width, row.height - (row.opens ? 3 : 6)]);
  }

  wrapped(text, [x, y, width, height], alpha) {
    const room = Math.max(Math.floor((height - 2) / LINE), 1);
    const lines = [""];
    for (const word of text.split(/(?<= )/)) {
      const fits = this.pen.measureText((lines.at(-1) + word).trimEnd()).width <= width - 6;
      if (fits || !lines.at(-1) || lines.length === room) lines.push(lines.pop() + word);
      else lines.push(word);
    }
    lines.forEach((line, at) => {
      let shown = line.trimEnd();
      while (shown.length > 1 && this.pen.measureText(shown).width > width - 6) shown = `${shown.slice(0, -2)}…`;
      this.words(shown, x + 3, y + height / 2 + (at - (lines.length - 1) / 2) * LINE, alpha);
    });
  }

  words(text, x, y, alpha) {
    Object.assign(this.pen, { fillStyle: this.ink, globalAlpha: alpha }).fillText(text, x, y);
  }

  fill(colour, alpha, ...box) {
    Object.assign(this.pen, { fillStyle: colour, globalAlpha: alpha }).fillRect(...box);
  }

  outline(colour, alpha, lineWidth, [x, y, width, height], dashes = []) {
    Object.assign(this.pen, { strokeStyle: colour, globalAlpha: alpha, lineWidth }).setLineDash(dashes);
    this.pen.strokeRect(x + 0.5, y + 0.5, width - 1, height - 1);
  }
}

class TreeView {
  constructor(model, root) {
    this.model = model;
    this.scene = new Scene(JSON.parse(model.get("scene")));
    this.canvas = element("canvas", "", { tabIndex: 0, role: "application", ariaLabel: this.scene.help });
    this.painter = new Painter(this.canvas, this.scene);
    this.spacer = element("div", "", {}, this.canvas);
    this.port = element("div", "wm-tree-port", { onscroll: () => this.redraw() }, this.spacer);
    this.caption = element("div", "wm-tree-caption", { ariaLive: "polite" });
    this.hint = element("div", "wm-note wm-tree-hint", {}, this.scene.help);
    this.facts = element("div", "wm-tree-facts", { ariaLive: "polite" });
    this.legend = element("div", "wm-tree-legend");
    // Otherwise JupyterLab takes Enter and the arrows for itself.
    root.dataset.lmSuppressShortcuts = "true";
    root.addEventListener("keydown", (event) => {
      if (!event.ctrlKey && !event.metaKey && event.key !== "Escape") event.stopPropagation();
    });
    root.append(this.stepper(), this.caption, this.toolbar(), this.legend, this.port, this.hint, this.facts);
    this.listen();
    this.showStep(model.get("step"));
  }

  toolbar() {
    const { scene } = this;
    const zoom = (factor) => () => { scene.zoomAt(MARGIN.left, factor); this.redraw(); };
    this.colourButtons = scene.colourings.map((colouring) => button(colouring.name, `Colour by ${colouring.name}`, () => {
      scene.colouring = colouring;
      this.showLegend();
      this.redraw();
    }));
    const reset = button("Reset", "Fold the rows and zoom out", () => {
      Object.assign(scene, { zoom: 1, left: 0, open: new Set([0]) });
      this.chooseStep(-1);
    });
    const colours = scene.colourings.length > 1 ? ["Colour by", ...this.colourButtons] : [];
    return element("div", "wm-tree-bar", {}, ...colours, element("span", "wm-tree-gap"),
      button("+", "Zoom in", zoom(2)), button("−", "Zoom out", zoom(0.5)), reset);
  }

  /** The slider's last place, after every request, stands for the whole log. */
  stepper() {
    const { scene } = this;
    const count = scene.steps.length;
    const go = (place) => this.chooseStep(place < count ? place : -1);
    const move = (by) => go((this.slider.valueAsNumber + by + count + 1) % (count + 1));
    this.slider = element("input", "", { type: "range", max: count, value: count, ariaLabel: "Request" });
    this.slider.oninput = () => go(this.slider.valueAsNumber);
    const finder = element("input", "", { placeholder: "request id", ariaLabel: "Find a request by id" });
    finder.oninput = () => {
      const wanted = finder.value.trim();
      this.chooseStep(scene.steps.findIndex(({ id }) => id === wanted));
      if (wanted && !scene.step) this.caption.textContent = `No request on this slider has the id ${wanted}.`;
    };
    const buttons = [button("◀", "Previous request", () => move(-1)), button("▶", "Next request", () => move(1))];
    for (const each of buttons) {
      each.onkeydown = (event) => {
        const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
        if (by) move(by);
      };
    }
    return count ? element("div", "wm-tree-bar", {}, "Request", ...buttons, this.slider, finder) : "";
  }

  showLegend() {
    const { scene } = this;
    // Python has escaped the names in it.
    this.legend.innerHTML = scene.colouring.legend + (scene.step ? scene.stepLegend : "");
    this.colourButtons.forEach((each, at) => { each.ariaPressed = scene.colourings[at] === scene.colouring; });
  }

  listen() {
    const { canvas, scene, model } = this;
    const pick = (event) => scene.pick(event.offsetX, event.offsetY + this.port.scrollTop);
    let press = null;
    canvas.onpointerdown = (event) => { press = { x: event.offsetX, left: scene.left, dragged: false }; };
    canvas.onpointermove = (event) => {
      if (event.buttons && press && (press.dragged ||= Math.abs(event.offsetX - press.x) > 4)) {
        scene.panTo(press.left + (press.x - event.offsetX) / scene.scale);
        this.redraw();
      } else this.hover(pick(event));
    };
    canvas.onpointerleave = () => this.hover(null);
    canvas.onclick = (event) => { if (!press?.dragged) this.activate(pick(event)); };
    canvas.onkeydown = (event) => this.key(event);
    canvas.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      scene.zoomAt(event.offsetX, Math.exp(-event.deltaY / 300));
      this.redraw();
    }, { passive: false });
    model.on("change:step", () => this.showStep(model.get("step")));
    model.on("change:facts", () => this.showFacts());
    this.observers = [new ResizeObserver(() => this.redraw()), new MutationObserver(() => this.redraw())];
    this.observers[0].observe(this.port);
    this.observers[1].observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
  }

  key(event) {
    const { scene } = this;
    const move = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.key];
    if (move) {
      const at = scene.shown.indexOf(this.cursor?.row);
      const row = scene.shown[at < 0 ? 0 : at + move[0]] ?? this.cursor.row;
      this.cursor = scene.blockOf(row, at < 0 ? 0 : (this.cursor.block ?? 0) + move[1]);
      const { block = row.start } = this.cursor;
      if (scene.x(block) < 0 || scene.x(block + 1) > scene.width) scene.panTo(block - 1);
      const { scrollTop, clientHeight } = this.port;
      this.port.scrollTop = Math.min(Math.max(scrollTop, row.top + row.height - clientHeight), row.top - MARGIN.top);
      this.hover(this.cursor);
    } else if (event.key === "Enter" || event.key === " ") this.activate(this.cursor);
    else if ("+=-".includes(event.key)) scene.zoomAt(scene.x(this.cursor?.block ?? 0), event.key === "-" ? 0.5 : 2);
    else return;
    event.preventDefault();
    this.redraw();
  }

  hover(picked) {
    const { scene } = this;
    this.canvas.style.cursor = picked ? "pointer" : "";
    if (!picked) this.hint.textContent = scene.help;
    else if (picked.row.opens) this.hint.textContent = `${picked.row.label}. Click to open the next of them.`;
    else {
      const branch = scene.branches[picked.branch];
      const state = picked.block < scene.cachedEnd(branch) ? "cached" : "not cached";
      const text = scene.texts[picked.branch]?.[picked.block - branch.start];
      const resumes = branch.resumes?.includes(picked.block + 1) ? "can" : "cannot";
      const ending = branch.resumes && !scene.step ? `, and a hit ${resumes} end after it` : "";
      this.hint.textContent = `Block ${picked.block}, ${state}${ending}${text ? `: ${text}` : "."}`;
    }
  }

  activate(picked) {
    if (picked?.row.opens) {
      this.scene.open.add(picked.row.opens);
      this.scene.arrange();
    } else {
      this.cursor = picked;
      this.block = picked && `${picked.branch}:${picked.block}`;
      this.send("block", this.block ?? "");
      this.showFacts();
    }
    this.redraw();
  }

  chooseStep(index) {
    this.showStep(index);
    this.send("step", index);
  }

  send(name, value) {
    this.model.set(name, value);
    this.model.save_changes();
  }

  showStep(index) {
    const { scene } = this;
    scene.select(index);
    this.slider.value = scene.step ? index : scene.steps.length;
    const idle = scene.steps.length ? "The cache after the last request. Step back to see any other." : "";
    this.caption.textContent = scene.step ? `${scene.step.id}: ${scene.step.caption}` : idle;
    this.showLegend();
    this.spacer.style.height = `${scene.height}px`;
    const row = scene.branches[scene.step?.branch]?.row;
    if (row) this.port.scrollTop = row.top - MAX_HEIGHT / 2;
    this.redraw();
  }

  showFacts() {
    const facts = Object.entries(this.model.get("facts")[this.block] ?? {});
    const lines = facts.flatMap(([name, value]) => [element("span", "wm-label", {}, name), element("span", "wm-value", {}, value)]);
    this.facts.replaceChildren(...(this.block && !facts.length ? [element("span", "wm-note", {}, this.scene.pending)] : lines));
  }

  redraw() {
    this.frame ||= requestAnimationFrame(() => {
      this.frame = 0;
      const { scene, port, canvas } = this;
      const height = Math.min(scene.height, MAX_HEIGHT);
      this.spacer.style.height = `${scene.height}px`;
      port.style.height = canvas.style.height = `${height}px`;
      if (!(scene.width = port.clientWidth)) return;
      this.painter.paint(port.scrollTop, height, this.cursor);
      // A canvas has no elements, so this is all that a test can see of it.
      const rows = scene.shown.map((row) => row.top + row.height / 2);
      canvas.dataset.view = JSON.stringify({ x: scene.x(0), scale: scene.scale, rows });
    });
  }

  close() {
    cancelAnimationFrame(this.frame);
    for (const observer of this.observers) observer.disconnect();
  }
}

function render({ model, el }) {
  const view = new TreeView(model, el);
  return () => view.close();
}

export default { render };
