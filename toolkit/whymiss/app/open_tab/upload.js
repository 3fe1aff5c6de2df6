// A Jupyter server closes the connection on a message over 10 MB. So an upload goes in pieces, and
// each waits for the kernel to have written the last.

const PIECE = 2 * 2 ** 20;

function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

class Uploader {
  constructor(model, root) {
    this.model = model;
    const input = element("input", { type: "file", multiple: model.get("takes_several"), hidden: true });
    input.onchange = () => {
      this.upload([...input.files]);
      input.value = ""; // Or the same file could not be chosen twice.
    };
    const className = "lm-Widget jupyter-widgets jupyter-button widget-button";
    this.button = element("button", { className, title: "Or drop a file on this button" }, "Upload");
    this.button.onclick = () => (this.current ? this.stop("Cancelled.") : input.click());
    this.button.ondragover = (event) => event.preventDefault();
    this.button.ondrop = (event) => {
      event.preventDefault();
      this.upload([...event.dataTransfer.files].slice(0, input.multiple ? undefined : 1));
    };
    this.bar = element("progress", { hidden: true });
    this.status = element("span", { role: "status" });
    root.append(element("div", { className: "wm-upload" }, input, this.button, this.bar, this.status));
    model.on("msg:custom", (reply) => { if (reply.upload === this.current) this.answered?.(reply); });
  }

  async upload(files) {
    if (!files.length) return;
    const upload = this.current = Math.random().toString(36);
    const ask = (message, buffers) => new Promise((resolve, reject) => {
      if (upload !== this.current) return;
      this.answered = ({ problem }) => (problem ? reject(new Error(problem)) : resolve());
      this.model.send({ ...message, upload }, undefined, buffers);
    });
    const bytes = files.reduce((sum, file) => sum + file.size, 0);
    Object.assign(this.bar, { hidden: false, max: bytes, value: 0 });
    this.button.textContent = "Cancel upload";
    this.status.textContent = "Waiting for the kernel…";
    try {
      await ask({ step: "begin", names: files.map((file) => file.name), bytes });
      for (const [index, file] of files.entries()) {
        for (let at = 0; at < file.size; at += PIECE) {
          const piece = await file.slice(at, at + PIECE).arrayBuffer();
          await ask({ step: "piece", index }, [piece]);
          this.bar.value += piece.byteLength;
          this.status.textContent = `${Math.round(this.bar.value / 1e6)} of ${Math.round(bytes / 1e6)} MB`;
        }
      }
      await ask({ step: "end" });
      this.rest("");
    } catch (error) {
      this.stop(`The upload failed: ${error.message}`);
    }
  }

  stop(why) {
    this.model.send({ step: "drop", upload: this.current });
    this.rest(why);
  }

  rest(status) {
    this.current = null;
    this.bar.hidden = true;
    this.button.textContent = "Upload";
    this.status.textContent = status;
  }
}

export default { render: ({ model, el }) => { new Uploader(model, el); } };
