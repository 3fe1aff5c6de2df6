"""Finds text that a prompt repeats after it has diverged, by hashing n-grams of token ids."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from whymiss.prefix.requests.model import Request

Ids = NDArray[np.uint32]

_MULTIPLIER = 0x9E3779B97F4A7C15
_FULLY_INDEXED = 2_000_000
"""Past this many new tokens the index keeps only a sample of n-grams."""
_SPARSEST_BITS = 4
"""The sample is never thinner than one n-gram in 2**4."""
_BATCH = 15_000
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
    new = sum(request.fed_length - start for request, start in zip(requests, known, strict=True))
    width = _significant_width((each.ids(0, each.fed_length) for each in requests), new, width)
    skip_bits = min(max(new // _FULLY_INDEXED, 0).bit_length(), _SPARSEST_BITS)
    sampled_below = np.uint64((1 << 64 - skip_bits) - 1)
    request_bits = len(requests).bit_length()
    low = np.uint64((1 << request_bits) - 1)

    pieces = []
    for first, texts in _batches(requests, known):
        hashes = ngram_hashes(np.concatenate(texts), width)
        places = np.flatnonzero(hashes <= sampled_below)
        ends = np.cumsum([len(text) for text in texts])
        owners = np.repeat(np.arange(len(texts)), np.diff(places.searchsorted(ends), prepend=0))
        # An n-gram must not run on into the next request.
        whole = places + (ends[-1] - len(hashes)) < ends[owners]
        sample = hashes[places[whole]] << np.uint64(skip_bits) & ~low
        pieces.append(sample | (owners[whole] + first).astype(np.uint64))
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
    current_hashes, prior_hashes = (
        ngram_hashes(current[start:], width),
        ngram_hashes(prior[start:], width),
    )
    order = prior_hashes.argsort(kind="stable")
    prior_hashes = prior_hashes[order]
    firsts = prior_hashes.searchsorted(current_hashes)
    lasts = prior_hashes.searchsorted(current_hashes, side="right")
    found = np.flatnonzero(lasts > firsts)

    matches, position, shift = [], 0, 0
    while (next_found := found.searchsorted(position)) < len(found):
        position = int(found[next_found])
        places = order[firsts[position] : lasts[position]]
        expected = position + shift
        nearest = max(int(places.searchsorted(expected)) - _OCCURRENCES_TRIED // 2, 0)
        length, _, place = max(
            (
                _common_length(current[start + position :], prior[start + at :]),
                -abs(at - expected),
                at,
            )
            for at in places[nearest : nearest + _OCCURRENCES_TRIED].tolist()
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


def _batches(requests: Sequence[Request], known: Sequence[int]) -> Iterator[tuple[int, list[Ids]]]:
    """Yield the new ids of several requests at a time, with the index of the first."""
    texts: list[Ids] = []
    first = total = 0
    for request, start in zip(requests, known, strict=True):
        texts.append(request.ids(start, request.fed_length))
        if (total := total + len(texts[-1])) >= _BATCH:
            yield first, texts
            first, texts, total = first + len(texts), [], 0
    if texts:
        yield first, texts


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


def ngram_hashes(ids: Ids, width: int) -> NDArray[np.uint64]:
    """Hash the n-gram at each position, where n is `width` rounded down to a power of two."""
    hashes = ids.astype(np.uint64)
    hashes += np.uint64(1)
    covered, weight = 1, _MULTIPLIER
    while covered * 2 <= width:
        wider = hashes[:-covered] * np.uint64(weight)
        hashes = np.add(wider, hashes[covered:], out=wider)
        covered, weight = covered * 2, weight * weight % (1 << 64)
    hashes *= np.uint64(_MULTIPLIER)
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
