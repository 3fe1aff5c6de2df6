"""One account of a log's calls: each call once, with the server's tokens under one convention."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import pairwise

from msgspec.structs import replace

from whymiss.findings import grouped
from whymiss.prefix.read.exchange import Exchange, Occurrence, Usage
from whymiss.prefix.read.shapes import dialects
from whymiss.prefix.read.values import Remarks, objects

_MOST_COMPARED = 16
"""Spans above a call, and calls that began just before it."""

_Pairs = Iterator[tuple[Exchange, Exchange]]


def settle_usage(exchanges: list[Exchange]) -> None:
    """Complete each call's counts from what the others show of how their source counts."""
    counted = [one for one in exchanges if one.answer.usage]
    for alike in grouped(counted, lambda one: _usage(one).prompt_name).values():
        everywhere = {_usage(one).cached for one in alike} - {None}
        for group in grouped(alike, lambda one: (one.labels.model, one.recorder)).values():
            usages = list(map(_usage, group))
            counts = {one.cached for one in usages} - {None} or everywhere
            missing = 0 if counts and 0 not in counts else None  # It may count only its hits.
            # A prompt that is smaller than its parts does not include them.
            whole = [one for one in usages if one.prompt is not None and one.prompt_name]
            rests = [((one.prompt or 0) - (one.cached or 0), one.written or 0) for one in whole]
            lacks_cached = any(rest < 0 for rest, _ in rests)
            lacks_written = any(rest < written for rest, written in rests)
            for exchange, usage in zip(group, usages, strict=True):
                apart = lacks_cached * (usage.cached or 0) + lacks_written * (usage.written or 0)
                prompt = None if usage.prompt is None else usage.prompt + apart
                cached = missing if usage.cached is None else usage.cached
                exchange.answer.usage = replace(usage, prompt=prompt, cached=cached)


def once_each(
    entries: list[Occurrence], parents: Mapping[str, str], remarks: Remarks
) -> list[Occurrence]:
    """Leave out each further record of a call, after taking from it what the kept one lacks."""
    exchanges = [each for each in entries if isinstance(each, Exchange) and each.api != "tokens"]
    dropped: set[int] = set()
    for pairs in (_by_id(exchanges, parents), _by_time(exchanges, dropped)):
        for pair in pairs:
            kept, other = sorted(pair, key=lambda one: one.api == "unlogged")
            if dropped.isdisjoint(map(id, pair)):
                dropped.add(id(other))
                _complete(kept, other)
                if other.api != "unlogged":
                    remarks.add("Left out {} of a call that another holds too.", noun="record")
    for one in exchanges:
        if one.api == "unlogged" and id(one) not in dropped and not _usage(one).prompt:
            remarks.add("Left out {} with no request. Pass both files of a batch.", noun="result")
            dropped.add(id(one))
    return [each for each in entries if id(each) not in dropped]


def _complete(kept: Exchange, other: Exchange) -> None:
    fuller = other if _usage(kept).cached is None and _agree(kept, other, "prompt") else kept
    usage = fuller.answer.usage or kept.answer.usage
    kept.answer = replace(kept.answer if kept.answer.replies else other.answer, usage=usage)
    kept.labels.session_id = kept.labels.session_id or other.labels.session_id


def _by_id(exchanges: list[Exchange], parents: Mapping[str, str]) -> _Pairs:
    """Pair a request with its result or its copy, and a span with each wrapper around it."""
    named = grouped(exchanges, lambda one: one.labels.custom_id or one.labels.name)
    named.pop(None, None)
    for name, alike in named.items():
        for one, later in pairwise(alike):
            has_its_times = one.end is not None and (one.start, one.end) == (later.start, later.end)
            is_result = (one.api == "unlogged") != (later.api == "unlogged")
            if is_result or (has_its_times and one.body == later.body):
                yield later, one
        inner = alike[-1]
        for _ in range(_MOST_COMPARED if parents else 0):
            for outer in named.get(name := parents.get(str(name)), ()):
                is_same = inner.body.get("messages", 0) == outer.body.get("messages")
                if outer is not inner and (is_same or _starts_within(inner, outer)):
                    yield inner, outer


def _by_time(exchanges: list[Exchange], dropped: set[int]) -> _Pairs:
    """Pair the records that two libraries made of one call, which need not be in one trace."""
    timed = [one for one in exchanges if one.end is not None and id(one) not in dropped]
    if len({one.recorder for one in timed}) < 2:
        return
    recent = deque[Exchange](maxlen=_MOST_COMPARED)
    for one in sorted(timed, key=lambda one: one.start or 0):
        seen = {one.recorder}
        for other in list(recent):
            if other.recorder not in seen and id(other) not in dropped and _is_same(one, other):
                seen.add(other.recorder)
                yield one, other
        recent.append(one)


def _is_same(one: Exchange, other: Exchange) -> bool:
    if not (_starts_within(one, other) and _agree(one, other, "prompt", "cached")):
        return False
    if "unlogged" in (one.api, other.api):
        return _usage(one).prompt == _usage(other).prompt
    short, long = sorted(
        ((each.labels.model or "").split("/")[-1] for each in (one, other)), key=len
    )
    if short not in long and not (_usage(one).prompt and _usage(other).prompt):
        return False
    replies = {each.answer.reply().text for each in (one, other) if each.answer.replies}
    # Two libraries spell a tool's result differently, but agree on what the user said.
    return len(replies) < 2 and _questions(one) == _questions(other)


def _questions(exchange: Exchange) -> list[str]:
    body = exchange.body
    given = body.get("messages") or body.get("input") or body.get("prompt")
    said = (each for one in objects(given) for each in dialects.messages_of(one))
    asked = [dialects.text_in(each["content"]) for each in said if each["role"] == "user"]
    return asked or [str(given)]


def _starts_within(inner: Exchange, outer: Exchange) -> bool:
    if inner.start is None or outer.start is None or outer.end is None:
        return False
    return outer.start <= inner.start < outer.end


def _agree(one: Exchange, other: Exchange, *counts: str) -> bool:
    values = ({getattr(_usage(each), name) for each in (one, other)} for name in counts)
    return all(len(pair - {None}) < 2 for pair in values)


def _usage(exchange: Exchange) -> Usage:
    return exchange.answer.usage or Usage()
