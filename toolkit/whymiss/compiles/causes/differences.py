"""How two compiles differ in their inputs, their Python values and torch's modes."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache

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

# A mode that changes brings these with it: a cause, and how the subject ends.
_CONSEQUENCES = {
    "autocast": [(Cause.DTYPE, "")],
    "default_device": [(Cause.DEVICE, "")],
    "default_dtype": [(Cause.DTYPE, "")],
    "deterministic_algorithms": [(Cause.SETTING, "deterministic")],
    "grad_mode": [(Cause.VALUE, ".requires_grad")],
    "inference_mode": [(Cause.VALUE, ".requires_grad"), (Cause.GLOBAL_STATE, "grad_mode")],
}
_MEMBER = re.compile(r"(.+)\[('[^']*'|-?\d+)\]")
_DEFAULT_DEVICE = re.compile(r"CURRENT_DEVICE == device\(type='(\w+)'")

Shape = tuple[int | str, ...]


def of_modes(before: Compile, after: Compile) -> list[Change]:
    """The modes that changed, less those that another mode set."""
    modes = differing(guards.modes(before.guards), guards.modes(after.guards), in_both=True)
    changed = {mode: Change(Cause.GLOBAL_STATE, mode, old, new) for mode, old, new in modes}
    found = roots(list(changed.values()), lambda one: changed.get(SET_WITH.get(one.subject, "")))
    return [root for root, _ in found]


def mode_behind(change: Change, modes: Iterable[Change]) -> Change | None:
    """The change of mode that brought another change with it, if one did."""
    for mode in modes:
        for cause, ending in _CONSEQUENCES.get(mode.subject, ()):
            if cause == change.cause and change.subject.endswith(ending):
                return mode
    return None


def function_modes(compiled: Compile) -> dict[str, str]:
    """The default device and any other torch function mode. A trace file may lack the value."""
    wanted = ("default_device", "torch_function_mode")
    found = {mode: compiled.context[mode] for mode in wanted if mode in compiled.context}
    if named := _DEFAULT_DEVICE.search(compiled.guards):
        found.setdefault("default_device", named[1])
    if "__import_torch_dot_utils_dot__device" in compiled.guards:
        found.setdefault("default_device", "")
    return found


def of_inputs(before: Compile, after: Compile, *, in_memory: bool = False) -> list[Change]:
    """The inputs that changed, as one change for each cause, so that many weights count once.

    `in_memory` leaves out a shape that the earlier compile could have served.
    """
    earlier = {tensor.source: tensor for tensor in before.inputs}
    by_cause: dict[Cause, list[Change]] = {}
    for tensor in sorted(after.inputs, key=lambda tensor: tensor.is_weight):
        if old := earlier.get(tensor.source):
            for change in _of_tensor(old, before, tensor, after):
                if not (in_memory and change.cause == Cause.SHAPE and _covers(old, before, tensor)):
                    by_cause.setdefault(change.cause, []).append(change)
    return [
        replace(first, likewise=tuple(change.subject for change in rest))
        for first, *rest in by_cause.values()
    ]


def resized_sources(before: Compile, after: Compile) -> list[str]:
    """The source of each tensor whose shape changed."""
    shapes = {tensor.source: tensor.shape for tensor in before.inputs}
    return [one.source for one in after.inputs if shapes.get(one.source, one.shape) != one.shape]


def of_values(before: Compile, after: Compile) -> list[Change]:
    found: dict[str, Change] = {}
    values = differing(pinned_values(before), pinned_values(after), in_both=True)
    for (subject, aspect), old, new in values:
        found.setdefault(subject, Change(Cause.VALUE, subject, old, new, aspect))
    return list(found.values())


def of_open_values(before: Compile, after: Compile) -> list[Change]:
    """The numbers that changed, of those that the later compile left dynamic."""
    old = {
        name: text for (name, aspect), text in pinned_values(before).items() if aspect == "value"
    }
    values = differing(open_values(before) | old, open_values(after), in_both=True)
    return [Change(Cause.VALUE, name, was, now, "value") for name, was, now in values]


def of_keys(name: str, before: Compile, after: Compile) -> tuple[list[str], list[str]]:
    """The keys that a container gained and lost, of those that guards show."""
    old, new = _keys(name, before), _keys(name, after)
    return [key for key in new if key not in old], [key for key in old if key not in new]


def open_values(compiled: Compile) -> dict[str, str]:
    """The Python numbers that a compile left dynamic, with the value that it was traced with."""
    numbers = (symbol for symbol in compiled.symbols if "()" not in symbol.source)
    return {names.of_source(symbol.source, compiled): symbol.value for symbol in numbers}


def pinned_values(compiled: Compile) -> dict[tuple[str, str], str]:
    """The Python values that a compile's guards pin, by name and aspect."""
    return _guarded(compiled).values


def classes(compiled: Compile) -> dict[str, str]:
    """The class of each object that a compile's guards look at, by name."""
    return _guarded(compiled).classes


class _Guarded:
    """What one compile's guards show, in the user's names. Each part is parsed when first used."""

    def __init__(self, frame: Compile) -> None:
        self._frame = frame

    @cached_property
    def values(self) -> dict[tuple[str, str], str]:
        assumed = guards.assumptions(self._frame.guards, self._frame.broken_guards)
        # An attribute that a module's parameters lack is "unset" there, and may still have a value.
        assumed.sort(key=lambda one: one.value != "unset")
        return {
            (names.of_source(source, self._frame), aspect): value
            for source, aspect, value in assumed
            if value is not None and "CURRENT_DEVICE" not in source
            if not (aspect == "type" and _is_modules_dict(source))
        }

    @cached_property
    def classes(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for source, kind in guards.types(self._frame.guards).items():
            # The object comes before what Dynamo made of it, such as a tensor of a numpy array.
            if not _is_modules_dict(source):
                found.setdefault(names.of_source(source, self._frame), kind)
        return found


def _is_modules_dict(source: str) -> bool:
    """Whether it is the dict of a module's children, which goes by the module's own name."""
    return source.endswith(("._modules", "['_modules']"))


def _guarded(compiled: Compile) -> _Guarded:
    frame = compiled.function, compiled.file, tuple(compiled.aliases.items())
    return _parsed(compiled.guards, compiled.broken_guards, *frame)


@lru_cache(maxsize=guards.MOST_PARSED)
def _parsed(
    tree: str,
    broken: tuple[str, ...],
    function: str,
    file: str,
    aliases: tuple[tuple[str, str], ...],
) -> _Guarded:
    frame = Compile("", function=function, file=file, guards=tree, broken_guards=broken)
    frame.aliases = dict(aliases)
    return _Guarded(frame)


def _keys(name: str, compiled: Compile) -> dict[str, None]:
    members = filter(None, map(_MEMBER.fullmatch, guards.types(compiled.guards)))
    pairs = [(found[1], found[2]) for found in members]
    for source, aspect, value in guards.assumptions(compiled.guards):
        if aspect == "keys" and value:
            pairs.append((source, value))
    return {key: None for holder, key in pairs if names.of_source(holder, compiled) == name}


def traced_shape(tensor: Input, compiled: Compile) -> Shape:
    """A shape as the graph has it, with `dynamic` for each size that was left open."""
    open_dims = guards.open_dimensions(compiled.guards).get(tensor.source, ())
    return tuple("dynamic" if dim in open_dims else size for dim, size in enumerate(tensor.shape))


def shape_text(shape: Shape) -> str:
    return f"({', '.join(map(str, shape))}{',' if len(shape) == 1 else ''})"


def _covers(old: Input, before: Compile, new: Input) -> bool:
    traced = traced_shape(old, before)
    return len(traced) == len(new.shape) and all(
        size == wanted or (wanted == "dynamic" and size not in (0, 1))
        for size, wanted in zip(new.shape, traced, strict=True)
    )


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
