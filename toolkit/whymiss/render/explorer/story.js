// A function's story: the flow of its pieces between graph breaks, and its cache entries as Python.
import { button, count, make, note } from "./dom.js";
import { rowElement } from "./stage.js";

export function storyPane(story, compiles, position, follow) {
  const pane = make("div.wm-x-stage", { tabindex: 0, role: "group", "aria-label": "Cache entries" });
  if (story.pieces.length > 1 || story.pieces[0]?.breaks.length) pane.append(flow(story.pieces, position, follow));
  pane.append(note(story.about));
  const line = (text, style) => rowElement([text, [], style], follow);
  story.entries.forEach((entry, number) => {
    const { title, outcome, time } = compiles[entry.position];
    const there = (target) => follow(`compile:${entry.position}`, target);
    const keyword = (at) => (at ? "    and " : number ? "elif (" : "if (");
    const others = `${keyword(entry.guards.length)}${count(entry.other_guards, "other guard")}):`;
    const within = (target) => (target.startsWith("stage:") ? there(target.slice(6)) : follow(target));
    pane.append(
      make(
        `div.wm-x-entry.${entry.position === position ? "wm-x-current" : ""}`,
        {},
        make("div.wm-x-row.wm-x-comment", {}, "# ", button(title, () => there()), `: ${[outcome, time].filter(Boolean).join(", ")}`),
        ...entry.guards.map(([text, , style], at) => line(keyword(at) + text + (style ? "  # a later call failed this" : ""), style)),
        rowElement([others, [], "", { [count(entry.other_guards, "other guard")]: "stage:Guards" }], within),
        ...entry.body.map((row) => rowElement(row, within)),
      ),
    );
  });
  if (story.entries.length) pane.append(line("else:"), line("    # Compile again, or past the recompile limit run eagerly.", "comment"));
  return { element: pane };
}

function flow(pieces, position, follow) {
  const open = (piece) => follow(`compile:${piece.positions.includes(position) ? position : piece.positions[0]}`);
  const box = (piece) =>
    make(`span.wm-x-piece.${piece.positions.includes(position) ? "wm-x-current" : ""}`, {}, button(piece.title, () => open(piece)));
  const steps = pieces.flatMap((piece) =>
    piece.breaks.map(([reason, onward]) => {
      const next = onward.length ? onward.map((at) => box(pieces[at])) : [make("i", {}, "the rest was not compiled")];
      return make("div.wm-x-step", {}, box(piece), "→", make("span.wm-x-flag.wm-x-broke", {}, `✂ ${reason}`), "→", ...next);
    }),
  );
  return make("div.wm-x-flow", {}, ...steps);
}
