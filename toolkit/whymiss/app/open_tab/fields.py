"""Provide the tab's input widgets: text boxes, and a file field with chunked upload."""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import anywidget
import ipywidgets
import traitlets

from whymiss import prose
from whymiss.errors import WhymissError
from whymiss.sensitive import Sensitive, fill

_LABEL_WIDTH = {"description_width": "initial"}


class SelectedFile(NamedTuple):
    name: str
    """As the user knows it, which for an upload is not where it lies."""
    path: Path
    is_upload: bool = False

    @property
    def argument(self) -> str:
        """What a line of Python gives for it. Only the user knows where an upload came from."""
        if not self.is_upload:
            return self.name
        return "YOUR_FOLDER" if self.path.is_dir() else f"YOUR_FOLDER/{self.name}"

    @property
    def title(self) -> str:
        """The name, with any folders before it as text that a redacted report leaves out."""
        folders, slash, last = self.name.rstrip("/").rpartition("/")
        return fill("{}/{}", Sensitive(folders), last) if folders else slash + last


def text_box(label: str, hint: str) -> ipywidgets.Text:
    return ipywidgets.Text(
        description=label,
        placeholder=hint,
        continuous_update=False,
        style=_LABEL_WIDTH,
        layout={"width": "auto", "flex": "1 1 auto"},
    )


def dropdown(label: str, choices: Sequence[str]) -> ipywidgets.Dropdown:
    return ipywidgets.Dropdown(
        description=label,
        options=choices,
        style=_LABEL_WIDTH,
        layout={"width": "auto", "flex": "1 1 auto"},
    )


class FileField(ipywidgets.HBox):
    """Takes a path on the kernel's machine, or an upload from the browser."""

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
        path = paths[0].parent if paths[1:] else paths[0]
        self._uploaded = SelectedFile(name, path, is_upload=True)
        if self.box.value == name:
            self._on_change()
        self.box.value = name

    def _changed(self, _change: object) -> None:
        if self._uploaded and self.box.value != self._uploaded.name:
            self._uploaded = None
        self._on_change()


class _PendingUpload:
    """Holds one upload's files, which are removed once nothing refers to it."""

    def __init__(self, id: str, names: Sequence[str], size: int) -> None:
        self.id = id
        self._folder = tempfile.TemporaryDirectory(prefix="whymiss-upload-")
        folder = Path(self._folder.name)
        self.paths = [folder / Path(name).name for name in names]
        if len(set(self.paths)) < len(names):
            raise WhymissError("two of the files have one name. Upload them in an archive.")
        if size > (free := shutil.disk_usage(folder).free):
            raise WhymissError(
                f"it has {size / 1e6:,.0f} MB, and the kernel's temporary folder has room for "
                f"{free / 1e6:,.0f} MB."
            )
        for path in self.paths:
            path.touch(exist_ok=False)

    def discard(self) -> None:
        self._folder.cleanup()


class Upload(anywidget.AnyWidget):
    """Sends files of any size from the browser into a private folder, in chunks."""

    _esm = (files(__package__) / "upload.js").read_text("utf-8")
    takes_several = traitlets.Bool(False).tag(sync=True)

    def __init__(self, receive: Callable[[list[Path]], None], takes_several: bool) -> None:
        """Call `receive` with each upload's files. They last until the next is complete."""
        super().__init__(takes_several=takes_several)
        self._receive = receive
        self._pending: _PendingUpload | None = None
        self._finished: _PendingUpload | None = None
        self.on_msg(self._answer)

    def _answer(self, _widget: object, message: dict[str, Any], buffers: list[memoryview]) -> None:
        problem = None
        try:
            self._take(message, buffers)
        except WhymissError as error:
            problem = str(error)
        except OSError as error:
            problem = prose.printable(f"{error.strerror}.")
        self.send({"upload": message["upload"], "problem": problem})

    def _take(self, message: dict[str, Any], buffers: list[memoryview]) -> None:
        step, pending = message["step"], self._pending
        if step == "begin":
            if pending:
                pending.discard()
            self._pending = _PendingUpload(message["upload"], message["names"], message["bytes"])
        elif pending is None or pending.id != message["upload"]:
            raise WhymissError("another upload has taken its place.")
        elif step == "piece":
            with pending.paths[message["index"]].open("ab") as file:
                file.writelines(buffers)
        elif step == "end":
            earlier, self._finished, self._pending = self._finished, pending, None
            self._receive(pending.paths)
            if earlier:
                earlier.discard()
        else:
            pending.discard()
            self._pending = None
