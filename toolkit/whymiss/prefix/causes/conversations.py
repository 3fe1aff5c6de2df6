"""Links each chat request to the earlier one that it continues, with or without session ids."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from msgspec.structs import replace

from whymiss.prefix.requests.chat import HistoryCache, text_of
from whymiss.prefix.requests.model import Chat, Message, Request

SYSTEM_ROLES = ("system", "developer")

_REMEMBERED = 8
"""The latest requests that are kept for each message, since many may share a greeting."""
_REPLIES_TRIED = 3
_SAME_PROMPT = 0.8
"""The share of their words that two versions of a system prompt have in common."""
_DISTINCTIVE = 40
"""In characters. Unrelated conversations share shorter messages, such as "yes"."""


class Link(NamedTuple):
    """Points from a request to the previous one in its conversation."""

    previous: int
    history: int
    """How many of its turns stand for the previous request's."""


def turns_of(chat: Chat) -> list[Message]:
    """Return the messages that follow the system prompt."""
    return chat.messages[len(system_of(chat)) :]


def as_sent(chat: Chat) -> Chat:
    """Return a chat as the client sent it, before the server merged any system messages."""
    return replace(chat, messages=chat.as_sent, as_sent=None) if chat.as_sent else chat


def system_of(chat: Chat) -> list[Message]:
    return list(takewhile(lambda message: message.role in SYSTEM_ROLES, chat.messages))


def system_text(chat: Chat) -> str:
    return "\n".join(map(text_of, system_of(chat)))


def key_of(message: Message) -> Hashable:
    """Return a key that is equal for two messages with the same role, text and tool names."""
    calls = message.extras.get("tool_calls") or ()
    return message.role, *message.parts, *(call["function"].get("name") for call in calls)


class Conversations:
    """Groups a log's requests into conversations, by the turns that they share."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests
        self._seen: dict[int, tuple[int, ...]] = {}
        self._turn_before: dict[int, int] = {}
        self._digests = HistoryCache[list[int]]()
        self.links: dict[int, Link] = {}
        self.first: list[int] = []
        """For each request, the one that opened its conversation."""
        for index, request in enumerate(requests):
            link = self._follow(index, request) if request.chat else None
            if link:
                self.links[index] = link
            self.first.append(self.first[link.previous] if link else index)
        del self._seen, self._turn_before, self._digests
        self.followers = Counter(link.previous for link in self.links.values())

    def forks_at(self, index: int) -> bool:
        """Tell whether a request is continued, and shares its previous request with another."""
        return self.followers[index] > 0 and self.followers[self.links[index].previous] > 1

    def _follow(self, index: int, request: Request) -> Link | None:
        assert request.chat
        turns = turns_of(request.chat)
        # The digest at each place stands for all the turns before it.
        done, digests = self._digests.pop(turns, [0])
        for turn in turns[done:]:
            digests.append(hash((digests[-1], key_of(turn))))
        self._digests.add(turns, digests)
        replies = (n for n in range(len(turns) - 1, 0, -1) if turns[n].role == "assistant")
        link = None
        for end in [*islice(replies, _REPLIES_TRIED), len(turns) - 1] if len(turns) > 1 else ():
            link = self._extended(request, turns, digests[end], end)
            if link := link or self._altered(request, turns, end):
                self._turn_before[index] = link.previous
                link = self._link_to_own_agent(request.chat, turns, link)
                break
        for index_key in self._index_keys(request, turns, digests[-1]) if turns else ():
            key = hash(index_key)
            self._seen[key] = (*self._seen.get(key, ())[1 - _REMEMBERED :], index)
        return link

    def _link_to_own_agent(self, chat: Chat, turns: list[Message], link: Link) -> Link:
        """Relink to this agent's own last turn, where agents share one history."""
        system, earlier = list(map(key_of, system_of(chat))), link.previous
        for _ in range(_REMEMBERED):
            other = self._requests[earlier].chat
            if other and list(map(key_of, system_of(other))) == system:
                if earlier == link.previous or self._is_one_agent(chat, link.previous):
                    return link
                current, prior = (list(map(key_of, each)) for each in (turns, turns_of(other)))
                is_continued = prior == current[: len(prior)] and len(prior) < len(current)
                return Link(earlier, len(prior)) if is_continued else link
            earlier = self._turn_before.get(earlier, earlier)
        return link

    def _is_one_agent(self, chat: Chat, earlier: int) -> bool:
        """Tell whether two system prompts are near enough to be versions of one."""
        chats = chat, self._requests[earlier].chat or chat
        current, prior = (Counter(re.findall(r"\w+", system_text(each))) for each in chats)
        return (current & prior).total() > _SAME_PROMPT * (current | prior).total()

    def _index_keys(
        self, request: Request, turns: list[Message], digest: int
    ) -> Iterator[Hashable]:
        """Yield the keys under which a later turn could look this request up."""
        yield "whole", request.session, digest
        yield "last", key_of(turns[-1])
        if len(turns) > 1:
            yield "before", key_of(turns[-2])
        if request.chat and (call := request.chat.messages[-1].extras.get("tool_call_id")):
            yield "call", call
        if request.reply:
            yield "reply", key_of(request.reply)
        if request.session:
            yield "session", request.session

    def _requests_with(self, *index_keys: Hashable) -> list[int]:
        """List the latest requests indexed under any of these keys, newest first."""
        found = {index for index_key in index_keys for index in self._seen.get(hash(index_key), ())}
        return sorted(found, reverse=True)

    def _extended(
        self, request: Request, turns: list[Message], digest: int, end: int
    ) -> Link | None:
        """Find the request whose turns are exactly this one's first `end`."""

        def evidence(index: int) -> tuple[bool, bool]:
            other = self._requests[index]
            assert request.chat and other.chat
            same_reply = other.reply is not None and _is_alike(other.reply, turns[end])
            systems = (list(map(key_of, system_of(chat))) for chat in (request.chat, other.chat))
            return same_reply, next(systems) == next(systems)

        candidates = [
            index
            for index in self._requests_with(("whole", request.session, digest))
            if self._requests[index].base_model == request.base_model
        ]
        if not candidates:
            return None
        best = max(candidates, key=evidence) if candidates[1:] else candidates[0]
        is_plain = request.session or end > 1 or len(text_of(turns[0])) >= _DISTINCTIVE
        return Link(best, end) if is_plain or any(evidence(best)) else None

    def _altered(self, request: Request, turns: list[Message], end: int) -> Link | None:
        """Find the request that turn `end` answers, although the turns before it changed."""
        if turns[end].role != "assistant":
            return None
        index_keys = [("last", key_of(turns[end - 1])), ("reply", key_of(turns[end]))]
        index_keys += [("before", key_of(turns[end - 2]))] if end > 1 else []
        index_keys += [("call", turns[end - 1].extras.get("tool_call_id"))]
        for index in self._requests_with(*index_keys, ("session", request.session)):
            other = self._requests[index]
            if (other.session, other.base_model) != (request.session, request.base_model):
                continue
            assert other.chat
            prior = turns_of(other.chat)
            # A call that gathers the turns of several others continues none of them.
            is_gathered = end > len(prior) and not _is_alike(prior[0], turns[0])
            if (
                not is_gathered
                and (_is_alike(prior[-1], turns[end - 1]) or _ends_one_call(prior, turns[:end]))
                and (request.session or _is_one_conversation(turns[:end], prior))
            ):
                return Link(index, end)
        return None


def _is_alike(one: Message, other: Message) -> bool:
    """Tell whether two messages are the same, or one is the other reordered or added to."""
    if one.role != other.role:
        return False
    shorter, longer = sorted((text_of(one).strip(), text_of(other).strip()), key=len)
    if shorter == longer or len(shorter) < _DISTINCTIVE // 2:
        return shorter == longer
    if len(shorter) < len(longer):
        return shorter in longer
    return sorted(re.findall(r"\w+", shorter)) == sorted(re.findall(r"\w+", longer))


def _ends_one_call(*histories: list[Message]) -> bool:
    """Tell whether two histories end with a result of the same call, whatever each result says."""
    if any(turns[-1].role != "tool" for turns in histories):
        return False
    current, prior = (
        [turns[-1].extras, *[one.extras for one in turns if "tool_calls" in one.extras][-1:]]
        for turns in histories
    )
    return len(current) > 1 and current == prior


def _is_one_conversation(current: list[Message], prior: list[Message]) -> bool:
    """Tell whether two histories that end alike share more than stock phrases."""
    known = set(map(key_of, prior))
    shared = sum(len(text_of(turn)) for turn in current if key_of(turn) in known)
    if _is_alike(current[0], prior[0]) or key_of(current[0]) in known:
        return max(shared, len(text_of(current[-1]))) >= _DISTINCTIVE or len(current) > 1
    # Another opening is another conversation, unless it is a summary or has a value refreshed.
    if len(current) < len(prior):
        return shared >= 5 * _DISTINCTIVE
    words = [set(text_of(turns[0]).split()) for turns in (current, prior)]
    is_refreshed = len(words[0] ^ words[1]) <= min(4, len(words[0]) // 4)
    return (
        is_refreshed
        and all(key_of(turn) in known for turn in current[1:])
        and shared > _DISTINCTIVE
    )
