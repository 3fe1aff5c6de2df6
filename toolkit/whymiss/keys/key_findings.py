"""Turns the factors that differ between two compile-cache keys into findings, and words them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from whymiss import credentials, prose, sensitive
from whymiss.changes import UNSET, Change, is_on
from whymiss.findings import Cause, Finding
from whymiss.keys import factors
from whymiss.sensitive import Sensitive, fill

_VERSIONS = {
    factors.VLLM_VERSION: "vLLM version",
    "compiler.torch": "torch version",
    "compiler.python": "Python version",
    "compiler.system.device*": "hardware",
    "compiler.system.version.triton": "Triton version",
    "compiler.system.version.cuda": "CUDA version",
    "compiler.system.version.hip": "ROCm version",
    "compiler.system*": "hardware or driver version",
    "code.version": "code.version",
    "*.transformers_version": "transformers version",
}
_SAME_VALUE = "Give it the same value at every start, or build the cache once for each value."
_SAME_ON_EVERY_HOST = (
    "Give it one value on every host, such as a fixed name or mount point, or leave it unset."
)
_SAME_IMAGE = "Build the cache with the image and on the kind of hardware that will use it."


def compare_keys(before: factors.Factors, after: factors.Factors) -> list[Finding]:
    """Make one finding for each change that no other change explains."""
    found = factors.root_causes(factors.changes(before, after))
    return [finding(change, consequences) for change, consequences in found]


def finding(change: Change, consequences: Sequence[Change] = ()) -> Finding:
    before, after = masked_pair(change)
    found = replace(_finding_for(change), before=before, after=after)
    if not consequences:
        return found
    names = prose.listing((sensitive.setting(other.subject) for other in consequences), most=2)
    return replace(
        found,
        summary=fill("{} {} changed with it.", found.summary, names),
        evidence={"changed with it": "\n".join(map(describe_change, consequences))},
    )


def is_about(found: Finding, factor: str) -> bool:
    """Tell whether a finding names this factor, or the group of factors that it is in."""
    subject = str(found.subject)
    if found.cause == Cause.VERSION:
        return any(fnmatchcase(factor, key) for key, name in _VERSIONS.items() if name == subject)
    if found.cause == Cause.GRAPH and subject != factors.TRACED_FILES:
        subject = f"{factors.TRACED_FILES}.{subject}"
    return f"{factor}.".startswith((f"{subject}.", f"{subject}_hash."))


def _finding_for(change: Change) -> Finding:
    name = change.subject
    if name in factors.GROUPS and isinstance(change.after, str):
        return Finding(
            cause=Cause.UNKNOWN,
            subject=name,
            summary=f"The {name} group differs. Only its hash was recorded, so no more can be "
            "known from these files.",
            advice="Compare the two start-up logs, or use a vLLM that records every factor.",
        )
    if name.startswith(factors.TRACED_FILES) and name != factors.FILE_LOCATION:
        return _source(change)
    for pattern, which in _VERSIONS.items():
        if fnmatchcase(name, pattern):
            summary = fill("The {} differs: {}.", which, describe_change(change))
            return Finding(cause=Cause.VERSION, subject=which, summary=summary, advice=_SAME_IMAGE)
    return _setting(change)


def _source(change: Change) -> Finding:
    advice = "Expect one compile after each edit, or build the cache again with the new code."
    if change.subject != factors.TRACED_FILES:
        path = change.subject.removeprefix(f"{factors.TRACED_FILES}.")
        summary = f"The source of {path}, which Dynamo traced, changed."
        return Finding(cause=Cause.GRAPH, subject=path, summary=summary, advice=advice)
    sides = {"now also": change.after, "no longer": change.before}
    parts = [
        f"{word} {prose.listing(paths, 3)}" for word, paths in sides.items() if paths is not UNSET
    ]
    summary = f"Dynamo traced other files: {', and '.join(parts)}."
    return Finding(cause=Cause.GRAPH, subject=change.subject, summary=summary, advice=advice)


def _setting(change: Change) -> Finding:
    subject = sensitive.setting(change.subject)
    summary, advice = describe_change(change) + ".", _SAME_VALUE
    if prefixes := factors.moved_prefix(change.before, change.after):
        which = Sensitive(f" ({' to '.join(prefixes)})", "")
        summary = fill("{} differs only by its path prefix{}.", subject, which)
    if factors.looks_specific_to_a_host(change):
        summary, advice = summary + " The value looks specific to a host.", _SAME_ON_EVERY_HOST
    return Finding(cause=Cause.SETTING, subject=subject, summary=summary, advice=advice)


def masked_value(name: str, value: Any) -> Any:
    """Return a value with its credentials masked, or None if it is unset."""
    return None if value is UNSET else credentials.hidden(value, name)


def masked_pair(change: Change) -> tuple[Any, Any]:
    return masked_value(change.subject, change.before), masked_value(change.subject, change.after)


def format_value(name: str, value: Any) -> str:
    """Format a factor's value briefly, with its credentials masked."""
    if value is UNSET:
        return "unset"
    value = masked_value(name, value)
    text = value if value and isinstance(value, str) else repr(value)
    if re.fullmatch(r"[0-9a-f]{32,}", text) and isinstance(value, str):
        return Sensitive(text[:10])
    return sensitive.value(prose.shorten(text, 70), numbers_are_public=not isinstance(value, str))


def describe_change(change: Change) -> str:
    """Word a change as a clause, such as "dtype changed from float16 to bfloat16"."""
    name, before, after = sensitive.setting(change.subject), change.before, change.after
    if credentials.is_secret(change.subject):
        return name + " changed"
    if isinstance(before, list) and isinstance(after, list) and len(before + after) > 8:
        return name + " " + _list_difference(before, after)
    if isinstance(after, dict) and not is_on(before):
        return name + " was turned on"
    if isinstance(before, dict) and not is_on(after):
        return name + " was turned off"
    old, new = format_value(change.subject, before), format_value(change.subject, after)
    return name + " changed" if old == new else fill("{} changed from {} to {}", name, old, new)


def _list_difference(before: list[Any], after: list[Any]) -> str:
    old, new = (dict.fromkeys(map(str, items)) for items in (before, after))
    sides = {"gained": [x for x in new if x not in old], "lost": [x for x in old if x not in new]}
    parts = [
        f"{verb} " + Sensitive(prose.listing(map(prose.shorten, items), 4))
        for verb, items in sides.items()
        if items
    ]
    return sensitive.joined(", and ", parts) or "holds the same items in another order or number"
