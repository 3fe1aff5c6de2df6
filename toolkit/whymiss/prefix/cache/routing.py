"""Which replica serves each request."""

from collections.abc import Hashable, Iterable, Iterator

from whymiss.prefix.cache.rules import NO_KEYS
from whymiss.prefix.cache.runs import RunTree
from whymiss.prefix.requests.model import Log, Request

LOGGED = "logged"
"""Not a choice: it is how a log that names each request's replica is routed."""

_CLOSING_TOKENS = 8
"""The end of a prompt invites the reply, and the next turn may render that differently."""


def route(log: Log, replicas: int, routing: str) -> list[int]:
    """Each request's replica. Requests, conversations or adapters take turns as they appear."""
    if replicas == 1 or routing == "round_robin":
        return [index % replicas for index in range(len(log.requests))]
    groups: Iterable[Hashable]
    if routing == LOGGED:
        groups = (request.replica for request in log.requests)
    elif routing == "conversation":
        groups = _conversations(log)
    else:
        groups = (request.adapter and request.adapter.name for request in log.requests)
    turn: dict[Hashable, int] = {}
    return [turn.setdefault(group, len(turn)) % replicas for group in groups]


def _conversations(log: Log) -> Iterator[Hashable]:
    """Each request's conversation: by session id, first user message, or a prompt that grew."""
    tree, per_id = RunTree(1), log.tokens_per_id
    found: list[Hashable] = []
    for index, request in enumerate(log.requests):
        ids = request.prompt_length // per_id
        known, user = tree.add(index, request.tokens, NO_KEYS, ids, ids)
        conversation: Hashable = request.session or _opening(request)
        if conversation is None:
            length = log.requests[user].prompt_length
            closing = max(_CLOSING_TOKENS, per_id - 1)
            continues = known and known * per_id >= length - closing
            conversation = found[user] if continues and request.prompt_length >= length else index
        found.append(conversation)
        yield conversation


def _opening(request: Request) -> str | None:
    messages = request.chat.messages if request.chat else []
    return next((repr(message.parts) for message in messages if message.role == "user"), None)
