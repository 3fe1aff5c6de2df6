"""`sweep`: time the first call at each shape, from each state of torch.compile's caches."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import closing, suppress
from typing import Any

from tqdm.auto import tqdm

from whymiss import files
from whymiss.compiles.sweeps.result import Sweep
from whymiss.runtime.sweep.run import SweepRun


def sweep(
    model: files.PathLike | Callable[..., Any],
    shapes: Iterable[Sequence[int]] = ((1, 8), (1, 32)),
    states: Iterable[str] = ("cold", "disk", "memory"),
    device: str = "auto",
    *,
    inputs: Callable[[tuple[int, ...]], object] | None = None,
    dynamic: bool = False,
    executor: Executor | None = None,
) -> Sweep:
    """Measure compile time for each shape and cache state, in worker processes.

    `model` is "tiny", a Hugging Face name or folder, or your own module or function. `inputs`
    makes its arguments from a shape. `states` are among "cold", "portable", "disk", "aot" and
    "memory". With `dynamic`, the shapes run in order and may share one graph. An `executor`
    measures shapes side by side. An interrupt returns what has been measured so far.
    """
    run = SweepRun(model, shapes, states, device, inputs, dynamic, executor)
    with (
        suppress(KeyboardInterrupt),
        tqdm(total=run.total, leave=False, disable=None, unit="bar") as progress,
        closing(run.steps()) as steps,
    ):
        for activity in steps:
            progress.n = run.done
            progress.set_description(activity)
    return run.result()
