"""Serves a request log from one simulated pool for each base model and replica."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import msgspec
import numpy as np

from whymiss.errors import WhymissError, check_choice, checked_count
from whymiss.prefix.cache.history import PoolSnapshot, RecordedNode, RequestOutcome
from whymiss.prefix.cache.model_config import RECURRENT, block_bytes, read_config
from whymiss.prefix.cache.pool import Pool
from whymiss.prefix.cache.routing import LOGGED, Router
from whymiss.prefix.cache.rules import FIXED_SEED, RELEASES, KeyBuilder, Rules, hash_chain
from whymiss.prefix.cache.scheduler.kv_cache_manager import KVCacheManager
from whymiss.prefix.cache.scheduler.scheduler import Scheduler, serve_log
from whymiss.prefix.cache.server import MAX_BLOCK_SIZE, MAX_NUM_BLOCKS, Server, is_hybrid
from whymiss.prefix.options import ROUTINGS
from whymiss.prefix.requests.model import Log, Request

MAX_REPLICAS = 4096
MAX_EXPANDED_BYTES = 4 << 30
_MANY_REQUESTS = 50_000


@dataclass(frozen=True)
class Setup:
    """Describes the servers that a log is replayed on."""

    rules: Rules
    block_size: int
    num_blocks: int | None = None
    replicas: int = 1
    routing: str = "round_robin"
    server: Server | None = None
    """Its `block_size` and `num_blocks` are set to those above."""
    kv_cache_dtype: str = "auto"
    token_gib: float | None = None
    """A block's memory for each of its tokens, if the server's model was given."""
    offload_gib: float | None = None
    """The size of the CPU tier, as the server's log gave it."""

    def __post_init__(self) -> None:
        self._check_count("block_size", 1, MAX_BLOCK_SIZE)
        self._check_count("replicas", 1, MAX_REPLICAS)
        if self.num_blocks is not None:
            # One of them is the null block.
            self._check_count("num_blocks", 2, MAX_NUM_BLOCKS)
        if self.routing != LOGGED:
            check_choice("routing", self.routing, ROUTINGS)
        if self.server:
            sized = replace(self.server, block_size=self.block_size, num_blocks=self.num_blocks)
            object.__setattr__(self, "server", sized)
            if sized.prefix_cache_retention_interval and not self.takes_an_interval:
                raise WhymissError(
                    f"With recurrent state, {self.rules.release} starts only if "
                    "prefix_cache_retention_interval is 0 or None."
                )

    def _check_count(self, name: str, least: int, most: int) -> None:
        object.__setattr__(self, name, checked_count(name, getattr(self, name), least, most))

    @property
    def takes_an_interval(self) -> bool:
        """Whether the server starts with a `prefix_cache_retention_interval` above 0."""
        has_state = self.server is not None and RECURRENT in self.server.groups
        return not has_state or RELEASES[self.rules.release].spaces_states

    def block_gib(self, model: Any = None) -> float | None:
        """Size one block over all of its GPUs: of this model, or else of the server's own."""
        if model is None:
            return self.token_gib and self.token_gib * self.block_size
        groups = len(self.server.groups) if self.server else 1
        return block_bytes(read_config(model), self.block_size, groups, self.kv_cache_dtype) / 2**30

    @property
    def has_known_root(self) -> bool:
        """Whether the hashes can be repeated. If not, vLLM starts its chains from random bytes."""
        fixed = RELEASES[self.rules.release].fixed_root and "sha256" in self.rules.algorithm
        return fixed or self.rules.seed is not None or "PYTHONHASHSEED" in os.environ

    @property
    def seed(self) -> str:
        if self.rules.seed is not None:
            return str(self.rules.seed)
        return os.environ.get("PYTHONHASHSEED", FIXED_SEED)


class Simulation:
    """Serves a log's requests, and holds the history.

    Without a server they go one at a time through `pools`, and more can be added afterwards.
    With one they go through `schedulers`.
    """

    def __init__(self, log: Log, setup: Setup, replica_of: list[int] | None = None) -> None:
        """Serve the log. `replica_of` places each request, in place of the setup's routing."""
        self.log = log = _at_block_size(log, setup.block_size)
        self.setup = setup
        if len(log.requests) >= _MANY_REQUESTS:
            gc.collect()  # The pools of an earlier what-if are large, and full of cycles.
        self.key_builder = KeyBuilder(setup.rules, setup.block_size)
        models = dict.fromkeys(request.base_model for request in log.requests) or [None]
        self._models = {model: number for number, model in enumerate(models)}
        self.pool_count = setup.replicas * len(self._models)
        self.pools: list[Pool] = []
        self.schedulers: list[Scheduler] = []
        self.outcomes: list[RequestOutcome] = []
        with without_garbage_collection():
            self.replica_of = replica_of or Router(log, setup.block_size).route(
                setup.replicas, setup.routing
            )
            if server := setup.server:
                self.schedulers = [self._new_scheduler(server) for _ in range(self.pool_count)]
                self.outcomes = serve_log(log, self.schedulers, self.pool_of, self.key_builder)
            else:
                self.pools = [self._new_pool() for _ in range(self.pool_count)]
                for index, request in enumerate(log.requests):
                    self._serve(index, request)

    @property
    def prompt_tokens(self) -> int:
        return sum(request.prompt_length for request in self.log.requests)

    @property
    def cached_tokens(self) -> int:
        return self.setup.block_size * sum(outcome.hit_blocks for outcome in self.outcomes)

    @property
    def offloaded_tokens(self) -> int:
        """The part of `cached_tokens` that came from the CPU tier."""
        scheduled = (outcome.scheduling for outcome in self.outcomes)
        return self.setup.block_size * sum(one.offloaded_blocks for one in scheduled if one)

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / max(self.prompt_tokens, 1)

    @property
    def is_serial(self) -> bool:
        """Whether the requests were served one at a time."""
        return not self.setup.server or all(one.start is None for one in self.log.requests)

    @cached_property
    def roots(self) -> list[RecordedNode]:
        """The root of each pool's radix tree, with every node's history written."""
        caches = [scheduler.cache for scheduler in self.schedulers]
        for cache in caches:
            cache.block_index.write_history(cache.pool.changes)
        return [cache.block_index.root for cache in caches] or [pool.root for pool in self.pools]

    def timelines(self) -> list[list[PoolSnapshot]]:
        """List each pool's snapshots, numbered as by `pool_of`. Empty without a server."""
        return [scheduler.timeline() for scheduler in self.schedulers]

    def resume_points(self) -> dict[RecordedNode, list[int]]:
        """List, for each node, the boundaries from which a hybrid model could resume."""
        schedulers = self.schedulers if is_hybrid(self.setup.server) else []
        found = (scheduler.cache.resume_points() for scheduler in schedulers)
        return {node: points for by_node in found for node, points in by_node.items()}

    def blocks_to_run(self, tokens: int) -> int:
        """Return a `num_blocks` in which a request of this length can run alone."""
        if self.schedulers:
            return self.schedulers[0].cache.blocks_to_run(tokens)
        return -(-tokens // self.setup.block_size) + 1

    def pool_of(self, index: int) -> int:
        """Return the number of a request's pool. Each base model has its own replicas."""
        model = self._models.get(self.log.requests[index].base_model, 0)
        return model * self.setup.replicas + self.replica_of[index]

    def replica_name(self, index: int) -> str | int | None:
        """Return a request's replica as the log names it, or else by number."""
        is_logged = self.setup.routing == LOGGED
        return self.log.requests[index].replica if is_logged else self.replica_of[index]

    def rerun(self, log: Log | None = None, **changes: object) -> Self:
        """Run a new simulation with another log or a changed setup."""
        return type(self)(log or self.log, replace(self.setup, **changes))  # type: ignore[arg-type]

    def producers(self, request: Request) -> list[int]:
        """List the request that computed each block that `request` would hit next."""
        segments = self.pools[0].look_up(request, self.key_builder(request))
        return [one.last.producer_of(block) for one in segments for block in one.blocks]

    def append(self, request: Request) -> RequestOutcome:
        """Serve one more request, with its output, on the first replica."""
        self.log.requests.append(request)
        self.replica_of.append(0)
        self._serve(len(self.outcomes), request)
        return self.outcomes[-1]

    def block_hashes(self, index: int) -> list[str]:
        """Compute vLLM's hash of each full block of a request's prompt and output."""
        request, size = self.log.requests[index], self.setup.block_size
        count = (request.prompt_length + request.output_length) // size
        width = size // self.log.tokens_per_id
        rows = request.ids(0, count * width).reshape(count, width).tolist()
        keyed = zip(rows, map(self.key_builder(request).at, range(count)), strict=True)
        digests = hash_chain(keyed, self.setup.rules.algorithm, self.setup.seed)
        return [digest.hex() for digest in digests]

    def _new_pool(self) -> Pool:
        return Pool(
            self.setup.block_size,
            self.setup.num_blocks,
            reuses_partial_first=RELEASES[self.setup.rules.release].reuses_partial_first,
            tokens_per_id=self.log.tokens_per_id,
        )

    def _new_scheduler(self, server: Server) -> Scheduler:
        release, size = RELEASES[self.setup.rules.release], self.setup.block_size
        return Scheduler(server, KVCacheManager(server, size, self.log.tokens_per_id, release))

    def _serve(self, index: int, request: Request) -> None:
        if index in self.log.resets:
            for pool in self.pools:
                pool.reset(index)
        pool = self.pools[self.pool_of(index)]
        self.outcomes.append(
            pool.serve(index, request, self.key_builder(request), request.fed_length)
        )


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause the collector. Building a tree frees nothing, yet each pass would walk it all."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _at_block_size(log: Log, block_size: int) -> Log:
    """Repeat each id of a hash-only trace if the blocks are smaller than the trace's own."""
    if block_size % log.tokens_per_id == 0:
        return log
    repeats, remainder = divmod(log.tokens_per_id, block_size)
    if remainder:
        raise WhymissError(
            f"This trace has one hash for every {log.tokens_per_id} tokens, so block_size must "
            f"divide that or be a multiple of it. {block_size} is neither."
        )
    if repeats * sum(len(request.tokens) for request in log.requests) > MAX_EXPANDED_BYTES:
        raise WhymissError(
            f"At block_size={block_size} this trace would take more than the limit of "
            f"{MAX_EXPANDED_BYTES >> 30} GiB. Use larger blocks, up to its own {log.tokens_per_id}."
        )
    requests = [
        msgspec.structs.replace(request, tokens=np.repeat(request.ids(), repeats).tobytes())
        for request in log.requests
    ]
    return replace(log, requests=requests, tokens_per_id=block_size)
