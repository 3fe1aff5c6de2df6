"""Summarise a recording in a sentence or two, and note where its ranks disagree."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from whymiss import prose
from whymiss.compiles import names
from whymiss.compiles.model import AHEAD_OF_TIME, CacheResult, Call, Compile, ServedBy, Trace
from whymiss.compiles.phases import PHASES
from whymiss.findings import on_slowest_rank

_HOW_TO_START_COLD = (
    "To start afresh, call torch.compiler.reset() first. For a cold disk cache too, use a new "
    "process with a new TORCHINDUCTOR_CACHE_DIR, as wm.sweep does."
)
_PLURALS = {"hit": ("hit", "hits"), "miss": ("miss", "misses"), "bypass": ("bypass", "bypasses")}
_SERVED: dict[ServedBy, str] = {
    "compile": "compiled",
    "disk": "loaded from disk",
    "memory": "ran from memory",
    "eager": "ran eagerly",
    "error": "raised",
}


def describe_run(trace: Trace) -> str:
    if not trace.compiles:
        return _describe_no_compiles(trace)
    return " ".join(
        filter(None, [_describe_compiles(trace.compiles), _describe_calls(trace.calls)])
    )


def describe_comparison(before: Trace, after: Trace) -> str:
    was, now = (_elapsed(trace.compiles) for trace in (before, after))
    times = f"Compiling took {prose.seconds(was)} before and {prose.seconds(now)} after."
    return f"{describe_run(after)} {times}" if was and now else describe_run(after)


def describe_processes(trace: Trace) -> Iterator[str]:
    """Yield notes on a trace of several processes, such as the compiles that ranks disagree on."""
    by_id: defaultdict[str, dict[int, list[Compile]]] = defaultdict(dict)
    for compiled in trace.compiles:
        if compiled.rank is not None:
            by_id[compiled.id].setdefault(compiled.rank, []).append(compiled)
    ranks = sorted({rank for by_rank in by_id.values() for rank in by_rank})
    processes = {(compiled.rank, compiled.process) for compiled in trace.compiles}
    if len(processes) > max(len(ranks), 1):
        yield f"This trace holds {len(processes)} processes. Each has its own compile ids."
    disagreements = [
        f"Ranks disagree on compile {compile_id}: {summaries}."
        for compile_id, by_rank in by_id.items()
        if (summaries := _describe_disagreement(ranks, by_rank))
    ]
    yield from disagreements[:20]
    if disagreements[20:]:
        yield f"They disagree on {prose.count(len(disagreements) - 20, 'more compile')}."
    if len(ranks) > 1 and not disagreements:
        yield f"All {len(ranks)} ranks agree on what they compiled and on each cache result."


def _describe_disagreement(ranks: list[int], by_rank: dict[int, list[Compile]]) -> str:
    summaries = {rank: [_summarize_compile(one) for one in by_rank.get(rank, [])] for rank in ranks}
    ranks_by_summary: defaultdict[str, list[int]] = defaultdict(list)
    for rank, own in summaries.items():
        ranks_by_summary[", then ".join(own) or "never compiled it"].append(rank)
    if len(ranks_by_summary) < 2:
        return ""
    return "; ".join(
        f"{'ranks' if len(members) > 1 else 'rank'} {prose.listing(members)}: {summary}"
        for summary, members in ranks_by_summary.items()
    )


def _summarize_compile(compiled: Compile) -> str:
    shapes = " ".join(str(list(t.shape)) for t in compiled.inputs[:200] if not t.is_weight)
    results = f"AOTAutograd {compiled.aot_cache}, FX {compiled.fx_cache}".replace("None", "unused")
    outcome = results if compiled.lookups else compiled.outcome.replace("miss", "compiled")
    return f"{names.function_name(compiled)} {prose.shorten(shapes, 60)} ({outcome})"


def _describe_no_compiles(trace: Trace) -> str:
    if not trace.live:
        return "This trace holds no compile."
    if not trace.calls:
        return (
            "Nothing compiled here, and no compiled function was called. torch.compile does its "
            "work at the first call, so make that call inside the block."
        )
    if any(call.served_by == "memory" for call in trace.calls):
        why = "An earlier compile is still in memory, as when a cell is run twice."
        return f"Nothing compiled here. {_describe_calls(trace.calls)} {why} {_HOW_TO_START_COLD}"
    return f"Nothing compiled here. {_describe_calls(trace.calls)}"


def _describe_compiles(compiles: list[Compile]) -> str:
    seconds = _elapsed(compiles)
    ranks = {compiled.rank for compiled in compiles}
    took = f" took {prose.seconds(seconds)}" + (" on the slowest rank" if len(ranks) > 1 else "")
    results = {lookup.result for compiled in compiles for lookup in compiled.lookups}
    if results == {"hit"} and all(one.lookups for one in compiles if one.graph):
        rebuilt = any(compiled.rebuilt_kernels for compiled in compiles)
        verdict = (
            "Every graph came from the disk cache, but its C++ was built again."
            if rebuilt
            else "No miss: every graph came from the disk cache."
        )
        if not rebuilt and (again := sum(bool(one.failed_guards) for one in compiles)):
            recompiles = prose.count(again, "recompile")
            verdict = f"Every graph came from the disk cache, with {recompiles} among them."
        return f"{verdict} {_describe_phases(compiles)}"
    on_disk = _describe_results("AOTAutograd", [one.aot_cache for one in compiles])
    on_disk += _describe_results("FX graph", [one.fx_cache for one in compiles])
    if not seconds:
        return f"This log shows {prose.count(len(compiles), 'compile')}, and no times."
    may_have_one = any(one.graph or one.lookups or one.unfinished or one.limit for one in compiles)
    no_graph = "" if may_have_one or compiles[0].id == AHEAD_OF_TIME else ", and made no graph"
    made = [one for one in compiles if not one.limit]
    return f"{prose.count(len(made or compiles), 'compile')}{took}{no_graph}.{on_disk}"


def _describe_results(cache: str, results: list[CacheResult | None]) -> str:
    counts = Counter(result for result in results if result)
    words = (prose.count(count, *_PLURALS[result]) for result, count in counts.items())
    return f" {cache} cache: {prose.listing(words)}." if counts else ""


def _describe_phases(compiles: list[Compile]) -> str:
    slowest = _slowest_rank(compiles)
    spent = {phase: sum(one.phases.get(phase, 0) for one in slowest) for phase in PHASES}
    total = sum(spent.values())
    largest = sorted(spent, key=spent.__getitem__, reverse=True)
    parts = [f"{PHASES[p]} {prose.seconds(spent[p])}" for p in largest if spent[p] > total / 50]
    return (
        f"It still took {prose.seconds(total)}: {', '.join(parts)}. The disk caches do not store "
        "Dynamo's tracing, which runs again in every process."
    )


def _describe_calls(calls: list[Call]) -> str:
    served = Counter(call.served_by for call in calls)
    parts = [f"{served[way]:,} {words}" for way, words in _SERVED.items() if served[way]]
    return f"Of {prose.count(len(calls), 'call')}, {prose.listing(parts)}." if calls else ""


def _elapsed(compiles: list[Compile]) -> float:
    return sum(one.seconds for one in _slowest_rank(compiles))


def _slowest_rank(compiles: list[Compile]) -> list[Compile]:
    return on_slowest_rank(compiles, lambda one: one.rank, lambda one: one.seconds)
