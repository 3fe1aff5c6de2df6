"""Judging breaks by the rest of the log: what keeps changing, what slides and what is no fault."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from whymiss.findings import grouped
from whymiss.prefix.causes import passages
from whymiss.prefix.causes.alignment.gaps import Gaps
from whymiss.prefix.causes.conversations import (
    SYSTEM_ROLES,
    Conversations,
    turns_of,
)
from whymiss.prefix.causes.fields import field_at
from whymiss.prefix.causes.kinds import kind_of
from whymiss.prefix.causes.model import Break, Kind
from whymiss.prefix.causes.parting import Parting, is_short, phrases, stamp_of, texts_at
from whymiss.prefix.causes.passages import Passage
from whymiss.prefix.requests.model import Log

_SAME_PLACE = 24
"""A value that changes may start with the same few tokens, so its divergence wanders."""
_SENTENCE = 48
"""In tokens. So little after a user's own words is a stamp or a sign-off, and no document."""
_LIST_LENGTH = 3
_WORTH_A_FINDING = 256
"""In tokens. A shorter repeat among new text is a closing instruction or an idiom."""


@dataclass
class Site:
    """One place in a family of prompts, and the breaks that changed its text."""

    at: int
    field: str
    breaks: list[Break] = dataclasses.field(default_factory=list)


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
        found.stamp = stamp_of(parting)
        found.kind = kind_of(parting)
        found.in_history = parting.in_history
        sites.add(parting)
    volatile = sites.settle()
    _settle_windows(log, conversations, breaks)
    for in_one_field in grouped(breaks, lambda found: found.field.role).values():
        _settle_lists(log, conversations, in_one_field)
        _settle_blocks(log, in_one_field)
    gaps = Gaps(log, conversations)
    for found in breaks:
        is_first_turn = found.request not in conversations.links
        # Two agents that both go on from one history each keep a prefix of their own.
        is_agent = found.kind == Kind.SYSTEM_SWAPPED and conversations.forks_at(found.request)
        if is_agent or (is_first_turn and _is_incidental(log, found)):
            found.kind = Kind.INCIDENTAL
        elif not log.hash_only:
            found.repeats = gaps.filled(found)
    return volatile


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
        if found.stamp or is_short(parting):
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


def _settle_lists(log: Log, conversations: Conversations, breaks: Sequence[Break]) -> None:
    """Judge the lists that start with another passage, by what the rest of the log's lists do."""
    unsure = (Kind.EDITED, Kind.QUESTION_FIRST, Kind.SHUFFLED)
    pairs = [
        (found, passages.passages_of(both[0]), passages.passages_of(both[1]))
        for found in breaks
        if found.kind in unsure
        and not (found.field.reordered or found.field.name.startswith("tools"))
        and (both := texts_at(log, found))
    ]
    lists = [pair for pair in pairs if _starts_with_a_passage(*pair[1:])]
    out_of_order = sum(found.kind == Kind.PASSAGES for found in breaks)
    if out_of_order and out_of_order >= len(lists) / 4:
        for found, _, _ in lists:
            found.kind = Kind.PASSAGES
        return
    texts = passages.texts_in(log, {breaks[0].field.role}) if lists else []
    placed = {(one.text, at) for text in texts for at, one in enumerate(passages.passages_of(text))}
    places = Counter(text for text, _ in placed)
    are_picks = 2 * sum(_is_another_pick(*pair[1:], places) for pair in lists) >= len(lists)
    # Another pick is a fault only if it stands before something else that is shared.
    closing = _closing_words([side for pair in lists for side in pair[1:]])
    if are_picks and closing < _WORTH_A_FINDING:
        for found, _, _ in lists:
            if found.request not in conversations.links:
                found.kind = Kind.INCIDENTAL


def _closing_words(lists: Sequence[list[Passage]]) -> int:
    """Count the words of the passages with which every list ends."""
    columns = zip(*([one.text for one in reversed(each)] for each in lists), strict=False)
    shared = takewhile(lambda column: len(set(column)) == 1, columns)
    return sum(len(passages.WORD.findall(column[0])) for column in shared)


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


def _is_another_pick(mine: list[Passage], theirs: list[Passage], places: Counter[str]) -> bool:
    """Whether two lists are picks from one pool, and not one document after two questions."""
    at = _first_difference(mine, theirs) or 0
    rests = [[one.text for one in side[at + 1 :]] for side in (mine, theirs)]
    # A question always has one place, where a passage's depends on what else was picked.
    is_pooled = mine[at].is_numbered or max(places[mine[at].text], places[theirs[at].text]) > 1
    return is_pooled and rests[0] != rests[1]


def _settle_blocks(log: Log, breaks: Sequence[Break]) -> None:
    """A system prompt with three versions or more has a block that keeps changing."""
    edits = [
        found for found in breaks if found.kind == Kind.EDITED and found.field.role in SYSTEM_ROLES
    ]
    pairs = [texts_at(log, found) or ("", "") for found in edits]
    # Prompts with nothing in common belong to other agents, and are not versions of one.
    family_of = families(
        pair for pair in dict.fromkeys(pairs) if phrases(pair[0]) & phrases(pair[1])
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
    is_sparse = max(lengths) < min(_WORTH_A_FINDING, missed / 2) and sum(lengths) < missed * 3 / 4
    return is_sparse or sum(lengths) < _SENTENCE


def families(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """For each text, all those that a chain of pairs joins it to."""
    family_of: dict[str, list[str]] = {}
    for pair in pairs:
        smaller, larger = sorted((family_of.setdefault(text, [text]) for text in pair), key=len)
        if smaller is not larger:
            larger += smaller
            family_of |= dict.fromkeys(smaller, larger)
    return family_of
