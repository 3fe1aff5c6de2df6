"""The ipywidgets building blocks that live views and the workbench share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import anywidget
import ipywidgets
from markupsafe import Markup

from whymiss.errors import WhymissError
from whymiss.render import html, kept, markup
from whymiss.report import Remark, Section, sanitized

Control = TypeVar("Control", bound=ipywidgets.Widget)

Makers = Sequence[tuple[str, Callable[[], ipywidgets.Widget]]]
"""Titles, each with a function that makes what stands under it."""


def text(content: Markup | Section | str = "") -> ipywidgets.HTML:
    widget = ipywidgets.HTML()
    put(widget, content)
    return widget


def put(widget: ipywidgets.HTML, content: Markup | Section | str) -> None:
    is_drawn = isinstance(content, Markup)
    widget.value = str(content if is_drawn else html.section(sanitized(content)))


def row(*children: ipywidgets.Widget) -> ipywidgets.HBox:
    """Lay controls side by side, to wrap in a narrow window."""
    return ipywidgets.HBox(children).add_class("wm-row")


def reveal(widget: ipywidgets.Widget, is_shown: bool) -> None:
    widget.layout.display = None if is_shown else "none"


def replace(box: ipywidgets.Box, *children: ipywidgets.Widget) -> None:
    """Give a box new children, and close the old ones, which ipywidgets would keep for good."""
    earlier, box.children = box.children, children
    _close(*earlier)
    kept.notify()


def fill(box: ipywidgets.Box, make: Callable[[], ipywidgets.Widget]) -> None:
    """Put what `make` returns in a box, with a word meanwhile and any error in its place."""
    replace(box, message := text(Remark("Working it out…")))
    with reporting_errors(message):
        replace(box, make())


def titled(
    kind: type[ipywidgets.Tab | ipywidgets.Accordion],
    boxes: Sequence[ipywidgets.Widget],
    titles: Sequence[str],
) -> ipywidgets.Box:
    """Make tabs, or closed panels, in a way that ipywidgets 7 and 8 both take."""
    container = kind(boxes, selected_index=0 if kind is ipywidgets.Tab else None)
    for index, title in enumerate(titles):
        container.set_title(index, title)
    return container


def with_tooltip(widget: Control, tooltip: str) -> Control:
    setattr(widget, "tooltip" if widget.has_trait("tooltip") else "description_tooltip", tooltip)
    return widget


def lazy(kind: type[ipywidgets.Tab | ipywidgets.Accordion], makers: Makers) -> ipywidgets.Box:
    """Make tabs or panels whose contents are built when each is first opened."""
    boxes = [ipywidgets.VBox() for _ in makers]
    container = titled(kind, boxes, [title for title, _ in makers])

    def on_open(_: object = None) -> None:
        index = container.selected_index
        if index is not None and not boxes[index].children:
            fill(boxes[index], makers[index][1])

    container.observe(on_open, "selected_index")
    on_open()
    return container


class Picker(ipywidgets.VBox):
    """A list of titles over what was made for the chosen one. The list can grow."""

    def __init__(self, label: str, prompt: str | None = None) -> None:
        """`prompt` is a first entry, which chooses nothing."""
        self._prompt = [(prompt, None)] if prompt else []
        self._makers: Makers = []
        self._choice = ipywidgets.Dropdown(
            description=label, layout={"width": "auto", "max_width": "36em"}
        )
        self._details = ipywidgets.VBox()
        super().__init__([self._choice, self._details])
        self._choice.observe(self._show, "value")

    def offer(self, makers: Makers) -> None:
        """List these, keeping the reader's choice and what is open under it."""
        label, self._makers = self._choice.label, makers
        titles = [title for title, _ in makers]
        self._choice.unobserve(self._show, "value")
        self._choice.options = [*self._prompt, *zip(titles, range(len(titles)), strict=True)]
        unchosen = 0 if self._prompt else None
        self._choice.index = (
            len(self._prompt) + titles.index(label) if label in titles else unchosen
        )
        self._choice.observe(self._show, "value")
        self._choice.disabled = not makers

    def _show(self, _change: object) -> None:
        if self._choice.value is None:
            replace(self._details)
        else:
            fill(self._details, self._makers[self._choice.value][1])


class Silent(ipywidgets.VBox):
    """A box with an empty repr, which an export would print in its place."""

    def __repr__(self) -> str:
        return ""


class _PageScript(anywidget.AnyWidget):
    _esm = markup.SCRIPT


def root(*children: ipywidgets.Widget) -> ipywidgets.VBox:
    """Make a view's outermost box, which carries the styles and the script."""
    box = Silent([text(markup.stylesheet()).add_class("wm-styles"), _PageScript(), *children])
    for name in (*markup.ROOT_CLASSES, "wm-live"):
        box.add_class(name)
    return box


@contextmanager
def reporting_errors(widget: ipywidgets.HTML) -> Iterator[None]:
    """Show a callback's error in `widget`. Jupyter would hide it in the log console."""
    try:
        yield
    except WhymissError as error:
        put(widget, Remark(str(error), "error"))
    except Exception as error:
        put(widget, Remark(f"{type(error).__name__}: {error}", "error"))
        raise


def _close(*closing: ipywidgets.Widget) -> None:
    for widget in closing:
        parts = [getattr(widget, name, None) for name in ("layout", "style")]
        _close(*getattr(widget, "children", ()), *filter(None, parts))
        widget.close()
