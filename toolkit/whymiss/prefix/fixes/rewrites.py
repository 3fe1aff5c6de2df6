"""A log as it would have been, had its client followed the advice."""

import json
from dataclasses import replace

from msgspec.structs import replace as changed

from whymiss.findings import Cause
from whymiss.prefix.causes.breaks import Break, Site
from whymiss.prefix.causes.diagnosis import Diagnosis
from whymiss.prefix.causes.fields import as_json, sorted_json
from whymiss.prefix.requests import chat as chats
from whymiss.prefix.requests.model import ID_BYTES, Chat, Log, Request, pack

_LANDMARK = 8
"""The tokens on either side by which a volatile span is found in every request."""
_WANDER = 32
_LONGEST_SPAN = 128
_SMALL_GAP = 16
_SAMPLE = 32


def with_volatile_text_last(diagnosis: Diagnosis) -> Log:
    """Every request that has a volatile span gets it moved, including those that did not miss."""
    requests = diagnosis.log.requests
    sites = [site for site in diagnosis.breaks.sites if site.breaks[0].cause == Cause.VOLATILE_TEXT]
    sites.sort(key=lambda site: -len(site.breaks))
    for landmarks in {_landmarks(site, requests): None for site in sites[:_SAMPLE]}:
        requests = [_span_moved(request, *landmarks) for request in requests]
    return replace(diagnosis.log, requests=requests)


def with_sorted_json(log: Log) -> Log:
    """Each chat rendered again, with its tools and the keys of all its JSON in order."""
    requests = []
    for request in log.requests:
        if request.chat and log.tokenizer:
            chat = _sorted(request.chat)
            ids, media = chats.encode(chat, log.tokenizer, request.prompt_length)
            request = changed(_with_prompt(request, pack(ids)), chat=chat, media=media)
        requests.append(request)
    return replace(log, requests=requests)


def with_earlier_version(diagnosis: Diagnosis, cause: Cause) -> Log:
    """Where this cause broke a prefix, the request says it as the earlier one did."""
    old = diagnosis.log.requests
    new: list[Request] = []
    rewritten_until: dict[int, int] = {}
    for index, request in enumerate(old):
        found = diagnosis.breaks.by_request.get(index)
        shared, earlier = diagnosis.ladder.shared[index]
        if found and found.cause == cause:
            earlier, (end, their_end) = found.earlier, _extent(found)
        elif earlier in rewritten_until and shared >= rewritten_until[earlier] - _SMALL_GAP:
            # It carries on from a request that was rewritten, and must follow suit.
            end = their_end = min(shared, rewritten_until[earlier])
        else:
            earlier = -1
        if earlier >= 0 and not request.media:
            their_end += new[earlier].prompt_length - old[earlier].prompt_length
            start = new[earlier].ids(0, max(their_end, 1)).tobytes()
            request = _with_prompt(
                request, start + request.ids(end, request.prompt_length).tobytes()
            )
            rewritten_until[index] = end
        new.append(request)
    return replace(diagnosis.log, requests=new)


def _extent(found: Break) -> tuple[int, int]:
    """Where the two requests stop saying the same thing, in each."""
    end, their_end = found.matches[0].end, found.matches[0].their_end
    for match in found.matches[1:]:
        if match.start - end > _SMALL_GAP:
            break
        end, their_end = match.end, max(their_end, match.their_end)
    return end, their_end


def _landmarks(site: Site, requests: list[Request]) -> tuple[int, bytes, bytes]:
    """About where a site's span starts, and the tokens before and after it."""
    first = min(site.breaks, key=lambda found: found.at)
    before = requests[first.request].ids(max(first.at - _LANDMARK, 0), first.at).tobytes()
    sample = site.breaks[:: len(site.breaks) // _SAMPLE + 1]
    # Two values may also end alike, so take the landmark that the most requests have.
    afters = [
        requests[found.request].ids(found.rejoin.start)[:_LANDMARK].tobytes() for found in sample
    ]
    after = max(afters, key=lambda mark: sum(mark in requests[f.earlier].tokens for f in sample))
    return first.at, before, after


def _span_moved(request: Request, near: int, before: bytes, after: bytes) -> Request:
    prompt = request.ids(0, request.prompt_length).tobytes()
    window = max(near - _WANDER, 0) * ID_BYTES, (near + _WANDER) * ID_BYTES
    if request.media or (start := prompt.find(before, *window)) < 0:
        return request
    start += len(before)
    end = prompt.find(after, start, start + _LONGEST_SPAN * ID_BYTES)
    if end < 0 or start % ID_BYTES or end % ID_BYTES:
        return request
    return _with_prompt(request, prompt[:start] + prompt[end:] + prompt[start:end])


def _with_prompt(request: Request, prompt: bytes) -> Request:
    output = request.ids(request.prompt_length).tobytes()
    return changed(request, tokens=prompt + output, prompt_length=len(prompt) // ID_BYTES)


def _sorted(chat: Chat) -> Chat:
    tools = chat.tools and [
        tool | {"function": function | {"parameters": sorted_json(function["parameters"])}}
        for tool in sorted(chat.tools, key=lambda tool: tool["function"]["name"])
        for function in [tool["function"]]
    ]
    messages = [
        changed(
            message,
            parts=list(map(_sorted_text, message.parts)),
            extras=sorted_json(message.extras),
        )
        # What the model wrote is cached as it wrote it.
        if message.role != "assistant" or message.extras
        else message
        for message in chat.messages
    ]
    return changed(chat, messages=messages, tools=tools)


def _sorted_text(text: str) -> str:
    value = as_json(text)
    return text if value is None else json.dumps(sorted_json(value), ensure_ascii=False)
