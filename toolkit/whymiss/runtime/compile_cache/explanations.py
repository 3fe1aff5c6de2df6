"""Write the findings that explain a start's miss or wrong hit."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from whymiss import prose, sensitive
from whymiss.changes import differing
from whymiss.findings import Cause, Finding, grouped
from whymiss.keys import factors, key_findings
from whymiss.runtime.compile_cache import entries, hashing
from whymiss.runtime.compile_cache.entries import Manifest, StoredEntry
from whymiss.runtime.compile_cache.policy import Factors
from whymiss.runtime.internals.aot import FailedGuard
from whymiss.runtime.internals.inputs import Model
from whymiss.sensitive import Sensitive, fill

_SOURCE_PROXIES = ("code.commit", "code.version")

_NO_PLACEHOLDERS = " Pass placeholders=True, so that it tells which sections are absent."


def miss(model: Model, now: Factors, stored: Sequence[StoredEntry]) -> list[Finding]:
    """Explain how the key differs from that of the nearest entry for the same model."""
    name = now["compiler"]["model"]
    same_model = [entry for entry in stored if entry.factors["compiler"].get("model") == name]
    if not same_model:
        summary = "The folder holds no entry for this model."
        return [Finding(cause=Cause.FIRST_COMPILE, subject=name, summary=summary)]
    nearest = same_model[factors.nearest(now, [entry.factors for entry in same_model])]
    found = key_findings.compare_keys(nearest.factors, now)
    if len(found) == 1 and found[0].subject in _SOURCE_PROXIES and _unedited(model, nearest):
        return [_needless(found[0])]
    summary = f"The key differs from {nearest.folder.name}'s in how a value is written."
    return found or [Finding(cause=Cause.UNKNOWN, subject="key", summary=summary)]


def unhashed_changes(model: Model, fields: dict[str, str], manifest: Manifest) -> list[str]:
    """List the fields and files that changed since the compile, but not the key."""
    changed = [name for name, _, _ in differing(manifest.fields, fields)]
    # Report an added or removed section once, not each of its fields.
    outermost = [name for name in changed if not name.startswith(tuple(f"{x}." for x in changed))]
    return outermost + _edited_sources(model, manifest)


def guard_miss(failed_guard: FailedGuard, unhashed: Sequence[str]) -> Finding:
    behind = prose.listing(unhashed, 4) or "the setting behind it"
    subject = sensitive.expression(failed_guard.subject)
    return Finding(
        cause=Cause.GUARD_MISS,
        subject=subject,
        summary=fill(
            "The key matched, but the entry's guards refused {}, so the model was compiled again. "
            "Without guards this would have been a wrong hit.",
            subject,
        ),
        advice=f"Put {behind} in the key, so that each value has an entry of its own.",
        evidence={"guard": failed_guard.guard},
    )


def wrong_hit(mismatch: str, unhashed: Sequence[str], *, has_placeholders: bool) -> Finding:
    if unhashed:
        names = prose.listing(unhashed, 4)
        cause = f"{names} changed since the entry was compiled, and the key did not."
        advice = f"Make the key follow {names}." + _NO_PLACEHOLDERS * (not has_placeholders)
    else:
        names = "key"
        cause = "No config field or traced file differs, so something else decides the graph."
        advice = "Look for an environment variable to declare, or a setting that the config lacks."
    return Finding(
        cause=Cause.WRONG_HIT,
        subject=names,
        summary=fill("The loaded artifact {}. {}", mismatch, cause),
        advice=advice,
    )


def load_failure(key: str, reason: str) -> Finding:
    return Finding(
        cause=Cause.LOAD_FAILURE,
        subject="damaged entry",
        summary=f"Entry {key} could not be loaded, so it was built again.",
        advice="If this recurs, check whatever copies or cleans the folder.",
        evidence={"reason": reason},
    )


def emptied(key: str) -> Finding:
    return Finding(
        cause=Cause.ABSENT,
        subject=key,
        summary="The entry has its factors but no artifacts, so it was built again.",
        advice="Copy an entry's folder whole.",
    )


def never_saved(key: str, pending: Collection[int]) -> Finding:
    sizes = sorted(pending)
    return Finding(
        cause=Cause.ABSENT,
        subject=key,
        summary=f"Nothing was saved, so every start is cold. Saving waits until no size is "
        f"pending, and {prose.listing(sizes)} will always be: captured, but never compiled.",
        advice="Wait for the compile sizes alone: pending='compile_sizes'.",
        after=sizes,
    )


def not_writable(key: str, reason: str) -> Finding:
    return Finding(
        cause=Cause.ABSENT,
        subject=key,
        summary="Nothing was saved, so the next start is cold too" + Sensitive(f": {reason}", "."),
        advice="Make the folder writable, or fill it where it is.",
    )


def ran_eagerly(guard_failures: Counter[FailedGuard]) -> list[Finding]:
    by_subject = grouped(
        guard_failures, lambda failed_guard: sensitive.expression(failed_guard.subject)
    )
    return [
        Finding(
            cause=Cause.GUARD_MISS,
            subject=subject,
            summary=fill(
                "{} ran uncompiled, because the artifacts' guards refused {}.",
                prose.count(sum(guard_failures[item] for item in failed_guards), "call"),
                subject,
            ),
            advice="Compile with inputs like these. If it is a size, add it to compile_sizes.",
            evidence={"guard": "\n".join(item.guard for item in failed_guards)},
        )
        for subject, failed_guards in by_subject.items()
    ]


def _needless(found: Finding) -> Finding:
    return replace(
        found,
        cause=Cause.NEEDLESS_KEY,
        summary=found.subject + " changed, and no file that Dynamo traced did.",
        advice="Hash the traced files instead: source='files'.",
    )


def _unedited(model: Model, entry: StoredEntry) -> bool:
    with suppress(Exception):  # An archive that cannot be read proves nothing.
        return not _edited_sources(model, entries.read_manifest(entry.archives()[0]))
    return False


def _edited_sources(model: Model, manifest: Manifest) -> list[str]:
    now = hashing.rehash(model, manifest.sources)
    return [source["path"] for source in manifest.sources if source not in now]
