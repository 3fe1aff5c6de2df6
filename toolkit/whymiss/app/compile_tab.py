"""The workbench's Compile tab: run a sweep, watch its bars arrive, and open any compile."""

import time

import ipywidgets
from IPython.core.getipython import get_ipython

from whymiss import views
from whymiss.app.background import RunButtons
from whymiss.compiles.sweeps.measurements import STATES, parse_shapes
from whymiss.compiles.sweeps.result import Sweep
from whymiss.errors import WhymissError
from whymiss.report import (
    Remark,
    for_showing,
)
from whymiss.views.pages import sweep
from whymiss.views.render import controls, html, widgets

_INVITATION = (
    "Press Run to time the first call at each shape, from each state of torch.compile's caches. "
    "These settings take about a minute, and the notebook stays usable."
)
_FITTED = {"description_width": "initial"}


def tab() -> ipywidgets.Widget:
    return CompileTab()


class CompileTab(ipywidgets.VBox):
    def __init__(self) -> None:
        self.result: Sweep | None = None
        self.model = ipywidgets.Combobox(
            "tiny",
            options=["tiny", "distilbert/distilgpt2"],
            description="Model",
            tooltip="tiny, a Hugging Face name or folder, or a variable of this notebook",
            style=_FITTED,
            layout={"width": "20em"},
        )
        self.shapes = ipywidgets.Text(
            "1x8, 1x32", description="Shapes", style=_FITTED, layout={"width": "15em"}
        )
        self.device = ipywidgets.Dropdown(
            options=["auto", "cpu", "cuda"],
            description="Device",
            style=_FITTED,
            layout={"width": "10em"},
        )
        self.dynamic = _checkbox("dynamic shapes", False, "Let the shapes share one graph")
        self.states = {state: _checkbox(state, True, about) for state, about in STATES.items()}
        self.buttons = RunButtons("Run", self._sweep)
        self.save = ipywidgets.Button(description="Save", icon="save", disabled=True)
        self.save.on_click(self._save)
        self.progress = ipywidgets.IntProgress(layout={"width": "10em", "display": "none"})
        self.picture = controls.text(Remark(_INVITATION, "empty"))
        self.details = ipywidgets.VBox()
        self.remarks = controls.text()
        buttons = self.buttons
        super().__init__(
            [
                controls.row(self.model, self.shapes, self.device, self.dynamic),
                controls.row(ipywidgets.Label("States"), *self.states.values()),
                controls.row(buttons.run, buttons.cancel, self.save, self.progress, buttons.status),
                buttons.problem,
                self.picture,
                self.details,
                self.remarks,
            ]
        )

    def _sweep(self) -> None:
        from whymiss.runtime.sweep.run import SweepRun

        states = [state for state, box in self.states.items() if box.value]
        if not states:
            raise WhymissError("Tick at least one state.")
        shapes = parse_shapes(self.shapes.value)
        model = _named(self.model.value.strip())
        run = SweepRun(model, shapes, states, self.device.value, dynamic=self.dynamic.value)
        self.buttons.on_cancel(run.cancel)
        picker, drawn = controls.Picker("Compile"), 0
        self.progress.max, self.progress.value = run.total, 0
        self.progress.layout.display = None
        try:
            for activity in run.steps():
                controls.put(self.buttons.status, f"{activity}…")
                if run.done > drawn:
                    self.progress.value = drawn = run.done
                    self._show(run.so_far(), picker)
        finally:
            self.progress.layout.display = "none"
        # A run cancelled before its first bar leaves the last result where it is.
        if drawn:
            self._show(run.result(), picker)

    def _show(self, result: Sweep, picker: controls.Picker) -> None:
        self.result, self.save.disabled = result, False
        report = views.report_of(result)
        controls.put(self.picture, html.sections(for_showing(sweep.overview(result))))
        controls.put(self.remarks, html.opening(report) + html.closing(report))
        picker.offer(widgets.makers(for_showing(sweep.compiles(result))))
        if picker not in self.details.children:
            controls.replace(self.details, picker)

    def _save(self, _button: object) -> None:
        with controls.reporting_errors(self.buttons.problem):
            assert self.result
            path = self.result.save(time.strftime("sweep-%Y%m%d-%H%M%S.json.gz"))
            controls.put(self.buttons.status, f'Saved. Open it with wm.load("{path}").')


def _checkbox(label: str, value: bool, about: str) -> ipywidgets.Checkbox:
    return ipywidgets.Checkbox(
        value, description=label, tooltip=about, indent=False, layout={"width": "auto"}
    )


def _named(name: str) -> object:
    """A module or function of the notebook's, if one has this name."""
    variable = getattr(get_ipython(), "user_ns", {}).get(name)
    return variable if callable(variable) and name != "tiny" else name
