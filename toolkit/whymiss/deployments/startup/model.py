"""One start of a server as plain data: what each process compiled, and how long each step took."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from whymiss.findings import on_slowest_rank

ANY_SHAPE = "any"

_ROUNDING = 0.1
_FIRST_WITH_A_CACHE = (0, 7)
_LAST_KNOWN_TO_LOG_EVERY_HIT = (0, 27)


class Verdict(StrEnum):
    """What the compile cache did for one process and part. The worst is listed first."""

    LOAD_FAILURE = "load failure"
    DISABLED = "disabled"
    MISS = "miss"
    CANNOT_TELL = "cannot tell"
    HIT = "hit"


@dataclass
class LoggedCompile:
    """What one process logged about one part of the model."""

    process: str
    part: str | None
    line: int
    said: dict[str, str] = field(default_factory=dict)
    """The first line of each kind of message."""
    seconds: dict[str, float] = field(default_factory=dict)
    compiled: dict[str, float] = field(default_factory=dict)
    loaded: dict[str, float] = field(default_factory=dict)
    """Seconds by shape."""
    keys: dict[str, str] = field(default_factory=dict)
    """The hashes that name its "folder" and its "aot" artifact."""
    root: str = ""
    reason: str = ""
    save_error: str = ""
    is_empty: bool = False

    @property
    def is_closed(self) -> bool:
        return "total" in self.seconds

    @property
    def key(self) -> str | None:
        return self.keys.get("folder") or self.keys.get("aot")

    def joined(self, other: "LoggedCompile") -> "LoggedCompile":
        """What two ranks said between them, with the longer of any two times."""

        def longer(mine: dict[str, float], theirs: dict[str, float]) -> dict[str, float]:
            return {name: max(mine.get(name, 0), theirs.get(name, 0)) for name in mine | theirs}

        return replace(
            self,
            said=other.said | self.said,
            seconds=longer(self.seconds, other.seconds),
            compiled=longer(self.compiled, other.compiled),
            loaded=longer(self.loaded, other.loaded),
            keys=other.keys | self.keys,
            reason=self.reason or other.reason,
            save_error=self.save_error or other.save_error,
            is_empty=self.is_empty or other.is_empty,
        )

    def verdict(self, release: tuple[int, ...] | None) -> tuple[Verdict, str]:
        """Whether the cache hit, and the line that says so."""
        said = self.said
        if "load_failure" in said or self.is_empty:
            return Verdict.LOAD_FAILURE, said.get("load_failure") or said["reconstructed"]
        if "disabled" in said:
            return Verdict.DISABLED, said["disabled"]
        if miss := said.get("stored") or said.get("saved") or said.get("not_saved"):
            return Verdict.MISS, miss
        # Around 0.7 a hit is also logged as "Compiling a graph", for the shape that it loaded.
        only_loaded = self.compiled.keys() <= self.loaded.keys()
        if hit := said.get("aot_hit") or (said.get("loaded") if only_loaded else None):
            return Verdict.HIT, hit
        if self.compiled and (self.loaded or not self._hit_would_look_the_same(release)):
            return Verdict.MISS, said["compiled"]
        return Verdict.CANNOT_TELL, said.get("compiled") or list(said.values())[-1]

    def _hit_would_look_the_same(self, release: tuple[int, ...] | None) -> bool:
        if "general shape" in self.said["compiled"]:
            return "folder" in self.said or (release or ()) >= _FIRST_WITH_A_CACHE
        # With AOT off, recent releases leave caching to Inductor, which logs nothing.
        recent = "begins" in self.said or (release or ()) > _LAST_KNOWN_TO_LOG_EVERY_HIT
        return "together" in self.said.get("total", "") or (recent and not self.is_closed)

    def phases(self, is_hit: bool, earlier: float) -> dict[str, float]:
        """Seconds that do not overlap. `earlier` is what this process spent on other parts."""
        building = sum(self.compiled.values())
        parts = {
            "dynamo": self.seconds.get("dynamo", 0),
            "cache_load": sum(self.loaded.values()) + (building if is_hit else 0),
            "inductor": 0 if is_hit else building,
        }
        rest = self.seconds.get("total", 0) - sum(parts.values())
        # The total that "takes" runs on from one part to the next.
        if "takes" in self.said.get("total", "") and rest > earlier - _ROUNDING:
            rest -= earlier
        if rest >= _ROUNDING:
            only_loads = is_hit and not parts["cache_load"]
            parts["cache_load" if only_loads else "compile"] = rest
        return parts


@dataclass
class CompileOutcome:
    compile: LoggedCompile
    part: str
    verdict: Verdict
    evidence: str
    phases: dict[str, float]

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())


@dataclass(eq=False)
class ServerStart:
    compiles: list[LoggedCompile] = field(default_factory=list)
    version: str | None = None
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By where they were logged: "args", "config" or "env"."""
    hashes: dict[str, str] = field(default_factory=dict)
    """Of each group of factors. Only DEBUG logs have them."""
    sizes: dict[str, int] = field(default_factory=dict)
    stages: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    """Seconds by stage and process."""
    moments: list[tuple[float, int, int]] = field(default_factory=list)
    """Each time that the log shows until the server is up, with its first and last line."""
    spans: list[tuple[float, float]] = field(default_factory=list)
    """The times that some line accounts for."""
    deduplicated: set[str] = field(default_factory=set)
    """The kinds of process whose repeated lines Ray has merged."""
    ended: float | None = None
    is_serving: bool = False
    has_own_clock: bool = False
    architecture: str | None = None
    has_state: bool = False
    """Whether the model has recurrent layers."""
    concurrency: float | None = None
    """How many requests of the greatest length fit in the pool."""

    @property
    def release(self) -> tuple[int, ...] | None:
        numbers = (self.version or "").split(".")[:2]
        known = len(numbers) == 2 and all(map(str.isdecimal, numbers))
        # A build from source with no tag calls itself 0.1.dev.
        return tuple(map(int, numbers)) if known and numbers != ["0", "1"] else None

    @property
    def seconds(self) -> float | None:
        if not self.moments or self.ended is None or self.ended < self.moments[0][0]:
            return None
        # A log may begin with the line that reports its first step.
        return self.ended - min([self.moments[0][0], *(begin for begin, _ in self.spans)])

    def outcomes(self) -> list[CompileOutcome]:
        found, spent, counts = [], defaultdict[str, float](float), defaultdict[str, int](int)
        for one in self._whole_compiles():
            verdict, evidence = one.verdict(self.release)
            counts[one.process] += 1
            unnamed = "backbone" if counts[one.process] == 1 else f"part {counts[one.process]}"
            phases = one.phases(verdict == Verdict.HIT, spent[one.process])
            found.append(CompileOutcome(one, one.part or unnamed, verdict, evidence, phases))
            spent[one.process] += found[-1].seconds
        return found

    def phases(self) -> dict[str, float]:
        """Where the time went. Ranks run in parallel, so the slowest stands for them all."""
        longest = defaultdict(float, {name: max(by.values()) for name, by in self.stages.items()})
        compiling: dict[str, float] = defaultdict(float)
        outcomes = self.outcomes()
        for outcome in on_slowest_rank(outcomes, lambda o: o.compile.process, lambda o: o.seconds):
            for name, seconds in outcome.phases.items():
                compiling[name] += seconds
        in_engine = {**compiling, "run": longest["run"], "cuda_graphs": longest["cuda_graphs"]}
        loading = max(longest["model"] - longest["download"], longest["weights"] + longest["build"])
        phases = {"download": longest["download"], "weights": loading, **in_engine}
        phases["engine"] = longest["engine"] - sum(in_engine.values())
        phases = {name: seconds for name, seconds in phases.items() if seconds >= 0.005}
        # Times are logged to the second, so less than that is no evidence of a gap.
        if (unlogged := (self.seconds or 0) - sum(phases.values())) >= 1:
            phases["unlogged"] = unlogged
        return phases

    def silences(self) -> list[tuple[float, int, int]]:
        """Seconds between two lines that no line accounts for, with the lines' numbers."""
        found = []
        for (begin, _, last), (end, first, _) in zip(self.moments, self.moments[1:], strict=False):
            if end - begin > 1 and end <= (self.ended or 0):
                found.append((round(end - begin - self._accounted_for(begin, end), 1), last, first))
        return sorted((silence for silence in found if silence[0] >= 2), reverse=True)

    def _whole_compiles(self) -> list[LoggedCompile]:
        """The compiles, with Ray's workers joined: it prints a repeated line under just one."""
        whole, shared = [], dict[tuple[str, str], LoggedCompile]()
        for one in self.compiles:
            if (kind := kind_of(one.process)) not in self.deduplicated:
                whole.append(one)
                continue
            key = kind, one.part or "backbone"
            named = replace(one, process=f"every {kind}", part=key[1])
            shared[key] = shared[key].joined(one) if key in shared else named
        return whole + list(shared.values())

    def _accounted_for(self, begin: float, end: float) -> float:
        covered = 0.0
        for since, until in sorted(self.spans):
            covered += max(0, min(until, end) - max(since, begin))
            begin = max(begin, until)
        return covered


def kind_of(process: str) -> str:
    """A process's name without its rank, pid and address."""
    return re.sub(r"\d+| (?:pid|rank)=.*", "", process)
