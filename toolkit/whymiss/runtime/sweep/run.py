"""Check a sweep's arguments, start its jobs, and collect the results as they arrive."""

import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing

import msgspec

from whymiss.compiles.results import Sweep
from whymiss.compiles.sweeps.analysis import SweepAnalysis
from whymiss.compiles.sweeps.measurements import Gap, Measurement, Measurements, Shape
from whymiss.errors import WhymissError
from whymiss.runtime.sweep.request import (
    Activity,
    Machine,
    Notice,
    SetupCost,
    SweepRequest,
    Variant,
    checked_model,
    checked_shapes,
    checked_states,
    checked_variants,
    with_prerequisites,
)
from whymiss.runtime.workers import pickling
from whymiss.runtime.workers.executors import Job, JobFailure, Runner

_SIDE_BY_SIDE = (
    "An executor ran the shapes. Those that shared a machine slowed one another, and each paid "
    "the one-time costs, of which the largest are shown."
)


class UnfitInputsError(WhymissError):
    """Raised when the model runs at none of the shapes."""

    def __init__(self, failure: str) -> None:
        advice = "or pass inputs=, a function from a shape to the model's arguments."
        super().__init__(f"{failure} Change the shapes, {advice}")
        self.failure = failure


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
        variants: object = None,
        backward: bool = False,
    ) -> None:
        self._runner = Runner(executor)
        model, name = checked_model(model, inputs)
        ways = checked_variants(variants)
        data = Measurements(
            name,
            checked_shapes(shapes),
            checked_states(states),
            bool(dynamic),
            notes=[] if self._runner.is_local else [_SIDE_BY_SIDE],
            variants=list(ways),
            backward=bool(backward),
        )
        request = SweepRequest(
            _dump_model(model, inputs, ways),
            with_prerequisites(data.states),
            str(device),
            data.dynamic,
            data.backward,
            data.variants,
            has_variants=list(ways.values()) != [{}],
            may_use_inductor=any(map(_may_use_inductor, ways.values())),
            matmul_precision=_matmul_precision(),
        )
        # The states of a shape build on one folder, so they stay in one job. Dynamic shapes
        # share a graph, and local ones the one-time costs.
        together = self._runner.is_local or data.dynamic
        self._shapes_by_job = [data.shapes] if together else [[shape] for shape in data.shapes]
        self._jobs = [Job(_measure, (request, shapes)) for shapes in self._shapes_by_job]
        self._data, self._request = data, request
        self._wanted = set(data.cells(data.shapes))
        self.total = len(self._wanted)

    @property
    def done(self) -> int:
        return sum(item.cell in self._wanted for item in self._data.items)

    def continue_from(self, earlier: "SweepRun") -> None:
        """Keep what a cancelled run of the same sweep measured, and run only unfinished shapes.

        A shape's states build on one another, so an unfinished shape starts again from cold.
        """
        kept = [one for one in earlier._data.items if not (one.gap and one.gap.kind == "cancelled")]
        missing = {cell.shape for cell in self._wanted - {one.cell for one in kept}}
        if not missing or (self._request, self._wanted) != (earlier._request, earlier._wanted):
            return
        self._data = msgspec.structs.replace(earlier._data, items=kept)
        if not self._data.dynamic:  # Dynamic shapes share a graph, so all of them run.
            left = ([shape for shape in job if shape in missing] for job in self._shapes_by_job)
            self._shapes_by_job = list(filter(None, left))
            self._jobs = [Job(_measure, (self._request, shapes)) for shapes in self._shapes_by_job]

    def steps(self) -> Generator[str]:
        """Run the sweep, and yield the current activity whenever it or the results change."""
        activity = "Starting a worker"
        yield activity
        with closing(self._runner.run(self._jobs)) as events:
            for index, event in events:
                if isinstance(event, Activity):
                    activity = event.text
                else:
                    self._handle_event(event, self._shapes_by_job[index])
                yield activity
        self._refuse_if_nothing_ran()

    def cancel(self) -> None:
        self._runner.cancel()

    def so_far(self) -> Sweep:
        data = msgspec.structs.replace(self._data, items=list(self._data.items))
        return Sweep(SweepAnalysis(data, is_running=True))

    def result(self) -> Sweep:
        self._fill_gaps(self._data.shapes, Gap("cancelled"))
        return Sweep(SweepAnalysis(self._data))

    def _handle_event(self, event: object, shapes: Sequence[Shape]) -> None:
        match event:
            case Measurement() if all(event.cell != item.cell for item in self._data.items):
                self._data.items.append(event)
            case SetupCost(step, seconds):
                self._data.one_time[step] = max(seconds, self._data.one_time.get(step, 0))
            case Machine(facts):
                self._data.machine = facts
            case Notice(text) if text not in self._data.notes:
                self._data.notes.append(text)
            case JobFailure(reason):
                self._fill_gaps(shapes, Gap("crashed", reason))

    def _fill_gaps(self, shapes: Sequence[Shape], gap: Gap) -> None:
        measured = {item.cell for item in self._data.items}
        self._data.items += [
            Measurement(cell.shape, cell.state, gap=gap, variant=cell.variant)
            for cell in self._data.cells(shapes)
            if cell not in measured
        ]

    def _refuse_if_nothing_ran(self) -> None:
        items = self._data.items
        if self.done == self.total and all(i.gap and i.gap.kind == "bad input" for i in items):
            raise UnfitInputsError(
                f"{self._data.model} does not run at shape {items[0].shape}, even uncompiled: "
                f"{items[0].gap and items[0].gap.reason}."
            )


def _measure(request: SweepRequest, shapes: Sequence[Shape]) -> Iterator[object]:
    from whymiss.runtime.sweep import worker  # It imports torch, which the caller need not.

    return worker.measure(request, shapes)


def _dump_model(model: object, inputs: object, variants: dict[str, Variant]) -> pickling.Payload:
    contents = model, inputs, variants
    if "torch" not in sys.modules:  # Nothing can be compiled yet, so avoid importing it.
        return pickling.dump(contents, "The model")
    from whymiss.runtime.internals import compiled

    return pickling.dump(contents, "The model", compiled.reduce)


def _matmul_precision() -> str | None:
    if "torch" not in sys.modules:
        return None
    from whymiss.runtime import rounding

    return None if (precision := rounding.matmul_precision()) == "highest" else precision


def _may_use_inductor(variant: Variant) -> bool:
    return callable(variant) or variant.get("backend", "inductor") == "inductor"
