"""Record what child processes compile, by having each write a trace to a private folder."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from whymiss import files, prose
from whymiss.compiles.model import Trace
from whymiss.compiles.read import trace_file
from whymiss.errors import WhymissError
from whymiss.runtime.internals import child_traces

_VARIABLE = "TORCH_TRACE"


@contextmanager
def recording_children() -> Iterator[Trace]:
    """Give a trace that, after the block, holds the compiles of the processes started in it."""
    found = Trace()
    with _folder() as folder:
        with _with_variable(str(folder)), child_traces.tracing_forks(str(folder)):
            yield found
        _read(sorted(folder.glob("*.log")), found)


def add_children(trace: Trace, children: Trace) -> None:
    trace.compiles += children.compiles
    trace.notes += children.notes
    trace.unwatched += children.unwatched


@contextmanager
def _folder() -> Iterator[Path]:
    """Give a new folder. If the user collects traces, it is inside theirs and its files stay."""
    if not (users := os.environ.get(_VARIABLE)):
        with tempfile.TemporaryDirectory(prefix="whymiss-", ignore_cleanup_errors=True) as private:
            yield Path(private)
        return
    folder = Path(users).absolute() / f"children-{secrets.token_hex(4)}"
    yield folder  # torch makes it, if a child has anything to write.


@contextmanager
def _with_variable(folder: str) -> Iterator[None]:
    """Set the variable, and restore it alone: the block's changes to others must stay."""
    earlier, os.environ[_VARIABLE] = os.environ.get(_VARIABLE), folder
    try:
        yield
    finally:
        if os.environ.get(_VARIABLE) == folder:
            del os.environ[_VARIABLE]
            os.environ.update({} if earlier is None else {_VARIABLE: earlier})


def _read(paths: list[Path], found: Trace) -> None:
    def sources() -> Iterator[files.Source]:
        for path in paths:
            if path.stat().st_size:
                with files.opened(path, warn=False) as source:
                    yield source

    try:
        trace = trace_file.read_run(sources()).trace
    except WhymissError:
        trace = Trace(damage=["unreadable"])
    found.compiles = trace.compiles
    if trace.damage:
        found.unwatched.append("A child process's trace stops short, so it may have compiled more.")
    if processes := {one.process for one in found.compiles}:
        children = prose.count(len(processes), "child process", "child processes")
        found.notes.append(f"This includes the compiles of {children}, but not the calls.")
