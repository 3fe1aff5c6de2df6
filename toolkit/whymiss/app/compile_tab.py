"""Build the Compile tab, which runs a sweep and draws its bars as they arrive."""

import ipywidgets
from IPython.core.getipython import get_ipython

from whymiss.app.exports import Exports
from whymiss.app.sweep_form import INPUTS_EXAMPLE, SweepForm
from whymiss.compiles.results import Sweep
from whymiss.compiles.sweeps import page as sweep
from whymiss.errors import WhymissError
from whymiss.render import controls, html, kept, widgets
from whymiss.render.jobs import RunButtons
from whymiss.report import Remark, sanitized
from whymiss.results import analysis_of, report_of
from whymiss.runtime.sweep.run import SweepRun, UnfitInputsError

_EMPTY_TEXT = (
    "Press Run to time the first call at each shape, from each state of torch.compile's caches, "
    "and to see when compiling pays off. Bars appear as they are measured, and the notebook stays "
    "usable."
)
_INPUTS_ADVICE = f"Change the shapes, or write its arguments under Inputs, as in {INPUTS_EXAMPLE}."


class CompileTab(ipywidgets.VBox):
    def __init__(self) -> None:
        self.result: Sweep | None = None
        self._last_run: SweepRun | None = None
        self._code = ""
        self.form = SweepForm()
        self.buttons = RunButtons("Run", self._sweep)
        self.exports = Exports()
        self.progress = ipywidgets.IntProgress(layout={"width": "10em", "display": "none"})
        self.picture = controls.text(Remark(_EMPTY_TEXT, "empty"))
        self.details = ipywidgets.VBox()
        self.remarks = controls.text()
        buttons = self.buttons
        super().__init__(
            [
                self.form,
                controls.row(
                    buttons.run_button, buttons.cancel_button, self.progress, buttons.status
                ),
                buttons.message,
                self.picture,
                self.exports,
                self.details,
                self.remarks,
            ]
        )
        if shell := get_ipython():
            shell.events.register("post_run_cell", lambda _cell: self.form.refresh())

    def _sweep(self) -> None:
        run, picker = self.form.run(), controls.Picker("Explore", "click a bar, or choose one…")
        if self._last_run:
            run.continue_from(self._last_run)
        self._code = self.form.code()
        self.buttons.on_cancel(run.cancel)
        self.progress.max, self.progress.value = run.total, run.done
        self.progress.layout.display = None
        try:
            self._follow(run, picker)
        except UnfitInputsError as error:
            raise WhymissError(f"{error.failure} {_INPUTS_ADVICE}") from None
        except WhymissError as error:
            raise WhymissError(f"{self.form.doubt()}{error}") from None
        finally:
            self.progress.layout.display = "none"
        # A run that measured nothing leaves the last result where it is.
        if _has_measurements(result := run.result()):
            self._last_run = run
            self._show(result, picker)
        elif findings := result.findings:
            raise WhymissError(f"Nothing was measured. {findings[0].summary} {findings[0].advice}")

    def _follow(self, run: SweepRun, picker: controls.Picker) -> None:
        for activity in run.steps():
            controls.put(self.buttons.status, f"{activity}…")
            if run.done > self.progress.value:
                self.progress.value = run.done
                if _has_measurements(so_far := run.so_far()):
                    self._show(so_far, picker)

    def _show(self, result: Sweep, picker: controls.Picker) -> None:
        self.result = result
        self.exports.offer(result, "sweep", self._code)
        report = widgets.prepared(report_of(result))
        controls.put(self.picture, html.opening(report))
        controls.put(self.remarks, html.closing(report))
        kept.mark(self.picture, report)
        picker.offer(widgets.makers(sanitized(sweep.compiles(analysis_of(result)))))
        if picker not in self.details.children:
            controls.replace(self.details, picker)


def _has_measurements(result: Sweep) -> bool:
    return any(bar.seconds is not None for bar in analysis_of(result).bars())
