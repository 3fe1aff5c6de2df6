"""Writes the summary and advice for each kind of divergence."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from statistics import median_high
from typing import Any

from whymiss import credentials, prose
from whymiss.prefix.causes.conversations import turns_of
from whymiss.prefix.causes.diagnosis import Diagnosis
from whymiss.prefix.causes.divergence import Divergence, Kind, texts_at, tool_names
from whymiss.prefix.causes.fields import quoted_path
from whymiss.prefix.requests.model import Chat
from whymiss.sensitive import Sensitive, fill

_EXCERPT_TOKENS = 24
_MOST_EVENTS = 4

_Event = str | Callable[[Diagnosis, Sequence[Divergence]], str]
"""What happens at the divergence, as a clause that follows "where"."""


def words(
    diagnosis: Diagnosis, divergences: Sequence[Divergence], share: str, typical: int
) -> dict[str, Any]:
    """Word the finding for divergences of one kind, which each lost about `typical` tokens."""
    log = diagnosis.log
    names = Counter(found.field.name for found in divergences)
    example = next(found for found in divergences if found.field.name == names.most_common(1)[0][0])
    subject = place = quoted_path(example.field.name)
    if example.kind == Kind.TOOLS:
        subject = place = "tools"
    elif len(names) > 1 and example.field.role is None:
        subject = place = quoted_path(_common_path(names))
    elif len(names) > 1:
        place += f" and {prose.count(len(names) - 1, 'other field')}"
    event, advice = _KINDS[example.kind][0], _KINDS[example.fix_kind][1]
    event = event if isinstance(event, str) else event(diagnosis, divergences)
    first, last = min(found.at for found in divergences), max(found.at for found in divergences)
    position = f"at token {first:,}" if last - first < 16 else f"from token {first:,} to {last:,}"
    summary = fill("{} diverged {}, in {}, where {}. ", share, position, place, event)
    if example.kind == Kind.LEFT_HISTORY:
        summary += f"Hashes cannot show how much of the {typical:,} tokens after it was unchanged."
    else:
        summary += f"After that, typically {typical:,} tokens repeat an earlier request."
    start, resync = max(example.at - _EXCERPT_TOKENS // 2, 0), example.resync
    margin = max(_EXCERPT_TOKENS // 2, log.tokens_per_id)
    prior_end, current_end = (
        min(end, example.at + 3 * _EXCERPT_TOKENS - _EXCERPT_TOKENS // 2) + margin
        for end in (resync.prior_start, resync.start)
    )
    prior, current = log.requests[example.earlier], log.requests[example.request]
    return {
        "subject": subject,
        "summary": summary,
        "advice": advice,
        "before": log.shown_text(prior, start, prior_end),
        "after": log.shown_text(current, start, current_end),
        "evidence": {"example": f"request {current.id}, after request {prior.id}"},
    }


def _chats(diagnosis: Diagnosis, found: Divergence) -> tuple[Chat, Chat]:
    current, prior = (diagnosis.log.requests[at].chat for at in (found.request, found.earlier))
    assert current and prior  # Only chats have the kinds that ask.
    return current, prior


def _volatile(diagnosis: Diagnosis, divergences: Sequence[Divergence]) -> str:
    stamps = Counter(found.stamp for found in divergences if found.stamp).most_common(1)
    return f"{stamps[0][0] if stamps else 'a short span'} changes"


def _tools(diagnosis: Diagnosis, divergences: Sequence[Divergence]) -> str:
    events: dict[tuple[str, str], str] = {}
    for found in divergences[:100]:
        current, prior = _chats(diagnosis, found)
        now, then = tool_names(current), tool_names(prior)
        when = f"in request {diagnosis.log.requests[found.request].id}"
        if found.request in diagnosis.conversations.links:
            turn = 1 + sum(message.role == "assistant" for message in current.messages)
            when = f"at turn {turn} (request {diagnosis.log.requests[found.request].id})"
        for verb, one, other in (("added", now, then), ("removed", then, now)):
            if names := prose.listing((name for name in one if name not in other), _MOST_EVENTS):
                were = "were" if len(set(one) - set(other)) > 1 else "was"
                events.setdefault((verb, names), Sensitive(names) + f" {were} {verb} {when}")
    return prose.listing(events.values(), _MOST_EVENTS)


def _system_block(diagnosis: Diagnosis, divergences: Sequence[Divergence]) -> str:
    # Masked whole, since one line of a credential may not look like one.
    current, prior = (
        diagnosis.log.secrets.masked(text, credentials.hide_with_digest)
        for text in texts_at(diagnosis.log, divergences[0]) or ("", "")
    )
    known = set(prior.splitlines())
    changed = next((line for line in current.splitlines() if line not in known), "")
    is_its_own_line = changed and changed != current
    opening = prose.shorten(credentials.hidden(changed), 40)
    which = Sensitive(f" (“{opening}”)", "") if is_its_own_line else ""
    return fill("a block of the system prompt keeps changing{}", which)


def _system_swapped(diagnosis: Diagnosis, divergences: Sequence[Divergence]) -> str:
    current, prior = _chats(diagnosis, divergences[0])
    tools = ""
    if current.tools != prior.tools:
        tools = " and the tools" if current.tools else " and drops the tools"
    call = diagnosis.log.requests[divergences[0].request].id
    return f"a call such as {call} swaps its conversation's system prompt{tools}"


def _window(diagnosis: Diagnosis, divergences: Sequence[Divergence]) -> str:
    kept = median_high(
        sum(turn.role == "assistant" for turn in turns_of(_chats(diagnosis, found)[0]))
        for found in divergences
    )
    return f"a window of {prose.count(kept, 'turn')} slides: each new turn drops the oldest"


def _left_history(diagnosis: Diagnosis, divergences: Sequence[Divergence]) -> str:
    log = diagnosis.log
    block = divergences[0].at // (log.block_size or log.tokens_per_id)
    request = log.requests[divergences[0].request].id
    return f"request {request} leaves its conversation's history at block {block:,}"


_KINDS: dict[Kind, tuple[_Event, str]] = {
    Kind.VOLATILE: (
        _volatile,
        "Move it to the end of the last message and keep it there in later turns, or leave it out.",
    ),
    Kind.SHUFFLED: (
        "the same items come in another order",
        "Send them in one order every time: sort the keys, the tools or the passages.",
    ),
    Kind.PASSAGES: (
        "passages recur in varying order",
        "Send retrieved passages in one order, such as the most used first, rather than by score.",
    ),
    Kind.WINDOW: (
        _window,
        "Drop turns many at once, and seldom: let the history grow to twice the window, and then "
        "cut it back.",
    ),
    Kind.TRIMMED: (
        "earlier turns are dropped or summarised",
        "Each cut costs one miss, so cut many turns at once, and seldom.",
    ),
    Kind.REWRITTEN: (
        "the client sends an earlier turn in another form",
        "Keep history as it was sent and generated, down to the order of keys, and only add to it.",
    ),
    Kind.RENDERED: (
        "an earlier turn is dropped or rendered differently",
        "Keep history as it was sent and generated. If the client already does, it is the chat "
        "template that rewrites it, as many do with reasoning. Change the template, or send the "
        "conversation's token ids.",
    ),
    Kind.LEFT_HISTORY: (
        _left_history,
        "Look for what the client changed there. A log with the text would name it.",
    ),
    Kind.RETOKENIZED: (
        "the same text has other token ids",
        "Send back the ids that the model generated, rather than their text.",
    ),
    Kind.TOOLS: (
        _tools,
        "Declare every tool that a conversation may need from its first turn, and keep the list. "
        "To withhold one, restrict tool_choice instead.",
    ),
    Kind.QUESTION_FIRST: (
        "a question stands before a document that requests share",
        "Put the document first and the question last.",
    ),
    Kind.SYSTEM_BLOCK: (
        _system_block,
        "Move it out of the system prompt: to the first message if it is fixed for a conversation, "
        "and otherwise to the end of the last, where later turns keep it.",
    ),
    Kind.SYSTEM_SWAPPED: (
        _system_swapped,
        "Keep the conversation's system prompt and tools, and put the call's own instruction in "
        "its last message.",
    ),
    Kind.SYSTEM_MERGED: (
        "the server merges a later system message into the first, because the template refuses one",
        "Send later instructions as user text, or use a template that takes a system message "
        "anywhere.",
    ),
    Kind.EDITED: ("the text differs", "Put what differs between requests after what they share."),
    Kind.UNCLEAR_IDS: (
        "a few ids of an earlier reply differ",
        "Pass tokenizer= to tell an edit from the same text in other ids.",
    ),
}


def _common_path(paths: Iterable[str]) -> str:
    levels = zip(*(re.split(r"(?=[\[.])", path) for path in paths), strict=False)
    return "".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))
