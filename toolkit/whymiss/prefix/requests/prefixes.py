"""Sequences of ids with each shared prefix held once, as a saved replay stores them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from whymiss.prefix.requests.model import common_length
from whymiss.prefix.requests.packing import ID_BYTES
from whymiss.prefix.requests.sharing import lent


class Path(NamedTuple):
    """A sequence that starts with `shared` ids of an earlier path, its `parent`."""

    parent: int
    shared: int
    ids: bytes
    """All of them, packed."""


def paths_through(
    sequences: Sequence[bytes], needed: Sequence[int]
) -> tuple[list[Path], list[int]]:
    """Build a radix tree. Return its paths, and the number of the path that holds each sequence.

    That path is at least as long as the sequence, and has the same first `needed` ids.
    """
    paths, holders = [Path(0, 0, b"")], [0] * len(sequences)
    children: dict[tuple[int, int, bytes], int] = {}
    reached: dict[int, tuple[int, int]] = {}  # Sequences that view one buffer are compared once.
    # Longest first, so that a conversation is one path: its last turn.
    for index in sorted(range(len(sequences)), key=lambda index: -len(sequences[index])):
        ids, buffer = memoryview(sequences[index]), id(lent(sequences[index]))
        at, shared = reached.get(buffer, (0, 0))
        while shared < needed[index] or len(paths[at].ids) < len(ids):
            start = shared * ID_BYTES
            child = children.setdefault(
                (at, shared, bytes(ids[start : start + ID_BYTES])), len(paths)
            )
            if child == len(paths):
                paths.append(Path(at, shared, sequences[index]))
            at = child
            shared += common_length(ids[start:], memoryview(paths[at].ids)[start:])  # type: ignore[arg-type]
        holders[index], reached[buffer] = at, (at, shared)
    return paths, holders


def own_ids(paths: Sequence[Path]) -> Iterator[memoryview]:
    """Yield what each path adds to its parent."""
    return (memoryview(path.ids)[path.shared * ID_BYTES :] for path in paths)


def rebuilt(shapes: Sequence[tuple[int, int, int]], own: bytes) -> list[bytes]:
    """Make each path's ids from its parent, shared length and length, and the joined `own_ids`."""
    paths, done = [b""], 0
    for parent, shared, length in shapes[1:]:
        start, done = done, done + (length - shared) * ID_BYTES
        paths.append(b"".join([memoryview(paths[parent])[: shared * ID_BYTES], own[start:done]]))
    return paths
