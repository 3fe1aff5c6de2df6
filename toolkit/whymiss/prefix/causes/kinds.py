"""Judging what kind of change made a break, from its two requests alone."""

import re
from collections.abc import Callable

from whymiss.prefix.causes import passages
from whymiss.prefix.causes.alignment.repeats import Match
from whymiss.prefix.causes.conversations import (
    SYSTEM_ROLES,
    as_sent,
    key_of,
    system_text,
    turns_of,
)
from whymiss.prefix.causes.model import FOOTHOLD, Kind
from whymiss.prefix.causes.parting import PHRASE_WORDS, Parting, phrases, tool_names
from whymiss.prefix.requests.chat import text_of
from whymiss.prefix.requests.model import Message

_QUESTION_WORDS = 4


def kind_of(parting: Parting) -> Kind:
    return next(filter(None, (rule(parting) for rule in _RULES)), Kind.EDITED)


def _same_text(parting: Parting) -> Kind | None:
    is_same = parting.gap and parting.gap[0] == parting.gap[1]
    return Kind.RETOKENIZED if is_same and not parting.log.is_estimate else None


def _merged_system(parting: Parting) -> Kind | None:
    if not (parting.chats and parting.chats[0].as_sent and parting.in_preamble):
        return None
    mine, theirs = (key_of(as_sent(chat).messages[0]) for chat in parting.chats)
    is_longer = system_text(parting.chats[0]) != system_text(parting.chats[1])
    return Kind.SYSTEM_MERGED if mine == theirs and is_longer else None


def _swapped_system(parting: Parting) -> Kind | None:
    if not (parting.chats and parting.link):
        return None
    mine, theirs = (phrases(system_text(as_sent(chat))) for chat in parting.chats)
    shares_little = len(mine & theirs) <= min(len(mine), len(theirs)) / 5
    return (
        Kind.SYSTEM_SWAPPED
        if mine != theirs and shares_little and not parting.found.stamp
        else None
    )


def _other_tools(parting: Parting) -> Kind | None:
    if not (parting.chats and parting.found.field.name.startswith("tools")):
        return None
    mine, theirs = map(tool_names, parting.chats)
    if set(mine) == set(theirs):
        return None
    # With the rest out of order too, the order broke the prefix first.
    kept = [
        [name for name in one if name in other] for one, other in ((mine, theirs), (theirs, mine))
    ]
    return Kind.TOOLS if kept[0] == kept[1] else Kind.SHUFFLED


def _same_json(parting: Parting) -> Kind | None:
    if not parting.found.field.reordered:
        return None
    chat, at = parting.mine.chat, parting.found.field.message
    has_parts = chat and at >= 0 and len(chat.messages[at].parts) > 1
    is_list = has_parts or (parting.fields and passages.json_items(parting.fields[0]))
    return (_moved_passages(parting) if is_list else None) or Kind.SHUFFLED


def _changed_reply(parting: Parting) -> Kind | None:
    if not parting.in_reply:
        return None
    written, sent = _arguments(parting.theirs.reply), _arguments(parting.answer)
    if sent and written and repr(sent) != repr(written):
        return Kind.SHUFFLED if sent == written else Kind.REWRITTEN
    gaps = parting.added, parting.removed
    if not parting.gap and min(gaps) and max(gaps) <= FOOTHOLD:
        # Other ids for the same text look just like a small edit, until they are decoded.
        return Kind.UNCLEAR_IDS
    return Kind.SHUFFLED if _is_reordered(parting) else None


def _arguments(reply: Message | None) -> list[object]:
    calls = reply.extras.get("tool_calls", ()) if reply else ()
    return [call["function"]["arguments"] for call in calls]


def _changed_history(parting: Parting) -> Kind | None:
    if not parting.chats:
        sessions = {parting.mine.session, parting.theirs.session} - {None}
        return Kind.RENDERED if len(sessions) < 2 and _looks_like_a_later_turn(parting) else None
    if not parting.link or (
        parting.found.field.role in (None, *SYSTEM_ROLES) and not parting.in_reply
    ):
        return None
    turns, theirs = map(turns_of, parting.chats)
    mine = turns[: parting.link.history]
    if len(mine) < len(theirs):
        kept = {key_of(one) for one in mine[:-1] if one.role != "tool"}
        return Kind.WINDOW if kept <= set(map(key_of, theirs)) else Kind.TRIMMED
    reply = parting.theirs.reply
    sent = [(turn.parts, turn.extras) for turn in turns[: len(theirs)]]
    if sent != [(turn.parts, turn.extras) for turn in theirs]:
        return Kind.REWRITTEN
    answer = turns[parting.link.history]
    lost_words = reply and text_of(reply).strip() != text_of(answer).strip()
    lost_reasoning = reply and reply.extras.get("reasoning") and not answer.extras.get("reasoning")
    return Kind.REWRITTEN if parting.in_reply and (lost_words or lost_reasoning) else Kind.RENDERED


def _moved_passages(parting: Parting) -> Kind | None:
    if not parting.fields:
        return None
    mine, theirs = (
        [one.text for one in passages.passages_of(text) if one.text.strip()]
        for text in parting.fields
    )
    in_both = set(mine) & set(theirs)
    orders = [[text for text in dict.fromkeys(side) if text in in_both] for side in (mine, theirs)]
    displaced = sum(len(one) for one, other in zip(*orders, strict=True) if one != other)
    first = next((pair for pair in zip(mine, theirs, strict=False) if pair[0] != pair[1]), ())
    # The first passage that differs must be part of it, or something else broke the prefix.
    is_first = any(text in in_both for text in first) or displaced > len(parting.fields[0]) / 3
    if not (displaced and is_first):
        return None
    return Kind.SHUFFLED if parting.found.field.name.startswith("tools") else Kind.PASSAGES


def _moved_items(parting: Parting) -> Kind | None:
    return Kind.SHUFFLED if _is_reordered(parting) else None


def _question_first(parting: Parting) -> Kind | None:
    is_the_users = parting.found.field.role == "user" or (parting.fields and not parting.chats)
    if not (is_the_users and parting.gap) or parting.changed_words < _QUESTION_WORDS:
        return None
    if parting.found.stamp or parting.found.shared - parting.found.at < parting.added:
        return None
    ends_a_sentence = re.search(r"[.?!\n\u3002\uff1f\uff01]", parting.gap[0][-60:])
    return Kind.QUESTION_FIRST if ends_a_sentence and min(parting.added, parting.removed) else None


# The first that gives a kind wins.
_RULES: list[Callable[[Parting], Kind | None]] = [
    _same_text,
    _merged_system,
    _swapped_system,
    _other_tools,
    _same_json,
    _changed_reply,
    _changed_history,
    _moved_passages,
    _moved_items,
    _question_first,
]


def _is_reordered(parting: Parting) -> bool:
    # Long items: what each prompt has at the break, the other has further on.
    found = parting.found
    first, near = found.matches[0], found.at + FOOTHOLD
    displaced = [later for later in found.matches[1:] if later.their_start <= near]
    if first.start <= near < first.their_start and displaced:
        texts = (parting.log.text(parting.mine, *match[:2]) for match in (first, displaced[0]))
        if all(len(passages.WORD.findall(text)) >= PHRASE_WORDS for text in texts):
            return True
    # Short items: by the time the prompts are level again, they have said the same words.
    level = [match for match in found.matches if abs(match.start - match.their_start) <= 4]
    return any(_same_items(parting, match) for match in level[:FOOTHOLD])


def _same_items(parting: Parting, until: Match) -> bool:
    if parting.log.tokenizer:
        mine, theirs = (re.findall(r"\w+", text) for text in parting.texts_until(until))
        # The digits of a clock come round in another order by chance.
        moved = any(
            one != two and not one.isdigit() for one, two in zip(mine, theirs, strict=False)
        )
        return moved and sorted(mine) == sorted(theirs)
    one = parting.mine.ids(parting.found.at, until.start).tolist()
    two = parting.theirs.ids(parting.found.at, until.their_start).tolist()
    return len(one) >= FOOTHOLD and sorted(one) == sorted(two)


def _looks_like_a_later_turn(parting: Parting) -> bool:
    """Without roles: the old prompt is all there but for one part, and more follows."""
    found, length = parting.found, parting.theirs.prompt_length
    last = max(found.matches, key=lambda match: match.their_end)
    goes_on = last.their_end >= length - FOOTHOLD and last.end < parting.mine.prompt_length
    dropped = parting.added <= 1 and parting.removed > 3
    return parting.in_reply or (goes_on and (dropped or found.at >= length - FOOTHOLD))
