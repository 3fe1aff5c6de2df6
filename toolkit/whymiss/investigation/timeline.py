"""Order the starts of all the logs in time, counting each once."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise

from whymiss.deployments.startup.analysis import StartupLogAnalysis
from whymiss.deployments.startup.causes import StartupAttribution
from whymiss.deployments.startup.model import ServerStart, Verdict
from whymiss.findings import Finding, grouped
from whymiss.investigation.loaded import LoadedFile, LoadedFiles, place

_YEAR = 366 * 86_400
_MOST_COMPARED = 50


@dataclass(eq=False)
class DatedStart:
    start: ServerStart
    log: LoadedFile[StartupLogAnalysis]

    @property
    def name(self) -> str:
        """Its file, and its first line where that file holds other starts too."""
        is_alone = len(self.log.result.starts) == 1 and len(self.log.files) == 1
        return self.log.name if is_alone else self.at(self.start.line)

    @property
    def as_own_log(self) -> StartupLogAnalysis:
        return self.log.result.with_only(self.start)

    @property
    def time(self) -> float | None:
        """Seconds into its year, which vLLM's lines do not give."""
        return self.start.moments[0][0] % _YEAR if self.start.moments else None

    @property
    def began(self) -> str | None:
        if self.time is None:
            return None
        return f"{datetime(2000, 1, 1) + timedelta(seconds=self.time):%m-%d %H:%M:%S}"

    def with_cost(self, attribution: StartupAttribution) -> Finding:
        return attribution.with_cost(lambda outcome: self.at(outcome.line))

    def at(self, line: int) -> str:
        return place(*self.locate(line))

    def locate(self, line: int) -> tuple[str, int | None]:
        return (self.log.name, None) if self.log.is_saved else self.log.result.locate(line)


def dated_starts(loaded: LoadedFiles) -> list[DatedStart]:
    logs = loaded.with_type(StartupLogAnalysis)
    every = [DatedStart(start, log) for log in logs for start in log.result.starts]
    copies = _copies(every)
    return _in_order([one for one in every if one not in copies])


def are_one_start(one: DatedStart, other: DatedStart) -> bool:
    return one.time == other.time and (_is_part_of(one, other) or _is_part_of(other, one))


def _copies(starts: Sequence[DatedStart]) -> set[DatedStart]:
    """Find the starts that another file holds too, as when a log was collected twice."""
    copies = set()
    for alike in grouped(starts, lambda one: one.time).values():
        kept: list[DatedStart] = []
        # The fullest is kept, and of equals the one that has a file to itself.
        alike.sort(key=lambda one: (-len(one.start.moments), len(one.log.result.starts)))
        for one in alike:
            elsewhere = (other for other in kept[-_MOST_COMPARED:] if other.log is not one.log)
            if any(_is_part_of(one, other) for other in elsewhere):
                copies.add(one)
            else:
                kept.append(one)
    return copies


def _is_part_of(part: DatedStart, whole: DatedStart) -> bool:
    def times(start: ServerStart) -> list[float]:
        return [time % _YEAR for time, _, _ in start.moments]

    def said(start: ServerStart) -> set[str]:
        return {line for one in start.compiles for line in one.said.values()}

    one, other = part.start, whole.start
    is_another_container = one.container and other.container not in ("", one.container)
    return (
        not is_another_container
        and bool(one.compiles or one.moments)
        and times(other)[: len(one.moments)] == times(one)
        and said(one) <= said(other)
        and one.settings.items() <= other.settings.items()
    )


def _in_order(starts: list[DatedStart]) -> list[DatedStart]:
    """Sort starts by their logs' clocks. Where those do not tell, a miss precedes a hit."""
    timed = [one for one in starts if one.time is not None]
    has_years = all(one.start.year for one in timed)
    first = 0 if has_years else _first_of_the_year([one.time or 0 for one in timed])

    def position(one: DatedStart) -> tuple[bool, int, float, bool]:
        year = (one.start.year or 0) if has_years else 0
        time = 0 if one.time is None else (one.time - first) % _YEAR
        is_alone = len(one.log.result.starts) == 1
        hit = is_alone and any(part.verdict == Verdict.HIT for part in one.start.outcomes())
        return one.time is not None, year, time, hit

    return sorted(starts, key=position)


def _first_of_the_year(times: list[float]) -> float:
    """Return the time after the longest gap, so that December precedes January."""
    ordered = sorted(times)
    around = pairwise([ordered[-1] - _YEAR, *ordered]) if ordered else ()
    return max(around, key=lambda pair: pair[1] - pair[0], default=(0, 0))[1]
