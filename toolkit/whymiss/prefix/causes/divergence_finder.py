"""Finds where each prompt diverges from an earlier request that it goes on to repeat."""

import zlib
from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import accumulate

from whymiss.prefix.causes import alignment, passages
from whymiss.prefix.causes.ablation import PrefixMatch
from whymiss.prefix.causes.alignment import Match
from whymiss.prefix.causes.conversations import SYSTEM_ROLES, Conversations, key_of, turns_of
from whymiss.prefix.causes.divergence import RESYNC_TOKENS, Divergence, Kind
from whymiss.prefix.causes.fields import Field, field_at
from whymiss.prefix.requests.chat import text_of
from whymiss.prefix.requests.model import Chat, Log, Request, common_length

_PHRASE = 16
"""In tokens. Repeats this long add up towards a block, however large blocks are."""
_LONGEST_CLOSING = 64
_LONGEST_SHUFFLE = 1024
_TURNS_COMPARED = 8


class DivergenceFinder:
    """Chooses the earlier request to compare each prompt with, and aligns the two."""

    def __init__(
        self, log: Log, block_size: int, shared: Sequence[PrefixMatch], conversations: Conversations
    ) -> None:
        self._log = log
        self._block_size = block_size
        self._shared = shared
        self._links = conversations.links

    def divergences(self) -> Iterator[Divergence]:
        """Yield the divergences in order. Most are `EDITED` until they are classified."""
        log = self._log
        if log.hash_only:
            yield from self._in_hash_trace()
            return
        # A later turn is compared with its own conversation alone, so its text need not be indexed.
        known = [
            request.fed_length if index in self._links else longest.tokens
            for index, (request, longest) in enumerate(zip(log.requests, self._shared, strict=True))
        ]
        voted = alignment.candidate_requests(log.requests, known, self._shortest(log.requests[0]))
        for index, longest in enumerate(self._shared):
            found = None if log.is_estimate else self._retokenized(index, longest)
            if not found and (link := self._links.get(index)):
                found = self._from_previous(index, longest, link.previous)
            elif not found:
                found = self._closest(index, longest, voted[index]) if index in voted else None
                found = found or self._shuffled(index, longest)
            if found and self._is_logged(found):
                yield found

    def _is_logged(self, found: Divergence) -> bool:
        """Tell whether the log shows both prompts where they diverge, and not an exporter's cut."""
        ends = (self._log.requests[one].logged_length for one in (found.request, found.earlier))
        return all(end is None or found.at < end for end in ends)

    def _in_hash_trace(self) -> Iterator[Divergence]:
        """Compare the turns of each session, since chained hashes never match again."""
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
                yield Divergence(
                    index, earlier, at, lost, lost, Kind.LEFT_HISTORY, Field("hash_ids")
                )

    def _shortest(self, request: Request) -> int:
        """Return the fewest tokens that count as a repeat, and not as a common phrase."""
        tokenizer = self._log.tokenizer
        if tokenizer and request.prompt_field == "prompt":
            return tokenizer.phrase
        return max(min(self._block_size, _PHRASE), 4)

    def _from_previous(self, index: int, longest: PrefixMatch, previous: int) -> Divergence | None:
        current, prior = self._log.requests[index], self._log.requests[previous]
        # Another conversation may share more, if it has already made the same change.
        is_longest = longest.earlier == previous
        shared = longest.tokens if is_longest else common_length(current.tokens, prior.tokens)
        if shared >= prior.fed_length - RESYNC_TOKENS:
            return None
        found = self._aligned(index, previous)
        return found if self._lost(found, longest) >= self._least(index) else None

    def _closest(self, index: int, longest: PrefixMatch, voted: list[int]) -> Divergence | None:
        requests = self._log.requests
        request, best = requests[index], None
        for earlier in sorted({*voted, longest.earlier} - {-1}, reverse=True):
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
        # A prompt that extends an earlier one is no fault, whatever it shares with a third.
        extends = longest.tokens >= max(requests[longest.earlier].fed_length - RESYNC_TOKENS, 1)
        if self._lost(best, longest) < self._least(index) or (extends and best.at < longest.tokens):
            return None
        return best

    def _shuffled(self, index: int, longest: PrefixMatch) -> Divergence | None:
        """Detect a prompt that has its longest match's ids, but too shuffled to align."""
        current, at = self._log.requests[index], longest.tokens
        if longest.earlier < 0 or not (current.chat or current.text):
            return None
        end = min(at + _LONGEST_SHUFFLE, current.prompt_length)
        prior = self._log.requests[longest.earlier]
        opening = current.ids(at, min(at + RESYNC_TOKENS, end)).tolist()
        if not set(prior.ids(at, end).tolist()).issuperset(opening):
            return None
        end = at + alignment.same_tokens_until(current.ids(at, end), prior.ids(at, end))
        if end - at < self._least(index):
            return None
        matches, where = [Match(at, end, at, end)], field_at(self._log, current, prior, at)
        found = Divergence(index, longest.earlier, at, matches, matches, Kind.SHUFFLED, where)
        return found if where.reordered or where.role in (None, *SYSTEM_ROLES) else None

    def _least(self, index: int) -> int:
        return max(self._block_size, self._shortest(self._log.requests[index]))

    @staticmethod
    def _lost(found: Divergence, longest: PrefixMatch) -> int:
        return sum(max(end - max(start, longest.tokens), 0) for start, end, _, _ in found.repeats)

    def _aligned(self, index: int, earlier: int) -> Divergence:
        request, other = self._log.requests[index], self._log.requests[earlier]
        shortest = self._shortest(request)
        at = min(common_length(request.tokens, other.tokens), request.prompt_length)
        current = _content(request)[: request.prompt_length]
        prior = _content(other)[: other.fed_length]
        matches = alignment.align(current, prior, at, min(shortest, RESYNC_TOKENS))
        long = [
            match
            for match in matches
            if match.end - match.start >= shortest
            and self._length_without_template(request, match) >= shortest
        ]
        return Divergence(index, earlier, at, matches, long)

    def _reusable(self, found: Divergence) -> list[Match]:
        """Keep the repeats that two conversations could share: those before any own reply."""
        log = self._log
        current, prior = log.requests[found.request], log.requests[found.earlier]
        if not (log.tokenizer and found.repeats):
            return found.repeats
        end, prior_end = current.prompt_length, prior.fed_length
        prompt = cache(partial(log.text, current, 0, end))
        if current.chat and prior.chat:
            end = self._end_of(current, _first_own_reply(current.chat, prior.chat))
            prior_end = self._end_of(prior, _first_own_reply(prior.chat, current.chat))
        kept = []
        for start, stop, prior_start, _ in found.repeats:
            length = min(stop - start, end - start, prior_end - prior_start)
            if length > 0 and passages.is_substantial(
                log.text(current, start, start + length), prompt
            ):
                kept.append(Match(start, start + length, prior_start, prior_start + length))
        return kept

    def _end_of(self, request: Request, reply: int) -> int:
        """Estimate the token at which message number `reply` starts."""
        assert request.chat and self._log.tokenizer
        length = request.prompt_length
        if reply == len(request.chat.messages):
            return length
        piece = self._log.tokenizer.piece
        pieces = list(map(piece, request.ids(0, length).tolist()))
        prompt, offset = b"".join(pieces), 0
        for message in request.chat.messages[:reply]:
            text = text_of(message).strip().encode(errors="replace")
            if (start := prompt.find(text, offset)) >= 0:
                offset = start + len(text)
        return bisect(list(accumulate(map(len, pieces[:-1]), initial=0)), offset)

    def _length_without_template(self, request: Request, match: Match) -> int:
        """Measure a match without the template's generation prompt."""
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

    def _retokenized(self, index: int, longest: PrefixMatch) -> Divergence | None:
        """Detect a prompt that continues its longest match's text in other token ids."""
        log, at = self._log, longest.tokens
        current, prior = log.requests[index], log.requests[longest.earlier]
        ends = current.prompt_length, prior.fed_length
        if not log.tokenizer or longest.earlier < 0 or min(ends) - at < RESYNC_TOKENS:
            return None
        start = max(at - 1, 0)
        openings = [
            log.text(each, start, at + RESYNC_TOKENS).rstrip("\ufffd") for each in (current, prior)
        ]
        if not max(openings).startswith(min(openings)):
            return None
        current_text, prior_text = (
            log.text(current, start, ends[0]),
            log.text(prior, start, ends[1]),
        )
        end = self._end_of_text(current, start, ends[0], prior_text)
        if end - at < max(self._block_size, RESYNC_TOKENS):
            return None
        common = current_text[: len(log.text(current, start, end))]
        matches = [Match(at, end, at, self._end_of_text(prior, start, ends[1], common))]
        where = field_at(log, current, prior, at)
        return Divergence(index, longest.earlier, at, matches, matches, Kind.RETOKENIZED, where)

    def _end_of_text(self, request: Request, start: int, limit: int, text: str) -> int:
        """Find where a request's tokens from `start` stop decoding to `text`."""

        def strays(end: int) -> bool:
            return not text.startswith(self._log.text(request, start, end).rstrip("\ufffd"))

        return start + bisect(range(start + 1, limit + 1), False, key=strays)


def _content(request: Request) -> alignment.Ids:
    """Return a request's ids with each image's placeholders made unique to that image."""
    ids = request.ids().copy() if request.media else request.ids()
    for identifier, offset, length in request.media:
        ids[offset : offset + length] = zlib.crc32(identifier.encode(errors="replace"))
    return ids


def _first_own_reply(chat: Chat, other: Chat) -> int:
    """Find the first assistant message after the turns that two chats have in common."""
    turns, prior = turns_of(chat), turns_of(other)
    same = 0
    while same < min(len(turns), len(prior)) and key_of(turns[same]) == key_of(prior[same]):
        same += 1
    own = (n for n in range(same, len(turns)) if turns[n].role == "assistant")
    return len(chat.messages) - len(turns) + next(own, len(turns))
