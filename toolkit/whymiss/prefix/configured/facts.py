"""What a start-up log or a metrics page says about a server, and what follows from that alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from whymiss.changes import differing
from whymiss.prefix.cache.server import FULL, RECURRENT, window_of

_PRINTED_TO = 0.006
"""A log gives the concurrency to two decimals."""
_OF_THE_POOL = ("tokens", "concurrency", "max_model_len")
_FAMILIES = {
    "GptOss": ("gpt-oss", ("sliding:128", FULL)),
    "Gemma2": ("Gemma 2", ("sliding:4096", FULL)),
    "Gemma3For": ("Gemma 3", (*["sliding:1024"] * 5, FULL)),
    "Gemma4": ("Gemma 4", (*["sliding:1024"] * 5, FULL)),
    "Qwen3Next": ("Qwen3-Next", (*[RECURRENT] * 3, FULL)),
    "Qwen3_5": ("Qwen3.5", (*[RECURRENT] * 3, FULL)),
}
"""By the start of an architecture's name, the groups that are usual in its family."""


@dataclass
class ServerFacts:
    """A result's `_server_facts()`. What it does not say is None."""

    arguments: dict[str, Any] = field(default_factory=dict)
    """Those of `Server` that it gives outright."""
    release: tuple[int, ...] | None = None
    is_older: bool | None = None
    """Whether it precedes 0.35, which a metrics page shows without naming its release."""
    model: str | None = None
    architecture: str | None = None
    has_state: bool | None = None
    has_attention: bool | None = None
    window: int | None = None
    """Of a model in which every layer slides."""
    tokens: int | None = None
    """The "KV cache size"."""
    concurrency: float | None = None
    max_model_len: int | None = None
    steps_in_flight: int | None = None
    speculative_tokens: int | None = None
    caches_prefixes: bool | None = None
    engines: int | None = None
    model_names: list[str] | None = None
    """What a request may call the base model."""
    adapters: dict[str, str] | None = None
    """The path of each adapter that it started with."""
    hit_rate: float | None = None
    not_modelled: list[str] = field(default_factory=list)
    disputed: list[str] = field(default_factory=list)
    """What its sources disagree on. The last one prevailed."""

    def joined(self, later: "ServerFacts") -> "ServerFacts":
        known = {name: value for name, value in vars(later).items() if value is not None}
        disputed = [
            f"{name} ({was} and {now})"
            for name, was, now in differing(self.arguments, later.arguments, in_both=True)
        ]
        # These only make sense together. Those of two starts would add up to a third pool.
        is_replaced = disputed or (later.tokens and later.max_model_len)
        forgotten: dict[str, Any] = dict.fromkeys(_OF_THE_POOL) if is_replaced else {}
        both = ServerFacts(**(vars(self) | forgotten | known))
        both.disputed = [*self.disputed, *disputed]
        both.arguments = self.arguments | later.arguments
        both.not_modelled = list(dict.fromkeys([*self.not_modelled, *later.not_modelled]))
        return both

    @property
    def family(self) -> tuple[str, tuple[str, ...]] | None:
        """The name and the usual groups of a hybrid family that the model belongs to."""
        name = self.architecture or ""
        return next((one for start, one in _FAMILIES.items() if name.startswith(start)), None)

    @property
    def shows_a_hybrid(self) -> bool:
        """Whether the model has windows or state, by its name or by the size of its pool."""
        if self.has_state or self.window or self.family:
            return True
        size: int | None = self.arguments.get("block_size")
        blocks: int | None = self.arguments.get("num_blocks")
        if not (self.tokens and self.max_model_len):
            return False
        if size and blocks:
            return abs(self.pool_for([FULL], size, 1) - blocks) > 1
        # With full attention alone, the size is whole blocks, give or take a float's rounding.
        size = size or 16
        return self.max_model_len % size == 0 and self.tokens % size not in (0, size - 1)

    def pool_for(self, groups: Sequence[str], block_size: int, batched_tokens: int) -> int:
        """The pool's blocks, from the "KV cache size", or 0 if that does not settle them.

        That size is `max_model_len` times the requests of that length which fit at once. A window
        or a state takes few blocks however long the request, so it is not blocks times block size.
        """
        length = self.max_model_len
        if not (self.tokens and length):
            return (self.tokens or 0) // block_size if set(groups) == {FULL} else 0
        requests = self.tokens / length
        if self.concurrency and abs(requests - self.concurrency) > _PRINTED_TO:
            requests = self.concurrency  # A release that counted the size in another way.

        def blocks(group: str) -> int:
            if group == RECURRENT:
                return 1 + (self.caches_prefixes is not False) + (self.speculative_tokens or 0)
            if window := window_of(group):
                held = window - 1 + batched_tokens * (self.steps_in_flight or 1)
                return math.ceil(min(held, length) / block_size) + 1
            return math.ceil(length / block_size)

        return round(requests * sum(map(blocks, groups)))
