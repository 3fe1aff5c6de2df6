"""Judging what kind of change made each break: by the pair of requests, and then by the log."""

import dataclasses
import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from whymiss.findings import grouped
from whymiss.prefix.causes import passages
from whymiss.prefix.causes.conversations import (
    SYSTEM_ROLES,
    Conversations,
    as_sent,
    key_of,
    system_text,
    turns_of,
)
from whymiss.prefix.causes.fields import field_at
from whymiss.prefix.causes.model import FOOTHOLD, Break, Kind
from whymiss.prefix.causes.passages import Passage
from whymiss.prefix.causes.repeats import Match
from whymiss.prefix.requests.chat import text_of
from whymiss.prefix.requests.model import Chat, Log

_CONTEXT = 6
_SAME_PLACE = 24
"""A value that changes may start with the same few tokens, so its divergence wanders."""
_SHORT_WORDS, _SHORT_TOKENS, _STAMP_TOKENS = 8, 40, 96

_STAMPS = {
    "a clock time": r"\d{1,2}:\d\d",
    "an id": r"\b(?=[a-f-]*\d)(?=[\d-]*[a-f])[\da-f][\da-f-]{4,}\b",
    "a date": r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]\d{4}",
    "a long number": r"\d{6,}",
}
_QUESTION_WORDS = 4
_PHRASE_WORDS = 5
_LIST_LENGTH = 3
_WORTH_A_FINDING = 256
"""In tokens. A shorter repeat among new text is a closing instruction or an idiom."""


@dataclass
class Site:
    """One place in a family of prompts, and the breaks that changed its text."""

    at: int
    field: str
    breaks: list[Break] = dataclasses.field(default_factory=list)


class Parting:
    """A break with both of its requests, and what the rules below ask about them."""

    def __init__(self, log: Log, conversations: Conversations, found: Break) -> None:
        self.log, self.found = log, found
        self.mine, self.theirs = log.requests[found.request], log.requests[found.earlier]
        link = conversations.links.get(found.request)
        self.link = link if link and link.previous == found.earlier else None
        self.added = found.rejoin.start - found.at
        self.removed = found.rejoin.their_start - found.at
        self.in_reply = found.at >= self.theirs.prompt_length

    @cached_property
    def gap(self) -> tuple[str, str] | None:
        """The text that each has in place of the other's, if there is a tokenizer."""
        return self.texts_until(self.found.rejoin) if self.log.tokenizer else None

    @cached_property
    def changed_words(self) -> int:
        mine, theirs = (Counter(passages.WORD.findall(text)) for text in self.gap or ("", ""))
        return max((mine - theirs).total(), (theirs - mine).total())

    @cached_property
    def fields(self) -> tuple[str, str] | None:
        """The whole text of the field that holds the break, in each request."""
        return texts_at(self.log, self.found)

    @property
    def chats(self) -> tuple[Chat, Chat] | None:
        return (self.mine.chat, self.theirs.chat) if self.mine.chat and self.theirs.chat else None

    @property
    def in_preamble(self) -> bool:
        """Whether it lies in the system prompt or the tools."""
        where = self.found.field
        return where.role in SYSTEM_ROLES or where.name.startswith("tools")

    def texts_until(self, rejoin: Match) -> tuple[str, str]:
        """Both prompts' text at the break, with enough context to complete a cut character."""
        start, reach = max(self.found.at - _CONTEXT, 0), min(_CONTEXT, rejoin.end - rejoin.start)
        return (
            self.log.text(self.mine, start, rejoin.start + reach),
            self.log.text(self.theirs, start, rejoin.their_start + reach),
        )


def texts_at(log: Log, found: Break) -> tuple[str, str] | None:
    """The message, tool description or prompt that holds a break, in each of its two requests."""
    mine, theirs = log.requests[found.request], log.requests[found.earlier]
    if not (mine.chat and theirs.chat):
        return (mine.text, theirs.text) if mine.text and theirs.text else None
    if tool := re.fullmatch(r"tools\[(\d+)\]\.function\.description", found.field.name):
        one, two = (
            (chat.tools or [])[int(tool[1])]["function"] for chat in (mine.chat, theirs.chat)
        )
        return one["description"] or "", two["description"] or ""
    at = found.field.message
    if not 0 <= at < len(theirs.chat.messages):
        return None
    return _text_around(mine.chat, at), _text_around(theirs.chat, at)


def _text_around(chat: Chat, at: int) -> str:
    """The text of the run of messages that holds number `at`."""
    runs = passages.runs_of((chat if at else as_sent(chat)).messages)
    return text_of(passages.joined(runs[bisect(list(accumulate(map(len, runs))), at)]))


def tool_names(chat: Chat) -> list[str]:
    return [tool["function"]["name"] for tool in chat.tools or ()]


def judge(log: Log, conversations: Conversations, breaks: Sequence[Break]) -> list[Site]:
    """Give each break its field and its kind. Returns the places where text keeps changing."""
    sites = _Sites()
    for found in breaks:
        if found.kind != Kind.EDITED:
            continue
        found.field = field_at(
            log, log.requests[found.request], log.requests[found.earlier], found.at
        )
        parting = Parting(log, conversations, found)
        found.kind = next(filter(None, (rule(parting) for rule in _RULES)), Kind.EDITED)
        sites.add(parting)
    volatile = sites.settle()
    _settle_windows(log, conversations, breaks)
    for in_one_field in grouped(breaks, lambda found: found.field.role).values():
        _settle_lists(log, in_one_field)
        _settle_blocks(log, in_one_field)
    for found in breaks:
        is_first_turn = found.request not in conversations.links
        # Two agents that both go on from one history each keep a prefix of their own.
        is_agent = found.kind == Kind.SYSTEM_SWAPPED and conversations.forks_at(found.request)
        if is_agent or (is_first_turn and _is_incidental(log, found)):
            found.kind = Kind.INCIDENTAL
    return volatile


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
    mine, theirs = (_phrases(system_text(as_sent(chat))) for chat in parting.chats)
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
    gaps = parting.added, parting.removed
    if not parting.gap and min(gaps) and max(gaps) <= FOOTHOLD:
        # Other ids for the same text look just like a small edit, until they are decoded.
        return Kind.UNCLEAR_IDS
    return Kind.SHUFFLED if _is_reordered(parting) else None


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
        is_only_cut = set(map(key_of, mine[:-1])) <= set(map(key_of, theirs))
        return Kind.WINDOW if is_only_cut else Kind.TRIMMED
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
    return Kind.PASSAGES if displaced and is_first else None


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


def _note_stamp(parting: Parting) -> None:
    """No rule, but those after it ask whether the change is a clock or an id."""
    is_short = max(parting.added, parting.removed) <= _STAMP_TOKENS
    if parting.gap and is_short and parting.changed_words <= _SHORT_WORDS:
        parting.found.stamp = _stamp(*parting.gap)


# The first that gives a kind wins.
_RULES: list[Callable[[Parting], Kind | None]] = [
    _same_text,
    _note_stamp,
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


class _Sites:
    def __init__(self) -> None:
        self._all: list[Site] = []
        self._of_request: defaultdict[int, list[Site]] = defaultdict(list)
        self._short: set[int] = set()

    def add(self, parting: Parting) -> None:
        found = parting.found
        # A span that comes and goes in past turns is history, even if it holds a clock.
        is_refreshed = found.kind in (Kind.REWRITTEN, Kind.RENDERED) and found.is_replacement
        in_doubt = found.kind == Kind.EDITED or is_refreshed
        if not in_doubt or parting.in_reply or found.field.role == "assistant":
            return
        theirs = self._of_request[found.earlier]
        near = (site for site in theirs if abs(site.at - found.at) <= _SAME_PLACE)
        site = next(
            (one for one in near if not is_refreshed or one.field == found.field.name), None
        )
        if site is None:
            site = Site(found.at, found.field.name)
            theirs.append(site)
            self._all.append(site)
        self._of_request[found.request].append(site)
        site.breaks.append(found)
        if found.stamp or _is_short(parting):
            self._short.add(found.request)

    def settle(self) -> list[Site]:
        """Call a site volatile if its short span changed twice, or looks like a clock or an id."""
        volatile = []
        for site in self._all:
            short = [found for found in site.breaks if found.request in self._short]
            replacements = sum(found.is_replacement for found in short)
            keeps_changing = replacements >= 2 or any(found.stamp for found in short)
            if keeps_changing and 2 * len(short) > len(site.breaks):
                volatile.append(site)
                for found in site.breaks:
                    found.kind = Kind.VOLATILE
        return volatile


def _settle_windows(log: Log, conversations: Conversations, breaks: Sequence[Break]) -> None:
    """A window slides if two turns in a row drop history. A drop now and then is the remedy."""
    links, first = conversations.links, conversations.first
    drops = {
        index
        for index, link in links.items()
        if (chat := log.requests[link.previous].chat) and link.history < len(turns_of(chat))
    }
    sliding = {first[index] for index in drops if links[index].previous in drops}
    for found in breaks:
        # A conversation may end on its first drop, and is then taken to be like the others.
        slides = first[found.request] in sliding or (
            sliding and not conversations.followers[found.request]
        )
        if found.kind == Kind.WINDOW and not slides:
            found.kind = Kind.TRIMMED


def _settle_lists(log: Log, breaks: Sequence[Break]) -> None:
    """Judge the lists that start with another passage, by what the rest of the log's lists do."""
    unsure = (Kind.EDITED, Kind.QUESTION_FIRST, Kind.SHUFFLED)
    pairs = [
        (found, passages.passages_of(both[0]), passages.passages_of(both[1]))
        for found in breaks
        if found.kind in unsure and not found.field.reordered and (both := texts_at(log, found))
    ]
    lists = [pair for pair in pairs if _starts_with_a_passage(*pair[1:])]
    out_of_order = sum(found.kind == Kind.PASSAGES for found in breaks)
    if out_of_order and out_of_order >= len(lists) / 4:
        for found, _, _ in lists:
            found.kind = Kind.PASSAGES
        return
    texts = passages.texts_in(log, {breaks[0].field.role}) if lists else ()
    uses = Counter(one.text for text in texts for one in passages.passages_of(text))
    if 2 * sum(_is_another_pick(mine, theirs, uses) for _, mine, theirs in lists) >= len(lists):
        for found, _, _ in lists:
            found.kind = Kind.INCIDENTAL


def _first_difference(mine: list[Passage], theirs: list[Passage]) -> int | None:
    pairs = enumerate(zip(mine, theirs, strict=False))
    return next((at for at, (one, other) in pairs if one.text != other.text), None)


def _starts_with_a_passage(mine: list[Passage], theirs: list[Passage]) -> bool:
    """Whether the first difference is an item like those that the two lists share."""
    if len(mine) < _LIST_LENGTH or (at := _first_difference(mine, theirs)) is None:
        return False
    known, first = {one.text for one in theirs}, mine[at]
    return any(
        one.is_numbered == first.is_numbered and 1 / 3 < len(first.text) / len(one.text) < 3
        for one in mine
        if one.text and one.text in known
    )


def _is_another_pick(mine: list[Passage], theirs: list[Passage], uses: Counter[str]) -> bool:
    """Whether two lists are picks from one pool, and not one document after two questions."""
    at = _first_difference(mine, theirs) or 0
    rests = [[one.text for one in side[at + 1 :]] for side in (mine, theirs)]
    is_pooled = mine[at].is_numbered or max(uses[mine[at].text], uses[theirs[at].text]) > 1
    return is_pooled and rests[0] != rests[1]


def _settle_blocks(log: Log, breaks: Sequence[Break]) -> None:
    """A system prompt with three versions or more has a block that keeps changing."""
    edits = [
        found for found in breaks if found.kind == Kind.EDITED and found.field.role in SYSTEM_ROLES
    ]
    pairs = [texts_at(log, found) or ("", "") for found in edits]
    # Prompts with nothing in common belong to other agents, and are not versions of one.
    family_of = families(
        pair for pair in dict.fromkeys(pairs) if _phrases(pair[0]) & _phrases(pair[1])
    )
    for found, (text, _) in zip(edits, pairs, strict=True):
        if len(family_of.get(text, ())) >= 3:
            found.kind = Kind.SYSTEM_BLOCK


def _is_incidental(log: Log, found: Break) -> bool:
    """Whether a user's text repeats another's only here and there, as code and forms do."""
    request, role = log.requests[found.request], found.field.role
    is_the_users = role in ("user", "tool") or (request.text and not request.chat)
    if not (is_the_users and found.kind in (Kind.EDITED, Kind.QUESTION_FIRST)):
        return False
    lengths = [match.end - match.start for match in found.repeats]
    missed = request.prompt_length - found.at
    return max(lengths) < min(_WORTH_A_FINDING, missed / 2) and sum(lengths) < missed * 3 / 4


def families(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """For each text, all those that a chain of pairs joins it to."""
    family_of: dict[str, list[str]] = {}
    for pair in pairs:
        smaller, larger = sorted((family_of.setdefault(text, [text]) for text in pair), key=len)
        if smaller is not larger:
            larger += smaller
            family_of |= dict.fromkeys(smaller, larger)
    return family_of


def _phrases(text: str) -> set[tuple[str, ...]]:
    words = passages.WORD.findall(text)
    return set(zip(*(words[at:] for at in range(_PHRASE_WORDS)), strict=False))


def _is_short(parting: Parting) -> bool:
    tokens = max(parting.added, parting.removed)
    if not parting.log.tokenizer or tokens > _STAMP_TOKENS:
        return tokens <= _SHORT_TOKENS
    text = parting.log.text(parting.mine, parting.found.at, parting.found.rejoin.start)
    return len(passages.WORD.findall(text)) <= _SHORT_WORDS


def _is_reordered(parting: Parting) -> bool:
    # Long items: what each prompt has at the break, the other has further on.
    found = parting.found
    first, near = found.matches[0], found.at + FOOTHOLD
    if first.start <= near < first.their_start and any(
        later.their_start <= near for later in found.matches[1:]
    ):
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


def has_stamp(text: str) -> bool:
    return any(re.search(pattern, text, re.I) for pattern in _STAMPS.values())


def _stamp(mine: str, theirs: str) -> str | None:
    for kind, pattern in _STAMPS.items():
        one, two = (re.findall(rf"(?:{pattern})[\d:.]*", text, re.I) for text in (mine, theirs))
        if one and two and one != two:
            return kind
    return None
