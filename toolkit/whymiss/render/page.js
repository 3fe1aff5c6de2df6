// What a report's markup does by itself, in a page or in a widget.

/** By cause and not by id, because one result may stand in a page twice. */
function showFindings(event) {
  const share = event.target.closest?.(".wm-split [data-cause]");
  if (!share) return;
  const cards = [...share.closest(".wm").querySelectorAll(".wm-finding")];
  const chosen = cards.filter((card) => card.dataset.cause === share.dataset.cause);
  for (const card of cards) card.classList.toggle("wm-chosen", chosen.includes(card));
  for (const card of chosen) card.closest("details")?.setAttribute("open", "");
  chosen[0]?.scrollIntoView({ block: "nearest" });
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
  document.addEventListener("click", showFindings);
  document.addEventListener("toggle", rememberFold, true);
}

export default { render() {} };
