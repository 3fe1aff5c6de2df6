"""Load a sweep's model, warm up the compiler, and time one call or training step."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from whymiss.compiles.sweeps.measurements import Shape
from whymiss.errors import WhymissError
from whymiss.runtime import devices, models, rounding
from whymiss.runtime.internals import aot, inductor
from whymiss.runtime.internals.inputs import Inputs, Model, leaves
from whymiss.runtime.sweep import timing
from whymiss.runtime.sweep.request import SweepRequest, Variant
from whymiss.runtime.workers import forking


class _LoadedModel(NamedTuple):
    model: Model
    parameters: list[torch.Tensor]
    make_inputs: models.MakeInputs | None
    variants: dict[str, Variant]


class SweepContext:
    """Holds the model and settings. A forked worker inherits it, a spawned one rebuilds it."""

    def __init__(self, request: SweepRequest) -> None:
        self.request = request
        self.device = devices.resolve(request.device)
        if request.matmul_precision:
            rounding.set_matmul_precision(request.matmul_precision)

    def __reduce__(self) -> tuple[Any, ...]:
        return SweepContext, (self.request,)

    @property
    def model(self) -> Model:
        return self._loaded.model

    @property
    def variants(self) -> dict[str, Variant]:
        return self._loaded.variants

    def inputs(self, shape: Shape) -> Inputs:
        inputs = models.inputs_for(self.model, self._loaded.make_inputs, shape, self.device)
        if self.request.backward and not self._loaded.parameters:
            unfreeze(inputs.tensors())
        return inputs

    def compiled(self, variant: str) -> Model:
        """Compile the model with a variant. That may change the model, so call it once."""
        if self.request.is_compiled:
            return self.model
        if callable(way := self.variants[variant]):
            made: Model | None = way(self.model)
            return self.model if made is None else made
        options: Any = {"dynamic": None if self.request.dynamic else False, **way}
        return torch.compile(self.model, **options)

    def time(self, model: Model, inputs: Inputs) -> float:
        """Return the seconds that a forward pass, or a training step, takes."""
        inputs = inputs.with_copied_state()
        with torch.set_grad_enabled(self.request.backward):
            if self.request.backward:
                call = partial(training_step, model, inputs, self._loaded.parameters)
                return timing.time_call(call, self.device)
            return timing.time_call(partial(inputs.pass_to, model), self.device)

    def probe_device(self) -> None:
        if self.request.may_use_inductor:
            with inductor.cache_folder(forking.warm_up_folder()):
                inductor.warm_up(self.device)

    def warm_up(self, backward: bool) -> None:
        """Compile a trivial function in each way, so that no measured call is the first."""
        backend = "inductor" if self.request.may_use_inductor else "aot_eager"
        with (
            forking.warming_up(),
            # Workers share the built kernel. Each needs a miss of its own, or Inductor never runs.
            inductor.tagged(str(os.getpid())),
            torch.set_grad_enabled(backward),
        ):
            for _miss_then_hit in range(2):
                forking.compile_trivial(backend, self.device, backward)
            if "aot" in self.request.states and self.request.may_use_inductor and not backward:
                with suppress(Exception):  # The aot state will say what is wrong.
                    example = torch.ones(32, device=self.device)
                    aot.build(forking.trivial, Inputs((example,), {}), [])
                inductor.forget_compiles()

    @cached_property
    def _loaded(self) -> _LoadedModel:
        model, make_inputs, variants = self.request.payload.load()
        if isinstance(model, str):
            model = models.load(model).train(self.request.backward)
        modules = torch.nn.ModuleList(models.find_modules(model)).to(self.device)
        parameters: list[torch.Tensor] = list(modules.parameters())
        if self.request.backward:
            unfreeze(parameters)
        return _LoadedModel(model, parameters, make_inputs, variants)


def unfreeze(parameters: Sequence[torch.Tensor]) -> None:
    """Enable gradients if every parameter is frozen. A partly frozen model is left as it is."""
    if not any(parameter.requires_grad for parameter in parameters):
        for parameter in parameters:
            parameter.requires_grad_(parameter.is_floating_point())


def training_step(model: Model, inputs: Inputs, parameters: Sequence[torch.Tensor]) -> None:
    for tensor in (*parameters, *inputs.tensors()):
        tensor.grad = None
    _loss(inputs.pass_to(model)).backward()


def _loss(output: object) -> torch.Tensor:
    """Return the model's own loss if it has one, and otherwise the mean of its outputs."""
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = vars(output)
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    means = [
        leaf.float().mean()
        for leaf in leaves(output if own is None else own)
        if isinstance(leaf, torch.Tensor) and leaf.requires_grad
    ]
    if not means:
        raise WhymissError("backward=True needs an output with a gradient, and it returns none")
    return sum(means[1:], means[0])
