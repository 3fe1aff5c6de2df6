"""A training step for any model: a forward pass, a loss and a backward pass."""

import dataclasses
from collections.abc import Mapping, Sequence

import torch

from whymiss.errors import WhymissError
from whymiss.runtime.internals.inputs import Inputs, Model, leaves


def unfreeze(parameters: Sequence[torch.Tensor]) -> None:
    """Train all of a model that is wholly frozen. One that is partly frozen stays so."""
    if not any(parameter.requires_grad for parameter in parameters):
        for parameter in parameters:
            parameter.requires_grad_(parameter.is_floating_point())


def step(model: Model, inputs: Inputs, parameters: Sequence[torch.Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None
    _loss(inputs.fed_to(model)).backward()


def _loss(output: object) -> torch.Tensor:
    """The model's own loss if it returns one, and otherwise the mean of what it returns."""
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
