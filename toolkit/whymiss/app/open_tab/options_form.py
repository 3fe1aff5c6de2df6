"""Build the form for `ReplayOptions`. Each box has plain words, and its argument's name."""

import ast
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import ipywidgets

from whymiss import sensitive
from whymiss.app.open_tab.fields import FileField, dropdown, text_box
from whymiss.errors import WhymissError
from whymiss.prefix.analysis.replay import ReplayAnalysis
from whymiss.prefix.cache.rules import RELEASES, Rules
from whymiss.prefix.options import INPUTS, Input, ReplayOptions, Topic, parse_pairs
from whymiss.render import controls
from whymiss.report import Heading
from whymiss.sensitive import fill

_ADAPTER_KEY = "key adapters by"
# In Python these two are one `Rules`.
_BOXES = INPUTS | {
    "rules": replace(INPUTS["rules"], hint=[str(INPUTS["rules"].hint), *RELEASES]),
    _ADAPTER_KEY: Input(
        Topic.KEYS,
        str,
        "What of an adapter goes into a block's hash.",
        ["as the release does", "none", "id", "name", "name_and_path"],
    ),
}
_FILE_TYPES = (Path, list)
# For the options whose help does not say what they are.
_WORDS = {
    "block_size": "Tokens in a block",
    "num_blocks": "Blocks that the cache holds",
    "tokenizer": "How text becomes tokens",
    "fields": "Where a row holds its prompt, or anything else",
    "skip_bad_lines": "Whether to skip lines that cannot be read",
    "chat_template": "How messages become a prompt",
    "rules": "The release of vLLM",
    "adapters": "The adapters that were loaded at start",
    "routing": "How requests are shared among the servers",
    "server": "A server's start-up log or metrics page",
    "model": "The model, for its kinds of layer",
    "groups": "The kinds of layer",
    "token_seconds": "What each token adds to a step's time",
}


class OptionsForm(ipywidgets.VBox):
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.boxes: dict[str, ipywidgets.Text | ipywidgets.Dropdown] = {}
        self._fields: dict[str, ipywidgets.Widget] = {}
        """Each option's input, under what it means."""
        self._inputs: dict[str, ipywidgets.Widget] = {}
        self._on_change = on_change
        main = self._row(Topic.MAIN).add_class("wm-main-options")
        groups = [
            (controls.text(Heading(str(topic))), self._row(topic)) for topic in Topic if topic
        ]
        self.more = controls.titled(
            ipywidgets.Accordion,
            [ipywidgets.VBox([part for group in groups for part in group])],
            ["More options: reading the log, keys, replicas and the server"],
        )
        super().__init__([main, self.more])

    def fit(self, replay: ReplayAnalysis | None) -> None:
        """Hide the options that cannot change this replay. One that is set always shows."""
        irrelevant = _irrelevant_options(replay) - self._given().keys() if replay else set()
        for name, field in self._fields.items():
            controls.reveal(field, name not in irrelevant)

    def show_option(self, name: str | None) -> None:
        """Unfold the form if this option's box is out of sight."""
        if name in _BOXES and _BOXES[name].topic != Topic.MAIN:
            self.more.selected_index = 0

    def summary(self) -> str:
        """List the options that are set, in words."""
        pairs = (
            fill("{}={}", name, sensitive.Sensitive(text) if _is_private(name) else text)
            for name, text in self._given().items()
        )
        return sensitive.joined(", ", pairs)

    def options(self) -> ReplayOptions:
        values = {name: self._parse(name, text) for name, text in self._given().items()}
        if key := values.pop(_ADAPTER_KEY, None):
            values["rules"] = Rules(values.get("rules", Rules().release), adapter=key)
        return ReplayOptions.from_inputs(values)

    def _given(self) -> dict[str, str]:
        return {
            name: box.value.strip()
            for name, box in self.boxes.items()
            if box.value.strip() and getattr(box, "index", None) != 0
        }

    def _parse(self, name: str, text: str) -> Any:
        kind = _BOXES[name].type
        if kind in _FILE_TYPES:
            path = self._inputs[name].selected.path
            return [path] if kind is list else path
        if kind is dict:
            return _parse_pairs(name, text)
        if kind is bool:
            return text == "yes"
        try:
            return kind(text.replace(",", "") if kind is int else text)
        except ValueError:
            wanted = "a whole number" if kind is int else "a number"
            raise WhymissError(f"must be {wanted}, not {text!r:.60}.", option=name) from None

    def _row(self, topic: Topic) -> ipywidgets.HBox:
        asked = {name: one for name, one in _BOXES.items() if one.topic == topic}
        for name, one in asked.items():
            hint = one.hint
            box = text_box(name, hint) if isinstance(hint, str) else dropdown(name, hint)
            self.boxes[name] = self._inputs[name] = controls.with_tooltip(box, one.help)
            if one.type in _FILE_TYPES:
                self._inputs[name] = FileField(box, self._on_change)
            else:
                box.observe(lambda _: self._on_change(), "value")
            words = controls.text(_WORDS.get(name, one.help.removesuffix(".")))
            self._fields[name] = ipywidgets.VBox([words, self._inputs[name]]).add_class("wm-option")
        return controls.row(*(self._fields[name] for name in asked))


def _is_private(name: str) -> bool:
    return _BOXES[name].is_private or _BOXES[name].type in _FILE_TYPES


def _irrelevant_options(replay: ReplayAnalysis) -> set[str]:
    simulation = replay.simulation
    requests, setup = simulation.log.requests, simulation.setup
    has_adapters = any(one.adapter for one in requests)
    has_times = any(one.start is not None for one in requests)
    applies = {
        ("tokenizer",): not simulation.log.hash_only,
        ("chat_template",): any(one.chat for one in requests),
        ("order", "max_num_seqs"): has_times,
        (_ADAPTER_KEY, "adapters"): has_adapters,
        ("max_loras",): has_adapters and has_times,
        ("base_model",): has_adapters or any(one.base_model for one in requests),
        ("routing",): setup.replicas > 1,
        ("step_seconds", "token_seconds"): has_times or setup.server is not None,
    }
    return {name for names, does in applies.items() if not does for name in names}


def _parse_pairs(name: str, text: str) -> dict[str, str] | None:
    """Read `a=b, c=d`, or a dict as a message spells it."""
    if "{" not in text:
        return parse_pairs(name, [part for part in text.split(",") if part.strip()])
    try:
        return dict(ast.literal_eval(text.removeprefix(f"{name}=")))
    except (ValueError, SyntaxError, TypeError):
        raise WhymissError(f"takes NAME=PATH, not {text!r:.60}.", option=name) from None
