"""Holds one server start as plain data: what each process compiled, and how long each step took."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple

from whymiss.deployments.startup import settings
from whymiss.findings import on_slowest_rank
from whymiss.prefix.cache.rules import parse_release

ANY_SHAPE = "any"
CACHES_PREFIXES = "enable_prefix_caching"
SHORTEST_GAP = 2

_ROUNDING = 0.1
_SHORTEST_STALL = 10
_SHARE_OF_A_STALL = 0.1
_FIRST_WITH_A_CACHE = (0, 7)
_LAST_KNOWN_TO_LOG_EVERY_HIT = (0, 27)


class Verdict(StrEnum):
    """Says what the compile cache did for one process and part. The worst is listed first."""

    LOAD_FAILURE = "load failure"
    DISABLED = "disabled"
    MISS = "miss"
    CANNOT_TELL = "cannot tell"
    HIT = "hit"


@dataclass
class LoggedCompile:
    """Holds what one process logged about compiling one part of the model."""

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
    lines: dict[str, int] = field(default_factory=dict)
    """The numbers of the lines in `said`."""
    span: tuple[float, float] | None = None
    """The times of its first and last message."""

    @property
    def is_closed(self) -> bool:
        return "total" in self.seconds

    @property
    def key(self) -> str | None:
        return self.keys.get("folder") or self.keys.get("aot")

    def joined(self, other: "LoggedCompile") -> "LoggedCompile":
        """Merge two ranks' messages, keeping the longer of any two times."""

        def longer(own: dict[str, float], others: dict[str, float]) -> dict[str, float]:
            return {name: max(own.get(name, 0), others.get(name, 0)) for name in own | others}

        return replace(
            self,
            said=other.said | self.said,
            lines=other.lines | self.lines,
            seconds=longer(self.seconds, other.seconds),
            compiled=longer(self.compiled, other.compiled),
            loaded=longer(self.loaded, other.loaded),
            keys=other.keys | self.keys,
            reason=self.reason or other.reason,
            save_error=self.save_error or other.save_error,
            is_empty=self.is_empty or other.is_empty,
        )

    def verdict(self, release: tuple[int, ...] | None) -> tuple[Verdict, str]:
        """Decide whether the cache hit, and return the message that shows it."""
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
        """Split the compile's seconds by phase. `earlier` is the time spent on other parts."""
        building = sum(self.compiled.values())
        parts = {
            "dynamo": self.seconds.get("dynamo", 0),
            "cache_load": sum(self.loaded.values()) + (building if is_hit else 0),
            "inductor": 0 if is_hit else building,
        }
        rest = self.seconds.get("total", 0) - sum(parts.values())
        # A total worded with "takes" is cumulative over the parts.
        if "takes" in self.said.get("total", "") and rest > earlier - _ROUNDING:
            rest -= earlier
        if rest >= _ROUNDING:
            only_loads = is_hit and not parts["cache_load"]
            parts["cache_load" if only_loads else "compile"] = rest
        return parts


@dataclass
class CompileOutcome:
    """Pairs a logged compile with its verdict and its seconds by phase."""

    compile: LoggedCompile
    part: str
    verdict: Verdict
    evidence: str
    phases: dict[str, float]

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())

    @property
    def line(self) -> int:
        """The line number of the message that supports the verdict."""
        kinds = (kind for kind, text in self.compile.said.items() if text == self.evidence)
        return self.compile.lines.get(next(kinds, ""), self.compile.line)


class LogGap(NamedTuple):
    """Measures time between two log lines that no message accounts for."""

    seconds: float
    after_line: int
    before_line: int


@dataclass(eq=False)
class ServerStart:
    """Holds everything that the log says about one start of a server."""

    compiles: list[LoggedCompile] = field(default_factory=list)
    version: str | None = None
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By where they were logged: "args", "config" or "env"."""
    hashes: dict[str, str] = field(default_factory=dict)
    """The hash of each group of key factors. Only DEBUG logs have them."""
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
    container: str = ""
    year: int | None = None
    lines: dict[str, int] = field(default_factory=dict)
    """The first line of each kind of message."""
    engine_spans: list[tuple[float, float]] = field(default_factory=list)
    """The times that "init engine" covers. It wraps other steps, so it explains no gap."""
    before_pauses: dict[int, str] = field(default_factory=dict)
    """The messages that a pause followed, by line."""
    error: tuple[int, str] | None = None
    """The first exception after the last step, with its line."""
    hit_rate: float | None = None
    """The last prefix-cache hit rate that vLLM logged."""
    is_sglang: bool = False
    cached_tokens: int = 0
    prompt_tokens: int = 0
    """Summed, like `cached_tokens`, over SGLang's prefill batches."""
    group_sizes: list[int] = field(default_factory=list)
    """The block size of each KV cache group."""
    pool_gib: float | None = None
    """The pool's memory on one GPU."""
    is_synchronous: bool = False
    """Whether a line says that async scheduling is off."""

    @property
    def line(self) -> int:
        return min([*self.lines.values(), *(one.line for one in self.compiles)], default=1)

    @property
    def came_up(self) -> bool | None:
        """Whether it began to serve. None for an excerpt that shows neither end of a start."""
        # An engine inside a script has no banner, and no API server to wait for.
        if self.is_serving or ("engine" in self.stages and "banner" not in self.lines):
            return True
        return False if self.version or self.settings.get("args") or self.error else None

    @property
    def effective_settings(self) -> dict[str, Any]:
        return settings.merged(self.settings)

    @property
    def model(self) -> str | None:
        name = self.effective_settings.get("model")
        return name if isinstance(name, str) else None

    @property
    def model_names(self) -> list[str]:
        """What a request may call its model."""
        served = self.effective_settings.get("served_model_name")
        names = [self.model, *(served if isinstance(served, list) else [served])]
        return [name for name in names if isinstance(name, str)]

    @property
    def prefix_cache_switch(self) -> str | None:
        """The setting that turned prefix caching off, if one did."""
        name, off = ("disable_radix_cache", True) if self.is_sglang else (CACHES_PREFIXES, False)
        return name if self.effective_settings.get(name) is off else None

    @property
    def prefix_hit_rate(self) -> float | None:
        return self.cached_tokens / self.prompt_tokens if self.prompt_tokens else self.hit_rate

    @property
    def release(self) -> tuple[int, ...] | None:
        return parse_release(self.version or "")

    @property
    def seconds(self) -> float | None:
        if not self.moments or self.ended is None or self.ended < self.moments[0][0]:
            return None
        # A log may begin with the line that reports its first step.
        begins = (begin for begin, _ in [*self.spans, *self.engine_spans])
        return self.ended - min([self.moments[0][0], *begins])

    @property
    def verdict(self) -> Verdict | None:
        """The worst of any process and part."""
        seen = {outcome.verdict for outcome in self.outcomes()}
        return next((verdict for verdict in Verdict if verdict in seen), None)

    def line_of_setting(self, name: str) -> int:
        kinds = (kind for kind in ("config", "args") if name in self.settings.get(kind, {}))
        return self.lines.get(next(kinds, ""), self.line)

    def keys(self, kind: str) -> set[str]:
        """Return the hashes that name its "folder" or its "aot" artifacts."""
        return {one.keys[kind] for one in self.compiles if kind in one.keys}

    def outcomes(self) -> list[CompileOutcome]:
        found, spent, counts = [], defaultdict[str, float](float), defaultdict[str, int](int)
        for one in self._merged_compiles():
            verdict, evidence = one.verdict(self.release)
            counts[one.process] += 1
            unnamed = "backbone" if counts[one.process] == 1 else f"part {counts[one.process]}"
            phases = one.phases(verdict == Verdict.HIT, spent[one.process])
            found.append(CompileOutcome(one, one.part or unnamed, verdict, evidence, phases))
            spent[one.process] += found[-1].seconds
        return found

    def phases(self) -> dict[str, float]:
        """Split the start's seconds by phase. Ranks run in parallel, so the slowest counts."""
        longest = defaultdict(float, {name: max(by.values()) for name, by in self.stages.items()})
        compiling: dict[str, float] = defaultdict(float)
        outcomes = self.outcomes()
        for outcome in on_slowest_rank(outcomes, lambda o: o.compile.process, lambda o: o.seconds):
            for name, seconds in outcome.phases.items():
                compiling[name] += seconds
        in_engine = {**compiling, "run": longest["run"], "kernels": longest["kernels"]}
        in_engine["cuda_graphs"] = longest["cuda_graphs"] + longest["encoder_graphs"]
        loading = max(longest["model"] - longest["download"], longest["weights"] + longest["build"])
        phases = {"download": longest["download"], "weights": loading, **in_engine}
        phases["engine"] = longest["engine"] - sum(in_engine.values())
        phases["media"] = longest["media"]
        phases = {name: seconds for name, seconds in phases.items() if seconds >= 0.005}
        # Times are logged to the second, so less than that is no evidence of a gap.
        if (unlogged := (self.seconds or 0) - sum(phases.values())) >= 1:
            phases["unlogged"] = unlogged
        return phases

    def gaps(self) -> list[LogGap]:
        """List the gaps between lines that no message accounts for, longest first."""
        found = []
        for (begin, _, last), (end, first, _) in zip(self.moments, self.moments[1:], strict=False):
            if end - begin > 1 and end <= (self.ended or 0):
                covered = self._accounted_for(begin, end)
                # A second is within the rounding of the two times.
                found.append(LogGap(round(end - begin - covered * (covered > 1), 1), last, first))
        return sorted((one for one in found if one.seconds >= SHORTEST_GAP), reverse=True)

    def stall(self) -> LogGap | None:
        """Return the longest gap, if it is a large part of the start."""
        least = max(_SHORTEST_STALL, _SHARE_OF_A_STALL * (self.seconds or 0))
        return next((one for one in self.gaps()[:1] if one.seconds >= least), None)

    def _merged_compiles(self) -> list[LoggedCompile]:
        """Merge the compiles of Ray's workers, since Ray prints a repeated line once."""
        whole, shared = [], dict[tuple[str, str], LoggedCompile]()
        for one in self.compiles:
            if (kind := process_kind(one.process)) not in self.deduplicated:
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


def process_kind(process: str) -> str:
    """Strip the rank, pid and address from a process's name."""
    return re.sub(r"\d+| (?:pid|rank)=.*", "", process)
