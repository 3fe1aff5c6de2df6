"""Stores tokens that several requests share once: in memory, and as a radix tree for saving."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, cast

from whymiss.prefix.requests.model import Request, common_length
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
        _share_last(turns[-(len(turns) & -len(turns)) :])
        if end := request.fed_length * ID_BYTES // _STRIDE * _STRIDE:
            self._conversations[_stride_key(tokens, end)] = turns
            self._stretches.add(_stride_key(tokens, end // _STRETCH * _STRETCH))

    def finish(self) -> None:
        """Leave each conversation with one copy."""
        for turns in self._conversations.values():
            _share_last(turns)

    def _earlier_turns(self, tokens: bytes, prompt_bytes: int) -> list[Request]:
        for end in self._possible_ends(tokens, prompt_bytes // _STRIDE * _STRIDE):
            if turns := self._conversations.get(place := _stride_key(tokens, end)):
                latest = turns[-1]
                fed = memoryview(latest.tokens)[: latest.fed_length * ID_BYTES]
                if len(latest.tokens) < len(tokens) and tokens.startswith(fed):
                    return self._conversations.pop(place)
        return []

    def _possible_ends(self, tokens: bytes, last: int) -> Iterator[int]:
        for start in range(last // _STRETCH * _STRETCH, -1, -_STRETCH):
            if _stride_key(tokens, start) in self._stretches:
                yield from range(min(last, start + _STRETCH - _STRIDE), start - 1, -_STRIDE)


def with_shared_tokens(requests: Iterable[Request]) -> list[Request]:
    """List these requests, sharing their tokens as they are made."""
    sharing, made = TokenSharing(), []
    for request in requests:
        sharing.add(request)
        made.append(request)
    sharing.finish()
    return made


def backing_bytes(tokens: bytes) -> bytes:
    """Return the buffer behind `tokens`. It may be longer than `tokens`."""
    return tokens if type(tokens) is bytes else cast("bytes", memoryview(tokens).obj)


def _share_last(turns: list[Request]) -> None:
    for turn in turns[:-1]:
        turn.tokens = cast("bytes", memoryview(turns[-1].tokens)[: len(turn.tokens)])


def _stride_key(tokens: bytes, end: int) -> tuple[int, int]:
    return end, hash(tokens[end - _STRIDE : end])


class RadixPath(NamedTuple):
    """Holds a sequence that starts with `shared` ids of an earlier path, its `parent`."""

    parent: int
    shared: int
    ids: bytes
    """All of them, packed."""


def build_paths(
    sequences: Sequence[bytes], needed: Sequence[int]
) -> tuple[list[RadixPath], list[int]]:
    """Build a radix tree. Return its paths, and the number of the path that holds each sequence.

    That path is at least as long as the sequence, and has the same first `needed` ids.
    """
    paths, holders = [RadixPath(0, 0, b"")], [0] * len(sequences)
    children: dict[tuple[int, int, bytes], int] = {}
    reached: dict[int, tuple[int, int]] = {}  # Sequences that view one buffer are compared once.
    # Longest first, so that a conversation is one path: its last turn.
    for index in sorted(range(len(sequences)), key=lambda index: -len(sequences[index])):
        ids, buffer = memoryview(sequences[index]), id(backing_bytes(sequences[index]))
        at, shared = reached.get(buffer, (0, 0))
        while shared < needed[index] or len(paths[at].ids) < len(ids):
            start = shared * ID_BYTES
            child = children.setdefault(
                (at, shared, bytes(ids[start : start + ID_BYTES])), len(paths)
            )
            if child == len(paths):
                paths.append(RadixPath(at, shared, sequences[index]))
            at = child
            shared += common_length(ids[start:], memoryview(paths[at].ids)[start:])  # type: ignore[arg-type]
        holders[index], reached[buffer] = at, (at, shared)
    return paths, holders


def own_ids(paths: Sequence[RadixPath]) -> Iterator[memoryview]:
    """Yield what each path adds to its parent."""
    return (memoryview(path.ids)[path.shared * ID_BYTES :] for path in paths)


def rebuild_paths(shapes: Sequence[tuple[int, int, int]], own: bytes) -> list[bytes]:
    """Make each path's ids from its parent, shared length and length, and the joined `own_ids`."""
    paths, done = [b""], 0
    for parent, shared, length in shapes[1:]:
        start, done = done, done + (length - shared) * ID_BYTES
        paths.append(b"".join([memoryview(paths[parent])[: shared * ID_BYTES], own[start:done]]))
    return paths
