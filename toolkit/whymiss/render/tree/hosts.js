// Start the tree in a widget, which asks the kernel for more, or in a page, which holds all it has.
import { make, note } from "../explorer/dom.js";
import { TreeView } from "./view.js";

const WATCH_MILLISECONDS = 500;

function render({ model, el }) {
  const waiting = new Map();
  // A widget gets no event when its kernel is shut down, and a busy kernel is just as silent.
  const kernel = model.widget_manager?.kernel;
  const hasStopped = () => kernel?.isDisposed || kernel?.status === "dead" || el.closest(".jupyter-widgets-disconnected");
  const receive = ({ ticket, json, error }) => {
    const [resolve, reject] = waiting.get(ticket) ?? [];
    if (waiting.delete(ticket)) error ? reject(new Error(error)) : resolve(JSON.parse(json));
  };
  const view = new TreeView(JSON.parse(model.get("scene")), {
    facts: () => model.get("facts"),
    get noFacts() { return hasStopped() ? "The kernel has stopped. Run the cell again to read this block." : "Waiting for the kernel."; },
    set(name, value) {
      if (model.get(name) === value || hasStopped()) return;
      model.set(name, value);
      model.save_changes();
    },
    ask: (question) =>
      new Promise((resolve, reject) => {
        if (hasStopped()) return resolve(null);
        const ticket = Math.random(); // Every view of the widget hears every answer.
        waiting.set(ticket, [resolve, reject]);
        model.send({ ...question, ticket });
      }),
  });
  const showFacts = () => view.showFacts();
  const watch = setInterval(() => {
    if (!hasStopped()) return;
    for (const [resolve] of waiting.values()) resolve(null);
    waiting.clear();
  }, WATCH_MILLISECONDS);
  model.on("msg:custom", receive);
  model.on("change:facts", showFacts);
  el.append(view.element);
  return () => {
    model.off("msg:custom", receive);
    model.off("change:facts", showFacts);
    clearInterval(watch);
    view.close();
  };
}

for (const holder of document.querySelectorAll(".wm-tree-page:has(> script)")) {
  const { scene, facts, explained } = JSON.parse(holder.querySelector("script").textContent);
  const selected = make("div.wm-tree-selected");
  const view = new TreeView(scene, {
    facts: () => facts,
    noFacts: "A report describes only the blocks of its first rows. A notebook has all.",
    set(name, request) {
      if (name !== "step") return;
      selected.innerHTML = explained[request] ?? ""; // Python has escaped the text in it.
      const isLeftOut = request >= 0 && !explained[request] && Object.keys(explained).length > 0;
      if (isLeftOut) selected.append(note("This report had no room for this request's text. A notebook has all."));
    },
  });
  holder.replaceChildren(view.element, selected);
}

export default { render };
