// The right pane for a stage: blocks of rows, each linked to the lines that it came from.
import { button, chooseByKeys, colourOf, count, highlight, make, note, reveal } from "./dom.js";
import { describeLines } from "./links.js";

const MOST_HIGHLIGHTED = 1500;
const ROWS_IN_A_CHUNK = 100;

/** A row's text, in which each of its links is a button. */
export function rowElement([text, , style, links = {}], follow, plain = false) {
  const names = Object.keys(links);
  const parts = names.length ? text.split(new RegExp(`(${names.join("|")})(?!\\d)`)) : [text];
  const children = parts.flatMap((part) =>
    Object.hasOwn(links, part) ? [button(part, () => follow(links[part]))] : plain || style ? [part] : highlight(part),
  );
  return make(`div.wm-x-row.${style ? `wm-x-${style}` : ""}`, {}, ...children);
}

export function stagePane(page, stage, { chooseFrames, follow }) {
  const pane = make("div.wm-x-stage", { tabindex: 0, role: "group", "aria-label": stage.name }, note(stage.about));
  /** What can be marked: a row, or a block that came from some lines as a whole. */
  const items = [];
  let marked = [];
  let chosen = null;

  function add(element, frames, open, isComment) {
    const item = { element, frames, open, isComment };
    if (frames.length) element.style.borderLeftColor = colourOf(page.frames[frames[0]][1]);
    element.addEventListener("click", () => choose(item));
    items.push(item);
  }

  function choose(item) {
    show([(chosen = item)]);
    chooseFrames(item.frames);
  }

  function fill(holder, rows, linked, open) {
    for (let first = 0; first < rows.length; first += ROWS_IN_A_CHUNK) {
      const chunk = rows.slice(first, first + ROWS_IN_A_CHUNK);
      const elements = chunk.map((row) => rowElement(row, follow, rows.length > MOST_HIGHLIGHTED));
      if (linked) chunk.forEach((row, at) => add(elements[at], row[1] ?? [], open, row[2] === "comment"));
      holder.append(make("div.wm-x-chunk", { style: `contain-intrinsic-height:auto ${chunk.length * 18}px` }, ...elements));
    }
  }

  for (const block of stage.blocks) {
    const rows = stage.blocks[block.same_as]?.rows ?? block.rows ?? [];
    const isWhole = stage.noun === "kernel";
    const aside = block.frames?.length ? describeLines(page, block.frames) : !isWhole && count(rows.length, "row");
    const title = make("summary.wm-x-title", { hidden: !block.title && "" }, block.title, make("span.wm-x-aside", {}, aside));
    const fold = make("details", { open: !block.is_folded && "" }, title);
    const ensureFilled = () => fold.children.length === 1 && fill(fold, rows, false);
    if (isWhole) {
      add(title, block.frames ?? [], () => (ensureFilled(), (fold.open = true)));
      fold.addEventListener("toggle", ensureFilled);
      fold.addEventListener("click", (event) => event.target.closest(".wm-x-row") && chooseFrames(block.frames ?? []));
    } else fill(fold, rows, true, () => (fold.open = true));
    pane.append(fold);
  }

  const isInSight = (item) => item.element.matches("summary") || item.element.closest("details").open;
  chooseByKeys(pane, () => items.filter((item) => !item.isComment && isInSight(item)), (item) => item === chosen, (item) => {
    choose(item);
    reveal(pane, item.element);
  });

  function show(found) {
    for (const { element } of marked) element.classList.remove("wm-x-marked");
    for (const { element } of (marked = found)) element.classList.add("wm-x-marked");
  }

  /** Bring the marked item at a position into sight. */
  function visit(position) {
    const found = marked.filter((item) => !item.isComment);
    chosen = found.at(position % found.length);
    chosen?.open();
    if (chosen) reveal(pane, chosen.element);
  }

  /** Mark all that came from some frames, and return how many things that is. */
  function mark(frames) {
    if (stage.noun === "kernel") for (const { element } of marked) element.parentNode.open = false;
    show(items.filter((item) => item.frames.some((frame) => frames.has(frame))));
    visit(0);
    return marked.filter((item) => !item.isComment).length;
  }

  return { element: pane, mark, visit, noun: stage.noun, hasLinks: items.some((item) => item.frames.length) };
}
