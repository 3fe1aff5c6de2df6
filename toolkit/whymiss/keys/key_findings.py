"""Findings from the factors that differ between two compile-cache keys."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from whymiss import prose, quotes
from whymiss.changes import UNSET, Change
from whymiss.findings import Cause, Finding
from whymiss.keys import factors, hosts, values
from whymiss.quotes import Quote, say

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


def of_two_keys(before: factors.Factors, after: factors.Factors) -> list[Finding]:
    """One finding for each change that no other change accounts for."""
    found = factors.root_causes(factors.changes(before, after))
    return [finding(change, consequences) for change, consequences in found]


def finding(change: Change, consequences: Sequence[Change] = ()) -> Finding:
    before, after = values.public_pair(change)
    found = replace(_worded(change), before=before, after=after)
    if not consequences:
        return found
    names = prose.listing((quotes.setting(other.subject) for other in consequences), most=2)
    return replace(
        found,
        summary=say("{} {} changed with it.", found.summary, names),
        evidence={"changed with it": "\n".join(map(values.describe, consequences))},
    )


def is_about(found: Finding, factor: str) -> bool:
    """Whether a finding names this factor, or the group of factors that it is in."""
    subject = str(found.subject)
    if found.cause == Cause.VERSION:
        return any(fnmatchcase(factor, key) for key, name in _VERSIONS.items() if name == subject)
    if found.cause == Cause.GRAPH and subject != factors.TRACED_FILES:
        subject = f"{factors.TRACED_FILES}.{subject}"
    return f"{factor}.".startswith((f"{subject}.", f"{subject}_hash."))


def _worded(change: Change) -> Finding:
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
            summary = say("The {} differs: {}.", which, values.describe(change))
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
    subject = quotes.setting(change.subject)
    summary, advice = values.describe(change) + ".", _SAME_VALUE
    if prefixes := hosts.moved_prefix(change.before, change.after):
        which = Quote(f" ({' to '.join(prefixes)})", "")
        summary = say("{} differs only by its path prefix{}.", subject, which)
    if hosts.looks_specific_to_a_host(change):
        summary, advice = summary + " The value looks specific to a host.", _SAME_ON_EVERY_HOST
    return Finding(cause=Cause.SETTING, subject=subject, summary=summary, advice=advice)
