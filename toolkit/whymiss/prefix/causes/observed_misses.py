"""Explains requests for which the server reported far fewer cached tokens than were reusable.

A stand-in tokenizer is off by several percent, and a hosted cache rounds to its own unit. So this
compares shares of each prompt, with a tolerance, and never exact counts.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from statistics import median_high
from typing import Any, NamedTuple

from whymiss import prose, sensitive
from whymiss.findings import Cause, Finding, grouped
from whymiss.prefix.cache.simulation import Simulation
from whymiss.prefix.read.preprocess.openai import BILLING_HEADER
from whymiss.prefix.requests.model import Request, common_length
from whymiss.sensitive import Sensitive, fill

USUAL_LIFE_SECONDS = 300
"""Hosted entries last at least this long, so a shorter gap explains nothing."""

_TOLERANCE = 0.15
_ROUNDING_TOKENS = 256
_CLOSING_TOKENS = 8
_MOST_SETTINGS = 5
"""At most this many findings name a setting. The rest of such misses are one finding."""
_HOSTED_MINIMUM = 1024
_LARGEST_HOSTED_MINIMUM = 4096
_TOGETHER_SECONDS = 2
"""Where a log has no end times, calls that start within this are taken to overlap."""
_MIN_MISSES_FOR_CACHING_OFF = 3
_MISSES_PER_OUTLIER = 8
"""A hit under the same conditions rules a cause out, unless there are this many misses for it."""
_EVEN_SCALE = 1.3
"""If two tokenizers' counts differ by more, the difference may lie in one part of a prompt."""


class _ExpectedHit(NamedTuple):
    """Compares a request's reusable prefix with its reported hit, in the server's tokens."""

    request: Request
    reusable: int
    lost: int
    """0 if the server served about all of it."""
    producer: Request
    """The request that computed the part that was lost, or else the deepest part."""
    last_user: Request

    @property
    def idle(self) -> float | None:
        return _seconds_between(self.last_user, self.request)

    @property
    def seconds_after_producer(self) -> float | None:
        return _seconds_between(self.producer, self.request)

    @property
    def overlaps(self) -> bool:
        producer = self.producer
        if self.seconds_after_producer is None or producer.start is None:
            return False
        return self.seconds_after_producer < (
            _TOGETHER_SECONDS if producer.end is None else producer.end - producer.start
        )

    @property
    def changed(self) -> list[str]:
        """The settings that differ from those of the last request to use the prefix."""
        now, before = self.request.settings or {}, self.last_user.settings or {}
        return [name for name in now | before if now.get(name) != before.get(name)]

    @property
    def is_stale(self) -> bool:
        return (self.idle or 0) > (self.last_user.cache_seconds or USUAL_LIFE_SECONDS)


def reported_tokens(request: Request) -> int:
    """Return a prompt's length by the server's count, or by ours if it gave none."""
    return request.observed_prompt or max(request.prompt_length, request.observed or 0)


def findings(simulation: Simulation) -> list[Finding]:
    log = simulation.log
    by_model = grouped(log.requests, lambda request: request.base_model)
    expected_hits = grouped(
        _expected_hits(simulation), lambda expected: expected.request.base_model
    )
    is_vllm = bool(simulation.setup.server or log.release)
    classifiers = {
        model: _MissClassifier(by_model[model], group, is_vllm)
        for model, group in expected_hits.items()
    }
    missed = [
        expected
        for model, group in expected_hits.items()
        for expected in group
        if expected.lost and not classifiers[model].is_too_short(expected)
    ]

    def topic(expected: _ExpectedHit) -> tuple[Cause, _Writer, tuple[str, ...]]:
        classifier = classifiers[expected.request.base_model]
        cause, write = classifier.classify(expected)
        return cause, write, classifier.suspect_settings(expected) if write is _unknown else ()

    reported = sum(request.observed is not None for request in log.requests)
    topics = grouped(missed, topic)
    for key in [key for key in topics if key[2]][_MOST_SETTINGS:]:
        topics[(*key[:2], ())] += topics.pop(key)
    found = []
    for (cause, write, names), group in topics.items():
        share = f"{len(group):,} of {prose.count(reported, 'request')}"
        words = _after_a_change(group, names) if names else write(group)
        summary = f"The server missed a prefix that was there to reuse in {share}. "
        words["summary"] = summary + words["summary"]
        first = group[0]
        if not names and (changed := classifiers[first.request.base_model].suspect_settings(first)):
            words["summary"] += " " + _changes(first, changed)
        cost, where = sum(one.lost for one in group), tuple(one.request.id for one in group)
        found.append(Finding(cause=cause, cost=cost, unit="tokens", where=where, **words))
    return found


def _expected_hits(simulation: Simulation) -> Iterator[_ExpectedHit]:
    requests, size = simulation.log.requests, simulation.setup.block_size
    recomputed_by: dict[int, Request] = {}
    last_turns: dict[str | None, Request] = {}
    for request, outcome in zip(requests, simulation.outcomes, strict=True):
        if request.observed is None:
            continue
        earlier = last_turns.get(request.session) if request.session else None
        last_turns[request.session] = request
        if earlier and _needs_usage_to_judge(request, earlier):
            if reusable := earlier.observed:
                fall = reusable - request.observed
                yield _ExpectedHit(
                    request, reusable, fall * (fall > _ROUNDING_TOKENS), earlier, earlier
                )
            continue
        if not outcome.reused:
            continue
        scale = reported_tokens(request) / request.prompt_length
        # Hosted caches keep a reply only once it has been sent back.
        ends = (
            min(end * size, requests[last_user].prompt_length)
            for _, end, _, last_user in outcome.reused
        )
        ours = max(ends)
        reusable, least = round(ours * scale), _min_server_tokens(request, ours)
        tolerance = max(_ROUNDING_TOKENS, _TOLERANCE * reported_tokens(request))
        earlier = earlier or requests[outcome.reused[-1][3]]
        is_a_later_turn = ours + size >= earlier.prompt_length and _continues(request, earlier)
        if is_a_later_turn and earlier.observed_prompt and ours <= earlier.prompt_length:
            # The server's own count of that prompt includes what the log leaves out of it.
            reusable = least = earlier.observed_prompt - (earlier.prompt_length - ours)
        if reusable <= tolerance:
            continue
        fall = (earlier.observed or 0) - request.observed if is_a_later_turn else 0
        is_short = not request.observed or least - request.observed > tolerance
        lost = reusable - request.observed if is_short or fall > _ROUNDING_TOKENS else 0
        position = (request.observed + tolerance if lost else reusable - tolerance) / scale
        block = min(math.ceil((position - 1) / size), outcome.hit_blocks) - 1
        _, _, producer_of, last_user = next(reuse for reuse in outcome.reused if reuse[1] > block)
        producer = producer_of(block)
        expected = _ExpectedHit(
            request,
            reusable,
            max(lost, 0),
            recomputed_by.get(producer, requests[producer]),
            requests[last_user],
        )
        if lost and expected.is_stale:
            recomputed_by[producer] = request
        yield expected


def _continues(request: Request, earlier: Request) -> bool:
    """Tell whether a prompt starts with all of an earlier one, but for a template's last words."""
    shared = common_length(request.tokens, earlier.tokens)
    is_longer = reported_tokens(request) >= reported_tokens(earlier)
    return is_longer and shared >= max(earlier.prompt_length - _CLOSING_TOKENS, 1)


def _needs_usage_to_judge(request: Request, earlier: Request) -> bool:
    """Tell whether a turn continues the last, but its text is cut or its model changed."""
    if request.logged_length is not None or earlier.logged_length is not None:
        return reported_tokens(request) >= reported_tokens(earlier)
    return request.base_model != earlier.base_model and _continues(request, earlier)


def _min_server_tokens(request: Request, ours: int) -> float:
    """Convert a prefix of `ours` tokens to the fewest that the server could count for it."""
    reported, rest = reported_tokens(request), request.prompt_length - ours
    scale = reported / request.prompt_length
    if scale > _EVEN_SCALE:
        return ours
    return reported - rest if scale < 1 / _EVEN_SCALE else ours * scale


_Writer = Callable[[Sequence[_ExpectedHit]], dict[str, Any]]


class _MissClassifier:
    """Decides the cause of each reported miss from the rest of one model's traffic."""

    def __init__(
        self, requests: Sequence[Request], expected_hits: Sequence[_ExpectedHit], is_vllm: bool
    ) -> None:
        self._is_vllm = is_vllm
        unasked = (one for one in requests if one.asks_for_caching is False)
        # A server that cached for a request with no marker needs none.
        self._needs_markers = not is_vllm and not any(
            one.observed or one.observed_written for one in unasked
        )
        changes = Counter(name for one in expected_hits if not one.lost for name in one.changed)
        missed = Counter(name for one in expected_hits if one.lost for name in one.changed)
        self._harmless = {
            name for name, hits in changes.items() if hits * _MISSES_PER_OUTLIER > missed[name]
        }
        stale = grouped(
            (one for one in expected_hits if one.is_stale), lambda one: one.last_user.cache_seconds
        )
        self._longest_survived = {
            life: _hardest_hit(group, lambda one: one.idle or 0) for life, group in stale.items()
        }
        overlapping = [one for one in expected_hits if one.overlaps]
        self._quickest_hit = -_hardest_hit(
            overlapping, lambda one: -(one.seconds_after_producer or 0)
        )
        cached = [one.observed or one.observed_written for one in requests]
        self._shortest_cached = min(filter(None, cached), default=math.inf)
        self._cached_nothing = not any(cached) and len(expected_hits) >= _MIN_MISSES_FOR_CACHING_OFF
        had_easy_case = not all(one.is_stale or one.overlaps for one in expected_hits)
        self._is_off = self._cached_nothing and had_easy_case

    def is_too_short(self, expected: _ExpectedHit) -> bool:
        """Tell whether a hosted cache's minimum prompt length may explain a miss."""
        request = expected.request
        is_unasked = self._needs_markers and request.asks_for_caching is False
        if request.observed or self._cached_nothing or is_unasked:
            return False
        wrote_nothing = request.asks_for_caching and request.observed_written == 0
        minimum = _LARGEST_HOSTED_MINIMUM if wrote_nothing else _HOSTED_MINIMUM
        return expected.reusable < min(minimum, self._shortest_cached)

    def suspect_settings(self, expected: _ExpectedHit) -> tuple[str, ...]:
        """Return the settings that changed at a miss, but for those that change at hits too."""
        return tuple(name for name in expected.changed if name not in self._harmless)

    def classify(self, expected: _ExpectedHit) -> tuple[Cause, _Writer]:
        request, earlier = expected.request, expected.last_user
        if request.base_model != earlier.base_model:
            return Cause.SETTING, _other_model
        if self._needs_markers and False in (request.asks_for_caching, earlier.asks_for_caching):
            return Cause.UNCACHED, _never_asked
        if not self._is_vllm and BILLING_HEADER in self.suspect_settings(expected):
            return Cause.VOLATILE_TEXT, _billing_line
        if expected.overlaps and (expected.seconds_after_producer or 0) < self._quickest_hit:
            return Cause.CONCURRENT, _concurrent
        if self._is_off:
            return Cause.UNCACHED, _caching_off_in_vllm if self._is_vllm else _caching_off
        if self._needs_markers and earlier.asks_for_caching and _was_never_written(expected):
            return Cause.UNCACHED, _past_the_marker
        if request.replica != earlier.replica:
            return Cause.OTHER_REPLICA, _other_replica
        # vLLM's entries are evicted, and never expire.
        is_stale = expected.is_stale and not self._is_vllm
        if is_stale and (expected.idle or 0) > self._longest_survived[earlier.cache_seconds]:
            return Cause.EXPIRED, _expired
        return Cause.UNKNOWN, _unknown


def _hardest_hit(
    expected_hits: Sequence[_ExpectedHit], difficulty: Callable[[_ExpectedHit], float]
) -> float:
    """Return the greatest difficulty at which the server hit, ignoring outliers."""
    hits = sorted((difficulty(one) for one in expected_hits if not one.lost), reverse=True)
    outliers = (len(expected_hits) - len(hits)) // _MISSES_PER_OUTLIER
    return hits[outliers] if outliers < len(hits) else -math.inf


def _seconds_between(earlier: Request, later: Request) -> float | None:
    return (
        None if earlier.start is None or later.start is None else abs(later.start - earlier.start)
    )


def _was_never_written(expected: _ExpectedHit) -> bool:
    """Tell whether the request hit all that the previous one had read or written."""
    earlier = expected.last_user
    if earlier.observed is None or earlier.observed_written is None:
        return False
    held = earlier.observed + earlier.observed_written
    return held - (expected.request.observed or 0) <= _ROUNDING_TOKENS


def _never_asked(group: Sequence[_ExpectedHit]) -> dict[str, Any]:
    return {
        "subject": (marker := group[0].request.cache_marker),
        "summary": "Their usage or options are those of an API that caches only on request, and "
        "nothing in them asks for caching.",
        "advice": f"Put {marker} on the last block of each prompt.",
    }


def _past_the_marker(group: Sequence[_ExpectedHit]) -> dict[str, Any]:
    return {
        "subject": (marker := group[0].last_user.cache_marker),
        "summary": "It had never stored that part, as happens to all that follows the last marker.",
        "advice": f"Put {marker} on the last block of each prompt too.",
    }


def _caching_off(group: Sequence[_ExpectedHit]) -> dict[str, Any]:
    is_short = max(expected.reusable for expected in group) < _LARGEST_HOSTED_MINIMUM
    return {
        "subject": "prefix caching",
        "summary": "It reported no cached token for that model in the whole log."
        + (" A hosted API may not cache prompts this short." if is_short else ""),
        "advice": "The log does not say which server this is. Check that its caching is on, "
        "whether a request has to ask for it, and that no gateway replaces its usage with zeros.",
    }


def _caching_off_in_vllm(group: Sequence[_ExpectedHit]) -> dict[str, Any]:
    return {
        "subject": "prefix caching",
        "summary": "It reported no cached token for that model in the whole log.",
        "advice": "Check that it runs with --enable-prefix-caching and "
        "--enable-prompt-tokens-details, and that no gateway replaces its usage with zeros.",
    }


def _billing_line(group: Sequence[_ExpectedHit]) -> dict[str, Any]:
    return {
        "subject": BILLING_HEADER,
        "summary": "Each system prompt opens with a billing line that changes. Some servers drop "
        "it, as the replay did, but nothing shows that this one does.",
        "advice": "Remove the line in the client or in a gateway.",
    }


def _other_model(group: Sequence[_ExpectedHit]) -> dict[str, Any]:
    return {
        "subject": "model",
        "summary": "The conversation moved to another model, which has its own cache.",
        "advice": "Keep a conversation on one model.",
    }


def _after_a_change(group: Sequence[_ExpectedHit], names: Sequence[str]) -> dict[str, Any]:
    return {
        "subject": prose.listing(map(sensitive.setting, names), 3),
        "summary": f"Request {group[0].request.id} hit {group[0].request.observed:,} tokens of "
        f"about {group[0].reusable:,}, which the prompts do not explain. "
        + _changes(group[0], names),
        "advice": "The log does not show that the change caused the miss. To find out, keep it "
        "the same from one turn to the next.",
    }


def _changes(expected: _ExpectedHit, names: Sequence[str]) -> str:
    before, now = expected.last_user.settings or {}, expected.request.settings or {}
    changes = (
        fill(
            "{} went from {} to {}",
            sensitive.setting(name),
            *(Sensitive(side[name]) if name in side else "unset" for side in (before, now)),
        )
        for name in names
    )
    return fill("In request {}, {}.", expected.request.id, prose.listing(changes, 4))


def _concurrent(group: Sequence[_ExpectedHit]) -> dict[str, Any]:
    first = group[0]
    return {
        "subject": first.producer.id,
        "summary": "Each began before the first request with its prefix had been answered. Request "
        f"{first.request.id} began {first.seconds_after_producer:.1f} s after {first.producer.id}.",
        "advice": "A hosted entry can be read only once its first reply has begun. Send one "
        "request, wait for its first token, and then send the rest.",
    }


def _expired(group: Sequence[_ExpectedHit]) -> dict[str, Any]:
    gaps = sorted(expected.idle or 0 for expected in group)
    span = " to ".join(dict.fromkeys(map(prose.duration, (gaps[0], gaps[-1]))))
    return {
        "subject": f"{prose.duration(median_high(gaps))} idle",
        "summary": f"It had been idle for {span}, longer than prefixes last in this log.",
        "advice": "Ask for a longer life, if the API takes a ttl, or send a small request before "
        "the entry expires. On your own server, other traffic may have evicted it meanwhile.",
    }


def _other_replica(group: Sequence[_ExpectedHit]) -> dict[str, Any]:
    return {
        "subject": "replica",
        "summary": "The log shows that it was last used on another replica.",
        "advice": "Send requests that share a prefix to the same replica.",
    }


def _unknown(group: Sequence[_ExpectedHit]) -> dict[str, Any]:
    first = group[0]
    idle = first.idle
    after = "" if idle is None else f", {prose.duration(idle)} after {first.last_user.id}"
    return {
        "subject": "cached tokens",
        "summary": f"Nothing in the log says why. Request {first.request.id} hit "
        f"{first.request.observed:,} tokens of about {first.reusable:,}{after}.",
        "advice": "It may have been evicted or gone to another replica, or the prompt may have "
        "changed in a way that the log does not show. Log each request whole, with its time and "
        "replica. If the server is your own, give the replay the size of its pool.",
    }
