"""Removes duplicate records of a call, and puts the server's token counts under one convention.

Anthropic and Bedrock count cached and written tokens apart from the prompt's. They are added to it,
unless the total or the sizes of the log's prompts show that they were already included.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from statistics import median
from typing import TypeVar

from msgspec.structs import replace

from whymiss.findings import grouped
from whymiss.prefix.read.calls import ApiCall, LogEntry, Usage
from whymiss.prefix.read.schemas import message_formats
from whymiss.prefix.read.schemas.usage import BARE_COUNT
from whymiss.prefix.read.values import Remarks, objects

_MOST_COMPARED = 16
"""Spans above a call, and calls that began just before it."""
_SAMPLE = 15
_SHORTEST_MEASURED = 32
_PROMPT_KEYS = ("messages", "input", "prompt", "system", "tools", "hash_ids")
_USUAL_SECONDS = 1.0
"""How long a call is taken to last when its record has no end."""

Item = TypeVar("Item")
Measure = Callable[[ApiCall], int]
"""Returns the tokens in a call's logged prompt, or 0 if that is not known."""
_Pairs = Iterator[tuple[ApiCall, ApiCall]]


def normalize_usage(api_calls: list[ApiCall], measure: Measure) -> None:
    """Complete each call's counts from what the others show of how their source counts."""
    counted = [one for one in api_calls if one.answer.usage]
    for alike in grouped(counted, lambda one: (_usage(one).prompt_name, one.labels.model)).values():
        model_counts = {_usage(one).cached for one in alike} - {None}
        for group in grouped(alike, lambda one: one.recorder).values():
            counts = {_usage(one).cached for one in group} - {None} or model_counts
            is_bare = any(BARE_COUNT.fullmatch(_usage(one).cached_name) for one in group[:_SAMPLE])
            is_flag = is_bare and counts - {0} == {1}
            missing = 0 if counts and 0 not in counts and not is_flag else None  # Hits only.
            for one in group:
                if is_flag or _usage(one).cached is None:
                    one.answer.usage = replace(_usage(one), cached=missing)
            _normalize_prompt_counts(
                [one for one in group if _usage(one).prompt is not None], measure
            )


def _normalize_prompt_counts(calls: list[ApiCall], measure: Measure) -> None:
    """Make each count of a prompt include its cached and written tokens, once."""
    misses = [one for one in calls if not (_usage(one).cached or _usage(one).written)]
    for is_sum, group in grouped(calls, lambda one: _usage(one).is_sum).items():
        cached = [_usage(one).cached or 0 for one in group]
        written = [_usage(one).written or 0 for one in group]
        counts = [
            (_usage(one).prompt or 0) - is_sum * (cached[at] + written[at])
            for at, one in enumerate(group)
        ]
        is_apart = is_sum
        # Some gateways include the cached tokens and not the written ones.
        for parts, before in ((cached, [0] * len(group)), (written, cached)):
            rows = [row for row in zip(group, counts, parts, before, strict=True) if row[2]]
            is_apart = _is_apart(_sample(rows), is_apart, _sample(misses), measure)
            counts = [
                count + part * (is_apart or count < part + other)
                for count, part, other in zip(counts, parts, before, strict=True)
            ]
        for one, count in zip(group, counts, strict=True):
            one.answer.usage = replace(_usage(one), prompt=count)


def _is_apart(
    rows: list[tuple[ApiCall, int, int, int]],
    usual: bool,
    misses: list[ApiCall],
    measure: Measure,
) -> bool:
    """Decide by vote whether a source's count of the prompt leaves out a part of it.

    A row has a call, that count, the part, and another part that the count is known to include.
    """
    undecided = [row for row in rows if row[1] >= row[2] + row[3]]
    votes = [True] * (len(rows) - len(undecided))
    if len(votes) < len(undecided) or (undecided and not usual):
        # The misses show how the server's tokens compare with ours.
        scales = [(_usage(one).prompt or 0) / size for one in misses if (size := measure(one))]
        scale = median(scales or [1])
        for call, count, part, _ in undecided if 0.5 < scale < 2 else ():
            if (expected := measure(call) * scale) > _SHORTEST_MEASURED:
                within, apart = (abs(math.log(each / expected)) for each in (count, count + part))
                margin = 0.1 if scales or min(within, apart) < 0.01 else 0.3
                if min(within, apart) < 0.3 and abs(within - apart) > margin:
                    votes.append(apart < within)
    against = votes.count(not usual)
    # It takes a quarter of the rows, and one alone is too few unless it is one of two.
    return usual != (against > votes.count(usual) and 4 * against >= len(rows) + 2)


def _sample(items: list[Item]) -> list[Item]:
    return items[:: len(items) // _SAMPLE + 1]


def deduplicate(
    entries: list[LogEntry], parents: Mapping[str, str], remarks: Remarks
) -> list[LogEntry]:
    """Leave out each further record of a call, after taking from it what the kept one lacks."""
    api_calls = [each for each in entries if isinstance(each, ApiCall) and each.api != "tokens"]
    dropped: set[int] = set()
    for pairs in (_pairs_by_id(api_calls, parents), _pairs_by_time(api_calls, dropped)):
        for pair in pairs:
            kept, other = sorted(pair, key=lambda one: one.api == "unlogged")
            if dropped.isdisjoint(map(id, pair)):
                dropped.add(id(other))
                _complete(kept, other)
                if other.api != "unlogged":
                    remarks.add("Left out {} of a call that another holds too.", noun="record")
    for one in api_calls:
        if one.api == "unlogged" and id(one) not in dropped and not _usage(one).prompt:
            remarks.add("Left out {} with no request. Pass both files of a batch.", noun="result")
            dropped.add(id(one))
    return [each for each in entries if id(each) not in dropped]


def _complete(kept: ApiCall, other: ApiCall) -> None:
    fuller = other if _usage(kept).cached is None and _agree(kept, other, "prompt") else kept
    usage = fuller.answer.usage or kept.answer.usage
    kept.answer = replace(kept.answer if kept.answer.replies else other.answer, usage=usage)
    kept.labels.session_id = kept.labels.session_id or other.labels.session_id


def _pairs_by_id(api_calls: list[ApiCall], parents: Mapping[str, str]) -> _Pairs:
    """Pair a request with its result or its copy, and a span with each wrapper around it."""
    for keys in (lambda one: one.answer.id, lambda one: one.labels.custom_id or one.labels.name):
        named = grouped(api_calls, keys)
        named.pop(None, None)
        for one, later in (pair for alike in named.values() for pair in pairwise(alike)):
            if (one.api == "unlogged") != (later.api == "unlogged") or _is_copy(one, later):
                yield later, one
    for name, (*_, inner) in named.items():
        for _ in range(_MOST_COMPARED if parents else 0):
            for outer in named.get(name := parents.get(str(name)), ()):
                if outer is not inner and _wraps(outer, inner):
                    yield inner, outer


def _is_copy(one: ApiCall, other: ApiCall) -> bool:
    """Tell whether two records with one id are of one call, and not of a call that was repeated."""
    if one.start != other.start or len({one.end, other.end} - {None}) > 1:
        return False
    is_label = one.labels.label is not None and one.labels.name == str(one.labels.label)
    has_proof = (one.start is not None or one.answer.usage) and not is_label
    is_same_answer = _agree(one, other, "prompt", "cached") and _replies_agree(one, other)
    is_timed = None not in (one.end, other.end) and one.labels.name == other.labels.name
    has_prompt = all(one.body.get(key) == other.body.get(key) for key in _PROMPT_KEYS)
    return has_prompt and bool(is_timed or (has_proof and is_same_answer))


def _wraps(outer: ApiCall, inner: ApiCall) -> bool:
    """Tell whether a span records the same call as one inside it, which may add to its prompt."""
    if inner.body.get("messages", 0) == outer.body.get("messages"):
        return True
    if outer.api == "unlogged" or not _starts_within(inner, outer):
        return _starts_within(inner, outer)
    is_alike = _agree(inner, outer, "prompt") and _replies_agree(inner, outer)
    if inner.api == "unlogged":
        return is_alike
    asked, sent = _questions(outer), _questions(inner)
    return asked == sent or (is_alike and asked[-1] in "".join(sent))


def _pairs_by_time(api_calls: list[ApiCall], dropped: set[int]) -> _Pairs:
    """Pair the records that two libraries made of one call, which need not be in one trace."""
    timed = [one for one in api_calls if one.start is not None and id(one) not in dropped]
    timed = [one for one in timed if one.end or one.answer.usage or one.answer.replies]
    if len({one.recorder for one in timed}) < 2:
        return
    recent = deque[ApiCall](maxlen=_MOST_COMPARED)
    for one in sorted(timed, key=lambda one: one.start or 0):
        seen = {one.recorder}
        for other in list(recent):
            if other.recorder not in seen and id(other) not in dropped and _is_same(one, other):
                seen.add(other.recorder)
                yield one, other
        recent.append(one)


def _is_same(one: ApiCall, other: ApiCall) -> bool:
    if not (_starts_within(one, other) and _agree(one, other, "prompt", "cached")):
        return False
    if "unlogged" in (one.api, other.api):
        return _usage(one).prompt == _usage(other).prompt
    short, long = sorted(
        ((each.labels.model or "").split("/")[-1] for each in (one, other)), key=len
    )
    if short not in long and not (_usage(one).prompt and _usage(other).prompt):
        return False
    # Two libraries spell a tool's result differently, but agree on what the user said.
    return _replies_agree(one, other) and _questions(one) == _questions(other)


def _replies_agree(one: ApiCall, other: ApiCall) -> bool:
    return len({each.answer.reply().text for each in (one, other) if each.answer.replies}) < 2


def _questions(api_call: ApiCall) -> list[str]:
    body = api_call.body
    given = body.get("messages") or body.get("input") or body.get("prompt")
    said = (each for one in objects(given) for each in message_formats.translate_message(one))
    asked = [message_formats.text_in(each["content"]) for each in said if each["role"] == "user"]
    return asked or [str(given)]


def _starts_within(inner: ApiCall, outer: ApiCall) -> bool:
    if inner.start is None or outer.start is None:
        return False
    return outer.start <= inner.start < (outer.end or outer.start + _USUAL_SECONDS)


def _agree(one: ApiCall, other: ApiCall, *counts: str) -> bool:
    values = ({getattr(_usage(each), name) for each in (one, other)} for name in counts)
    return all(len(pair - {None}) < 2 for pair in values)


def _usage(api_call: ApiCall) -> Usage:
    return api_call.answer.usage or Usage()
