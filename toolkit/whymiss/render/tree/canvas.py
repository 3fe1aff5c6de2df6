"""Put the block tree in a widget, which asks the kernel for more, or in a page, which holds it."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import anywidget
import msgspec
import traitlets
from markupsafe import Markup

from whymiss.render import markup
from whymiss.render.answering import answer_with
from whymiss.render.tree import data, excerpt
from whymiss.render.tree.data import Drawer
from whymiss.render.tree.scene import Scene

Value = TypeVar("Value")

_MODULES = ("scene", "painter", "viewport", "side", "stepper", "search", "view", "hosts")
_SCRIPT = markup.joined_modules(
    "explorer/dom", "explorer/kernel", *(f"tree/{name}" for name in _MODULES)
)
_MOST_FACT_CHARACTERS = 1_500_000
_MOST_EXPLAINED = 40
_MOST_EXPLAINED_CHARACTERS = 200_000
_MOST_MATCHES = 500
"""The requests that a search lists."""


class Canvas(anywidget.AnyWidget):
    _esm = _SCRIPT
    scene = traitlets.Unicode().tag(sync=True)
    step = traitlets.Int(-1).tag(sync=True)
    """The selected request's index in the log, or -1."""
    phrase = traitlets.Unicode().tag(sync=True)
    """What was last searched for."""
    block = traitlets.Unicode().tag(sync=True)
    """The selected block, as "branch:position"."""
    facts: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, scene: Scene, draw: Drawer, on_step: Callable[[int, str], None]) -> None:
        super().__init__(scene=_as_json(data.of_whole(scene, draw)))
        self._scene, self._draw = scene, draw
        self.observe(self._describe, ["block", "step"])
        self.observe(lambda _: on_step(self.step, self.phrase), ["step", "phrase"])
        answer_with(self, lambda asked: _as_json(self._look_up(asked)))
        self._search("")  # It builds the indexes, so that the reader's first search is quick.

    def _describe(self, _change: object) -> None:
        if self.block:
            branch, position = map(int, self.block.split(":"))
            self.facts = {self.block: data.facts(self._scene, branch, position, self.step)}

    def _look_up(self, asked: dict[str, Any]) -> object:
        if "texts" in asked:
            return list(map(self._scene.texts_of, asked["texts"]))
        return self._search(asked["search"]) if "search" in asked else self._narrowed(asked)

    def _search(self, text: str) -> dict[str, Any] | None:
        tree = self._scene.tree
        if tree.search is None:
            return None
        found = tree.search(text)
        matches = [
            {"request": index, "id": tree.outline.steps[index].id, "token": token}
            for index, token in found[:_MOST_MATCHES].tolist()
        ]
        drawn = found[excerpt.even_sample(len(found)), 0].tolist()
        return {"total": len(found), "matches": matches, "requests": drawn}

    def _narrowed(self, asked: dict[str, Any]) -> dict[str, Any]:
        tree, subset = self._scene.tree, asked.get("subset")
        requests = asked["requests"] if subset is None else tree.subsets[subset].requests.tolist()
        return data.of_scene(Scene(tree, self._scene, requests), self._draw)


def embedded(scene: Scene, draw: Drawer, still: Markup) -> Markup:
    """Embed the tree in a page with no kernel. `still` shows where scripts are off."""
    state = {
        "scene": data.of_whole(scene, draw),
        "facts": _as_many_as_fit(_facts(scene), _MOST_FACT_CHARACTERS),
        "explained": _as_many_as_fit(_explained(scene, draw), _MOST_EXPLAINED_CHARACTERS),
    }
    # With no "<", no text of the user's can end the element.
    escaped = Markup(_as_json(state).replace("<", "\\u003c"))
    held = markup.tag("script", escaped, type="application/json")
    script = markup.tag("script", Markup(_SCRIPT), type="module")
    return markup.tag("div.wm-tree-page", still, held) + script


def _facts(scene: Scene) -> Iterator[tuple[str, dict[str, str]]]:
    for number, texts in scene.texts.items():
        whole = scene.branch_numbers[number]
        for position, _ in enumerate(texts, scene.branches[number].start):
            yield f"{whole}:{position}", data.facts(scene, whole, position)


def _explained(scene: Scene, draw: Drawer) -> Iterator[tuple[str, str]]:
    if explain := scene.tree.explain:
        ranked = dict.fromkeys(
            [*scene.tree.examples, *scene.tree.outline.notable, *scene.request_numbers]
        )
        for index in islice(ranked, _MOST_EXPLAINED):
            yield str(index), str(markup.join(draw(part) for part in explain(index, "") if part))


def _as_many_as_fit(items: Iterable[tuple[str, Value]], room: int) -> dict[str, Value]:
    fitting = {}
    for key, value in items:
        # As JSON, in which a character outside ASCII takes six.
        if (room := room - len(json.dumps(value))) < 0:
            break
        fitting[key] = value
    return fitting


def _as_json(value: object) -> str:
    return msgspec.json.encode(value, enc_hook=str).decode()
