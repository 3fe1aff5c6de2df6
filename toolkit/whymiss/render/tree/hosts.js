// Start the tree in a widget, which asks the kernel for more, or in a page, which holds all it has.
import { make, note } from "../explorer/dom.js";
import { connect } from "../explorer/kernel.js";
import { TreeView } from "./view.js";

function render({ model, el }) {
  const { ask, hasStopped, close } = connect(model, el);
  const view = new TreeView(JSON.parse(model.get("scene")), {
    facts: () => model.get("facts"),
    get noFacts() { return hasStopped() ? "The kernel has stopped. Run the cell again to read this block." : "Waiting for the kernel."; },
    set(name, value) {
      if (model.get(name) === value || hasStopped()) return;
      model.set(name, value);
      model.save_changes();
    },
    ask,
  });
  const showFacts = () => view.showFacts();
  model.on("change:facts", showFacts);
  el.append(view.element);
  return () => {
    model.off("change:facts", showFacts);
    close();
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
