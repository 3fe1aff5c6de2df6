"""A sweep in progress, as its caller sees it: the request checked, and results as they come."""

import os
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import closing
from itertools import islice
from numbers import Integral
from typing import Any

import msgspec

from whymiss.compiles.sweeps.measurements import (
    STATES,
    Gap,
    Measurement,
    Measurements,
    Shape,
    State,
)
from whymiss.compiles.sweeps.result import Sweep
from whymiss.errors import WhymissError, check_choice
from whymiss.runtime.sweep.messages import Activity, Machine, OneTime, SweepRequest
from whymiss.runtime.workers import shipping
from whymiss.runtime.workers.executors import Job, JobFailure, Runner

MAX_SHAPES = 1000

_HOST = "whymiss.runtime.sweep.host:measure"
_SIDE_BY_SIDE = (
    "An executor ran the shapes. Those that shared a machine slowed one another, and each paid "
    "the one-time costs, of which the largest are shown."
)


class SweepRun:
    def __init__(
        self,
        model: object,
        shapes: Iterable[Sequence[int]],
        states: Iterable[str],
        device: str = "auto",
        inputs: object = None,
        dynamic: bool = False,
        executor: Executor | None = None,
    ) -> None:
        self._runner = Runner(executor)
        model, name = _checked_model(model, inputs)
        data = Measurements(name, _checked_shapes(shapes), _checked_states(states), bool(dynamic))
        if not self._runner.is_local:
            data.notes.append(_SIDE_BY_SIDE)
        parcel = shipping.pack((model, inputs), "The model")
        request = SweepRequest(parcel, data.states, str(device), data.dynamic)
        # The states of a shape build on one folder, so they stay in one job. Dynamic shapes
        # share a graph, and local ones the one-time costs.
        together = self._runner.is_local or data.dynamic
        self._shapes_by_job = [data.shapes] if together else [[shape] for shape in data.shapes]
        self._jobs = [Job(_HOST, (request, shapes)) for shapes in self._shapes_by_job]
        self._data = data
        self.total = len(data.shapes) * len(data.states)

    @property
    def done(self) -> int:
        return sum(item.state in self._data.states for item in self._data.items)

    def steps(self) -> Generator[str]:
        """Run, and say what is going on whenever that or the results change."""
        activity = "Starting a worker"
        yield activity
        with closing(self._runner.run(self._jobs)) as events:
            for index, event in events:
                if isinstance(event, Activity):
                    activity = event.text
                else:
                    self._take(event, self._shapes_by_job[index])
                yield activity
        self._refuse_if_nothing_ran()

    def cancel(self) -> None:
        self._runner.cancel()

    def so_far(self) -> Sweep:
        return Sweep(msgspec.structs.replace(self._data, items=list(self._data.items)))

    def result(self) -> Sweep:
        self._fill(self._data.shapes, Gap("cancelled"))
        return Sweep(self._data)

    def _take(self, event: object, shapes: Sequence[Shape]) -> None:
        match event:
            case Measurement():
                self._data.items.append(event)
            case OneTime(step, seconds):
                self._data.one_time[step] = max(seconds, self._data.one_time.get(step, 0))
            case Machine(facts):
                self._data.machine = facts
            case JobFailure(reason):
                self._fill(shapes, Gap("crashed", reason))

    def _fill(self, shapes: Sequence[Shape], gap: Gap) -> None:
        measured = {(item.shape, item.state) for item in self._data.items}
        self._data.items += [
            Measurement(shape, state, gap=gap)
            for shape in shapes
            for state in self._data.states
            if (shape, state) not in measured
        ]

    def _refuse_if_nothing_ran(self) -> None:
        items = self._data.items
        if self.done == self.total and all(i.gap and i.gap.kind == "bad input" for i in items):
            raise WhymissError(
                f"{self._data.model} does not run at shape {items[0].shape}, even uncompiled: "
                f"{items[0].gap and items[0].gap.reason}. Change the shapes, or pass inputs=, a "
                "function from a shape to the model's arguments."
            )


def _checked_model(model: object, inputs: object) -> tuple[object, str]:
    if inputs is not None and not callable(inputs):
        raise WhymissError("inputs must be a function from a shape to the model's arguments.")
    if isinstance(model, str | os.PathLike):
        return os.path.expanduser(model), os.fspath(model)  # noqa: PTH111 (it may be a hub name)
    if isinstance(model, type) or not callable(model):
        raise WhymissError(
            "model must be 'tiny', a Hugging Face name or folder, a module or a function, "
            f"not {model!r:.80}."
        )
    from whymiss.runtime.internals import inductor

    model = inductor.uncompiled(model)
    return model, getattr(model, "__name__", type(model).__name__)


def _checked_shapes(shapes: object) -> list[Shape]:
    listed: list[Any] = list(islice(shapes, MAX_SHAPES + 1)) if isinstance(shapes, Iterable) else []
    if len(listed) > MAX_SHAPES:
        raise WhymissError(f"A sweep takes at most {MAX_SHAPES:,} shapes. Split it into several.")
    if not listed or not all(map(_is_shape, listed)):
        raise WhymissError(
            "shapes must be a list of tuples of positive whole numbers, such as "
            f"[(1, 8), (1, 32)], not {shapes!r:.80}."
        )
    return list(dict.fromkeys(tuple(map(int, shape)) for shape in listed))


def _is_shape(shape: object) -> bool:
    sizes = list(shape) if isinstance(shape, Sequence) else []
    return bool(sizes) and all(isinstance(size, Integral) and int(size) > 0 for size in sizes)


def _checked_states(states: Iterable[str]) -> list[State]:
    many = isinstance(states, Iterable) and not isinstance(states, str)
    listed: list[Any] = list(states) if many else [states]
    for state in listed or [None]:
        check_choice("A state", state, STATES)
    return list(dict.fromkeys(listed))
