"""A request's text beside the closest earlier one's, marked with what became of each part."""

import pandas as pd
from markupsafe import Markup

from whymiss.findings import Cause
from whymiss.prefix import explanation as parts
from whymiss.prefix.explanation import Explanation
from whymiss.views import html, palette
from whymiss.views.html import tag

_EDGE = 240
"""A long span shows this many characters at each end."""
_MOST_SPANS = 200
_COLOURS: dict[str, str] = {cause.value: colour for cause, colour in palette.CAUSES.items()} | {
    parts.HIT: palette.HIT,
    parts.SAME: palette.HIT,
    parts.DIFFERS: palette.WRONG,
    parts.REPEATED: palette.MISS,
}


def still(explanation: Explanation, redact: bool) -> Markup:
    if redact:
        return html.table(explanation.spans.drop(columns="text"))
    at = explanation.first_difference
    columns = [_column(f"Request {explanation._request.id}", explanation.spans, at)]
    if explanation.closest is not None:
        title = f"Closest earlier request: {explanation.closest}"
        columns.append(_column(title, explanation.closest_spans, at))
    return tag("div.wm-beside", *columns)


def _column(title: str, spans: pd.DataFrame, difference: int | None) -> Markup:
    marked = []
    for start, end, outcome, text in spans.head(_MOST_SPANS).itertuples(index=False):
        if start == difference:
            marked.append(tag("span.wm-difference", title=f"First difference, at token {start:,}"))
        if len(text) > 3 * _EDGE:
            text = f"{text[:_EDGE]} [… {len(text) - 2 * _EDGE:,} characters …] {text[-_EDGE:]}"
        style = f"background:{_COLOURS[outcome]}55" if _is_marked(outcome) else None
        marked.append(
            tag("span", text, style=style, title=f"{outcome}: tokens {start:,} to {end:,}")
        )
    if len(spans) > _MOST_SPANS:
        marked.append(tag("span", " […]"))
    keys = [html.chip(name, _COLOURS[name]) for name in spans.outcome.unique() if _is_marked(name)]
    if difference is not None:
        keys.append(tag("span.wm-chip", tag("span.wm-difference"), " first difference"))
    return tag(
        "div",
        html.heading(title),
        tag("div.wm-legend", *keys),
        tag("div.wm-prompt", *marked, tabindex=0),
    )


def _is_marked(outcome: str) -> bool:
    return outcome not in (Cause.NEW, parts.REST)
