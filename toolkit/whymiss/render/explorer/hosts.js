// Start the explorer in a widget, which asks the kernel for data, or in a page, which holds it all.
import { explorer } from "./explorer.js";
import { connect } from "./kernel.js";

function render({ model, el }) {
  const { index, data } = JSON.parse(model.get("start"));
  const { ask, close } = connect(model, el);
  const stopped = new Error("The kernel has stopped. Run the cell again to see this.");
  el.append(explorer(index, async (key) => (data[key] ??= await ask({ key })) ?? Promise.reject(stopped)));
  return close;
}

for (const holder of document.querySelectorAll(".wm-explorer-page:has(> script)")) {
  const { index, data } = JSON.parse(holder.querySelector("script").textContent);
  const missing = new Error("This report had no room for that. Open the recording in a notebook to see it.");
  holder.replaceChildren(explorer(index, async (key) => data[key] ?? Promise.reject(missing)));
}

export default { render };
