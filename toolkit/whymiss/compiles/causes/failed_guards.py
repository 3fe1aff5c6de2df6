"""Turn the text of a failed guard into the `Change` that made it fail."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from whymiss.changes import UNSET, Aspect, Change, differing
from whymiss.compiles import guards, names
from whymiss.compiles.causes import cache_keys, differences
from whymiss.compiles.causes.differences import SET_BY_MODE
from whymiss.compiles.guards import GuardFailure
from whymiss.compiles.model import Compile, Input
from whymiss.findings import Cause

_TENSOR_MISMATCH = re.compile(
    r"tensor '(?P<source>.+?)' (?P<what>[\w ]+?) mismatch(?: at index (?P<dim>\d+))?\."
    r"(?: expected (?P<before>.+?)(?:, actual (?P<after>.+))?$)?"
)
_DEVICE_INDEX = re.compile(
    r"tensor '(?P<source>.+?)' Tensor device index mismatch\D*(?P<before>\d+)\D*(?P<after>\d+)"
)
_MARKING = re.compile(r"_has_dynamo_dim_marking|_dynamo_\w*(?:indices|shape_ids|bounds)")
_TYPE_MISMATCH = re.compile(
    r"expected type of '(?P<source>.+?)' to be (?P<before>.*)but found(?P<after>.*)"
)
_DIMENSION = re.compile(rf"(?P<source>{names.SOURCE})\.(?P<what>size|stride|storage_offset)\(\)")
_ANY_SOURCE = re.compile(rf"(?<![\w.'])(?!not\b|on\b)(?:{names.SOURCE})(?![\w(])")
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
_MISMATCH_CAUSES = {
    "size": Cause.SHAPE,
    "rank": Cause.SHAPE,
    "stride": Cause.STRIDE,
    "storage_offset": Cause.STRIDE,
    "dtype": Cause.DTYPE,
}
_PROPERTIES: dict[Cause, Callable[[Input], Any]] = {
    Cause.DEVICE: lambda tensor: tensor.device,
    Cause.DTYPE: lambda tensor: tensor.dtype,
    Cause.SHAPE: lambda tensor: tensor.shape,
    Cause.STRIDE: lambda tensor: tensor.stride,
}
# Guards on torch's own state, by a fragment of their text.
_MODE_BY_GUARD_TEXT = {
    "___get_current_stream": "stream",
    "saved_tensors_hooks": "saved_tensors_hooks",
    "torch._functorch.pyfunctorch": "functorch",
    "forward_ad._current_level": "forward_ad",
}

_BACKEND = re.compile(r"(?:Cached|New) backend: (.+?) \(id=")
_ARGUMENT = re.compile(r"(compiler|dynamic)=('[^']*'|\w+)")
_INDUCTOR = "'inductor'"


def find_change(
    failure: GuardFailure, before: Compile, after: Compile, all_changes: list[Change]
) -> Change:
    """Find the change that made a guard fail. `all_changes` is every known difference."""
    guard = failure.guard
    if guard.startswith(("GLOBAL_STATE", "___check_global_state")):
        return _mode_change(guard, all_changes)
    if "___check_torch_function_mode_stack" in guard or "CURRENT_DEVICE" in guard:
        return _function_mode_change(guard, before, after)
    if mode := next((mode for text, mode in _MODE_BY_GUARD_TEXT.items() if text in guard), None):
        return Change(Cause.GLOBAL_STATE, mode)
    if guard.startswith(("BACKEND_MATCH", "___check_current_backend")):
        return _backend_change(guard, before, after)
    if found := _DEVICE_INDEX.match(guard):
        name = names.source_name(found["source"], after)
        change = Change(Cause.DEVICE, name, f"index {found['before']}", f"index {found['after']}")
        return _with_values_from_inputs(change, before, after)
    if _MARKING.search(guard):
        return _marking_change(guard, before, after)
    if found := _TENSOR_MISMATCH.match(guard):
        return _tensor_change(found, before, after, all_changes)
    if found := _TYPE_MISMATCH.match(guard):
        name = names.source_name(found["source"], after)
        was, now = _describe_type(found["before"]), _describe_type(found["after"])
        return _type_change(name, before, after) or Change(
            Cause.VALUE, name, was, now, Aspect.VALUE
        )
    if _DIMENSION.search(guard):
        return _dimension_change(failure, before, after)
    return _value_change(guard, before, after)


def _describe_type(description: str) -> str:
    found = re.search(r"(\w+)'>", description)
    name = found[1] if found else "Tensor"
    return {"Tensor": guards.A_TENSOR, "NoneType": "None"}.get(name, f"a {name}")


def _mode_change(guard: str, all_changes: list[Change]) -> Change:
    listed = [re.sub(r"^autocast.*", "autocast", mode) for mode in guard.partition(":")[2].split()]
    known = {found.subject: found for found in all_changes if found.cause == Cause.GLOBAL_STATE}
    for mode in listed or known:
        if mode not in known and SET_BY_MODE.get(mode) in known:
            mode = SET_BY_MODE[mode]
        return known.get(mode, Change(Cause.GLOBAL_STATE, mode))
    return Change(Cause.GLOBAL_STATE, "one of torch's modes")


def _function_mode_change(guard: str, before: Compile, after: Compile) -> Change:
    """Name a torch function mode, which `with torch.device` and `set_default_device` also are."""
    old, new = (differences.function_modes(side) for side in (before, after))
    for mode, was, now in differing(old, new):
        if before.guards or now is not UNSET:
            return Change(Cause.GLOBAL_STATE, mode, _or_none(was), _or_none(now))
    mode = "default_device" if "CURRENT_DEVICE" in guard else "torch_function_mode"
    return Change(Cause.GLOBAL_STATE, mode)


def _or_none(value: Any) -> str | None:
    return "None" if value is UNSET else value or None


def _marking_change(guard: str, before: Compile, after: Compile) -> Change:
    """Name the tensor whose marks, as from `mark_dynamic`, changed. The guard may not say which."""
    changed = [one for one in differences.diff_inputs(before, after) if one.cause == Cause.SHAPE]
    named = re.search(rf"hasattr\(({names.SOURCE})|tensor '(.+?)' ", guard)
    sizes = [symbol.source for symbol in after.symbols if ".size()" in symbol.source]
    sources = [named[1] or named[2]] if named else [size.partition(".size()")[0] for size in sizes]
    subjects = [one.subject for one in changed if not named]
    subjects += [names.source_name(source, after) for source in sources]
    return Change(Cause.SHAPE, next(iter(subjects), "an input"), aspect=Aspect.DIM_MARKS)


def _tensor_change(
    found: re.Match[str], before: Compile, after: Compile, all_changes: list[Change]
) -> Change:
    name, what = names.source_name(found["source"], after), found["what"]
    was, now = found["before"], found["after"]
    if what == "dispatch key set":
        return _dispatch_change(name, was or "", now or "", before, after)
    if what == "requires_grad":
        needed = (was or "").endswith("1")
        return Change(
            Cause.VALUE, f"{name}.{what}", str(needed), str(not needed), Aspect.REQUIRES_GRAD
        )
    if what not in _MISMATCH_CAUSES:
        return Change(Cause.UNKNOWN, name, was, now)
    cause, aspect = _MISMATCH_CAUSES[what], Aspect.RANK if what == "rank" else None
    dim = int(found["dim"]) if found["dim"] else None
    if cause == Cause.DTYPE:
        was, now = (text and _DTYPES.get(text, text.lower()) for text in (was, now))
    if "___from_numpy" in found["source"] and (type_change := _type_change(name, before, after)):
        return type_change
    groups = [
        (other.subject, *other.other_subjects) for other in all_changes if other.cause == cause
    ]
    alike = [other for group in groups for other in group]
    if (weight := re.sub(r"\.bias$", ".weight", name)) in alike:
        name = weight  # A layer's weight shows its sizes better than its bias does.
    change = _with_values_from_inputs(Change(cause, name, was, now, aspect, dim=dim), before, after)
    return replace(change, other_subjects=tuple(other for other in alike if other != name))


def _dispatch_change(name: str, was: str, now: str, before: Compile, after: Compile) -> Change:
    """Find the change of device or inference mode between two sets of dispatch keys."""
    devices = [re.search(r"\((\w+)", keys) for keys in (was, now)]
    was_on, now_on = (found[1].lower() if found else None for found in devices)
    states = guards.inference_state(was), guards.inference_state(now)
    if was_on != now_on and not {was_on, now_on} & {None, "backendselect"}:
        cause = Cause.STRIDE if "sparse" in f"{was_on}{now_on}" else Cause.DEVICE
        change = Change(cause, name, was_on, now_on)
        return _with_values_from_inputs(change, before, after) if cause == Cause.DEVICE else change
    if set(states) == {"on", "either"}:
        return Change(
            Cause.GLOBAL_STATE,
            "inference_mode",
            aspect=Aspect.MIXED_INFERENCE,
            other_subjects=(name,),
        )
    if states[0] != states[1]:
        was_under, now_under = (str(state != "off") for state in states)
        return Change(
            Cause.GLOBAL_STATE,
            "inference_mode",
            was_under,
            now_under,
            Aspect.INFERENCE_TENSOR,
            (name,),
        )
    return Change(Cause.UNKNOWN, name, was, now)


def _dimension_change(failure: GuardFailure, before: Compile, after: Compile) -> Change:
    """Explain a guard on dynamic sizes, such as `2 <= x.size()[0]`. It may name several tensors."""
    candidates = []
    for found in _DIMENSION.finditer(failure.guard):
        name = names.source_name(found["source"], after).removesuffix("._base")
        candidates.append(_with_values_from_inputs(Change(Cause.SHAPE, name), before, after))
        if found["what"] != "size" and candidates[-1].before == candidates[-1].after:
            candidates[-1] = _with_values_from_inputs(Change(Cause.STRIDE, name), before, after)
    change = next((found for found in candidates if found.before != found.after), candidates[0])
    if change.cause != Cause.SHAPE:
        return change
    if change.before == change.after:  # Then an integer in the condition changed.
        mentioned = {
            names.source_name(source, after) for source in _ANY_SOURCE.findall(failure.guard)
        }
        for dynamic in differences.diff_dynamic_values(before, after):
            if dynamic.subject in mentioned:
                return dynamic
    return replace(
        change,
        aspect=Aspect.SIZE_ONE if _is_size_one(failure, change, after) else Aspect.OUT_OF_RANGE,
    )


def _is_size_one(failure: GuardFailure, change: Change, after: Compile) -> bool:
    if not (bound := re.match(r"2 <= .*\.size\(\)\[(\d{1,3})\]( <= \d+)?$", failure.guard)):
        return False
    tensor, dim = _find_input(change.subject, after), int(bound[1])
    return tensor.shape[dim : dim + 1] in ((0,), (1,)) if tensor else not bound[2]


def _value_change(guard: str, before: Compile, after: Compile) -> Change:
    if guard.startswith("check_overlapping"):
        views = _ANY_SOURCE.findall(re.sub(r"\w*overlapping[(=]\[?", " ", guard))
        subject = " and ".join(names.source_name(source, after) for source in views[:2])
        return Change(Cause.VALUE, subject or "the inputs", aspect=Aspect.OVERLAP)
    if guard.startswith("Duplicate tensor") or _compares_two_tensors(guard):
        pair = re.findall(r'"([^"]+)"', guard) or _ANY_SOURCE.findall(guard.replace(" is ", " "))
        subject = " and ".join(names.source_name(source, after) for source in pair[:2])
        return Change(Cause.VALUE, subject or "the inputs", aspect=Aspect.ALIASING)
    if freed := re.search(r"invalidated because (\S+) got deallocated", guard):
        name = names.source_name(freed[1], after).removesuffix(".__code__")
        return Change(Cause.VALUE, name, aspect=Aspect.OBJECT)
    if not (assumed := guards.assumption(guard)):
        # A condition on a dynamic integer, such as `2 <= n`, names it among the symbols.
        dynamic = {names.plain(symbol.source) for symbol in after.symbols}
        guarded = {subject for subject, _ in differences.guarded_values(after)}
        mentioned = [names.plain(source) for source in _ANY_SOURCE.findall(guard)]
        is_comparison = re.search(r" [<>!]=? ", guard) and len(set(mentioned)) == 1
        known = [name for name in mentioned if is_comparison or name in dynamic | guarded]
        if not known:
            return Change(Cause.UNKNOWN, names.whole_function_name(after))
        assumed = guards.Assumption(known[0], Aspect.VALUE, None)
    name = names.source_name(assumed.source, after)
    if name.endswith(".__code__"):
        return Change(Cause.VALUE, name.removesuffix(".__code__"), aspect=Aspect.OBJECT)
    if assumed.aspect == Aspect.KEYS:  # A guard checks one position, so values do not pair up.
        return Change(Cause.VALUE, name, aspect=Aspect.KEYS)
    now = differences.guarded_values(after).get((name, assumed.aspect))
    was = assumed.value
    if assumed.aspect == Aspect.VALUE:
        was = was or differences.dynamic_values(before).get(name)
        now = now or differences.dynamic_values(after).get(name)
        if (now in (None, was) or now == guards.A_TENSOR) and (
            type_change := _type_change(name, before, after)
        ):
            return type_change
    return Change(Cause.VALUE, name, was, now, assumed.aspect)


def _type_change(name: str, before: Compile, after: Compile) -> Change | None:
    """Find a change of class behind a guard on the value, as from float to numpy.float64."""
    was, now = (differences.guarded_classes(side).get(name) for side in (before, after))
    if was and now and was != now and not {was, now} & {"NoneType", "torch.Tensor"}:
        return Change(Cause.VALUE, name, was, now, Aspect.TYPE)
    return None


def _compares_two_tensors(guard: str) -> bool:
    found = re.fullmatch(rf"{names.SOURCE} is (?:not )?({names.SOURCE})", guard)
    return found is not None and found[1] not in ("None", "True", "False")


def _with_values_from_inputs(change: Change, before: Compile, after: Compile) -> Change:
    """Fill in whole shapes or devices from the compiles' inputs, as a guard gives only a part."""
    old, new = _find_input(change.subject, before), _find_input(change.subject, after)
    if old is None or new is None:
        return change
    was, now = (_PROPERTIES[change.cause](tensor) for tensor in (old, new))
    if isinstance(was, tuple):
        was, now = differences.shape_text(was), differences.shape_text(now)
    return replace(change, before=was, after=now, dim=None)


def _find_input(name: str, compiled: Compile) -> Input | None:
    inputs = compiled.inputs
    return next(
        (found for found in inputs if names.source_name(found.source, compiled) == name), None
    )


def _backend_change(guard: str, before: Compile, after: Compile) -> Change:
    """Find which argument of torch.compile differs. The guard says only that the backend does."""
    described = [_backend_arguments(text) for text in _BACKEND.findall(guard)]
    cached, wanted = described if len(described) == 2 else ({}, {})  # torch 2.11 describes neither.
    for name, was, now in differing(cached, wanted, in_both=True):
        return Change(Cause.SETTING, name, was, now, Aspect.COMPILE_OPTION)
    old, new = cache_keys.inductor_settings(before), cache_keys.inductor_settings(after)
    changed = list(differing(old, new, in_both=True))
    modes = [cache_keys.find_compile_mode(side) for side in (old, new)]
    if changed and all(modes) and modes[0] != modes[1]:
        return Change(Cause.SETTING, "mode", modes[0], modes[1], Aspect.COMPILE_OPTION)
    for name, was, now in changed:
        return Change(Cause.SETTING, name, was, now, Aspect.INDUCTOR_OPTION)
    was_dynamic, now_dynamic = differences.dynamic_option(before), differences.dynamic_option(after)
    if was_dynamic and now_dynamic and was_dynamic != now_dynamic:
        return Change(Cause.SETTING, "dynamic", was_dynamic, now_dynamic, Aspect.COMPILE_OPTION)
    is_custom = cached.get("backend", _INDUCTOR) != _INDUCTOR
    return Change(
        Cause.SETTING, "backend", aspect=Aspect.CUSTOM_BACKEND if is_custom else Aspect.BACKEND
    )


def _backend_arguments(description: str) -> dict[str, str]:
    if description.startswith("_TorchCompileInductorWrapper"):
        return {"backend": _INDUCTOR}
    found = dict(_ARGUMENT.findall(description))
    return {"backend": found.pop("compiler", description), **found}
