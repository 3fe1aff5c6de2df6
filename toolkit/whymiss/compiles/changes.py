"""How two compiles differ in their inputs, their Python values and torch's modes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from whymiss.compiles import guards, names
from whymiss.compiles.model import Compile, Input
from whymiss.findings import Cause

TENSOR_CAUSES = (Cause.DEVICE, Cause.DTYPE, Cause.SHAPE, Cause.STRIDE)

SET_WITH = {
    "grad_mode": "inference_mode",
    "cuda_matmul_precision": "allow_tf32",
    "deterministic_algorithms_warn_only": "deterministic_algorithms",
}
"""Modes that another mode sets as it changes."""

Shape = tuple[int | str, ...]


@dataclass(frozen=True)
class Change:
    """One difference, with its values as they print. None is a value that the records lack."""

    cause: Cause
    subject: str
    before: str | None = None
    after: str | None = None
    aspect: str = ""
    """Which kind of its cause this is, such as `length` or `size_one`."""
    likewise: tuple[str, ...] = ()
    """Other inputs that changed in the same way."""
    is_suspect: bool = False
    """Whether this is one of several differences, and the records do not say which counted."""


def of_modes(before: Compile, after: Compile) -> list[Change]:
    old, new = guards.modes(before.guards), guards.modes(after.guards)
    changed = [mode for mode in new if old.get(mode, new[mode]) != new[mode]]
    roots = [mode for mode in changed if SET_WITH.get(mode) not in changed]
    return [Change(Cause.GLOBAL_STATE, mode, old[mode], new[mode]) for mode in roots]


def of_inputs(before: Compile, after: Compile) -> list[Change]:
    """One change a cause: converting a model's dtype is one change, however many its weights."""
    earlier = {tensor.source: tensor for tensor in before.inputs}
    by_cause: dict[Cause, list[Change]] = {}
    for tensor in sorted(after.inputs, key=lambda tensor: tensor.is_weight):
        if tensor.source in earlier:
            for change in _of_tensor(earlier[tensor.source], before, tensor, after):
                by_cause.setdefault(change.cause, []).append(change)
    return [
        replace(first, likewise=tuple(change.subject for change in rest))
        for first, *rest in by_cause.values()
    ]


def of_values(before: Compile, after: Compile) -> list[Change]:
    old, new = pinned_values(before), pinned_values(after)
    found: dict[str, Change] = {}
    for (subject, aspect), value in new.items():
        if old.get((subject, aspect), value) != value:
            change = Change(Cause.VALUE, subject, old[subject, aspect], value, aspect)
            found.setdefault(subject, change)
    return list(found.values())


def pinned_values(compiled: Compile) -> dict[tuple[str, str], str]:
    """The Python values that a compile's guards pin, by name and aspect."""
    return {
        (names.of_source(source, compiled), aspect): value
        for source, aspect, value in guards.assumptions(compiled.guards)
        if value is not None
    }


def traced_shape(tensor: Input, compiled: Compile) -> Shape:
    """A shape as the graph has it, with `dynamic` for each size that was left open."""
    open_dims = guards.open_dimensions(compiled.guards).get(tensor.source, ())
    return tuple("dynamic" if dim in open_dims else size for dim, size in enumerate(tensor.shape))


def shape_text(shape: Shape) -> str:
    return f"({', '.join(map(str, shape))}{',' if len(shape) == 1 else ''})"


def _of_tensor(old: Input, before: Compile, new: Input, after: Compile) -> Iterator[Change]:
    name = names.of_source(new.source, after)
    if old.device != new.device:
        yield Change(Cause.DEVICE, name, old.device, new.device)
    if old.dtype != new.dtype:
        yield Change(Cause.DTYPE, name, old.dtype, new.dtype)
    if old.requires_grad != new.requires_grad:
        was, now = str(old.requires_grad), str(new.requires_grad)
        yield Change(Cause.VALUE, f"{name}.requires_grad", was, now, "requires_grad")
    if old.shape == new.shape and old.stride != new.stride:
        yield Change(Cause.STRIDE, name, shape_text(old.stride), shape_text(new.stride))
    was_traced, now_traced = traced_shape(old, before), traced_shape(new, after)
    if was_traced == now_traced:
        return
    if old.shape != new.shape:
        yield Change(Cause.SHAPE, name, shape_text(old.shape), shape_text(new.shape))
    else:
        yield Change(Cause.SHAPE, name, shape_text(was_traced), shape_text(now_traced), "dynamism")
