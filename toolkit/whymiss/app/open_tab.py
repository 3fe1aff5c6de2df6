"""The workbench's one place to open any file, or two to compare."""

import time
from typing import Any

import ipywidgets

from whymiss import files, loading, views
from whymiss.errors import WhymissError
from whymiss.report import (
    Remark,
)
from whymiss.results import Result
from whymiss.views.render import controls

_INVITATION = (
    "Open a torch trace, a saved recording or sweep, a request log, or vLLM's start-up log, cache "
    "folder, KV events or metrics. Give an earlier one too, to see what changed."
)


def tab() -> ipywidgets.Widget:
    return OpenTab()


class _FileField(ipywidgets.HBox):
    """A path on the kernel's machine, or an upload from the browser's."""

    def __init__(self, label: str, placeholder: str) -> None:
        self.path = ipywidgets.Text(
            description=label, placeholder=placeholder, layout={"width": "36em"}
        )
        self.upload = ipywidgets.FileUpload(description="Upload")
        self.upload.observe(self._name_upload, "value")
        super().__init__([self.path, self.upload])
        self.add_class("wm-row")

    def load(self) -> Any:
        # A path copied from a file manager often comes in quotes.
        name = self.path.value.strip().strip("\"'")
        for file in self.upload.value:
            if file.name == name:
                return loading.load(files.Source.of_bytes(name, bytes(file.content)))
        return loading.load(name) if name else None

    def _name_upload(self, _: object) -> None:
        for file in self.upload.value:
            self.path.value = file.name


class OpenTab(ipywidgets.VBox):
    def __init__(self) -> None:
        self.result: Result | None = None
        self.file = _FileField("File", "a file or a folder")
        self.earlier = _FileField("Earlier", "optional: one of the same kind, to compare with")
        self.button = ipywidgets.Button(description="Open", button_style="primary")
        self.export = ipywidgets.Button(description="Save report", disabled=True)
        self.redact = ipywidgets.Checkbox(
            description="without prompt text or source code", indent=False
        )
        self.status = controls.text(Remark(_INVITATION, "empty"))
        self.view = ipywidgets.VBox()
        self.button.on_click(self._open)
        self.export.on_click(self._export)
        self.file.upload.observe(self._open, "value")
        buttons = controls.row(self.button, self.export, self.redact)
        super().__init__([self.file, self.earlier, buttons, self.status, self.view])

    def _open(self, _: object) -> None:
        controls.put(self.status, Remark("Reading.", "empty"))
        controls.replace(self.view)
        self.export.disabled = True
        with controls.reporting_errors(self.status):
            result, earlier = self.file.load(), self.earlier.load()
            if result is None:
                raise WhymissError("Type a path or upload a file first.")
            self.result = loading.diff(earlier, result) if earlier else result
            controls.replace(self.view, views.widget(self.result))
            self.export.disabled = False
            controls.put(self.status, "")

    def _export(self, _: object) -> None:
        with controls.reporting_errors(self.status):
            assert self.result
            name = time.strftime("whymiss-report-%Y%m%d-%H%M%S.html")
            path = self.result.to_html(name, redact=self.redact.value)
            controls.put(self.status, Remark(f"Saved {path.resolve()}"))
