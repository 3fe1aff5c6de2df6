// The canvas of a tree and its small map: scrolling, zooming, and picking blocks by pointer or keys.
import { make } from "../explorer/dom.js";
import { Painter } from "./painter.js";
import { MARGIN } from "./scene.js";

const MAX_HEIGHT = 490;
const ROOM_FOR_FACTS_BESIDE = 380;
const HELP = "Point at a block to read it.";
export const KEYS = "The arrow keys and Enter choose a block. Ctrl and the wheel zoom, and a drag pans.";

export class Viewport {
  /** `onBlock` is given the block that was picked, or null, and `onSight` the rows that were drawn. */
  constructor(onBlock, onSight) {
    Object.assign(this, { onBlock, onSight });
    this.canvas = make("canvas", { tabindex: 0, role: "application", "aria-label": KEYS });
    this.map = make("canvas.wm-tree-map", { title: "Every row, folded or not. Click to go to one.", onclick: (event) => this.jump(event) });
    this.painters = { tree: new Painter(this.canvas), map: new Painter(this.map) };
    this.spacer = make("div", {}, this.canvas);
    this.port = make("div.wm-tree-port", { onscroll: () => this.redraw() }, this.spacer);
    this.hint = make("div.wm-x-status.wm-tree-hint", {}, HELP);
    this.listen();
  }

  show(scene) {
    Object.assign(this, { scene, cursor: null });
    this.port.scrollTop = 0;
    this.redraw();
  }

  listen() {
    const { canvas } = this;
    const pick = (event) => this.scene.pick(event.offsetX, event.offsetY + this.port.scrollTop);
    let press = null;
    canvas.onpointerdown = (event) => { press = { x: event.offsetX, left: this.scene.left, dragged: false }; };
    canvas.onpointermove = (event) => {
      if (event.buttons && press && (press.dragged ||= Math.abs(event.offsetX - press.x) > 4)) {
        this.scene.panTo(press.left + (press.x - event.offsetX) / this.scene.scale);
        this.redraw();
      } else this.hover(pick(event));
    };
    canvas.onpointerleave = () => this.hover(null);
    canvas.onclick = (event) => { if (!press?.dragged) this.activate(pick(event)); };
    canvas.onkeydown = (event) => this.key(event);
    canvas.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.zoom(Math.exp(-event.deltaY / 300), event.offsetX);
    }, { passive: false });
    this.observers = [new ResizeObserver(() => this.redraw()), new MutationObserver(() => this.redraw())];
    this.observers[0].observe(this.port);
    this.observers[1].observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
  }

  zoom(factor, x = MARGIN.left) {
    this.scene.zoomAt(x, factor);
    this.redraw();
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
    if (!picked) this.hint.textContent = HELP;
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
    } else this.onBlock((this.cursor = picked));
    this.redraw();
  }

  jump({ offsetY }) {
    const at = Math.floor((offsetY / this.map.clientHeight) * this.scene.rows.length);
    const row = this.scene.rows.findLast((each, place) => place <= at && !each.opens);
    if (row) this.goTo(row.branches[0]);
  }

  /** Bring a block out of its fold and into sight, and pick it. */
  goTo(number, block) {
    const { scene } = this;
    const { row, start } = scene.branches[number];
    scene.revealed = scene.lineage(number);
    scene.arrange();
    this.scrollTo(row);
    if (scene.zoom > 1) scene.panTo((block ?? start) - 1);
    this.activate(scene.blockOf(row, block ?? start));
  }

  scrollTo(row) {
    this.resize();
    const top = row?.top - this.port.scrollTop;
    if (top < MARGIN.top || top > MAX_HEIGHT - row?.height) this.port.scrollTop = row.top - MAX_HEIGHT / 3;
    this.redraw();
  }

  resize() {
    const height = Math.min(this.scene.height, MAX_HEIGHT);
    this.spacer.style.height = `${this.scene.height}px`;
    this.port.style.height = this.canvas.style.height = this.map.style.height = `${height}px`;
    this.port.classList.toggle("wm-tree-short", height < ROOM_FOR_FACTS_BESIDE);
    this.map.hidden = this.scene.shown.length === this.scene.rows.length && this.scene.height === height;
    return height;
  }

  redraw() {
    this.frame ||= requestAnimationFrame(() => {
      this.frame = 0;
      const { scene, port, canvas } = this;
      const height = this.resize();
      if (!(scene.width = port.clientWidth)) return;
      const { scrollTop } = port;
      this.painters.tree.paint(scene, scrollTop, height, this.cursor);
      const inSight = new Set(scene.shown.filter((row) => row.top + row.height > scrollTop && row.top < scrollTop + height));
      if (!this.map.hidden) this.painters.map.map(scene, (row) => inSight.has(row));
      if (scene.hasRoomForText) this.onSight([...inSight]);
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
