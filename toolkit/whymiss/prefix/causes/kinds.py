"""Classifies a divergence from its two requests alone. `patterns` then uses the whole log."""

import re
from collections.abc import Callable

from whymiss.prefix.causes import passages
from whymiss.prefix.causes.alignment import Match
from whymiss.prefix.causes.conversations import (
    SYSTEM_ROLES,
    as_sent,
    key_of,
    system_text,
    turns_of,
)
from whymiss.prefix.causes.divergence import (
    PHRASE_WORDS,
    RESYNC_TOKENS,
    DivergencePair,
    Kind,
    phrases,
    tool_names,
)
from whymiss.prefix.requests.chat import text_of
from whymiss.prefix.requests.model import Message

_QUESTION_WORDS = 4


def classify_pair(pair: DivergencePair) -> Kind:
    """Return the kind given by the first rule that applies, or else `EDITED`."""
    return next(filter(None, (rule(pair) for rule in _RULES)), Kind.EDITED)


def _same_text(pair: DivergencePair) -> Kind | None:
    is_same = pair.gap and pair.gap[0] == pair.gap[1]
    return Kind.RETOKENIZED if is_same and not pair.log.is_estimate else None


def _merged_system(pair: DivergencePair) -> Kind | None:
    if not (pair.chats and pair.chats[0].as_sent and pair.in_preamble):
        return None
    current, prior = (key_of(as_sent(chat).messages[0]) for chat in pair.chats)
    is_longer = system_text(pair.chats[0]) != system_text(pair.chats[1])
    return Kind.SYSTEM_MERGED if current == prior and is_longer else None


def _swapped_system(pair: DivergencePair) -> Kind | None:
    if not (pair.chats and pair.link):
        return None
    current, prior = (phrases(system_text(as_sent(chat))) for chat in pair.chats)
    shares_little = len(current & prior) <= min(len(current), len(prior)) / 5
    return (
        Kind.SYSTEM_SWAPPED if current != prior and shares_little and not pair.found.stamp else None
    )


def _other_tools(pair: DivergencePair) -> Kind | None:
    if not (pair.chats and pair.found.field.name.startswith("tools")):
        return None
    current, prior = map(tool_names, pair.chats)
    if set(current) == set(prior):
        return None
    # With the rest out of order too, the order broke the prefix first.
    kept = [
        [name for name in one if name in other]
        for one, other in ((current, prior), (prior, current))
    ]
    return Kind.TOOLS if kept[0] == kept[1] else Kind.SHUFFLED


def _same_json(pair: DivergencePair) -> Kind | None:
    if not pair.found.field.reordered:
        return None
    chat, at = pair.current.chat, pair.found.field.message
    has_parts = chat and at >= 0 and len(chat.messages[at].parts) > 1
    is_list = has_parts or (pair.fields and passages.json_items(pair.fields[0]))
    return (_moved_passages(pair) if is_list else None) or Kind.SHUFFLED


def _changed_reply(pair: DivergencePair) -> Kind | None:
    if not pair.in_reply:
        return None
    written, sent = _arguments(pair.prior.reply), _arguments(pair.answer)
    if sent and written and repr(sent) != repr(written):
        return Kind.SHUFFLED if sent == written else Kind.REWRITTEN
    gaps = pair.added, pair.removed
    if not pair.gap and min(gaps) and max(gaps) <= RESYNC_TOKENS:
        # Other ids for the same text look just like a small edit, until they are decoded.
        return Kind.UNCLEAR_IDS
    return Kind.SHUFFLED if _is_reordered(pair) else None


def _arguments(reply: Message | None) -> list[object]:
    calls = reply.extras.get("tool_calls", ()) if reply else ()
    return [call["function"]["arguments"] for call in calls]


def _changed_history(pair: DivergencePair) -> Kind | None:
    if not pair.chats:
        sessions = {pair.current.session, pair.prior.session} - {None}
        return Kind.RENDERED if len(sessions) < 2 and _looks_like_a_later_turn(pair) else None
    if not pair.link or (pair.found.field.role in (None, *SYSTEM_ROLES) and not pair.in_reply):
        return None
    turns, prior = map(turns_of, pair.chats)
    current = turns[: pair.link.history]
    if len(current) < len(prior):
        kept = {key_of(one) for one in current[:-1] if one.role != "tool"}
        return Kind.WINDOW if kept <= set(map(key_of, prior)) else Kind.TRIMMED
    reply = pair.prior.reply
    sent = [(turn.parts, turn.extras) for turn in turns[: len(prior)]]
    if sent != [(turn.parts, turn.extras) for turn in prior]:
        return Kind.REWRITTEN
    answer = turns[pair.link.history]
    lost_words = reply and text_of(reply).strip() != text_of(answer).strip()
    lost_reasoning = reply and reply.extras.get("reasoning") and not answer.extras.get("reasoning")
    return Kind.REWRITTEN if pair.in_reply and (lost_words or lost_reasoning) else Kind.RENDERED


def _moved_passages(pair: DivergencePair) -> Kind | None:
    if not pair.fields:
        return None
    current, prior = (
        [one.text for one in passages.passages_of(text) if one.text.strip()] for text in pair.fields
    )
    in_both = set(current) & set(prior)
    orders = [
        [text for text in dict.fromkeys(side) if text in in_both] for side in (current, prior)
    ]
    displaced = sum(len(one) for one, other in zip(*orders, strict=True) if one != other)
    first = next((two for two in zip(current, prior, strict=False) if two[0] != two[1]), ())
    # The first passage that differs must be part of it, or something else broke the prefix.
    is_first = any(text in in_both for text in first) or displaced > len(pair.fields[0]) / 3
    if not (displaced and is_first):
        return None
    return Kind.SHUFFLED if pair.found.field.name.startswith("tools") else Kind.PASSAGES


def _moved_items(pair: DivergencePair) -> Kind | None:
    return Kind.SHUFFLED if _is_reordered(pair) else None


def _question_first(pair: DivergencePair) -> Kind | None:
    is_the_users = pair.found.field.role == "user" or (pair.fields and not pair.chats)
    if not (is_the_users and pair.gap) or pair.changed_words < _QUESTION_WORDS:
        return None
    if pair.found.stamp or pair.found.shared - pair.found.at < pair.added:
        return None
    ends_a_sentence = re.search(r"[.?!\n\u3002\uff1f\uff01]", pair.gap[0][-60:])
    return Kind.QUESTION_FIRST if ends_a_sentence and min(pair.added, pair.removed) else None


# The first that gives a kind wins.
_RULES: list[Callable[[DivergencePair], Kind | None]] = [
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


def _is_reordered(pair: DivergencePair) -> bool:
    # Long items: what each prompt has at the divergence, the other has further on.
    found = pair.found
    first, near = found.matches[0], found.at + RESYNC_TOKENS
    displaced = [later for later in found.matches[1:] if later.prior_start <= near]
    if first.start <= near < first.prior_start and displaced:
        texts = (pair.log.text(pair.current, *match[:2]) for match in (first, displaced[0]))
        if all(len(passages.WORD.findall(text)) >= PHRASE_WORDS for text in texts):
            return True
    # Short items: where the prompts line up again, they have had the same words.
    level = [match for match in found.matches if abs(match.start - match.prior_start) <= 4]
    return any(_same_items(pair, match) for match in level[:RESYNC_TOKENS])


def _same_items(pair: DivergencePair, until: Match) -> bool:
    if pair.log.tokenizer:
        current, prior = (re.findall(r"\w+", text) for text in pair.texts_until(until))
        if len(current) != len(prior) or sorted(current) != sorted(prior):
            return False
        # The digits of a clock come round in another order by chance.
        return any(
            one != two and not one.isdigit() for one, two in zip(current, prior, strict=True)
        )
    one = pair.current.ids(pair.found.at, until.start).tolist()
    two = pair.prior.ids(pair.found.at, until.prior_start).tolist()
    return len(one) >= RESYNC_TOKENS and sorted(one) == sorted(two)


def _looks_like_a_later_turn(pair: DivergencePair) -> bool:
    """Guess, without roles, whether a prompt is the earlier one edited once and extended."""
    found, length = pair.found, pair.prior.prompt_length
    last = max(found.matches, key=lambda match: match.prior_end)
    goes_on = last.prior_end >= length - RESYNC_TOKENS and last.end < pair.current.prompt_length
    dropped = pair.added <= 1 and pair.removed > 3
    return pair.in_reply or (goes_on and (dropped or found.at >= length - RESYNC_TOKENS))
