"""What broke the prefix of a prompt that goes on to repeat an earlier request."""

import re
import zlib
from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from whymiss.findings import Cause
from whymiss.prefix.causes import repeats
from whymiss.prefix.causes.fields import Field, field_at
from whymiss.prefix.causes.ladder import Reach
from whymiss.prefix.causes.repeats import Match
from whymiss.prefix.requests.chat import text_of
from whymiss.prefix.requests.model import Log, Request, common_length

_PHRASE = 16
"""In tokens. Repeats this long add up towards a block, however large blocks are."""
_FOOTHOLD = 8
"""Tokens in common that show two prompts to be back in step."""
_CONTEXT = 6
_LONGEST_CLOSING = 64
_SAME_PLACE = 24
"""A value that changes may start with the same few tokens, so its divergence wanders."""
_SHORT_WORDS, _SHORT_TOKENS, _STAMP_TOKENS = 8, 40, 96

_STAMPS = {
    "a clock time": r"\d{1,2}:\d\d",
    "an id": r"\b(?=[a-f-]*\d)(?=[\d-]*[a-f])[\da-f][\da-f-]{4,}\b",
    "a date": r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]\d{4}",
    "a long number": r"\d{6,}",
}


@dataclass
class Break:
    request: int
    earlier: int
    at: int
    """The first token that differs."""
    matches: list[Match]
    repeats: list[Match]
    """The matches that are long enough to be charged."""
    cause: Cause = Cause.EDITED
    field: Field = Field("")  # noqa: RUF009 (a tuple)
    stamp: str | None = None
    """What the changed text looks like, such as "a clock time"."""

    @property
    def rejoin(self) -> Match:
        """Where the two prompts are first back in step."""
        return min(self.matches, key=lambda match: match.start + match.their_start)

    @property
    def is_replacement(self) -> bool:
        """Whether text was replaced, not put in or left out. A number may gain a digit or two."""
        gaps = self.rejoin.start - self.at, self.rejoin.their_start - self.at
        return min(gaps) > 0 or max(gaps) <= 3

    @property
    def shared(self) -> int:
        return self.at + sum(match.end - match.start for match in self.repeats)


@dataclass
class Site:
    """One place in a family of prompts, and the breaks that changed its text."""

    at: int
    breaks: list[Break] = field(default_factory=list)


class Breaks:
    def __init__(self, log: Log, block_size: int, shared: Sequence[Reach]) -> None:
        self._log = log
        self._block_size = block_size
        self._sites_of: defaultdict[int, list[Site]] = defaultdict(list)
        self.by_request: dict[int, Break] = {}
        self.sites: list[Site] = []
        if log.hash_only:
            return
        known = [reach.tokens for reach in shared]
        voted = repeats.candidates(log.requests, known, self._shortest(log.requests[0]))
        for index, reach in enumerate(shared):
            found = self._retokenized(index, reach)
            if (
                not found
                and index in voted
                and (found := self._closest(index, reach, voted[index]))
            ):
                self._classify(found)
            if found:
                self.by_request[index] = found
        for site in self.sites:
            self._settle(site)

    def _shortest(self, request: Request) -> int:
        """The fewest tokens that count as a repeat. Less is a common phrase, or the template's."""
        tokenizer = self._log.tokenizer
        if tokenizer and request.prompt_field == "prompt":
            return tokenizer.phrase
        return max(min(self._block_size, _PHRASE), 4)

    def _closest(self, index: int, reach: Reach, voted: list[int]) -> Break | None:
        requests = self._log.requests
        request, shortest = requests[index], self._shortest(requests[index])
        mine, best = _content(request)[: request.prompt_length], None
        for earlier in sorted({*voted, reach.earlier} - {-1}, reverse=True):
            other = requests[earlier]
            if best and best.shared >= min(other.fed_length, request.prompt_length):
                continue
            at = min(common_length(request.tokens, other.tokens), request.prompt_length)
            theirs = _content(other)[: other.fed_length]
            matches = repeats.align(mine, theirs, at, min(shortest, _FOOTHOLD))
            long = [match for match in matches if self._substance(request, match) >= shortest]
            found = Break(index, earlier, at, matches, long)
            if best is None or found.shared > best.shared:
                best = found
        assert best
        lost = sum(max(end - max(start, reach.tokens), 0) for start, end, _, _ in best.repeats)
        # The next turn of a conversation has broken nothing, whatever it shares with another.
        extends = reach.tokens >= max(requests[reach.earlier].fed_length - _FOOTHOLD, 1)
        if lost < max(self._block_size, shortest) or (extends and best.at < reach.tokens):
            return None
        return best

    def _substance(self, request: Request, match: Match) -> int:
        """A match's length, less the words with which a template closes every prompt."""
        log, length = self._log, match.end - match.start
        if not (request.chat and log.tokenizer) or length > _LONGEST_CLOSING:
            return length
        end = request.prompt_length
        tail = log.text(request, max(end - _LONGEST_CLOSING - _PHRASE, 0), end)
        last_words = text_of(request.chat.messages[-1]).strip()[-_PHRASE:]
        _, found, closing = tail.rpartition(last_words) if last_words else ("", "", "")
        closing_tokens = bisect(
            range(1, min(end, _LONGEST_CLOSING + _PHRASE) + 1),
            len(closing) if found else 0,
            key=lambda count: len(log.text(request, end - count, end)),
        )
        return min(match.end, end - closing_tokens) - match.start

    def _retokenized(self, index: int, reach: Reach) -> Break | None:
        """The break, if a prompt goes on with the text of its longest match but in other ids."""
        log, at = self._log, reach.tokens
        mine, theirs = log.requests[index], log.requests[reach.earlier]
        ends = mine.prompt_length, theirs.fed_length
        if not log.tokenizer or reach.earlier < 0 or min(ends) - at < _FOOTHOLD:
            return None
        start = max(at - 1, 0)
        openings = [
            log.text(each, start, at + _FOOTHOLD).rstrip("\ufffd") for each in (mine, theirs)
        ]
        if not max(openings, key=len).startswith(min(openings, key=len)):
            return None
        my_text, their_text = log.text(mine, start, ends[0]), log.text(theirs, start, ends[1])
        end = self._spelling(mine, start, ends[0], their_text)
        if end - at < max(self._block_size, _FOOTHOLD):
            return None
        common = my_text[: len(log.text(mine, start, end))]
        matches = [Match(at, end, at, self._spelling(theirs, start, ends[1], common))]
        where = field_at(log, mine, theirs, at)
        return Break(index, reach.earlier, at, matches, matches, Cause.RETOKENIZED, where)

    def _spelling(self, request: Request, start: int, limit: int, text: str) -> int:
        """Where a request's tokens from `start` stop spelling `text`."""

        def strays(end: int) -> bool:
            return not text.startswith(self._log.text(request, start, end).rstrip("\ufffd"))

        return start + bisect(range(start + 1, limit + 1), False, key=strays)

    def _classify(self, found: Break) -> None:
        log = self._log
        mine, theirs = log.requests[found.request], log.requests[found.earlier]
        found.field = field_at(log, mine, theirs, found.at)
        added, removed = found.rejoin.start - found.at, found.rejoin.their_start - found.at
        in_reply = found.at >= theirs.prompt_length
        texts = self._changed_texts(found, found.rejoin) if log.tokenizer else None

        if texts and texts[0] == texts[1]:
            found.cause = Cause.RETOKENIZED
        elif found.field.reordered:
            found.cause = Cause.REORDERED
        elif in_reply and not texts and min(added, removed) and max(added, removed) <= _FOOTHOLD:
            # Other ids for the same text look just like a small edit, until they are decoded.
            found.cause = Cause.UNKNOWN
        elif in_reply and self._is_reordered(found):
            found.cause = Cause.REORDERED
        elif _rewrites_history(mine, theirs, found):
            found.cause = Cause.HISTORY_REWRITTEN
        elif self._is_reordered(found):
            found.cause = Cause.REORDERED

        # A span that comes and goes in past turns is history, even if it holds a clock.
        open_to_doubt = found.cause == Cause.EDITED or (
            found.cause == Cause.HISTORY_REWRITTEN and found.is_replacement
        )
        if open_to_doubt and not in_reply and found.field.role != "assistant":
            if texts and max(added, removed) <= _STAMP_TOKENS:
                found.stamp = _stamp(*texts)
            self._site_of(found).breaks.append(found)

    def _changed_texts(self, found: Break, rejoin: Match) -> tuple[str, str]:
        """Both prompts' text at a break, with enough context to complete a cut character."""
        log, start = self._log, max(found.at - _CONTEXT, 0)
        reach = min(_CONTEXT, rejoin.end - rejoin.start)
        return (
            log.text(log.requests[found.request], start, rejoin.start + reach),
            log.text(log.requests[found.earlier], start, rejoin.their_start + reach),
        )

    def _is_reordered(self, found: Break) -> bool:
        # Long items: what each prompt has at the break, the other has further on.
        first, near = found.matches[0], found.at + _FOOTHOLD
        if first.start <= near < first.their_start and any(
            later.their_start <= near for later in found.matches[1:]
        ):
            return True
        # Short items: by the time the prompts are level again, they have said the same words.
        level = [match for match in found.matches if abs(match.start - match.their_start) <= 4]
        return any(self._same_items(found, match) for match in level[:_FOOTHOLD])

    def _same_items(self, found: Break, until: Match) -> bool:
        if self._log.tokenizer:
            mine, theirs = (re.findall(r"\w+", text) for text in self._changed_texts(found, until))
            # The digits of a clock come round in another order by chance.
            moved = any(one != two and not one.isdigit() for one, two in zip(mine, theirs))  # noqa: B905
            return moved and sorted(mine) == sorted(theirs)
        one = self._log.requests[found.request].ids(found.at, until.start).tolist()
        two = self._log.requests[found.earlier].ids(found.at, until.their_start).tolist()
        return len(one) >= _FOOTHOLD and sorted(one) == sorted(two)

    def _site_of(self, found: Break) -> Site:
        theirs = self._sites_of[found.earlier]
        site = next((site for site in theirs if abs(site.at - found.at) <= _SAME_PLACE), None)
        if site is None:
            theirs.append(site := Site(found.at))
            self.sites.append(site)
        self._sites_of[found.request].append(site)
        return site

    def _settle(self, site: Site) -> None:
        """Call a site volatile if its short span changed twice, or looks like a clock or an id."""
        short = [found for found in site.breaks if found.stamp or self._is_short(found)]
        replacements = sum(found.is_replacement for found in short)
        keeps_changing = replacements >= 2 or any(found.stamp for found in short)
        if keeps_changing and 2 * len(short) > len(site.breaks):
            for found in site.breaks:
                found.cause = Cause.VOLATILE_TEXT

    def _is_short(self, found: Break) -> bool:
        rejoin, log = found.rejoin, self._log
        tokens = max(rejoin.start, rejoin.their_start) - found.at
        if not log.tokenizer or tokens > _STAMP_TOKENS:
            return tokens <= _SHORT_TOKENS
        text = log.text(log.requests[found.request], found.at, rejoin.start)
        return len(text.split()) <= _SHORT_WORDS


def _content(request: Request) -> repeats.Ids:
    """A request's ids, with each image's placeholders made its own so that two do not match."""
    ids = request.ids().copy() if request.media else request.ids()
    for identifier, offset, length in request.media:
        ids[offset : offset + length] = zlib.crc32(identifier.encode(errors="replace"))
    return ids


def _rewrites_history(mine: Request, theirs: Request, found: Break) -> bool:
    """Whether a request is a later turn of the other's conversation, and broke in a past turn."""
    if found.at >= theirs.prompt_length:
        return True
    if mine.chat and theirs.chat:
        now, then = mine.chat.messages, theirs.chat.messages
        goes_on = len(now) > len(then) or any(old.parts == then[-1].parts for old in now[:-1])
        answered = any(later.role == "assistant" for later in now[found.field.message :])
        return goes_on and answered and found.field.role not in (None, "system", "developer")
    # Without roles: the old prompt is there to its end with something left out, and more follows.
    last = max(found.matches, key=lambda match: match.their_end)
    goes_on = last.their_end >= theirs.prompt_length - _FOOTHOLD and last.end < mine.prompt_length
    dropped = found.rejoin.start - found.at <= 1 and found.rejoin.their_start - found.at > 3
    return goes_on and (dropped or found.at >= theirs.prompt_length - _FOOTHOLD)


def _stamp(mine: str, theirs: str) -> str | None:
    for kind, pattern in _STAMPS.items():
        one, two = (re.findall(rf"(?:{pattern})[\d:.]*", text, re.I) for text in (mine, theirs))
        if one and two and one != two:
            return kind
    return None
