"""Explains why a start compiled, from its own log or by comparison with an earlier start."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from whymiss import prose
from whymiss.changes import Change
from whymiss.deployments.startup import settings
from whymiss.deployments.startup.model import CompileOutcome, ServerStart, Verdict
from whymiss.findings import Cause, Finding, grouped, merged, on_slowest_rank
from whymiss.keys import factors, key_findings
from whymiss.sensitive import Sensitive

KEEP_THE_CACHE = "Keep VLLM_CACHE_ROOT on a volume that outlives the process."
KEY_CHANGES = (Cause.SETTING, Cause.VERSION, Cause.GRAPH)
PREFIX_CACHING_OFF = Finding(
    cause=Cause.UNCACHED,
    subject="enable_prefix_caching",
    summary="Prefix caching is turned off, so every prompt token is computed.",
    advice="Start the server with --enable-prefix-caching.",
    unit="tokens",
)
_EMPTY_ARTIFACT = "the artifact is empty"


class MissingInput(Enum):
    """Names the input that would let a finding be more specific."""

    EARLIER_LOG = auto()
    CACHE_FOLDER = auto()


class StartupAttribution(NamedTuple):
    """Pairs a finding with the compiles that it caused."""

    outcomes: Sequence[CompileOutcome]
    finding: Finding
    costs_time: bool = True
    missing: MissingInput | None = None
    compared_with: str = ""
    """What the start was compared with, if that was not an earlier start."""

    def with_cost(self, place: Callable[[CompileOutcome], str]) -> Finding:
        """Return the finding with the cost, places and log lines of its compiles."""
        group = self.outcomes
        slowest = on_slowest_rank(group, lambda one: one.compile.process, lambda one: one.seconds)
        cost = sum(outcome.seconds for outcome in slowest) if self.costs_time else 0
        lines = "\n".join(dict.fromkeys(outcome.evidence for outcome in group[:8]))
        return replace(
            self.finding,
            cost=round(cost, 3),
            where=tuple(dict.fromkeys(map(place, group))),
            evidence={**self.finding.evidence, "log": lines},
        )


def attribute_compiles(
    start: ServerStart, earlier: ServerStart | None = None, recorded: Sequence[Finding] = ()
) -> list[StartupAttribution]:
    """Find why a start compiled. `recorded` is what differs between the two cache entries."""
    outcomes = start.outcomes()
    by_verdict = grouped(outcomes, lambda outcome: outcome.verdict)
    found = [
        StartupAttribution(group, _load_failure(reason, group[0]))
        for reason, group in grouped(by_verdict[Verdict.LOAD_FAILURE], _reason).items()
    ]
    if group := by_verdict[Verdict.DISABLED]:
        found.append(StartupAttribution(group, _disabled()))
    if group := [outcome for outcome in outcomes if "not_saved" in outcome.compile.said]:
        found.append(StartupAttribution(group, _not_saved(group[0]), costs_time=False))
    misses, unclear = by_verdict[Verdict.MISS], by_verdict[Verdict.CANNOT_TELL]
    if earlier is not None and (misses or unclear):
        return [*found, *_against_baseline(earlier, start, misses or unclear, recorded)]
    for part, group in grouped(misses, lambda outcome: outcome.part).items():
        finding = _miss(part, group, outcomes)
        missing = MissingInput.EARLIER_LOG if finding.cause == Cause.FIRST_COMPILE else None
        found.append(StartupAttribution(group, finding, missing=missing))
    for part, group in grouped(unclear, lambda outcome: outcome.part).items():
        if all(miss.part != part for miss in misses):
            found.append(StartupAttribution(group, _cannot_tell(part)))
    return found


def merge_repeats(findings: Iterable[tuple[Finding, Finding]]) -> list[Finding]:
    """Merge the findings that several starts share. Each pair is as diagnosed, and as shown.

    One part can miss for several reasons, so only key changes merge across summaries.
    """

    def reason(pair: tuple[Finding, Finding]) -> str:
        return "" if pair[0].cause in KEY_CHANGES else str(pair[0].summary)

    groups = grouped(findings, reason).values()
    return [one for alike in groups for one in merged([shown for _, shown in alike])]


def prefix_caching_off(start: ServerStart) -> list[Finding]:
    if not (switch := start.prefix_cache_switch):
        return []
    summary, advice = PREFIX_CACHING_OFF.summary, PREFIX_CACHING_OFF.advice
    if start.is_sglang:
        advice = "Start the server without --disable-radix-cache."
    elif "args" in start.settings and switch not in start.settings["args"]:
        summary += " No argument asked for that: it is vLLM's default for this model."
    return [replace(PREFIX_CACHING_OFF, subject=switch, summary=summary, advice=advice)]


def parts_never_stored(before: ServerStart, after: ServerStart) -> list[str]:
    """List the parts that `after` compiled, and that `before` did not reach or finish."""
    old, new = (grouped(start.outcomes(), lambda one: one.part) for start in (before, after))
    names = list(old)

    def was_stored(place: int, part: str) -> bool:
        # A hit on an AOT artifact may not name its part, so then only the order tells.
        if part not in old and place < len(names) and not old[names[place]][0].compile.part:
            part = names[place]
        is_done = (one.compile.is_closed or one.verdict == Verdict.HIT for one in old.get(part, ()))
        return any(is_done) or (part in old and before.came_up is not False)

    return [
        part
        for place, (part, group) in enumerate(new.items())
        if any(one.verdict == Verdict.MISS for one in group) and not was_stored(place, part)
    ]


def same_key(before: ServerStart, after: ServerStart) -> bool | None:
    """Tell whether two starts had the same cache key, or return None if a log omits it.

    The folder's key is preferred, since it covers more than the AOT artifact's.
    """
    for kind in ("folder", "aot"):
        old, new = before.keys(kind), after.keys(kind)
        if old and new:  # A draft model has an AOT key of its own, which one start may not reach.
            return new <= old or old <= new
    return None


def differences(before: ServerStart, after: ServerStart) -> list[Change]:
    found = settings.differences(before.settings, after.settings)
    if before.version and after.version and before.version != after.version:
        found.insert(0, Change(Cause.VERSION, factors.VLLM_VERSION, before.version, after.version))
    return found


def key_name(key: str) -> str:
    # Where the folder has no usual layout, the key is its path.
    return key[:10] if key.isalnum() else Sensitive(key[:10])


def _against_baseline(
    before: ServerStart,
    after: ServerStart,
    group: Sequence[CompileOutcome],
    recorded: Sequence[Finding],
) -> Iterator[StartupAttribution]:
    same = same_key(before, after)
    missed = group[0].verdict == Verdict.MISS
    was_disabled = any(one.verdict == Verdict.DISABLED for one in before.outcomes())
    if missed and was_disabled:
        yield StartupAttribution(group, _absent(before, after, group[0], was_disabled))
    elif missed and same:
        unstored = parts_never_stored(before, after)
        for part in unstored:
            own = [outcome for outcome in group if outcome.part == part]
            yield StartupAttribution(own, _never_stored(part, before, after))
        if rest := [outcome for outcome in group if outcome.part not in unstored]:
            yield StartupAttribution(rest, _absent(before, after, rest[0], was_disabled))
    elif same or (same is None and not missed):
        yield StartupAttribution(
            group, _cannot_tell(group[0].part, before if same else None, group[0])
        )
    else:
        is_named = any(finding.cause != Cause.UNKNOWN for finding in recorded)
        found = recorded if is_named else _changed_factors(before, after) or recorded
        yield from (StartupAttribution(group, finding) for finding in found)
        if not found:
            unexplained = _nothing_logged_differs(same)
            yield StartupAttribution(group, unexplained, missing=MissingInput.CACHE_FOLDER)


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


def _reason(outcome: CompileOutcome) -> str:
    if "load_failure" not in outcome.compile.said:
        return _EMPTY_ARTIFACT
    reason = prose.shorten(outcome.compile.reason.partition("\n")[0], 100)
    return Sensitive(reason, "an AOT artifact") if reason else "no reason was logged"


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
        advice=f"{KEEP_THE_CACHE} If it is, give investigate this log with an earlier start's and "
        "the cache folder.",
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


def _never_stored(part: str, before: ServerStart, after: ServerStart) -> Finding:
    why = "died before it stored" if before.came_up is False else "did not compile"
    summary = f"The earlier start {why} {part}, so this start was the first to store it."
    if hits := _parts_that_hit(after):
        summary = f"The cache volume works: {hits} hit. {summary}"
    advice = f"Nothing needs to change in the cache. The next start should load {part}."
    return Finding(cause=Cause.FIRST_COMPILE, subject=part, summary=summary, advice=advice)


def _absent(
    before: ServerStart, after: ServerStart, outcome: CompileOutcome, was_disabled: bool
) -> Finding:
    summary = "The key is the same as in the earlier start, but no entry was there."
    advice = (
        "Keep VLLM_CACHE_ROOT on a volume that outlives the process, and mount it at each start."
    )
    old = next((one.root for one in before.compiles if one.root), "")
    if was_disabled:
        summary = "The earlier start had its cache disabled, so it saved nothing."
    elif any("not_saved" in one.said for one in before.compiles):
        summary += " The earlier start failed to save it."
    elif old and outcome.compile.root not in ("", old):
        summary += " The cache root moved" + Sensitive(
            f" from {old} to {outcome.compile.root}.", "."
        )
    elif _was_still_compiling(before, outcome):
        summary += " By the logs' clocks, the earlier start was still compiling it."
        advice = "Fill the cache with one start, on a volume that all share, before the others."
    elif hits := _parts_that_hit(after):
        summary += f" The cache itself was there, since {hits} hit."
        advice = f"Keep or copy the whole entry, with the files of {outcome.part} on every rank."
    return Finding(cause=Cause.ABSENT, subject=_key_name(outcome), summary=summary, advice=advice)


def _was_still_compiling(before: ServerStart, outcome: CompileOutcome) -> bool:
    if not (before.moments and outcome.compile.span):
        return False
    looked = outcome.compile.span[0]
    misses = (one for one in before.outcomes() if one.verdict == Verdict.MISS)
    spans = (one.compile.span for one in misses if one.part == outcome.part)
    # Two logs that agree to the second are more likely one log, or copies with one clock.
    others = (span for span in spans if span and span != outcome.compile.span)
    return any(before.moments[0][0] <= looked < saved for _, saved in others)


def _parts_that_hit(start: ServerStart) -> str:
    hits = (one.part for one in start.outcomes() if one.verdict == Verdict.HIT)
    return prose.listing(dict.fromkeys(hits))


def _key_name(outcome: CompileOutcome) -> str:
    return key_name(outcome.compile.key) if outcome.compile.key else outcome.part


def _nothing_logged_differs(same: bool | None) -> Finding:
    opening = "The key changed" if same is False else "The start missed"
    return Finding(
        cause=Cause.UNKNOWN,
        subject="the cache key",
        summary=f"{opening}, but no logged setting that is in the key differs. These logs do not "
        "show environment variables, source files or the compiler.",
        advice="Give investigate both logs and the cache folder, whose cache_key_factors.json "
        "files have every factor.",
    )
