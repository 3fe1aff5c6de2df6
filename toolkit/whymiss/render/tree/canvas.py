"""The block tree on a canvas, in a widget or in a page."""

import json
from collections.abc import Callable, Iterator
from importlib.resources import files
from typing import Any

import anywidget
import msgspec
import traitlets
from markupsafe import Markup

from whymiss import prose
from whymiss.render import palette
from whymiss.render.markup import tag
from whymiss.render.tree.scene import Scene
from whymiss.report import Chip, Group, Section

_SCRIPT = (files(__package__) / "canvas.js").read_text("utf-8")
_BEYOND_THE_REPORT = "A report describes only the blocks of its first rows. A notebook has all."
_MOST_FACT_CHARACTERS = 1_500_000
_STEP_KEYS = [
    Chip("hit", palette.HIT, "▬"),
    Chip("miss", palette.MISS, "▬"),
    Chip("first difference", sign="▲"),
    Chip("the same tokens under another key", sign="┅"),
]
_HELP = "Click a block, or use the arrow keys and Enter. Ctrl and the wheel zoom, and a drag pans."
# A report has no kernel, so a plain object stands in for the widget's model.
_START_IN_PAGE = """
for (const el of document.querySelectorAll(".wm-tree-page")) {
  const state = JSON.parse(el.dataset.state);
  el.replaceChildren();
  render({ el, model: { get: (name) => state[name], set() {}, save_changes() {}, on() {} } });
}"""

Drawer = Callable[[Section], Markup]


class Canvas(anywidget.AnyWidget):
    _esm = _SCRIPT
    scene = traitlets.Unicode().tag(sync=True)
    step = traitlets.Int(-1).tag(sync=True)
    """The index of the selected request, or -1."""
    block = traitlets.Unicode().tag(sync=True)
    """The selected block, as "branch:position"."""
    facts: Any = traitlets.Dict().tag(sync=True)


def live(scene: Scene, draw: Drawer, on_step: Callable[[int], None]) -> Canvas:
    canvas = Canvas(scene=_encoded(scene, draw, "Waiting for the kernel."))

    def describe(_change: object) -> None:
        if canvas.block:
            branch, position = map(int, canvas.block.split(":"))
            canvas.facts = {canvas.block: _facts(scene, branch, position, canvas.step)}

    canvas.observe(describe, ["block", "step"])
    canvas.observe(lambda change: on_step(scene.request_at(change.new)), "step")
    return canvas


def embedded(scene: Scene, draw: Drawer, still: Markup) -> Markup:
    """Embed the canvas in a page with no kernel. `still` shows where scripts are off."""
    facts = dict(_first_facts(scene))
    state = {"scene": _encoded(scene, draw, _BEYOND_THE_REPORT), "step": -1, "facts": facts}
    holder = tag("div.wm-tree-page", still, data_state=json.dumps(state, separators=(",", ":")))
    return holder + tag("script", Markup(_SCRIPT + _START_IN_PAGE), type="module")


def _first_facts(scene: Scene) -> Iterator[tuple[str, dict[str, str]]]:
    room = _MOST_FACT_CHARACTERS
    for number, texts in scene.texts.items():
        for position, _ in enumerate(texts, scene.branches[number].start):
            facts = _facts(scene, number, position)
            # As JSON, in which a character outside ASCII takes six.
            if (room := room - len(json.dumps(facts))) < 0:
                return
            yield f"{number}:{position}", facts


def _facts(scene: Scene, branch: int, position: int, step: int = -1) -> dict[str, str]:
    facts = scene.facts(branch, position, step)
    return {name: prose.printable(fact) for name, fact in facts.items()}


def _encoded(scene: Scene, draw: Drawer, pending: str) -> str:
    branches = [
        (each.parent, each.start, each.end, each.wrong_from, each.history, each.breaks)
        for each in scene.branches
    ]
    paints: dict[str, int] = {}
    colourings = [
        {
            "name": one.name,
            "legend": str(draw(scene.legend(one))),
            "coats": [
                [(start, paints.setdefault(colour, len(paints))) for start, colour in coat]
                for coat in one.coats
            ],
        }
        for one in scene.colourings
    ]
    data = {
        "blockSize": scene.block_size,
        "branches": branches,
        "resumes": [each.resumes for each in scene.branches],
        "rows": scene.rows,
        "rowHeight": scene.row_height,
        "steps": scene.steps,
        "texts": scene.texts,
        "colourings": colourings,
        "paints": list(paints),
        "stepLegend": str(draw(Group("legend", _STEP_KEYS))),
        "hit": palette.HIT,
        "miss": palette.MISS,
        "wrong": palette.WRONG,
        "help": _HELP,
        "pending": pending,
    }
    return msgspec.json.encode(data).decode()
