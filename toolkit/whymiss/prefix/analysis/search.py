"""Finds the requests that hold a phrase, or have an id, an adapter or a block's hash."""

import re
from bisect import bisect_right
from collections.abc import Callable
from functools import cache, cached_property
from itertools import accumulate

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from whymiss.prefix.cache.radix_tree import RadixNode, breadth_first
from whymiss.prefix.cache.rules import hash_chain
from whymiss.prefix.cache.simulation import Simulation, without_garbage_collection
from whymiss.prefix.causes.diagnosis import Diagnosis
from whymiss.render.tree.outline import Lora

BY_ID = -1
"""Stands for the token of a request that was found by its id or its adapter."""

_CONTEXT = 16
"""The shared tokens that are indexed again with each request, for a phrase that starts in them."""
_MOST_BLOCKS_UNASKED, _MOST_IDS_UNASKED = 500_000, 8_000_000
"""A larger tree is indexed by its first search. Up to here, it takes a few seconds."""
_SPACES = bytes.maketrans(b"\t\n\r", b"   ")
_AS_IS = "surrogateescape"
_HASH = re.compile(r"[0-9a-f]{8,}")


class RequestSearch:
    """Searches one replay. Each answer maps a request's index to the token where it was found."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self._diagnosis, self._log = diagnosis, diagnosis.log

    @without_garbage_collection()
    def anything(self, wanted: str) -> NDArray[np.int64]:
        """Search ids and text, then adapters and hashes. An empty search indexes a modest tree."""
        if not (name := wanted.strip()):
            self._prepare()
            return np.zeros((0, 2), np.int64)
        ids = [at for at, one in enumerate(self._log.requests) if name in one.id]
        ids.sort(key=lambda at: self._log.requests[at].id != name)
        found = dict.fromkeys(ids, BY_ID) | self.phrase(wanted)
        found = found or self._adapter(name) or self._hash(name)
        return np.array(list(found.items()), np.int64).reshape(-1, 2)

    def phrase(self, text: str) -> dict[int, int]:
        """Find a phrase's first place in each request, whatever its case and its kind of spaces."""
        index, per_id = self._index, self._log.tokens_per_id
        if not (needle := index.needle(text)):
            return {}
        own, found = index.first_places(needle), dict[int, tuple[int, int]]()
        for at, shared in enumerate(self._diagnosis.ablation.shared):
            inherited = found.get(shared.earlier) if shared.tokens else None
            if inherited and inherited[1] < shared.tokens // per_id:
                found[at] = inherited
            elif at in own:
                found[at] = own[at]
        return {at: first * per_id for at, (first, _) in found.items()}

    def _adapter(self, wanted: str) -> dict[int, int]:
        """Find the requests of each adapter that has this in its name, or has this hash."""
        adapters = [one.adapter for one in self._log.requests]
        chosen = {
            one
            for one in filter(None, set(adapters))
            if wanted.lower() in one.name.lower() or wanted == Lora(one.name, one.path).digest
        }
        return {at: BY_ID for at, one in enumerate(adapters) if one in chosen}

    def _hash(self, start: str) -> dict[int, int]:
        """Find the request that first stored a block whose hash starts so."""
        return self._hashes.find(start) if _HASH.fullmatch(start) else {}

    def _prepare(self) -> None:
        simulation = self._diagnosis.simulation
        blocks = sum(node.end - node.start for node in breadth_first(simulation.roots))
        ids = blocks * simulation.setup.block_size // self._log.tokens_per_id
        if blocks <= _MOST_BLOCKS_UNASKED and ids <= _MOST_IDS_UNASKED:
            _ = self._index, self._hashes

    @cached_property
    def _hashes(self) -> "_HashIndex":
        return _HashIndex(self._diagnosis.simulation)

    @cached_property
    def _index(self) -> "_TextIndex":
        return _TextIndex(self._diagnosis)


class _HashIndex:
    """Holds the hash of each block in the tree, computed once however many requests share it."""

    def __init__(self, simulation: Simulation) -> None:
        log, setup, roots = simulation.log, simulation.setup, simulation.roots
        self._size = size = setup.block_size
        self._nodes = [] if log.hash_only else breadth_first(roots)[len(roots) :]
        last: dict[RadixNode | None, bytes] = {}
        digests: list[bytes] = []
        for node in self._nodes:
            request, blocks = log.requests[node.owner], range(node.start, node.end)
            rows = request.ids(node.start * size, node.end * size).reshape(-1, size).tolist()
            keyed = zip(rows, map(simulation.key_builder(request).at, blocks), strict=True)
            digests += hash_chain(keyed, setup.rules.algorithm, last.get(node.parent, setup.seed))
            last[node] = digests[-1]
        self._digests = np.array([digest.hex() for digest in digests], "S")
        self._firsts = list(accumulate((one.end - one.start for one in self._nodes), initial=0))

    def find(self, start: str) -> dict[int, int]:
        found = {}
        for at in np.flatnonzero(np.char.startswith(self._digests, start.encode())).tolist():
            node = self._nodes[number := bisect_right(self._firsts, at) - 1]
            found[node.owner] = (node.start + at - self._firsts[number]) * self._size
        return found


class _TextIndex:
    """Spells out what each request adds to the earlier one that it shares most with."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        log = diagnosis.log
        self._requests = log.requests
        tokenizer = None if log.hash_only else log.tokenizer
        self._has_text = tokenizer is not None
        self._piece: Callable[[int], bytes] = tokenizer.piece if tokenizer else b" %d ".__mod__
        shared = (match.tokens // log.tokens_per_id for match in diagnosis.ablation.shared)
        self._skipped = [max(count - _CONTEXT, 0) for count in shared]
        parts = [one.ids(start) for one, start in zip(log.requests, self._skipped, strict=True)]
        codes, vocabulary = pd.factorize(np.concatenate([np.zeros(0, "<u4"), *parts]))
        pieces = list(map(self._piece, vocabulary.tolist()))
        self._text = _folded(_joined(pieces, codes))
        offsets = np.r_[0, np.array([*map(len, pieces)], np.int64)[codes].cumsum()]
        self._offsets = memoryview(offsets)
        """Where each token starts in the text, and where the last one ends."""
        self._first_tokens = list(accumulate(map(len, parts), initial=0))
        self._starts: list[int] = offsets[self._first_tokens].tolist()

    def needle(self, text: str) -> bytes:
        """Spell a phrase as the index does. Without a tokenizer it is a list of ids."""
        if not self._has_text:
            text = "".join(f" {word} " for word in re.findall(r"[^\s,#]+", text))
        return _folded(text.encode(errors="replace"))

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
        own = self._first_tokens[request], self._first_tokens[request + 1]
        first = bisect_right(self._offsets, inside, *own) + shift
        last = bisect_right(self._offsets, end - 1, *own) + shift
        head, before = needle[: inside - start], b""
        while len(before) < len(head) and first:
            first -= 1
            before = self._piece(self._requests[request].ids(first, first + 1).item()) + before
        return (first, last) if _folded(before).endswith(head) else None


def _folded(text: bytes) -> bytes:
    """Lower a text's case and make each kind of space a plain one, moving no byte."""
    text = text.translate(_SPACES).lower()
    if text.isascii():
        return text
    lowered = _keeps_its_size().sub(lambda run: run[0].lower(), text.decode(errors=_AS_IS))
    return lowered.replace("ς", "σ").encode(errors=_AS_IS)  # noqa: RUF001


@cache
def _keeps_its_size() -> re.Pattern[str]:
    """Match a run of characters whose lower case takes as many bytes."""
    characters = map(chr, range(0xD800))
    others = (one for one in characters if len(one.lower().encode()) != len(one.encode()))
    return re.compile(f"[^{''.join(others)}]+")


def _joined(pieces: list[bytes], codes: NDArray[np.intp]) -> bytes:
    """Join pieces a batch at a time, since `bytes.join` takes 80 bytes for each piece."""
    table, size = np.array(pieces, object), 1 << 16
    return b"".join(b"".join(table[codes[at : at + size]]) for at in range(0, len(codes), size))
