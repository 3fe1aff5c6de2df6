// Ask a widget's kernel questions. An answer is null once the kernel has stopped.
const WATCH_MILLISECONDS = 500;

export function connect(model, el) {
  const waiting = new Map();
  // A widget gets no event when its kernel is shut down, and a busy kernel is just as silent.
  const kernel = model.widget_manager?.kernel;
  const hasStopped = () => kernel?.isDisposed || kernel?.status === "dead" || el.closest(".jupyter-widgets-disconnected");
  const receive = ({ ticket, json, error }) => {
    const [resolve, reject] = waiting.get(ticket) ?? [];
    if (waiting.delete(ticket)) error ? reject(new Error(error)) : resolve(JSON.parse(json));
  };
  const ask = (question) =>
    new Promise((resolve, reject) => {
      if (hasStopped()) return resolve(null);
      const ticket = Math.random(); // Every view of the widget hears every answer.
      waiting.set(ticket, [resolve, reject]);
      model.send({ ...question, ticket });
    });
  const watch = setInterval(() => {
    if (!hasStopped()) return;
    for (const [resolve] of waiting.values()) resolve(null);
    waiting.clear();
  }, WATCH_MILLISECONDS);
  const close = () => {
    model.off("msg:custom", receive);
    clearInterval(watch);
  };
  model.on("msg:custom", receive);
  return { ask, hasStopped, close };
}
