// `initialize` runs once for each page, however many views the widget has.
function initialize({ model }) {
  model.on("msg:custom", ({ name }, buffers) => {
    const href = URL.createObjectURL(new Blob(buffers));
    Object.assign(document.createElement("a"), { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });
}

export default { initialize };
