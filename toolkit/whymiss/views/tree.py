"""The block tree: a canvas while a kernel or a browser runs, and a picture otherwise."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any

import anywidget
import ipywidgets
import msgspec
import traitlets
from markupsafe import Markup

from whymiss.prefix.tree import BlockTree
from whymiss.views import html, palette, widgets
from whymiss.views.html import tag
from whymiss.views.tree_scene import Scene

_SCRIPT = (files("whymiss.views") / "tree.js").read_text("utf-8")
_NO_BLOCKS = "No full block was stored, so there is no tree. Try a smaller block size."
_HELP = "Click a block, or use the arrow keys and Enter. Ctrl and the wheel zoom, and a drag pans."
# A report has no kernel, so a plain object stands in for the widget's model.
_START_IN_PAGE = """
for (const el of document.querySelectorAll(".wm-tree-page")) {
  const state = JSON.parse(el.dataset.state);
  render({ el, model: { get: (name) => state[name], set() {}, save_changes() {}, on() {} } });
}"""


class Canvas(anywidget.AnyWidget):
    _esm = _SCRIPT
    scene = traitlets.Unicode().tag(sync=True)
    step = traitlets.Int(-1).tag(sync=True)
    """The index of the selected request, or -1."""
    block = traitlets.Unicode().tag(sync=True)
    """The selected block, as "branch:position"."""
    facts: Any = traitlets.Dict().tag(sync=True)


def live(tree: BlockTree, on_step: Callable[[int], None] | None = None) -> ipywidgets.Widget:
    if not tree._branches:
        return widgets.text(html.empty(_NO_BLOCKS))
    scene = Scene(tree, redact=False)
    canvas = Canvas(scene=_encoded(scene, "Waiting for the kernel."))

    def describe(change: Any) -> None:
        if change.new:
            canvas.facts = {change.new: tree._facts(*map(int, change.new.split(":")))}

    canvas.observe(describe, "block")
    if on_step:
        canvas.observe(lambda change: on_step(change.new), "step")
    return ipywidgets.VBox([widgets.text(_legend(scene, stepping=True)), canvas])


def still(tree: BlockTree, redact: bool) -> Markup:
    from whymiss.views import figures, tree_picture

    if not tree._branches:
        return html.empty(_NO_BLOCKS)
    scene = Scene(tree, redact)
    picture = figures.image(tree_picture.draw(scene), f"A tree of {tree._headline()}")
    return _legend(scene, stepping=False) + picture


def page(tree: BlockTree, redact: bool) -> Markup:
    if not tree._branches:
        return html.empty(_NO_BLOCKS)
    scene = Scene(tree, redact)
    facts = {
        f"{number}:{position}": tree._facts(number, position)
        for number, texts in scene.texts.items()
        for position, _ in enumerate(texts, tree._branches[number].start)
    }
    state = {"scene": _encoded(scene, "Not in this report."), "step": -1, "facts": facts}
    return html.join(
        [
            _legend(scene, stepping=True),
            tag("div.wm-tree-page", data_state=msgspec.json.encode(state).decode()),
            tag("script", Markup(_SCRIPT + _START_IN_PAGE), type="module"),
        ]
    )


def _encoded(scene: Scene, pending: str) -> str:
    numbers = {lora: number for number, lora in enumerate(scene.colours)}
    branches = [
        (each.parent, each.start, each.end, numbers[each.lora], each.wrong_from, each.history)
        for each in scene.branches
    ]
    data = {
        "blockSize": scene.block_size,
        "branches": branches,
        "rows": scene.rows,
        "rowHeight": scene.row_height,
        "steps": scene.steps,
        "texts": scene.texts,
        "colours": list(scene.colours.values()),
        "hit": palette.HIT,
        "miss": palette.MISS,
        "wrong": palette.WRONG,
        "help": _HELP,
        "pending": pending,
    }
    return msgspec.json.encode(data).decode()


def _legend(scene: Scene, stepping: bool) -> Markup:
    adapters = [
        html.chip(f"{lora.name} {lora.digest}" if lora else "base model", colour)
        for lora, colour in scene.colours.items()
    ]
    if len(adapters) > 24:
        adapters[24:] = [html.fold(f"{len(adapters) - 24:,} more adapters", *adapters[24:])]
    marks = {"evicted": "border:1px solid"}
    if any(branch.wrong_from is not None for branch in scene.branches):
        marks["wrong hit"] = f"border:2px solid {palette.WRONG}"
    if stepping and scene.steps:
        marks["hit"] = f"height:4px;background:{palette.HIT}"
        marks["miss"] = f"height:4px;background:{palette.MISS}"
        marks["twin"] = "border:1.5px dashed"
    keys = [
        tag("span.wm-chip", tag("span.wm-swatch", style=css), name) for name, css in marks.items()
    ]
    diverges = tag("span.wm-chip", "▲ diverges") if stepping and scene.steps else None
    return tag("div.wm-legend", *adapters, *keys, diverges)
