"""Reads the statistics that a running server logs, and finds where its hit rate fell."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd

from whymiss import prose

COLUMNS = ["time", "engine", "hit_rate", "external_hit_rate", "kv_usage", "running", "waiting"]
WINDOW = "vLLM's hit rate is over its last 1,000 requests, so it trails a change in traffic."

_FIELDS = {
    "hit_rate": r"Prefix cache hit rate: (?:GPU: )?",
    "external_hit_rate": "External prefix cache hit rate: ",
    "kv_usage": "KV cache usage: ",
    "running": "Running: ",
    "waiting": "(?:Waiting|Pending): ",
    "preemptions": "Preemptions: ",
}
_PATTERNS = [
    re.compile(words.replace(" ", r"\s+") + r"(\d{1,9}(?:\.\d{1,9})?)(%|(?=[\s,]))")
    for words in _FIELDS.values()
]
_SHARES = {
    "kv_usage": "KV cache usage",
    "external_hit_rate": "the external hit rate",
}
_COUNTS = {
    "running": "running requests",
    "waiting": "waiting requests",
    "preemptions": "preemptions in an interval",
}
_FALL = 0.1
"""A share has moved if it changed by this much, and a count if it doubled or halved."""
_SMOOTHED_LINES = 3
_LINES_BEFORE, _LINES_OF_LEAD = 36, 12
"""The rate trails, so what moved with it may have begun some lines earlier."""
_EDGE = 0.1
"""A fall begins and ends this share of its depth from its top and its bottom."""


class Statistics(NamedTuple):
    """Holds one line of statistics. It is saved: add fields, never reorder them."""

    time: float | None
    start: int
    """How many starts came before it. Each begins its rates anew."""
    container: str
    engine: int
    hit_rate: float | None
    external_hit_rate: float | None
    kv_usage: float | None
    running: float | None
    waiting: float | None
    preemptions: float | None
    process: str = ""


def parse_figures(text: str) -> list[float | None] | None:
    """Read the figures of a line, in the order of `Statistics`. None if it has none."""
    line = text.partition("Avg prompt")[0] + " "
    found = (pattern.search(line) for pattern in _PATTERNS)
    figures = [one and float(one[1]) / (100 if one[2] else 1) for one in found]
    return figures if figures.count(None) < len(figures) else None


def tabulate(lines: Sequence[Statistics], year: int | None) -> pd.DataFrame:
    """Make a row of each line. Several containers, or processes in one, name the engines."""
    table = pd.DataFrame(lines, columns=Statistics._fields)
    table = table.astype(dict.fromkeys(["time", *_FIELDS], float))
    table["time"] = pd.to_datetime(
        table.time.where(table.time.abs() < 2e9), unit="s", origin=pd.Timestamp("2000")
    )
    if year and 1970 < year < 2200 and pd.notna(first := table.time.min()):
        table["time"] += first + pd.DateOffset(years=year - first.year) - first
    if table.groupby(["container", "start", "engine"]).process.nunique().max() > 1:
        table["engine"] = table.process + " " + table.engine.astype(str)
    if table.container.nunique() > 1:
        table["engine"] = table.container + " " + table.engine.astype(str)
    # vLLM leaves preemptions out of a line that has none.
    counts = table.fillna({"preemptions": 0})[list(_COUNTS)].round().astype("Int64")
    return table.assign(**counts)


class Fall(NamedTuple):
    """Holds the lines of one engine just before its hit rate fell, and from then on."""

    engine: Any
    top: float
    bottom: float
    before: pd.DataFrame
    during: pd.DataFrame
    """Up to where it had fallen."""


def falls(table: pd.DataFrame) -> list[Fall]:
    """Find the deepest fall of each engine between its restarts, and list them deepest first."""
    runs = table.dropna(subset="hit_rate").groupby(["engine", "start"], sort=False)
    found = filter(None, (_deepest_fall(lines.reset_index(drop=True)) for _, lines in runs))
    return sorted(found, key=lambda fall: fall.bottom - fall.top)


def _deepest_fall(lines: pd.DataFrame) -> Fall | None:
    # One odd line is no fall, and a server's first line covers few requests.
    rates = lines.hit_rate.rolling(_SMOOTHED_LINES, center=True).median().dropna()
    depths = rates.cummax() - rates
    if depths.empty or round(depth := depths.max(), 6) < _FALL:
        return None
    rates = rates.loc[: depths.idxmax()]
    top, bottom = rates.max(), rates.iloc[-1]
    begin = rates.index[rates >= top - _EDGE * depth][-1]
    end = rates.index[(rates <= bottom + _EDGE * depth) & (rates.index > begin)][0]
    before, during = lines.loc[:begin].tail(_LINES_BEFORE), lines.loc[begin + 1 : end]
    return Fall(lines.engine.iloc[0], top, bottom, before, during)


def describe(table: pd.DataFrame, found: Sequence[Fall]) -> Iterator[str]:
    """Give the latest rates, the deepest fall and what moved with it."""
    engines = table.engine.nunique()
    if latest := _latest(table, "hit_rate"):
        across = f", across {engines:,} engines" * (engines > 1)
        yield f"The last prefix-cache hit rate that it logged is {latest}{across}."
    else:
        yield "Its lines of statistics give no prefix-cache hit rate."
    if external := _latest(table, "external_hit_rate"):
        yield f"A KV connector served {external} of the tokens that the GPU missed."
    if not found:
        return
    fall, *others = found
    whose = f"Engine {fall.engine}'s hit rate" if engines > 1 else "It"
    since, until = fall.before.time.iloc[-1], fall.during.time.iloc[-1]
    when = ""
    if pd.notna([since, until]).all():
        day = "%m-%d " * (since.date() != until.date())
        when = f" between {since:%m-%d %T} and {until:{day}%T}"
    yield f"{whose} fell from {fall.top:.0%} to {fall.bottom:.0%}{when}."
    moved = prose.listing(_movements(fall))
    yield f"Meanwhile {moved}." if moved else "KV cache usage and the queues did not move with it."
    if more := len({one.engine for one in others} - {fall.engine}):
        yield f"It fell on {prose.count(more, 'other engine')} too."
    yield "The log does not show why: replay the requests of that time to see."


def _latest(table: pd.DataFrame, column: str) -> str:
    rates = table.groupby("engine")[column].last().dropna()
    ends = (rates.min(), rates.max()) if len(rates) else ()
    return " to ".join(dict.fromkeys(f"{rate:.1%}" for rate in ends))


def _movements(fall: Fall) -> Iterator[str]:
    """Name each figure that left its earlier range, with its usual and its furthest value."""
    split = max(len(fall.before) - _LINES_OF_LEAD, (len(fall.before) + 1) // 2)
    parts = fall.before[:split], pd.concat([fall.before[split:], fall.during])
    for column, name in (_SHARES | _COUNTS).items():
        earlier, around = (lines[column].astype(float).dropna() for lines in parts)
        if earlier.empty or around.empty:
            continue
        old = earlier.quantile(0.5, interpolation="lower")
        new = around.iloc[(around - old).abs().argmax()]
        edge = earlier.max() if new > old else earlier.min()
        beyond = (new - edge) if new > old else (edge - new)
        if column in _SHARES and beyond >= _FALL:
            yield f"{name} went from {old:.0%} to {new:.0%}"
        elif column in _COUNTS and beyond >= max(min(edge, new), 1):
            yield f"{name} went from {old:,.0f} to {new:,.0f}"
