"""The workbench's prefix tab: choose or upload a log, and change the server that replays it."""

from pathlib import Path

import ipywidgets

from whymiss import files, views
from whymiss.errors import WhymissError
from whymiss.prefix.cache.routing import ROUTINGS
from whymiss.prefix.cache.rules import RELEASES, Rules
from whymiss.prefix.configured.options import as_server
from whymiss.prefix.read import formats
from whymiss.prefix.results.replay import DEFAULT_RULES, replay
from whymiss.report import (
    Remark,
)
from whymiss.views.render import controls

_FOLDERS = (".", "data", "../data")
_ADAPTER_KEYS = {
    "as the release does": None,
    "nothing": "none",
    "id": "id",
    "name": "name",
    "name and path": "name_and_path",
}


def tab() -> ipywidgets.Widget:
    return _PrefixTab().box


class _PrefixTab:
    def __init__(self) -> None:
        found = _logs_nearby()
        sample = next((path for path in found if path.endswith("multi-lora.jsonl")), "")
        self._uploaded: tuple[str, bytes] | None = None
        self._path = _typed(ipywidgets.Combobox, "Request log", 380, options=found, value=sample)
        self._upload = ipywidgets.FileUpload(description="Upload")
        self._tokenizer = _typed(ipywidgets.Text, "Tokenizer", 300, placeholder="name or folder")
        self._template = _typed(ipywidgets.Text, "Chat template", 300, placeholder="its own")
        self._block_size = _typed(ipywidgets.Text, "Block size", 170, placeholder="default")
        self._num_blocks = _typed(
            ipywidgets.Text, "Blocks in the pool", 220, placeholder="unbounded"
        )
        self._replicas = _typed(ipywidgets.Text, "Replicas", 130, placeholder="1")
        self._routing = _control(ipywidgets.Dropdown, "Routing", 190, options=ROUTINGS)
        self._release = _control(ipywidgets.Dropdown, "Rules", 170, options=list(RELEASES))
        self._adapter = _control(ipywidgets.Dropdown, "Key adapters by", 290, options=_ADAPTER_KEYS)
        self._server = _ServerFields()
        self._button = ipywidgets.Button(description="Replay", button_style="primary")
        self._status = controls.text(
            Remark("Choose or upload a request log, and press Replay.", "empty")
        )
        self._result = ipywidgets.VBox()

        server = (self._block_size, self._num_blocks, self._replicas, self._routing)
        rules = (self._release, self._adapter)
        for control in (*server, *rules, self._tokenizer, self._template, *self._server.boxes):
            control.observe(self._replay_again, "value")
        self._path.observe(self._forget_upload, "value")
        self._upload.observe(self._take_upload, "value")
        self._button.on_click(self._replay)
        self._started = False
        self.box = ipywidgets.VBox(
            [
                controls.row(self._path, self._upload),
                controls.row(self._tokenizer, self._template),
                controls.row(*server),
                self._server.fold,
                controls.row(*rules, self._button),
                self._status,
                self._result,
            ]
        )

    def _take_upload(self, _: object) -> None:
        if self._upload.value:
            file = self._upload.value[0]
            self._path.value = name = Path(file.name).name
            self._uploaded = name, bytes(file.content)
            self._replay()

    def _forget_upload(self, _: object) -> None:
        self._uploaded = None

    def _replay_again(self, _: object) -> None:
        if self._started:
            self._replay()

    def _replay(self, _: object = None) -> None:
        self._started = True
        controls.put(self._status, Remark("Replaying.", "empty"))
        controls.replace(self._result)
        with controls.reporting_errors(self._status):
            result = replay(
                self._log(),
                block_size=_number(self._block_size),
                num_blocks=_number(self._num_blocks),
                rules=self._rules(),
                tokenizer=self._tokenizer.value.strip() or None,
                chat_template=self._template.value.strip() or None,
                replicas=1 if (replicas := _number(self._replicas)) is None else replicas,
                routing=self._routing.value,
                server=self._server.value(),
            )
            controls.replace(self._result, views.widget(result))
            controls.put(self._status, "")

    def _rules(self) -> str | Rules:
        """Left as they were, they give way to the release that a server's log names."""
        rules = Rules(self._release.value, adapter=self._adapter.value)
        return DEFAULT_RULES if rules == Rules() and self._server.has_a_file else rules

    def _log(self) -> files.Source | Path:
        if self._uploaded:
            return files.Source.of_bytes(*self._uploaded)
        if not self._path.value.strip():
            raise WhymissError("Choose or upload a request log first.")
        return Path(self._path.value.strip())


class _ServerFields:
    """The server's options. While all are empty, the replay has no server."""

    def __init__(self) -> None:
        def box(label: str, width: int, placeholder: str) -> ipywidgets.Widget:
            return _typed(ipywidgets.Text, label, width, placeholder=placeholder)

        self._file = box("Start-up log or metrics", 400, "path")
        self._model = box("Model", 300, "name, folder or config.json")
        self._groups = box("Groups", 300, "full, sliding:128, recurrent")
        self._interval = box("Retention interval", 240, "tokens, or all")
        self._counts = {
            "max_num_seqs": box("Requests at once", 200, "default"),
            "max_num_batched_tokens": box("Tokens in a step", 200, "default"),
            "max_loras": box("Adapters at once", 200, "any"),
        }
        self._times = {
            "step_seconds": box("Modelled seconds a step", 250, "default"),
            "token_seconds": box("and a token", 190, "default"),
        }
        rows = [
            (self._file, self._model),
            (self._groups, self._interval),
            tuple(self._counts.values()),
            tuple(self._times.values()),
        ]
        self.boxes = [one for row in rows for one in row]
        self.fold = ipywidgets.Accordion(
            [ipywidgets.VBox([controls.row(*row) for row in rows])],
            titles=["Server: sliding windows, recurrent state and overlapping requests"],
        )

    @property
    def has_a_file(self) -> bool:
        return bool(self._file.value.strip())

    def value(self) -> list[object] | None:
        return as_server(
            [Path(self._file.value.strip())] if self.has_a_file else [],
            self._interval.value.strip() or None,
            model=self._model.value.strip() or None,
            groups=self._groups.value.strip() or None,
            **{name: _number(box) for name, box in self._counts.items()},
            **{name: _seconds(box) for name, box in self._times.items()},
        )


def _control(kind: type, label: str, width: int, **options: object) -> ipywidgets.Widget:
    style, layout = {"description_width": "initial"}, {"width": f"{width}px"}
    return kind(description=label, style=style, layout=layout, **options)


def _typed(kind: type, label: str, width: int, **options: object) -> ipywidgets.Widget:
    return _control(kind, label, width, continuous_update=False, **options)


def _number(box: ipywidgets.Text) -> int | None:
    text = box.value.strip().replace(",", "")
    try:
        return int(text) if text else None
    except ValueError:
        raise WhymissError(f"{box.description} must be a whole number, not {text!r}.") from None


def _seconds(box: ipywidgets.Text) -> float | None:
    text = box.value.strip()
    try:
        return float(text) if text else None
    except ValueError:
        raise WhymissError(f"A modelled time must be in seconds, not {text!r}.") from None


def _logs_nearby() -> list[str]:
    paths = (path for folder in _FOLDERS for path in sorted(Path(folder).glob("*.jsonl*"))[:50])
    return [str(path) for path in paths if _is_log(path)]


def _is_log(path: Path) -> bool:
    try:
        with files.opened(path) as source:
            return formats.recognises(source)
    except WhymissError:
        return False
