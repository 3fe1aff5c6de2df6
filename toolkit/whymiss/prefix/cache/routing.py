"""Chooses the replica that serves each request.

By prefix, a request goes to the idlest replica that was sent its longest known prefix, unless that
has had over 1.25 times its share of the prompt tokens. A conversation is known by its `session_id`,
its first user message, or a prompt that grew.
"""

from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property

from whymiss.prefix.cache.radix_tree import RadixTree
from whymiss.prefix.cache.rules import NO_KEYS, Keys
from whymiss.prefix.requests.model import ID_BYTES, Log, Request

LOGGED = "logged"
"""The routing of a log that names each request's replica. Users cannot choose it."""

_CLOSING_TOKENS = 8
"""A prompt ends with the generation prompt, which the next turn may render differently."""
_MOST_LOAD = 1.25
"""Routing by prefix passes over a replica that has had this many times its share."""


class Router:
    """Routes one log. What it learns of the prompts serves any number of replicas."""

    def __init__(self, log: Log, block_size: int) -> None:
        self._log, self._block_size = log, block_size

    def route(self, replicas: int, routing: str) -> list[int]:
        """Route by prefix, or deal out requests, conversations or adapters in turn."""
        requests = self._log.requests
        if replicas == 1 or routing == "round_robin":
            return [index % replicas for index in range(len(requests))]
        if routing == "prefix":
            return self._by_prefix(replicas)
        groups: Iterable[Hashable]
        if routing == LOGGED:
            groups = (request.replica for request in requests)
        elif routing == "conversation":
            groups = self._conversations
        else:
            groups = (request.adapter and request.adapter.name for request in requests)
        turn: dict[Hashable, int] = {}
        return [turn.setdefault(group, len(turn)) % replicas for group in groups]

    def _by_prefix(self, replicas: int) -> list[int]:
        """Choose the idlest replica that was sent the longest known prefix, unless it is too busy.

        Load is the prompt tokens sent so far. Like a real router, this knows of no eviction.
        """
        chosen: list[int] = []
        loads, total = [0] * replicas, 0
        holders: dict[int, set[int]] = {}
        for request, (prefix, earlier) in zip(self._log.requests, self._prefixes, strict=True):
            holding = set[int]()
            if earlier >= 0:
                (holding := holders.setdefault(prefix, holding)).add(chosen[earlier])
            best = min(holding, key=loads.__getitem__, default=None)
            if best is None or loads[best] > _MOST_LOAD * total / replicas + request.prompt_length:
                best = loads.index(min(loads))
            holding.add(best)
            chosen.append(best)
            loads[best] += request.prompt_length
            total += request.prompt_length
        return chosen

    @cached_property
    def _prefixes(self) -> list[tuple[int, int]]:
        """For each request, a digest of its longest known prefix, and the last request with it."""
        ids = self._block_size // self._log.tokens_per_id
        tree, found = RadixTree(ids), []
        for index, request in enumerate(self._log.requests):
            own = request.base_model, request.adapter, request.salt
            blocks = request.prompt_length // self._block_size
            known, earlier = tree.add(index, request.tokens, Keys(own, {}), blocks, blocks)
            found.append((hash((own, request.tokens[: known * ids * ID_BYTES])), earlier))
        tree.clear()
        return found

    @cached_property
    def _conversations(self) -> list[Hashable]:
        return list(_conversations(self._log))


def _conversations(log: Log) -> Iterator[Hashable]:
    """Identify each request's conversation: by session, first user message or prompt prefix."""
    tree, per_id = RadixTree(1), log.tokens_per_id
    found: list[Hashable] = []
    for index, request in enumerate(log.requests):
        ids = request.prompt_length // per_id
        known, last_user = tree.add(index, request.tokens, NO_KEYS, ids, ids)
        conversation: Hashable = request.session or _opening(request)
        if conversation is None:
            length = log.requests[last_user].prompt_length
            closing = max(_CLOSING_TOKENS, per_id - 1)
            continues = known and known * per_id >= length - closing
            conversation = (
                found[last_user] if continues and request.prompt_length >= length else index
            )
        found.append(conversation)
        yield conversation


def _opening(request: Request) -> str | None:
    messages = request.chat.messages if request.chat else []
    return next((repr(message.parts) for message in messages if message.role == "user"), None)
