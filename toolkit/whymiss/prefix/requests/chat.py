"""A chat as the tokens that vLLM would make of it."""

import re
from functools import cache
from typing import Any

import jinja2
from jinja2 import nodes

from whymiss import prose
from whymiss.errors import WhymissError
from whymiss.prefix.requests.model import Chat, Media, Message
from whymiss.prefix.requests.packing import ID_BYTES, pack, unpack
from whymiss.prefix.requests.tokenizers import PLACEHOLDER_ID, Tokenizer

ASSUMED_MEDIA_TOKENS = 256
"""How long an image is depends on the model's processor and on pixels that a log may not hold."""
MAX_MEDIA_TOKENS = 1 << 22

# Private-use characters carry an item's identifier through the template.
_MEDIA_START = "\ue000"
_MEDIA = re.compile("\ue000([^\ue000\ue001]*)\ue001")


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
    """Like `packed`, with the ids as a list."""
    tokens, media = packed(chat, tokenizer, length)
    return unpack(tokens), media


def packed(
    chat: Chat, tokenizer: Tokenizer, length: int | None = None
) -> tuple[bytes, tuple[Media, ...]]:
    """The prompt and its media. These share what is left of `length`, if the server gave one."""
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
    """What the model wrote, from a reply that the server has parsed."""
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
    """Whether a template loops over `content`. vLLM then gives it a list, and not a string."""
    # Jinja does not know this tag of transformers', which renders nothing.
    template = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", template)
    tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(template)
    for loop in tree.find_all(nodes.For):
        for node in (loop.iter, *loop.iter.find_all(nodes.Expr)):
            if "content" in (getattr(node, part, None) for part in ("attr", "name", "value")):
                return True
    return False
