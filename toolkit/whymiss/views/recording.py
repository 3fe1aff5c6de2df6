"""A recording: its calls, its compiles, and any one of them in detail."""

import ipywidgets
from markupsafe import Markup

from whymiss.compiles.recording import Recording
from whymiss.views import compile_details, html, recording_charts, widgets
from whymiss.views.figures import image

_MOST_CHOICES = 2000
_MOST_DETAILED = 50


def still(recording: Recording, redact: bool) -> Markup:
    trace = recording._trace
    parts = []
    if trace.calls:
        chart = recording_charts.calls_chart(trace.calls)
        parts += [html.heading("Calls"), image(chart, "Each call's time, and what served it")]
    if any(compiled.phases for compiled in trace.compiles):
        cut = len(trace.compiles) > recording_charts.MOST_COMPILES
        chart = recording_charts.phases_chart(trace.compiles)
        parts += [
            html.heading(
                f"The {recording_charts.MOST_COMPILES} slowest compiles" if cut else "Compiles"
            ),
            image(chart, "Each compile's time by phase"),
        ]
    if trace.compiles:
        columns = ["id", "function", "shapes", "aot_cache", "fx_cache", "seconds"]
        parts.append(html.fold("Table of compiles", html.table(recording.compiles[columns])))
    return html.join(parts) or html.empty("There is no compile to show.")


def page(recording: Recording, redact: bool) -> Markup:
    compiles = recording._trace.compiles[:_MOST_DETAILED]
    details = (
        html.fold(recording_charts.title(one), compile_details.still(one, redact))
        for one in compiles
    )
    heading = html.heading("Each compile") if compiles else None
    return html.join([still(recording, redact), heading, *details])


def live(recording: Recording) -> ipywidgets.Widget:
    pictures = widgets.text(still(recording, False))
    compiles = recording._trace.compiles[:_MOST_CHOICES]
    if not compiles:
        return pictures
    choices = [(recording_charts.title(one), position) for position, one in enumerate(compiles)]
    chooser = ipywidgets.Dropdown(
        options=[("choose a compile…", -1), *choices],
        description="Details of",
        layout={"width": "420px"},
    )
    details, problem = ipywidgets.VBox(), widgets.text()

    def choose(_: object) -> None:
        widgets.put(problem, "")
        with widgets.reporting_errors(problem):
            position = chooser.value
            details.children = [compile_details.live(recording, position)] if position >= 0 else []

    chooser.observe(choose, "value")
    return ipywidgets.VBox([pictures, chooser, problem, details])
