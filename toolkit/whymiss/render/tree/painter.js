// Paint a scene on a canvas.
import { MARGIN } from "./scene.js";

const LINE = 11.5;
const DIAMOND = 5;
const STEM = "#9aa0a6";

export class Painter {
  constructor(canvas) {
    this.canvas = canvas;
    this.pen = canvas.getContext("2d");
  }

  paint(scene, scroll, height, cursor) {
    const { canvas, pen } = this;
    this.scene = scene;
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

  /** Every row in miniature, folded or not. Those in the viewport have a mark at the left. */
  map(scene, isInSight) {
    const { canvas, pen } = this;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight];
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    pen.scale(devicePixelRatio, devicePixelRatio);
    const depth = scene.rows.reduce((most, row) => Math.max(most, row.end ?? 0), 1);
    const ink = getComputedStyle(canvas).color;
    const pitch = height / scene.rows.length;
    scene.rows.forEach((row, at) => {
      for (const number of row.branches) {
        scene.colouring.coats[number].forEach(([start, paint], place, coat) => {
          const end = coat[place + 1]?.[0] ?? scene.branches[number].end;
          const box = [(start / depth) * width, at * pitch, Math.max(((end - start) / depth) * width, 1), Math.max(pitch * 0.8, 1)];
          this.fill(scene.paints[paint], Math.min(0.6, pitch + 0.05), ...box);
        });
      }
    });
    scene.rows.forEach((row, at) => isInSight(row) && this.fill(ink, 1, 0, at * pitch, 3, Math.max(pitch, 2)));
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
    const twinEnd = scene.bright?.has(branch) ? 0 : scene.twins.get(branch) ?? 0;
    const wrongFrom = scene.step && scene.request < branch.wrongSince ? null : branch.wrongFrom;
    const apart = scene.scale >= 5;
    const coat = scene.colouring.coats[number];
    const marks = [...coat.map(([start]) => start), cachedEnd, wrongFrom, twinEnd, branch.end];
    const cuts = marks.filter((at) => at !== null && at >= branch.start && at <= branch.end);
    const last = Math.min(branch.end, scene.position(scene.width));
    for (let from = Math.max(branch.start, Math.floor(scene.position(0))); from < last;) {
      const to = apart ? from + 1 : Math.min(...cuts.filter((at) => at > from));
      const box = [scene.x(from), top, Math.max((to - from) * scene.scale - (apart ? 2 : 0.5), 1), height];
      const colour = scene.paints[coat.findLast(([start]) => start <= from)[1]];
      const strength = !scene.bright || scene.bright.has(branch) || from < twinEnd ? 1 : 0.35;
      if (cachedEnd === null) this.fill(this.ink, 0.04, ...box);
      else {
        if (from < cachedEnd) this.fill(colour, 0.55 * strength, ...box);
        this.outline(colour, strength, from < cachedEnd ? 1 : 1.5, box);
        // A dark colour's outline alone would vanish in a dark theme.
        if (from >= cachedEnd) this.outline(this.ink, 0.3 * strength, 1, box);
        if (from < twinEnd) this.outline(this.ink, 1, 1.5, box, [4, 3]);
        if (from >= (wrongFrom ?? Infinity)) this.outline(scene.wrong, strength, 3, box);
        const text = scene.texts[number]?.[from - branch.start];
        if (text && scene.hasRoomForText) this.wrapped(text, box, Math.max(strength * (from < cachedEnd ? 1 : 0.7), 0.45));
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
      this.fill(scene.wrong, 1, x - 1, scene.hasRoomForText ? y : row.top, 2, scene.hasRoomForText ? 2 : y - row.top + 2);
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
