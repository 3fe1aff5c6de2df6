// Where the time went: icicles by line and by module, and a timeline of compiles for each rank.
import { count, duration, make, note } from "./dom.js";

const NARROWEST = 0.002;
const NARROWEST_LABELLED = 0.07;
const percent = (share) => `${100 * share}%`;

export function timePane(page, index, position, { chooseLine, follow }) {
  const pane = make("div.wm-x-stage.wm-x-charts", { tabindex: 0, role: "group", "aria-label": "Time" }, note(page.about_time));
  const boxes = [];
  const keys = [key("var(--wm-x-traced)", "tracing (measured)"), key("var(--wm-x-estimated)", "backend (estimated)")];
  pane.append(make("div.wm-x-keys", {}, ...keys));
  for (const [title, cells] of Object.entries(page.icicles)) {
    if (cells.some(secondsOf)) pane.append(make("b", {}, title), icicle(cells, chooseLine, boxes));
  }
  pane.append(make("b", {}, "All compiles, in time"), ...timeline(index, position, follow));
  const markLine = (line) => boxes.forEach(([own, box]) => box.classList.toggle("wm-x-current", own === line));
  return { element: pane, markLine };
}

const secondsOf = ([, , traced, estimated]) => traced + estimated;
const key = (colour, label) => make("span", {}, make("span", { style: `color:${colour}` }, "■ "), label);

/** Each box is as wide as its time, under the box that called it. */
function icicle(cells, chooseLine, boxes) {
  const total = cells.reduce((sum, cell) => sum + (cell[0] < 0 ? secondsOf(cell) : 0), 0);
  const chart = make("div.wm-x-icicle");
  const next = new Map([[-1, { left: 0, depth: 0 }]]);
  let deepest = 0;
  cells.forEach((cell, at) => {
    const [parent, label, traced, estimated, nodes, line] = cell;
    const [slot, width] = [next.get(parent), secondsOf(cell) / total];
    if (!slot || width < NARROWEST) return;
    const title = `${label}\nTracing ${duration(traced)}, backend about ${duration(estimated)}, ${count(nodes, "node")}`;
    const style = `left:${percent(slot.left)};width:${percent(width)};top:${slot.depth * 21}px;--share:${percent(traced / secondsOf(cell))}`;
    const onclick = () => line !== null && line !== undefined && chooseLine(line);
    const text = [make("b", {}, duration(secondsOf(cell))), ` ${label}`];
    const box = make("button", { type: "button", title, style, onclick }, ...(width < NARROWEST_LABELLED ? [] : text));
    chart.append(box);
    boxes.push([line, box]);
    next.set(at, { left: slot.left, depth: slot.depth + 1 });
    deepest = Math.max(deepest, slot.depth);
    slot.left += width;
  });
  chart.style.height = `${(deepest + 1) * 21}px`;
  return chart;
}

function timeline({ compiles, phases }, position, follow) {
  const end = compiles.reduce((last, one) => Math.max(last, one.spans.at(-1)?.[2] ?? 0), 0);
  if (!end) return [note("This log has no times.")];
  const lanes = new Map();
  const used = new Set();
  compiles.forEach((one, at) => {
    if (!lanes.has(one.lane)) lanes.set(one.lane, make("div.wm-x-lane"));
    for (const [phase, start, stop] of one.spans) {
      const [label, colour] = phases[phase] ?? phases.other;
      if ((stop - start) / end < NARROWEST / 10 && start > one.spans[0][1]) continue;
      used.add(phase);
      const style = `left:${percent(start / end)};width:${percent((stop - start) / end)};background:${colour}`;
      const attributes = { style, title: `${one.title}\n${label}, ${duration(stop - start)}`, onclick: () => follow(`compile:${at}`) };
      lanes.get(one.lane).append(make(`span.${at === position ? "wm-x-current" : ""}`, attributes));
    }
  });
  const keys = Object.entries(phases).filter(([phase]) => used.has(phase)).map(([, [label, colour]]) => key(colour, label));
  return [
    ...[...lanes].flatMap(([name, lane]) => (lanes.size > 1 ? [note(name), lane] : [lane])),
    make("div.wm-x-axis", {}, make("span", {}, "0"), make("span", {}, "this compile is drawn taller"), make("span", {}, duration(end))),
    make("div.wm-x-keys", {}, ...keys),
  ];
}
