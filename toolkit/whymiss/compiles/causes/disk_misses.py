"""Why a disk cache missed: the root cause among all that differs from an earlier compile."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from whymiss.changes import Change, roots
from whymiss.compiles import graphs, guards, names
from whymiss.compiles.causes import differences, guard_misses, key_components, settings
from whymiss.compiles.causes.key_components import Component
from whymiss.compiles.causes.recompiles import backends
from whymiss.compiles.model import Compile
from whymiss.findings import Cause

_MOST_BASELINES = 24

# Components that follow from the graph and its inputs, and so are never the cause themselves.
_DERIVED = {"gm", "example_inputs", "inputs_to_check", "aot_config", "fx_kwargs"}
_DERIVED |= {"user_defined_triton_source", "triton_kernel_source_codes"}
_MODES = {
    "autocast_state": "autocast",
    "cpp_runtime_thread_count": "num_threads",
    "cuda_matmul_settings": "allow_tf32",
    "default_dtype": "default_dtype",
    "deterministic_algorithms": "deterministic_algorithms",
    "deterministic_algorithms_settings": "deterministic_algorithms",
    "disable_amp": "autocast",
    "grad_enabled": "grad_mode",
}
_VERSIONS = {
    "torch_version": "torch",
    "system_info[device]": "hardware",
    "system_info[version]": "CUDA or Triton",
    "system_info[hash]": "system",
}


class Miss(NamedTuple):
    changes: list[Change]
    baseline: Compile | None = None
    components: Sequence[Component] = ()


def missed(compiled: Compile) -> bool:
    return any(lookup.result == "miss" for lookup in compiled.lookups)


def nearest_miss(compiled: Compile, candidates: Sequence[Compile]) -> Miss | None:
    """Compare with the nearest of `candidates`. None if there is nothing to compare with."""
    distinct = {tuple(lookup.key for lookup in one.lookups): one for one in candidates}
    recent_first = list(distinct.values())[::-1]
    # One that shares a key or an id is likely the nearest, so it must survive the cut.
    own_keys = {lookup.key for lookup in compiled.lookups if lookup.key}
    recent_first.sort(
        key=lambda one: (own_keys.isdisjoint(k.key for k in one.lookups), one.id != compiled.id)
    )
    readings = [_compare(baseline, compiled) for baseline in recent_first[:_MOST_BASELINES]]
    if guard_miss := guard_misses.broken_condition(compiled):
        return Miss([guard_miss], recent_first[0] if recent_first else None)
    return min(readings, key=_distance, default=None)


def _distance(miss: Miss) -> tuple[bool, int]:
    vague = any(change.cause in (Cause.GRAPH, Cause.UNKNOWN) for change in miss.changes)
    return vague, 0 if miss.changes[0].cause == Cause.ABSENT else len(miss.changes)


def _compare(before: Compile, after: Compile) -> Miss:
    components = key_components.changed_components(before, after)
    found = (
        _version(before, after, components)
        or _same_key(before, after)
        or list(_root_changes(before, after, components))
        or _last_resort(before, after, components)
    )
    return Miss(found, before, components)


def _version(before: Compile, after: Compile, components: list[Component]) -> list[Change]:
    """A change of release or hardware, which explains all the components that change with it."""
    was, now = before.versions.get("torch"), after.versions.get("torch")
    if was and now and was != now:
        return [Change(Cause.VERSION, "torch", was, now)]
    by_name = {component.name: component for component in components}
    for name, subject in _VERSIONS.items():
        if found := by_name.get(name):
            if subject == "torch":
                return [Change(Cause.VERSION, subject, aspect="build")]
            # A GPU appears in the key as soon as the inputs move to one.
            if not any(one.cause == Cause.DEVICE for one in differences.of_inputs(before, after)):
                return [_library_version(found) or found.as_change(Cause.VERSION, subject)]
    return []


def _library_version(component: Component) -> Change | None:
    """The release of CUDA or HIP, which stands in the key behind Triton's long hash."""
    for library, label in (("cuda", "CUDA"), ("hip", "HIP")):
        sides = (component.before or "", component.after or "")
        was, now = (re.search(rf"'{library}': '([^']*)'", text) for text in sides)
        if was and now and was[1] != now[1]:
            return Change(Cause.VERSION, label, was[1], now[1])
    return None


def _same_key(before: Compile, after: Compile) -> list[Change]:
    pairs = key_components.missed_pairs(before, after)
    for old, new in pairs:
        if old.key and old.key == new.key:
            resized = [tensor.shape for tensor in before.inputs] != [t.shape for t in after.inputs]
            if after.symbols and resized and not new.status:  # Older releases do not say which.
                return [Change(Cause.UNKNOWN, names.of_whole_function(after))]
            trains = any(tensor.requires_grad for tensor in before.inputs)
            lacks_backward = trains and [one.cache for one in before.lookups] == ["aot", "fx"]
            only_aot = after.fx_cache == "hit"
            aspect = "no_backward" if only_aot and lacks_backward else ""
            return [Change(Cause.ABSENT, new.key, aspect=aspect)]
    never_saved = not any(old.key for old, _ in pairs) and settings.uncached(before)
    if never_saved and before.graph == after.graph:
        key = next(lookup.key for lookup in after.lookups if lookup.result == "miss")
        return [Change(Cause.ABSENT, key, aspect="never_saved")]
    return []


def _root_changes(before: Compile, after: Compile, components: list[Component]) -> Iterator[Change]:
    modes = _mode_changes(before, after, components)
    inputs = _input_changes(before, after, components)
    found = [*modes, *inputs, *_setting_changes(before, after, components)]
    for root, _ in roots(found, lambda change: differences.mode_behind(change, modes)):
        yield root
    # Inputs and most modes reshape a graph. The code is blamed beside them only on proof.
    reshaped = inputs or any(mode.subject != "num_threads" for mode in modes)
    if graphs.was_edited(before, after):
        yield Change(Cause.GRAPH, names.of_whole_function(after), aspect="edited")
    elif graphs.differ(before, after) and not reshaped:
        yield from (
            _value_changes(before, after)
            or settings.differences(before, after, "dynamo")
            or [Change(Cause.GRAPH, names.of_whole_function(after))]
        )


def _value_changes(before: Compile, after: Compile) -> list[Change]:
    """The Python values that changed. Of several, any that the graph does not show is a suspect."""
    found = differences.of_values(before, after)
    if len(found) < 2:
        return found
    swaps = graphs.swapped_words(before, after)
    shown = [change for change in found if (change.before, change.after) in swaps]
    if shown and swaps <= {(change.before, change.after) for change in shown}:
        return shown
    return [replace(change, is_suspect=change not in shown) for change in found]


def _mode_changes(before: Compile, after: Compile, components: list[Component]) -> list[Change]:
    in_key = {_MODES[found.group]: found for found in components if found.group in _MODES}
    guarded = {found.subject: found for found in differences.of_modes(before, after)}
    grad_modes = {guards.modes(side.guards).get("grad_mode") for side in (before, after)}
    if "num_threads" not in in_key:
        guarded.pop("num_threads", None)  # Only some keys hold it, and it alters no graph.
    if len(grad_modes) == 1:
        guarded.pop("inference_mode", None)  # On disk it matters only by turning gradients off.
    if any(mode.startswith(("allow_", "cuda_matmul")) for mode in guarded):
        in_key.pop("allow_tf32", None)
    from_key = {mode: found.as_change(Cause.GLOBAL_STATE, mode) for mode, found in in_key.items()}
    return list((from_key | guarded).values())


def _input_changes(before: Compile, after: Compile, components: list[Component]) -> list[Change]:
    if components and not any(found.group == "example_inputs" for found in components):
        return []  # Dynamo describes tensors that the graph turns out not to use.
    return differences.of_inputs(before, after)


def _setting_changes(before: Compile, after: Compile, components: list[Component]) -> list[Change]:
    changed: dict[str, Change] = {}
    for found in components:
        if found.group not in {*_DERIVED, *_MODES, "system_info", "autograd_config"}:
            name = found.member if "_config" in found.group and found.member else found.group
            changed.setdefault(name, found.as_change(Cause.SETTING, name, found.group))
    if len(preset := sorted(changed.keys() & backends.MODE_SETTINGS)) > 1:
        parts = [changed.pop(name) for name in preset]
        was = ", ".join(f"{part.subject}={part.before}" for part in parts)
        now = ", ".join(f"{part.subject}={part.after}" for part in parts)
        changed["mode"] = Change(Cause.SETTING, "mode", was, now, "preset")
    # AOTAutograd's settings are one pickle in its key, and its key is not always listed.
    in_key = any(found.group == "autograd_config" for found in components)
    listed = all(
        old.components and new.components for old, new in key_components.missed_pairs(before, after)
    )
    if in_key or not listed:
        changed |= {
            found.subject: found for found in settings.differences(before, after, "functorch")
        }
    return list(changed.values())


def _last_resort(before: Compile, after: Compile, components: list[Component]) -> list[Change]:
    function = names.of_whole_function(after)
    old, new = ([names.of_source(t.source, side) for t in side.inputs] for side in (before, after))
    if after.fx_cache == "hit" and len(old) == len(new) and old != new:
        renamed = [pair for pair in zip(old, new, strict=True) if pair[0] != pair[1]]
        was, now = (", ".join(side[:4]) for side in zip(*renamed, strict=True))
        return [Change(Cause.NEEDLESS_KEY, "input names", was, now)]
    was_python, now_python = before.versions.get("python"), after.versions.get("python")
    if was_python and now_python and was_python != now_python:
        return [Change(Cause.VERSION, "Python", was_python, now_python)]
    groups = {found.group: found for found in components}
    if "autograd_config" in groups:
        return [Change(Cause.SETTING, "torch._functorch.config")]
    if groups.keys() & {"gm", "user_defined_triton_source", "triton_kernel_source_codes"}:
        return _value_changes(before, after) or [Change(Cause.GRAPH, function)]
    if found := groups.get("fx_kwargs"):
        return [found.as_change(Cause.SETTING, found.member)]
    return [Change(Cause.UNKNOWN, function)]
