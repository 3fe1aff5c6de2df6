"""The serving side: what the logs and metrics report, and what the replays explain."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from whymiss import prose
from whymiss.deployments.events.capture import Capture
from whymiss.deployments.metrics import NO_CAUSE_IN_METRICS, Metrics
from whymiss.deployments.startup import causes, sentences
from whymiss.deployments.startup.history import may_be_one_model
from whymiss.findings import Cause, Finding, Note, grouped, merged, ranked
from whymiss.investigation.dossier import Dossier, Exhibit
from whymiss.investigation.timeline import DatedStart
from whymiss.prefix.results.replay import Replay
from whymiss.quotes import joined, say

_MOST_SERVERS = 8
_MUCH_AT_BLOCK_ENDS = 0.1


class Serving:
    def __init__(self, dossier: Dossier, starts: Sequence[DatedStart]) -> None:
        self.replays = dossier.holding(Replay)
        self.captures = dossier.holding(Capture)
        self.pages = sorted(dossier.holding(Metrics), key=lambda page: page.result._recency)
        self.servers = _latest_of_each_model(starts)
        self._starts = starts

    @property
    def longest_replay(self) -> Exhibit | None:
        return max(self.replays, key=lambda one: len(one.result.requests), default=None)

    def hit_rate(self) -> tuple[float, str] | None:
        """The one rate to lead with, and its source. What a server reported outranks a replay."""
        longest = self.longest_replay
        if len(self.servers) > 1:
            return None
        observed: Any = longest and longest.result._observation
        reported = [
            *((page.result.hit_rate, page.name) for page in reversed(self.pages)),
            *([(observed.hit_rate, longest.name)] if longest and not observed.unreported else []),
            *((one.start.prefix_hit_rate, one.name) for one in reversed(self.servers)),
        ]
        if longest and len(self.replays) == 1 and not (self.caching_off or observed.requests):
            reported.append(
                (longest.result.hit_rate, f"a replay of {prose.listing(longest.files, 2)}")
            )
        return next(((rate, source) for rate, source in reported if rate is not None), None)

    def rates_of_processes(self) -> list[tuple[float, str]]:
        """The rate and name of each process's last metrics page, lowest first."""
        by_process = grouped(self.pages, lambda one: tuple(one.result._page.created.items()))
        last = (pages[-1] for pages in by_process.values())
        return sorted(
            (one.result.hit_rate, one.name) for one in last if one.result.hit_rate is not None
        )

    @cached_property
    def caching_off(self) -> list[Finding]:
        return merged(self._switches())

    @cached_property
    def findings(self) -> list[Finding]:
        placed = [
            one.placed(finding)
            for one in [*self.replays, *self.captures]
            for finding in one.result._findings
        ]
        # Until caching is on, no other cause matters.
        return [*self.caching_off, *ranked(placed)]

    @property
    def costliest_fault(self) -> Finding | None:
        """Any cache loses what is new, and a little at the ends of blocks."""
        tokens = sum(one.result._simulation.prompt_tokens for one in self.replays)

        def is_a_fault(finding: Finding) -> bool:
            is_little = finding.cost < _MUCH_AT_BLOCK_ENDS * tokens
            is_usual = finding.cause == Cause.BLOCK_BOUNDARY and is_little
            return finding.cause != Cause.NEW and not is_usual

        return next(filter(is_a_fault, self.findings), None)

    def paragraphs(self) -> Iterator[str]:
        for server in self.servers:
            if said := list(sentences.on_serving(server.start, server.alone._facts_of_start)):
                yield f"{server.name}: " + joined(" ", said)
        for page in self.pages[-_MOST_SERVERS:]:
            yield say("{}: {}", page.name, page.result._headline())
        if unshown := len(self.pages[:-_MOST_SERVERS]):
            yield f"And {prose.count(unshown, 'earlier metrics page')}."
        for before, after in _first_and_last_of_each_process(self.pages):
            between = before.result._diff(after.result)._headline()
            yield f"{before.name} to {after.name}: {between}"
        for one in [*self.replays, *self.captures]:
            yield say("{}: {}", prose.listing(one.files, 2), one.result._headline())

    def notes(self) -> Iterator[Note]:
        if replaced := list(self._replaced_while_off()):
            yield Note(
                f"Prefix caching was off in {prose.listing(replaced, 3)}. A later start was taken "
                "to replace it, which is wrong if they are replicas."
            )
        for one in [*self.pages, *self.replays, *self.captures]:
            is_answered = bool(self.replays)
            for note in one.result._notes():
                if not (is_answered and note.text == NO_CAUSE_IN_METRICS):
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
        """The logs whose last start had caching off, and which no finding covers."""
        for *_, last in grouped(self._starts, lambda one: id(one.log)).values():
            if last.start.prefix_cache_switch and last not in self._replicas:
                yield last.name

    def _switches(self) -> Iterator[Finding]:
        for one in self._replicas:
            for finding in causes.prefix_caching_off(one.start):
                yield replace(finding, where=(one.at(one.start.line_of_setting(finding.subject)),))
        for page in self.pages:
            for finding in page.result._findings:
                yield replace(finding, where=(page.at(page.result._config_line),))


def _latest_of_each_model(starts: Sequence[DatedStart]) -> list[DatedStart]:
    """The servers as they stand. A start that never came up replaced none."""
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


def _first_and_last_of_each_process(pages: Sequence[Exhibit]) -> Iterator[tuple[Exhibit, Exhibit]]:
    """Only the time that its counters were made shows that two pages are of one process."""
    counting = (one for one in pages if one.result._page.created and len(one.result.engines))
    for alike in grouped(counting, lambda one: tuple(one.result._page.created.items())).values():
        first, *rest = alike
        if rest and first.result.engines["hits"].sum() <= rest[-1].result.engines["hits"].sum():
            yield first, rest[-1]
