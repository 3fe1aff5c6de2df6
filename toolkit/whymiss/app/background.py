"""Run and Cancel buttons for work that goes on in a thread, so that the notebook stays usable."""

import threading
from collections.abc import Callable

import ipywidgets

from whymiss.render import controls, frontends


class RunButtons:
    def __init__(self, label: str, work: Callable[[], None]) -> None:
        self.run = ipywidgets.Button(description=label, button_style="primary", icon="play")
        self.cancel = ipywidgets.Button(description="Cancel", icon="stop", disabled=True)
        self.status = controls.text()
        self.problem = controls.text()
        self.thread: threading.Thread | None = None
        self._work = work
        self._cancelled = False
        self._stop: Callable[[], None] = lambda: None
        self.run.on_click(self._begin)
        self.cancel.on_click(self._cancel)

    def on_cancel(self, stop: Callable[[], None]) -> None:
        """How to stop the work. Cancel may have been pressed before the work could say."""
        self._stop = stop
        if self._cancelled:
            stop()

    def _begin(self, _button: object) -> None:
        if self.run.disabled:  # A double click.
            return
        self._cancelled = False
        self.run.disabled, self.cancel.disabled = True, False
        controls.put(self.problem, "")
        if frontends.follows_threads():
            self.thread = threading.Thread(target=self._run, daemon=True)
            self.thread.start()
        else:
            self._run()

    def _run(self) -> None:
        try:
            with controls.reporting_errors(self.problem):
                self._work()
        finally:
            controls.put(self.status, "Cancelled." if self._cancelled else "")
            self.run.disabled, self.cancel.disabled = False, True

    def _cancel(self, _button: object) -> None:
        self._cancelled = True
        self._stop()
