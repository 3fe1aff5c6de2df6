"""Run jobs in subprocesses, in turn or through an executor, and show their progress."""

import os
import re
import secrets
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tqdm.auto import tqdm

from whymiss import credentials
from whymiss.errors import WhymissError
from whymiss.runtime.workers.processes import Subprocess, WorkerError, reason

# These describe a machine, or the share of it that a scheduler gave out.
_OF_THE_MACHINE = re.compile(
    r"\w*PATH|HOME|\w+_HOME|HOSTNAME|USER|LOGNAME|PWD|TMPDIR|VIRTUAL_ENV|\w+_VISIBLE_DEVICES"
    r"|LD_\w+|(?:CONDA|SLURM|PBS|DASK|XDG|SSH|KUBERNETES)_\w+"
)


@dataclass(frozen=True)
class Job:
    """Describes a generator to run in a subprocess."""

    steps: Callable[..., Iterator[object]]
    arguments: tuple[object, ...]
    environment: Mapping[str, str | None] = field(default_factory=dict)
    # Dask caches the results of equal calls, and would return an earlier run's measurements.
    nonce: str = field(default_factory=secrets.token_hex)


@dataclass(frozen=True)
class JobFailure:
    """Ends the items of a job that failed, and says why."""

    reason: str


class Runner:
    def __init__(self, executor: Executor | None = None) -> None:
        # A Dask client is not an Executor, but provides one.
        self._executor = getattr(executor, "get_executor", lambda: executor)()
        if executor is not None and not isinstance(self._executor, Executor):
            kind = type(executor).__name__
            raise WhymissError(f"executor must be a concurrent.futures.Executor, not {kind}.")
        self.cancelled = False
        self._process: Subprocess | None = None

    @property
    def is_local(self) -> bool:
        return self._executor is None

    def run(self, jobs: Sequence[Job]) -> Generator[tuple[int, Any]]:
        """Yield each item with its job's index. Through an executor, a job's items come at once."""
        if self._executor is not None:
            yield from _run_on_executor(self._executor, jobs)
            return
        for index, job in enumerate(jobs):
            self._process = Subprocess(job.environment)
            if self.cancelled:
                return
            yield from ((index, item) for item in _run_job(self._process, job))

    def cancel(self) -> None:
        """Stop a local run, from any thread."""
        self.cancelled = True
        if self._process:
            self._process.cancel()


def _run_job(process: Subprocess, job: Job) -> Iterator[Any]:
    try:
        yield from process.run(job.steps, *job.arguments)
    except WorkerError as error:
        yield JobFailure(str(error))


def _travelling_variables() -> dict[str, str]:
    """Return the variables that are neither this machine's own nor credentials."""
    return {
        name: value
        for name, value in os.environ.items()
        if not _OF_THE_MACHINE.fullmatch(name) and credentials.hidden(value, name) == value
    }


def _run_to_end(job: Job, callers: Mapping[str, str]) -> list[Any]:
    """Run a job with the caller's variables. Dask's own would keep torch to one thread."""
    environment = {**dict.fromkeys(_travelling_variables()), **callers, **job.environment}
    return list(_run_job(Subprocess(environment), job))


def _run_on_executor(executor: Executor, jobs: Sequence[Job]) -> Iterator[tuple[int, Any]]:
    variables = _travelling_variables()
    futures = {executor.submit(_run_to_end, job, variables): n for n, job in enumerate(jobs)}
    try:
        for future in as_completed(futures):
            try:
                items = future.result()
            except WhymissError:
                raise
            except Exception as error:  # The executor lost a worker. The other jobs go on.
                items = [JobFailure(reason(error))]
            yield from ((futures[future], item) for item in items)
    finally:
        for future in futures:
            future.cancel()


@contextmanager
def progress_bar(total: int, unit: str) -> Iterator[Any]:
    """Show a bar that leaves no output behind, in a terminal or a saved notebook."""
    options = {"desc": "Starting a worker", "total": total, "unit": unit, "leave": False}
    if not any(kind.__module__ == "tqdm.notebook" for kind in tqdm.__mro__):
        with tqdm(**options, disable=None) as bar:
            yield bar
        return
    from IPython.display import display

    # Closing the widget would leave its first text, "0%", among the cell's outputs.
    with tqdm(**options, display=False, disable=False) as bar:
        output = display(bar.container, display_id=True)
        try:
            yield bar
        finally:
            output.update({"text/plain": ""}, raw=True)
