"""The workbench's Compile tab: run a sweep, watch its bars arrive, and open any compile."""

import time

import ipywidgets
from IPython.core.getipython import get_ipython

from whymiss.compiles.measurements import STATES, parse_shapes
from whymiss.compiles.sweep import Sweep
from whymiss.errors import WhymissError
from whymiss.views import html, overview, sweep, widgets
from whymiss.views.workbench.background import RunButtons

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
        self.picture = widgets.text(html.empty(_INVITATION))
        self.details = ipywidgets.VBox()
        self.remarks = widgets.text()
        buttons = self.buttons
        super().__init__(
            [
                widgets.row(self.model, self.shapes, self.device, self.dynamic),
                widgets.row(ipywidgets.Label("States"), *self.states.values()),
                widgets.row(buttons.run, buttons.cancel, self.save, self.progress, buttons.status),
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
        picker, drawn = sweep.CompilePicker(), 0
        self.progress.max, self.progress.value = run.total, 0
        self.progress.layout.display = None
        try:
            for activity in run.steps():
                widgets.put(self.buttons.status, f"{activity}…")
                if run.done > drawn:
                    self.progress.value = drawn = run.done
                    self._show(run.so_far(), picker)
        finally:
            self.progress.layout.display = "none"
        # A run cancelled before its first bar leaves the last result where it is.
        if drawn:
            self._show(run.result(), picker)

    def _show(self, result: Sweep, picker: sweep.CompilePicker) -> None:
        self.result, self.save.disabled = result, False
        widgets.put(self.picture, sweep.still(result, redact=False))
        widgets.put(self.remarks, overview.opening(result) + overview.closing(result))
        picker.offer(result)
        self.details.children = [picker]

    def _save(self, _button: object) -> None:
        with widgets.reporting_errors(self.buttons.problem):
            assert self.result
            path = self.result.save(time.strftime("sweep-%Y%m%d-%H%M%S.json.gz"))
            widgets.put(self.buttons.status, f'Saved. Open it with wm.load("{path}").')


def _checkbox(label: str, value: bool, about: str) -> ipywidgets.Checkbox:
    return ipywidgets.Checkbox(
        value, description=label, tooltip=about, indent=False, layout={"width": "auto"}
    )


def _named(name: str) -> object:
    """A module or function of the notebook's, if one has this name."""
    variable = getattr(get_ipython(), "user_ns", {}).get(name)
    return variable if callable(variable) and name != "tiny" else name
