"""The notebook's own models and recordings, and inputs written in terms of its variables."""

import ast
import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from IPython.core.getipython import get_ipython

from whymiss.compiles.recording import Recording
from whymiss.compiles.sweeps import recorded_inputs
from whymiss.compiles.sweeps.measurements import Shape
from whymiss.errors import WhymissError
from whymiss.runtime.workers.processes import reason


class GivenInputs(NamedTuple):
    make: Callable[[Shape], object] | None
    shapes: list[Shape] | None = None
    """Set where the inputs have shapes of their own."""


def models() -> list[str]:
    """The names of modules, and then of the functions that the notebook defines."""
    nn = sys.modules.get("torch.nn")
    functions = _named(lambda value: type(value) is FunctionType and value.__module__ == "__main__")
    return [*_named(lambda value: bool(nn and issubclass(type(value), nn.Module))), *functions]


def recordings() -> list[str]:
    return _named(lambda value: type(value) is Recording)


def model(name: str) -> object:
    """The variable of this name, such as `net` or `net.encoder`, or else the name itself."""
    first, *path = name.split(".")
    found = _namespace().get(first)
    for part in path:
        found = getattr(found, part, None)
    return found if callable(found) and name != "tiny" else name


def inputs(text: str, of_model: object) -> GivenInputs:
    """Read an expression of `shape`, or one that gives a function, a recording or arguments."""
    if not text:
        return GivenInputs(None)
    import torch

    from whymiss.runtime.internals import inductor
    from whymiss.runtime.internals.inputs import Inputs
    from whymiss.runtime.models import like_recorded

    namespace = {"torch": torch, **_namespace()}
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
        calls = recorded_inputs.of_calls(given._trace, function)
        return GivenInputs(partial(like_recorded, calls), list(calls))
    if callable(given):
        return GivenInputs(given)
    if not (shapes := [tuple(one.shape) for one in Inputs.of(given).tensors() if one.ndim]):
        raise WhymissError("Inputs must hold a tensor, such as torch.randn(shape).")
    return GivenInputs(lambda _shape: given, shapes[:1])


def _named(suits: Callable[[Any], bool]) -> list[str]:
    return [name for name, value in _namespace().items() if name[:1] != "_" and suits(value)]


def _namespace() -> dict[str, Any]:
    return dict(getattr(get_ipython(), "user_ns", {}))
