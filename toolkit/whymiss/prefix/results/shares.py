"""All of a log's prompt tokens, split into hits and the causes of misses."""

from collections import Counter
from collections.abc import Iterable, Sequence

from whymiss.findings import Cause, Finding
from whymiss.prefix.results.headline import Observation

HIT = "hit"
OTHER_MISSES = "other misses"
ORDINARY = (Cause.BLOCK_BOUNDARY, Cause.NEW)
"""The causes that a healthy cache has too."""

Shares = dict[str, int]
"""Tokens by outcome, in the order to draw them: hits, faults by their cost, ordinary misses."""


def of_replay(prompt_tokens: int, findings: Sequence[Finding]) -> Shares:
    """A wrong hit is a finding too, so `hit` is the right hits alone."""
    lost = _by_cause(findings)
    return ordered({HIT: prompt_tokens - lost.total(), **lost})


def of_server(observed: Observation, shortfalls: Sequence[Finding]) -> Shares:
    """By the server's own counts, over the requests that have them."""
    lost = _by_cause(shortfalls)
    rest = observed.total - observed.cached - lost.total()
    return ordered({HIT: observed.cached, **lost, OTHER_MISSES: rest})


def ordered(shares: Shares) -> Shares:
    places = {HIT: -2, Cause.WRONG_HIT: -1, Cause.BLOCK_BOUNDARY: 1, Cause.NEW: 2, OTHER_MISSES: 3}
    names = sorted(shares, key=lambda name: (places.get(name, 0), -shares[name]))
    return {name: shares[name] for name in names if shares[name] > 0}


def faults(shares: Shares) -> Shares:
    return {
        name: tokens
        for name, tokens in shares.items()
        if name not in (HIT, OTHER_MISSES, *ORDINARY)
    }


def _by_cause(findings: Iterable[Finding]) -> Counter[str]:
    tokens = Counter[str]()
    for found in findings:
        tokens[found.cause] += round(found.cost)
    return tokens
