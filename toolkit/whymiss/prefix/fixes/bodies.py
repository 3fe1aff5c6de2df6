"""Carries a fix from a request's chat back into the body that was logged, in its API's form.

Each message is traced to the items of a body that gave it. Those are written again as they were,
or with only their text and their calls' arguments changed.
"""

import copy
import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from msgspec.structs import replace as changed

from whymiss.prefix.causes.conversations import as_sent
from whymiss.prefix.causes.fields import as_json
from whymiss.prefix.fixes import editing
from whymiss.prefix.fixes.chat_edits import split_like
from whymiss.prefix.read.calls import Api
from whymiss.prefix.read.preprocess import openai
from whymiss.prefix.read.preprocess.chats import input_items
from whymiss.prefix.read.values import Row, objects
from whymiss.prefix.requests.chat import is_media, text_of
from whymiss.prefix.requests.model import Chat, Log, Message, Request

_MARKER = "cache_control"
_SYSTEM_KEYS = ("system", "instructions")
_CHAT_KEYS = {
    *("messages", "input", *_SYSTEM_KEYS, *openai.OPTIONS, _MARKER),
    *("tools", "tool_choice", "parallel_tool_calls"),
}
"""The fields that mean nothing beside a prompt of token ids."""
_LIMITS = dict.fromkeys(("max_completion_tokens", "max_output_tokens"), "max_tokens")


class _LoggedItems(NamedTuple):
    """Pairs some items of a body with the messages that they give."""

    key: str
    items: list[Any]
    messages: list[Message]


_Origin = tuple[_LoggedItems, int]
"""A source, and the number of one of its messages."""


def with_edited_bodies(before: Log, after: Log) -> Log:
    """Give each request that a fix changed its logged body, with that change made in it."""
    if after is before:
        return after
    writer = _BodyWriter(before)
    return replace(after, requests=list(map(writer.request, before.requests, after.requests)))


class _BodyWriter:
    def __init__(self, log: Log) -> None:
        self._reader = editing.BodyReader(log)
        self._log = log
        self._written: dict[tuple[Api, int], _Origin] = {}
        """By the id of a message, since a fix may take one from an earlier turn."""
        self._tools: dict[str, Row] | None = None

    def request(self, old: Request, new: Request) -> Request:
        if old.body is None:
            return new
        body = old.body if new.salt == old.salt else _without(old.body, "cache_salt")
        if old.chat and new.chat:
            edited = self._with_chat(old, body, new.chat)
            if new.chat is not old.chat:
                # The next fix finds each message by its place in the new body.
                chat = self._reader.chat_like(old, edited)
                is_faithful = editing.chat_content(chat) == editing.chat_content(new.chat)
                return changed(new, body=edited, chat=chat if is_faithful else new.chat)
        elif old.chat:
            kept = {key: value for key, value in body.items() if key not in _CHAT_KEYS}
            body = {_LIMITS.get(key, key): value for key, value in kept.items()}
        elif new.text:
            body = body | {"prompt": new.text}
        return changed(new, body=body)

    def _with_chat(self, old: Request, body: Row, chat: Chat) -> Row:
        assert old.chat
        api = self._reader.api_of(old)
        key = "input" if api == "responses" else "messages"
        own = _origins(body, key, as_sent(self._reader.chat_like(old, body)).messages)
        messages = as_sent(chat).messages
        origins = self._traced(api, messages, own)
        self._written |= {(api, id(one)): at for one, at in zip(messages, origins, strict=True)}
        if chat is old.chat:
            return body
        written: dict[str, list[Any]] = {key: []}
        for source, edits in _by_source(origins, messages):
            items = _edited_items(source, edits, api)
            if not any(source is mine for mine, _ in own):
                items = _without(items, _MARKER)  # A request may have only a few.
            written.setdefault(source.key or key, []).extend(items)
        body = dict(body)
        for name in _SYSTEM_KEYS:
            if name in written or any(source.key == name for source, _ in own):
                body[name] = written.get(name, [{"content": ""}])[0]["content"]
        is_bare = isinstance(body[key], str) and len(written[key]) == 1
        body[key] = written[key][0]["content"] if is_bare else written[key]
        if repr(chat.tools) != repr(old.chat.tools):
            body["tools"] = self._edited_tools(body, chat.tools or [])
        if "documents" in chat.options:
            body["documents"] = chat.options["documents"]
        return body

    def _traced(self, api: Api, messages: list[Message], own: list[_Origin]) -> list[_Origin]:
        """Find each message's origin: in its own request if it can be, where its markers are."""
        unused: dict[str, list[_Origin]] = {}
        for source, at in own:
            unused.setdefault(_outline(source.messages[at]), []).append((source, at))
        origins = []
        for message in reversed(messages):
            same = unused.get(_outline(message))
            origin = same.pop() if same else self._written.get((api, id(message)))
            origins.append(origin or _edited_from(message, own))
        return origins[::-1]

    def _edited_tools(self, body: Row, tools: list[Row]) -> list[Row]:
        """Write tools as they were declared. Markers, and tools that no template sees, stay put."""
        if self._tools is None:
            bodies = (request.body or {} for request in self._log.requests)
            lists = {id(tools): tools for body in bodies for tools in [body.get("tools")]}
            self._tools = {_name(tool): tool for each in lists.values() for tool in objects(each)}
        declared = objects(body.get("tools"))
        known = self._tools | {_name(tool): tool for tool in declared}
        edited = [_edited_tool(known.get(_name(tool), tool), tool) for tool in tools]
        names = set(map(_name, tools))
        for at, tool in enumerate(declared):
            if _name(tool) not in names:
                edited.insert(at, _without(tool, _MARKER))
        for mine, old in zip(reversed(edited), reversed(declared), strict=False):
            if _MARKER in old:
                mine[_MARKER] = old[_MARKER]
        return edited


def _origins(body: Row, key: str, messages: list[Message]) -> list[_Origin]:
    """Pair messages with their items. An item that gives none of its own goes with a reply."""
    groups = [list(group) for _, group in groupby(messages, lambda message: message.field)]
    sources = []
    if groups[0][0].field in _SYSTEM_KEYS:
        name = groups[0][0].field
        sources.append(
            _LoggedItems(name, [{"role": "system", "content": body[name]}], groups.pop(0))
        )
    items = input_items(body) if key == "input" else body[key]
    places = [int(group[0].field.partition("[")[2].partition("]")[0]) for group in groups]
    ends = [
        following if group[0].role == "assistant" else place + 1
        for group, (place, following) in zip(groups, pairwise(places), strict=False)
    ]
    spans = pairwise([0, *ends, len(items)])
    sources += [
        _LoggedItems("", items[start:end], group)
        for group, (start, end) in zip(groups, spans, strict=False)
    ]
    return [(source, at) for source in sources for at in range(len(source.messages))]


def _edited_from(message: Message, own: list[_Origin]) -> _Origin:
    """Find the message that one was made from. One that a fix added has only itself."""
    for source, at in own:
        old = source.messages[at]
        is_same_speaker = old.role == message.role or old.parts == message.parts
        answers_alike = old.extras.get("tool_call_id") == message.extras.get("tool_call_id")
        is_alike = is_same_speaker and answers_alike and _media(old) == _media(message)
        if old.field == message.field and is_alike:
            return source, at
    return _LoggedItems("", [editing.as_logged(message)], [message]), 0


def _by_source(
    origins: list[_Origin], messages: list[Message]
) -> Iterator[tuple[_LoggedItems, dict[int, Message]]]:
    """Yield each source in turn, with what its messages have become."""
    edits: dict[int, Message] = {}
    for ((source, at), message), following in zip(
        zip(origins, messages, strict=True), [*origins[1:], None], strict=True
    ):
        edits[at] = message
        if not following or following[0] is not source or following[1] <= at:
            yield source, edits
            edits = {}


def _edited_items(source: _LoggedItems, edits: dict[int, Message], api: Api) -> list[Any]:
    if list(map(_outline, source.messages)) == list(map(_outline, edits.values())):
        return source.items
    items = copy.deepcopy(source.items)
    main = next((item for item in items if "role" in item or "output" in item), None)
    for at, old in enumerate(source.messages):
        new = edits.get(at) or changed(old, parts=[])
        if main is None and new.parts != old.parts:
            items.insert(0, main := {"role": new.role, "content": ""})
        if main and new.role != old.role:
            main["role"] = new.role
        if main and new.parts != old.parts:
            call = old.extras.get("tool_call_id")
            results = [one for one in objects(main.get("content")) if "tool_use_id" in one]
            holder = next((one for one in results if one["tool_use_id"] == call), main)
            _write_text(holder, old, new, api)
        if main and at not in edits and isinstance(main.get("content"), list):
            call = old.extras.get("tool_call_id", "")
            main["content"] = [one for one in main["content"] if one.get("tool_use_id") != call]
        if repr(new.extras) != repr(old.extras):
            _write_extras(items, old, new, api)
    return items


def _write_text(holder: Row, old: Message, new: Message, api: Api) -> None:
    """Put a message's new text where its old text stands, leaving every other part alone."""
    key, text = "output" if "output" in holder else "content", text_of(old)
    content = holder.get(key)
    if not isinstance(content, list):
        # What the server drops from the text, such as a billing line, stays.
        holder[key] = str(content or "").removesuffix(text) + text_of(new)
        return
    blocks = [{"type": "text", "text": one} if isinstance(one, str) else one for one in content]
    slots = [one for one in blocks if one.get("text") and one["text"] in text]
    pieces, texts = [one["text"] for one in slots], [p for p in new.parts if not is_media(p)]
    # A document's text, or that of a part of an unknown type, is left in its own block.
    others = [part for part in old.parts if is_media(part) or not any(p in part for p in pieces)]
    is_added = bool(others) and others[-1:] == old.parts[-1:] != new.parts[-1:]
    if is_added and texts:
        texts[-1] = texts[-1].removeprefix(old.parts[-1]).lstrip("\n")
    texts = [part for part in texts if part not in others]
    if texts and (is_added or not slots):
        kind = "output_text" if new.role == "assistant" else "input_text"
        added = {"type": kind if api == "responses" else "text", "text": texts.pop()}
        blocks.insert(0 if new.role == "assistant" else len(blocks), added)
    if len(texts) != len(slots):
        texts = split_like("\n".join(texts), pieces, "" if text == "".join(pieces) else "\n")
    for slot, piece in zip(slots, texts, strict=False):
        slot["text"] = piece
    kept = holder[key] = [one for one in blocks if one.get("text") != ""]
    for at, block in enumerate(blocks):
        if kept and block.get("text") == "" and _MARKER in block:
            before = [one for one in blocks[:at] if one.get("text") != ""]
            (before[-1] if before else kept[0]).setdefault(_MARKER, block[_MARKER])


def _write_extras(items: list[Row], old: Message, new: Message, api: Api) -> None:
    """Put back the arguments and the reasoning of a reply."""
    inner = [
        one for item in items for key in ("content", "tool_calls") for one in objects(item.get(key))
    ]
    functions = [one.get("function", one) for one in (*items, *inner)]
    calls = [one for one in functions if "arguments" in one or one.get("type") == "tool_use"]
    for logged, call in zip(calls, new.extras.get("tool_calls", ()), strict=False):
        key, arguments = (
            "input" if "input" in logged else "arguments",
            call["function"]["arguments"],
        )
        if not isinstance(logged[key], str):
            logged[key] = arguments
        elif repr(as_json(logged[key]) or {}) != repr(arguments):
            logged[key] = json.dumps(arguments, ensure_ascii=False)
    if (reasoning := new.extras.get("reasoning")) == old.extras.get("reasoning"):
        return
    if api == "responses":
        content = [{"type": "reasoning_text", "text": reasoning}]
        items.insert(0, {"type": "reasoning", "summary": [], "content": content})
    elif api == "anthropic":
        said = items[0]["content"]
        blocks = said if isinstance(said, list) else [{"type": "text", "text": said}]
        items[0]["content"] = [{"type": "thinking", "thinking": reasoning}, *blocks]
    else:
        items[0]["reasoning"] = reasoning


def _edited_tool(declared: Row, tool: Row) -> Row:
    edited: Row = _without(declared, _MARKER)
    holder, function = edited.get("function", edited), tool.get("function", {})
    if (whole := function.get("parameters") or {}).keys() == edited.keys():
        return dict(whole)  # A tool that is no function is shown whole.
    for key, own in {"description": "", "parameters": "", "input_schema": "parameters"}.items():
        if holder.get(key) and function.get(own or key):
            holder[key] = function[own or key]
    return edited


def _name(tool: Row) -> str:
    kind = str(tool.get("type") or next(iter(tool), ""))
    inner = objects([tool.get("function"), tool.get(kind), tool])[0]
    return str(inner.get("name") or kind)


def _outline(message: Message) -> str:
    """Return a key that is equal for two messages that a template would show alike."""
    return repr((message.role, message.parts, message.extras))


def _media(message: Message) -> list[str]:
    return list(filter(is_media, message.parts))


def _without(value: Any, name: str) -> Any:
    """Copy a value, leaving out a key wherever an API has it. A schema's own keys stay."""
    if isinstance(value, list):
        return [_without(item, name) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without(item, name) if key in ("content", "function") else item
        for key, item in value.items()
        if key != name
    }
