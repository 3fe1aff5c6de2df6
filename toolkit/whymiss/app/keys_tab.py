"""Build the Keys tab, which restarts a small model after a change to its key policy or config."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ipywidgets

from whymiss import prose
from whymiss.app.exports import Exports
from whymiss.errors import WhymissError
from whymiss.render import controls, html, kept, palette
from whymiss.render.jobs import RunButtons
from whymiss.report import (
    Chip,
    Code,
    Fold,
    Heading,
    Name,
    Remark,
    Report,
    Section,
    Table,
    Value,
    sanitized,
)
from whymiss.runtime import playground
from whymiss.runtime.playground import Restart, Settings
from whymiss.runtime.workers.processes import Subprocess, WorkerError

_SECTION = {"amount": 3}

# Each control's choices, with the safe one first, and the arguments that each stands for.
_POLICY: dict[str, dict[str, dict[str, Any]]] = {
    "Fields": {
        "all (opt-out)": {},
        "all but log_level": {"ignore": ["log_level"]},
        "shift and gain (opt-in)": {"only": ["shift", "gain"]},
    },
    "Source": {
        "traced files": {},
        "version number": {"source": "version", "version": "1.0"},
        "left out": {"source": "none"},
    },
    "Absent sections": {"hold their place": {}, "are skipped": {"placeholders": False}},
    "Guards": {"kept": {}, "dropped": {"guards": False}},
    "Save after": {"compile sizes": {}, "capture sizes too": {"pending": "all_sizes"}},
}
_CONFIG: dict[str, dict[str, dict[str, Any]]] = {
    "scale": {"1": {"scale": 1}, "2": {"scale": 2}},
    "log_level": {"INFO": {"log_level": "INFO"}, "DEBUG": {"log_level": "DEBUG"}},
    "enable_prompt_embeds": {
        "off": {"enable_prompt_embeds": False},
        "on": {"enable_prompt_embeds": True},
    },
    "shift, gain": {
        "absent, absent": {"shift": None, "gain": None},
        "X, absent": {"shift": _SECTION, "gain": None},
        "absent, X": {"shift": None, "gain": _SECTION},
    },
}
_EMPTY_TEXT = "Press Start to start a small model from an empty compile cache, in a new process."
_INSTRUCTIONS = (
    "Start, change something, and start again. For a wrong hit: drop the guards, leave the source "
    "out, start, change the activation, and start."
)


class KeysTab(ipywidgets.VBox):
    def __init__(self) -> None:
        self.starts: list[Restart] = []
        self._choices: list[dict[str, str]] = []
        """For each start, the label that was chosen in each box."""
        self._settings: Settings | None = None
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self.policy = {label: _dropdown(label, choices) for label, choices in _POLICY.items()}
        self.config = {label: _dropdown(label, choices) for label, choices in _CONFIG.items()}
        self.activation = _dropdown("activation, in the source", {"silu": "silu", "relu": "relu"})
        self.buttons = buttons = RunButtons("Start", self._start)
        self.empty = ipywidgets.Button(description="Empty the cache", icon="trash")
        self.empty.on_click(self._empty)
        ipywidgets.dlink((buttons.run_button, "disabled"), (self.empty, "disabled"))
        self.report = controls.text(Remark(_EMPTY_TEXT, "empty"))
        self.exports = Exports()
        columns = {
            "Key policy": self.policy.values(),
            "Config and code": [*self.config.values(), self.activation],
        }
        boxes = [
            ipywidgets.VBox([controls.text(Heading(title)), *dropdowns])
            for title, dropdowns in columns.items()
        ]
        super().__init__(
            [
                controls.row(*boxes),
                controls.text(Remark(_INSTRUCTIONS)),
                controls.row(buttons.run_button, buttons.cancel_button, self.empty, buttons.status),
                buttons.message,
                self.exports,
                self.report,
            ]
        )

    def _start(self) -> None:
        settings = Settings(_merged(self.policy), _merged(self.config), self.activation.value)
        boxes = [*self.policy.values(), *self.config.values(), self.activation]
        chosen = {box.description: box.label for box in boxes}
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="whymiss-")
        process = Subprocess()
        self.buttons.on_cancel(process.cancel)
        once = "" if self.starts else " The first one also probes the device."
        controls.put(self.buttons.status, f"Starting a new process…{once}")
        try:
            restart = playground.restart(process, Path(self._folder.name), settings, self._settings)
        except WorkerError as error:
            raise WhymissError(f"The start failed: {error}.") from error
        if restart:
            self.starts.append(restart)
            self._choices.append(chosen)
            self._settings = settings
            report = _report(self.starts, self._choices, settings)
            shown = sanitized(report)
            body = html.sections(shown.sections())
            controls.put(self.report, html.opening(shown) + body + html.closing(shown))
            kept.mark(self.report, shown)
            self.exports.offer(report, "keys")

    def _empty(self, _button: object) -> None:
        if self._folder:
            self._folder.cleanup()
        self._folder, self._settings, self.starts, self._choices = None, None, [], []
        self.exports.offer(None)
        kept.mark(self.report, None)
        controls.put(self.report, Remark(_EMPTY_TEXT, "empty"))


def _dropdown(label: str, choices: Mapping[str, object]) -> ipywidgets.Dropdown:
    return ipywidgets.Dropdown(
        options=list(choices.items()),
        description=label,
        style={"description_width": "14em"},
        layout={"width": "29em"},
    )


def _merged(boxes: Mapping[str, ipywidgets.Dropdown]) -> dict[str, Any]:
    return {name: value for box in boxes.values() for name, value in box.value.items()}


def _report(starts: list[Restart], choices: list[dict[str, str]], settings: Settings) -> Report:
    latest = starts[-1]
    safe = {label: next(iter(own)) for label, own in (_POLICY | _CONFIG).items()}
    history = [
        _history_row(number, start, _changes(before, chosen))
        for number, (start, before, chosen) in enumerate(
            zip(starts, [safe, *choices], choices, strict=False), 1
        )
    ]
    # torch's own settings and files run to hundreds.
    ours = {
        name: value
        for name, value in latest.factors.items()
        if not name.startswith(("compiler.", "code.files.torch/"))
    }
    rest = {name: value for name, value in latest.factors.items() if name not in ours}
    source = playground.SOURCE.format(activation=settings.activation)
    parts = [
        Table(["start", "changed", "key", "cache", "time", "output", "cause"], history[::-1]),
        Heading(f"Factors of {latest.key}"),
        _factors(ours),
        Fold(f"{len(rest):,} more, about torch and the machine", [_factors(rest)]),
        Fold("The model's source", [Code(source, "python")]),
    ]
    return Report("whymiss: starts", latest.headline, latest.findings, sections=lambda: parts)


def _changes(before: Mapping[str, str], chosen: Mapping[str, str]) -> str:
    changed = (f"{box}: {label}" for box, label in chosen.items() if before.get(box) != label)
    return "; ".join(changed) or "nothing"


def _history_row(number: int, start: Restart, changed: str) -> list[Section | str]:
    outcome = "hit" if start.hit else "miss"
    right = start.equals_eager
    return [
        str(number),
        Value(changed),
        Name(start.key),
        Chip(outcome, palette.OUTCOMES[outcome]),
        prose.seconds(start.seconds),
        Chip("equals eager", palette.HIT) if right else Chip("wrong", palette.WRONG),
        prose.listing(f"{found.cause}: " + found.subject for found in start.findings),
    ]


def _factors(factors: Mapping[str, Any]) -> Table:
    rows = [(Name(name), Value(prose.shorten(str(value), 64))) for name, value in factors.items()]
    return Table(["factor", "value"], rows)
