"""Why a frame compiled again: which earlier compile to compare with, and what its guard means."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from whymiss.changes import Change
from whymiss.compiles import guards, names
from whymiss.compiles.causes import differences
from whymiss.compiles.causes.differences import SET_WITH
from whymiss.compiles.guards import GuardFailure
from whymiss.compiles.model import Compile, Input
from whymiss.findings import Cause

_TENSOR_MISMATCH = re.compile(
    r"tensor '(?P<source>.+?)' (?P<what>[\w ]+?) mismatch(?: at index (?P<dim>\d+))?\."
    r"(?: expected (?P<before>.+?)(?:, actual (?P<after>.+))?$)?"
)
_TYPE_MISMATCH = re.compile(
    r"expected type of '(?P<source>.+?)' to be (?P<before>.*)but found(?P<after>.*)"
)
# Guards that open with the same such words have the same cause and subject, whatever their values.
_OPENING = re.compile(r"[!\d/]+: (tensor '.+?' (?:size|stride) mismatch|[\w.\[\]']+ == (?=[-'\d]))")
_DIMENSION = re.compile(rf"(?P<source>{names.SOURCE})\.(?P<what>size|stride|storage_offset)\(\)")
_ANY_SOURCE = re.compile(rf"(?<![\w.'])(?!not\b|on\b)(?:{names.SOURCE})(?![\w(])")
_BACKEND = re.compile(r"(?:Cached|New) backend: (.+?) \(id=")
# Guards use c10's names.
_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
}
_TENSOR_CAUSES = {
    "size": Cause.SHAPE,
    "rank": Cause.SHAPE,
    "stride": Cause.STRIDE,
    "storage_offset": Cause.STRIDE,
    "dtype": Cause.DTYPE,
    "device index": Cause.DEVICE,
}
_PROPERTIES: dict[Cause, Callable[[Input], Any]] = {
    Cause.DEVICE: lambda tensor: tensor.device,
    Cause.DTYPE: lambda tensor: tensor.dtype,
    Cause.SHAPE: lambda tensor: tensor.shape,
    Cause.STRIDE: lambda tensor: tensor.stride,
}
# Guards on torch's own state, by a fragment of their text.
_AMBIENT_MODES = {
    "___check_torch_function_mode_stack": "torch_function_mode",
    "CURRENT_DEVICE": "default_device",
    "saved_tensors_hooks": "saved_tensors_hooks",
    "torch._functorch.pyfunctorch": "functorch",
    "forward_ad._current_level": "forward_ad",
}


class Recompile(NamedTuple):
    change: Change
    failure: GuardFailure
    baseline: Compile | None
    besides: list[Change]
    """What else differs from the baseline. Its guards stopped at the first."""


def nearest_recompile(
    compiled: Compile, earlier: Mapping[str, tuple[Compile, Change | None]]
) -> Recompile:
    """The change from the nearest compile whose guards failed.

    `earlier` has, by id, each compile in memory and the change that caused it.
    """
    candidates = [
        (reason, baseline, its_cause)
        for reason in compiled.failed_guards
        for baseline, its_cause in [earlier.get(guards.compile_named(reason), (None, None))]
    ]
    candidates.sort(key=lambda each: -each[1].start if each[1] else 0)  # The latest wins a tie.
    readings: dict[tuple[int, bool], Recompile] = {}
    by_opening: dict[str | None, Change] = {}
    for reason, baseline, its_cause in candidates:
        opening = found[1] if (found := _OPENING.match(reason)) else None
        alike = by_opening.get(opening) if opening else None
        if (0, True) in readings and alike and its_cause and _is_part_of(its_cause, alike):
            continue  # At best it ties, and comparing every pair of compiles is slow.
        failure = guards.failure(reason)
        differences = _differences(baseline, compiled) if baseline else []
        change = _read(failure, baseline or Compile(""), compiled, differences)
        by_opening[opening] = change
        besides = [other for other in differences if not _is_part_of(other, change)]
        # Failing on the very thing that set a compile apart only says that we went back.
        undoes_it = its_cause is not None and _is_part_of(its_cause, change)
        nearness = len(besides), undoes_it
        readings.setdefault(nearness, Recompile(change, failure, baseline, besides))
        if nearness == (0, False):
            break
    return readings[min(readings)]


def _differences(before: Compile, after: Compile) -> list[Change]:
    # Dynamo leaves a size open once it has seen it change. That is its doing, not the caller's.
    inputs = [found for found in differences.of_inputs(before, after) if found.aspect != "dynamism"]
    return [*differences.of_modes(before, after), *inputs, *differences.of_values(before, after)]


def _is_part_of(other: Change, change: Change) -> bool:
    return other.cause == change.cause and change.subject in (other.subject, *other.likewise)


def _read(
    failure: GuardFailure, before: Compile, after: Compile, differences: list[Change]
) -> Change:
    guard = failure.guard
    if guard.startswith(("GLOBAL_STATE", "___check_global_state")):
        return _mode_change(guard, differences)
    if mode := next((mode for text, mode in _AMBIENT_MODES.items() if text in guard), None):
        return Change(Cause.GLOBAL_STATE, mode)
    if guard.startswith(("BACKEND_MATCH", "___check_current_backend")):
        was, now, *_ = (*_BACKEND.findall(guard), None, None)
        return Change(Cause.SETTING, "backend", was, now, "backend")
    if found := _TENSOR_MISMATCH.match(guard):
        return _tensor_change(found, before, after, differences)
    if found := _TYPE_MISMATCH.match(guard):
        was, now = _kind(found["before"]), _kind(found["after"])
        return Change(Cause.VALUE, names.of_source(found["source"], after), was, now, "value")
    if _DIMENSION.search(guard):
        return _dimension_change(failure, before, after)
    return _value_change(guard, after)


def _kind(description: str) -> str:
    found = re.search(r"(\w+)'>", description)
    name = found[1] if found else "Tensor"
    return {"Tensor": guards.A_TENSOR, "NoneType": "None"}.get(name, f"a {name}")


def _mode_change(guard: str, differences: list[Change]) -> Change:
    listed = [re.sub(r"^autocast.*", "autocast", mode) for mode in guard.partition(":")[2].split()]
    known = {found.subject: found for found in differences if found.cause == Cause.GLOBAL_STATE}
    for mode in listed or known:
        if mode not in known and SET_WITH.get(mode) in known:
            mode = SET_WITH[mode]
        return known.get(mode, Change(Cause.GLOBAL_STATE, mode))
    return Change(Cause.GLOBAL_STATE, "one of torch's modes")


def _tensor_change(
    found: re.Match[str], before: Compile, after: Compile, differences: list[Change]
) -> Change:
    name, what = names.of_source(found["source"], after), found["what"]
    was, now = found["before"], found["after"]
    if what == "dispatch key set":
        return _dispatch_change(name, was or "", now or "", before, after)
    if what == "requires_grad":
        needed = (was or "").endswith("1")
        return Change(Cause.VALUE, f"{name}.{what}", str(needed), str(not needed), what)
    if what not in _TENSOR_CAUSES:
        return Change(Cause.UNKNOWN, name, was, now)
    cause, aspect = _TENSOR_CAUSES[what], ""
    if cause == Cause.DTYPE:
        was, now = (text and _DTYPES.get(text, text.lower()) for text in (was, now))
    elif cause != Cause.DEVICE:
        aspect = f"dim {found['dim']}" if found["dim"] else what
    change = _with_whole_values(Change(cause, name, was, now, aspect), before, after)
    alike = [(other.subject, *other.likewise) for other in differences if other.cause == cause]
    return replace(change, likewise=tuple(n for group in alike for n in group if n != name))


def _dispatch_change(name: str, was: str, now: str, before: Compile, after: Compile) -> Change:
    """The change of device or inference mode that two sets of dispatch keys show."""
    devices = [re.search(r"\((\w+)", keys) for keys in (was, now)]
    was_on, now_on = (found[1].lower() if found else None for found in devices)
    states = guards.inference_state(was), guards.inference_state(now)
    if was_on != now_on and not {was_on, now_on} & {None, "backendselect"}:
        cause = Cause.STRIDE if "sparse" in f"{was_on}{now_on}" else Cause.DEVICE
        change = Change(cause, name, was_on, now_on)
        return _with_whole_values(change, before, after) if cause == Cause.DEVICE else change
    if set(states) == {"on", "either"}:
        return Change(Cause.GLOBAL_STATE, "inference_mode", aspect="partly", likewise=(name,))
    if states[0] != states[1]:
        was_under, now_under = (str(state != "off") for state in states)
        return Change(Cause.GLOBAL_STATE, "inference_mode", was_under, now_under, "made", (name,))
    return Change(Cause.UNKNOWN, name, was, now)


def _dimension_change(failure: GuardFailure, before: Compile, after: Compile) -> Change:
    """A condition on dynamic sizes, such as `2 <= x.size()[0]`. It may name several tensors."""
    candidates = []
    for found in _DIMENSION.finditer(failure.guard):
        name = names.of_source(found["source"], after).removesuffix("._base")
        candidates.append(_with_whole_values(Change(Cause.SHAPE, name), before, after))
        if found["what"] != "size" and candidates[-1].before == candidates[-1].after:
            candidates[-1] = _with_whole_values(Change(Cause.STRIDE, name), before, after)
    change = next((found for found in candidates if found.before != found.after), candidates[0])
    if change.cause != Cause.SHAPE:
        return change
    return replace(change, aspect="size_one" if _is_size_one(failure, change, after) else "range")


def _is_size_one(failure: GuardFailure, change: Change, after: Compile) -> bool:
    if not (bound := re.match(r"2 <= .*\.size\(\)\[(\d{1,3})\]( <= \d+)?$", failure.guard)):
        return False
    tensor, dim = _input_named(change.subject, after), int(bound[1])
    return tensor.shape[dim : dim + 1] in ((0,), (1,)) if tensor else not bound[2]


def _value_change(guard: str, after: Compile) -> Change:
    if guard.startswith("Duplicate tensor") or _compares_two_tensors(guard):
        pair = re.findall(r'"([^"]+)"', guard) or _ANY_SOURCE.findall(guard.replace(" is ", " "))
        subject = " and ".join(names.of_source(source, after) for source in pair[:2])
        return Change(Cause.VALUE, subject or "the inputs", aspect="aliasing")
    if freed := re.search(r"invalidated because (\S+) got deallocated", guard):
        return Change(Cause.VALUE, names.of_source(freed[1], after), aspect="object")
    if not (assumed := guards.assumption(guard)):
        # A condition on a dynamic integer, such as `2 <= n`, names it among the symbols.
        opened = {names.plain(symbol.source) for symbol in after.symbols}
        pinned = {subject for subject, _ in differences.pinned_values(after)}
        mentioned = [names.plain(source) for source in _ANY_SOURCE.findall(guard)]
        is_comparison = re.search(r" [<>!]=? ", guard) and len(set(mentioned)) == 1
        known = [name for name in mentioned if is_comparison or name in opened | pinned]
        if not known:
            return Change(Cause.UNKNOWN, names.of_whole_function(after))
        assumed = guards.Assumption(known[0], "value", None)
    name = names.of_source(assumed.source, after)
    if name.endswith(".__code__"):
        return Change(Cause.VALUE, name.removesuffix(".__code__"), aspect="object")
    if assumed.aspect == "keys":  # Each guard pins one position, so no two values make a pair.
        return Change(Cause.VALUE, name, aspect="keys")
    now = differences.pinned_values(after).get((name, assumed.aspect))
    if assumed.aspect == "value":
        symbols = {names.of_source(symbol.source, after): symbol.value for symbol in after.symbols}
        now = now or symbols.get(name)
    return Change(Cause.VALUE, name, assumed.value, now, assumed.aspect)


def _compares_two_tensors(guard: str) -> bool:
    found = re.fullmatch(rf"{names.SOURCE} is (?:not )?({names.SOURCE})", guard)
    return found is not None and found[1] not in ("None", "True", "False")


def _with_whole_values(change: Change, before: Compile, after: Compile) -> Change:
    """The change with whole shapes or devices from the inputs, where a guard gives only a part."""
    old, new = _input_named(change.subject, before), _input_named(change.subject, after)
    if old is None or new is None:
        return change
    was, now = (_PROPERTIES[change.cause](tensor) for tensor in (old, new))
    if isinstance(was, tuple):
        was, now = differences.shape_text(was), differences.shape_text(now)
    aspect = "rank" if change.aspect == "rank" else ""
    return replace(change, before=was, after=now, aspect=aspect)


def _input_named(name: str, compiled: Compile) -> Input | None:
    inputs = compiled.inputs
    return next(
        (found for found in inputs if names.of_source(found.source, compiled) == name), None
    )
