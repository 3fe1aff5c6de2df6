"""Maps a position in a prompt back to the field of the request that put it there."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from whymiss import files
from whymiss.errors import WhymissError
from whymiss.prefix.requests.chat import text_of
from whymiss.prefix.requests.model import Chat, Log, Message, Request
from whymiss.sensitive import OMITTED, Sensitive

_SNIPPET = 40
# The part of a path that an API defines. What follows it is a key of the user's own.
_API_PATH = re.compile(
    r"\w+(?:\[\d+\])?(?:\.(?:content|value|reasoning|reasoning_content|name|tool_call_id)$"
    r"|(?:\.tool_calls(?:\[\d+\])?)?(?:\.(?:id|type)$"
    r"|\.function(?:\.(?:name|description|strict|parameters|arguments)(?![^.\[]))?)?)"
)


class Field(NamedTuple):
    """Names a place in a request's body, such as `messages[2].content`."""

    name: str
    role: str | None = None
    """The role of the message that holds it, if one does."""
    message: int = -1
    reordered: bool = False
    """The two requests hold the same JSON there, in another order."""
    by_template: bool = False
    """Whether both requests sent the same there, so that the template made the difference."""


def field_at(log: Log, current: Request, prior: Request, position: int) -> Field:
    """Find the field at the token where two prompts diverge."""
    chat, other = current.chat, prior.chat
    if chat is None or other is None:
        return Field(current.prompt_field if chat is None else "messages")
    changed = _first_changed(chat, other)
    if log.tokenizer:
        offset = len(log.text(current, 0, position))
        index, inside = _message_at(chat, log.text(current, 0, current.prompt_length), offset)
    else:
        # With ids alone, all that can be told is what the client changed.
        index, inside = changed, position >= prior.prompt_length

    if not inside and position < prior.prompt_length and (setting := _setting(chat, other)):
        return setting
    index = min(index, changed, len(chat.messages) - 1)
    message = chat.messages[index]
    if index == changed < len(other.messages):
        name, reordered = _message_difference(message, other.messages[index])
        return Field(name, message.role, index, reordered)
    if index < len(other.messages) and not inside and message.role != "assistant":
        return Field("chat_template", by_template=True)
    name = message.field
    if "tool_calls" in message.extras and not message.parts:
        name = name.replace(".content", ".tool_calls")
    return Field(name, message.role, index, by_template=index < len(other.messages))


def quoted_path(path: str) -> str:
    """Mark as private the part of a field's path inside a schema, arguments or documents."""
    public = match[0] if (match := _API_PATH.match(path)) else ""
    return Sensitive(path, path if public == path else f"{public}.{OMITTED}")


def sorted_json(value: Any) -> Any:
    """Copy JSON with its keys, and the names under `required` and `enum`, sorted."""
    if isinstance(value, list):
        return [sorted_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    ordered = {key: sorted_json(value[key]) for key in sorted(value, key=str)}
    for key in ("required", "enum"):
        if isinstance(ordered.get(key), list):
            ordered[key].sort(key=str)
    return ordered


def descriptions(value: Any) -> Iterator[str]:
    """Yield the description of each tool and of each of its parameters."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from [item] if _is_description(key, item) else descriptions(item)


def with_descriptions(value: Any, edit: Callable[[str], str]) -> Any:
    """Copy tools, with each of their descriptions edited."""
    if isinstance(value, list):
        return [with_descriptions(item, edit) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: edit(item) if _is_description(key, item) else with_descriptions(item, edit)
        for key, item in value.items()
    }


def _is_description(key: object, value: object) -> bool:
    return key == "description" and isinstance(value, str)


def as_json(text: str) -> Any:
    """Parse a text as a JSON object or array, or return None."""
    try:
        return files.parse_json(text, "") if text.lstrip().startswith(("{", "[")) else None
    except WhymissError:
        return None


def _first_changed(chat: Chat, other: Chat) -> int:
    for index, (one, two) in enumerate(zip(chat.messages, other.messages, strict=False)):
        if (one.role, one.parts, repr(one.extras)) != (two.role, two.parts, repr(two.extras)):
            return index
    return min(len(chat.messages), len(other.messages))


def _message_at(chat: Chat, prompt: str, offset: int) -> tuple[int, bool]:
    """Find the first message that ends after a character, and tell whether it covers it.

    Templates trim text and drop its start, such as reasoning, so each is found by its end.
    """
    cursor = 0
    for index, message in enumerate(chat.messages):
        text = text_of(message).strip()
        if not text:
            continue
        if (start := prompt.find(text, cursor)) >= 0:
            end = start + len(text)
        elif (tail := prompt.find(text[-_SNIPPET:], cursor)) >= 0:
            end = tail + len(text[-_SNIPPET:])
            start = max(end - len(text), cursor)
        else:
            continue
        if offset < end:
            return index, start <= offset + 1
        cursor = end
    return len(chat.messages), False


def _setting(chat: Chat, other: Chat) -> Field | None:
    """Find the first field outside the messages in which two chats differ."""
    documents = chat.options.get("documents"), other.options.get("documents")
    pairs = {
        "tools": (chat.tools, other.tools),
        "documents": documents,
        "chat_template_kwargs": (sorted_json(chat.options), sorted_json(other.options)),
    }
    for name, (one, two) in pairs.items():
        if repr(one) != repr(two):
            path, reordered = _difference(one, two, name)
            return Field(path, reordered=reordered)
    return None


def _message_difference(current: Message, prior: Message) -> tuple[str, bool]:
    if current.parts != prior.parts or current.role != prior.role:
        one, two = as_json(text_of(current)), as_json(text_of(prior))
        if (one is None or two is None) and current.role == prior.role == "tool":
            return current.field, sorted(text_of(current)) == sorted(text_of(prior))
        if one is None or two is None:
            one, two = current.parts, prior.parts
        return current.field, _difference(one, two, "")[1]
    return _difference(current.extras, prior.extras, current.field.removesuffix(".content"))


def _difference(one: Any, two: Any, path: str) -> tuple[str, bool]:
    """Return the path of the first difference, and whether it is one of order alone."""
    if isinstance(one, dict) and isinstance(two, dict):
        if list(one) != list(two):
            return path, one.keys() == two.keys()
        for key in one:
            if repr(one[key]) != repr(two[key]):
                return _difference(one[key], two[key], f"{path}.{key}")
    if isinstance(one, list) and isinstance(two, list):
        current, prior = list(map(_canonical, one)), list(map(_canonical, two))
        for index in range(min(len(one), len(two))):
            if current[index] in prior[index + 1 :] and prior[index] in current[index + 1 :]:
                if current[index] != prior[index]:
                    return path, True
            elif repr(one[index]) != repr(two[index]):
                return _difference(one[index], two[index], f"{path}[{index}]")
    return path, False


def _canonical(value: Any) -> str:
    return json.dumps(sorted_json(value), default=str)
