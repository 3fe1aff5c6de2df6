// Hide the error that JupyterLab prints for the next output, a widget, once its kernel has gone.
// The error is bare text in the widget's empty panel. `element` is this script's own output.
if (typeof element !== "undefined" && element.append) {
  const style = Object.assign(document.createElement("style"), { className: "wm-before-widget" });
  const own = ".jp-OutputArea-child:has(.wm-before-widget)";
  style.textContent = `${own}, ${own} + * > .lm-Panel.jp-OutputArea-output:not(:has(*)) { display: none; }`;
  element.append(style);
}
