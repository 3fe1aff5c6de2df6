"""Defines `wm.Server`: a model's KV cache groups, its pool, its scheduler's limits and a clock."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real

from whymiss.errors import WhymissError, checked_count
from whymiss.prefix.cache.model_config import (
    FULL,
    RECURRENT,
    ModelOrConfig,
    cache_groups,
    hybrid_block_size,
    read_config,
)

MAX_BLOCK_SIZE = 1 << 20
MAX_NUM_BLOCKS = 1 << 40
MAX_DRAFTS = 1024

_UNSTATED = (FULL,)
_MAX_GROUPS = 256
_MAX_COUNT = 1 << 40
_MAX_SECONDS = 3600
_SLIDING = re.compile(r"sliding:([1-9][0-9]{0,11})")
_NOT_MODELLED = {
    "chunked": "chunked local attention",
    "cross": "cross-attention",
    "encoder": "encoder attention",
    "sink": "attention with sink blocks",
}


@dataclass(frozen=True)
class Server:
    """Describes a vLLM server to replay a log on, with requests that overlap in time.

    The scheduler, and the rules for windows and state, are vLLM 0.35's whatever `rules` says. From
    `model`, a recurrent model's block size is known for gated delta nets, Mamba 2 and short
    convolutions. Give `block_size` for any other, or if the server logs another.

    Args:
        groups: The model's KV cache groups, which share one pool. Each is "full",
            "sliding:WINDOW" or "recurrent".
        block_size: Tokens in a block. By default what `replay` would use.
        num_blocks: Blocks in the pool, counting vLLM's null block. None is unbounded.
        max_num_seqs: The most requests that run at once.
        max_num_batched_tokens: The most tokens in one step.
        max_loras: The most adapters that run at once. None is no limit.
        prefix_cache_retention_interval: Also keep a window or a state every so many tokens.
            0 keeps only vLLM's few points, and None keeps all that are computed.
        async_scheduling: Plan each step while the one before it runs, as vLLM does by default.
        offload_blocks: Blocks in a CPU tier, which serves what the pool has evicted. It needs
            full attention in every layer.
        speculative_tokens: Tokens that EAGLE or MTP drafts in a step. All are taken as rejected.
        step_seconds: What each step takes on the modelled clock.
        token_seconds: What each token in a step adds to that.
        model: A Hugging Face name, folder, config.json or config, in place of `groups`. With
            recurrent state it also sets the default `block_size`. It is read once, and not kept.
    """

    groups: Sequence[str] = _UNSTATED
    _: KW_ONLY
    block_size: int | None = None
    num_blocks: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 8192
    max_loras: int | None = None
    prefix_cache_retention_interval: int | None = 0
    async_scheduling: bool = True
    offload_blocks: int = 0
    speculative_tokens: int = 0
    step_seconds: float = 0.01
    token_seconds: float = 0.00005
    model: ModelOrConfig | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.model is not None:
            _take_from_model(self)
        checked: dict[str, object] = {"groups": _checked_groups(self.groups)}
        for name, least, most in (
            ("max_num_seqs", 1, _MAX_COUNT),
            ("max_num_batched_tokens", 1, _MAX_COUNT),
            ("offload_blocks", 0, MAX_NUM_BLOCKS),
            ("speculative_tokens", 0, MAX_DRAFTS),
        ):
            checked[name] = checked_count(name, getattr(self, name), least, most)
        for name, least, most in (
            ("block_size", 1, MAX_BLOCK_SIZE),
            ("num_blocks", 2, MAX_NUM_BLOCKS),
            ("max_loras", 1, _MAX_COUNT),
            ("prefix_cache_retention_interval", 0, _MAX_COUNT),
        ):
            if (value := getattr(self, name)) is not None:
                checked[name] = checked_count(name, value, least, most)
        for name in ("step_seconds", "token_seconds"):
            checked[name] = _checked_seconds(name, getattr(self, name))
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        _check_interval(self)
        if not isinstance(self.async_scheduling, bool):
            raise WhymissError(
                f"async_scheduling must be True or False, not {self.async_scheduling!r:.60}."
            )
        if self.offload_blocks and is_hybrid(self):
            raise WhymissError("A CPU tier for windows or recurrent state is not modelled.")


def window_of(group: str) -> int | None:
    """Return the tokens in a sliding group's window, or None for another kind."""
    found = _SLIDING.fullmatch(group)
    return int(found[1]) if found else None


def is_hybrid(server: Server | None) -> bool:
    """Tell whether some group can resume only where a window or a state was kept."""
    return server is not None and any(group != FULL for group in server.groups)


def _take_from_model(server: Server) -> None:
    if server.groups is not _UNSTATED:
        raise WhymissError("Give groups or model, not both.")
    settings = read_config(server.model)
    object.__setattr__(server, "model", None)
    object.__setattr__(server, "groups", cache_groups(settings))
    if server.block_size is None:
        object.__setattr__(server, "block_size", hybrid_block_size(settings, server.groups))


def _checked_groups(groups: object) -> tuple[str, ...]:
    if isinstance(groups, str):
        groups = [group.strip() for group in groups.split(",")]
    listed = tuple(groups) if isinstance(groups, Iterable) else ()
    if not 0 < len(listed) <= _MAX_GROUPS or not all(isinstance(one, str) for one in listed):
        raise WhymissError(
            f'groups must list 1 to {_MAX_GROUPS} kinds of layer, such as ["full", "sliding:128"].'
        )
    for group in listed:
        if group not in (FULL, RECURRENT) and (window_of(group) or 0) < 2:
            known = next((name for word, name in _NOT_MODELLED.items() if word in group), None)
            raise WhymissError(
                f"The group {group!r:.60}{f' ({known})' if known else ''} is not modelled. A group "
                'is "full", "recurrent" or "sliding:WINDOW", with a window of 2 tokens or more.'
                + (" For a model's name or folder, pass model=." if "/" in group else "")
            )
    return listed


def _checked_seconds(name: str, value: object) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not 0 <= (seconds := float(value)) <= _MAX_SECONDS:  # type: ignore[arg-type]
        raise WhymissError(f"{name} must be from 0 to {_MAX_SECONDS:,} seconds, not {value!r:.60}.")
    return seconds


def _check_interval(server: Server) -> None:
    """Refuse the intervals with which vLLM would not start."""
    interval, size = server.prefix_cache_retention_interval, server.block_size
    if interval and not is_hybrid(server):
        raise WhymissError(
            "prefix_cache_retention_interval applies only to sliding and recurrent groups, and "
            "this server has none. Leave it at 0."
        )
    if interval and size and interval % size:
        raise WhymissError(
            f"prefix_cache_retention_interval must be a multiple of the block size, {size:,}, "
            f"and {interval:,} is not."
        )
