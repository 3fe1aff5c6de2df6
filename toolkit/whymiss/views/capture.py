"""The tree that KV events describe, redrawn as they come."""

import threading
import time

import ipywidgets
from IPython.display import display
from markupsafe import Markup

from whymiss.deployments.captures import Capture
from whymiss.deployments.listener import Listener
from whymiss.views import html, overview, tree, widgets

_REFRESH_SECONDS = 1.0
_REST_PER_SECOND_OF_DRAWING = 4
_NO_BLOCKS = "No block has been stored yet."


def still(capture: Capture, redact: bool) -> Markup:
    blocks = capture.tree()
    return tree.still(blocks, redact) if len(blocks.table) else html.empty(_NO_BLOCKS)


def page(capture: Capture, redact: bool) -> Markup:
    blocks = capture.tree()
    return tree.page(blocks, redact) if len(blocks.table) else html.empty(_NO_BLOCKS)


def live(capture: Capture) -> ipywidgets.Widget:
    blocks = capture.tree()
    return tree.live(blocks) if len(blocks.table) else widgets.text(html.empty(_NO_BLOCKS))


def follow(listener: Listener) -> None:
    """Unlike other results, a listener's headline and notes change too."""
    follower = Follower(listener)
    display(follower.widget)
    threading.Thread(target=follower.keep_up, name="whymiss-tree", daemon=True).start()


class Follower:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._drawn_messages = -1
        self._opening, self._closing = widgets.text(), widgets.text()
        self._picture = ipywidgets.VBox()
        self._paused = ipywidgets.Checkbox(description="Pause the picture", indent=False)
        self._stop = ipywidgets.Button(description="Stop listening")
        self._stop.on_click(lambda _: listener.stop())
        controls = widgets.row(self._stop, self._paused)
        self.widget = widgets.root(self._opening, controls, self._picture, self._closing)
        self._refresh()

    def keep_up(self) -> None:
        """A large tree is drawn less often, to leave the kernel free."""
        rest = _REFRESH_SECONDS
        with widgets.reporting_errors(self._closing):
            while not self._stop.disabled and self.widget.comm:
                time.sleep(rest)
                began = time.monotonic()
                if not (self._paused.value and self._listener.running):
                    self._refresh()
                drawing = time.monotonic() - began
                rest = max(_REFRESH_SECONDS, drawing * _REST_PER_SECOND_OF_DRAWING)

    def _refresh(self) -> None:
        listener = self._listener
        running, messages = listener.running, listener.messages
        if messages != self._drawn_messages:
            self._drawn_messages, earlier = messages, self._picture.children
            self._picture.children = [live(listener)]
            _close(*earlier)
        widgets.put(self._opening, overview.opening(listener))
        widgets.put(self._closing, overview.closing(listener))
        self._stop.disabled = self._paused.disabled = not running


def _close(*closing: ipywidgets.Widget) -> None:
    """ipywidgets keeps every widget until it is closed, with its layout and style."""
    for widget in closing:
        parts = [getattr(widget, name, None) for name in ("layout", "style")]
        _close(*getattr(widget, "children", ()), *filter(None, parts))
        widget.close()
