"""Writes the sentences about a start: how it ended, where its time went and how it serves."""

from collections.abc import Callable, Iterator, Sequence

from whymiss import prose
from whymiss.deployments.startup.model import LogGap, ServerStart, Verdict
from whymiss.prefix.server_config import ServerFacts
from whymiss.sensitive import Sensitive, fill

PHASE_WORDS = {
    "download": "downloading weights",
    "weights": "loading the model",
    "dynamo": "Dynamo tracing",
    "cache_load": "loading from the cache",
    "inductor": "Inductor",
    "compile": "the rest of torch.compile",
    "run": "the warm-up run",
    "kernels": "warming up JIT kernels",
    "cuda_graphs": "capturing CUDA graphs",
    "engine": "the rest of the engine's start",
    "media": "the multi-modal warm-up",
    "unlogged": "time that no line accounts for",
}
SGLANG_IS_NOT_MODELLED = (
    "whymiss does not model SGLang's cache, so it gives SGLang's own hit rate and no cause."
)

LineNamer = Callable[[int], str]
"""Names a line of the log."""

_COMPILING = ("dynamo", "cache_load", "inductor", "compile")
_NO_CACHE_SAVES = ("dynamo", "cuda_graphs")
_NOTICEABLE_SECONDS = 2
_NOTICEABLE_SHARE = 0.05


def name_line(line: int) -> str:
    return f"line {line:,}"


def describe_failure(start: ServerStart, name: str, place: LineNamer) -> Iterator[str]:
    """Say why a start never came up, calling it `name`. Yield nothing if it did."""
    if start.came_up is not False:
        return
    if start.error:
        line, text = start.error
        yield fill(
            "{} never came up: {} raises {}", name, place(line), Sensitive(text, "an error.")
        )
    else:
        last = f"with no error, after {place(start.moments[-1][2])}" if start.moments else "early"
        yield f"{name} never came up: its log ends {last}. It was killed, or the log is cut short."


def describe_time(start: ServerStart, place: LineNamer) -> Iterator[str]:
    spent = start.phases()
    largest = sorted(spent, key=lambda name: -spent[name])[:3]
    if parts := [f"{PHASE_WORDS[name]} ({prose.seconds(spent[name])})" for name in largest]:
        whole = f"Of {start.seconds:,.0f} s" if start.seconds else "Of the time logged"
        yield f"{whole}, the most went to {prose.listing(parts)}."
    if stall := start.stall():
        yield describe_gap(start, stall, place) + "."
    repeated = [PHASE_WORDS[name] for name in _NO_CACHE_SAVES if name in spent]
    if start.verdict == Verdict.HIT and repeated:
        yield f"A hit here does not spare {' or '.join(repeated)}."


def describe_duration(start: ServerStart, name: str, place: LineNamer) -> Iterator[str]:
    """Say how long a start took, and which one thing took longest."""
    if not (start.seconds and (spent := start.phases())):
        return
    longest, stall = max(spent, key=lambda phase: spent[phase]), start.stall()
    took = f"{name} took {start.seconds:,.0f} s"
    if stall and stall.seconds >= spent[longest] / 2:
        yield f"{took}, of which " + describe_gap(start, stall, place) + "."
    else:
        yield f"{took}, of which {prose.seconds(spent[longest])} went to {PHASE_WORDS[longest]}."


def describe_gap(start: ServerStart, gap: LogGap, place: LineNamer) -> str:
    passed, where = f"{gap.seconds:,.0f} s passed after", place(gap.after_line)
    if not (words := start.before_pauses.get(gap.after_line)):
        return f"{passed} {where}"
    return f"{passed} " + Sensitive(f'"{words.rstrip(".")}" ({where})', where)


def describe_time_change(before: ServerStart, after: ServerStart, than: str = "") -> Iterator[str]:
    """Say which phases made the later start longer or shorter. `than` names the earlier."""
    if before.seconds is None or after.seconds is None:
        return
    growth = after.seconds - before.seconds
    least = max(_NOTICEABLE_SECONDS, _NOTICEABLE_SHARE * min(before.seconds, after.seconds))
    if abs(growth) < least:
        return
    old, new = _steps(before), _steps(after)
    changes = {name: new.get(name, 0) - old.get(name, 0) for name in old | new}
    sign = 1 if growth > 0 else -1
    largest = sorted(changes, key=lambda name: -sign * changes[name])[:3]
    # The largest that went the other way is why the others add up to more.
    offset = min(changes, key=lambda name: sign * changes[name])
    parts = [
        f"{name} ({changes[name]:+,.0f} s)"
        for name in dict.fromkeys([*largest, offset])
        if abs(changes[name]) >= max(1, _NOTICEABLE_SHARE * abs(growth))
    ]
    change = f"{abs(growth):,.0f} s {'longer' if growth > 0 else 'less'}"
    yield f"It took {change}{than}" + (f": {prose.listing(parts)}." if parts else ".")


def _steps(start: ServerStart) -> dict[str, float]:
    """Sum a start's seconds by phase name, counting all of torch.compile as one."""
    spent = start.phases()
    steps = {PHASE_WORDS[name]: took for name, took in spent.items() if name not in _COMPILING}
    return steps | {"torch.compile": sum(spent.get(name, 0) for name in _COMPILING)}


def caveats(start: ServerStart) -> Iterator[str]:
    if start.deduplicated:
        yield "Ray merged repeated lines. Set RAY_DEDUP_LOGS=0 to see every rank's."
    if len({one.process for one in start.compiles}) > 1:
        yield "Ranks run in parallel, so each time is the slowest rank's, not a sum."
    if start.is_sglang:
        yield SGLANG_IS_NOT_MODELLED
    elif start.seconds is None:
        yield "The lines have no times, so time that none accounts for is unknown."


def describe_serving(
    start: ServerStart, facts: ServerFacts, rates: Sequence[str] = ()
) -> Iterator[str]:
    """Say how a server caches. `rates` describes its lines of statistics, if those were read."""
    if start.prefix_cache_switch:
        yield "Prefix caching is off."
    elif start.prompt_tokens:
        yield (
            f"SGLang's hit rate is {start.prefix_hit_rate:.1%}: its prefill batches found "
            f"{start.cached_tokens:,} of {start.prompt_tokens:,} prompt tokens in the cache."
        )
    elif rates:
        yield from rates
    elif start.hit_rate is not None:
        yield f"The last prefix-cache hit rate that it logged is {start.hit_rate:.1%}."
    if facts.shows_a_hybrid:
        layers = "recurrent state" if facts.has_state else "sliding windows or recurrent state"
        size = start.sizes.get("block_size")
        blocks = f", and its blocks hold {size:,} tokens" if size else ""
        yield f"The model is hybrid: it has {layers}{blocks}."
