"""Long work in this process, with its progress on show and a button that cancels it."""

import ctypes
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import ipywidgets
import traitlets

from whymiss.render import controls, frontends
from whymiss.report import Remark

Outcome = TypeVar("Outcome")
Say = Callable[[Callable[[], str]], None]
"""Takes a function that tells, whenever it is asked, how far the work has come."""

_TICK_SECONDS = 0.25
# Results cache what they work out, and matplotlib is not made for two threads at once.
_ONE_AT_A_TIME = threading.Lock()


class LongJob(ipywidgets.VBox):
    """Runs one piece of work at a time. Starting another cancels the one before."""

    is_busy = traitlets.Bool(False)

    def __init__(self) -> None:
        self.message = controls.text()
        """The last work's error, or whatever its owner has to say."""
        self._status = ipywidgets.Label()
        self._cancel = ipywidgets.Button(description="Cancel", icon="stop")
        self._cancel.on_click(lambda _: self.cancel())
        self._progress = controls.row(self._cancel, self._status).add_class("wm-progress")
        self._cancelled = threading.Event()
        self._watcher: threading.Thread | None = None
        super().__init__([self._progress, self.message])
        controls.reveal(self._progress, False)

    def start(
        self, title: str, work: Callable[[Say], Outcome], show: Callable[[Outcome], None]
    ) -> None:
        """`work` can be stopped at any point, so it should leave widgets and files to `show`."""
        self.cancel()
        self._cancelled = cancelled = threading.Event()
        self.is_busy, self._status.value = True, f"{title}…"
        controls.put(self.message, "")
        controls.reveal(self._progress, True)
        arguments = title, work, show, cancelled
        if frontends.follows_threads():
            self._watcher = threading.Thread(target=self._watch, args=arguments, daemon=True)
            self._watcher.start()
        else:
            self._watch(*arguments)

    def cancel(self) -> None:
        self._cancelled.set()

    def wait(self) -> None:
        if self._watcher:
            self._watcher.join()

    def close(self) -> None:
        self.cancel()
        super().close()

    def _watch(
        self,
        title: str,
        work: Callable[[Say], Any],
        show: Callable[[Any], None],
        cancelled: threading.Event,
    ) -> None:
        try:
            with _ONE_AT_A_TIME, controls.reporting_errors(self.message):
                outcome = self._follow(title, work, cancelled)
                if not cancelled.is_set():
                    show(outcome.result())
                elif cancelled is self._cancelled:
                    controls.put(self.message, Remark("Cancelled."))
        finally:
            if cancelled is self._cancelled:
                controls.reveal(self._progress, False)
                self.is_busy = False

    def _follow(
        self, title: str, work: Callable[[Say], Any], cancelled: threading.Event
    ) -> Future[Any]:
        outcome: Future[Any] = Future()
        stages: list[Callable[[], str]] = []

        def run() -> None:
            try:
                outcome.set_result(None if cancelled.is_set() else work(stages.append))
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
                    _stop(worker)
                elif not outcome.done():
                    stage = f": {stages[-1]()}" if stages else ""
                    self._status.value = f"{title}{stage}… {time.monotonic() - began:.0f} s"
        finally:
            if not outcome.done():  # The kernel may have been interrupted.
                _stop(worker)
        return outcome


def _stop(worker: threading.Thread) -> None:
    """Unwind a thread as Ctrl-C unwinds the main one, so that no reader needs to check a flag."""
    frame = sys._current_frames().get(worker.ident or 0) if worker.is_alive() else None
    if frame is None:
        return
    # A library whose import was cut short would stay broken until the kernel restarts.
    if not any("importlib" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame)):
        thread = ctypes.c_ulong(worker.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Cancelled))


class _Cancelled(BaseException):
    """Not an Exception, which a reader might catch."""
