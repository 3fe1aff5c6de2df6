"""Find why a frame compiled again: the nearest earlier compile, and the root changes since it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from whymiss.changes import Aspect, Change, roots
from whymiss.compiles import callees, graphs, guards, names
from whymiss.compiles.causes import differences, failed_guards, filled_state, kv_caches
from whymiss.compiles.guards import GuardFailure
from whymiss.compiles.model import Compile
from whymiss.findings import Cause

# Past torch's default limit, comparing every pair of compiles would take quadratic time.
_LATEST, _EARLIEST = 12, 4

EXPECTED_ASPECTS = (Aspect.PREFILL_DECODE, Aspect.TRAIN_EVAL, Aspect.FILLED)
"""The switches that need a graph on each side, so that recompiling for them is no fault."""

_ARGUMENT = re.compile(r"(?!self\b)\w+(?:\[\d+\])?")
_MOST_ROOTS = 4
_RESIZED = (None, Aspect.OUT_OF_RANGE)
_GRADIENT_MODES = ("grad_mode", "inference_mode")


class Recompile(NamedTuple):
    changes: list[Change]
    """The root causes, any one of which would have forced the recompile."""
    failure: GuardFailure
    baseline: Compile | None
    guard_change: Change
    """The change that the failed guard shows."""
    other_changes: list[Change]
    """What else differs from the baseline. torch logs only the first guard that fails."""

    @property
    def all_changes(self) -> list[Change]:
        return [self.guard_change, *self.other_changes]


def explain_recompile(
    compiled: Compile, earlier: Mapping[str, tuple[Compile, Change | None]]
) -> Recompile | None:
    """Compare a recompile with the nearest of the compiles whose guards failed.

    `earlier` maps the id of each compile in memory to that compile and the change that caused it.
    Return None if they are all of other models or functions, which only share a wrapper's frame.
    """
    reasons = compiled.failed_guards  # From the most recently used.
    if len(reasons) > _LATEST + _EARLIEST:
        reasons = reasons[:_LATEST] + reasons[-_EARLIEST:]
    candidates = [
        (reason, baseline, baseline_change)
        for reason in reasons
        for baseline, baseline_change in [earlier.get(guards.compile_named(reason), (None, None))]
        if not (baseline and _is_of_another_callee(baseline, compiled))
    ]
    candidates.sort(key=lambda each: -each[1].start if each[1] else 0)  # The latest wins a tie.
    by_distance: dict[tuple[bool, int, bool, int], Recompile] = {}
    for reason, baseline, baseline_change in candidates:
        recompile = _compare(guards.failure(reason), baseline, compiled)
        first = recompile.changes[0]
        # Failing on the change that caused the baseline means only that the value went back.
        is_revert = baseline_change is not None and is_part_of(baseline_change, first)
        # A switch such as train to eval is expected once. Later compiles have a nearer baseline.
        is_switch = first.aspect in EXPECTED_ASPECTS
        distance = is_switch, len(recompile.changes), is_revert, len(recompile.other_changes)
        by_distance.setdefault(distance, recompile)
        if distance == (False, 1, False, 0):
            break
    return by_distance[min(by_distance)] if by_distance else None


def _is_of_another_callee(before: Compile, after: Compile) -> bool:
    # A function redefined for each call counts as the same one, so its recompiles are reported.
    is_redefined = before.inputs == after.inputs and not graphs.differ(before, after)
    return callees.differ(before, after) and not (is_redefined and after.graph)


def _compare(failure: GuardFailure, baseline: Compile | None, after: Compile) -> Recompile:
    before = baseline or Compile("")
    found = _diff_compiles(before, after)
    guard_change = failed_guards.find_change(failure, before, after, found)
    other_changes = [one for one in found if not _repeats_guard(one, guard_change)]
    changes = _find_root_causes([guard_change, *other_changes], before, after)
    is_switch = changes[0].aspect in EXPECTED_ASPECTS
    if not is_switch and filled_state.is_filled(failure.guard, before, after):
        changes = [replace(guard_change, aspect=Aspect.FILLED)]
    return Recompile(changes, failure, baseline, guard_change, other_changes)


def _diff_compiles(before: Compile, after: Compile) -> list[Change]:
    guarded_values = differences.guarded_values(before)
    dynamic = differences.diff_dynamic_values(before, after)
    return [
        *differences.diff_modes(before, after),
        *differences.diff_inputs(before, after, in_memory=True),
        *differences.diff_values(before, after),
        *(change for change in dynamic if (change.subject, Aspect.VALUE) in guarded_values),
    ]


def _repeats_guard(other: Change, guard_change: Change) -> bool:
    """Tell whether a difference only repeats the failed guard, as a new type's dtype does."""
    is_retyped = guard_change.aspect == Aspect.TYPE and other.subject == guard_change.subject
    is_view = guard_change.aspect == Aspect.OVERLAP and other.cause == Cause.STRIDE
    return is_part_of(other, guard_change) or is_retyped or is_view


def _find_root_causes(found: list[Change], before: Compile, after: Compile) -> list[Change]:
    """Return the changes that the others follow from.

    `found` starts with the change whose guard failed. So does the result, unless another change
    caused that one.
    """
    if switch := kv_caches.find_prefill_decode_switch(before, after) or _find_train_eval_switch(
        found, before, after
    ):
        return [switch]  # The switch needs its own graph, whatever else differs.
    if cache := kv_caches.find_length_change(found, before, after):
        found = list(
            dict.fromkeys(cache if kv_caches.is_consequence(one, cache) else one for one in found)
        )
    if parameter := _find_other_parameter(before, after):
        found = [parameter, *(one for one in found if one.cause != Cause.SHAPE)]
    found = _with_weights_marked(found, after)
    found = _drop_repeats(found)[: 5 * _MOST_ROOTS]
    items = {id(one): item for one in found if (item := find_indexed_item(one, before, after))}
    modes = [one for one in found if one.cause == Cause.GLOBAL_STATE]

    def cause_of(change: Change) -> Change | None:
        for other in found:
            container = items.get(id(other)) or (
                other.subject if other.cause == Cause.VALUE else ""
            )
            if (
                other is not change
                and container
                and _is_inside(change.subject, container, id(other) in items)
            ):
                return other
        return differences.find_causing_mode(change, modes)

    families = roots(found, cause_of)
    families.sort(key=lambda family: found[0] not in (family[0], *family[1]))
    return [
        replace(root, aspect=Aspect.INDEX) if id(root) in items else root
        for root, _ in families[:_MOST_ROOTS]
    ]


def find_indexed_item(change: Change, before: Compile, after: Compile) -> str:
    """If the changed value is an index or a key, name the item that it selected, as `cache[0]`."""
    if change.aspect not in (Aspect.VALUE, Aspect.INDEX) or not (change.before and change.after):
        return ""
    old, new = differences.guarded_classes(before), differences.guarded_classes(after)
    forms = [(f"[{change.before}]", f"[{change.after}]")]
    if all(re.fullmatch(r"'\w+'", key) for key in (change.before, change.after)):
        forms.append((f".{change.before[1:-1]}", f".{change.after[1:-1]}"))  # In a ModuleDict.
    for name in old:
        for was, now in forms if name not in new else ():
            container, is_there, rest = name.rpartition(was)
            if (
                is_there
                and (counterpart := container + now + rest) in new
                and counterpart not in old
            ):
                return container + was
    return ""


def is_part_of(other: Change, change: Change) -> bool:
    """Tell whether `other` has the same cause as `change`, and `change`'s subject among its own."""
    return other.cause == change.cause and change.subject in (other.subject, *other.other_subjects)


def _is_inside(name: str, container: str, or_itself: bool) -> bool:
    return name.startswith((f"{container}.", f"{container}[")) or (or_itself and name == container)


def _find_train_eval_switch(found: list[Change], before: Compile, after: Compile) -> Change | None:
    """Find a switch between train and eval, named by the mode or flag whose guard failed."""
    flags = [one for one in found if one.subject.endswith(".training")]
    modes = [one for one in found if one.subject in _GRADIENT_MODES and not one.aspect]
    states = {side.context.get("training") for side in (before, after)}
    if not flags and not (modes and states == {"True", "False"}):
        return None
    first = next(one for one in found if one in flags or one in modes)
    return replace(first, aspect=Aspect.TRAIN_EVAL, other_subjects=())


def _find_other_parameter(before: Compile, after: Compile) -> Change | None:
    """Find a parameter of another shape, passed alone or in a list. Its gradient follows it."""
    shapes = {tensor.source: tensor.shape for tensor in before.inputs if tensor.is_weight}
    for tensor in after.inputs:
        name, was = names.source_name(tensor.source, after), shapes.get(tensor.source)
        if tensor.is_weight and _ARGUMENT.fullmatch(name) and was not in (None, tensor.shape):
            old, new = differences.shape_text(was or ()), differences.shape_text(tensor.shape)
            return Change(Cause.SHAPE, name, old, new, Aspect.EACH_PARAMETER)
    return None


def _with_weights_marked(found: list[Change], after: Compile) -> list[Change]:
    """Mark a change of shape that came with weights of another size, which no padding undoes."""
    weights = {names.source_name(one.source, after) for one in after.inputs if one.is_weight}
    shapes = [one for one in found if one.cause == Cause.SHAPE and one.aspect in _RESIZED]
    if not any(weights & {one.subject, *one.other_subjects} for one in shapes):
        return found
    return [replace(one, aspect=Aspect.WEIGHTS) if one in shapes else one for one in found]


def _drop_repeats(found: list[Change]) -> list[Change]:
    """Keep only the first change of an attribute that changed in several layers or modules."""
    kinds: dict[tuple[Cause, str], Change] = {}
    for change in found:
        name = names.across_layers(change.subject)
        if change.cause == Cause.VALUE and name.count(".") > 1:
            name = name.rpartition(".")[2]
        if not any(_is_repeat(change, other) for other in list(kinds.values())[:_MOST_ROOTS]):
            kinds.setdefault((change.cause, name), change)
    return list(kinds.values())


def _is_repeat(change: Change, other: Change) -> bool:
    """Tell whether a value is another under a second name, or an argument now passed by keyword."""
    if not change.cause == other.cause == Cause.VALUE:
        return False
    if {change.subject, other.subject} == {"args", "kwargs"}:
        return True
    words = [_words(one.subject.rpartition(".")[2]) for one in (change, other)]
    is_attribute = "." in change.subject and "." in other.subject
    return (
        is_attribute
        and (change.before, change.after) == (other.before, other.after)
        and bool(words[0] & words[1])
    )


def _words(name: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"[a-z]{5,}", name)}
