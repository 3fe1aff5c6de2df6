// What a report's markup does by itself, in a page or in a widget.

function unfold(part) {
  for (let fold = part?.closest("details"); fold; fold = fold.parentNode.closest("details")) fold.open = true;
}

/** By cause and not by id, because one result may stand in a page twice. */
function showFindings(event) {
  const share = event.target.closest?.(".wm-split [data-cause]");
  if (!share) return;
  const cards = [...share.closest(".wm").querySelectorAll(".wm-finding")];
  const chosen = cards.filter((card) => card.dataset.cause === share.dataset.cause);
  for (const card of cards) card.classList.toggle("wm-chosen", chosen.includes(card));
  chosen.forEach(unfold);
  chosen[0]?.scrollIntoView({ block: "nearest" });
}

function explore(event) {
  const link = event.target.closest?.(".wm-explore");
  if (!link) return;
  const card = link.closest(".wm-finding");
  const detail = { id: link.dataset.compile, cause: card.dataset.cause, subject: card.querySelector(".wm-subject").textContent };
  link.closest(".wm").querySelector(".wm-explorer, .wm-tree")?.dispatchEvent(new CustomEvent("wm-explore", { detail }));
}

/** A part of a chart names a choice: an option of a widget's list, or a fold of a page. */
function openChoice(event) {
  const spot = event.target.closest?.(".wm-spots [data-choice]");
  if (!spot) return;
  const named = (selector) =>
    [...spot.closest(".wm").querySelectorAll(selector)].find(
      (one) => one.textContent.replaceAll("\u00a0", " ") === spot.dataset.choice,
    );
  const [option, title] = [named("option"), named("summary")];
  if (option) {
    option.selected = true;
    option.parentNode.dispatchEvent(new Event("change", { bubbles: true }));
  } else unfold(title);
  (option?.parentNode ?? title)?.scrollIntoView({ block: "center" });
}

const SECONDS = { µs: 1e-6, ms: 1e-3, s: 1, min: 60, h: 3600 };

/** A cell's figure, with times in seconds, or NaN if it is text. */
function figureOf(text) {
  const [, number, unit] = text.replaceAll(",", "").match(/^<?([-+]?[\d.]+(?:e[-+]\d+)?) ?(\S*)/) ?? [];
  return Number(number) * (SECONDS[unit] ?? 1);
}

/** A table with pages is sorted by the kernel, which has all its rows. */
function sortRows({ target }) {
  const head = target.closest?.(".wm-table th:not(.wm-paged *)");
  if (!head) return;
  const sign = head.ariaSort === "descending" ? 1 : -1;
  for (const each of head.parentNode.cells) each.ariaSort = null;
  head.ariaSort = sign > 0 ? "ascending" : "descending";
  const [body] = head.closest("table").tBodies;
  const compare = (one, two) => figureOf(one) - figureOf(two) || one.localeCompare(two, "en", { numeric: true });
  const text = (row) => row.cells[head.cellIndex].textContent;
  body.append(...[...body.rows].sort((one, two) => sign * compare(text(one), text(two))));
}

function filterRows({ target: box }) {
  if (!box.matches?.(".wm-filter")) return;
  const wanted = box.value.toLowerCase();
  for (const row of box.nextElementSibling.querySelectorAll("tbody tr")) row.hidden = !row.textContent.toLowerCase().includes(wanted);
}

const openFolds = new WeakMap();

function nameOf(fold) {
  const subject = fold.closest(".wm-finding")?.querySelector(".wm-subject").textContent;
  return `${subject} ${fold.querySelector("summary").textContent.replace(/[\d,]/g, "")}`;
}

/** A widget replaces all its markup when a result grows, which would close every fold. */
function rememberFold({ target: fold }) {
  const widget = fold.matches?.(".wm-fold") && fold.closest(".widget-html-content");
  if (!widget) return;
  if (!openFolds.has(widget)) {
    openFolds.set(widget, new Set());
    new MutationObserver(() => {
      for (const each of widget.querySelectorAll(".wm-fold")) each.open = openFolds.get(widget).has(nameOf(each));
    }).observe(widget, { childList: true });
  }
  openFolds.get(widget)[fold.open ? "add" : "delete"](nameOf(fold));
}

if (!document.whymissListens) {
  document.whymissListens = true;
  for (const listener of [showFindings, explore, openChoice, sortRows]) document.addEventListener("click", listener);
  document.addEventListener("input", filterRows);
  document.addEventListener("toggle", rememberFold, true);
}

export default { render() {} };
