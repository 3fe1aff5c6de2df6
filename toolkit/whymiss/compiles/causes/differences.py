"""Find how two compiles differ in their input tensors, Python values, modes and settings."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from whymiss.changes import Aspect, Change, differing, roots
from whymiss.compiles import guards, names
from whymiss.compiles.model import Compile, Input
from whymiss.findings import Cause

TENSOR_CAUSES = (Cause.DEVICE, Cause.DTYPE, Cause.SHAPE, Cause.STRIDE)

SET_BY_MODE = {
    "grad_mode": "inference_mode",
    "cuda_matmul_precision": "allow_tf32",
    "deterministic_algorithms_warn_only": "deterministic_algorithms",
}
"""Maps a mode to another mode that changes it as a side effect."""

# The changes that follow from a change of mode, each as a cause and a suffix of the subject.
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


def diff_modes(before: Compile, after: Compile) -> list[Change]:
    """Find the modes that changed, leaving out those that another mode set."""
    modes = differing(guards.modes(before.guards), guards.modes(after.guards), in_both=True)
    changed = {mode: Change(Cause.GLOBAL_STATE, mode, old, new) for mode, old, new in modes}
    found = roots(list(changed.values()), lambda one: changed.get(SET_BY_MODE.get(one.subject, "")))
    return [root for root, _ in found]


def find_causing_mode(change: Change, modes: Iterable[Change]) -> Change | None:
    """Find the change among `modes` that caused `change`, as autocast changes a dtype."""
    for mode in modes:
        for cause, ending in _CONSEQUENCES.get(mode.subject, ()):
            if cause == change.cause and change.subject.endswith(ending):
                return mode
    return None


def function_modes(compiled: Compile) -> dict[str, str]:
    """Return the default device and any other torch function mode. A trace may lack the value."""
    wanted = ("default_device", "torch_function_mode")
    found = {mode: compiled.context[mode] for mode in wanted if mode in compiled.context}
    if named := _DEFAULT_DEVICE.search(compiled.guards):
        found.setdefault("default_device", named[1])
    if "__import_torch_dot_utils_dot__device" in compiled.guards:
        found.setdefault("default_device", "")
    return found


def diff_inputs(before: Compile, after: Compile, *, in_memory: bool = False) -> list[Change]:
    """Find the input tensors that changed, with one change a cause, so many weights count once.

    `in_memory` leaves out a shape that the earlier compile could have served.
    """
    earlier = {tensor.source: tensor for tensor in before.inputs}
    by_cause: dict[Cause, list[Change]] = {}
    for tensor in sorted(after.inputs, key=lambda tensor: tensor.is_weight):
        if old := earlier.get(tensor.source):
            for change in _diff_tensor(old, before, tensor, after):
                if not (
                    in_memory
                    and change.cause == Cause.SHAPE
                    and _accepts_shape(old, before, tensor)
                ):
                    by_cause.setdefault(change.cause, []).append(change)
    return [
        replace(first, other_subjects=tuple(change.subject for change in rest))
        for first, *rest in by_cause.values()
    ]


def resized_sources(before: Compile, after: Compile) -> list[str]:
    """List the source of each input tensor whose shape changed."""
    shapes = {tensor.source: tensor.shape for tensor in before.inputs}
    return [one.source for one in after.inputs if shapes.get(one.source, one.shape) != one.shape]


def diff_values(before: Compile, after: Compile) -> list[Change]:
    """Find the Python values that both compiles guard on and that differ."""
    found: dict[str, Change] = {}
    values = differing(guarded_values(before), guarded_values(after), in_both=True)
    for (subject, aspect), old, new in values:
        found.setdefault(subject, Change(Cause.VALUE, subject, old, new, aspect))
    return list(found.values())


def diff_dynamic_values(before: Compile, after: Compile) -> list[Change]:
    """Find the numbers that changed, among those that the later compile made dynamic."""
    old = {
        name: text
        for (name, aspect), text in guarded_values(before).items()
        if aspect == Aspect.VALUE
    }
    values = differing(dynamic_values(before) | old, dynamic_values(after), in_both=True)
    return [Change(Cause.VALUE, name, was, now, Aspect.VALUE) for name, was, now in values]


def diff_container_keys(name: str, before: Compile, after: Compile) -> tuple[list[str], list[str]]:
    """Return the keys that a container gained and those that it lost, as far as guards show."""
    old, new = _container_keys(name, before), _container_keys(name, after)
    return [key for key in new if key not in old], [key for key in old if key not in new]


def dynamic_values(compiled: Compile) -> dict[str, str]:
    """Map each Python number that a compile made dynamic to the value that it was traced with."""
    numbers = (symbol for symbol in compiled.symbols if "()" not in symbol.source)
    return {names.source_name(symbol.source, compiled): symbol.value for symbol in numbers}


def guarded_values(compiled: Compile) -> dict[tuple[str, Aspect], str]:
    """Return the Python values that a compile's guards require, by name and aspect."""
    return _parse_guards(compiled).values


def guarded_classes(compiled: Compile) -> dict[str, str]:
    """Return the class of each object that a compile's guards check, by name."""
    return _parse_guards(compiled).classes


class _ParsedGuards:
    """One compile's guards, in the user's names. Each part is parsed when first used."""

    def __init__(self, frame: Compile) -> None:
        self._frame = frame

    @cached_property
    def values(self) -> dict[tuple[str, Aspect], str]:
        assumed = guards.assumptions(self._frame.guards, self._frame.broken_guards)
        # An attribute that a module's parameters lack is "unset" there, and may still have a value.
        assumed.sort(key=lambda one: one.value != "unset")
        return {
            (names.source_name(source, self._frame), aspect): value
            for source, aspect, value in assumed
            if value is not None and "CURRENT_DEVICE" not in source
            if not (aspect == Aspect.TYPE and _is_modules_dict(source))
        }

    @cached_property
    def classes(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for source, kind in guards.types(self._frame.guards).items():
            # The object comes before what Dynamo made of it, such as a tensor of a numpy array.
            if not _is_modules_dict(source):
                found.setdefault(names.source_name(source, self._frame), kind)
        return found


def _is_modules_dict(source: str) -> bool:
    """Tell whether a source is a module's `_modules`, which gets the same name as the module."""
    return source.endswith(("._modules", "['_modules']"))


def _parse_guards(compiled: Compile) -> _ParsedGuards:
    frame = compiled.function, compiled.file, tuple(compiled.aliases.items())
    return _parse_guards_once(compiled.guards, compiled.broken_guards, *frame)


@lru_cache(maxsize=guards.MOST_PARSED)
def _parse_guards_once(
    tree: str,
    broken: tuple[str, ...],
    function: str,
    file: str,
    aliases: tuple[tuple[str, str], ...],
) -> _ParsedGuards:
    frame = Compile("", function=function, file=file, guards=tree, broken_guards=broken)
    frame.aliases = dict(aliases)
    return _ParsedGuards(frame)


def _container_keys(name: str, compiled: Compile) -> dict[str, None]:
    members = filter(None, map(_MEMBER.fullmatch, guards.types(compiled.guards)))
    pairs = [(found[1], found[2]) for found in members]
    for source, aspect, value in guards.assumptions(compiled.guards):
        if aspect == Aspect.KEYS and value:
            pairs.append((source, value))
    return {key: None for holder, key in pairs if names.source_name(holder, compiled) == name}


def traced_shape(tensor: Input, compiled: Compile) -> Shape:
    """Return a tensor's shape in the graph, with `dynamic` for each dynamic size."""
    dynamic_dims = guards.open_dimensions(compiled.guards).get(tensor.source, ())
    return tuple(
        "dynamic" if dim in dynamic_dims else size for dim, size in enumerate(tensor.shape)
    )


def shape_text(shape: Shape) -> str:
    return f"({', '.join(map(str, shape))}{',' if len(shape) == 1 else ''})"


def _accepts_shape(old: Input, before: Compile, new: Input) -> bool:
    traced = traced_shape(old, before)
    return len(traced) == len(new.shape) and all(
        size == wanted or (wanted == "dynamic" and size not in (0, 1))
        for size, wanted in zip(new.shape, traced, strict=True)
    )


def _diff_tensor(old: Input, before: Compile, new: Input, after: Compile) -> Iterator[Change]:
    name = names.source_name(new.source, after)
    if old.device != new.device:
        yield Change(Cause.DEVICE, name, old.device, new.device)
    if old.dtype != new.dtype:
        yield Change(Cause.DTYPE, name, old.dtype, new.dtype)
    if old.requires_grad != new.requires_grad:
        was, now = str(old.requires_grad), str(new.requires_grad)
        yield Change(Cause.VALUE, f"{name}.requires_grad", was, now, Aspect.REQUIRES_GRAD)
    if old.shape == new.shape and old.stride != new.stride:
        yield Change(Cause.STRIDE, name, shape_text(old.stride), shape_text(new.stride))
    was_traced, now_traced = traced_shape(old, before), traced_shape(new, after)
    if was_traced == now_traced:
        return
    if old.shape != new.shape:
        yield Change(Cause.SHAPE, name, shape_text(old.shape), shape_text(new.shape))
    else:
        yield Change(
            Cause.SHAPE, name, shape_text(was_traced), shape_text(now_traced), Aspect.DYNAMIC_DIMS
        )


def dynamic_option(compiled: Compile) -> str | None:
    """Infer torch.compile's `dynamic=` from the two settings that it sets, if they were logged."""
    dynamo = read_config(compiled, "dynamo")
    if "assume_static_by_default" not in dynamo:
        return None
    if not dynamo["assume_static_by_default"]:
        return "True"
    return "None" if dynamo.get("automatic_dynamic_shapes") else "False"


def diff_configs(before: Compile, after: Compile, module: str) -> list[Change]:
    """Find the numbers and flags that differ in one of torch's config modules, such as `dynamo`."""
    old, new = read_config(before, module), read_config(after, module)
    return [
        Change(Cause.SETTING, name, str(was), str(now))
        for name, was, now in differing(old, new, in_both=True)
        # Lists are sets in no fixed order, and strings are mostly paths.
        if isinstance(now, int | float)
    ]


def read_config(compiled: Compile, module: str) -> dict[str, Any]:
    return _parse_config(compiled.configs.get(module, "{}"))


@lru_cache(maxsize=16)
def _parse_config(config: str) -> dict[str, Any]:
    try:
        settings = json.loads(config)
    except (ValueError, RecursionError):
        return {}
    return settings if isinstance(settings, dict) else {}
