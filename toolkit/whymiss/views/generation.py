"""A generation: how wrong and how fast each request was, and then the view of its replay."""

import ipywidgets
import pandas as pd
from markupsafe import Markup

from whymiss import prose
from whymiss.prefix.generation import Generation
from whymiss.views import html, palette, replay, widgets
from whymiss.views.figures import Chart, image, literal, tidy
from whymiss.views.replay import plot

__all__ = ["live", "page", "plot", "still"]

_MOST_ROWS = 20


def still(generation: Generation, redact: bool) -> Markup:
    return _outputs(generation, redact) + replay.still(generation, redact)


def page(generation: Generation, redact: bool) -> Markup:
    return _outputs(generation, redact) + replay.page(generation, redact)


def live(generation: Generation) -> ipywidgets.Widget:
    return ipywidgets.VBox([widgets.text(_outputs(generation, False)), replay.live(generation)])


def _outputs(generation: Generation, redact: bool) -> Markup:
    served = generation.requests.dropna(subset="matches")
    if served.empty:
        return html.empty("No request fitted the pool.")
    # The wrong ones are kept in sight, in the order that they were served.
    shown = served.sort_values("matches", kind="stable").head(_MOST_ROWS).sort_index()
    rest = len(served) - len(shown)
    return html.join(
        [
            image(_chart(shown), "Each request's error in logits and time to first token"),
            None if redact else _replies(shown),
            html.note(f"And {prose.count(rest, 'more request')} in .requests.") if rest else None,
        ]
    )


def _replies(shown: pd.DataFrame) -> Markup:
    rows = [
        (
            row.id,
            row.adapter or "base",
            f"{row.cached_tokens:,} of {row.prompt_tokens:,}",
            html.chip(*(("matches", palette.HIT) if row.matches else ("wrong", palette.WRONG))),
            html.tag("span.wm-value", repr(row.text)),
            html.tag("span.wm-value", repr(row.uncached_text)),
        )
        for row in shown.itertuples()
    ]
    return html.grid(["request", "adapter", "cached", "logits", "reply", "with no cache"], rows)


def _chart(shown: pd.DataFrame) -> Chart:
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
