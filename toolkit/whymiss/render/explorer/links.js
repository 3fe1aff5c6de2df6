// Follow the links between a page's lines and its frames.

/** The lines of a frame and of its callers, innermost first. */
export function linesOf(page, frame) {
  const lines = [];
  for (let at = frame; at >= 0; at = page.frames[at][0] < at ? page.frames[at][0] : -1) lines.push(page.frames[at][1]);
  return lines;
}

/** The frames at a line, and all that they call. */
export function framesUnder(page, line) {
  const under = new Set();
  page.frames.forEach(([caller, own], frame) => (own === line || under.has(caller)) && under.add(frame));
  return under;
}

/** For each line, the functions that it calls. */
export function callees(page) {
  const holder = new Map(page.functions.flatMap((one) => one.lines.map((line) => [line, one])));
  const called = new Map();
  for (const [caller, line] of page.frames) {
    const from = page.frames[caller]?.[1];
    if (from !== undefined && holder.get(from) !== holder.get(line)) {
      called.set(from, (called.get(from) ?? new Set()).add(holder.get(line)));
    }
  }
  return called;
}

export function describeLines(page, frames) {
  const numbers = [...new Set(frames.map((frame) => page.lines[page.frames[frame][1]].number))];
  const listed = numbers.slice(0, 6).join(", ") + (numbers.length > 6 ? ", …" : "");
  return `line${numbers.length > 1 ? "s" : ""} ${listed}`;
}
