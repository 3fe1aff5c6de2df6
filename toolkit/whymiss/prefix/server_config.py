"""Builds a `Server` from what a real one reported, noting what was read and what was assumed.

Of several starts, the last that sized its pool is used. The groups come from the model's config if
that is on this machine. Otherwise they are the usual ones of its family, one recurrent and one full
group for another model with state, or else full attention. A log gives a CPU tier in GiB, so the
tier never evicts unless the log or the config also shows the size of a block.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Protocol, runtime_checkable

from whymiss import prose
from whymiss.analysis import Analysis
from whymiss.changes import differing
from whymiss.errors import WhymissError, check_choice
from whymiss.findings import Note, NoteKind
from whymiss.prefix.cache.model_config import (
    FULL,
    RECURRENT,
    Config,
    block_bytes,
    cache_groups,
    find_local_config,
    hybrid_block_size,
    raise_not_modelled,
    read_config,
)
from whymiss.prefix.cache.rules import RELEASES, Rules, nearest_release
from whymiss.prefix.cache.server import MAX_NUM_BLOCKS, Server, is_hybrid, window_of

_CONCURRENCY_ROUNDING = 0.006
"""A log gives the concurrency to two decimals."""
_POOL_FIELDS = ("tokens", "concurrency", "max_model_len")
_FAMILIES = {
    "GptOss": ("gpt-oss", ("sliding:128", FULL)),
    "Gemma2": ("Gemma 2", ("sliding:4096", FULL)),
    "Gemma3For": ("Gemma 3", (*["sliding:1024"] * 5, FULL)),
    "Gemma4": ("Gemma 4", (*["sliding:1024"] * 5, FULL)),
    "Qwen3Next": ("Qwen3-Next", (*[RECURRENT] * 3, FULL)),
    "Qwen3_5": ("Qwen3.5", (*[RECURRENT] * 3, FULL)),
}
"""By the start of an architecture's name, the groups that are usual in its family."""

_DEFAULTS: dict[str, Any] = {one.name: one.default for one in fields(Server)}
_ACCEPTED = "must be a wm.Server, or vLLM's start-up log or metrics page"
_LIMITS = ("max_num_seqs", "max_num_batched_tokens")
_INTERVAL = "prefix_cache_retention_interval"
_OFFLOAD = "offload_blocks"
_GIVE_THE_MODEL = "Give the server's model, whose config has them."
_NOT_MODELLED = {
    "Llama4": "Chunked local attention, which Llama 4 has,",
    **dict.fromkeys(("Whisper", "Bart", "T5", "Mllama"), "A model with cross-attention"),
}


@dataclass
class ServerFacts:
    """Holds what a start-up log or a metrics page says about a server. The unknown is None."""

    arguments: dict[str, Any] = field(default_factory=dict)
    """The arguments of `Server` that the source states directly."""
    release: tuple[int, ...] | None = None
    is_older: bool | None = None
    """Whether it precedes 0.35, which a metrics page shows without naming its release."""
    model: str | None = None
    architecture: str | None = None
    has_state: bool | None = None
    has_attention: bool | None = None
    window: int | None = None
    """The sliding window, if every layer has one."""
    tokens: int | None = None
    """The "KV cache size"."""
    concurrency: float | None = None
    max_model_len: int | None = None
    steps_in_flight: int | None = None
    speculative_tokens: int | None = None
    """By any method. `arguments` has them only for those that are modelled."""
    saves_states_in_steps: bool | None = None
    """Whether a request takes one more block of each recurrent group, as on a GPU."""
    group_sizes: Sequence[int] | None = None
    """The block size of each KV cache group."""
    kv_cache_dtype: str | None = None
    pool_gib: float | None = None
    """The memory of the pool, over all of an engine's GPUs."""
    offload_gib: float | None = None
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
        forgotten: dict[str, Any] = dict.fromkeys(_POOL_FIELDS) if is_replaced else {}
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
        if self.has_state or self.window or self.family or len(self.group_sizes or ()) > 1:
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
        """Work out the pool's blocks from the logged "KV cache size", or return 0 if unknown.

        That size is `max_model_len` times the requests of that length which fit at once. A window
        or a state takes few blocks however long the request, so it is not blocks times block size.
        """
        length = self.max_model_len
        if not (self.tokens and length):
            return (self.tokens or 0) // block_size if set(groups) == {FULL} else 0
        requests = self.tokens / length
        if self.concurrency and abs(requests - self.concurrency) > _CONCURRENCY_ROUNDING:
            requests = self.concurrency  # A release that counted the size in another way.

        def blocks(group: str) -> int:
            if group == RECURRENT:
                cached = (self.caches_prefixes is not False) * (
                    1 + bool(self.saves_states_in_steps)
                )
                return 1 + cached + (self.speculative_tokens or 0)
            if window := window_of(group):
                held = window - 1 + batched_tokens * (self.steps_in_flight or 1)
                return math.ceil(min(held, length) / block_size) + 1
            return math.ceil(length / block_size)

        return round(requests * sum(map(blocks, groups)))


@runtime_checkable
class DescribesServer(Protocol):
    """Marks an analysis that reports a server's settings: a start-up log's or a metrics page's."""

    def server_facts(self) -> ServerFacts: ...


class ResolvedServer(NamedTuple):
    """Holds the server to replay on, with the facts and notes that it came from."""

    server: Server | None
    release: str | None = None
    """The nearest to the server's own, if that is known."""
    notes: Sequence[Note] = ()
    facts: ServerFacts | None = None
    config: Config | None = None
    """That of its model, if that is known."""


def resolve_server(given: object, block_size: int | None, num_blocks: int | None) -> ResolvedServer:
    """Turn `replay`'s `server=` into a `Server`. What the caller states overrides what was read."""
    if given is None or isinstance(given, Server):
        return ResolvedServer(given)
    facts, nouns, damage = ServerFacts(), dict[str, None](), list[Note]()
    sizes = {"block_size": block_size, "num_blocks": num_blocks}
    stated: dict[str, Any] = {name: size for name, size in sizes.items() if size is not None}
    for part in given if isinstance(given, list | tuple) and given else [given]:
        if isinstance(part, Server):
            stated |= {name: one for name, one in vars(part).items() if one != _DEFAULTS[name]}
        elif isinstance(part, Mapping):
            for name in part:
                check_choice("A server's argument", name, _DEFAULTS)
            stated |= part
        elif isinstance(part, Analysis) and isinstance(part, DescribesServer):
            facts = facts.joined(part.server_facts())
            nouns[f"the {part.noun}"] = None
            damage += [note for note in part.notes() if note.kind == NoteKind.DAMAGE]
        else:
            what = f"a {part.noun}" if isinstance(part, Analysis) else f"{part!r:.60}"
            raise WhymissError(f"{_ACCEPTED}, not {what}.", option="server")
    if not nouns:
        config = None if stated.get("model") is None else read_config(stated["model"])
        stated["model"] = config
        return ResolvedServer(Server(**stated), config=config)
    resolver = _Resolver(facts, stated)
    notes = [*damage, *map(Note, resolver.notes(prose.listing(nouns)))]
    return ResolvedServer(resolver.server, resolver.release, notes, facts, resolver.config)


class _Resolver:
    """Fills in each argument of `Server` from the caller, the facts, the model or a default."""

    def __init__(self, facts: ServerFacts, stated: dict[str, Any]) -> None:
        self._facts, self._stated = facts, dict(stated)
        self._derived: list[str] = []
        self._assumed: list[str] = []
        self._warnings: list[str] = []
        self.release = nearest_release(facts.release) if facts.release else None
        self.config = self._model_config()
        groups = self._groups()
        found = {**facts.arguments, "groups": groups}
        found["block_size"] = size = found.get("block_size") or self._block_size(groups)
        found["num_blocks"] = self._num_blocks(groups, size)
        if set(groups) == {FULL}:
            found.pop(_INTERVAL, None)
        if (facts.offload_gib or found.get(_OFFLOAD)) and _OFFLOAD not in self._stated:
            found[_OFFLOAD] = self._offload_blocks(groups, size, found["num_blocks"])
        wanted = [*_LIMITS, *([_INTERVAL] if set(groups) != {FULL} else [])]
        self._assumed += [
            f"{name}={_DEFAULTS[name]:,}" for name in wanted if name not in found | self._stated
        ]
        self.server = Server(**(found | self._stated))

    def notes(self, source: str) -> Iterator[str]:
        facts = self._facts
        read = [
            f"{name}={value:,}" if type(value) is int else f"{name}={value}"
            for name, value in facts.arguments.items()
            if name not in self._stated and getattr(self.server, name) == value
        ]
        if facts.kv_cache_dtype:
            read.append(f"kv_cache_dtype={facts.kv_cache_dtype}")
        if facts.group_sizes:
            read.append(prose.count(len(facts.group_sizes), "KV cache group"))
        if facts.release:
            read.insert(0, f"vLLM {'.'.join(map(str, facts.release))}")
        parts = {
            f"Read from {source}": read or ["no setting that the replay uses"],
            "Worked out": self._derived,
            "Given": list(self._stated),
            "Assumed": self._assumed,
        }
        yield " ".join(f"{title}: {'; '.join(items)}." for title, items in parts.items() if items)
        yield from self._warnings
        if facts.disputed:
            yield (
                f"The sources disagree on {prose.listing(facts.disputed)}, so they may be of "
                "different servers. The last one was used."
            )
        if facts.caches_prefixes is False:
            yield (
                "Prefix caching is off on this server, so it hits nothing. The replay shows what "
                "--enable-prefix-caching would give."
            )
        if facts.is_older and is_hybrid(self.server):
            yield (
                "This server is older than vLLM 0.35, and may keep windows and states at other "
                "points. The replay follows 0.35's rules for those. Before 0.29 there is no "
                "--prefix-cache-retention-interval: 0.28 has VLLM_PREFIX_CACHE_RETENTION_INTERVAL."
            )
        if facts.not_modelled:
            yield f"The replay leaves out this server's {prose.listing(facts.not_modelled)}."
        if (facts.engines or 1) > 1:
            yield (
                f"This server has {facts.engines:,} engines, each with such a pool. To deal the "
                f"requests among them, set replicas to {facts.engines}."
            )

    def _model_config(self) -> Config | None:
        """Read the config of the model given, or of the logged one if it needs no download."""
        if (model := self._stated.pop("model", None)) is not None:
            if "groups" in self._stated:
                raise WhymissError("Give groups or model, not both.")
            return read_config(model)
        if "groups" in self._stated or not self._facts.model:
            return None
        path = find_local_config(self._facts.model)
        return read_config(path) if path else None

    def _groups(self) -> tuple[str, ...]:
        facts = self._facts
        if "groups" in self._stated:
            return tuple(Server(self._stated["groups"]).groups)
        if self.config is not None:
            groups = self._as_many_as_logged(cache_groups(self.config))
            self._derived.append(f"{_describe_groups(groups)}, from the model's config")
            return groups
        for start, what in _NOT_MODELLED.items():
            if (facts.architecture or "").startswith(start):
                raise_not_modelled(what)
        if facts.family:
            name, groups = facts.family[0], self._as_many_as_logged(facts.family[1])
            self._assumed.append(f"{_describe_groups(groups)}, as is usual for {name}")
        elif facts.has_state:
            groups = (RECURRENT,) if facts.has_attention is False else (RECURRENT, FULL)
            groups = self._as_many_as_logged(groups)
            self._assumed.append(f"{_describe_groups(groups)}, since the model has recurrent state")
        elif facts.window:
            self._derived.append(f"a window of {facts.window:,} tokens in every layer")
            return (f"sliding:{facts.window}",)
        else:
            groups = (FULL,)
            self._assumed.append("full attention in every layer")
        if facts.shows_a_hybrid and groups == (FULL,):
            self._warnings.append(
                "The size of this server's pool shows that its model has windows or recurrent "
                "state, so the replay's hit rate may be far too high. Its groups are unknown. "
                f"{_GIVE_THE_MODEL}"
            )
        elif len(set(facts.group_sizes or ())) > 1 or (facts.architecture or "").startswith(
            "Gemma4"
        ):
            self._warnings.append(
                "This model's groups can differ in block size, which is not modelled. Here they "
                "have one size, so the pool and the hits are approximate."
            )
        elif facts.shows_a_hybrid:
            self._warnings.append(f"The model's groups were assumed. {_GIVE_THE_MODEL}")
        return groups

    def _as_many_as_logged(self, groups: tuple[str, ...]) -> tuple[str, ...]:
        """Repeat the commonest kind of window or state until the log's count is reached."""
        others, logged = Counter(groups), len(self._facts.group_sizes or groups)
        full = others.pop(FULL, 0)
        if len(others) != 1 or logged == len(groups) or logged <= full:
            return groups
        return (*[*others] * (logged - full), *[FULL] * full)

    def _offload_blocks(self, groups: Sequence[str], size: int, pool: int | None) -> int:
        facts, gib = self._facts, self._facts.offload_gib or 0
        if set(groups) != {FULL}:
            self._warnings.append(
                "The replay leaves out this server's CPU tier, which is modelled only for full "
                "attention. It may serve what is called evicted here."
            )
            return 0
        if _OFFLOAD in facts.arguments:
            return int(facts.arguments[_OFFLOAD])
        if facts.pool_gib and pool:
            blocks, why = gib / facts.pool_gib * pool, f"the pool's {facts.pool_gib:g} GiB"
        elif self.config is not None:
            size = self._stated.get("block_size") or size
            each = block_bytes(self.config, size, len(groups), facts.kv_cache_dtype or "auto")
            blocks, why = gib * 2**30 / each, "the model's config"
        else:
            self._assumed.append(
                f"a CPU tier that never evicts, since the blocks in its {gib:g} GiB depend on the "
                "model's config"
            )
            return MAX_NUM_BLOCKS
        self._derived.append(f"{_OFFLOAD}={int(blocks):,}, from {gib:g} GiB and {why}")
        return min(int(blocks), MAX_NUM_BLOCKS)

    def _block_size(self, groups: Sequence[str]) -> int:
        if "block_size" in self._stated:
            return Server(block_size=self._stated["block_size"]).block_size or 1
        dtype = self._facts.kv_cache_dtype or "auto"
        if self.config is not None and (size := hybrid_block_size(self.config, groups, dtype)):
            self._derived.append(f"block_size={size:,}, from the size of the model's state")
            return size
        release = self.release or Rules().release
        size = RELEASES[release].block_size
        self._assumed.append(f"block_size={size}, the default of {release}")
        return size

    def _num_blocks(self, groups: Sequence[str], size: int) -> int | None:
        facts = self._facts
        if "num_blocks" in self._stated:
            return None
        blocks: int | None = facts.arguments.get("num_blocks")
        why = ""
        if not blocks:
            batched = (_DEFAULTS | self._stated | facts.arguments)["max_num_batched_tokens"]
            checked = Server(max_num_batched_tokens=batched).max_num_batched_tokens
            blocks = facts.pool_for(groups, size, checked)
            why = f"from a KV cache size of {facts.tokens or 0:,} tokens"
            if set(groups) != {FULL}:
                why += " and the blocks that the longest request takes in these groups"
        if not blocks:
            self._assumed.append("an unbounded pool")
            return None
        if (
            new_size := Server(block_size=self._stated.get("block_size")).block_size or size
        ) != size:
            blocks, why = blocks * size // new_size, "to hold as many tokens as the server's pool"
        if why:
            self._derived.append(f"num_blocks={blocks:,}, {why}")
        return blocks


def _describe_groups(groups: Sequence[str]) -> str:
    counts = Counter(groups).items()
    return prose.listing(prose.count(count, f"{group} group") for group, count in counts)
