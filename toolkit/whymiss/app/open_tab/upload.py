"""A button that brings files of any size from the browser into a private folder."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from whymiss import prose
from whymiss.errors import WhymissError


class _PendingUpload:
    """One upload's files. They are removed when nothing refers to this any more."""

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
    _esm = (files(__package__) / "upload.js").read_text("utf-8")
    takes_several = traitlets.Bool(False).tag(sync=True)

    def __init__(self, receive: Callable[[list[Path]], None], takes_several: bool) -> None:
        """`receive` gets the files, which last until the next upload is whole."""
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
