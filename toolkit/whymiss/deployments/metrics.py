"""Reads a saved /metrics page for the hit rate that a server observed and the size of its pool."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Self

import pandas as pd
from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families

from whymiss import credentials, files, prose
from whymiss.analysis import ComparisonAnalysis, DataAnalysis
from whymiss.deployments import server_facts
from whymiss.deployments.startup.causes import PREFIX_CACHING_OFF
from whymiss.deployments.startup.sentences import SGLANG_IS_NOT_MODELLED
from whymiss.errors import WhymissError
from whymiss.findings import Finding, Note, NoteKind, damage_notes
from whymiss.prefix.server_config import ServerFacts

MAX_SAMPLES = 100_000

# Hits and queries. Some releases export two pairs, so only the first that is there counts.
_VLLM_COUNTERS = (
    ("prefix_cache_hits", "prefix_cache_queries"),
    ("gpu_prefix_cache_hits", "gpu_prefix_cache_queries"),
)
_COUNTERS = (*_VLLM_COUNTERS, ("cached_tokens", "prompt_tokens"))
_V0_RATE = "gpu_prefix_cache_hit_rate"
_SGLANG_RATE = "cache_hit_rate"
_CONFIG = "cache_config_info"
_OTHERS = ("num_preemptions", "external_prefix_cache_hits", _V0_RATE, _SGLANG_RATE, _CONFIG)
_CPU_TIER = "kv_offload_config_info"
_SERVER = "(?:(?:ray_)?vllm|sglang)[:_]"
"""Ray Serve exports vLLM's metrics under its own prefix."""
_NAMES = "|".join([*_OTHERS, _CPU_TIER, *(name for pair in _COUNTERS for name in pair)])
_WANTED = re.compile(rf"\s*{_SERVER}({_NAMES})(_total|_created)?(?:[{{ \t]|$)")
_ANY_METRIC = re.compile(rf"^\s*(?:# (?:HELP|TYPE) )?{_SERVER}\w+(?:\{{\w+=| [\w.+-]+)", re.M)
_SPLITS_A_COUNT = {"cache_source", "is_streaming"}
_VALUE = re.compile(r"[}\w] +(?P<digits>\d+)(?P<fraction>\.\d*)?(?P<exponent>e.*)?\s*$")
_SEVERAL_PAGES = "This file holds more than one page. These figures are the last's."
_NO_CAUSES = Note(
    "Metrics cannot say why a token missed. Replay the requests to see that.", NoteKind.NO_CAUSES
)
_COLUMNS = ["engine", "hits", "queries", "hit_rate"]


class _Page(Struct):
    """Holds what was read from a page. It is the saved format: add fields, never rename one."""

    values: dict[str, dict[str, float]] = {}
    """By metric and engine."""
    created: dict[str, float] = {}
    configs: list[dict[str, str]] = []
    notes: list[Note] = []
    is_sglang: bool = False
    lines: dict[str, int] = {}
    """The first line of each metric."""
    offload_blocks: int | None = None

    def gauges(self) -> list[float]:
        """List the hit rates that the server computed itself."""
        return [*(self.values.get(_V0_RATE) or self.values.get(_SGLANG_RATE, {})).values()]

    def counts(self) -> dict[str, tuple[float, float]]:
        for hits, queries in _COUNTERS:
            if hits in self.values and self.values.get(queries):
                by_engine = self.values[queries].items()
                return {name: (self.values[hits].get(name, 0), asked) for name, asked in by_engine}
        return {}

    def total(self, metric: str) -> int:
        return round(sum(self.values.get(metric, {}).values()))


def recognises(source: files.Source) -> bool:
    is_a_log = re.search(r"\bINFO \d\d-\d\d ", source.head)
    return _ANY_METRIC.search(source.head) is not None and not is_a_log


def read(source: files.Source) -> "MetricsAnalysis":
    page, samples = _Page(), dict[tuple[str, str, tuple[tuple[str, str], ...]], float]()
    for number, line, wanted in _whole_samples(source):
        labels, value = _sample(line, source, number)
        key = (wanted[1], wanted[2] or "", tuple(sorted(labels.items())))
        if key in samples and not page.notes:
            page.notes.append(Note(_SEVERAL_PAGES))
        samples[key] = value
        page.is_sglang |= line.lstrip().startswith("sglang")
        page.lines.setdefault(wanted[1], number)
        if len(samples) > MAX_SAMPLES:
            raise WhymissError.at(source, number, f"passes the limit of {MAX_SAMPLES:,} samples.")
    for (metric, suffix, pairs), value in samples.items():
        engine = ", ".join(f"{name}={text}" for name, text in pairs if name not in _SPLITS_A_COUNT)
        if metric == _CONFIG:
            page.configs.append(dict(pairs))
        elif metric == _CPU_TIER:
            factors = (
                dict(pairs).get(name, "") for name in ("cpu_num_chunks", "cpu_blocks_per_chunk")
            )
            page.offload_blocks = math.prod(
                int(n) if re.fullmatch("[0-9]{1,9}", n) else 0 for n in factors
            )
        elif suffix == "_created":
            page.created[engine] = min(value, page.created.get(engine, value))
        else:
            by_engine = page.values.setdefault(metric, defaultdict(float))
            by_engine[engine] += value
    _leave_out_half_pairs(page, source)
    page.notes[:0] = damage_notes(source.damage)
    if not (page.counts() or page.configs or page.gauges()):
        if source.damage:
            raise WhymissError(f"{source.damage[0]} No hit rate is left in it.")
        cause = "has no prefix-cache metric. Was the server started with --disable-log-stats?"
        if re.search(r"^(?:# \w+ )?sglang[:_]", source.head, re.M):
            cause = "has neither sglang:cache_hit_rate nor sglang:cached_tokens_total."
        raise WhymissError.at(source, None, cause)
    if any(hits > queries for hits, queries in page.counts().values()):
        raise WhymissError.at(source, None, "counts more hits than queries, so it is damaged.")
    return MetricsAnalysis(page)


def _whole_samples(source: files.Source) -> Iterator[tuple[int, str, re.Match[str]]]:
    """Yield the lines of the wanted metrics, except a last one that was cut short."""
    held, earlier, last = None, "", 0
    for last, line in source.lines():
        if wanted := _WANTED.match(line):
            if held:
                yield held
                earlier = held[1]
            held = last, line, wanted
    if held and held[0] == last and _is_cut(held[1], earlier, is_open=source.open_line == last):
        source.note_cut(last, "this line")
    elif held:
        yield held


def _is_cut(line: str, earlier: str, is_open: bool) -> bool:
    """Tell whether the last sample lost part of its number, judging by the sample before it."""
    value, before = _VALUE.search(line), _VALUE.search(earlier)
    if value is None:
        return is_open
    if value["exponent"]:
        return is_open and not re.fullmatch(r"e[+-]\d\d\s*", value["exponent"])
    if "_total" not in line or before is None:
        return False
    if before["exponent"] and len(value["digits"]) == 1 and is_open and value["digits"] != "0":
        return True  # The start of 3.05e+06.
    # A server writes 848.0. Only a page that was typed has bare integers throughout.
    is_typed = not (before["fraction"] or before["exponent"])
    has_a_timestamp = len(value["digits"]) == 13
    return value["fraction"] != ".0" and not (is_typed or has_a_timestamp)


def _leave_out_half_pairs(page: _Page, source: files.Source) -> None:
    """Drop an engine that has only its hits or only its queries, which would read as a rate."""
    # SGLang's pair is exempt: it exports no cached tokens until there are some.
    for pair in _VLLM_COUNTERS:
        hits, queries = (page.values.get(metric, {}) for metric in pair)
        if halves := hits.keys() ^ queries.keys():
            engines = prose.count(len(halves), "engine")
            source.damage.append(
                f"{source}: left out {engines} with only one of {' and '.join(pair)}."
            )
        for engine in halves:
            hits.pop(engine, None)
            queries.pop(engine, None)


def _sample(line: str, source: files.Source, number: int) -> tuple[dict[str, str], float]:
    try:
        (family,) = text_string_to_metric_families(line)
        (sample,) = family.samples
        value = float(sample.value)
    except (ValueError, IndexError, KeyError, OverflowError):
        raise WhymissError.at(
            source, number, "is not a sample in Prometheus's text format."
        ) from None
    if not (math.isfinite(value) and 0 <= value < 1e30):
        raise WhymissError.at(source, number, f"{value} is not a count.")
    return credentials.hidden(sample.labels), value


class MetricsAnalysis(DataAnalysis[_Page]):
    """Reports a server's hit rate and pool size from one metrics page."""

    kind = "metrics"
    noun = "metrics page"
    data_type = _Page

    def __init__(self, page: _Page) -> None:
        super().__init__(page)
        self.engines = _table(page.counts())
        self.block_size = self._configured("block_size")

    @property
    def hit_rate(self) -> float | None:
        gauges = self.data.gauges()
        if gauges and self.engines.empty:
            return sum(gauges) / len(gauges)
        return _rate(self.engines)

    @property
    def num_blocks(self) -> int | None:
        blocks = self._configured("num_gpu_blocks")
        engines = {config.get("engine") for config in self.data.configs}
        return blocks and blocks // len(engines)

    @property
    def findings(self) -> list[Finding]:
        if all(config.get("enable_prefix_caching") != "False" for config in self.data.configs):
            return []
        return [replace(PREFIX_CACHING_OFF, cost=self.data.total("prompt_tokens"))]

    def notes(self) -> list[Note]:
        notes = []
        if preempted := self.data.total("num_preemptions"):
            notes.append(f"The pool ran out of room: {prose.count(preempted, 'preemption')}.")
        if external := self.data.total("external_prefix_cache_hits"):
            notes.append(f"A KV connector served {prose.count(external, 'more token')}.")
        exported = self.data.values
        if "gpu_prefix_cache_hits" in exported and "prefix_cache_hits" not in exported:
            notes.append("Some releases with these metric names counted blocks, not tokens.")
        if _SGLANG_RATE in exported and self.engines.empty:
            notes.append("sglang:cache_hit_rate is a gauge of the latest batch, not of all so far.")
        limit = Note(SGLANG_IS_NOT_MODELLED) if self.data.is_sglang else _NO_CAUSES
        return [*self.data.notes, *map(Note, notes), limit]

    def headline(self) -> str:
        if len(self.engines):
            rate = _describe(self.engines, "since the server started")
        elif self.hit_rate is None:
            rate = "This page gives no hit rate."
        else:
            server = "SGLang" if self.data.is_sglang else "The server"
            rate = f"{server} reports a hit rate of {self.hit_rate:.1%}."
        if not (self.block_size and self.num_blocks):
            return rate
        return f"{rate} Each pool has {self.num_blocks:,} blocks of {self.block_size:,} tokens."

    def tables(self) -> Mapping[str, pd.DataFrame]:
        return {"engines": self.engines}

    def diff(self, after: Self) -> "MetricsChangeAnalysis":
        old, new = self.data.counts(), after.data.counts()
        if not (old and new):
            raise WhymissError("diff needs pages that count prefix-cache queries and hits.")
        counts, notes = {}, []
        for engine, (hits, queries) in new.items():
            began, begins = self.data.created.get(engine), after.data.created.get(engine)
            old_hits, old_queries = old.get(engine, (0, 0))
            fell = (
                hits < old_hits or queries < old_queries or hits - old_hits > queries - old_queries
            )
            if began and begins and (begins < began or (begins == began and fell)):
                raise WhymissError("The second page is the older one. Swap them.")
            if fell or (began and begins and begins > began):
                notes = ["The server restarted between the pages, so this counts from its restart."]
                old_hits = old_queries = 0
            counts[engine] = (hits - old_hits, queries - old_queries)
        if not old.keys() & new.keys():
            notes.append("The pages share no engine, so this counts all of the second.")
        return MetricsChangeAnalysis((self, after), _table(counts), notes)

    def server_facts(self) -> ServerFacts:
        if self.data.is_sglang:
            return server_facts.from_sglang(self.hit_rate)
        sizes = {"block_size": self.block_size, "num_blocks": self.num_blocks}
        sizes["offload_blocks"] = self.data.offload_blocks
        facts = server_facts.from_metrics(self.data.configs, sizes)
        facts.hit_rate = self.hit_rate
        return facts

    @property
    def config_line(self) -> int | None:
        return self.data.lines.get(_CONFIG)

    @property
    def recency(self) -> tuple[float, int]:
        """A key that sorts a later process after an earlier, and one process's pages by time."""
        return min(self.data.created.values(), default=0), int(self.engines["queries"].sum())

    @property
    def model_names(self) -> list[str]:
        engines = (engine for by_engine in self.data.values.values() for engine in by_engine)
        return sorted({name for one in engines for name in re.findall(r"model_name=([^,]+)", one)})

    def _configured(self, label: str) -> int | None:
        values = [config.get(label, "") for config in self.data.configs]
        sizes = [int(value) for value in values if re.fullmatch(r"[1-9]\d{0,15}", value)]
        return min(sizes, default=None)


class MetricsChangeAnalysis(ComparisonAnalysis):
    """Reports what a server did between two metrics pages."""

    kind = "metrics_change"

    def __init__(
        self, pages: tuple[MetricsAnalysis, MetricsAnalysis], table: pd.DataFrame, notes: list[str]
    ) -> None:
        headline = _describe(table, "between the two pages")
        super().__init__(pages, headline, pages[1].findings, table, map(Note, notes))
        self.hit_rate = _rate(table)


def _table(counts: Mapping[str, tuple[float, float]]) -> pd.DataFrame:
    rows = [
        (engine, round(hits), round(queries), hits / queries if queries else None)
        for engine, (hits, queries) in counts.items()
    ]
    return pd.DataFrame(rows, columns=_COLUMNS)


def _rate(table: pd.DataFrame) -> float | None:
    queries = table["queries"].sum()
    return float(table["hits"].sum() / queries) if queries else None


def _describe(table: pd.DataFrame, period: str) -> str:
    if (rate := _rate(table)) is None:
        return f"No prompt token was looked up {period}."
    hits, queries = table["hits"].sum(), table["queries"].sum()
    return f"The hit rate is {rate:.1%}: {hits:,} of {queries:,} tokens looked up {period}."
