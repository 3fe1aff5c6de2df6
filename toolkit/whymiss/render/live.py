"""Display a listener's report, and draw it again as events come."""

import threading
import time
from collections.abc import Callable
from typing import Protocol

import ipywidgets
from IPython.display import display

from whymiss.render import controls, frontends, html, widgets
from whymiss.report import Report

_REFRESH_SECONDS = 1.0
_REST_PER_SECOND_OF_DRAWING = 4


class Listener(Protocol):
    """A result that grows as messages come, until it is stopped."""

    @property
    def running(self) -> bool: ...

    @property
    def messages(self) -> int: ...

    def stop(self) -> None: ...


def display_live(listener: Listener, report: Callable[[], Report]) -> None:
    view = LiveView(listener, report)
    display(view.widget)
    if frontends.follows_threads():
        threading.Thread(target=view.keep_up, name="whymiss-tree", daemon=True).start()


class LiveView:
    def __init__(self, listener: Listener, report: Callable[[], Report]) -> None:
        self._listener, self._report = listener, report
        self._drawn_messages = -1
        self._opening, self._closing = controls.text(), controls.text()
        self._picture = ipywidgets.VBox()
        self._paused = ipywidgets.Checkbox(description="Pause the picture", indent=False)
        self._stop = ipywidgets.Button(description="Stop listening")
        self._stop.on_click(self._stop_listening)
        refresh = ipywidgets.Button(description="Refresh")
        refresh.on_click(lambda _: self._refresh())
        controls.reveal(refresh, not frontends.follows_threads())
        controls.reveal(self._paused, frontends.follows_threads())
        buttons = controls.row(self._stop, self._paused, refresh)
        self.widget = controls.root(self._opening, buttons, self._picture, self._closing)
        self._refresh()

    def keep_up(self) -> None:
        """Redraw until stopped, and less often for a large tree, to leave the kernel free."""
        rest = _REFRESH_SECONDS
        with controls.reporting_errors(self._closing):
            while not self._stop.disabled and self.widget.comm:
                time.sleep(rest)
                began = time.monotonic()
                if not (self._paused.value and self._listener.running):
                    self._refresh()
                drawing = time.monotonic() - began
                rest = max(_REFRESH_SECONDS, drawing * _REST_PER_SECOND_OF_DRAWING)

    def _stop_listening(self, _button: object) -> None:
        self._listener.stop()
        if not frontends.follows_threads():
            self._refresh()

    def _refresh(self) -> None:
        running, messages = self._listener.running, self._listener.messages
        report = self._report()
        if messages != self._drawn_messages:
            self._drawn_messages = messages
            controls.replace(self._picture, widgets.body(report.sections()))
        controls.put(self._opening, html.opening(report))
        controls.put(self._closing, html.closing(report))
        self._stop.disabled = self._paused.disabled = not running
