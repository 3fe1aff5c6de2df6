"""Finds the requests that hold a phrase, an id or a block's hash."""

import re
from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from whymiss.prefix.causes.diagnosis import Diagnosis

BY_ID = -1
"""Stands for the token of a request that was found by its id."""

_CONTEXT = 16
"""The shared tokens that are indexed again with each request, for a phrase that starts in them."""
_HASH = re.compile(r"[0-9a-f]{8,}")


class RequestSearch:
    """Searches one replay. Each answer maps a request's index to the token where it was found."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self._diagnosis, self._log = diagnosis, diagnosis.log

    def anything(self, wanted: str) -> NDArray[np.int64]:
        """Search ids, then text, then hashes. An empty search only builds the index."""
        name = wanted.strip()
        ids = [at for at, one in enumerate(self._log.requests) if name and name in one.id]
        ids.sort(key=lambda at: self._log.requests[at].id != name)
        found = dict.fromkeys(ids, BY_ID) | self.phrase(wanted) or self._hash(name)
        return np.array(list(found.items()), np.int64).reshape(-1, 2)

    def phrase(self, text: str) -> dict[int, int]:
        """Find a phrase's first place in each request, whatever the case of its ASCII letters."""
        index, per_id = self._index, self._log.tokens_per_id
        if not (needle := index.needle(text)):
            return {}
        own, found = index.first_places(needle), dict[int, tuple[int, int]]()
        for at, (tokens, earlier) in enumerate(self._diagnosis.ablation.shared):
            inherited = found.get(earlier) if tokens else None
            if inherited and inherited[1] < tokens // per_id:
                found[at] = inherited
            elif at in own:
                found[at] = own[at]
        return {at: first * per_id for at, (first, _) in found.items()}

    def _hash(self, start: str) -> dict[int, int]:
        """Find the first request with a block whose hash starts so, hashing those before it."""
        simulation = self._diagnosis.simulation
        if _HASH.fullmatch(start) and not self._log.hash_only:
            for at in range(len(self._log.requests)):
                for block, digest in enumerate(simulation.block_hashes(at)):
                    if digest.startswith(start):
                        return {at: block * simulation.setup.block_size}
        return {}

    @cached_property
    def _index(self) -> "_TextIndex":
        return _TextIndex(self._diagnosis)


class _TextIndex:
    """Spells out what each request adds to the earlier one that it shares most with."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        log = diagnosis.log
        self._requests = log.requests
        tokenizer = None if log.hash_only else log.tokenizer
        self._has_text = tokenizer is not None
        self._piece: Callable[[int], bytes] = (
            tokenizer.masking_decoder.piece if tokenizer else b" %d ".__mod__
        )
        shared = (match.tokens // log.tokens_per_id for match in diagnosis.ablation.shared)
        self._skipped = [max(count - _CONTEXT, 0) for count in shared]
        parts = [one.ids(start) for one, start in zip(log.requests, self._skipped, strict=True)]
        codes, vocabulary = pd.factorize(np.concatenate([np.zeros(0, "<u4"), *parts]))
        pieces = [self._piece(number).lower() for number in vocabulary.tolist()]
        self._text = _joined(pieces, codes)
        self._offsets = np.r_[0, np.array([*map(len, pieces)], np.int64)[codes].cumsum()]
        """Where each token starts in the text, and where the last one ends."""
        self._first_tokens = list(accumulate(map(len, parts), initial=0))
        self._starts: list[int] = self._offsets[self._first_tokens].tolist()

    def needle(self, text: str) -> bytes:
        """Spell a phrase as the index does. Without a tokenizer it is a list of ids."""
        if not self._has_text:
            text = "".join(f" {word} " for word in re.findall(r"[^\s,#]+", text))
        return text.encode(errors="replace").lower()

    def first_places(self, needle: bytes) -> dict[int, tuple[int, int]]:
        """Give the first and the last token of a phrase's first place in each request's part."""
        # The context holds this much of it. What comes before is checked in the request itself.
        tail, found, at = needle[-_CONTEXT:], {}, 0
        while (at := self._text.find(tail, at)) >= 0:
            request, end = bisect_right(self._starts, at) - 1, at + len(tail)
            if end <= self._starts[request + 1] and (place := self._place(request, end, needle)):
                found[request], at = place, self._starts[request + 1]
            else:
                at += 1
        return found

    def _place(self, request: int, end: int, needle: bytes) -> tuple[int, int] | None:
        """Locate a phrase among a request's tokens, if it does end at this byte of the text."""
        start, own_start = end - len(needle), self._starts[request]
        inside = max(start, own_start)
        if not needle.endswith(self._text[inside:end]):
            return None
        shift = self._skipped[request] - self._first_tokens[request] - 1
        first, last = (self._offsets.searchsorted((inside, end - 1), "right") + shift).tolist()
        head, before = needle[: inside - start], b""
        while len(before) < len(head) and first:
            first -= 1
            before = self._piece(self._requests[request].ids(first, first + 1).item()) + before
        return (first, last) if before.lower().endswith(head) else None


def _joined(pieces: list[bytes], codes: NDArray[np.intp]) -> bytes:
    """Join pieces a batch at a time, since `bytes.join` takes 80 bytes for each piece."""
    table, size = np.array(pieces, object), 1 << 16
    return b"".join(b"".join(table[codes[at : at + size]]) for at in range(0, len(codes), size))
