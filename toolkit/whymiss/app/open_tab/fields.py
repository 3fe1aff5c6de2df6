"""Text boxes with one look, and the box that takes a path or an upload."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import ipywidgets

from whymiss import prose
from whymiss.app.open_tab.upload import Upload
from whymiss.quotes import Quote, say

_LABEL_WIDTH = {"description_width": "13.5em"}


class SelectedFile(NamedTuple):
    name: str
    """As the user knows it, which for an upload is not where it lies."""
    path: Path

    @property
    def title(self) -> str:
        """The name, with any folders before it as text that a redacted report leaves out."""
        folders, slash, last = self.name.rstrip("/").rpartition("/")
        return say("{}/{}", Quote(folders), last) if folders else slash + last


def text_box(label: str, hint: str) -> ipywidgets.Text:
    return ipywidgets.Text(
        description=label,
        placeholder=hint,
        continuous_update=False,
        style=_LABEL_WIDTH,
        layout={"width": "29.5em"},
    )


def dropdown(label: str, choices: Sequence[str]) -> ipywidgets.Dropdown:
    return ipywidgets.Dropdown(
        description=label, options=choices, style=_LABEL_WIDTH, layout={"width": "29.5em"}
    )


class FileField(ipywidgets.HBox):
    """A path on the kernel's machine, or an upload from the browser's."""

    def __init__(
        self, box: ipywidgets.Text, on_change: Callable[[], None], takes_several: bool = False
    ) -> None:
        self.box = box
        self._on_change = on_change
        self._uploaded: SelectedFile | None = None
        box.observe(self._changed, "value")
        super().__init__([box, Upload(self._take, takes_several)])
        self.add_class("wm-row")

    @property
    def selected(self) -> SelectedFile | None:
        if self._uploaded:
            return self._uploaded
        # A path copied from a file manager often comes in quotes.
        name = self.box.value.strip().strip("\"'")
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
        return SelectedFile(name, path.absolute() if name == "-" else path) if name else None

    def _take(self, paths: list[Path]) -> None:
        name = prose.listing((path.name for path in paths), most=3)
        self._uploaded = SelectedFile(name, paths[0].parent if paths[1:] else paths[0])
        if self.box.value == name:
            self._on_change()
        self.box.value = name

    def _changed(self, _change: object) -> None:
        if self._uploaded and self.box.value != self._uploaded.name:
            self._uploaded = None
        self._on_change()
