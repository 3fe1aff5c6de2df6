"""Provide `record`, whose recording can run its workload again to try fixes."""

import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import overload

from whymiss.compiles.model import Trace
from whymiss.compiles.results import Recording
from whymiss.compiles.trials.model import Trials
from whymiss.errors import WhymissError
from whymiss.results import analysis_of
from whymiss.runtime import recorder
from whymiss.runtime.trials.work import Environment, Workload


@overload
def record(workload: None = None) -> AbstractContextManager[Recording]: ...
@overload
def record(workload: Callable[[], object]) -> Recording: ...
def record(
    workload: Callable[[], object] | None = None,
) -> Recording | AbstractContextManager[Recording]:
    """Record what torch.compile does, in a `with` block or in one call of `workload`.

    `workload` is a function of no arguments. Its recording can run it again with `what_if`, which
    also compares what it returns. A block's recording can be read inside the block, and holds what
    happened before an exception.
    """
    if workload is None:
        return recorder.record()
    _check(workload)
    with recording_work(workload) as recording:
        workload()
    return recording


@contextmanager
def recording_work(workload: Callable[[], object]) -> Iterator[Recording]:
    """Record a block whose work `workload` can do again, which lets the recording try fixes."""
    work, environment = Workload(workload), Environment.current()
    began = time.perf_counter()
    with recorder.record() as recording:
        yield recording
    seconds = time.perf_counter() - began

    def try_fixes(trace: Trace) -> Trials:
        from whymiss.runtime.trials import run  # Most recordings never need it.

        return run.try_fixes(work, environment, seconds, trace)

    analysis_of(recording).try_fixes = try_fixes


def _check(workload: object) -> None:
    example = "such as `wm.record(lambda: model(x))`"
    if not callable(workload):
        kind = type(workload).__name__
        raise WhymissError(f"record takes a function of no arguments, {example}, not a {kind}.")
    lazy = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if any(test(workload) for test in lazy):
        raise WhymissError(
            "Calling a generator or a coroutine function runs none of it. Give record a function "
            "that runs it to its end."
        )
    try:
        inspect.signature(workload, follow_wrapped=False).bind()
    except TypeError as error:
        raise WhymissError(
            f"record takes a function of no arguments, {example}. This one is {error}."
        ) from None
    except ValueError:
        pass  # Some built-in functions do not tell.
