"""Run a generator in another process, and clean up after it however it ends.

A `Subprocess` is a new interpreter with its own temporary folder and process group. It never
imports the caller's script, and is not a fork of a notebook's kernel, whose threads would hang it.
Inside one, `run_in_child` gives each step a process that has run no other step.
"""

import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from whymiss import prose
from whymiss.errors import WhymissError

# Threads that only poll use less of a processor than this.
_BUSY_SHARE = 0.02
_SAMPLE_SECONDS = 1
Item = TypeVar("Item")

PLATFORM_CAN_FORK = sys.platform == "linux"

_POLL_SECONDS = 0.2
_KILL_WAIT_SECONDS = 5


class Timeouts(NamedTuple):
    """Sets the limits after which a worker is taken to hang."""

    seconds: float
    """How long a worker may run."""
    idle_seconds: float
    """How long it and its children may go without using the processor, as in a deadlock."""


class Watchdog:
    """Tells a worker that hangs from one that is slow, by its use of the processor."""

    def __init__(self, pid: int, timeouts: Timeouts) -> None:
        self._pid, self._timeouts = pid, timeouts
        self._began = self._sampled_at = self._busy_at = time.monotonic()
        self._used = 0.0

    def timeout_reason(self) -> str:
        """Return why the worker should be stopped now, or "" if it should not."""
        now = time.monotonic()
        if now - self._began > self._timeouts.seconds:
            return f"it had not finished after {prose.seconds(self._timeouts.seconds)}"
        if now - self._sampled_at < _SAMPLE_SECONDS:
            return ""
        used = self._processor_seconds()
        # The total falls when a child ends, which is a sign of life too.
        if abs(used - self._used) > _BUSY_SHARE * (now - self._sampled_at):
            self._busy_at = now
        self._used, self._sampled_at = used, now
        if now - self._busy_at > self._timeouts.idle_seconds:
            return f"it did nothing for {prose.seconds(self._timeouts.idle_seconds)}"
        return ""

    def _processor_seconds(self) -> float:
        total = 0.0
        with suppress(psutil.Error):
            worker = psutil.Process(self._pid)
            for process in (worker, *worker.children(recursive=True)):
                with suppress(psutil.Error):
                    total += sum(process.cpu_times()[:4])  # Its own, and its ended children's.
        return total


class WorkerError(Exception):
    """Raised when a worker fails or dies. All that it yielded before has been delivered."""


class Subprocess:
    """Runs one generator in a new interpreter, with private cache folders."""

    def __init__(self, environment: Mapping[str, str | None] | None = None) -> None:
        """Take changes to the caller's environment variables. None unsets one."""
        self.cancelled = False
        self._environment = environment or {}
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def run(self, steps: Callable[..., Iterator[Item]], *arguments: object) -> Iterator[Item]:
        """Yield what `steps(*arguments)` yields in the subprocess. `steps` must be importable."""
        if os.name != "posix":
            raise WhymissError("Worker processes need Linux or macOS. On Windows, use WSL.")
        folder = Path(tempfile.mkdtemp(prefix="whymiss-"))
        reader, writer = multiprocessing.Pipe(duplex=False)
        try:
            (folder / "job").write_bytes(pickle.dumps((steps, arguments)))
            with writer, self._lock:
                if self.cancelled:
                    return
                self._process = process = self._start(folder, writer.fileno())
            yield from _receive(reader, process.poll)
        except WorkerError:
            if not self.cancelled:
                raise
        finally:
            self._stop()
            reader.close()
            shutil.rmtree(folder, ignore_errors=True)

    def cancel(self) -> None:
        """Stop the subprocess, from any thread."""
        self.cancelled = True
        self._stop()

    def _start(self, folder: Path, pipe: int) -> subprocess.Popen[bytes]:
        private = {
            # torch puts its precompiled header under TMPDIR, whatever the cache folder is.
            "TMPDIR": str(folder),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
            "TRITON_CACHE_DIR": str(folder / "triton"),
            "PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path),
        }
        environment = {**os.environ, **self._environment, **private}
        with (folder / "log").open("wb") as log:
            return subprocess.Popen(
                [sys.executable, "-c", f"__import__('{__name__}', fromlist='_')._main({pipe})"],
                env={name: value for name, value in environment.items() if value is not None},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[pipe],
                start_new_session=True,
            )

    def _stop(self) -> None:
        with self._lock:
            if (process := self._process) is None:
                return
            self._process = None
            descendants = _descendants(process.pid)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            _kill(descendants)
            process.communicate()


def run_in_child(
    steps: Callable[..., Iterator[Item]],
    *arguments: object,
    fork: bool,
    timeouts: Timeouts | None = None,
) -> Generator[Item]:
    """Yield what `steps(*arguments)` yields in a child of the current `Subprocess`.

    A fork inherits its parent's imports. It hangs if the parent has used CUDA, or torch on more
    than one thread. A child that exceeds `timeouts` is stopped, as if it had died.
    """
    context: Any = multiprocessing.get_context("fork" if fork else "spawn")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_send, args=(writer, steps, arguments))
    with reader:
        with writer:
            child.start()
        try:
            watchdog = Watchdog(child.pid, timeouts) if timeouts else None
            yield from _receive(reader, lambda: child.exitcode, watchdog)
        finally:
            _kill(_descendants(child.pid))
            child.kill()
            child.join()


def reason(error: BaseException) -> str:
    """Describe an exception in one line."""
    if isinstance(error, WhymissError | WorkerError):
        return str(error)
    first_paragraph = str(error).strip().partition("\n\n")[0].partition("\n  Explanation")[0]
    return prose.shorten(f"{type(error).__name__}: {first_paragraph}", 300).rstrip(".:")


def _main(pipe: int) -> None:
    """Run the pickled job. This is the subprocess's entry point."""
    folder = Path(os.environ["TMPDIR"])
    # Not a daemon: the subprocess stays until the caller ends it, or is gone.
    threading.Thread(target=_exit_with_parent, args=[folder]).start()

    def steps() -> Iterator[object]:
        function, arguments = pickle.loads((folder / "job").read_bytes())
        yield from function(*arguments)

    with suppress(BrokenPipeError):
        _send(Connection(pipe, readable=False), steps, ())


def _exit_with_parent(folder: Path) -> None:
    """Clean up and exit when standard input closes, as it does however the caller dies."""
    os.read(0, 1)
    _kill(_descendants(os.getpid()))
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _send(
    pipe: Connection, steps: Callable[..., Iterator[object]], arguments: tuple[object, ...]
) -> None:
    try:
        for item in steps(*arguments):
            pipe.send(("item", item))
    except WhymissError as error:
        pipe.send(("error", WhymissError(str(error))))
    except (Exception, SystemExit) as error:
        failure = WorkerError(reason(error))
        failure.add_note(traceback.format_exc())
        pipe.send(("error", failure))
    else:
        pipe.send(("end", None))


def _receive(
    pipe: Connection, exit_code: Callable[[], int | None], watchdog: Watchdog | None = None
) -> Iterator[Any]:
    # A dead worker's children may hold the pipe open, so its end of file is not enough.
    while (code := exit_code()) is None or pipe.poll():
        if watchdog and (timeout_reason := watchdog.timeout_reason()):
            raise WorkerError(f"the worker process was stopped: {timeout_reason}")
        if not pipe.poll(_POLL_SECONDS):
            continue
        try:
            kind, content = pipe.recv()
        except (EOFError, OSError):
            if code is not None:
                break
            time.sleep(_POLL_SECONDS / 10)
            continue
        if kind == "error":
            raise content
        if kind == "end":
            return
        yield content
    ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
    raise WorkerError(f"the worker process {ending}")


def _descendants(pid: int) -> list[psutil.Process]:
    try:
        return list(psutil.Process(pid).children(recursive=True))
    except psutil.Error:
        return []


def _kill(processes: list[psutil.Process]) -> None:
    """Kill, and wait until they can write no more files."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _KILL_WAIT_SECONDS
    for process in processes:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
