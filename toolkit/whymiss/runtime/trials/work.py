"""Describe the work that a trial repeats, and the environment that it needs."""

import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from whymiss.compiles.model import Trace
from whymiss.results import analysis_of
from whymiss.runtime import devices, outputs
from whymiss.runtime.internals.torch_state import TorchState
from whymiss.runtime.recorder import record
from whymiss.runtime.scripts import launching
from whymiss.runtime.scripts.script import Script
from whymiss.runtime.workers.pickling import Payload
from whymiss.runtime.workers.processes import Timeouts, WorkerError, reason

_RUNS_WHEN_WARM = 3


@dataclass(frozen=True)
class TrialRequest:
    work: Payload
    folder: Path
    """The working directory."""
    uses_inductor: bool
    timeouts: Timeouts
    """For the baseline run. A fix's limit then follows from how long that took."""
    has_ranks: bool = False


class WorkResult(NamedTuple):
    trace: Trace
    returned: object = None
    error: str = ""


@dataclass(frozen=True)
class Workload:
    """Runs a function again, under the torch state in which it was first recorded."""

    function: Callable[[], object]
    torch_state: TorchState = field(default_factory=TorchState.current)

    @contextmanager
    def prepared(self) -> Iterator[None]:
        with self.torch_state.restored():
            yield

    def run(self, settings: Mapping[str, Any]) -> WorkResult:
        returned, error = None, ""
        with record() as recording:
            try:
                returned = self.function()
            except (Exception, SystemExit) as raised:
                error = reason(raised)
        return WorkResult(analysis_of(recording).trace, returned, error)

    def run_unrecorded(self, settings: Mapping[str, Any]) -> object:
        return self.function()

    def time_again(self) -> float | None:
        """Return the shortest of a few more runs, or None if the work cannot run again."""
        times = []
        with suppress(Exception):
            for _ in range(_RUNS_WHEN_WARM):
                began = devices.clock_of_all()
                self.function()
                times.append(devices.clock_of_all() - began)
        return min(times, default=None)


@dataclass(frozen=True)
class ScriptWork:
    """Runs a script again."""

    script: Script

    @contextmanager
    def prepared(self) -> Iterator[None]:
        yield  # A script sets its own modes.

    def run(self, settings: Mapping[str, Any]) -> WorkResult:
        trace, exit_status, _ = launching.record_script(self.script, settings)
        if exit_status.error:
            return WorkResult(trace, error=reason(exit_status.error))
        return WorkResult(
            trace,
            error=f"the script exited with {exit_status.status}" if exit_status.status else "",
        )

    def run_unrecorded(self, settings: Mapping[str, Any]) -> object:
        if self.script.launches_ranks:  # Their recorder is what applies the settings.
            error = self.run(settings).error
        else:
            status, raised = self.script.run()
            error = reason(raised) if raised else f"the script exited with {status}" * bool(status)
        if error:
            raise WorkerError(error)
        return None

    def time_again(self) -> float | None:
        return None  # A second run would build its model, and so compile, again.


Work = Workload | ScriptWork


def agrees_with_baseline(returned: object, folder: Path, is_baseline: bool) -> bool | None:
    """Compare with the baseline's values, which its first run stores in `folder`."""
    kept = folder / "returned"
    try:
        actual = outputs.leaves(returned)
        if kept.exists():
            return outputs.agree(pickle.loads(kept.read_bytes()), actual)
        if actual and is_baseline:
            kept.write_bytes(pickle.dumps(actual))
            return True
    except Exception:  # Some values cannot be compared. The counts are still valid.
        pass
    return None


@dataclass(frozen=True)
class Environment:
    """Holds the working folder and variables that the work began with. It may change them."""

    folder: Path
    variables: dict[str, str]

    @classmethod
    def current(cls) -> Self:
        return cls(Path.cwd(), dict(os.environ))

    def changes(self) -> dict[str, str | None]:
        """Return the changes that turn this process's variables into a worker's."""
        return {
            **dict.fromkeys(os.environ),
            "PYTHONHASHSEED": "0",
            **self.variables,
            "TORCH_TRACE": None,  # The trials' compiles would be mixed into the user's trace.
        }
