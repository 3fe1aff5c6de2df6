"""Put the explorer in a widget, which fetches data as needed, or in a page, which holds it."""

import json
from typing import Any

import anywidget
import traitlets
from markupsafe import Markup

from whymiss import prose
from whymiss.render import kept
from whymiss.render.answering import answer_with
from whymiss.render.markup import joined_modules, tag
from whymiss.report import Code, CompileExplorer, Heading, sanitized

_MODULES = ("dom", "links", "source", "stage", "story", "time", "compare", "explorer")
_SCRIPT = joined_modules(*(f"explorer/{name}" for name in (*_MODULES, "kernel", "hosts")))


class ExplorerWidget(anywidget.AnyWidget):
    _esm = _SCRIPT
    start = traitlets.Unicode().tag(sync=True)
    """The index and the first page, so that they show even while the kernel is busy."""

    def __init__(self, part: CompileExplorer) -> None:
        first = part.exported[0]
        super().__init__(start=_start(part, {first: _as_json(part.fetch(first))}))
        self._part = part
        answer_with(self, lambda asked: self._look_up(asked["key"]))

    def _look_up(self, key: str) -> str:
        data: Any = self._part.fetch(key)
        if key.startswith("python/") and data["blocks"]:  # For the cell's still copy.
            source = "\n".join(row[0] for row in data["blocks"][0]["rows"])
            kept.mark(self, sanitized([Heading(data["about"]), Code(source, "python")]))
        return _as_json(data)


def in_page(part: CompileExplorer, still: Markup) -> Markup:
    """Embed the explorer with as much data as it has room for. `still` shows if scripts are off."""
    data, room = {}, part.most_characters
    for key in part.exported:
        text = _as_json(part.fetch(key))
        if (room := room - len(text)) < 0:
            break
        data[key] = text
    # With no "<", no text of the user's can end the element.
    held = tag(
        "script", Markup(_start(part, data).replace("<", "\\u003c")), type="application/json"
    )
    return tag("div.wm-explorer-page", held, still) + tag("script", Markup(_SCRIPT), type="module")


def _start(part: CompileExplorer, data: dict[str, str]) -> str:
    entries = ",".join(f"{json.dumps(key)}:{text}" for key, text in data.items())
    return f'{{"index":{_as_json(part.index)},"data":{{{entries}}}}}'


def _as_json(data: object) -> str:
    """Encode data with its unprintable characters, such as those that reverse text, as escapes."""
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    return prose.printable(text, backslash="\\\\")
