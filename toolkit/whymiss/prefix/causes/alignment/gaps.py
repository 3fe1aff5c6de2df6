"""Deciding which of the tokens between a break's repeats are not new either."""

from collections import Counter

import numpy as np

from whymiss.findings import Cause
from whymiss.prefix.causes.alignment.repeats import Ids, Match, level_until, stretches
from whymiss.prefix.causes.conversations import Conversations
from whymiss.prefix.causes.model import FOOTHOLD, Break, Kind
from whymiss.prefix.requests.model import Log, common_length

_RESPELLED = 0.15
"""The share of tokens that may change when text moves, since punctuation joins other words."""


class Gaps:
    """Takes a log's breaks in order.

    A gap is not new if it stands for a past turn, if the earlier request had its tokens in another
    order, or if another conversation was given the same text midway, as with a tool.
    """

    def __init__(self, log: Log, conversations: Conversations) -> None:
        self._log, self._links = log, conversations.links
        self._last_follower = {link.previous: index for index, link in self._links.items()}
        self._put_in: set[int] = set()

    def filled(self, found: Break) -> list[Match]:
        """Return a break's repeats, each widened over the gap before it if that is not new."""
        mine, theirs = (self._log.requests[at] for at in (found.request, found.earlier))
        is_rewritten = found.in_history and found.mended_as in (Kind.REWRITTEN, Kind.RENDERED)
        is_reordered, is_later_turn = found.cause == Cause.REORDERED, found.request in self._links
        if not (found.repeats[1:] or is_later_turn or is_reordered):
            return found.repeats
        ids, their_ids = mine.ids(0, mine.prompt_length), theirs.ids(0, theirs.fed_length)
        is_unmatched = np.arange(len(their_ids)) >= found.at
        for match in found.repeats:
            is_unmatched[match.their_start : match.their_end] = False
        spare = Counter(their_ids[is_unmatched].tolist())
        resumed = self._resumed_until(found)
        repeats, done, their_done = [], found.at, found.at
        for match in found.repeats:
            gap = ids[done : match.start]
            # What first differs is the change itself, even if its few tokens are common ones.
            is_old = (is_reordered or done > found.at) and _takes(gap, spare)
            is_old |= is_rewritten and match.their_start >= their_done
            is_old |= their_done == len(their_ids) and match.start <= resumed
            is_old = is_old or (is_later_turn and self._recurs(gap))
            repeats.append(match._replace(start=done) if is_old else match)
            done, their_done = match.end, max(their_done, match.their_end)
        # The last of what moved may be too broken up to match.
        end = found.at + level_until(ids[found.at :], their_ids[found.at :]) * is_reordered
        if found.in_history and _takes(rest := ids[done : done + spare.total()], spare):
            end = max(end, done + len(rest))
        return [*repeats[:-1], repeats[-1]._replace(end=max(done, end, min(resumed, len(ids))))]

    def _resumed_until(self, found: Break) -> int:
        """Find the end of an unlogged reply that a call computes, and the next turn again."""
        requests, follower = self._log.requests, self._last_follower.get(found.earlier, -1)
        if found.kind != Kind.SYSTEM_SWAPPED or follower <= found.request:
            return 0
        last = max(found.repeats, key=lambda match: match.their_end)
        mine, theirs = requests[found.request].ids(last.end), requests[follower].ids(last.their_end)
        return last.end + common_length(mine.tobytes(), theirs.tobytes())

    def _recurs(self, gap: Ids) -> bool:
        if len(gap) < 2 * FOOTHOLD:
            return False
        hashes = set(stretches(gap, FOOTHOLD).tolist())
        unseen = hashes - self._put_in
        self._put_in |= unseen
        return len(unseen) <= len(hashes) * _RESPELLED


def _takes(gap: Ids, spare: Counter[int]) -> bool:
    """Take a gap's tokens out of the spare ones, if nearly all of them are there."""
    tokens = Counter(gap.tolist())
    is_there = (tokens - spare).total() <= len(gap) * _RESPELLED
    if is_there:
        spare.subtract(tokens & spare)
    return is_there
