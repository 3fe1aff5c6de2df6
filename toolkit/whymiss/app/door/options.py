"""A form for `replay`'s options. Each has its argument's name, which is how messages call it."""

import ast
from collections.abc import Callable
from typing import Any

import ipywidgets

from whymiss import quotes
from whymiss.app.door.fields import FileField, dropdown, text_box
from whymiss.errors import WhymissError
from whymiss.prefix.cache.routing import ROUTINGS
from whymiss.prefix.cache.rules import RELEASES, Rules
from whymiss.prefix.configured.options import as_server
from whymiss.prefix.read.ordering import ORDERS
from whymiss.prefix.results.replay import Replay
from whymiss.quotes import say
from whymiss.report import Heading
from whymiss.views.render import controls

# Each option with a hint, or with its choices, of which the first is the default.
_Options = dict[str, str | list[str]]
_MAIN: _Options = {
    "block_size": "default",
    "num_blocks": "as logged, or unbounded",
    "tokenizer": "a Hugging Face name or folder",
}
_MORE: dict[str, _Options] = {
    "Reading the log": {
        "fields": "prompt=body.text, replica=pod",
        "skip_bad_lines": ["unless most are bad", "yes", "no"],
        "order": list(ORDERS),
        "chat_template": "the tokenizer's own",
    },
    "Keys and replicas": {
        "rules": ["the log's, or the latest", *RELEASES],
        "key adapters by": ["as the release does", "none", "id", "name", "name_and_path"],
        "base_model": "the model that is no adapter",
        "adapters": "name=path, name=path",
        "replicas": "the log's, or 1",
        "routing": list(ROUTINGS),
    },
    "The server: sliding windows, recurrent state and requests that overlap": {
        "server": "its start-up log or metrics",
        "model": "a name, folder or config.json",
        "groups": "full, sliding:128, recurrent",
        "retention interval": "tokens, or all",
        "max_num_seqs": "requests at once",
        "max_num_batched_tokens": "tokens in a step",
        "max_loras": "adapters at once",
        "step_seconds": "a step's modelled time",
        "token_seconds": "what each token adds to it",
    },
}
_FILES = ("chat_template", "server")
_COUNTS = ("block_size", "num_blocks", "replicas")
_SERVER_COUNTS = ("max_num_seqs", "max_num_batched_tokens", "max_loras")
_SERVER_TIMES = ("step_seconds", "token_seconds")
_PRIVATE = (*_FILES, "fields", "adapters", "tokenizer", "model", "base_model")


class ReplayOptions(ipywidgets.VBox):
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.boxes: dict[str, ipywidgets.Text | ipywidgets.Dropdown] = {}
        self._fields: dict[str, ipywidgets.Widget] = {}
        self._on_change = on_change
        main = self._row(_MAIN)
        for box, width in zip(main.children, ("16em", "16em", "22em"), strict=True):
            box.style.description_width, box.layout.width = "initial", width
        groups = [(controls.text(Heading(title)), self._row(one)) for title, one in _MORE.items()]
        self.more = ipywidgets.Accordion(
            [ipywidgets.VBox([part for group in groups for part in group])],
            titles=["More options: reading the log, keys, replicas and the server"],
        )
        super().__init__([main, self.more])

    def fit(self, replay: Replay | None) -> None:
        """Hide the options that cannot change this replay. One that is set always shows."""
        idle = _idle_options(replay) - self._given().keys() if replay else set()
        for name, field in self._fields.items():
            controls.reveal(field, name not in idle)

    def unfold_if_named(self, message: str) -> None:
        """Bring an option into sight when a message asks for it."""
        if any(f"{name}=" in message for group in _MORE.values() for name in group):
            self.more.selected_index = 0

    def summary(self) -> str:
        """The options that are set, in words."""
        given = self._given().items()
        pairs = (
            say("{}={}", name, quotes.Quote(v) if name in _PRIVATE else v) for name, v in given
        )
        return quotes.joined(", ", pairs)

    def arguments(self) -> dict[str, Any]:
        given = self._given()

        def numbers(names: tuple[str, ...], kind: type) -> dict[str, Any]:
            return {name: _number(name, given[name], kind) for name in names if name in given}

        plain = ("tokenizer", "base_model", "order", "routing")
        arguments: dict[str, Any] = {name: given[name] for name in plain if name in given}
        arguments |= {name: _pairs(name, given[name]) for name in {"fields", "adapters"} & {*given}}
        if "rules" in given or "key adapters by" in given:
            release = given.get("rules", Rules().release)
            adapter: Any = given.get("key adapters by")
            arguments["rules"] = Rules(release, adapter=adapter)
        template, server = (self._fields[name].chosen for name in _FILES)
        arguments["server"] = as_server(
            [server.path] if server else [],
            given.get("retention interval"),
            model=given.get("model"),
            groups=given.get("groups"),
            **numbers(_SERVER_COUNTS, int),
            **numbers(_SERVER_TIMES, float),
        )
        arguments["chat_template"] = template and template.path
        if "skip_bad_lines" in given:
            arguments["skip_bad_lines"] = given["skip_bad_lines"] == "yes"
        return arguments | numbers(_COUNTS, int)

    def _given(self) -> dict[str, str]:
        return {
            name: box.value.strip()
            for name, box in self.boxes.items()
            if box.value.strip() and getattr(box, "index", None) != 0
        }

    def _row(self, options: _Options) -> ipywidgets.HBox:
        for name, offer in options.items():
            box = text_box(name, offer) if isinstance(offer, str) else dropdown(name, offer)
            self.boxes[name] = self._fields[name] = box
            if name in _FILES:
                self._fields[name] = FileField(box, self._on_change)
                self._fields[name].layout.width = "100%"
            else:
                box.observe(lambda _: self._on_change(), "value")
        return controls.row(*(self._fields[name] for name in options))


def _idle_options(replay: Replay) -> set[str]:
    simulation = replay._simulation
    requests, setup = simulation.log.requests, simulation.setup
    has_adapters = any(one.adapter for one in requests)
    has_times = any(one.start is not None for one in requests)
    applies = {
        ("tokenizer",): not simulation.log.hash_only,
        ("chat_template",): any(one.chat for one in requests),
        ("order", "max_num_seqs"): has_times,
        ("key adapters by", "adapters"): has_adapters,
        ("max_loras",): has_adapters and has_times,
        ("base_model",): has_adapters or any(one.base_model for one in requests),
        ("routing",): setup.replicas > 1,
        _SERVER_TIMES: has_times or setup.server is not None,
    }
    return {name for names, does in applies.items() if not does for name in names}


def _number(name: str, text: str, kind: type) -> Any:
    try:
        return kind(text.replace(",", "") if kind is int else text)
    except ValueError:
        wanted = "a whole number" if kind is int else "a number"
        raise WhymissError(f"{name} must be {wanted}, not {text!r:.60}.") from None


def _pairs(name: str, text: str) -> dict[str, str]:
    """`a=b, c=d`, or a dict as a message spells it."""
    try:
        if "{" in text:
            return dict(ast.literal_eval(text.removeprefix(f"{name}=")))
        pairs = (part.split("=", 1) for part in text.split(",") if part.strip())
        return {key.strip(): value.strip() for key, value in pairs}
    except (ValueError, SyntaxError, TypeError):
        raise WhymissError(f"{name} takes NAME=PATH, NAME=PATH, not {text!r:.60}.") from None
