"""All of a log's prompt tokens, split into hits and the causes of misses."""

from collections import Counter
from collections.abc import Iterable, Sequence

from whymiss.findings import Cause, Finding
from whymiss.prefix.analysis.reported import Observation

HIT = "hit"
OTHER_MISSES = "other misses"
UNREPORTED = "unreported"
NO_CAUSE = (HIT, OTHER_MISSES, UNREPORTED)
ORDINARY = (Cause.BLOCK_BOUNDARY, Cause.NEW)
"""The causes that a healthy cache has too."""

Shares = dict[str, int]
"""Tokens by outcome, in the order to draw them: hits, faults by their cost, ordinary misses."""


def of_replay(prompt_tokens: int, findings: Sequence[Finding]) -> Shares:
    """A wrong hit is a finding too, so `hit` is the right hits alone."""
    lost = _by_cause(findings)
    return ordered({HIT: prompt_tokens - lost.total(), **lost})


def of_server(observed: Observation, shortfalls: Sequence[Finding]) -> Shares:
    """By the server's own counts."""
    lost = _by_cause(shortfalls)
    rest = observed.total - observed.cached - lost.total()
    unreported = observed.unreported if observed.requests else 0
    return ordered({HIT: observed.cached, **lost, OTHER_MISSES: rest, UNREPORTED: unreported})


def ordered(shares: Shares) -> Shares:
    places = {HIT: -2, Cause.WRONG_HIT: -1, Cause.BLOCK_BOUNDARY: 1, Cause.NEW: 2, OTHER_MISSES: 3}
    places[UNREPORTED] = 4
    names = sorted(shares, key=lambda name: (places.get(name, 0), -shares[name]))
    return {name: shares[name] for name in names if shares[name] > 0}


def faults(shares: Shares) -> Shares:
    return {name: tokens for name, tokens in shares.items() if name not in (*NO_CAUSE, *ORDINARY)}


def _by_cause(findings: Iterable[Finding]) -> Counter[str]:
    tokens = Counter[str]()
    for found in findings:
        tokens[found.cause] += round(found.cost)
    return tokens
