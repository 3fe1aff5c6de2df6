"""Run long work in a thread, so that the notebook stays usable and Cancel can stop it."""

import ctypes
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import ipywidgets
import traitlets

from whymiss.render import controls, frontends
from whymiss.report import Remark

Outcome = TypeVar("Outcome")
ReportProgress = Callable[[Callable[[], str]], None]
"""Registers a function that returns the work's current stage, as text."""

_TICK_SECONDS = 0.25
# Results cache what they work out, and matplotlib is not made for two threads at once.
_ONE_AT_A_TIME = threading.Lock()


class _BackgroundJob(ipywidgets.VBox):
    """Runs one piece of work at a time in a thread, shows its error, and lets Cancel stop it."""

    is_busy = traitlets.Bool(False)

    def __init__(self) -> None:
        super().__init__()
        self.message = controls.text()
        """The last error, or any message from the job's owner."""
        self.cancel_button = ipywidgets.Button(description="Cancel", icon="stop")
        self.cancel_button.on_click(lambda _: self.cancel())
        self._cancelled = threading.Event()
        self._stop: Callable[[], None] | None = None
        self._thread: threading.Thread | None = None

    def cancel(self) -> None:
        self._cancelled.set()
        if self._stop:
            self._stop()

    def on_cancel(self, stop: Callable[[], None]) -> None:
        """Register how to stop the current work. It runs now if Cancel was already pressed."""
        self._stop = stop
        if self._cancelled.is_set():
            stop()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _launch(self, work: Callable[[threading.Event], None]) -> None:
        self.cancel()
        self._stop = None
        self._cancelled = cancelled = threading.Event()
        self.is_busy = True
        self._show_busy(True)
        controls.put(self.message, "")

        def run() -> None:
            try:
                with controls.reporting_errors(self.message):
                    work(cancelled)
            finally:
                if cancelled is self._cancelled:  # Otherwise newer work has taken over.
                    self._stop = None
                    self._show_busy(False)
                    self.is_busy = False

        if frontends.follows_threads():
            self._thread = threading.Thread(target=run, daemon=True)
            self._thread.start()
        else:
            run()

    def _show_busy(self, is_busy: bool) -> None:
        raise NotImplementedError


class RunButtons(_BackgroundJob):
    """Run and Cancel buttons for work that says how to stop it, through `on_cancel`."""

    def __init__(self, label: str, work: Callable[[], None]) -> None:
        super().__init__()
        self.status = controls.text()
        self.run_button = ipywidgets.Button(description=label, button_style="primary", icon="play")
        self.run_button.on_click(lambda _: None if self.is_busy else self._launch(lambda _: work()))
        self.cancel_button.disabled = True

    def _show_busy(self, is_busy: bool) -> None:
        controls.put(self.status, "Cancelled." if self._cancelled.is_set() else "")
        self.run_button.disabled, self.cancel_button.disabled = is_busy, not is_busy


class LongJob(_BackgroundJob):
    """Shows the progress of work that can be interrupted anywhere. A new start cancels the last."""

    def __init__(self) -> None:
        super().__init__()
        self._status = ipywidgets.Label()
        self._progress = controls.row(self.cancel_button, self._status).add_class("wm-progress")
        self.children = [self._progress, self.message]
        self._show_busy(False)

    def start(
        self, title: str, work: Callable[[ReportProgress], Outcome], show: Callable[[Outcome], None]
    ) -> None:
        """Run `work`, then `show` its result. Only `show` may safely touch widgets and files."""

        def run(cancelled: threading.Event) -> None:
            with _ONE_AT_A_TIME:
                outcome = self._follow(title, work, cancelled)
                if not cancelled.is_set():
                    show(outcome.result())
                elif cancelled is self._cancelled:
                    controls.put(self.message, Remark("Cancelled."))

        self._status.value = f"{title}…"
        self._launch(run)

    def close(self) -> None:
        self.cancel()
        super().close()

    def _show_busy(self, is_busy: bool) -> None:
        controls.reveal(self._progress, is_busy)

    def _follow(
        self, title: str, work: Callable[[ReportProgress], Outcome], cancelled: threading.Event
    ) -> Future[Outcome]:
        outcome: Future[Outcome] = Future()
        stages: list[Callable[[], str]] = []

        def run() -> None:
            try:
                if not cancelled.is_set():
                    outcome.set_result(work(stages.append))
            except Exception as error:
                outcome.set_exception(error)
            except _Cancelled:
                return

        worker, began = threading.Thread(target=run, daemon=True), time.monotonic()
        worker.start()
        try:
            while worker.is_alive():
                worker.join(_TICK_SECONDS)
                if cancelled.is_set() and not outcome.done():
                    _interrupt(worker)
                elif not outcome.done():
                    stage = f": {stages[-1]()}" if stages else ""
                    self._status.value = f"{title}{stage}… {time.monotonic() - began:.0f} s"
        finally:
            if not outcome.done():  # The kernel may have been interrupted.
                _interrupt(worker)
        return outcome


def _interrupt(worker: threading.Thread) -> None:
    """Raise `_Cancelled` in a thread, as Ctrl-C would, so that no reader must check a flag."""
    frame = sys._current_frames().get(worker.ident or 0) if worker.is_alive() else None
    if frame is None:
        return
    # A library whose import was cut short would stay broken until the kernel restarts.
    if not any("importlib" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame)):
        thread = ctypes.c_ulong(worker.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Cancelled))


class _Cancelled(BaseException):
    """Unwinds cancelled work. It is not an Exception, which a reader might catch."""
