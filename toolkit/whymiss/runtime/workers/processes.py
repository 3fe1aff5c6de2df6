"""Running a generator in other processes, and leaving nothing behind.

A `Host` is a new interpreter with a temporary folder and a process group of its own. It never
imports the caller's script, and is no fork of a notebook's kernel, whose threads would hang it.
Inside a host, `in_child` gives each step a process that has run none of the others.
"""

import multiprocessing
import os
import pickle
import pkgutil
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
from typing import Any, TypeVar

import psutil

from whymiss import prose
from whymiss.errors import WhymissError
from whymiss.runtime.workers.patience import Patience, Watch

Item = TypeVar("Item")

_POLL_SECONDS = 0.2
_DEATH_SECONDS = 5


class WorkerError(Exception):
    """A worker raised or died. All that it yielded before then has been delivered."""


class Host:
    def __init__(self, environment: Mapping[str, str | None] | None = None) -> None:
        """`environment` changes the caller's own. None unsets a variable."""
        self.cancelled = False
        self._environment = environment or {}
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def run(self, steps: str, *arguments: object) -> Iterator[Any]:
        """What the generator named "module:function" yields in the host. Cancel ends it early.

        It goes by name so that the caller need not import it, and torch with it.
        """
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
            yield from _received(reader, process.poll)
        except WorkerError:
            if not self.cancelled:
                raise
        finally:
            self._stop()
            reader.close()
            shutil.rmtree(folder, ignore_errors=True)

    def cancel(self) -> None:
        """Stop the host, from any thread."""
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
                [sys.executable, "-c", f"__import__('{__name__}', fromlist='_')._serve({pipe})"],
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


def in_child(
    steps: Callable[..., Iterator[Item]],
    *arguments: object,
    fork: bool = sys.platform == "linux",
    patience: Patience | None = None,
) -> Generator[Item]:
    """Inside a host: what `steps(*arguments)` yields in a process of its own.

    A fork inherits the host's imports. It hangs if the host has used CUDA, or torch on more than
    one thread. A child that outlasts `patience` is stopped, as if it had died.
    """
    context: Any = multiprocessing.get_context("fork" if fork else "spawn")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_send, args=(writer, steps, arguments))
    with reader:
        with writer:
            child.start()
        try:
            watch = Watch(child.pid, patience) if patience else None
            yield from _received(reader, lambda: child.exitcode, watch)
        finally:
            _kill(_descendants(child.pid))
            child.kill()
            child.join()


def reason(error: BaseException) -> str:
    """An exception in one line."""
    if isinstance(error, WhymissError | WorkerError):
        return str(error)
    first_paragraph = str(error).strip().partition("\n\n")[0].partition("\n  Explanation")[0]
    return prose.shorten(f"{type(error).__name__}: {first_paragraph}", 300).rstrip(".:")


def _serve(pipe: int) -> None:
    """The host's main function."""
    folder = Path(os.environ["TMPDIR"])
    # Not a daemon: the host stays until the caller ends it, or is gone.
    threading.Thread(target=_end_with_the_caller, args=[folder]).start()

    def steps() -> Iterator[object]:
        name, arguments = pickle.loads((folder / "job").read_bytes())
        yield from pkgutil.resolve_name(name)(*arguments)

    with suppress(BrokenPipeError):
        _send(Connection(pipe, readable=False), steps, ())


def _end_with_the_caller(folder: Path) -> None:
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


def _received(
    pipe: Connection, exit_code: Callable[[], int | None], watch: Watch | None = None
) -> Iterator[Any]:
    # A dead worker's children may hold the pipe open, so its end of file is not enough.
    while (code := exit_code()) is None or pipe.poll():
        if watch and (complaint := watch.complaint()):
            raise WorkerError(f"the worker process was stopped: {complaint}")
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
    deadline = time.monotonic() + _DEATH_SECONDS
    for process in processes:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
