"""Analyse serving: the hit rates that logs and metrics report, and the causes from replays."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from whymiss import prose
from whymiss.deployments.events.capture import CaptureAnalysis
from whymiss.deployments.metrics import MetricsAnalysis
from whymiss.deployments.startup import causes, sentences
from whymiss.deployments.startup.analysis import StartupLogAnalysis
from whymiss.deployments.startup.history import may_be_one_model
from whymiss.findings import Cause, Finding, Note, NoteKind, grouped, merged, ranked
from whymiss.investigation.loaded import LoadedFile, LoadedFiles
from whymiss.investigation.timeline import DatedStart
from whymiss.prefix.analysis.replay import ReplayAnalysis
from whymiss.sensitive import fill, joined

_Page = LoadedFile[MetricsAnalysis]

_MOST_SERVERS = 8
_MUCH_AT_BLOCK_ENDS = 0.1


class ServingAnalysis:
    def __init__(self, loaded: LoadedFiles, starts: Sequence[DatedStart]) -> None:
        self.replays = loaded.with_type(ReplayAnalysis)
        self.captures = loaded.with_type(CaptureAnalysis)
        self.pages = sorted(loaded.with_type(MetricsAnalysis), key=lambda page: page.result.recency)
        self.servers = _latest_of_each_model(starts)
        self._starts = starts
        logs = loaded.with_type(StartupLogAnalysis)
        self._without_a_start = [log for log in logs if not log.result.starts]

    @property
    def longest_replay(self) -> LoadedFile[ReplayAnalysis] | None:
        return max(self.replays, key=lambda one: len(one.result.requests), default=None)

    def hit_rate(self) -> tuple[float, str] | None:
        """Return the headline rate and its source. A server's own rate outranks a replay's."""
        longest = self.longest_replay
        if len(self.servers) > 1:
            return None
        reported = [(page.result.hit_rate, page.name) for page in reversed(self.pages)]
        if longest and not longest.result.observation.unreported:
            reported.append((longest.result.observed_hit_rate, longest.name))
        reported += [(one.start.prefix_hit_rate, one.name) for one in reversed(self.servers)]
        is_alone = len(self.replays) == 1 and not self.caching_off
        if longest and is_alone and not longest.result.observation.requests:
            source = f"a replay of {prose.listing(longest.files, 2)}"
            reported.append((longest.result.hit_rate, source))
        return next(((rate, source) for rate, source in reported if rate is not None), None)

    def rates_of_processes(self) -> list[tuple[float, str]]:
        """Return the rate and name of each process's last metrics page, lowest first."""
        by_process = grouped(self.pages, lambda one: tuple(one.result.data.created.items()))
        last = (pages[-1] for pages in by_process.values())
        return sorted(
            (one.result.hit_rate, one.name) for one in last if one.result.hit_rate is not None
        )

    @cached_property
    def caching_off(self) -> list[Finding]:
        return merged(self._caching_off_findings())

    @cached_property
    def findings(self) -> list[Finding]:
        located = [
            one.with_locations(finding)
            for one in [*self.replays, *self.captures]
            for finding in one.result.findings
        ]
        # Until caching is on, no other cause matters.
        return [*self.caching_off, *ranked(located)]

    @property
    def costliest_fault(self) -> Finding | None:
        """The costliest finding, apart from new tokens and small losses at block boundaries."""
        tokens = sum(one.result.simulation.prompt_tokens for one in self.replays)

        def is_a_fault(finding: Finding) -> bool:
            is_little = finding.cost < _MUCH_AT_BLOCK_ENDS * tokens
            is_usual = finding.cause == Cause.BLOCK_BOUNDARY and is_little
            return finding.cause != Cause.NEW and not is_usual

        return next(filter(is_a_fault, self.findings), None)

    def paragraphs(self) -> Iterator[str]:
        for server in self.servers:
            if said := list(
                sentences.describe_serving(server.start, server.as_own_log.start_facts)
            ):
                yield f"{server.name}: " + joined(" ", said)
        for page in self.pages[-_MOST_SERVERS:]:
            yield fill("{}: {}", page.name, page.result.headline())
        if unshown := len(self.pages[:-_MOST_SERVERS]):
            yield f"And {prose.count(unshown, 'earlier metrics page')}."
        for before, after in _first_and_last_of_each_process(self.pages):
            between = before.result.diff(after.result).headline()
            yield f"{before.name} to {after.name}: {between}"
        for one in [*self._without_a_start, *self.replays, *self.captures]:
            yield fill("{}: {}", prose.listing(one.files, 2), one.result.headline())

    def notes(self) -> Iterator[Note]:
        if replaced := list(self._replaced_while_off()):
            yield Note(
                f"Prefix caching was off in {prose.listing(replaced, 3)}. A later start was taken "
                "to replace it, which is wrong if they are replicas."
            )
        for one in [*self.pages, *self.replays, *self.captures]:
            is_answered = bool(self.replays)
            for note in one.result.notes():
                if not (is_answered and note.kind == NoteKind.NO_CAUSES):
                    is_one_of_several = one in self.replays and len(self.replays) > 1
                    prefix = f"{one.name}: " if is_one_of_several else ""
                    yield note._replace(text=prefix + note.text)

    @cached_property
    def _replicas(self) -> list[DatedStart]:
        """The last start of each model in each folder and container, since each may still run."""
        places = grouped(
            self._starts, lambda one: (posixpath.dirname(one.log.name), one.start.container)
        )
        return [one for starts in places.values() for one in _latest_of_each_model(starts)]

    def _replaced_while_off(self) -> Iterator[str]:
        """Yield the logs whose last start had caching off, and which no finding covers."""
        for *_, last in grouped(self._starts, lambda one: id(one.log)).values():
            if last.start.prefix_cache_switch and last not in self._replicas:
                yield last.name

    def _caching_off_findings(self) -> Iterator[Finding]:
        for one in self._replicas:
            for finding in causes.prefix_caching_off(one.start):
                yield replace(finding, where=(one.at(one.start.line_of_setting(finding.subject)),))
        for page in self.pages:
            for finding in page.result.findings:
                yield replace(finding, where=(page.at(page.result.config_line),))


def _latest_of_each_model(starts: Sequence[DatedStart]) -> list[DatedStart]:
    """Return each model's latest start, preferring those that came up."""
    latest: list[DatedStart] = []
    dead_first = sorted(starts, key=lambda one: one.start.came_up is not False)
    for one in reversed(dead_first):
        is_known = (
            may_be_one_model(one.start, other.start)
            and one.start.is_sglang == other.start.is_sglang
            for other in latest
        )
        if len(latest) < _MOST_SERVERS and not any(is_known):
            latest.append(one)
    return latest[::-1]


def _first_and_last_of_each_process(pages: Sequence[_Page]) -> Iterator[tuple[_Page, _Page]]:
    """Pair each process's first and last page, matched by creation time."""
    counting = (one for one in pages if one.result.data.created and len(one.result.engines))
    for alike in grouped(counting, lambda one: tuple(one.result.data.created.items())).values():
        first, *rest = alike
        if rest and first.result.engines["hits"].sum() <= rest[-1].result.engines["hits"].sum():
            yield first, rest[-1]
