"""Finds text that a prompt repeats after it has diverged, by hashing n-grams of token ids."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from whymiss.prefix.requests.model import ID_BYTES, Request

Ids = NDArray[np.uint32]

_MULTIPLIER = 0x9E3779B97F4A7C15
_FULLY_INDEXED = 2_000_000
"""Past this many new tokens the index keeps only a sample of n-grams."""
_SPARSEST_BITS = 4
"""The sample is never thinner than one n-gram in 2**4."""
_BATCH = 28_000
"""In ids. Enough to spread the cost of each numpy call, and few enough for the CPU's cache."""
_MOST_VOTED = 2
_OCCURRENCES_TRIED = 6
_LONG_TEXT = 2_000
_FEW_IDS = 16
_WIDEST = 32


class Match(NamedTuple):
    """Pairs tokens `start` to `end` of a prompt with the same tokens in an earlier request."""

    start: int
    end: int
    prior_start: int
    prior_end: int


def candidate_requests(
    requests: Sequence[Request], known: Sequence[int], width: int
) -> dict[int, list[int]]:
    """Shortlist, for each request, earlier ones with text that follows its `known` tokens.

    Each n-gram votes for the last request that had it. The index is one sorted array, whose entries
    hold an n-gram's hash in their high bits and its request in their low bits.
    """
    texts = [
        memoryview(request.tokens)[start * ID_BYTES : request.fed_length * ID_BYTES]
        for request, start in zip(requests, known, strict=True)
    ]
    new = sum(map(len, texts)) // ID_BYTES
    width = _significant_width((each.ids(0, each.fed_length) for each in requests), new, width)
    skip_bits = min((new // _FULLY_INDEXED).bit_length(), _SPARSEST_BITS)
    request_bits = len(requests).bit_length()
    low = np.uint64((1 << request_bits) - 1)

    pieces = []
    for first, ids, edges in _batches(texts):
        places, hashes = _sampled_ngrams(ids, edges, width, skip_bits)
        counts = places.searchsorted(edges)
        owners = np.arange(first, first + len(edges) - 1, dtype=np.uint64)
        pieces.append(hashes & ~low | owners.repeat(counts[1:] - counts[:-1]))
    entries = np.concatenate(pieces)
    del pieces
    entries.sort()

    change = entries[1:] ^ entries[:-1]
    repeated = np.flatnonzero((change <= low) & (change > 0))
    del change
    pairs = (entries[repeated + 1] & low) << np.uint64(request_bits) | entries[repeated] & low
    votes: dict[int, dict[int, int]] = {}
    for pair, count in zip(*(each.tolist() for each in np.unique(pairs, return_counts=True))):  # noqa: B905
        later, earlier = divmod(pair, 1 << request_bits)
        votes.setdefault(later, {})[earlier] = count
    # The latest is often a later turn that holds all that the others were voted for.
    return {
        later: [max(tally), *sorted(tally, key=tally.__getitem__)[-_MOST_VOTED:]]
        for later, tally in votes.items()
    }


def align(current: Ids, prior: Ids, start: int, width: int) -> list[Match]:
    """Find each run of `width` or more ids after `start` that both sequences contain.

    In a long text of very few distinct ids, such short runs recur by chance and are passed over.
    """
    width = _significant_width([prior[start:]], len(prior) - start, width)
    # Each entry holds an n-gram's hash in its high bits and its place in its low bits.
    low = np.uint64(mask := (1 << max(len(current), len(prior)).bit_length()) - 1)
    hashes, entries = (ngram_hashes(ids[start:], width) & ~low for ids in (current, prior))
    asked, entries = (one | np.arange(len(one), dtype=np.uint64) for one in (hashes, entries))
    if not len(entries):
        return []
    asked.sort()
    entries.sort()
    is_found = entries.take(entries.searchsorted(asked & ~low), mode="clip") ^ asked <= low
    found = np.sort(asked[is_found] & low).astype(np.intp)

    matches, position, shift = [], 0, 0
    while (next_found := found.searchsorted(position)) < len(found):
        position = int(found[next_found])
        expected, own = position + shift, int(hashes[position])
        bounds = np.array([own, own + min(expected, mask), own + mask], np.uint64)
        first, nearest, last = entries.searchsorted(bounds).tolist()
        first = max(nearest - _OCCURRENCES_TRIED // 2, first)
        tried = entries[first : min(first + _OCCURRENCES_TRIED, last)].tolist()
        length, _, place = max(
            (
                _common_length(current[start + position :], prior[start + at :]),
                -abs(at - expected),
                at,
            )
            for at in (entry & mask for entry in tried)
        )
        if length >= width:
            here, there = start + position, start + place
            matches.append(Match(here, here + length, there, there + length))
            shift = place - position
        position += max(length, 1)
    return matches


def same_tokens_until(current: Ids, prior: Ids) -> int:
    """Find the greatest length at which two sequences have had the same ids, in any order."""
    length = min(len(current), len(prior))
    one, two = (
        np.cumsum(ngram_hashes(ids[:length], 1) ** np.uint64(3)) for ids in (current, prior)
    )
    return int(np.flatnonzero(one == two).max(initial=-1)) + 1


def _batches(texts: Sequence[memoryview]) -> Iterator[tuple[int, Ids, NDArray[np.intp]]]:
    """Join several texts at a time. Yield the first's index, the ids, and where they are cut."""
    first, edges = 0, [0]
    for after, text in enumerate(texts, 1):
        edges.append(edges[-1] + len(text) // ID_BYTES)
        if edges[-1] >= _BATCH or after == len(texts):
            yield first, np.frombuffer(b"".join(texts[first:after]), "<u4"), np.array(edges)
            first, edges = after, [0]


def _sampled_ngrams(
    ids: Ids, edges: NDArray[np.intp], width: int, skip_bits: int
) -> tuple[NDArray[np.intp], NDArray[np.uint64]]:
    """Choose one n-gram in 2**`skip_bits` by its content, and return their places and hashes.

    Most are passed over, so the choice is made in 32 bits, from the hashes of its two halves.
    """
    half = 1 << max(width.bit_length() - 2, 0)
    halves = ngram_hashes(ids, half, np.uint32)
    fronts, backs = halves[:-half], halves[half:]
    chosen = np.zeros(len(ids) + 2 * half, bool)
    chosen[: len(fronts)] = fronts + backs <= np.uint32(0xFFFFFFFF >> skip_bits)
    chosen[edges[:, None] - np.arange(1, 2 * half)] = False  # These run on into the next text.
    places = chosen.nonzero()[0]
    hashes = fronts.take(places).astype(np.uint64) << np.uint64(32) | backs.take(places)
    return places, hashes * np.uint64(_MULTIPLIER)


def _significant_width(texts: Iterable[Ids], length: int, width: int) -> int:
    """Widen the n-gram if `length` ids from a tiny vocabulary would repeat it by chance."""
    if length < _LONG_TEXT:
        return width
    vocabulary: set[int] = set()
    for ids in texts:
        for part in (ids[: 8 * _FEW_IDS], ids):  # For real text, the start is enough.
            vocabulary.update(np.unique(part).tolist())
            if len(vocabulary) > _FEW_IDS:
                return width
    while len(vocabulary) ** width < length**2 and width < _WIDEST:
        width *= 2
    return width


def ngram_hashes(
    ids: Ids, width: int, kind: type[np.unsignedinteger] = np.uint64
) -> NDArray[np.unsignedinteger]:
    """Hash the n-gram at each position, where n is `width` rounded down to a power of two."""
    hashes, modulus = ids.astype(kind), 256 ** kind().itemsize
    hashes += kind(1)
    covered, weight = 1, _MULTIPLIER % modulus
    while covered * 2 <= width:
        wider = hashes[:-covered] * kind(weight)
        hashes = np.add(wider, hashes[covered:], out=wider)
        covered, weight = covered * 2, weight * weight % modulus
    hashes *= kind(_MULTIPLIER % modulus)
    return hashes


def _common_length(one: Ids, other: Ids) -> int:
    """Measure a common prefix in growing windows, because most matches end early."""
    limit, done, window = min(len(one), len(other)), 0, 256
    while done < limit:
        end = min(done + window, limit)
        differs = one[done:end] != other[done:end]
        if differs[first := int(differs.argmax())]:
            return done + first
        done, window = end, window * 8
    return limit
