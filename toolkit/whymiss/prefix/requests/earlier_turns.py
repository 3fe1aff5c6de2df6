"""The prompts of a long conversation's turns, without rendering its whole history for each.

Only the last prompt is rendered in full. Each earlier one differs from the next near its end, and
that difference shows in an excerpt of both chats that leaves out their middle. A template may do
anything, so what each excerpt gives is checked against the tokens that it stands for, and the
first prompt against its own rendering. If any check fails, the conversation gets no shortcut.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from whymiss.errors import WhymissError
from whymiss.prefix.requests.chat import packed
from whymiss.prefix.requests.histories import Histories
from whymiss.prefix.requests.model import ID_BYTES, Chat, common_length
from whymiss.prefix.requests.tokenizers import Tokenizer

_KEPT_MESSAGES = 3
"""An excerpt ends with at least this many, since a template may look at a message's neighbours."""


class Prompt(NamedTuple):
    """A turn's tokens, as a start of the last turn's and an ending of its own."""

    start: memoryview
    ending: bytes
    excerpt: Chat
    """A shorter chat that the template ends in the same way."""

    def packed(self) -> bytes:
        return b"".join([self.start, self.ending])


def prompts_of(chats: Sequence[Chat], tokenizer: Tokenizer) -> dict[int, Prompt]:
    """Return the prompt of each chat that has a shortcut, by the chat's index."""
    conversations: list[list[int]] = []
    histories = Histories[list[int]]()
    for index, chat in enumerate(chats):
        _, turns = histories.pop(chat.messages, [])
        if not turns or replace(chats[turns[-1]], messages=[]) != replace(chat, messages=[]):
            conversations.append(turns := [])
        turns.append(index)
        histories.add(chat.messages, turns)
    prompts: dict[int, Prompt] = {}
    for turns in (turns[::-1] for turns in conversations if len(turns) > 2):
        with suppress(WhymissError):  # The template may refuse an excerpt.
            found = list(_last_to_first([chats[index] for index in turns], tokenizer))
            is_whole = len(found) == len(turns)
            if is_whole and found[-1].packed() == packed(chats[turns[-1]], tokenizer)[0]:
                prompts.update(zip(turns, found, strict=True))
    return prompts


def _last_to_first(chats: list[Chat], tokenizer: Tokenizer) -> Iterator[Prompt]:
    """Yield each chat's prompt, until one fails its check."""
    whole, media = packed(chats[0], tokenizer)
    opening = next(_replies(chats[-1], range(1, len(chats[-1].messages))), None)
    if media or opening is None:
        return
    start, ending = memoryview(whole), b""
    yield Prompt(start, ending, chats[0])
    for later, chat in pairwise(chats):
        resume = _where_to_resume(chat, later, opening)
        excerpts = [
            replace(one, messages=one.messages[:opening] + one.messages[resume:])
            for one in (later, chat)
        ]
        (theirs, _), (own, _) = (packed(excerpt, tokenizer) for excerpt in excerpts)
        shared = common_length(theirs, own) * ID_BYTES
        cut = max(len(start) + len(ending) - len(theirs) + shared, 0)
        start, ending = start[:cut], bytes(start[cut:]) + ending
        kept = cut - len(start)
        if ending[kept:] != theirs[shared:]:
            return
        ending = ending[:kept] + own[shared:]
        yield Prompt(start, ending, excerpts[1])


def _where_to_resume(chat: Chat, later: Chat, opening: int) -> int:
    """Return the reply at which the excerpts of two turns go on after their opening."""
    last = len(chat.messages) - _KEPT_MESSAGES
    if any(message.role == "user" for message in later.messages[len(chat.messages) :]):
        # A new question makes some templates drop the reasoning since the one before it.
        places = range(len(chat.messages) - 1, -1, -1)
        last = min(last, next((at for at in places if chat.messages[at].role == "user"), 0))
    return next(_replies(chat, range(last, opening, -1)), opening)


def _replies(chat: Chat, places: range) -> Iterator[int]:
    return (at for at in places if chat.messages[at].role == "assistant")
