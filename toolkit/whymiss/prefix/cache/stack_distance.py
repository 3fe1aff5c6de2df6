"""Finds what a pool that never evicts would have hit, and how large it had to be for each hit.

A simulation's radix trees keep every block that was ever stored, so no tokens are compared again.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from whymiss.prefix.cache.history import RequestOutcome
from whymiss.prefix.cache.radix_tree import RadixNode
from whymiss.prefix.cache.rules import RELEASES
from whymiss.prefix.cache.simulation import Simulation


class RegainedHit(NamedTuple):
    """Describes a hit that eviction cut short, as it would have been without any."""

    request: int
    blocks: int
    last_user: int
    num_blocks: int
    """A pool that keeps all of it."""


class _Path(msgspec.Struct, gc=False):
    """Joins nodes from a fork downwards, so that a conversation's history takes a single step."""

    fork: RadixNode
    ends: list[int] = []
    """Where each stretch of stored blocks with one last user ends, from the deepest up."""
    users: list[int] = []


class _FreeQueue:
    """Counts each request's blocks in an unbounded free queue, to give LRU stack distances."""

    _GROUP = 128

    def __init__(self) -> None:
        self._held: list[int] = []
        self._group_totals: list[int] = []

    def append(self, blocks: int) -> int:
        turn = len(self._held)
        self._held.append(blocks)
        if turn % self._GROUP == 0:
            self._group_totals.append(0)
        self._group_totals[-1] += blocks
        return turn

    def remove(self, turn: int, blocks: int) -> None:
        self._held[turn] -= blocks
        self._group_totals[turn // self._GROUP] -= blocks

    def depth(self, turn: int, position: int) -> int:
        """Return an upper bound on the blocks evicted later than a request's block `position`."""
        next_group = turn // self._GROUP + 1
        later = sum(self._held[turn + 1 : next_group * self._GROUP])
        return min(self._held[turn], position) + later + sum(self._group_totals[next_group:])


def regained_hits(simulation: Simulation) -> Iterator[RegainedHit]:
    """Yield each request that would hit more if its pool, serving one at a time, never evicted."""
    log, size, outcomes = simulation.log, simulation.setup.block_size, simulation.outcomes
    queues_partial = not RELEASES[simulation.setup.rules.release].reuses_partial_first
    turns = [0] * len(outcomes)
    starts = sorted({0, *log.resets})
    for first, after in zip(starts, [*starts[1:], len(outcomes)], strict=True):
        paths = _paths(outcomes[first:after])
        queues: defaultdict[int, _FreeQueue] = defaultdict(_FreeQueue)
        for index, outcome in enumerate(outcomes[first:after], first):
            if outcome.status == "rejected":
                continue
            request, queue = log.requests[index], queues[simulation.pool_of(index)]
            limit = (request.prompt_length - 1) // size if request.reads_cache else 0
            reused = _use(paths, outcome.last_node, index, limit)
            if reused and reused[-1][1] > outcome.hit_blocks:
                _, hit, last_user = reused[-1]
                # Add the null block, and the partial block of whichever request is running.
                needed = queue.depth(turns[last_user], hit) + 2
                to_run = simulation.blocks_to_run(request.fed_length)
                yield RegainedHit(index, hit, last_user, max(needed, to_run))
            for start, end, user in reused:
                queue.remove(turns[user], end - start)
            full, partial = divmod(outcome.computed_length, size)
            turns[index] = queue.append(full + (queues_partial and partial > 0))


def _paths(outcomes: Sequence[RequestOutcome]) -> dict[RadixNode, _Path]:
    """Put each node on the path of the last request that passed through it."""
    paths: dict[RadixNode, _Path] = {}
    for outcome in reversed(outcomes):
        node: RadixNode = outcome.last_node
        path = _Path(node)
        while node.parent and node not in paths:
            paths[node] = path
            path.fork = node = node.parent
    return paths


def _use(
    paths: dict[RadixNode, _Path], node: RadixNode, index: int, limit: int
) -> list[tuple[int, int, int]]:
    """Store the blocks up to a node, and hit those before `limit` that were there.

    Return the start, end and last user of each stretch of the hit, in order. A block that is
    computed again keeps its last user, because a look-up finds the older copy.
    """
    reused: list[tuple[int, int, int]] = []
    while node.parent:
        path = paths[node]
        start, ends, users = path.fork.end, path.ends, path.users
        stored = ends[0] if ends else start
        hit, own = min(stored, node.end, limit), []
        while start < hit:
            own.append((start, start := min(ends[-1], hit), users[-1]))
            if ends[-1] == start:
                del ends[-1], users[-1]
        if own:
            reused[:0] = own
            ends.append(hit)
            users.append(index)
        if stored < node.end:
            ends.insert(0, node.end)
            users.insert(0, index)
        node = path.fork
    return reused
