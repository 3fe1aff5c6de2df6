// The left pane: each traced function's source, with its margin.
import { button, chooseByKeys, colourOf, duration, highlight, make, note, reveal } from "./dom.js";
import { callees } from "./links.js";

const FEWEST_FOLDED = 5;

export function sourcePane(page, choose) {
  const pane = make("div.wm-x-source", { tabindex: 0, role: "group", "aria-label": "Source" });
  const rows = new Map();
  const unfolders = new Map();
  const called = callees(page);
  const secondsOf = (line) => (line.tracing_seconds ?? 0) + (line.backend_seconds ?? 0);
  const longest = page.lines.reduce((most, line) => Math.max(most, secondsOf(line)), 1e-9);
  let marked = [];

  function lineRow(at) {
    const line = page.lines[at];
    const seconds = secondsOf(line);
    const time = make("span.wm-x-time", {}, seconds >= 0.001 && duration(seconds));
    time.style.setProperty("--share", `${(100 * seconds) / longest}%`);
    time.title = `Tracing ${duration(line.tracing_seconds ?? 0)}, measured. Backend about ${duration(line.backend_seconds ?? 0)}, estimated.`;
    const calls = [...(called.get(at) ?? [])].map((one) =>
      button(`↳ ${one.name}`, () => choose(busiest(one)), `Go into ${one.name}`),
    );
    const text = make(
      "span.wm-x-text",
      {},
      ...(line.text || !line.traced ? highlight(line.text || "") : ["(source not known)"]),
      line.failed && make("span.wm-x-flag.wm-x-failed", { title: line.failed }, "⚑ guard failed"),
      line.broke && make("span.wm-x-flag.wm-x-broke", { title: line.broke }, "✂ graph break"),
      ...calls,
    );
    const row = make(
      `div.wm-x-line.${line.traced ? "" : "wm-x-untraced"}`,
      { "data-line": line.number, onclick: () => choose(at) },
      time,
      make("span.wm-x-count", {}, line.nodes || ""),
      make("span.wm-x-count", {}, line.guards || ""),
      make("span.wm-x-number", { style: line.nodes && `border-color:${colourOf(at)}` }, line.number),
      text,
    );
    rows.set(at, row);
    return row;
  }

  const busiest = ({ lines }) => lines.reduce((a, b) => (secondsOf(page.lines[b]) > secondsOf(page.lines[a]) ? b : a));

  /** A docstring or a branch that was not taken folds to one row. */
  function* folded(lines) {
    let run = [];
    for (const [number, at] of [...lines, null].entries()) {
      if (number && at !== null && !page.lines[at].traced) {
        run.push(at);
        continue;
      }
      const hidden = run;
      const unfold = () => fold.replaceWith(...hidden.map(lineRow));
      const fold = make("div.wm-x-skipped", {}, button(`… ${hidden.length} lines that were not traced`, unfold));
      for (const one of hidden) unfolders.set(one, unfold);
      yield* hidden.length < FEWEST_FOLDED ? hidden.map(lineRow) : [fold];
      if (at !== null) yield lineRow(at);
      run = [];
    }
  }

  const heads = ["time", "nodes", "guards"].map((name, at) => make(at ? "span.wm-x-count" : "span.wm-x-time", {}, name));
  pane.append(make("div.wm-x-line.wm-x-head", {}, ...heads, make("span.wm-x-number"), make("span", {}, "your source")));
  for (const one of page.functions) {
    pane.append(make("div.wm-x-function", {}, make("b", {}, one.name), ` in ${one.file}`), ...folded(one.lines));
  }
  pane.append(note(page.functions.length ? page.remark : "No line of source is known for this compile.") || "");

  const traced = page.functions.flatMap((one) => one.lines).filter((at) => page.lines[at].traced);
  chooseByKeys(pane, () => traced, (at) => rows.get(at) === marked[0], choose);

  /** Mark some lines, and more faintly those that called them. */
  function mark(lines, callers = []) {
    for (const row of marked) row.classList.remove("wm-x-marked", "wm-x-caller");
    marked = [...lines, ...callers].map((at) => (rows.has(at) || unfolders.get(at)(), rows.get(at)));
    marked.forEach((row, at) => row.classList.add(at < lines.length ? "wm-x-marked" : "wm-x-caller"));
    if (marked.length) reveal(pane, marked[0]);
  }

  return { element: pane, mark };
}
