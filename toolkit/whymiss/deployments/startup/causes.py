"""Findings about a start: from its own log, or from that and an earlier start's."""

from collections.abc import Sequence
from dataclasses import replace

from whymiss import prose
from whymiss.changes import Change
from whymiss.deployments.startup import settings
from whymiss.deployments.startup.model import CompileOutcome, ServerStart, Verdict
from whymiss.findings import Cause, Finding, grouped, on_slowest_rank
from whymiss.keys import factors, key_findings
from whymiss.quotes import Quote

_DIFF_THE_FOLDERS = (
    "Give diff the two cache entries: their cache_key_factors.json has every factor."
)
_EMPTY_ARTIFACT = "the artifact is empty"


def findings_of_start(start: ServerStart, earlier: ServerStart | None = None) -> list[Finding]:
    outcomes = start.outcomes()
    by_verdict = grouped(outcomes, lambda outcome: outcome.verdict)
    found = [
        _paid_by(group, _load_failure(reason, group[0]))
        for reason, group in grouped(by_verdict[Verdict.LOAD_FAILURE], _reason).items()
    ]
    if group := by_verdict[Verdict.DISABLED]:
        found.append(_paid_by(group, _disabled()))
    if group := [outcome for outcome in outcomes if "not_saved" in outcome.compile.said]:
        found.append(replace(_paid_by(group, _not_saved(group[0])), cost=0))
    misses, unclear = by_verdict[Verdict.MISS], by_verdict[Verdict.CANNOT_TELL]
    if earlier is not None and (misses or unclear):
        return found + _since(earlier, start, misses or unclear)
    for part, group in grouped(misses, lambda outcome: outcome.part).items():
        found.append(_paid_by(group, _miss(part, group, outcomes)))
    for part, group in grouped(unclear, lambda outcome: outcome.part).items():
        if all(miss.part != part for miss in misses):
            found.append(_paid_by(group, _cannot_tell(part)))
    return found


def same_key(before: ServerStart, after: ServerStart) -> bool | None:
    """None if the logs do not both name it. The folder's key covers more than the AOT one."""
    for kind in ("folder", "aot"):
        old, new = (_keys(start, kind) for start in (before, after))
        if old and new:
            return new <= old
    return None


def differences(before: ServerStart, after: ServerStart) -> list[Change]:
    found = settings.differences(before.settings, after.settings)
    if before.version and after.version and before.version != after.version:
        found.insert(0, Change(Cause.VERSION, factors.VLLM_VERSION, before.version, after.version))
    return found


def _since(
    before: ServerStart, after: ServerStart, group: Sequence[CompileOutcome]
) -> list[Finding]:
    same = same_key(before, after)
    missed = group[0].verdict == Verdict.MISS
    never_saved = [one for one in before.outcomes() if one.verdict == Verdict.DISABLED]
    if missed and (same or never_saved):
        return [_paid_by(group, _absent(before, group[0], bool(never_saved)))]
    if same or (same is None and not missed):
        return [_paid_by(group, _cannot_tell(group[0].part, before if same else None, group[0]))]
    found = _changed_factors(before, after) or [_nothing_logged_differs(same)]
    return [_paid_by(group, finding) for finding in found]


def _changed_factors(before: ServerStart, after: ServerStart) -> list[Finding]:
    suspects = list(filter(settings.may_be_in_the_key, differences(before, after)))
    if suspects and suspects[0].subject == factors.VLLM_VERSION:  # Defaults change with it.
        return [key_findings.finding(suspects[0], suspects[1:])]
    unexplained = []
    if before.hashes and after.hashes:
        groups = [name for name in factors.GROUPS if before.hashes[name] != after.hashes[name]]
        suspects = [change for change in suspects if _group(change) in groups]
        # A setting can change which files are traced, and what the compiler is told.
        explained = set(map(_group, suspects)) | ({"code", "compiler"} if suspects else set())
        unexplained = [
            Change(Cause.SETTING, name, before.hashes[name], after.hashes[name])
            for name in groups
            if name not in explained
        ]
    return [key_findings.finding(*root) for root in factors.root_causes([*suspects, *unexplained])]


def _group(change: Change) -> str:
    return "env" if change.subject.startswith("env.") else "config"


def _keys(start: ServerStart, kind: str) -> set[str]:
    return {one.keys[kind] for one in start.compiles if kind in one.keys}


def _paid_by(group: Sequence[CompileOutcome], finding: Finding) -> Finding:
    """The finding with the cost, the processes and the log lines of these outcomes."""
    slowest = on_slowest_rank(group, lambda one: one.compile.process, lambda one: one.seconds)
    cost = sum(outcome.seconds for outcome in slowest)
    processes = tuple(dict.fromkeys(outcome.compile.process for outcome in group))
    lines = "\n".join(dict.fromkeys(outcome.evidence for outcome in group[:8]))
    evidence = {**finding.evidence, "log": lines}
    return replace(finding, cost=round(cost, 3), where=processes, evidence=evidence)


def _reason(outcome: CompileOutcome) -> str:
    if "load_failure" not in outcome.compile.said:
        return _EMPTY_ARTIFACT
    reason = prose.shorten(outcome.compile.reason.partition("\n")[0], 100)
    return Quote(reason, "an AOT artifact") if reason else "no reason was logged"


def _load_failure(reason: str, outcome: CompileOutcome) -> Finding:
    summary = "An AOT artifact was found and could not be loaded, so vLLM compiled again."
    advice = (
        "Delete that artifact. If the next two starts fail in the same way, set "
        "VLLM_USE_AOT_COMPILE=0 and report the reason to vLLM."
    )
    if reason == _EMPTY_ARTIFACT:
        summary = "The AOT artifact loaded, but holds no compiled code, so the model runs eagerly."
    elif reason.startswith("Source code has changed"):
        advice = "Expect this once after an edit. If it recurs, two builds share one cache folder."
    evidence = {"reason": outcome.compile.reason} if outcome.compile.reason else {}
    return Finding(
        cause=Cause.LOAD_FAILURE, subject=reason, summary=summary, advice=advice, evidence=evidence
    )


def _disabled() -> Finding:
    return Finding(
        cause=Cause.UNCACHED,
        subject="the compile cache is disabled",
        summary="vLLM's compile cache is disabled, so every start compiles.",
        advice="Unset VLLM_DISABLE_COMPILE_CACHE and Inductor's force_disable_caches.",
    )


def _not_saved(outcome: CompileOutcome) -> Finding:
    return Finding(
        cause=Cause.ABSENT,
        subject=_key_name(outcome),
        summary="The AOT artifact could not be saved, so the next start will miss too.",
        advice="Check that the cache folder is writable and has room.",
        evidence={"reason": outcome.compile.save_error},
    )


def _miss(
    part: str, group: Sequence[CompileOutcome], outcomes: Sequence[CompileOutcome]
) -> Finding:
    hits = [one for one in outcomes if one.part == part and one.verdict == Verdict.HIT]
    if any(hit.compile.keys.items() & group[0].compile.keys.items() for hit in hits):
        return Finding(
            cause=Cause.ABSENT,
            subject=_key_name(group[0]),
            summary=f"Other ranks loaded {part} under this key, but these found no entry.",
            advice="Each rank has its own files. Keep or copy the cache of every node.",
        )
    return Finding(
        cause=Cause.FIRST_COMPILE,
        subject=part,
        summary=f"vLLM had no cached entry for {part} and compiled it. One log cannot say whether "
        "the cache was empty or the key had changed.",
        advice="Keep VLLM_CACHE_ROOT on a volume that outlives the process. If it is, give diff "
        "an earlier start's log, or load the cache folder.",
    )


def _cannot_tell(
    part: str, before: ServerStart | None = None, outcome: CompileOutcome | None = None
) -> Finding:
    summary = f"This log cannot tell whether the cache served {part}: no line says so either way."
    advice = "Compare its compile time with another start's, or start once with TORCH_TRACE set."
    earlier = [one for one in before.outcomes() if one.part == part] if before else []
    if earlier and outcome:
        old, new = (prose.seconds(one.phases["inductor"]) for one in (earlier[0], outcome))
        summary += f" Both starts had the same key, and Inductor took {old}, then {new}."
        advice = "A far shorter time suggests that Inductor's own cache hit. TORCH_TRACE shows it."
    return Finding(cause=Cause.UNKNOWN, subject=part, summary=summary, advice=advice)


def _absent(before: ServerStart, outcome: CompileOutcome, was_disabled: bool) -> Finding:
    summary = "The key is the same as in the earlier start, but no entry was there."
    old = next((one.root for one in before.compiles if one.root), "")
    if was_disabled:
        summary = "The earlier start had its cache disabled, so it saved nothing."
    elif any("not_saved" in one.said for one in before.compiles):
        summary += " The earlier start failed to save it."
    elif old and outcome.compile.root not in ("", old):
        summary += " The cache root moved" + Quote(f" from {old} to {outcome.compile.root}.", ".")
    advice = (
        "Keep VLLM_CACHE_ROOT on a volume that outlives the process, and mount it at each start."
    )
    return Finding(cause=Cause.ABSENT, subject=_key_name(outcome), summary=summary, advice=advice)


def _key_name(outcome: CompileOutcome) -> str:
    key = outcome.compile.key[:10] if outcome.compile.key else outcome.part
    # Where the folder has no usual layout, the key is the start of its path.
    return key if key.isidentifier() or key.isalnum() else Quote(key)


def _nothing_logged_differs(same: bool | None) -> Finding:
    opening = "The key changed" if same is False else "The start missed"
    return Finding(
        cause=Cause.UNKNOWN,
        subject="the cache key",
        summary=f"{opening}, but no logged setting that is in the key differs. These logs do not "
        "show environment variables, source files or the compiler.",
        advice=_DIFF_THE_FOLDERS,
    )
