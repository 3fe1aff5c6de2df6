"""The few ipywidgets building blocks that every live view shares."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import ipywidgets
from markupsafe import Markup, escape

from whymiss.errors import WhymissError
from whymiss.views import html


def text(content: Markup | str = "") -> ipywidgets.HTML:
    widget = ipywidgets.HTML()
    put(widget, content)
    return widget


def put(widget: ipywidgets.HTML, content: Markup | str) -> None:
    widget.value = str(escape(content))


def row(*children: ipywidgets.Widget) -> ipywidgets.HBox:
    """Controls side by side, which wrap in a narrow window."""
    return ipywidgets.HBox(children).add_class("wm-row")


def lazy_tabs(makers: Mapping[str, Callable[[], ipywidgets.Widget]]) -> ipywidgets.Tab:
    """Tabs whose contents are made when each is first opened."""
    boxes = [ipywidgets.VBox() for _ in makers]
    tabs = ipywidgets.Tab(boxes, titles=list(makers))

    def fill(_: object = None) -> None:
        index = tabs.selected_index
        if index is not None and not boxes[index].children:
            problem = text(html.note("Opening…"))
            boxes[index].children = [problem]
            with reporting_errors(problem):
                boxes[index].children = [list(makers.values())[index]()]

    tabs.observe(fill, "selected_index")
    fill()
    return tabs


class Silent(ipywidgets.VBox):
    """An export prints a widget's repr in its place, just above the still picture."""

    def __repr__(self) -> str:
        return ""


def root(*children: ipywidgets.Widget) -> ipywidgets.VBox:
    """The outermost box of a view. It carries the styles, and hides the still picture."""
    box = Silent([text(html.stylesheet()).add_class("wm-styles"), *children])
    for name in (*html.ROOT_CLASSES, "wm-live"):
        box.add_class(name)
    return box


@contextmanager
def reporting_errors(widget: ipywidgets.HTML) -> Iterator[None]:
    """Show a callback's error in `widget`. Jupyter would hide it in the log console."""
    try:
        yield
    except WhymissError as error:
        put(widget, html.error(error))
    except Exception as error:
        put(widget, html.error(f"{type(error).__name__}: {error}"))
        raise
