"""Keeping one copy of a conversation's tokens, however many of its turns a log holds."""

from collections.abc import Iterable, Iterator
from typing import cast

from whymiss.prefix.requests.model import Request
from whymiss.prefix.requests.packing import ID_BYTES

UNSHARED_BYTES = 32 << 20
"""Until a log's tokens take this much, each request keeps its own."""
_STRIDE = 32 * ID_BYTES
_STRETCH = 16 * _STRIDE


class TokenSharing:
    """Lets requests borrow the tokens of a later one that goes on from them.

    Their `tokens` become a read-only memoryview of the same length. The next turn may differ in
    the last token of the output, which is never cached. `Request.ids` still gives their own.
    """

    def __init__(self) -> None:
        self._seen_bytes = 0
        self._conversations: dict[tuple[int, int], list[Request]] = {}
        """The turns so far, by the last whole stride that the latest one fed to the model."""
        self._stretches: set[tuple[int, int]] = set()
        """The start of each stretch in which a conversation ended. A search skips the others."""

    def add(self, request: Request) -> None:
        """Take the next request, whose tokens are final. Earlier ones may be changed in place."""
        tokens = request.tokens
        self._seen_bytes += len(tokens)
        length = request.prompt_length + request.output_length
        # In a hash-only trace an id stands for many tokens, and there is little to save.
        if self._seen_bytes <= UNSHARED_BYTES or len(tokens) != length * ID_BYTES:
            return
        if type(tokens) is not bytes:  # It already borrows, in the log that this one was made from.
            return
        turns = self._earlier_turns(tokens, request.prompt_length * ID_BYTES)
        if turns and turns[-1].output_length:
            turns[-1].last_id = int(turns[-1].ids(-1)[0])
        turns.append(request)
        # Like a binary counter: few copies are alive at once, and each turn is moved a few times.
        _lend_last(turns[-(len(turns) & -len(turns)) :])
        if end := request.fed_length * ID_BYTES // _STRIDE * _STRIDE:
            self._conversations[_place(tokens, end)] = turns
            self._stretches.add(_place(tokens, end // _STRETCH * _STRETCH))

    def finish(self) -> None:
        """Leave each conversation with one copy."""
        for turns in self._conversations.values():
            _lend_last(turns)

    def _earlier_turns(self, tokens: bytes, prompt_bytes: int) -> list[Request]:
        for end in self._possible_ends(tokens, prompt_bytes // _STRIDE * _STRIDE):
            if turns := self._conversations.get(place := _place(tokens, end)):
                latest = turns[-1]
                fed = memoryview(latest.tokens)[: latest.fed_length * ID_BYTES]
                if len(latest.tokens) < len(tokens) and tokens.startswith(fed):
                    return self._conversations.pop(place)
        return []

    def _possible_ends(self, tokens: bytes, last: int) -> Iterator[int]:
        for start in range(last // _STRETCH * _STRETCH, -1, -_STRETCH):
            if _place(tokens, start) in self._stretches:
                yield from range(min(last, start + _STRETCH - _STRIDE), start - 1, -_STRIDE)


def shared(requests: Iterable[Request]) -> list[Request]:
    """These requests, sharing their tokens as they are made."""
    sharing, made = TokenSharing(), []
    for request in requests:
        sharing.add(request)
        made.append(request)
    sharing.finish()
    return made


def lent(tokens: bytes) -> bytes:
    """Real bytes that start with these tokens, and may go on past them."""
    return tokens if type(tokens) is bytes else cast("bytes", memoryview(tokens).obj)


def _lend_last(turns: list[Request]) -> None:
    for turn in turns[:-1]:
        turn.tokens = cast("bytes", memoryview(turns[-1].tokens)[: len(turn.tokens)])


def _place(tokens: bytes, end: int) -> tuple[int, int]:
    return end, hash(tokens[end - _STRIDE : end])
