"""The work that a trial repeats, and all around it that a worker must have too."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from whymiss.compiles.model import Trace
from whymiss.results import analysis_of
from whymiss.runtime.internals.ambient import Ambient
from whymiss.runtime.recorder import record
from whymiss.runtime.scripts import launching
from whymiss.runtime.scripts.script import Script
from whymiss.runtime.workers.processes import reason


class Done(NamedTuple):
    trace: Trace
    returned: object = None
    error: str = ""


@dataclass(frozen=True)
class Workload:
    function: Callable[[], object]
    ambient: Ambient = field(default_factory=Ambient.now)

    @contextmanager
    def prepared(self) -> Iterator[None]:
        with self.ambient.restored():
            yield

    def do(self, settings: Mapping[str, Any]) -> Done:
        returned, error = None, ""
        with record() as recording:
            try:
                returned = self.function()
            except (Exception, SystemExit) as raised:
                error = reason(raised)
        return Done(analysis_of(recording).trace, returned, error)


@dataclass(frozen=True)
class ScriptWork:
    script: Script

    @contextmanager
    def prepared(self) -> Iterator[None]:
        yield  # A script sets its own modes.

    def do(self, settings: Mapping[str, Any]) -> Done:
        trace, ending, _ = launching.recorded(self.script, settings)
        if ending.error:
            return Done(trace, error=reason(ending.error))
        return Done(trace, error=f"the script exited with {ending.status}" if ending.status else "")


Work = Workload | ScriptWork


@dataclass(frozen=True)
class Surroundings:
    """Where the work began. It may have changed folder or environment since."""

    folder: Path
    environment: dict[str, str]

    @classmethod
    def now(cls) -> Self:
        return cls(Path.cwd(), dict(os.environ))

    def changes(self) -> dict[str, str | None]:
        """What turns the present environment into a worker's."""
        return {
            **dict.fromkeys(os.environ),
            "PYTHONHASHSEED": "0",
            **self.environment,
            "TORCH_TRACE": None,  # The trials' compiles would be mixed into the user's trace.
        }
