"""Provide `sweep`, which times the first call from each state of torch.compile's caches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing, suppress
from typing import Any

from whymiss import files
from whymiss.compiles.results import Sweep
from whymiss.runtime.sweep.request import Variant
from whymiss.runtime.sweep.run import SweepRun
from whymiss.runtime.workers.executors import progress_bar


def sweep(
    model: files.PathLike | Callable[..., Any],
    shapes: Iterable[Sequence[int]] = ((1, 8), (1, 32)),
    states: Iterable[str] = ("cold", "disk", "memory"),
    device: str = "auto",
    *,
    inputs: Callable[[tuple[int, ...]], object] | None = None,
    dynamic: bool = False,
    executor: Executor | None = None,
    variants: Mapping[str, Variant] | None = None,
    backward: bool = False,
) -> Sweep:
    """Measure compile time for each shape and cache state, in worker processes.

    `model` is "tiny", a Hugging Face name or folder, or your own module or function. `inputs`
    makes its arguments from a shape. `states` are among "cold", "portable", "disk", "aot",
    "memory" and "eager", which adds the number of calls after which compiling pays off.

    `variants` maps a name to keyword arguments for `torch.compile`, or to a function that takes
    the model and compiles it. A model that is already compiled is measured as it is. `backward`
    times a training step. With `dynamic`, the shapes run in order and may share one graph. An
    `executor` measures shapes side by side. An interrupt returns what has been measured so far.

    The break-even is the least n for which first + (n - 1) * memory <= n * eager. With `backward`,
    the loss is the output's `loss`, or else the mean of each output. A wholly frozen model is
    unfrozen, and a model given by name is put in training mode. With `dynamic`, the dimensions that
    differ between the shapes are marked, or all of them if there is one shape. An executor's task
    holds all the states of one shape, and a dynamic sweep is one task.
    """
    run = SweepRun(model, shapes, states, device, inputs, dynamic, executor, variants, backward)
    with (
        suppress(KeyboardInterrupt),
        progress_bar(run.total, "bar") as progress,
        closing(run.steps()) as steps,
    ):
        for activity in steps:
            progress.n = run.done
            progress.set_description(activity)
    return run.result()
