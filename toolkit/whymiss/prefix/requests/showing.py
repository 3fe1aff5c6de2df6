"""Decoding part of a prompt for display, with credentials hidden even where it cuts one."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from whymiss import credentials
from whymiss.prefix.requests.packing import unpack

_MARGINS = (64, 512, 4096)
"""Tokens to search on each side. A longer one is tried while the text may be one long secret."""
REACH = 2 * _MARGINS[-1]
"""No token further than this from a part is read."""
_BREAK = re.compile(r"[ ,<]|[^\x00-\x7f]")
"""What a key, a signature and the body of a PEM file never hold."""
_ENOUGH_BREAKS = 12


class ShowingDecoder:
    """Half of a credential no longer looks like one, so the tokens around a part are read too."""

    def __init__(self, decode: Callable[[list[int]], str], piece: Callable[[int], bytes]) -> None:
        self._decode = decode
        self._piece = lru_cache(4096)(piece)
        # Neighbouring blocks ask about the same stretch.
        self._secrets_in = lru_cache(64)(self._find_secrets)
        self._has_breaks = lru_cache(64)(self._finds_breaks)

    def text(self, ids: NDArray[np.uint32], start: int, end: int) -> str:
        """The text of `ids[start:end]`, with "(hidden)" for the tokens of each credential."""
        first, last = self._surroundings(ids, start, end)
        parts: list[str] = []
        done = start
        for low, high in self._secrets_in(ids[first:last].tobytes()):
            if first + high > done and first + low < end:
                if first + low > done or not parts:
                    parts += [self._decode(ids[done : first + low].tolist()), credentials.HIDDEN]
                done = first + high
        return "".join([*parts, self._decode(ids[done:end].tolist())])

    def _surroundings(self, ids: NDArray[np.uint32], start: int, end: int) -> tuple[int, int]:
        for margin in _MARGINS:
            first = max(start // margin - 1, 0) * margin
            if first == 0 or self._has_breaks(ids[first : first + margin].tobytes()):
                break
        for margin in _MARGINS:
            last = (end // margin + 2) * margin
            if last >= len(ids) or self._has_breaks(ids[last - margin : last].tobytes()):
                break
        return first, last

    def _finds_breaks(self, tokens: bytes) -> bool:
        return len(_BREAK.findall(self._decode(unpack(tokens)))) >= _ENOUGH_BREAKS

    def _find_secrets(self, tokens: bytes) -> list[tuple[int, int]]:
        """The first token of each credential, and the one after its last."""
        pieces = list(map(self._piece, unpack(tokens)))
        text = b"".join(pieces).decode(errors="surrogateescape")
        ends = list(accumulate(map(len, pieces)))

        def in_bytes(offset: int) -> int:
            return len(text[:offset].encode(errors="surrogateescape"))

        return [
            (bisect_right(ends, in_bytes(start)), bisect_left(ends, in_bytes(end)) + 1)
            for start, end in credentials.spans(text)
        ]
