"""The shapes and arguments of a recording's calls, from which a sweep can make inputs."""

import ast
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from whymiss.compiles import names
from whymiss.compiles.model import Call, Trace
from whymiss.compiles.sweeps.measurements import Shape
from whymiss.errors import WhymissError


class Arguments(NamedTuple):
    tensors: dict[str, tuple[Shape, str]]
    """The shape and dtype of each, by parameter."""
    values: dict[str, object]


def of_calls(trace: Trace, function: str) -> dict[Shape, Arguments]:
    """A call for each shape of the first tensor: of `function`, or else of the most called."""
    calls = [call for call in trace.calls if any(map(_can_be_swept, call.shapes.values()))]
    if not calls:
        raise WhymissError("That recording has no call with a tensor. A trace file holds no calls.")
    counts = Counter(call.function for call in calls)
    chosen = function if function in counts else counts.most_common(1)[0][0]
    found: dict[Shape, Arguments] = {}
    for call in calls:
        shape = next(filter(_can_be_swept, call.shapes.values()))
        if call.function == chosen and shape not in found:
            found[shape] = _arguments(call, trace)
    return found


def _can_be_swept(shape: Shape) -> bool:
    return bool(shape) and all(shape)


def _arguments(call: Call, trace: Trace) -> Arguments:
    # Only a graph knows its inputs' dtypes. The call's own compiles come last, and so prevail.
    dtypes = {
        names.of_source(tensor.source, compiled): tensor.dtype.removeprefix("torch.")
        for compiled in sorted(trace.compiles, key=lambda one: one.id in call.compiles)
        for tensor in compiled.inputs
    }
    values = {}
    for name, text in call.values.items():
        with suppress(ValueError, SyntaxError):  # A long string was cut short.
            values[name] = ast.literal_eval(text)
    tensors = {name: (shape, dtypes.get(name, "float32")) for name, shape in call.shapes.items()}
    return Arguments(tensors, values)
