"""What every worker of a sweep starts from: the model, and a compiler that has run once."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from whymiss.compiles.sweeps.measurements import Shape
from whymiss.runtime import devices, models
from whymiss.runtime.internals import aot, inductor
from whymiss.runtime.internals.inputs import Inputs, Model
from whymiss.runtime.recorder import record
from whymiss.runtime.sweep.messages import SweepRequest


class Bench:
    """The model and a warm compiler. A forked worker inherits them, and a spawned one redoes it."""

    def __init__(self, request: SweepRequest) -> None:
        self.request = request
        self.device = devices.resolve(request.device)
        self._primed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Bench, (self.request,)

    @property
    def model(self) -> Model:
        return self._opened[0]

    def inputs(self, shape: Shape) -> Inputs:
        return models.inputs_for(*self._opened, shape, self.device)

    def probe(self) -> None:
        with inductor.cache_folder(_folder("primer")):
            inductor.warm_up(self.device)

    def prime(self) -> None:
        """Take a trivial function through each path, so that no measured call is the first."""
        if self._primed:
            return
        inputs = Inputs((torch.ones(32, device=self.device),), {})
        with inductor.cache_folder(_folder("primer")), inductor.without_threads(), torch.no_grad():
            for _miss_then_hit in range(2):
                with record():
                    inputs.fed_to(torch.compile(_trivial))
                inductor.forget_compiles()
            if "aot" in self.request.states:
                with suppress(Exception):  # The aot state will say what is wrong.
                    aot.build(_trivial, inputs, [])
                inductor.forget_compiles()
        self._primed = True

    @cached_property
    def _opened(self) -> tuple[Model, models.MakeInputs | None]:
        model, make_inputs = self.request.parcel.open()
        model = models.load(model) if isinstance(model, str) else model
        return model.to(self.device) if isinstance(model, torch.nn.Module) else model, make_inputs


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Keep torch to one thread, since a process that has started OpenMP's cannot be forked."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _folder(name: str) -> Path:
    return Path(tempfile.gettempdir(), name)


def _trivial(x: torch.Tensor) -> torch.Tensor:
    return x.sin() + 1
