"""Requests for which the server reported far fewer cached tokens than were there to reuse.

A stand-in tokenizer is off by several percent, and a hosted cache rounds to its own unit. So this
compares shares of each prompt, with a tolerance, and never exact counts.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import median_high
from typing import Any, NamedTuple

from whymiss import prose
from whymiss.findings import Cause, Finding, grouped
from whymiss.prefix.cache.simulation import Simulation
from whymiss.prefix.requests.model import Request

USUAL_LIFE_SECONDS = 300
"""Hosted entries last at least this long, so a shorter gap explains nothing."""

_TOLERANCE = 0.15
_ROUNDING_TOKENS = 256
_HOSTED_MINIMUM = 1024
_LARGEST_HOSTED_MINIMUM = 4096
_TOGETHER_SECONDS = 2
"""Where a log has no end times, calls that start within this are taken to overlap."""
_ENOUGH_TO_CALL_IT_OFF = 3
_MISSES_FOR_A_FLUKE = 8
"""A hit in the same conditions refutes a cause, unless this many misses stand against it."""
_EVEN_SCALE = 1.3
"""If two tokenizers' counts differ by more, the difference may lie in one part of a prompt."""


class _Chance(NamedTuple):
    """A request that had a prefix to reuse. Tokens are as the server counts them."""

    request: Request
    reusable: int
    lost: int
    """0 if the server served about all of it."""
    maker: Request
    """The request that computed the part that was lost, or else the deepest part."""
    last_user: Request

    @property
    def idle(self) -> float | None:
        return _seconds_between(self.last_user, self.request)

    @property
    def head_start(self) -> float | None:
        return _seconds_between(self.maker, self.request)

    @property
    def overlaps(self) -> bool:
        maker = self.maker
        if self.head_start is None or maker.start is None:
            return False
        return self.head_start < (
            _TOGETHER_SECONDS if maker.end is None else maker.end - maker.start
        )

    @property
    def is_stale(self) -> bool:
        return (self.idle or 0) > (self.last_user.cache_seconds or USUAL_LIFE_SECONDS)


def reported_tokens(request: Request) -> int:
    """The length of a prompt by the server's count, or by ours if it gave none."""
    return request.observed_prompt or max(request.prompt_length, request.observed or 0)


def findings(simulation: Simulation) -> list[Finding]:
    requests = simulation.log.requests
    by_model = grouped(requests, lambda request: request.base_model)
    chances = grouped(_chances(simulation), lambda chance: chance.request.base_model)
    judges = {model: _Judge(by_model[model], group) for model, group in chances.items()}
    missed = [
        chance
        for model, group in chances.items()
        for chance in group
        if chance.lost and not judges[model].is_too_short(chance)
    ]
    verdicts = grouped(missed, lambda chance: judges[chance.request.base_model].verdict(chance))
    reported = sum(request.observed is not None for request in requests)
    found = []
    for (cause, write), group in verdicts.items():
        share = f"{len(group):,} of {prose.count(reported, 'request')}"
        opening = f"The server missed a prefix that was there to reuse in {share}."
        words = write(group)
        words["summary"] = f"{opening} {words['summary']}"
        cost, where = sum(one.lost for one in group), tuple(one.request.id for one in group)
        found.append(Finding(cause=cause, cost=cost, unit="tokens", where=where, **words))
    return found


def _chances(simulation: Simulation) -> Iterator[_Chance]:
    requests, size = simulation.log.requests, simulation.setup.block_size
    remade: dict[int, Request] = {}
    for request, service in zip(requests, simulation.services, strict=True):
        if request.observed is None or not service.reused:
            continue
        scale = reported_tokens(request) / request.prompt_length
        # Hosted caches keep a reply only once it has been sent back.
        ends = (min(end * size, requests[user].prompt_length) for _, end, _, user in service.reused)
        ours = max(ends)
        reusable = round(ours * scale)
        tolerance = max(_ROUNDING_TOKENS, _TOLERANCE * reported_tokens(request))
        if reusable <= tolerance:
            continue
        is_short = not request.observed or _at_least(request, ours) - request.observed > tolerance
        lost = reusable - request.observed if is_short else 0
        position = (request.observed + tolerance if lost else reusable - tolerance) / scale
        _, _, maker, user = next(run for run in service.reused if run[1] * size >= position - 1)
        chance = _Chance(
            request, reusable, lost, remade.get(maker, requests[maker]), requests[user]
        )
        if lost and chance.is_stale:
            remade[maker] = request
        yield chance


def _at_least(request: Request, ours: int) -> float:
    """The fewest of the server's tokens that `ours`, from the start of a prompt, can be."""
    reported, rest = reported_tokens(request), request.prompt_length - ours
    scale = reported / request.prompt_length
    if scale > _EVEN_SCALE:
        return ours
    return reported - rest if scale < 1 / _EVEN_SCALE else ours * scale


_Writer = Callable[[Sequence[_Chance]], dict[str, Any]]


class _Judge:
    """Decides each cause from the rest of one model's traffic."""

    def __init__(self, requests: Sequence[Request], chances: Sequence[_Chance]) -> None:
        stale = grouped(
            (one for one in chances if one.is_stale), lambda one: one.last_user.cache_seconds
        )
        self._longest_survived = {
            life: _best_hit(group, lambda one: one.idle or 0) for life, group in stale.items()
        }
        overlapping = [one for one in chances if one.overlaps]
        self._quickest_hit = -_best_hit(overlapping, lambda one: -(one.head_start or 0))
        cached = [one.observed or one.observed_written for one in requests]
        self._shortest_cached = min(filter(None, cached), default=math.inf)
        self._cached_nothing = not any(cached) and len(chances) >= _ENOUGH_TO_CALL_IT_OFF
        had_easy_chance = not all(one.is_stale or one.overlaps for one in chances)
        self._is_off = self._cached_nothing and had_easy_chance

    def is_too_short(self, chance: _Chance) -> bool:
        """Whether a hosted cache's minimum length may be all that is wrong."""
        request = chance.request
        if request.observed or self._cached_nothing or request.asks_for_caching is False:
            return False
        wrote_nothing = request.asks_for_caching and request.observed_written == 0
        minimum = _LARGEST_HOSTED_MINIMUM if wrote_nothing else _HOSTED_MINIMUM
        return chance.reusable < min(minimum, self._shortest_cached)

    def verdict(self, chance: _Chance) -> tuple[Cause, _Writer]:
        request, earlier = chance.request, chance.last_user
        if False in (request.asks_for_caching, earlier.asks_for_caching):
            return Cause.UNCACHED, _never_asked
        if chance.overlaps and (chance.head_start or 0) < self._quickest_hit:
            return Cause.CONCURRENT, _concurrent
        if self._is_off:
            return Cause.UNCACHED, _off
        if earlier.asks_for_caching and _was_never_written(chance):
            return Cause.UNCACHED, _past_the_marker
        if request.replica != earlier.replica:
            return Cause.OTHER_REPLICA, _other_replica
        if chance.is_stale and (chance.idle or 0) > self._longest_survived[earlier.cache_seconds]:
            return Cause.EXPIRED, _expired
        return Cause.UNKNOWN, _unknown


def _best_hit(chances: Sequence[_Chance], difficulty: Callable[[_Chance], float]) -> float:
    """The most difficult conditions in which the server hit, flukes apart."""
    hits = sorted((difficulty(one) for one in chances if not one.lost), reverse=True)
    flukes = (len(chances) - len(hits)) // _MISSES_FOR_A_FLUKE
    return hits[flukes] if flukes < len(hits) else -math.inf


def _seconds_between(earlier: Request, later: Request) -> float | None:
    return (
        None if earlier.start is None or later.start is None else abs(later.start - earlier.start)
    )


def _was_never_written(chance: _Chance) -> bool:
    """Whether the request got all that the one before it had read or written."""
    earlier = chance.last_user
    if earlier.observed is None or earlier.observed_written is None:
        return False
    held = earlier.observed + earlier.observed_written
    return held - (chance.request.observed or 0) <= _ROUNDING_TOKENS


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _never_asked(group: Sequence[_Chance]) -> dict[str, Any]:
    return {
        "subject": "cache_control",
        "summary": "This API caches only on request, and nothing in these asks for caching.",
        "advice": "Put cache_control on the last block of each prompt.",
    }


def _past_the_marker(group: Sequence[_Chance]) -> dict[str, Any]:
    return {
        "subject": "cache_control",
        "summary": "It had never stored that part, as happens to all that follows the last marker.",
        "advice": "Put cache_control on the last block of each prompt too.",
    }


def _off(group: Sequence[_Chance]) -> dict[str, Any]:
    is_short = max(chance.reusable for chance in group) < _LARGEST_HOSTED_MINIMUM
    return {
        "subject": "prefix caching",
        "summary": "It reported no cached token for that model in the whole log."
        + (" A hosted API may not cache prompts this short." if is_short else ""),
        "advice": "Check that prefix caching is on (--enable-prefix-caching), that the API needs "
        "no marker such as cache_control, and that no gateway replaces its usage with zeros.",
    }


def _concurrent(group: Sequence[_Chance]) -> dict[str, Any]:
    first = group[0]
    return {
        "subject": first.maker.id,
        "summary": "Each began before the first request with its prefix had been answered. Request "
        f"{first.request.id} began {first.head_start:.1f} s after {first.maker.id}.",
        "advice": "A hosted entry can be read only once its first reply has begun. Send one "
        "request, wait for its first token, and then send the rest.",
    }


def _expired(group: Sequence[_Chance]) -> dict[str, Any]:
    gaps = sorted(chance.idle or 0 for chance in group)
    span = " to ".join(dict.fromkeys(map(_duration, (gaps[0], gaps[-1]))))
    return {
        "subject": f"{_duration(median_high(gaps))} idle",
        "summary": f"It had been idle for {span}, longer than prefixes last in this log.",
        "advice": "Ask for a longer life where the API has one, such as a cache_control with a ttl "
        "of 1h, or send a small request before the entry expires. On your own server, other "
        "traffic may have evicted it meanwhile.",
    }


def _other_replica(group: Sequence[_Chance]) -> dict[str, Any]:
    return {
        "subject": "replica",
        "summary": "The log shows that it was last used on another replica.",
        "advice": "Send requests that share a prefix to the same replica.",
    }


def _unknown(group: Sequence[_Chance]) -> dict[str, Any]:
    first = group[0]
    after = (
        f", {_duration(first.idle)} after {first.last_user.id}" if first.idle is not None else ""
    )
    return {
        "subject": "cached tokens",
        "summary": f"Nothing in the log says why. Request {first.request.id} hit "
        f"{first.request.observed:,} tokens of about {first.reusable:,}{after}.",
        "advice": "It may have been evicted or gone to another replica, or the prompt may have "
        "changed in a way that the log does not show. Log each request's time and replica, and "
        "give the replay the server's num_blocks.",
    }
