"""Describe the work that a trial repeats, and the environment that it needs."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from whymiss.compiles.model import Trace
from whymiss.results import analysis_of
from whymiss.runtime.internals.torch_state import TorchState
from whymiss.runtime.recorder import record
from whymiss.runtime.scripts import launching
from whymiss.runtime.scripts.script import Script
from whymiss.runtime.workers.processes import reason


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


Work = Workload | ScriptWork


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
