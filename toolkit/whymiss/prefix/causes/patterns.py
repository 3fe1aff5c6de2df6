"""Classifies divergences by patterns across the log, such as a span that keeps changing."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from whymiss.findings import Cause, grouped
from whymiss.prefix.causes import passages
from whymiss.prefix.causes.alignment import Ids, Match, ngram_hashes, same_tokens_until
from whymiss.prefix.causes.conversations import (
    SYSTEM_ROLES,
    Conversations,
    turns_of,
)
from whymiss.prefix.causes.divergence import (
    RESYNC_TOKENS,
    Divergence,
    DivergencePair,
    Kind,
    detect_stamp,
    is_short,
    phrases,
    texts_at,
)
from whymiss.prefix.causes.fields import field_at
from whymiss.prefix.causes.kinds import classify_pair
from whymiss.prefix.causes.passages import Passage
from whymiss.prefix.requests.model import Log, common_length

_SAME_SITE_TOKENS = 24
"""A value that changes may start with the same few tokens, so the position varies."""
_SENTENCE = 48
"""In tokens. A shorter repeat after a user's own words is a sign-off, not a document."""
_LIST_LENGTH = 3
_WORTH_A_FINDING = 256
"""In tokens. A shorter repeat among new text is a closing instruction or an idiom."""

_RESPELLED = 0.15
"""The share of tokens that may change when text moves, since punctuation joins other words."""


@dataclass
class ChangeSite:
    """Collects the divergences at one position in a family of prompts."""

    at: int
    field: str
    divergences: list[Divergence] = dataclasses.field(default_factory=list)


def classify_divergences(
    log: Log, conversations: Conversations, divergences: Sequence[Divergence]
) -> list[ChangeSite]:
    """Set each divergence's field and kind. Return the sites where text keeps changing."""
    sites = _Sites()
    for found in divergences:
        if found.kind != Kind.EDITED:
            continue
        found.field = field_at(
            log, log.requests[found.request], log.requests[found.earlier], found.at
        )
        pair = DivergencePair(log, conversations, found)
        found.stamp = detect_stamp(pair)
        found.kind = classify_pair(pair)
        found.in_history = pair.in_history
        sites.add(pair)
    volatile = sites.mark_volatile()
    _classify_windows(log, conversations, divergences)
    for in_one_field in grouped(divergences, lambda found: found.field.role).values():
        _classify_passage_lists(log, conversations, in_one_field)
        _classify_system_blocks(log, in_one_field)
    gaps = _GapFiller(log, conversations)
    for found in divergences:
        is_first_turn = found.request not in conversations.links
        # Two agents that both go on from one history each keep a prefix of their own.
        is_agent = found.kind == Kind.SYSTEM_SWAPPED and conversations.forks_at(found.request)
        if is_agent or (is_first_turn and _is_incidental(log, found)):
            found.kind = Kind.INCIDENTAL
        elif not log.hash_only:
            found.repeats = gaps.filled(found)
    return volatile


class _Sites:
    """Groups divergences by the position at which they occur."""

    def __init__(self) -> None:
        self._all: list[ChangeSite] = []
        self._by_request: defaultdict[int, list[ChangeSite]] = defaultdict(list)
        self._short: set[int] = set()

    def add(self, pair: DivergencePair) -> None:
        found = pair.found
        # A span that comes and goes in past turns is history, even if it holds a clock.
        is_refreshed = found.kind in (Kind.REWRITTEN, Kind.RENDERED) and found.is_replacement
        in_doubt = found.kind == Kind.EDITED or is_refreshed
        if not in_doubt or pair.in_reply or found.field.role == "assistant":
            return
        prior = self._by_request[found.earlier]
        near = (site for site in prior if abs(site.at - found.at) <= _SAME_SITE_TOKENS)
        site = next(
            (one for one in near if not is_refreshed or one.field == found.field.name), None
        )
        if site is None:
            site = ChangeSite(found.at, found.field.name)
            prior.append(site)
            self._all.append(site)
        self._by_request[found.request].append(site)
        site.divergences.append(found)
        if found.stamp or is_short(pair):
            self._short.add(found.request)

    def mark_volatile(self) -> list[ChangeSite]:
        """Mark a site volatile if its short span changed twice, or looks like a time or an id."""
        volatile = []
        for site in self._all:
            short = [found for found in site.divergences if found.request in self._short]
            replacements = sum(found.is_replacement for found in short)
            keeps_changing = replacements >= 2 or any(found.stamp for found in short)
            if keeps_changing and 2 * len(short) > len(site.divergences):
                volatile.append(site)
                for found in site.divergences:
                    found.kind = Kind.VOLATILE
        return volatile


def _classify_windows(
    log: Log, conversations: Conversations, divergences: Sequence[Divergence]
) -> None:
    """Keep `WINDOW` only where consecutive turns drop history. Rarer drops are `TRIMMED`."""
    links, first = conversations.links, conversations.first
    drops = {
        index
        for index, link in links.items()
        if (chat := log.requests[link.previous].chat) and link.history < len(turns_of(chat))
    }
    sliding = {first[index] for index in drops if links[index].previous in drops}
    for found in divergences:
        # A conversation may end on its first drop, and is then taken to be like the others.
        slides = first[found.request] in sliding or (
            sliding and not conversations.followers[found.request]
        )
        if found.kind == Kind.WINDOW and not slides:
            found.kind = Kind.TRIMMED


def _classify_passage_lists(
    log: Log, conversations: Conversations, divergences: Sequence[Divergence]
) -> None:
    """Decide whether lists of passages differ by order, or only by what was retrieved."""
    unsure = (Kind.EDITED, Kind.QUESTION_FIRST, Kind.SHUFFLED)
    pairs = [
        (found, passages.passages_of(both[0]), passages.passages_of(both[1]))
        for found in divergences
        if found.kind in unsure
        and not (found.field.reordered or found.field.name.startswith("tools"))
        and (both := texts_at(log, found))
    ]
    lists = [pair for pair in pairs if _starts_with_a_passage(*pair[1:])]
    out_of_order = sum(found.kind == Kind.PASSAGES for found in divergences)
    if out_of_order and out_of_order >= len(lists) / 4:
        for found, _, _ in lists:
            found.kind = Kind.PASSAGES
        return
    texts = passages.texts_in(log, {divergences[0].field.role}) if lists else []
    placed = {(one.text, at) for text in texts for at, one in enumerate(passages.passages_of(text))}
    places = Counter(text for text, _ in placed)
    are_retrievals = 2 * sum(_is_other_retrieval(*pair[1:], places) for pair in lists) >= len(lists)
    # Different retrievals are a fault only if they come before other text that is shared.
    closing = _closing_words([side for pair in lists for side in pair[1:]])
    if are_retrievals and closing < _WORTH_A_FINDING:
        for found, _, _ in lists:
            if found.request not in conversations.links:
                found.kind = Kind.INCIDENTAL


def _closing_words(lists: Sequence[list[Passage]]) -> int:
    """Count the words of the passages with which every list ends."""
    columns = zip(*([one.text for one in reversed(each)] for each in lists), strict=False)
    shared = takewhile(lambda column: len(set(column)) == 1, columns)
    return sum(len(passages.WORD.findall(column[0])) for column in shared)


def _first_difference(current: list[Passage], prior: list[Passage]) -> int | None:
    pairs = enumerate(zip(current, prior, strict=False))
    return next((at for at, (one, other) in pairs if one.text != other.text), None)


def _starts_with_a_passage(current: list[Passage], prior: list[Passage]) -> bool:
    """Tell whether the first difference is an item like those that the two lists share."""
    if len(current) < _LIST_LENGTH or (at := _first_difference(current, prior)) is None:
        return False
    known, first = {one.text for one in prior}, current[at]
    return any(
        one.is_numbered == first.is_numbered and 1 / 3 < len(first.text) / len(one.text) < 3
        for one in current
        if one.text and one.text in known
    )


def _is_other_retrieval(current: list[Passage], prior: list[Passage], places: Counter[str]) -> bool:
    """Tell whether two prompts hold different retrieved passages.

    The alternative is that they hold the same document after different questions.
    """
    at = _first_difference(current, prior) or 0
    rests = [[one.text for one in side[at + 1 :]] for side in (current, prior)]
    # A question always has the same position, but a passage's depends on what was retrieved.
    is_pooled = current[at].is_numbered or max(places[current[at].text], places[prior[at].text]) > 1
    return is_pooled and rests[0] != rests[1]


def _classify_system_blocks(log: Log, divergences: Sequence[Divergence]) -> None:
    """Mark edits as `SYSTEM_BLOCK` where a system prompt has three versions or more."""
    edits = [
        found
        for found in divergences
        if found.kind == Kind.EDITED and found.field.role in SYSTEM_ROLES
    ]
    pairs = [texts_at(log, found) or ("", "") for found in edits]
    # Prompts with nothing in common belong to other agents, and are not versions of one.
    family_of = connected_texts(
        pair for pair in dict.fromkeys(pairs) if phrases(pair[0]) & phrases(pair[1])
    )
    for found, (text, _) in zip(edits, pairs, strict=True):
        if len(family_of.get(text, ())) >= 3:
            found.kind = Kind.SYSTEM_BLOCK


def _is_incidental(log: Log, found: Divergence) -> bool:
    """Tell whether a user's text repeats another's only here and there, as code and forms do."""
    request, role = log.requests[found.request], found.field.role
    is_the_users = role in ("user", "tool") or (request.text and not request.chat)
    if not (is_the_users and found.kind in (Kind.EDITED, Kind.QUESTION_FIRST)):
        return False
    lengths = [match.end - match.start for match in found.repeats]
    missed = request.prompt_length - found.at
    is_sparse = max(lengths) < min(_WORTH_A_FINDING, missed / 2) and sum(lengths) < missed * 3 / 4
    return is_sparse or sum(lengths) < _SENTENCE


def connected_texts(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Map each text to its connected component in the graph that the pairs form."""
    family_of: dict[str, list[str]] = {}
    for pair in pairs:
        smaller, larger = sorted((family_of.setdefault(text, [text]) for text in pair), key=len)
        if smaller is not larger:
            larger += smaller
            family_of |= dict.fromkeys(smaller, larger)
    return family_of


class _GapFiller:
    """Decides which tokens between a divergence's repeats are not new either.

    A gap is not new if it stands for a past turn, if the earlier request had its tokens in another
    order, or if another conversation was given the same text midway, as with a tool. Divergences
    must be passed in order.
    """

    def __init__(self, log: Log, conversations: Conversations) -> None:
        self._log, self._links = log, conversations.links
        self._last_follower = {link.previous: index for index, link in self._links.items()}
        self._put_in: set[int] = set()

    def filled(self, found: Divergence) -> list[Match]:
        """Return the repeats, each widened over the gap before it if that is not new."""
        current, prior = (self._log.requests[at] for at in (found.request, found.earlier))
        is_rewritten = found.in_history and found.fix_kind in (Kind.REWRITTEN, Kind.RENDERED)
        is_reordered, is_later_turn = found.cause == Cause.REORDERED, found.request in self._links
        if not (found.repeats[1:] or is_later_turn or is_reordered):
            return found.repeats
        ids, prior_ids = current.ids(0, current.prompt_length), prior.ids(0, prior.fed_length)
        is_unmatched = np.arange(len(prior_ids)) >= found.at
        for match in found.repeats:
            is_unmatched[match.prior_start : match.prior_end] = False
        unmatched = Counter(prior_ids[is_unmatched].tolist())
        resumed = self._resumed_until(found)
        repeats, done, prior_done = [], found.at, found.at
        for match in found.repeats:
            gap = ids[done : match.start]
            # What first differs is the change itself, even if its few tokens are common ones.
            is_old = (is_reordered or done > found.at) and _take_tokens(gap, unmatched)
            is_old |= is_rewritten and match.prior_start >= prior_done
            is_old |= prior_done == len(prior_ids) and match.start <= resumed
            is_old = is_old or (is_later_turn and self._recurs(gap))
            repeats.append(match._replace(start=done) if is_old else match)
            done, prior_done = match.end, max(prior_done, match.prior_end)
        # The last of what moved may be too broken up to match.
        end = found.at + same_tokens_until(ids[found.at :], prior_ids[found.at :]) * is_reordered
        if found.in_history and _take_tokens(
            rest := ids[done : done + unmatched.total()], unmatched
        ):
            end = max(end, done + len(rest))
        return [*repeats[:-1], repeats[-1]._replace(end=max(done, end, min(resumed, len(ids))))]

    def _resumed_until(self, found: Divergence) -> int:
        """Find the end of an unlogged reply that both a side call and the next turn hold."""
        requests, follower = self._log.requests, self._last_follower.get(found.earlier, -1)
        if found.kind != Kind.SYSTEM_SWAPPED or follower <= found.request:
            return 0
        last = max(found.repeats, key=lambda match: match.prior_end)
        current, prior = (
            requests[found.request].ids(last.end),
            requests[follower].ids(last.prior_end),
        )
        return last.end + common_length(current.tobytes(), prior.tobytes())

    def _recurs(self, gap: Ids) -> bool:
        if len(gap) < 2 * RESYNC_TOKENS:
            return False
        hashes = set(ngram_hashes(gap, RESYNC_TOKENS).tolist())
        unseen = hashes - self._put_in
        self._put_in |= unseen
        return len(unseen) <= len(hashes) * _RESPELLED


def _take_tokens(gap: Ids, unmatched: Counter[int]) -> bool:
    """Remove a gap's tokens from the unmatched ones if nearly all are there, and tell if so."""
    tokens = Counter(gap.tolist())
    is_there = (tokens - unmatched).total() <= len(gap) * _RESPELLED
    if is_there:
        unmatched.subtract(tokens & unmatched)
    return is_there
