"""Declares every option of a replay, once, in `ReplayOptions`.

The command line and the workbench each make their flags or boxes from `INPUTS`. This module imports
no library, so that `--help` is quick.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from whymiss.errors import WhymissError

if TYPE_CHECKING:
    from whymiss.prefix.cache.rules import Rules

ORDERS = ("time", "file")
ROUTINGS = ("round_robin", "conversation", "adapter", "prefix")


class Topic(StrEnum):
    """Groups the options in `--help` and in the workbench's form."""

    MAIN = ""
    READING = "Reading the log"
    KEYS = "Keys and replicas"
    SERVER = "The server: sliding windows, recurrent state and requests that overlap"


@dataclass(frozen=True)
class Input:
    """Describes how a command or a form asks for an option."""

    topic: Topic
    type: type
    """A `dict` is given as NAME=PATH, and a `list` as paths. Both may be repeated."""
    help: str
    hint: str | Sequence[str]
    """What an empty box shows, or the choices, of which the first leaves the option unset."""
    flag: str = ""
    """Its flag, if that is not its name."""
    is_private: bool = False
    """Whether a redacted report leaves out its value."""


def _option(*asked: Any, default: Any = None, **more: Any) -> Any:
    return field(default=default, metadata={"input": Input(*asked, **more)})


@dataclass(frozen=True, kw_only=True)
class ReplayOptions:
    """Holds the arguments of `wm.replay`, whose docstring describes each."""

    block_size: int | None = _option(
        Topic.MAIN, int, "By default the file's, or the release's.", "default"
    )
    num_blocks: int | None = _option(
        Topic.MAIN, int, "Counts the null block. Unbounded if unset.", "as logged, or unbounded"
    )
    tokenizer: object = _option(
        Topic.MAIN,
        str,
        "A Hugging Face name or folder, or words.",
        "a Hugging Face name or folder",
        is_private=True,
    )
    fields: Mapping[str, str] | None = _option(
        Topic.READING,
        dict,
        "Where rows hold a thing. Repeatable.",
        "prompt=body.text, replica=pod",
        flag="--field",
        is_private=True,
    )
    skip_bad_lines: bool | None = _option(
        Topic.READING,
        bool,
        "Go on even if most lines are bad, or stop at the first.",
        ("unless most are bad", "yes", "no"),
        flag="--skip-bad-lines/--strict",
    )
    order: str = _option(
        Topic.READING, str, "Serve by time, or in the order of the file.", ORDERS, default="time"
    )
    chat_template: str | PathLike[str] | None = _option(
        Topic.READING, Path, "A path, or the template's text.", "the tokenizer's own"
    )
    rules: "str | Rules | None" = _option(
        Topic.KEYS,
        str,
        "vllm-0.36, vllm-0.35, vllm-0.20 or vllm-0.11. By default the log's, or vllm-0.35.",
        "the log's, or vllm-0.35",
    )
    base_model: str | None = _option(
        Topic.KEYS,
        str,
        "The model that is not an adapter.",
        "the model that is no adapter",
        is_private=True,
    )
    adapters: Mapping[str, object] | None = _option(
        Topic.KEYS,
        dict,
        "An adapter loaded at start. Repeatable.",
        "name=path, name=path",
        flag="--adapter",
        is_private=True,
    )
    replicas: int = _option(
        Topic.KEYS, int, "How many servers share the traffic.", "the log's, or 1", default=1
    )
    routing: str = _option(
        Topic.KEYS,
        str,
        "round_robin, conversation, adapter or prefix.",
        ROUTINGS,
        default="round_robin",
    )
    server: object = _option(
        Topic.SERVER,
        list,
        "Its start-up log or metrics page. Repeatable.",
        "its start-up log or metrics",
    )
    progress: bool = False

    @classmethod
    def from_inputs(cls, values: Mapping[str, Any]) -> Self:
        """Make the options from the typed values of `INPUTS`, where None leaves one unset."""
        given = {name: value for name, value in values.items() if value is not None}
        stated = {name: given.pop(name) for name in _SERVER_INPUTS if name in given}
        if "retention_interval" in stated:
            stated["prefix_cache_retention_interval"] = _interval(stated.pop("retention_interval"))
        server = [*given.pop("server", ()), *([stated] if stated else [])]
        return cls(**given, server=server or None)


# Arguments of `Server`, which join the files in `server`.
_SERVER_INPUTS = {
    "model": Input(
        Topic.SERVER,
        str,
        "A Hugging Face name, folder or config.json, for the groups.",
        "a name, folder or config.json",
        is_private=True,
    ),
    "groups": Input(
        Topic.SERVER, str, "Such as full,sliding:128,recurrent.", "full, sliding:128, recurrent"
    ),
    "retention_interval": Input(
        Topic.SERVER, str, "Also keep a window or a state every N tokens, or all.", "tokens, or all"
    ),
    "max_num_seqs": Input(Topic.SERVER, int, "The most requests at once.", "requests at once"),
    "max_num_batched_tokens": Input(
        Topic.SERVER, int, "The most tokens in a step.", "tokens in a step"
    ),
    "max_loras": Input(Topic.SERVER, int, "The most adapters at once.", "adapters at once"),
    "async_scheduling": Input(
        Topic.SERVER,
        bool,
        "Plan each step while the one before it runs.",
        ("as logged, or yes", "yes", "no"),
        flag="--async-scheduling/--no-async-scheduling",
    ),
    "offload_blocks": Input(Topic.SERVER, int, "Blocks in a CPU tier.", "blocks in CPU memory"),
    "speculative_tokens": Input(
        Topic.SERVER, int, "Tokens that EAGLE or MTP drafts in a step.", "drafts in a step"
    ),
    "step_seconds": Input(Topic.SERVER, float, "A step's modelled time.", "a step's modelled time"),
    "token_seconds": Input(
        Topic.SERVER, float, "What each token adds to it.", "what each token adds to it"
    ),
}
INPUTS: dict[str, Input] = {
    **{one.name: one.metadata["input"] for one in fields(ReplayOptions) if one.metadata},
    **_SERVER_INPUTS,
}


def parse_pairs(option: str, texts: Sequence[str]) -> dict[str, str] | None:
    """Read the NAME=PATH texts of an option."""
    pairs = {}
    for text in texts:
        name, _, path = map(str.strip, text.partition("="))
        if not (name and path):
            raise WhymissError(f"takes NAME=PATH, not {text!r:.60}.", option=option)
        pairs[name] = path
    return pairs or None


def _interval(text: str) -> int | None:
    if text.lower() in ("all", "none"):  # vLLM spells it None.
        return None
    try:
        return int(text.replace(",", ""))
    except ValueError:
        cause = f"must be a number of tokens, or all, not {text!r:.60}."
        raise WhymissError(cause, option="retention_interval") from None
