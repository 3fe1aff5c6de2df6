// The explorer: a list of compiles, their source at the left, and a tab for each stage at the right.
import { comparePane } from "./compare.js";
import { button, count, make, note } from "./dom.js";
import { describeLines, framesUnder, linesOf } from "./links.js";
import { sourcePane } from "./source.js";
import { stagePane } from "./stage.js";
import { storyPane } from "./story.js";
import { timePane } from "./time.js";

const TABS = ["Cache entries", "Bytecode", "As Python", "Guards", "Graph", "ATen", "Kernels", "Time", "Compare", "Summary"];
const TAB_FOR_CAUSE = { first_compile: "Time", graph_break: "Summary", compile_error: "Summary" };
const HINT = "Choose a line to see what it became, or anything on the right to see its line.";

/** `fetch(key)` returns a promise of the data for a key such as "page/0". */
export function explorer(index, fetch) {
  const { compiles } = index;
  const options = () => compiles.map((one, at) => make("option", { value: at }, one.title));
  const list = make("select", { "aria-label": "Compile", onchange: () => open(Number(list.value), tab) }, ...options());
  const facts = make("span.wm-x-facts");
  const tabs = TABS.map((name) => make("button", { type: "button", role: "tab", onclick: () => showTab(name) }, name));
  const [left, right] = [make("div.wm-x-left"), make("div.wm-x-right", { role: "tabpanel" })];
  const status = make("div.wm-x-status", { role: "status" });
  const root = make(
    "div.wm-explorer",
    { "data-lm-suppress-shortcuts": "true" },
    make("div.wm-x-bar", {}, list, facts, make("div.wm-x-tabs", { role: "tablist" }, ...tabs)),
    make("div.wm-x-panes", {}, left, right),
    status,
  );
  let position, page, source, pane, tab, line;
  /** An answer that comes after the reader has moved on is dropped. */
  let turn = 0;

  const actions = {
    follow(target, then) {
      const [kind, name] = target.split(":");
      return kind === "stage" ? showTab(name) : open(Number(name), then ?? tab);
    },
    chooseLine(at) {
      source.mark([(line = at)]);
      markPane();
    },
    chooseFrames(frames) {
      const chains = frames.map((frame) => linesOf(page, frame));
      const own = [...new Set(chains.map((chain) => chain[0]))];
      source.mark(own, [...new Set(chains.flat())].filter((at) => !own.includes(at)));
      line = own[0];
      status.textContent = own.length ? `That came from ${describeLines(page, frames)}.` : "The line that this came from is not known.";
    },
  };

  function markPane() {
    pane?.markLine?.(line);
    if (line === undefined || !pane?.mark) return (status.textContent = HINT);
    const [found, { number }] = [pane.mark(framesUnder(page, line)), page.lines[line]];
    let visited = 0;
    const step = (by) => () => pane.visit((visited += by));
    const none = pane.hasLinks ? `No ${pane.noun} is known to come from line ${number}.` : "No link to the source is known here.";
    status.replaceChildren(found ? `Line ${number}: ${count(found, pane.noun)}. ` : none);
    if (found > 1) status.append(button("‹ previous", step(-1)), " · ", button("next ›", step(1)));
  }

  async function paneFor(name) {
    if (name === "Time") return timePane(page, index, position, actions);
    if (name === "Compare") return comparison();
    if (name === "Cache entries") return storyPane(await fetch(`story/${position}`), compiles, position, actions.follow);
    const stage = name === "As Python" ? await fetch(`python/${position}`) : page.stages.find((one) => one.name === name);
    return stagePane(page, stage, actions);
  }

  async function comparison() {
    if (compiles.length < 2) return { element: make("div.wm-x-stage", {}, note("There is no other compile to compare with.")) };
    const [shown, body] = [page, make("div")];
    const other = make("select", { "aria-label": "Compare with", onchange: () => compare() }, ...options());
    const later = compiles.findIndex((one) => one.earlier === position);
    other.value = compiles[position].earlier ?? (later >= 0 ? later : Number(!position));
    const inOrder = (...pair) => (other.value < position ? pair : pair.reverse());
    const titles = () => inOrder(compiles[other.value].title, compiles[position].title);
    const compare = () =>
      fetch(`page/${other.value}`).then(
        (fetched) => body.replaceChildren(comparePane(...inOrder(fetched, shown), titles())),
        (error) => body.replaceChildren(note(error.message)),
      );
    await compare();
    return { element: make("div.wm-x-stage", { tabindex: 0 }, make("div.wm-x-note", {}, "Only what differs from ", other), body) };
  }

  /** Wait for data, and show why if none comes. Returns nothing then, or if it is no longer wanted. */
  async function awaited(promise) {
    const own = ++turn;
    right.replaceChildren(note("Waiting for the kernel…"));
    const data = await promise.catch((error) => void (own === turn && right.replaceChildren(note(error.message))));
    return own === turn ? data : undefined;
  }

  async function showTab(name) {
    tab = name;
    tabs.forEach((one) => one.setAttribute("aria-selected", one.textContent === name));
    if (!page) return open(position, name);
    const made = await awaited(paneFor(name));
    if (!made) return;
    right.replaceChildren((pane = made).element);
    markPane();
  }

  /** Open a compile at a tab. With none, open it at the line and the tab that explain `cause`. */
  async function open(at, name, cause = "") {
    const { outcome, colour, time } = compiles[(list.value = position = at)];
    facts.replaceChildren(make("span", { style: `color:${colour}` }, "■ "), [outcome, time].filter(Boolean).join(", "));
    left.replaceChildren();
    page = pane = line = undefined;
    const fetched = await awaited(fetch(`page/${at}`));
    if (!fetched) return;
    left.replaceChildren((source = sourcePane((page = fetched), actions.chooseLine)).element);
    const failed = page.stages[0].blocks[0]?.rows.find(([, , style]) => style === "cause");
    const flagged = cause === "graph_break" ? page.lines.findLastIndex((one) => one.broke) : page.frames[failed?.[1]?.[0]]?.[1];
    if (!name && flagged >= 0) source.mark([(line = flagged)]);
    const hasKernels = page.stages.some((one) => one.noun === "kernel" && one.blocks.length);
    await showTab(name ?? TAB_FOR_CAUSE[cause] ?? (failed ? "Guards" : hasKernels ? "Kernels" : "Graph"));
  }

  // A finding's button names its compile by id. After a reset, or on several ranks, ids repeat.
  root.addEventListener("wm-explore", ({ detail: { id, cause } }) => {
    const at = compiles.findIndex((one) => one.id === id);
    if (at >= 0) open(at, undefined, cause);
    root.scrollIntoView({ block: "nearest" });
  });
  open(index.opens_at[0], undefined, index.opens_at[1]);
  return root;
}
