"""A replay: its tree, a request beside its closest match, and its what-ifs, charts and tables."""

from collections.abc import Callable
from functools import partial

import pandas as pd

from whymiss import credentials, prose
from whymiss.findings import Cause
from whymiss.prefix.results import explanation as parts
from whymiss.prefix.results.explanation import Explanation
from whymiss.prefix.results.replay import Replay
from whymiss.quotes import Quote
from whymiss.report import (
    Chip,
    Choice,
    Excerpt,
    Group,
    Heading,
    Picture,
    Pointer,
    Remark,
    Section,
    Sections,
    Table,
)
from whymiss.views import palette
from whymiss.views.charts.replay import plot
from whymiss.views.pages import blocks, tables

_EXAMPLES = 3
_EDGE = 240
"""A long span shows this many characters at each end."""
_MOST_SPANS = 200
_COLOURS: dict[str, str] = {cause.value: colour for cause, colour in palette.CAUSES.items()} | {
    parts.HIT: palette.HIT,
    parts.SAME: palette.HIT,
    parts.DIFFERS: palette.WRONG,
    parts.REPEATED: palette.MISS,
}


def sections(replay: Replay) -> Sections:
    def explain(index: int) -> Sections:
        explained = replay.explain(replay.requests.id[index])
        return [Remark(explained._headline()), *of_explanation(explained)]

    broken = [found for found in replay._findings if "example" in found.evidence]
    examples = [replay._index_of(found.where[0]) for found in broken[:_EXAMPLES]]
    panels: dict[str, Callable[[], Sections]] = {
        "What if": lambda: _what_if(replay),
        "Charts": lambda: _charts(replay),
        "Requests": lambda: [tables.of_frame(replay.requests)],
    }
    if replay._simulation.setup.server:
        title = "Pool use, hits and preemptions over modelled time"
        panels["Timeline"] = lambda: [Picture(partial(plot, replay, "timeline"), title)]
        if (
            not replay._simulation.is_serial
        ):  # With the log's own times, it is worth the first look.
            panels = {"Timeline": panels["Timeline"]} | panels
    return [
        *_disagreements(replay._exact_disagreements),
        blocks.section(replay.tree(), explain, examples),
        Choice("panels", list(panels.items())),
    ]


def of_explanation(explanation: Explanation) -> Sections:
    """A request's text beside the closest earlier one's, marked with what became of each part."""
    at = explanation.first_difference
    columns = [_column(f"Request {explanation._request.id}", explanation.spans, at)]
    if explanation.closest is not None:
        title = f"Closest earlier request: {explanation.closest}"
        columns.append(_column(title, explanation.closest_spans, at))
    return [Group("beside", columns)]


def _column(title: str, spans: pd.DataFrame, difference: int | None) -> Group:
    marked: list[Section] = []
    for start, end, outcome, text in spans.head(_MOST_SPANS).itertuples(index=False):
        if start == difference:
            marked.append(Pointer(f"First difference, at token {start:,}"))
        marked.append(_excerpt(start, end, outcome, text))
    if len(spans) > _MOST_SPANS:
        marked.append(Excerpt(" […]"))
    keys = [Chip(name, _COLOURS[name]) for name in spans.outcome.unique() if _is_marked(name)]
    if difference is not None:
        keys.append(Chip("first difference", palette.WRONG, "▌"))
    return Group("column", [Heading(title), Group("legend", keys), Group("prompt", marked)])


def _excerpt(start: int, end: int, outcome: str, text: str) -> Excerpt:
    text = credentials.hidden(text)  # Before the cut below can halve one.
    if len(text) > 3 * _EDGE:
        text = f"{text[:_EDGE]} [… {len(text) - 2 * _EDGE:,} characters …] {text[-_EDGE:]}"
    return Excerpt(
        Quote(text, f"[{prose.count(end - start, 'token')}]"),
        f"{outcome}: tokens {start:,} to {end:,}",
        _COLOURS[outcome] if _is_marked(outcome) else None,
        is_bold=outcome == parts.DIFFERS,
    )


def _is_marked(outcome: str) -> bool:
    return outcome not in (Cause.NEW, parts.REST)


def _disagreements(table: pd.DataFrame) -> Sections:
    if table.empty:
        return []
    return [Heading("Predicted against observed"), tables.of_frame(table, most=10)]


def _what_if(replay: Replay) -> Sections:
    alone = replay.what_if()
    if alone.empty:
        return [Remark("The findings suggest no fix.", "empty")]
    parts: list[Section] = [_forecasts("replayed with", alone)]
    if not replay._forecasts.is_plan_at_hand:
        parts.append(Remark("plan() or --plan stacks these, and uncovers faults that they hide."))
    elif len(plan := replay.plan()) > 1:
        parts += [
            Remark("Stacked, with the log diagnosed again after each:"),
            _forecasts("then", plan),
        ]
    return parts


def _forecasts(title: str, table: pd.DataFrame) -> Table:
    rows = [
        (row.fix, f"{row.hit_rate:.1%}", f"{row.gain * 100:+.1f} points", f"{row.saved_tokens:,}")
        for row in table.itertuples()
    ]
    return Table([title, "hit rate", "gain", "tokens no longer computed"], rows)


def _charts(replay: Replay) -> Sections:
    charts = {"causes": "Missed tokens by cause", "capacity": "Hit rate against capacity"}
    if replay.requests.adapter.notna().any():
        charts["adapters"] = "Hit rate by adapter"
    return [Picture(partial(plot, replay, name), title) for name, title in charts.items()]
