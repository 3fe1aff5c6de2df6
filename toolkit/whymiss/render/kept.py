"""Track what widgets have come to show, so that a cell can keep a still copy of it."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

from whymiss.report import Report, Sections

Content = Report | Sections

_watched: list[tuple[Any, Callable[[list[Content]], None]]] = []
_LOCK = threading.RLock()


def mark(widget: Any, content: Content | None) -> None:
    """Say what a widget shows, in a form that has passed through `sanitized`."""
    widget.kept_content = content
    notify()


def watch(root: Any, save: Callable[[list[Content]], None]) -> None:
    """Call `save` with all that is marked inside a widget, whenever that changes."""
    last: list[Content] = []

    def save_if_changed(contents: list[Content]) -> None:
        if list(map(id, contents)) != list(map(id, last)):
            last[:] = contents
            save(contents)

    with _LOCK:
        _watched.append((root, save_if_changed))
        save_if_changed(list(_inside(root)))


def notify() -> None:
    """Look again at every watched widget that is still open."""
    with _LOCK:
        _watched[:] = [(root, save) for root, save in _watched if root.comm]
        for root, save in _watched:
            save(list(_inside(root)))


def _inside(widget: Any) -> Iterator[Content]:
    if content := getattr(widget, "kept_content", None):
        yield content
    for child in getattr(widget, "children", ()):
        yield from _inside(child)
