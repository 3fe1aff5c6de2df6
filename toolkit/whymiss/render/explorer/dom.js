// Build elements. Text only ever goes in as text nodes.

/** `make("div.wm-x-row", {title}, ...children)`. Attributes and children that are absent are skipped. */
export function make(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.className = classes.filter(Boolean).join(" ");
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element[key] = value;
    else if (value !== undefined && value !== null && value !== false) element.setAttribute(key, value);
  }
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

export const button = (text, onclick, title) =>
  make("button.wm-x-link", { type: "button", title, onclick: (event) => (event.stopPropagation(), onclick()) }, text);

export const note = (text) => text && make("div.wm-x-note", {}, text);

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(1)} s`;
  return seconds >= 0.001 ? `${Math.round(seconds * 1000)} ms` : "<1 ms";
}

/** One colour for each line, on both sides. The golden angle keeps neighbours apart. */
export const colourOf = (line) => `hsl(${(line * 137.5) % 360} 60% 55%)`;

const TOKEN =
  /(#(?!include|pragma).*|\/\/ .*)|("[^"]*"|'[^']*')|\b(def|class|return|if|elif|else|for|while|in|is|not|and|or|with|as|lambda|try|except|raise|del|None|True|False|auto|const|extern|void)\b/g;

/** Split a line of code into text nodes and coloured spans. */
export function highlight(text) {
  const parts = [];
  let done = 0;
  for (const found of text.matchAll(TOKEN)) {
    parts.push(text.slice(done, found.index), make(`span.wm-${found[1] ? "c" : found[2] ? "s" : "k"}`, {}, found[0]));
    done = found.index + found[0].length;
  }
  return [...parts, text.slice(done)];
}

/** Scroll a pane, and not the notebook, until an element is in sight. */
export function reveal(pane, element) {
  const top = element.getBoundingClientRect().top - pane.getBoundingClientRect().top;
  if (top < 24 || top > pane.clientHeight - 48) pane.scrollTop += top - Math.min(80, pane.clientHeight / 3);
}

/** Let the arrow keys choose among a pane's items, which would otherwise move between cells. */
export function chooseByKeys(pane, items, isChosen, choose) {
  pane.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    event.stopPropagation();
    const all = items();
    const next = all[Math.min(Math.max(all.findIndex(isChosen) + step, 0), all.length - 1)];
    if (next !== undefined) choose(next);
  });
}
