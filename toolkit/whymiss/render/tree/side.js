// The lists beside a tree: a block's facts, the adapters, the ranked prefixes and what a search found.
import { count, make, note } from "../explorer/dom.js";

export const percent = (share) => `${(100 * share).toFixed(1)}%`;

const FACT_PLACES = { text: -1, hash: 1, parent: 1 };
const PARTIAL = "This page holds only part of the text. A notebook with a running kernel searches all of it.";

export class Side {
  /** `actions` has `toggle(subset)`, `goToPrefix(branch, block)` and `goToMatch(match)`. */
  constructor({ subsets, rankings }, actions) {
    this.actions = actions;
    this.facts = make("div.wm-tree-facts", { "aria-live": "polite" });
    this.tabs = make("div.wm-x-tabs", { role: "tablist" });
    this.list = make("div.wm-tree-list");
    this.element = make("div.wm-tree-side", {}, this.tabs, this.list);
    this.panels = new Map();
    this.adapterRows = new Map();
    const adapters = subsets.filter(({ kind }) => kind === "adapter");
    if (adapters.length) this.panels.set("Adapters", this.adapterTable(adapters));
    for (const [name, ranked] of Object.entries(rankings)) {
      const lines = ranked.map((one) => (typeof one === "string" ? note(one) : this.prefix(one)));
      if (lines.length) this.panels.set(name, make("div", {}, ...lines));
    }
    this.open();
  }

  open(wanted = this.opened) {
    const name = (this.opened = this.panels.has(wanted) ? wanted : this.panels.keys().next().value);
    const tab = (each) => make("button", { role: "tab", "aria-selected": `${each === name}`, onclick: () => this.open(each) }, each);
    this.tabs.replaceChildren(...[...this.panels.keys()].map(tab));
    this.list.replaceChildren(this.panels.get(name) ?? note("Click a block to see its facts here."));
  }

  adapterTable(adapters) {
    for (const adapter of adapters) {
      const { label, hash, colour, total, tokens, rate } = adapter;
      const name = make("button", {}, make("span", { style: `color:${colour}` }, "■ "), label);
      const cells = [name, hash, total.toLocaleString("en"), percent(rate)].map((cell) => make("td", {}, cell));
      const title = `${count(tokens, "prompt token")}. Click to see its blocks, and their twins under other adapters.`;
      this.adapterRows.set(adapter, make("tr", { title, onclick: () => this.actions.toggle(adapter) }, ...cells));
    }
    const heads = ["adapter", "hash", "requests"].map((name) => make("th", {}, name));
    const head = make("tr", {}, ...heads, make("th", { "aria-sort": "ascending" }, "hit rate"));
    return make("table.wm-table", {}, make("thead", {}, head), make("tbody", {}, ...this.adapterRows.values()));
  }

  prefix({ branch, block, figure, place, text }) {
    const onclick = () => this.actions.goToPrefix(branch, block);
    return make("button.wm-tree-item", { onclick, disabled: branch === null }, make("b", {}, figure), ` ${place}`, make("div.wm-value", {}, text));
  }

  markChosen(selection) {
    for (const [adapter, row] of this.adapterRows) row.classList.toggle("wm-chosen", adapter === selection);
  }

  showMatches(found) {
    if (!found) return this.panels.delete("Found") && this.open();
    const item = (match) =>
      make("button.wm-tree-item", { onclick: () => this.actions.goToMatch(match) }, make("b", {}, match.id), match.token >= 0 && ` at token ${match.token.toLocaleString("en")}`);
    const rest = found.total > found.matches.length && `And ${(found.total - found.matches.length).toLocaleString("en")} more. replay.find(text) lists them all.`;
    const verdict = found.isPartial ? `${found.total ? "There may be more." : "Not found here."} ${PARTIAL}` : !found.total && "Nothing has that text, id or hash.";
    this.panels.set("Found", make("div", {}, note(verdict), ...found.matches.map(item), note(rest)));
    this.open("Found");
  }

  /** `facts` are names with values, or a sentence that says why there are none. */
  showFacts(facts) {
    const line = ([name, value]) => [make("span.wm-label", {}, name), make("span.wm-value", {}, value)];
    const place = ([name]) => FACT_PLACES[name] ?? 0;
    const lines = Object.entries(typeof facts === "object" ? facts : {}).sort((one, two) => place(one) - place(two)).flatMap(line);
    this.facts.replaceChildren(...(typeof facts === "string" ? [note(facts)] : lines));
  }
}
