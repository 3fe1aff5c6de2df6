// Two compiles side by side, with only the rows that differ.
import { count, make, note } from "./dom.js";

const COMPARED = ["Guards", "Graph", "Kernels"];
const MOST_ROWS = 200;

export function comparePane(before, after, titles) {
  const columns = (...sides) => make("div.wm-x-columns", {}, ...sides.map((side) => make("div", {}, ...side)));
  const pane = make("div.wm-x-differences", {}, columns(...titles.map((title) => [make("b", {}, title)])));
  for (const name of COMPARED) {
    const [old, now] = [before, after].map((page) => textsOf(page.stages.find((stage) => stage.name === name)));
    const [removed, added] = [without(old, now), without(now, old)];
    const differs = removed.length || added.length;
    pane.append(make("div.wm-x-title", {}, name, make("span.wm-x-aside", {}, differs ? "" : "the same in both")));
    if (differs) pane.append(columns(rows(removed, "removed"), rows(added, "added")));
  }
  return pane;
}

function textsOf({ blocks, noun }) {
  if (noun === "kernel") return blocks.map((block) => block.title);
  const own = blocks.flatMap((block) => block.rows ?? []).filter(([, , style]) => !style || style === "failed");
  return own.map(([text, , style]) => (style ? text.replace(/ {2}# [^#]*$/, "") : text));
}

/** The texts that the others lack. One that comes twice has to be matched twice. */
function without(texts, others) {
  const left = new Map();
  for (const text of others) left.set(text, (left.get(text) ?? 0) + 1);
  return texts.filter((text) => !(left.get(text) && left.set(text, left.get(text) - 1)));
}

function rows(texts, style) {
  const more = texts.length > MOST_ROWS && note(`And ${count(texts.length - MOST_ROWS, "more row")}.`);
  return [...texts.slice(0, MOST_ROWS).map((text) => make(`div.wm-x-row.wm-x-${style}`, {}, text)), more];
}
