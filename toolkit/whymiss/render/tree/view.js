// A tree with its controls. What the reader chooses narrows it to some requests, or selects one.
import { count, make } from "../explorer/dom.js";
import { Scene } from "./scene.js";
import { searchHeld } from "./search.js";
import { Side } from "./side.js";
import { control, Stepper } from "./stepper.js";
import { KEYS, Viewport } from "./viewport.js";

const TYPING_PAUSE = 200;
const GROUPS = { finding: "Findings", cause: "Causes", span: "Spans of the log" };

export class TreeView {
  /** `host` has `facts()`, `noFacts`, `set(name, value)` and, with a kernel, `ask(question)`. */
  constructor(whole, host) {
    Object.assign(this, { whole, host, colouring: whole.colourings[0].name, turn: 0 });
    const toggle = (subset) => this.choose(subset === this.selection ? null : subset);
    this.viewport = new Viewport((picked) => this.pickBlock(picked), (rows) => this.fetchTexts(rows));
    this.side = new Side(whole, { toggle, goToPrefix: (...place) => this.goToPrefix(...place), goToMatch: (match) => this.goToMatch(match) });
    this.stepper = new Stepper(whole.subsets.filter(({ kind }) => kind === "span"), (...step) => this.select(...step), toggle);
    this.caption = make("div.wm-tree-caption", { "aria-live": "polite" });
    this.legend = make("div.wm-tree-legend");
    const { port, map, hint } = this.viewport;
    const body = make("div.wm-tree-body", {}, make("div.wm-tree-main", {}, port, map), this.side.facts, this.side.element);
    const status = make("div.wm-tree-status", {}, this.caption, this.legend);
    const title = whole.isWhole ? "How to read this" : "Part of a large tree. What is left out, and how to read it";
    const guide = make("details.wm-x-note", {}, make("summary", {}, title), `${whole.guide} ${KEYS}`);
    // Otherwise JupyterLab takes Enter and the arrows for itself.
    const onkeydown = (event) => { if (!event.ctrlKey && !event.metaKey && event.key !== "Escape") event.stopPropagation(); };
    this.element = make("div.wm-tree", { "data-lm-suppress-shortcuts": "true", onkeydown }, this.toolbar(), this.stepper.element, status, body, hint, guide);
    this.element.addEventListener("wm-explore", ({ detail }) => {
      this.choose(whole.subsets.find(({ label }) => label === `${detail.cause}: ${detail.subject}`));
      this.element.scrollIntoView({ block: "nearest" });
    });
    this.show(whole, null);
  }

  toolbar() {
    const { subsets, colourings } = this.whole;
    const oninput = () => {
      clearTimeout(this.typing);
      this.typing = setTimeout(() => this.search(this.finder.value), TYPING_PAUSE);
    };
    this.finder = make("input", { type: "search", placeholder: "Search text, id or hash", "aria-label": "Search", oninput });
    const groups = Object.entries(GROUPS).map(([kind, label]) => {
      const options = subsets.filter((one) => one.kind === kind).map((one) => make("option", { value: one.subset }, one.label));
      return options.length > 0 && make("optgroup", { label }, ...options);
    });
    const onchange = () => this.choose(subsets[this.chooser.value]);
    this.chooser = make("select", { "aria-label": "Show only", hidden: !subsets.length, onchange }, make("option", { value: "" }, "Show only…"), ...groups);
    this.colourButtons = colourings.map(({ name }) => control(name, `Colour by ${name}`, () => this.colourBy(name)));
    const colours = colourings.length > 1 && make("span.wm-tree-group", {}, "Colour by", ...this.colourButtons);
    const zooms = [control("+", "Zoom in", () => this.viewport.zoom(2)), control("−", "Zoom out", () => this.viewport.zoom(0.5))];
    const reset = control("Reset", "Show every request, fold the rows and zoom out", () => this.choose(null));
    return make("div.wm-tree-bar", {}, this.finder, this.chooser, colours, make("span.wm-tree-group", {}, ...zooms, reset));
  }

  /** Ask the kernel, if one is running. Its error goes in the caption. */
  async ask(question) {
    try {
      return await this.host.ask?.(question);
    } catch (error) {
      this.caption.textContent = error.message;
      return null;
    }
  }

  /** A scene comes with the text of its first rows. The kernel has that of any other. */
  async fetchTexts(rows) {
    const { texts, branchNumbers } = this.scene;
    const lacking = rows.flatMap((row) => row.branches).filter((number) => !texts[number]);
    if (!lacking.length) return;
    for (const number of lacking) texts[number] = [];
    const fetched = await this.ask({ texts: lacking.map((number) => branchNumbers[number]) });
    fetched?.forEach((own, at) => (texts[lacking[at]] = own));
    this.viewport.redraw();
  }

  show(data, selection) {
    this.selection = selection;
    this.scene = new Scene(data, selection && { ...selection, requests: data === this.whole ? selection.requests : data.requestNumbers });
    this.chooser.value = selection?.kind in GROUPS ? selection.subset : "";
    this.side.markChosen(selection);
    this.viewport.show(this.scene);
    this.stepper.pause();
    this.pickBlock(null);
    this.colourBy(this.colouring);
    this.select(-1);
  }

  /** Narrow the tree in place of any search. */
  choose(selection) {
    clearTimeout(this.typing);
    this.finder.value = "";
    this.side.showMatches(null);
    this.narrow(selection);
    this.host.set("phrase", "");
  }

  /** Show what the page holds of a selection at once, and the rest when the kernel has sent it. */
  async narrow(selection = null) {
    const turn = ++this.turn;
    this.show(this.whole, selection);
    if (!selection || this.scene.order.length === selection.total) return true;
    const data = await this.ask({ subset: selection.subset, requests: selection.requests });
    if (data && turn === this.turn) this.show(data, selection);
    return turn === this.turn;
  }

  async search(text) {
    const turn = ++this.turn;
    this.host.set("phrase", text);
    if (!text.trim()) return this.side.showMatches(null), this.narrow();
    this.caption.textContent = "Searching…";
    const found = (await this.ask({ search: text })) ?? searchHeld(text, new Scene(this.whole), this.host.facts());
    if (turn !== this.turn) return;
    this.side.showMatches(found);
    const named = found.matches.find(({ id }) => id === text.trim());
    const { total, requests, isPartial } = found;
    const matching = !named && requests.length > 0 && { label: `those with “${text}”`, total, requests, isPartial };
    if ((await this.narrow(matching || null)) && (named || total === 1)) this.goToMatch(named ?? found.matches[0]);
  }

  async goToMatch({ request, id, token, branch, block }) {
    if (request === undefined) return this.viewport.goTo(branch, block);
    const isHeld = this.scene.requestNumbers.includes(request);
    if (!isHeld && !(await this.narrow({ label: `request ${id}`, total: 1, requests: [request] }))) return;
    this.select(this.scene.requestNumbers.indexOf(request));
    const wanted = block ?? Math.floor(token / this.scene.blockSize);
    const holder = [...this.scene.path].find(({ start, end }) => start <= wanted && wanted < end);
    if (holder) this.viewport.goTo(holder.number, wanted);
  }

  goToPrefix(branch, block) {
    if (this.selection || this.scene.step) this.choose(null);
    this.viewport.goTo(branch, block);
  }

  colourBy(name) {
    this.colouring = name;
    this.scene.colouring = this.scene.colourings.find((each) => each.name === name);
    for (const each of this.colourButtons) each.ariaPressed = each.textContent === name;
    this.showLegend();
    this.viewport.redraw();
  }

  /** Select a step, or none for -1. The kernel is not told of one that playing only passes. */
  select(index, isPassing = false) {
    const { scene } = this;
    scene.select(index);
    this.stepper.show(scene.order, index);
    this.caption.textContent = scene.step ? `${scene.step.id}: ${scene.step.caption}` : this.overview();
    this.showLegend();
    this.viewport.scrollTo(scene.branches[scene.step?.branch]?.row);
    if (!isPassing) this.host.set("step", scene.request);
  }

  overview() {
    const { selection, scene } = this;
    if (!selection) return scene.steps.length ? "The cache after the last request." : "";
    const drawn = scene.order.length < selection.total ? `, of which ${scene.order.length.toLocaleString("en")} are drawn` : "";
    return `Only ${selection.label}: ${selection.isPartial ? "at least " : ""}${count(selection.total, "request")}${drawn}.`;
  }

  showLegend() {
    const { scene, whole } = this;
    // Python has escaped the names in it.
    this.legend.innerHTML = scene.colouring.legend + (scene.step ? whole.stepLegend : "") + (scene.twins.size ? whole.twinLegend : "");
  }

  pickBlock(picked) {
    this.block = picked ? `${this.scene.branchNumbers[picked.branch]}:${picked.block}` : "";
    this.host.set("block", this.block);
    this.showFacts();
  }

  showFacts() {
    this.side.showFacts(this.block ? this.host.facts()[this.block] ?? this.host.noFacts : {});
  }

  close() {
    clearTimeout(this.typing);
    this.stepper.pause();
    this.viewport.close();
  }
}
