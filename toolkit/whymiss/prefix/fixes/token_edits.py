"""Edits prompts as token ids, for logs that have no text and for what a template rewrites."""

from collections.abc import Container
from dataclasses import replace

from msgspec.structs import replace as changed

from whymiss.prefix.causes.diagnosis import Diagnosis
from whymiss.prefix.causes.divergence import Divergence, Kind
from whymiss.prefix.causes.patterns import ChangeSite
from whymiss.prefix.requests.model import ID_BYTES, Log, Request
from whymiss.prefix.requests.sharing import with_shared_tokens

_ANCHOR_LENGTH = 8
"""The tokens on either side by which a volatile span is found in every request."""
_MAX_SHIFT = 32
_LONGEST_SPAN = 128
_SMALL_GAP = 16
_SAMPLE = 32
_QUOTED = 40


def with_volatile_text_last(diagnosis: Diagnosis) -> Log:
    """Move each volatile span to the end of its prompt, even where it did not miss."""
    requests = diagnosis.log.requests
    sites = sorted(diagnosis.volatile_sites, key=lambda site: -len(site.divergences))
    for anchors in {_anchors(site, requests): None for site in sites[:_SAMPLE]}:
        requests = with_shared_tokens(_span_moved(request, *anchors) for request in requests)
    return replace(diagnosis.log, requests=requests)


def with_earlier_version(diagnosis: Diagnosis, kinds: Container[Kind]) -> Log:
    """Replace the tokens at each divergence of these kinds with the earlier request's."""
    old = diagnosis.log.requests
    new: list[Request] = []
    rewritten_until: dict[int, int] = {}
    for index, request in enumerate(old):
        found = diagnosis.divergences.get(index)
        longest = diagnosis.ablation.shared[index]
        shared, earlier = longest.tokens, longest.earlier
        if found and found.fix_kind in kinds and _loses_nothing(found, old):
            earlier, (end, prior_end) = found.earlier, _extent(found)
        elif earlier in rewritten_until and shared >= rewritten_until[earlier] - _SMALL_GAP:
            # It carries on from a request that was rewritten, and must follow suit.
            end = prior_end = min(shared, rewritten_until[earlier])
        else:
            earlier = -1
        if earlier >= 0 and not request.media:
            prior_end += new[earlier].prompt_length - old[earlier].prompt_length
            start = new[earlier].ids(0, max(prior_end, 1)).tobytes()
            request = _with_prompt(
                request, start + request.ids(end, request.prompt_length).tobytes()
            )
            rewritten_until[index] = end
        new.append(request)
    return replace(diagnosis.log, requests=new)


def _loses_nothing(found: Divergence, requests: list[Request]) -> bool:
    """Tell whether the earlier form is this request's own history, or its own tokens reordered."""
    text, reply = requests[found.request].text, requests[found.earlier].reply
    if found.kind == Kind.RENDERED and text is not None:
        # A completion has a history only if it quotes the end of the earlier reply.
        ending = "".join(reply.parts).strip()[-_QUOTED:] if reply else ""
        return bool(ending) and ending in text
    if found.kind != Kind.SHUFFLED:
        return True
    end, prior_end = _extent(found)
    mine, theirs = requests[found.request].ids(0, end), requests[found.earlier].ids(0, prior_end)
    return sorted(mine[found.at :].tolist()) == sorted(theirs[found.at :].tolist())


def _extent(found: Divergence) -> tuple[int, int]:
    """Find where two requests stop saying the same thing, in each."""
    end, prior_end = found.matches[0].end, found.matches[0].prior_end
    for match in found.matches[1:]:
        if match.start - end > _SMALL_GAP:
            break
        end, prior_end = match.end, max(prior_end, match.prior_end)
    return end, prior_end


def _anchors(site: ChangeSite, requests: list[Request]) -> tuple[int, bytes, bytes]:
    """Return about where a volatile span starts, and the tokens before and after it."""
    first = min(site.divergences, key=lambda found: found.at)
    before = requests[first.request].ids(max(first.at - _ANCHOR_LENGTH, 0), first.at).tobytes()
    sample = site.divergences[:: len(site.divergences) // _SAMPLE + 1]
    # Two values may also end alike, so take the anchor that the most requests have.
    afters = [
        requests[found.request].ids(found.resync.start)[:_ANCHOR_LENGTH].tobytes()
        for found in sample
    ]
    others = [requests[found.earlier].ids().tobytes() for found in sample]
    after = max(afters, key=lambda mark: sum(mark in tokens for tokens in others))
    return first.at, before, after


def _span_moved(request: Request, near: int, before: bytes, after: bytes) -> Request:
    prompt = request.ids(0, request.prompt_length).tobytes()
    window = max(near - _MAX_SHIFT, 0) * ID_BYTES, (near + _MAX_SHIFT) * ID_BYTES
    if request.media or (start := prompt.find(before, *window)) < 0:
        return request
    start += len(before)
    end = prompt.find(after, start, start + _LONGEST_SPAN * ID_BYTES)
    if end < 0 or start % ID_BYTES or end % ID_BYTES:
        return request
    return _with_prompt(request, prompt[:start] + prompt[end:] + prompt[start:end])


def _with_prompt(request: Request, prompt: bytes) -> Request:
    """Give a request these ids for its prompt."""
    tokens = prompt + request.ids(request.prompt_length).tobytes()
    length = len(prompt) // ID_BYTES
    return changed(request, tokens=tokens, prompt_length=length, chat=None, text=None, body=None)
