"""Lays out the pages of a replay, a generation and one explained request."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from whymiss import prose
from whymiss.findings import Cause, Finding
from whymiss.prefix.analysis import explanation as parts
from whymiss.prefix.analysis.chart_data import BASE_MODEL
from whymiss.prefix.analysis.explanation import ExplanationAnalysis
from whymiss.prefix.analysis.generation import GenerationAnalysis
from whymiss.prefix.analysis.replay import ReplayAnalysis
from whymiss.prefix.cache.sizing import affordable_replays
from whymiss.prefix.pages import charts, sizing, tree
from whymiss.prefix.pages.charts import plot
from whymiss.render import palette, splits, tables
from whymiss.render.figures import Chart, literal, tidy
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
    Subset,
    Table,
    Value,
)
from whymiss.sensitive import Sensitive, fill

_EXAMPLES = 3
_EDGE = 240
"""A long span shows this many characters at each end."""
_MOST_SPANS = 200
_PREDICTED_TREE = "The cache as the replay predicts it, not as the server reported it"
_MANY_TOKENS = 1_000_000
_QUICK_SIZING, _QUICK_COSTS = 1000, 25
"""Against `affordable_replays`: a page spends only a small part of what a question may."""
_COLOURS = palette.TOKENS | {
    parts.SAME: palette.HIT,
    parts.DIFFERS: palette.WRONG,
    parts.REPEATED: palette.MISS,
}

_MOST_ROWS = 20


def lead(replay: ReplayAnalysis) -> Sections:
    """Draw the token shares as one bar, or two if the server's figures differ from ours."""
    replayed, reported = replay.replayed_shares, replay.reported_shares
    whole = f"{sum(replayed.values()):,} prompt tokens"
    if not reported:
        return [splits.of_tokens(f"All {whole}", replayed)]
    return [
        splits.of_tokens(
            f"What the server reported, of {sum(reported.values()):,} prompt tokens", reported
        ),
        splits.of_tokens(f"What the replay predicts, for all {whole}", replayed),
    ]


def picture(replay: ReplayAnalysis) -> Sections:
    def explain(index: int, phrase: str) -> Sections:
        explained = replay.explain(replay.requests.id[index])
        return [Remark(explained.headline()), *explanation_sections(explained, phrase)]

    def paid_by(found: Finding) -> Subset:
        requests = np.array(list(map(replay.index_of, found.where)), int)
        return Subset("finding", fill("{}: {}", found.cause, found.subject), requests)

    broken = [found for found in replay.findings if "example" in found.evidence]
    examples = [replay.index_of(found.where[0]) for found in broken[:_EXAMPLES]]
    return [
        Heading(_PREDICTED_TREE) if replay.reported_shares else None,
        tree.section(replay.tree, explain, examples, list(map(paid_by, replay.findings))),
    ]


def sections(replay: ReplayAnalysis) -> Sections:
    panels: dict[str, Callable[[], Sections]] = {
        "What if": lambda: _what_if(replay),
        "Charts": lambda: _charts(replay),
        "Requests": lambda: [tables.from_frame(requests)],
    }
    if (requests := replay.requests).adapter.notna().any():
        requests = requests.fillna({"adapter": BASE_MODEL})
        panels["Adapters"] = lambda: _adapters(replay)
    if replay.simulation.setup.server:
        title = "Pool use, hits and preemptions over modelled time"
        panels["Timeline"] = lambda: [Picture(partial(plot, replay, "timeline"), title)]
        # With the log's own times, it is worth the first look.
        if not replay.simulation.is_serial:
            panels = {"Timeline": panels["Timeline"]} | panels
    is_large = replay.simulation.prompt_tokens > _MANY_TOKENS
    conversations = replay.conversations
    if conversations.strips and not conversations.broken:
        panels["Conversations"] = lambda: _conversations(replay)
    # It takes dozens of replays, so a saved report has it only if it was asked for, or is quick.
    is_at_hand = replay.asked_sizing or affordable_replays(replay.simulation) >= _QUICK_SIZING
    exported = None if is_at_hand else len(panels)
    panels["Sizing"] = lambda: sizing.sections(replay.asked_sizing or replay.sizing())
    return [
        *_disagreements(replay.exact_disagreements),
        *(_conversations(replay) if conversations.broken else ()),
        Choice("panels", list(panels.items()), exported=exported, takes_long=is_large),
    ]


def explanation_sections(explanation: ExplanationAnalysis, phrase: str = "") -> Sections:
    """Show a request's text beside the closest earlier one's, marked with each outcome."""
    at = explanation.first_difference
    columns = [_column(f"Request {explanation.request.id}", explanation.spans, at, phrase)]
    if explanation.closest is not None:
        title = f"Closest earlier request: {explanation.closest}"
        if other_key := explanation.other_key:
            title += f", {other_key}"
        columns.append(_column(title, explanation.closest_spans, at, phrase))
    return [Group("beside", columns)]


def _column(title: str, spans: pd.DataFrame, difference: int | None, phrase: str) -> Group:
    marked: list[Section] = []
    for start, end, outcome, text in spans.head(_MOST_SPANS).itertuples(index=False):
        if start == difference:
            marked.append(Pointer(f"First difference, at token {start:,}"))
        marked.append(_excerpt(start, end, outcome, _shortened(text, phrase)))
    if len(spans) > _MOST_SPANS:
        marked.append(Excerpt(" […]"))
    keys = [Chip(name, _COLOURS[name]) for name in spans.outcome.unique() if _is_marked(name)]
    if difference is not None:
        keys.append(Chip("first difference", palette.WRONG, "▌"))
    return Group("column", [Heading(title), Group("legend", keys), Group("prompt", marked)])


def _shortened(text: str, phrase: str = "") -> str:
    """Cut the middle from a long text, but not the phrase that the reader searched for."""
    if phrase and (found := re.search(re.escape(phrase), text, re.I)):
        return _shortened(text[: found.start()]) + found[0] + _shortened(text[found.end() :])
    if len(text) <= 3 * _EDGE:
        return text
    return f"{text[:_EDGE]} [… {len(text) - 2 * _EDGE:,} characters …] {text[-_EDGE:]}"


def _excerpt(start: int, end: int, outcome: str, text: str) -> Excerpt:
    return Excerpt(
        Sensitive(text, f"[{prose.count(end - start, 'token')}]"),
        f"{outcome}: tokens {start:,} to {end:,}",
        _COLOURS[outcome] if _is_marked(outcome) else None,
        is_bold=outcome == parts.DIFFERS,
    )


def _is_marked(outcome: str) -> bool:
    return outcome not in (Cause.NEW, parts.REST)


def _conversations(replay: ReplayAnalysis) -> Sections:
    chosen, total, broken = replay.conversations
    title = f"{broken:,} of {prose.count(total, 'conversation')} broke"
    if len(chosen) < total:
        title += f". The {'worst' if broken else 'longest'}:"
    description = ". ".join(map(charts.describe_conversation, chosen))
    return [Heading(title), Picture(partial(charts.conversations, chosen), description)]


def _disagreements(table: pd.DataFrame) -> Sections:
    if table.empty:
        return []
    return [Heading("Predicted against observed"), tables.from_frame(table, most=10)]


def _adapters(replay: ReplayAnalysis) -> Sections:
    most = max(affordable_replays(replay.simulation) // _QUICK_COSTS, 1)
    table = replay.adapters_with_costs(most)
    partly = Remark(
        f"Cost to others is measured here for the {prose.count(most, 'adapter')} that evicted the "
        "most. replay.adapters measures more."
    )
    ordered = table.sort_values(["cost_to_others", "hit_rate"], ascending=[False, True])
    return [tables.from_frame(ordered), partly if table.cost_to_others.hasnans else None]


def _what_if(replay: ReplayAnalysis) -> Sections:
    alone = replay.what_if()
    if alone.empty:
        return [Remark("The findings suggest no fix.", "empty")]
    single = _forecasts("replayed with", alone)
    if replay.forecasts.is_plan_at_hand:
        return [single, *_plan(replay)] if len(replay.plan()) > 1 else [single]
    stack = ("Stack the fixes", partial(_plan, replay))
    return [single, Choice("button", [stack], exported=0, takes_long=True)]


def _plan(replay: ReplayAnalysis) -> Sections:
    stacked = _forecasts("then", replay.plan())
    return [Remark("Stacked, with the log diagnosed again after each:"), stacked]


def _forecasts(title: str, table: pd.DataFrame) -> Table:
    rows = [
        (row.fix, f"{row.hit_rate:.1%}", f"{row.gain * 100:+.1f} points", f"{row.saved_tokens:,}")
        for row in table.itertuples()
    ]
    return Table([title, "hit rate", "gain", "tokens no longer computed"], rows)


def _charts(replay: ReplayAnalysis) -> Sections:
    charts = {"causes": "Missed tokens by cause"}
    if not replay.simulation.setup.server:  # A scheduler is too slow to run for each size.
        charts["capacity"] = "Hit rate against capacity"
    if replay.requests.adapter.notna().any():
        charts["adapters"] = "Hit rate by adapter"
    return [Picture(partial(plot, replay, name), title) for name, title in charts.items()]


def generation_picture(generation: GenerationAnalysis) -> Sections:
    return [*_outputs(generation.requests.dropna(subset="matches")), *picture(generation)]


def _outputs(served: pd.DataFrame) -> Sections:
    if served.empty:
        return [Remark("No request fitted the pool.", "empty")]
    # The wrong ones are kept in sight, in the order that they were served.
    shown = served.sort_values("matches", kind="stable").head(_MOST_ROWS).sort_index()
    rows = [
        (
            row.id,
            row.adapter or "base",
            f"{row.cached_tokens:,} of {row.prompt_tokens:,}",
            Chip("matches", palette.HIT) if row.matches else Chip("wrong", palette.WRONG),
            Value(repr(row.text)),
            Value(repr(row.uncached_text)),
        )
        for row in shown.itertuples()
    ]
    header = ["request", "adapter", "cached", "logits", "reply", "with no cache"]
    return [
        Picture(
            partial(errors_and_times, shown),
            "Each request's error in logits and time to first token",
        ),
        Table(header, rows, len(served) - len(shown)),
    ]


def errors_and_times(shown: pd.DataFrame) -> Chart:
    chart = Chart(height=1.1 + 0.32 * len(shown))
    errors, times = map(tidy, chart.subplots(1, 2, sharey=True))
    rows = pd.RangeIndex(len(shown))
    colours = [palette.HIT if matches else palette.WRONG for matches in shown.matches]
    bars = errors.barh(rows, shown.logit_error, height=0.7, color=colours)
    labels = [
        f" {row.logit_error:.1g}, matches" if row.matches else f" {row.logit_error:.2g}, wrong"
        for row in shown.itertuples()
    ]
    errors.bar_label(bars, labels, size=8.5)
    errors.set_xlim(0, max(1, shown.logit_error.max()) * 1.4)
    errors.set_xlabel("largest error in a logit, against no cache", size=9)
    errors.set_yticks(rows, [literal(prose.shorten(name, 28)) for name in shown.id])
    errors.invert_yaxis()
    for offset, column, label, colour in (
        (-0.18, shown.uncached_ttft, "no cache", palette.NEUTRAL),
        (0.18, shown.ttft, "with the cache", palette.OUTCOMES["memory"]),
    ):
        times.barh(rows + offset, column * 1000, height=0.36, color=colour, label=label)
    times.set_xlabel("time to first token (ms)", size=9)
    chart.legend(loc="outside upper right", ncols=2, frameon=False, fontsize=8.5)
    return chart
