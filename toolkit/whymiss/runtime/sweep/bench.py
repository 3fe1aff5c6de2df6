"""What every worker of a sweep starts from: the model, and a compiler that has run once."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from whymiss.compiles.sweeps.measurements import Shape
from whymiss.runtime import devices, models
from whymiss.runtime.internals import aot, inductor
from whymiss.runtime.internals.inputs import Inputs, Model
from whymiss.runtime.recorder import record
from whymiss.runtime.sweep import training
from whymiss.runtime.sweep.messages import SweepRequest, Variant


class _Opened(NamedTuple):
    model: Model
    parameters: list[torch.Tensor]
    make_inputs: models.MakeInputs | None
    variants: dict[str, Variant]


class Bench:
    """The model and a warm compiler. A forked worker inherits them, and a spawned one redoes it."""

    def __init__(self, request: SweepRequest) -> None:
        self.request = request
        self.device = devices.resolve(request.device)

    def __reduce__(self) -> tuple[Any, ...]:
        return Bench, (self.request,)

    @property
    def model(self) -> Model:
        return self._opened.model

    @property
    def variants(self) -> dict[str, Variant]:
        return self._opened.variants

    def inputs(self, shape: Shape) -> Inputs:
        inputs = models.inputs_for(self.model, self._opened.make_inputs, shape, self.device)
        if self.request.backward and not self._opened.parameters:
            training.unfreeze(inputs.tensors())
        return inputs

    def compiled(self, variant: str) -> Model:
        """The model as a variant compiles it. That may change the model, so call it once."""
        if self.request.is_compiled:
            return self.model
        if callable(way := self.variants[variant]):
            made: Model | None = way(self.model)
            return self.model if made is None else made
        options: Any = {"dynamic": None if self.request.dynamic else False, **way}
        return torch.compile(self.model, **options)

    def call(self, model: Model, inputs: Inputs) -> None:
        """What is timed: a forward pass, or a training step."""
        with torch.set_grad_enabled(self.request.backward):
            if self.request.backward:
                training.step(model, inputs, self._opened.parameters)
            else:
                inputs.fed_to(model)

    def probe(self) -> None:
        if self.request.may_use_inductor:
            with inductor.cache_folder(_primer_folder()):
                inductor.warm_up(self.device)

    def prime(self) -> None:
        """Take a trivial function through each path, so that no measured call is the first."""
        backward = self.request.backward
        inputs = Inputs((torch.ones(32, device=self.device, requires_grad=backward),), {})
        backend = "inductor" if self.request.may_use_inductor else "aot_eager"
        with (
            inductor.cache_folder(_primer_folder()),
            inductor.without_threads(),
            # Workers share the built kernel. Each needs a miss of its own, or Inductor never runs.
            inductor.tagged(str(os.getpid())),
            torch.set_grad_enabled(backward),
        ):
            for _miss_then_hit in range(2):
                with record():
                    output = inputs.fed_to(torch.compile(_trivial, backend=backend))
                    if backward:
                        output.sum().backward()
                inductor.forget_compiles()
            if "aot" in self.request.states and self.request.may_use_inductor and not backward:
                with suppress(Exception):  # The aot state will say what is wrong.
                    aot.build(_trivial, inputs, [])
                inductor.forget_compiles()

    @cached_property
    def _opened(self) -> _Opened:
        model, make_inputs, variants = self.request.parcel.open()
        if isinstance(model, str):
            model = models.load(model).train(self.request.backward)
        modules = torch.nn.ModuleList(models.modules_behind(model)).to(self.device)
        parameters: list[torch.Tensor] = list(modules.parameters())
        if self.request.backward:
            training.unfreeze(parameters)
        return _Opened(model, parameters, make_inputs, variants)


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Keep torch to one thread, since a process that has started OpenMP's cannot be forked."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _primer_folder() -> Path:
    return Path(tempfile.gettempdir(), "primer")


def _trivial(x: torch.Tensor) -> torch.Tensor:
    return x.sin() + 1
