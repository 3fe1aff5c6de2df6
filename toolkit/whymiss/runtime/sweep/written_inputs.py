"""A model's inputs as someone typed them in the Compile tab."""

import ast
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from whymiss.compiles.results import Recording
from whymiss.compiles.sweeps import recorded_inputs
from whymiss.compiles.sweeps.measurements import Shape
from whymiss.errors import WhymissError
from whymiss.results import analysis_of
from whymiss.runtime.internals import inductor
from whymiss.runtime.internals.inputs import Inputs
from whymiss.runtime.models import like_recorded
from whymiss.runtime.workers.processes import reason


class GivenInputs(NamedTuple):
    make: Callable[[Shape], object]
    shapes: list[Shape] | None = None
    """Set where the inputs have shapes of their own."""


def read(text: str, of_model: object, variables: Mapping[str, Any]) -> GivenInputs:
    """Read an expression of `shape`, or one that gives a function, a recording or arguments."""
    namespace = {"torch": torch, **variables}
    try:
        tree = ast.parse(text, mode="eval")
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        of_shape = "shape" in names and not isinstance(tree.body, ast.Lambda)
        given = eval(f"lambda shape: ({ast.unparse(tree)})" if of_shape else text, namespace)
    except Exception as error:
        raise WhymissError(f"Inputs could not be evaluated: {reason(error)}.") from None
    if isinstance(given, Recording):
        inner = inductor.uncompiled(of_model)
        function = getattr(inner, "__name__", type(inner).__name__)
        calls = recorded_inputs.of_calls(analysis_of(given).trace, function)
        return GivenInputs(partial(like_recorded, calls), list(calls))
    if callable(given):
        return GivenInputs(given)
    if not (shapes := [tuple(one.shape) for one in Inputs.of(given).tensors() if one.ndim]):
        raise WhymissError("Inputs must hold a tensor, such as torch.randn(shape).")
    return GivenInputs(lambda _shape: given, shapes[:1])
