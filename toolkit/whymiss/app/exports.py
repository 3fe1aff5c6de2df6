"""Provide buttons that save a result or its report, download the report or name the result."""

import re
from collections.abc import Callable
from functools import partial
from importlib.resources import files as package_files
from itertools import count
from pathlib import Path

import anywidget
import ipywidgets

from whymiss import files, saved
from whymiss.app import python_line
from whymiss.render import controls, html, jobs
from whymiss.report import Code, Group, Remark, Report, sanitized
from whymiss.results import AnyResult, Result, analysis_of, whole_report

_HOLDS_PROMPTS = " It holds prompts. To share the result without them, save a redacted report."


class _Download(anywidget.AnyWidget):
    _esm = (package_files(__package__) / "download.js").read_text("utf-8")


class Exports(ipywidgets.VBox):
    def __init__(self) -> None:
        self._result: AnyResult | Report | None = None
        self._stem = self._code = ""
        self._download = _Download()
        self.job = jobs.LongJob()
        self.redacted = ipywidgets.Checkbox(
            description="redact the report",
            indent=False,
            layout={"width": "auto"},
        )
        controls.with_tooltip(self.redacted, "Leave out prompts, source code and values")
        self._save_result = self._button("Save result", "save", self._save)
        self._as_variable = self._button("Use in Python", "code", self._bind)
        buttons = [
            self._as_variable,
            self._save_result,
            self._button("Save report", "file-text-o", partial(self._report, self._write)),
            self._button("Download report", "download", partial(self._report, self._send)),
        ]
        super().__init__([controls.row(*buttons, self.redacted, self._download), self.job])
        self.offer(None)

    def offer(self, result: AnyResult | Report | None, name: str = "", code: str = "") -> None:
        """Act on this result from now on, and name its files after `name`. None hides all.

        `code` makes the result. A report alone has no evidence, so only its page is offered.
        """
        self._result, self._code = result, code
        self._stem = re.sub(r"[^\w-]+", "-", Path(name).name.split(".")[0])[:60] or "whymiss"
        controls.put(self.job.message, "")
        controls.reveal(self, result is not None)
        for button in (self._save_result, self._as_variable):
            controls.reveal(button, isinstance(result, Result))

    def _bind(self, result: AnyResult | Report, _stem: str) -> None:
        with controls.reporting_errors(self.job.message):
            name = python_line.bind(result)
            said = Remark(f"It is now the variable {name}. This line makes it again:")
            line = Code(f"{name} = {self._code}", "python")
            controls.put(self.job.message, Group("python-line", [said, line]))

    def _save(self, result: AnyResult | Report, stem: str) -> None:
        if isinstance(result, Report):
            return

        def write(contents: saved.SavedResult) -> None:
            # The warning about prompts is given here, where it can be seen.
            path = saved.write(_unused_path(stem, ".whymiss.json.gz"), contents, warn=False)
            self._say(f"Saved {path.resolve()}." + _HOLDS_PROMPTS * contents.holds_prompts)

        self.job.start("Saving", lambda _: analysis_of(result).to_saved(), write)

    def _report(
        self, deliver: Callable[[str, bytes], None], result: AnyResult | Report, stem: str
    ) -> None:
        is_redacted = self.redacted.value

        def page(_report_progress: jobs.ReportProgress) -> bytes:
            report = result if isinstance(result, Report) else whole_report(result)
            return html.render(sanitized(report, redact=is_redacted)).encode()

        stem = f"{stem}-{'redacted-' * is_redacted}report"
        self.job.start("Writing the report", page, partial(deliver, stem))

    def _write(self, stem: str, page: bytes) -> None:
        self._say(f"Saved {files.write_atomically(_unused_path(stem, '.html'), page).resolve()}.")

    def _send(self, stem: str, page: bytes) -> None:
        self._download.send({"name": f"{stem}.html"}, [page])
        self._say(f"Sent {stem}.html to your browser.")

    def _say(self, text: str) -> None:
        controls.put(self.job.message, Remark(text))

    def _button(
        self, label: str, icon: str, act: Callable[[AnyResult | Report, str], None]
    ) -> ipywidgets.Button:
        button = ipywidgets.Button(description=label, icon=icon, layout={"width": "auto"})
        button.on_click(lambda _: act(self._result, self._stem) if self._result else None)
        return button


def _unused_path(stem: str, suffix: str) -> Path:
    stems = (f"{stem}{f'-{number}' * (number > 1)}" for number in count(1))
    return next(path for each in stems if not (path := Path(each + suffix)).exists())
