"""Finding where each prompt parts from an earlier request that it goes on to repeat."""

import zlib
from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from whymiss.prefix.causes import passages
from whymiss.prefix.causes.alignment import repeats
from whymiss.prefix.causes.alignment.repeats import Match
from whymiss.prefix.causes.conversations import SYSTEM_ROLES, Conversations, key_of, turns_of
from whymiss.prefix.causes.fields import Field, field_at
from whymiss.prefix.causes.ladder import Reach
from whymiss.prefix.causes.model import FOOTHOLD, Break, Kind
from whymiss.prefix.requests.chat import text_of
from whymiss.prefix.requests.model import Chat, Log, Request, common_length

_PHRASE = 16
"""In tokens. Repeats this long add up towards a block, however large blocks are."""
_LONGEST_CLOSING = 64
_LONGEST_SHUFFLE = 1024
_TURNS_COMPARED = 8


class BreakFinder:
    def __init__(
        self, log: Log, block_size: int, shared: Sequence[Reach], conversations: Conversations
    ) -> None:
        self._log = log
        self._block_size = block_size
        self._shared = shared
        self._links = conversations.links

    def breaks(self) -> Iterator[Break]:
        """Each break in order. Only those that need no further judgement have their kind."""
        log = self._log
        if log.hash_only:
            yield from self._in_hashes()
            return
        # A later turn is compared with its own conversation alone, so its text need not be indexed.
        known = [
            request.fed_length if index in self._links else reach.tokens
            for index, (request, reach) in enumerate(zip(log.requests, self._shared, strict=True))
        ]
        voted = repeats.candidates(log.requests, known, self._shortest(log.requests[0]))
        for index, reach in enumerate(self._shared):
            found = None if log.is_estimate else self._retokenized(index, reach)
            if not found and (link := self._links.get(index)):
                found = self._from_previous(index, reach, link.previous)
            elif not found:
                found = self._closest(index, reach, voted[index]) if index in voted else None
                found = found or self._shuffled(index, reach)
            if found:
                yield found

    def _in_hashes(self) -> Iterator[Break]:
        """Chained hashes differ for good after a break, so only a session shows what was lost."""
        log, size = self._log, self._log.tokens_per_id
        sessions: defaultdict[object, deque[int]] = defaultdict(
            lambda: deque(maxlen=_TURNS_COMPARED)
        )
        for index, request in enumerate(log.requests):
            if request.session is None:
                continue
            turns = sessions[request.session, request.base_model]
            parted = {
                earlier: common_length(request.tokens, log.requests[earlier].tokens) * size
                for earlier in reversed(turns)
            }
            turns.append(index)
            if not parted:
                continue
            earlier = max(parted, key=parted.__getitem__)
            at, length = parted[earlier], log.requests[earlier].prompt_length
            # A shorter prompt, or one with nothing in common, is a summary or another task.
            if (
                0 < at < length - 2 * max(size, self._block_size)
                and length <= request.prompt_length
            ):
                lost = [Match(at, length, at, length)]
                yield Break(index, earlier, at, lost, lost, Kind.LEFT_HISTORY, Field("hash_ids"))

    def _shortest(self, request: Request) -> int:
        """The fewest tokens that count as a repeat. Less is a common phrase, or the template's."""
        tokenizer = self._log.tokenizer
        if tokenizer and request.prompt_field == "prompt":
            return tokenizer.phrase
        return max(min(self._block_size, _PHRASE), 4)

    def _from_previous(self, index: int, reach: Reach, previous: int) -> Break | None:
        mine, theirs = self._log.requests[index], self._log.requests[previous]
        # Another conversation may share more, if it has already made the same change.
        is_longest = reach.earlier == previous
        shared = reach.tokens if is_longest else common_length(mine.tokens, theirs.tokens)
        if shared >= theirs.fed_length - FOOTHOLD:
            return None
        found = self._aligned(index, previous)
        return found if self._lost(found, reach) >= self._least(index) else None

    def _closest(self, index: int, reach: Reach, voted: list[int]) -> Break | None:
        requests = self._log.requests
        request, best = requests[index], None
        for earlier in sorted({*voted, reach.earlier} - {-1}, reverse=True):
            other = requests[earlier]
            cannot_win = best and best.shared >= min(other.fed_length, request.prompt_length)
            if cannot_win or other.base_model != request.base_model:
                continue
            found = self._aligned(index, earlier)
            found.repeats = self._reusable(found)
            if best is None or found.shared > best.shared:
                best = found
        if best is None:
            return None
        # The next turn of a conversation has broken nothing, whatever it shares with another.
        extends = reach.tokens >= max(requests[reach.earlier].fed_length - FOOTHOLD, 1)
        if self._lost(best, reach) < self._least(index) or (extends and best.at < reach.tokens):
            return None
        return best

    def _shuffled(self, index: int, reach: Reach) -> Break | None:
        """The break, if a prompt goes on with its longest match's ids too shuffled to align."""
        mine, at = self._log.requests[index], reach.tokens
        if reach.earlier < 0 or not (mine.chat or mine.text):
            return None
        end = min(at + _LONGEST_SHUFFLE, mine.prompt_length)
        theirs = self._log.requests[reach.earlier]
        opening = mine.ids(at, min(at + FOOTHOLD, end)).tolist()
        if not set(theirs.ids(at, end).tolist()).issuperset(opening):
            return None
        end = at + repeats.level_until(mine.ids(at, end), theirs.ids(at, end))
        if end - at < self._least(index):
            return None
        matches, where = [Match(at, end, at, end)], field_at(self._log, mine, theirs, at)
        found = Break(index, reach.earlier, at, matches, matches, Kind.SHUFFLED, where)
        return found if where.reordered or where.role in (None, *SYSTEM_ROLES) else None

    def _least(self, index: int) -> int:
        return max(self._block_size, self._shortest(self._log.requests[index]))

    @staticmethod
    def _lost(found: Break, reach: Reach) -> int:
        return sum(max(end - max(start, reach.tokens), 0) for start, end, _, _ in found.repeats)

    def _aligned(self, index: int, earlier: int) -> Break:
        request, other = self._log.requests[index], self._log.requests[earlier]
        shortest = self._shortest(request)
        at = min(common_length(request.tokens, other.tokens), request.prompt_length)
        mine, theirs = (
            _content(request)[: request.prompt_length],
            _content(other)[: other.fed_length],
        )
        matches = repeats.align(mine, theirs, at, min(shortest, FOOTHOLD))
        long = [
            match
            for match in matches
            if match.end - match.start >= shortest and self._substance(request, match) >= shortest
        ]
        return Break(index, earlier, at, matches, long)

    def _reusable(self, found: Break) -> list[Match]:
        """The repeats that two conversations could share: those before either's own reply."""
        log = self._log
        mine, theirs = log.requests[found.request], log.requests[found.earlier]
        if not (log.tokenizer and found.repeats):
            return found.repeats
        prompt, end, their_end = (
            log.text(mine, 0, mine.prompt_length),
            mine.prompt_length,
            theirs.fed_length,
        )
        if mine.chat and theirs.chat:
            end = self._end_of(mine, _first_own_reply(mine.chat, theirs.chat))
            their_end = self._end_of(theirs, _first_own_reply(theirs.chat, mine.chat))
        kept = []
        for start, stop, their_start, _ in found.repeats:
            length = min(stop - start, end - start, their_end - their_start)
            if length > 0 and passages.is_substantial(
                log.text(mine, start, start + length), prompt
            ):
                kept.append(Match(start, start + length, their_start, their_start + length))
        return kept

    def _end_of(self, request: Request, reply: int) -> int:
        """About the token at which message number `reply` starts."""
        assert request.chat
        log, length = self._log, request.prompt_length
        if reply == len(request.chat.messages):
            return length
        prompt, offset = log.text(request, 0, length), 0
        for message in request.chat.messages[:reply]:
            text = text_of(message).strip()
            if (start := prompt.find(text, offset)) >= 0:
                offset = start + len(text)
        return bisect(range(length), offset, key=lambda end: len(log.text(request, 0, end)))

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
        if not log.tokenizer or reach.earlier < 0 or min(ends) - at < FOOTHOLD:
            return None
        start = max(at - 1, 0)
        openings = [
            log.text(each, start, at + FOOTHOLD).rstrip("\ufffd") for each in (mine, theirs)
        ]
        if not max(openings, key=len).startswith(min(openings, key=len)):
            return None
        my_text, their_text = log.text(mine, start, ends[0]), log.text(theirs, start, ends[1])
        end = self._spelling(mine, start, ends[0], their_text)
        if end - at < max(self._block_size, FOOTHOLD):
            return None
        common = my_text[: len(log.text(mine, start, end))]
        matches = [Match(at, end, at, self._spelling(theirs, start, ends[1], common))]
        where = field_at(log, mine, theirs, at)
        return Break(index, reach.earlier, at, matches, matches, Kind.RETOKENIZED, where)

    def _spelling(self, request: Request, start: int, limit: int, text: str) -> int:
        """Where a request's tokens from `start` stop spelling `text`."""

        def strays(end: int) -> bool:
            return not text.startswith(self._log.text(request, start, end).rstrip("\ufffd"))

        return start + bisect(range(start + 1, limit + 1), False, key=strays)


def _content(request: Request) -> repeats.Ids:
    """A request's ids, with each image's placeholders made its own so that two do not match."""
    ids = request.ids().copy() if request.media else request.ids()
    for identifier, offset, length in request.media:
        ids[offset : offset + length] = zlib.crc32(identifier.encode(errors="replace"))
    return ids


def _first_own_reply(chat: Chat, other: Chat) -> int:
    """The number of the first reply that follows a turn of its own. Worked examples are shared."""
    turns, theirs = turns_of(chat), turns_of(other)
    same = 0
    while same < min(len(turns), len(theirs)) and key_of(turns[same]) == key_of(theirs[same]):
        same += 1
    own = (n for n in range(same, len(turns)) if turns[n].role == "assistant")
    return len(chat.messages) - len(turns) + next(own, len(turns))
