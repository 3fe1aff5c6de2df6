"""Of all that differs between two compiles of a frame, the changes that the others follow from."""

import re
from dataclasses import replace

from whymiss.changes import Change, roots
from whymiss.compiles import names
from whymiss.compiles.causes import differences
from whymiss.compiles.causes.recompiles import kv_caches
from whymiss.compiles.model import Compile
from whymiss.findings import Cause

EXPECTED_ASPECTS = ("prefill_decode", "train_eval")

_MOST_ROOTS = 4
_GRADIENT_MODES = ("grad_mode", "inference_mode")


def among(found: list[Change], before: Compile, after: Compile) -> list[Change]:
    """The root causes. `found` starts with the change whose guard failed, and so does the result
    unless another brought that one about.
    """
    if switch := kv_caches.prefill_or_decode(before, after) or _train_or_eval(found, before, after):
        return [switch]  # That takes a graph of its own, whatever else differs.
    if cache := kv_caches.length_change(found, before, after):
        found = list(
            dict.fromkeys(cache if kv_caches.follows(one, cache) else one for one in found)
        )
    found = _one_of_each_kind(found)[: 5 * _MOST_ROOTS]
    items = {id(one): item for one in found if (item := selected_item(one, before, after))}
    modes = [one for one in found if one.cause == Cause.GLOBAL_STATE]

    def cause_of(change: Change) -> Change | None:
        for other in found:
            holder = items.get(id(other)) or (other.subject if other.cause == Cause.VALUE else "")
            if (
                other is not change
                and holder
                and _is_inside(change.subject, holder, id(other) in items)
            ):
                return other
        return differences.mode_behind(change, modes)

    families = roots(found, cause_of)
    families.sort(key=lambda family: found[0] not in (family[0], *family[1]))
    return [
        replace(root, aspect="selects") if id(root) in items else root
        for root, _ in families[:_MOST_ROOTS]
    ]


def selected_item(change: Change, before: Compile, after: Compile) -> str:
    """The item of a Python container that a value picked before it changed, such as `cache[0]`."""
    if change.aspect not in ("value", "selects") or not (change.before and change.after):
        return ""
    old, new = differences.classes(before), differences.classes(after)
    forms = [(f"[{change.before}]", f"[{change.after}]")]
    if all(re.fullmatch(r"'\w+'", key) for key in (change.before, change.after)):
        forms.append((f".{change.before[1:-1]}", f".{change.after[1:-1]}"))  # In a ModuleDict.
    for name in old:
        for was, now in forms if name not in new else ():
            holder, is_there, rest = name.rpartition(was)
            if is_there and (twin := holder + now + rest) in new and twin not in old:
                return holder + was
    return ""


def is_part_of(other: Change, change: Change) -> bool:
    """Whether two changes are of one thing, or of things that changed together."""
    return other.cause == change.cause and change.subject in (other.subject, *other.likewise)


def _is_inside(name: str, holder: str, or_itself: bool) -> bool:
    return name.startswith((f"{holder}.", f"{holder}[")) or (or_itself and name == holder)


def _train_or_eval(found: list[Change], before: Compile, after: Compile) -> Change | None:
    """The switch between training and evaluating, named by the mode or flag whose guard failed."""
    flags = [one for one in found if one.subject.endswith(".training")]
    modes = [one for one in found if one.subject in _GRADIENT_MODES and not one.aspect]
    states = {side.context.get("training") for side in (before, after)}
    if not flags and not (modes and states == {"True", "False"}):
        return None
    first = next(one for one in found if one in flags or one in modes)
    return replace(first, aspect="train_eval", likewise=())


def _one_of_each_kind(found: list[Change]) -> list[Change]:
    """The changes, with one attribute that changed in several layers or modules counted once."""
    kinds: dict[tuple[Cause, str], Change] = {}
    for change in found:
        name = names.across_layers(change.subject)
        if change.cause == Cause.VALUE and name.count(".") > 1:
            name = name.rpartition(".")[2]
        if not any(_restates(change, other) for other in list(kinds.values())[:_MOST_ROOTS]):
            kinds.setdefault((change.cause, name), change)
    return list(kinds.values())


def _restates(change: Change, other: Change) -> bool:
    """Whether a value is another under a second name, or an argument now passed by keyword."""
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
