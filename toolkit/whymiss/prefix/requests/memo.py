"""The ids of pieces of text that were met lately."""

from collections.abc import Callable, Iterable

MOST_BYTES = 24 << 20
"""For each of a memo's two generations."""
_ENTRY_BYTES = 150


class Memo(dict[str, bytes]):
    """Encodes a piece when it is first looked up. A dict, so that a hit runs no Python."""

    def __init__(self, encode: Callable[[str], bytes]) -> None:
        self._encode = encode
        self._older: dict[str, bytes] = {}
        self._room = MOST_BYTES

    def __missing__(self, piece: str) -> bytes:
        ids = self._older.get(piece) or self._encode(piece)
        if self._room < 0:
            # What is not asked for again before the next turnover is forgotten.
            self._older, self._room = dict(self), MOST_BYTES
            self.clear()
        self._room -= len(piece) + len(ids) + _ENTRY_BYTES
        self[piece] = ids
        return ids

    def joined(self, pieces: Iterable[str], between: bytes = b"") -> bytes:
        return between.join(map(self.__getitem__, pieces))
