"""A replay: its tree, the selected request beside its closest match, charts and tables."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ipywidgets
from markupsafe import Markup

from whymiss.errors import check_choice
from whymiss.prefix.replay import Replay
from whymiss.views import explanation, html, tree, widgets

if TYPE_CHECKING:
    from whymiss.views.figures import Chart

_EXAMPLES = 3


def live(replay: Replay) -> ipywidgets.Widget:
    selected = widgets.text()

    def select(index: int) -> None:
        with widgets.reporting_errors(selected):
            widgets.put(
                selected, _explained(replay, replay.requests.id[index]) if index >= 0 else ""
            )

    canvas = tree.live(replay.tree(), select)
    return ipywidgets.VBox(
        [widgets.text(_disagreements(replay)), canvas, selected, _panels(replay)]
    )


def still(replay: Replay, redact: bool) -> Markup:
    return _disagreements(replay) + tree.still(replay.tree(), redact)


def page(replay: Replay, redact: bool) -> Markup:
    parts = [_disagreements(replay), tree.page(replay.tree(), redact)]
    if not redact:
        broken = [finding for finding in replay.findings if "example" in finding.evidence]
        parts += [_explained(replay, finding.where[0]) for finding in broken[:_EXAMPLES]]
    for title, draw in _PANELS.items():
        parts += [html.heading(title), draw(replay)]
    return html.join(parts)


def plot(replay: Replay, chart: str, model: Any = None) -> "Chart":
    from whymiss.views.replay_charts import CHARTS

    check_choice("chart", chart, CHARTS)
    return CHARTS[chart](replay, model)


def _panels(replay: Replay) -> ipywidgets.Widget:
    """Each is worked out when it is opened, because some replay the log many times."""
    bodies = [widgets.text() for _ in _PANELS]
    panels = ipywidgets.Accordion(bodies, titles=list(_PANELS))

    def fill(change: Any) -> None:
        if change.new is not None and not (body := bodies[change.new]).value:
            widgets.put(body, html.empty("Working it out."))
            with widgets.reporting_errors(body):
                widgets.put(body, list(_PANELS.values())[change.new](replay))

    panels.observe(fill, "selected_index")
    return panels


def _explained(replay: Replay, request: str) -> Markup:
    explained = replay.explain(request)
    return html.note(explained._headline()) + explanation.still(explained, redact=False)


def _disagreements(replay: Replay) -> Markup:
    if replay.disagreements.empty:
        return Markup()
    return html.heading("Predicted against observed") + html.table(replay.disagreements, most=10)


def _what_if(replay: Replay) -> Markup:
    table = replay.what_if()
    if table.empty:
        return html.empty("The findings suggest no fix.")
    rows = [
        (row.fix, f"{row.hit_rate:.1%}", f"{row.gain * 100:+.1f} points", f"{row.saved_tokens:,}")
        for row in table.itertuples()
    ]
    return html.grid(["replayed with", "hit rate", "gain", "tokens no longer computed"], rows)


def _charts(replay: Replay) -> Markup:
    from whymiss.views import figures

    charts = {"causes": "Missed tokens by cause", "capacity": "Hit rate against capacity"}
    if replay.requests.adapter.notna().any():
        charts["adapters"] = "Hit rate by adapter"
    return html.join(figures.image(plot(replay, name), title) for name, title in charts.items())


_PANELS: dict[str, Callable[[Replay], Markup]] = {
    "What if": _what_if,
    "Charts": _charts,
    "Requests": lambda replay: html.table(replay.requests),
}
