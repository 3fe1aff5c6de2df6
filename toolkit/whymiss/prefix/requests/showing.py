"""Decoding part of a prompt for display, with credentials hidden even where it cuts one."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from whymiss import credentials
from whymiss.credentials import Secrets
from whymiss.prefix.requests.packing import unpack

REACH = 8192
"""How many tokens a credential, with what gives it away, is taken to span at most."""
_NONE_KNOWN = Secrets()


class SecretTokens(NamedTuple):
    """A credential and the tokens that hold it, from `start` up to `end`."""

    start: int
    end: int
    secret: str
    offset: int
    """The bytes of the first token that come before it."""


class ShowingDecoder:
    """Half of a credential no longer looks like one, so each is found once, in the whole text."""

    def __init__(self, decode: Callable[[list[int]], str], piece: Callable[[int], bytes]) -> None:
        self._decode = decode
        self.piece = cache(piece)
        self._secrets_in = lru_cache(256)(self.secrets_in)

    def text(
        self,
        ids: NDArray[np.uint32],
        start: int,
        end: int,
        known: Secrets = _NONE_KNOWN,
        whole: bytes | None = None,
    ) -> str:
        """Decode `ids[start:end]`, with "(hidden)" for the tokens of each credential.

        `whole` is a packed sequence that starts with `ids`, where several share one.
        """
        parts: list[str] = []
        done = start
        for low, high, _, _ in self._secrets_in(whole or ids.tobytes(), known):
            if high > done and low < min(end, len(ids)):
                if low > done or not parts:
                    parts += [self._decode(ids[done:low].tolist()), credentials.HIDDEN]
                done = high
        return "".join([*parts, self._decode(ids[done:end].tolist())])

    def spelled(self, ids: Sequence[int]) -> str:
        """Join the tokens' pieces. Unlike decoding, this keeps every byte."""
        return b"".join(map(self.piece, ids)).decode(errors="surrogateescape")

    def secrets_in(self, tokens: bytes, known: Secrets) -> list[SecretTokens]:
        text = self.spelled(ids := unpack(tokens))
        spans = known.spans(text)
        starts = list(accumulate(map(len, map(self.piece, ids)), initial=0)) if spans else []
        found, done, high = [], 0, 0
        for start, end in spans:
            low = high + len(text[done:start].encode(errors="surrogateescape"))
            high, done = low + len(text[start:end].encode(errors="surrogateescape")), end
            first = bisect_right(starts, low) - 1
            last = bisect_left(starts, high)
            found.append(SecretTokens(first, last, text[start:end], low - starts[first]))
        return found
