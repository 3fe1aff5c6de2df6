"""How two compiles differ in their inputs, their Python values and torch's modes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from whymiss.changes import Change, differing, roots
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


def of_modes(before: Compile, after: Compile) -> list[Change]:
    """The modes that changed, less those that another mode set."""
    modes = differing(guards.modes(before.guards), guards.modes(after.guards), in_both=True)
    changed = {mode: Change(Cause.GLOBAL_STATE, mode, old, new) for mode, old, new in modes}
    found = roots(list(changed.values()), lambda one: changed.get(SET_WITH.get(one.subject, "")))
    return [root for root, _ in found]


def of_inputs(before: Compile, after: Compile) -> list[Change]:
    """The inputs that changed, as one change for each cause, so that many weights count once."""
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
    found: dict[str, Change] = {}
    values = differing(pinned_values(before), pinned_values(after), in_both=True)
    for (subject, aspect), old, new in values:
        found.setdefault(subject, Change(Cause.VALUE, subject, old, new, aspect))
    return list(found.values())


def pinned_values(compiled: Compile) -> dict[tuple[str, str], str]:
    """The Python values that a compile's guards pin, by name and aspect."""
    frame = compiled.function, compiled.file, tuple(compiled.aliases.items())
    return _pinned_values(compiled.guards, compiled.broken_guards, *frame)


@lru_cache(maxsize=guards.MOST_PARSED)
def _pinned_values(
    tree: str,
    broken: tuple[str, ...],
    function: str,
    file: str,
    aliases: tuple[tuple[str, str], ...],
) -> dict[tuple[str, str], str]:
    frame = Compile("", function=function, file=file, aliases=dict(aliases))
    return {
        (names.of_source(source, frame), aspect): value
        for source, aspect, value in guards.assumptions(tree, broken)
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
