"""A sweep as bars, grouped by shape and stacked by phase, and any one compile on request."""

from itertools import groupby

import ipywidgets
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from whymiss import prose
from whymiss.compiles.measurements import STATES
from whymiss.compiles.recording import Recording
from whymiss.compiles.sweep import Bar, Sweep, describe
from whymiss.views import compile_details, figures, html, palette, widgets

_MOST_SHAPES = 12
_ROW_INCHES = 0.24
_ROOM_FOR_LABELS = 1.4
_NOTHING_CHOSEN = "Choose a compile to see its guards, graph, generated code and bytecode."


def chart(sweep: Sweep) -> figures.Chart:
    """A sweep still under way gets its full height, so that the page does not jump."""
    groups = [list(bars) for _, bars in groupby(sweep._bars(), key=lambda bar: bar.shape)]
    shown = groups[:_MOST_SHAPES]
    rows = sum(len(bars) + 1 for bars in shown)
    figure = figures.Chart(height=rows * _ROW_INCHES + 1.1)
    axes = figures.tidy(figure.add_subplot())
    ticks = {}
    for number, bars in enumerate(shown):
        top = number * (len(bars) + 1)
        ticks[top] = f"shape {bars[0].shape}"
        for row, bar in enumerate(bars, top + 1):
            ticks[row] = bar.state
            _draw(axes, row, bar)
    axes.set_yticks(list(ticks), list(ticks.values()))
    for label in axes.get_yticklabels():
        label.set_fontweight("bold" if label.get_text().startswith("shape") else "normal")
    axes.tick_params(axis="y", length=0)
    measured = [bar.measured for bars in shown for bar in bars if bar.measured]
    longest = max((item.seconds or 0 for item in measured), default=0)
    axes.set(xlim=(0, longest * _ROOM_FOR_LABELS or 1), ylim=(rows - 0.3, -0.6))
    cut = f". First {len(shown)} of {len(groups)} shapes" if len(groups) > len(shown) else ""
    axes.set_xlabel(f"Seconds for the first call (× is the speed-up over cold){cut}", fontsize=9)
    used = {phase for item in measured for phase in item.phases}
    keys = [
        Patch(color=c, label=name) for phase, (name, c) in palette.PHASES.items() if phase in used
    ]
    if keys:
        figure.legend(handles=keys, loc="outside upper center", ncols=4, frameon=False, fontsize=9)
    return figure


def still(sweep: Sweep, redact: bool) -> Markup:
    table = sweep.table
    described = "; ".join(
        f"{bar.shape} {bar.state}: {describe(bar.measured, bar.speedup)}"
        for bar in list(sweep._bars())[: _MOST_SHAPES * len(STATES)]
    )
    once = [f"{step} {prose.seconds(spent)}" for step, spent in sweep.one_time.items()]
    meanings = [(state, STATES[state]) for state in sweep._data.states]
    return html.join(
        [
            figures.image(chart(sweep), described),
            html.note(f"Paid once, and in no bar: {prose.listing(once)}.") if once else None,
            html.fold("What the states mean", html.grid(["state", "starts from"], meanings)),
            html.fold(
                "Table", html.table(table.drop(columns=["phases", *(["note"] if redact else [])]))
            ),
        ]
    )


def live(sweep: Sweep) -> ipywidgets.Widget:
    picker = CompilePicker()
    picker.offer(sweep)
    return ipywidgets.VBox([widgets.text(still(sweep, False)), picker])


class CompilePicker(ipywidgets.VBox):
    """A list of a sweep's compiles over the details of the chosen one. The list can grow."""

    def __init__(self) -> None:
        self._compiles: dict[str, tuple[Recording, int]] = {}
        self._choice = ipywidgets.Dropdown(
            description="Compile", layout={"width": "auto", "max_width": "36em"}
        )
        self._details = ipywidgets.VBox()
        super().__init__([self._choice, self._details])
        self._choice.observe(self._show, "value")
        self._show()

    def offer(self, sweep: Sweep) -> None:
        for shape, state, item, _ in sweep._bars():
            if item is None or item.trace is None:
                continue
            recording = Recording(item.trace)
            for position, compiled in enumerate(item.trace.compiles):
                if compiled.function:
                    label = (
                        f"{shape} {state}: {compiled.function} [{compiled.id}], {compiled.outcome}"
                    )
                    self._compiles.setdefault(label, (recording, position))
        chosen = self._choice.value
        # New options would clear the choice, and close what the reader has open.
        self._choice.unobserve(self._show, "value")
        self._choice.options = list(self._compiles)
        self._choice.value = chosen
        self._choice.observe(self._show, "value")
        self._choice.disabled = not self._compiles

    def _show(self, _change: object = None) -> None:
        message = widgets.text(html.empty(_NOTHING_CHOSEN))
        self._details.children = [message]
        if chosen := self._compiles.get(self._choice.value):
            with widgets.reporting_errors(message):
                self._details.children = [compile_details.live(*chosen)]


def _draw(axes: Axes, row: int, bar: Bar) -> None:
    phases, left = bar.measured.phases if bar.measured else {}, 0.0
    for phase, (_, colour) in palette.PHASES.items():
        if phase in phases:
            axes.barh(row, phases[phase], left=left, height=0.75, color=colour)
            left += phases[phase]
    axes.annotate(
        figures.literal(describe(bar.measured, bar.speedup)),
        (left, row),
        xytext=(5, 0),
        textcoords="offset points",
        va="center",
        fontsize=9,
        color=figures.INK if phases else figures.FAINT,
        style="normal" if phases else "italic",
    )
