// Start the explorer in a widget, which asks the kernel for data, or in a page, which holds it all.
import { explorer } from "./explorer.js";

function render({ model, el }) {
  const { index, data } = JSON.parse(model.get("start"));
  const waiting = new Map();
  const receive = ({ key, json, error }) => {
    for (const [resolve, reject] of waiting.get(key) ?? []) error ? reject(new Error(error)) : resolve((data[key] = JSON.parse(json)));
    waiting.delete(key);
  };
  const ask = (key) =>
    new Promise((...settle) => {
      waiting.set(key, [...(waiting.get(key) ?? []), settle]);
      model.send({ key });
    });
  model.on("msg:custom", receive);
  el.append(explorer(index, async (key) => data[key] ?? ask(key)));
  return () => model.off("msg:custom", receive);
}

for (const holder of document.querySelectorAll(".wm-explorer-page:has(> script)")) {
  const { index, data } = JSON.parse(holder.querySelector("script").textContent);
  const missing = new Error("This report had no room for that. Open the recording in a notebook to see it.");
  holder.replaceChildren(explorer(index, async (key) => data[key] ?? Promise.reject(missing)));
}

export default { render };
