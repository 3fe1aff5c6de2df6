"""Renders and tokenizes a chat as vLLM would, with a shortcut for long conversations."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from operator import is_
from typing import Any, Generic, NamedTuple, TypeVar

import jinja2
from jinja2 import nodes
from msgspec.structs import replace

from whymiss import prose
from whymiss.errors import WhymissError
from whymiss.prefix.requests.model import Chat, Media, Message, common_length
from whymiss.prefix.requests.packing import ID_BYTES, pack, unpack
from whymiss.prefix.requests.tokenizers import PLACEHOLDER_ID, Tokenizer

ASSUMED_MEDIA_TOKENS = 256
"""How long an image is depends on the model's processor and on pixels that a log may not hold."""
MAX_MEDIA_TOKENS = 1 << 22

# Private-use characters carry an item's identifier through the template.
_MEDIA_START = "\ue000"
_MEDIA = re.compile("\ue000([^\ue000\ue001]*)\ue001")

Value = TypeVar("Value")

LONG_HISTORY = 24
"""A history with fewer messages than this is as quickly done again."""

_KEPT_MESSAGES = 3
"""An excerpt ends with at least this many, since a template may look at a message's neighbours."""


def media_part(identifier: str) -> str:
    return f"\ue000{identifier}\ue001"


def media_in(chat: Chat) -> list[str]:
    parts = (part for message in chat.messages for part in message.parts if _MEDIA_START in part)
    return [match[1] for part in parts if (match := _MEDIA.fullmatch(part))]


def is_media(part: str) -> bool:
    return bool(_MEDIA.fullmatch(part))


def text_of(message: Message) -> str:
    return "\n".join(part for part in message.parts if not _MEDIA.fullmatch(part))


def encode(
    chat: Chat, tokenizer: Tokenizer, length: int | None = None
) -> tuple[list[int], tuple[Media, ...]]:
    """Tokenize a chat as `packed` does, with the ids as a list."""
    tokens, media = packed(chat, tokenizer, length)
    return unpack(tokens), media


def packed(
    chat: Chat, tokenizer: Tokenizer, length: int | None = None
) -> tuple[bytes, tuple[Media, ...]]:
    """Tokenize a chat. Its media share what is left of `length`, if the server gave one."""
    rendered = render(chat, tokenizer)
    if _MEDIA_START not in rendered:
        return tokenizer.packed(rendered, chat.add_special_tokens), ()
    pieces = _MEDIA.split(rendered)
    tokens = bytearray(tokenizer.packed(pieces[0], chat.add_special_tokens))
    identifiers, texts = pieces[1::2], [tokenizer.packed(text) for text in pieces[2::2]]
    spare = (length or 0) - (len(tokens) + sum(map(len, texts))) // ID_BYTES
    each = spare // len(texts) if texts and spare >= len(texts) else ASSUMED_MEDIA_TOKENS
    if each * len(texts) > MAX_MEDIA_TOKENS:
        raise WhymissError(f"its media take more than the limit of {MAX_MEDIA_TOKENS:,} tokens.")
    media = []
    for identifier, text in zip(identifiers, texts, strict=True):
        media.append(Media(identifier, len(tokens) // ID_BYTES, each))
        tokens += pack([PLACEHOLDER_ID]) * each + text
    return bytes(tokens), tuple(media)


def reply_text(chat: Chat, reply: Message, tokenizer: Tokenizer) -> str:
    """Rebuild what the model wrote from a reply that the server has parsed."""
    if not reply.extras:
        return text_of(reply)
    prompt = render(chat, tokenizer)
    options = chat.options | {"add_generation_prompt": False}
    whole = render(Chat([*chat.messages, reply], chat.tools, options), tokenizer)
    reasoning = reply.extras.get("reasoning", "")
    if whole.startswith(prompt) and reasoning.strip() in whole[len(prompt) :]:
        return whole[len(prompt) :].rstrip()
    return (f"<think>{reasoning}</think>" if reasoning else "") + text_of(reply)


def render(chat: Chat, tokenizer: Tokenizer) -> str:
    template = tokenizer.template(chat.tools)
    messages = chat.messages
    if "developer" in {message.role for message in messages} and not re.search(
        "[\"']developer[\"']", template
    ):
        messages = _with_one_system_message(messages)
    try:
        as_parts = _loops_over_parts(template)
        conversation = [_for_template(message, as_parts) for message in messages]
        return tokenizer.render(conversation, chat.tools, **chat.options)
    except Exception as error:
        # A template is a program, and can fail in any way.
        reason = prose.shorten(str(error), 200)
        raise WhymissError(f"the chat template fails on it: {reason}") from error


def _for_template(message: Message, as_parts: bool) -> dict[str, Any]:
    content: object
    if as_parts and message.role != "tool":
        content = [{"type": "text", "text": part} for part in message.parts]
    elif len(message.parts) == 1:
        content = message.parts[0]
    else:
        content = "\n".join(sorted(message.parts, key=lambda part: not _MEDIA.fullmatch(part)))
    return {"role": message.role, "content": content, **message.extras}


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    instructions = [message for message in messages if message.role in ("system", "developer")]
    text = "\n\n".join(filter(None, map(text_of, instructions)))
    others = [message for message in messages if message.role not in ("system", "developer")]
    return [Message("system", [text], instructions[0].field), *others]


@cache
def _loops_over_parts(template: str) -> bool:
    """Tell whether a template loops over `content`, which vLLM then gives it as a list."""
    # Jinja does not know this tag of transformers', which renders nothing.
    template = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", template)
    tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(template)
    for loop in tree.find_all(nodes.For):
        for node in (loop.iter, *loop.iter.find_all(nodes.Expr)):
            if "content" in (getattr(node, part, None) for part in ("attr", "name", "value")):
                return True
    return False


class HistoryCache(Generic[Value]):
    """Keeps a value for the latest turn of each long conversation.

    Messages are compared by identity, since equal objects may list their keys in another order.
    """

    def __init__(self) -> None:
        self._latest: dict[tuple[int, int], tuple[Sequence[object], Value]] = {}

    def add(self, messages: Sequence[object], value: Value) -> None:
        if len(messages) >= LONG_HISTORY:
            self._latest[len(messages), id(messages[-1])] = messages, value

    def pop(self, messages: Sequence[object], default: Value) -> tuple[int, Value]:
        """Take out the longest history that these messages start with: its length and value."""
        for length in range(len(messages), LONG_HISTORY - 1, -1) if self._latest else ():
            key = length, id(messages[length - 1])
            if key in self._latest and all(map(is_, self._latest[key][0], messages)):
                return length, self._latest.pop(key)[1]
        return 0, default


class TurnPrompt(NamedTuple):
    """Holds a turn's tokens, as a start of the last turn's and an ending of its own."""

    start: memoryview
    ending: bytes
    excerpt: Chat
    """A shorter chat that the template ends in the same way."""

    def packed(self) -> bytes:
        return b"".join([self.start, self.ending])


def turn_prompts(chats: Sequence[Chat], tokenizer: Tokenizer) -> dict[int, TurnPrompt]:
    """Tokenize the turns of long conversations without rendering the whole history for each.

    Only the last prompt is rendered in full. Each earlier one differs from the next near its end,
    which shows in an excerpt of both chats that leaves out their middle. A template may do
    anything, so each excerpt is checked, and a conversation that fails a check is left out.
    The result is keyed by the chat's index.
    """
    conversations: list[list[int]] = []
    histories = HistoryCache[list[int]]()
    for index, chat in enumerate(chats):
        _, turns = histories.pop(chat.messages, [])
        if not turns or replace(chats[turns[-1]], messages=[]) != replace(chat, messages=[]):
            conversations.append(turns := [])
        turns.append(index)
        histories.add(chat.messages, turns)
    prompts: dict[int, TurnPrompt] = {}
    for turns in (turns[::-1] for turns in conversations if len(turns) > 2):
        with suppress(WhymissError):  # The template may refuse an excerpt.
            found = list(_last_to_first([chats[index] for index in turns], tokenizer))
            is_whole = len(found) == len(turns)
            if is_whole and found[-1].packed() == packed(chats[turns[-1]], tokenizer)[0]:
                prompts.update(zip(turns, found, strict=True))
    return prompts


def _last_to_first(chats: list[Chat], tokenizer: Tokenizer) -> Iterator[TurnPrompt]:
    """Yield each chat's prompt, until one fails its check."""
    whole, media = packed(chats[0], tokenizer)
    opening = next(_replies(chats[-1], range(1, len(chats[-1].messages))), None)
    if media or opening is None:
        return
    start, ending = memoryview(whole), b""
    yield TurnPrompt(start, ending, chats[0])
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
        yield TurnPrompt(start, ending, excerpts[1])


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
