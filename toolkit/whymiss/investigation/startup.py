"""Analyse start-up: compare each start, and each torch trace, with an earlier one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import pandas as pd

from whymiss import prose, sensitive
from whymiss.analysis import Analysis
from whymiss.compiles.analysis import RecordingAnalysis
from whymiss.compiles.inductor.analysis import InductorCacheAnalysis
from whymiss.deployments.startup import causes, sentences
from whymiss.deployments.startup.analysis import (
    ANY_ONE_MAY_BE_ENOUGH,
    StartupLogAnalysis,
    share_a_cost,
)
from whymiss.deployments.startup.history import StartHistory
from whymiss.deployments.startup.model import Verdict
from whymiss.findings import Cause, Finding, Note, NoteKind, ranked
from whymiss.investigation import reading
from whymiss.investigation.loaded import LoadedFile, LoadedFiles
from whymiss.investigation.timeline import DatedStart
from whymiss.keys import factors, key_findings
from whymiss.keys.cache_folder import CacheFolderAnalysis
from whymiss.sensitive import fill, joined

_MOST_DESCRIBED = 6
_MOST_COMPARED = 8
_CLEARLY_OLDER = 60
"""Seconds. Files that were copied together differ by less."""
_NEEDS_AN_EARLIER_RUN = (Cause.FIRST_COMPILE, Cause.UNKNOWN)
_COLUMNS = ["file", "line", "began", "seconds", "came_up", "verdict", "entry", "compared_with"]
_MOST_RUNS_COMPARED = 4


class StartupAnalysis:
    def __init__(self, loaded: LoadedFiles, starts: Sequence[DatedStart]) -> None:
        self.starts = starts
        self.caches = loaded.with_type(CacheFolderAnalysis)
        self.recordings = sorted(loaded.with_type(RecordingAnalysis), key=_start_time)
        self.inductor_caches = loaded.with_type(InductorCacheAnalysis)
        self._logs = loaded.with_type(StartupLogAnalysis)
        self._dated = {one.start: one for one in starts}
        self._entries = {
            entry.name: (entry, cache)
            for cache in self.caches
            for entry in cache.result.stored_entries
        }
        self.factors = {
            name: one
            for cache in self.caches
            for name, one in cache.result.factors_by_entry.items()
        }
        self._history = StartHistory({one.start: one.log for one in starts}, self.factors)

    @cached_property
    def findings(self) -> list[Finding]:
        from_caches = [] if self._has_explained_a_key else list(self._cache_findings())
        from_inductor = [
            cache.with_locations(found)
            for cache in self.inductor_caches
            for found in cache.result.findings
        ]
        return ranked(
            [
                *self._start_findings,
                *from_caches,
                *_trace_findings(self.recordings),
                *from_inductor,
            ]
        )

    def paragraphs(self) -> Iterator[str]:
        described = self._worth_describing()
        if len(described) < len(self.starts):
            yield f"Of {len(self.starts):,} starts, these stand out."
        yield from map(self._describe, described)
        for one in [*self.caches, *self.recordings, *self.inductor_caches]:
            yield fill("{}: {}", prose.listing(one.files, 2), one.result.headline())

    def notes(self) -> Iterator[Note]:
        logs: list[LoadedFile[Analysis]] = [*self._logs, *self.caches]
        for log in logs:
            yield from (note for note in log.result.notes() if note.kind == NoteKind.DAMAGE)
        for one in [*self.recordings, *self.inductor_caches]:
            yield from one.result.notes()
        yield from (Note(text) for one in self.starts for text in sentences.caveats(one.start))
        yield from map(Note, self._remarks())

    def table(self) -> pd.DataFrame:
        rows = []
        for one in self.starts:
            start, baseline = one.start, self._baseline(one)
            outcome = start.seconds, start.came_up, start.verdict and str(start.verdict)
            joins = self.key_of(one), baseline and baseline.name
            rows.append((*one.locate(start.line), one.began, *outcome, *joins))
        return pd.DataFrame(rows, columns=_COLUMNS, dtype=object).astype({"seconds": float})

    def key_of(self, one: DatedStart) -> str | None:
        return self._history.key_of(one.start)

    def _baseline(self, one: DatedStart) -> DatedStart | None:
        start = self._history.baselines.get(one.start)
        return self._dated[start] if start else None

    @cached_property
    def _start_findings(self) -> list[Finding]:
        return causes.merge_repeats(
            (attribution.finding, self._with_sources(attribution, one))
            for one in self.starts
            for attribution in self._attributions(one)
        )

    def _attributions(self, one: DatedStart) -> Iterator[causes.StartupAttribution]:
        for attribution in self._history.attributions(one.start):
            is_first = attribution.finding.cause == Cause.FIRST_COMPILE
            if attribution.finding.cause not in _NEEDS_AN_EARLIER_RUN or self._baseline(one):
                yield attribution
            # The start that filled the cache for the others had to compile.
            elif not self._is_a_baseline(one):
                changes = self._since_an_older_entry(one, attribution) if is_first else []
                yield from changes or [attribution]

    def _is_a_baseline(self, one: DatedStart) -> bool:
        return one.start in self._baselines

    @cached_property
    def _baselines(self) -> set[object]:
        return set(self._history.baselines.values())

    def _since_an_older_entry(
        self, one: DatedStart, attribution: causes.StartupAttribution
    ) -> list[causes.StartupAttribution]:
        """Compare a start that has no earlier log with the nearest older cache entry."""
        if (own := self.factors.get(key := self.key_of(one) or "")) is None:
            return []
        latest = (self._entries[key][0].written or 0) - _CLEARLY_OLDER
        logged = set(map(self.key_of, self.starts))
        older = [
            name
            for name in self.factors
            if name not in logged and 0 < (self._entries[name][0].written or 0) <= latest
        ][-_MOST_COMPARED:]
        if not older:
            return []
        nearest = older[factors.nearest(own, [self.factors[name] for name in older])]
        source = f"entry {nearest}, whose files are older"
        changes = key_findings.compare_keys(self.factors[nearest], own)
        return [
            attribution._replace(finding=found, missing=None, compared_with=source)
            for found in changes
        ]

    def _with_sources(self, attribution: causes.StartupAttribution, one: DatedStart) -> Finding:
        """Add to a finding the start that it was compared with, and the line of its factor."""
        baseline, key = self._baseline(one), self.key_of(one)
        finding = one.with_cost(attribution)
        summary = finding.summary
        if source := baseline.name if baseline else attribution.compared_with:
            summary += f" Compared with {source}."
        if finding.cause in causes.KEY_CHANGES and key and key in self.factors:
            (recorded,) = reading.factor_locations(self._entries[key][1], [key], finding)
            summary += f" The factor is at {recorded}."
        advice = finding.advice
        if attribution.missing == causes.MissingInput.EARLIER_LOG:
            advice = f"{causes.KEEP_THE_CACHE} If it is, add an earlier start's log."
        elif attribution.missing == causes.MissingInput.CACHE_FOLDER:
            keys = [self.key_of(start) for start in (baseline, one) if start]
            missing = [causes.key_name(key) for key in keys if key and key not in self.factors]
            advice = "Add the cache folder, whose cache_key_factors.json files have every factor"
            advice += (
                fill(". These entries are needed: {}.", prose.listing(missing)) if missing else "."
            )
        return replace(finding, summary=summary, advice=advice)

    @property
    def _has_explained_a_key(self) -> bool:
        return any(finding.cause in causes.KEY_CHANGES for finding in self._start_findings)

    def _cache_findings(self) -> Iterator[Finding]:
        for cache in self.caches:
            for finding in cache.result.findings:
                if finding.cause == Cause.UNKNOWN and self._start_findings:
                    continue
                summary = finding.summary
                if finding.cause != Cause.UNKNOWN and not self._are_oldest_first(finding.where):
                    summary += " The files' times do not show which came first."
                places = reading.factor_locations(cache, finding.where, finding)
                # Where every start hit, the entries differ for reasons that cost them nothing.
                is_old = bool(self.starts) and not self._start_findings
                expected = finding.expected or (is_old and finding.cause in causes.KEY_CHANGES)
                yield replace(finding, summary=summary, where=places, expected=expected)

    def _are_oldest_first(self, names: Sequence[str]) -> bool:
        times = [self._entries[name][0].written or 0 for name in names[:2]]
        return 0 < times[0] <= times[-1] - _CLEARLY_OLDER

    def _worth_describing(self) -> list[DatedStart]:
        """Choose all of a few starts, or else the slowest, last, last dead and last stalled."""
        if len(self.starts) <= _MOST_DESCRIBED:
            return list(self.starts)
        slowest = max(self.starts, key=lambda one: one.start.seconds or 0)
        died = [one for one in self.starts if one.start.came_up is False]
        stalled = [one for one in self.starts if one.start.stall()]
        chosen = {slowest, *died[-1:], *stalled[-1:], self.starts[-1]}
        return [one for one in self.starts if one in chosen]

    def _describe(self, one: DatedStart) -> str:
        start, baseline = one.start, self._baseline(one)
        said = [
            *sentences.describe_failure(start, "This start", one.at),
            *one.as_own_log.outcome_sentences(),
            *sentences.describe_time(start, one.at),
        ]
        if not baseline and self._is_a_baseline(one) and start.verdict == Verdict.MISS:
            said.append("It is the first start of its model here, so its compile is expected.")
        if baseline:
            said += sentences.describe_time_change(baseline.start, start, f" than {baseline.name}")
        title = f"{one.name}, {one.began}: " if one.began else f"{one.name}: "
        return title + (joined(" ", said) or "The log shows none of the start.")

    def _remarks(self) -> Iterator[str]:
        if repeated := sum(len(log.result.starts) for log in self._logs) - len(self.starts):
            yield f"{prose.count(repeated, 'start')} in more than one log counted once."
        if len(self._logs) > 1 and (
            untimed := [one.name for one in self.starts if one.time is None]
        ):
            yield f"With no times to go by, {prose.listing(untimed, 3)} was taken to come first."
        if share_a_cost(self._start_findings):
            yield ANY_ONE_MAY_BE_ENOUGH
        keys = dict.fromkeys(filter(None, map(self.key_of, self.starts)))
        if self._entries and (missing := [key for key in keys if key not in self._entries]):
            names = prose.listing(map(causes.key_name, missing))
            yield fill("The logs name entries that this cache lacks: {}.", names)
        if self._has_explained_a_key and (unused := [n for n in self._entries if n not in keys]):
            yield f"No log here is of these cache entries: {prose.listing(unused)}."
        for cache in self.caches:
            if pinned := cache.result.factors_by_entry and cache.result.host_specific_factors:
                names = prose.listing(map(sensitive.setting, pinned), 4)
                yield fill("These factors look specific to a host, so another may miss: {}.", names)


def _start_time(run: LoadedFile[RecordingAnalysis]) -> float:
    return float(min((one.start for one in run.result.trace.compiles), default=0))


def _trace_findings(in_order: Sequence[LoadedFile[RecordingAnalysis]]) -> list[Finding]:
    """Explain each trace by the earlier trace that is most like it."""
    earlier = {run: _could_have_filled(run, in_order[:at]) for at, run in enumerate(in_order)}
    compared = {other for others in earlier.values() for other in others}
    found: list[Finding] = []
    for run, others in earlier.items():
        own: list[Finding] = run.result.findings
        if others or run in compared:
            own = [one for one in own if one.cause != Cause.FIRST_COMPILE]
        diffs = (other.result.diff(run.result).findings for other in others)
        since: list[Finding] = min(diffs, key=len, default=[])
        named = {(one.cause, one.subject) for one in since}
        own = [one for one in own if (one.cause, one.subject) not in named]
        found += map(run.with_locations, [*since, *own])
    return found


def _could_have_filled(
    run: LoadedFile[RecordingAnalysis], before: Sequence[LoadedFile[RecordingAnalysis]]
) -> list[LoadedFile[RecordingAnalysis]]:
    """Return the runs of the same functions that ended before this one, latest first."""

    def functions(one: LoadedFile[RecordingAnalysis]) -> set[str]:
        return {compiled.function for compiled in one.result.trace.compiles if compiled.lookups}

    def ended(one: LoadedFile[RecordingAnalysis]) -> float:
        return float(max((compiled.end for compiled in one.result.trace.compiles), default=0))

    wanted, beginning = functions(run), _start_time(run)
    alike = [one for one in reversed(before) if ended(one) <= beginning and functions(one) & wanted]
    return alike[:_MOST_RUNS_COMPARED]
