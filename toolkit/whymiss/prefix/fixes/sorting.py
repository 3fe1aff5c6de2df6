"""Putting tools, JSON keys and passages in one order. Nothing is added or lost."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from msgspec.structs import replace as changed

from whymiss.prefix.causes import parting
from whymiss.prefix.causes.diagnosis import Diagnosis
from whymiss.prefix.causes.fields import sorted_json
from whymiss.prefix.causes.model import Kind
from whymiss.prefix.causes.passages import Passage, is_balanced, passages_of, texts_in
from whymiss.prefix.fixes import chat_edits
from whymiss.prefix.requests.chat import text_of
from whymiss.prefix.requests.model import Chat, Log, Message

_OBJECT = re.compile(r'\{\s*"')
_SPANS_ITEMS = re.compile(r"```|^</|>$|[{\[]$")
"""Signs that a passage may be only a piece of a code block, an element or an object."""
_MOST_FALSE_STARTS = 20


def with_sorted_json(diagnosis: Diagnosis) -> Log:
    """The log with its tools, its documents and the keys of all its JSON in order."""
    in_text = cache(_with_sorted_objects)

    def in_message(message: Message) -> Message:
        # What the model wrote is cached as it wrote it.
        parts = message.parts if message.role == "assistant" else list(map(in_text, message.parts))
        return changed(message, parts=parts, extras=sorted_json(message.extras))

    def in_chat(_: int, chat: Chat) -> Chat:
        tools = chat.tools and [
            tool | {"function": function | {"parameters": sorted_json(function["parameters"])}}
            for tool in sorted(chat.tools, key=lambda tool: tool["function"]["name"])
            for function in [tool["function"]]
        ]
        options = dict(chat.options)
        if documents := options.get("documents"):
            options["documents"] = sorted(sorted_json(documents), key=repr)
        return changed(
            chat, messages=list(map(in_message, chat.messages)), tools=tools, options=options
        )

    return chat_edits.with_each(diagnosis.log, in_chat, in_text)


def with_sorted_passages(diagnosis: Diagnosis) -> Log:
    """The log with each list of passages in one order: the most used first."""
    log = diagnosis.log
    faulty = [found for found in diagnosis.breaks.values() if found.kind == Kind.PASSAGES]
    roles = {found.field.role for found in faulty}
    order = _Order(
        {text for found in faulty for text in parting.texts_at(log, found) or ()},
        texts_in(log, roles),
    )
    sort: Callable[[str], str] = cache(order.applied)

    def in_chat(_: int, chat: Chat) -> Chat:
        messages = [
            chat_edits.with_text(one, sort(text_of(one))) if one.role in roles else one
            for one in chat.messages
        ]
        return changed(chat, messages=messages)

    return chat_edits.with_each(log, in_chat, sort)


class _Order:
    def __init__(self, faulty: set[str], texts: Iterable[str]) -> None:
        lists = {text: passages_of(text) for text in texts}
        uses = Counter(one.text for listed in lists.values() for one in listed)
        self._rank = {text: rank for rank, (text, _) in enumerate(uses.most_common())}
        places: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        for text in faulty:
            listed = lists.get(text, [])
            for at, one in enumerate(listed):
                places[one.text].append((at, len(listed) - at))
        # A heading keeps its distance from the start, and a closing instruction from the end.
        self._mobile = {
            text
            for text, seen in places.items()
            if text.strip()
            and all(len(set(distances)) > 1 for distances in zip(*seen, strict=True))
        }

    def applied(self, text: str) -> str:
        """A text with its passages sorted, from the first that moves about to the last."""
        listed = passages_of(text)
        mobile = [one for one in listed if one.text in self._mobile]
        if not mobile:
            return text
        members = [at for at, one in enumerate(listed) if self._belongs(one, mobile)]
        run = slice(members[0], members[-1] + 1)
        texts = [one.text for one in listed]
        if not all(
            is_balanced(one.label + one.text)
            for one in listed[run]
            if _SPANS_ITEMS.search(one.text)
        ):
            return text
        texts[run] = sorted(texts[run], key=self._rank.__getitem__)
        return "".join(
            one.label + body + one.separator for one, body in zip(listed, texts, strict=True)
        )

    def _belongs(self, passage: Passage, mobile: list[Passage]) -> bool:
        return passage.text in self._mobile or (passage.is_numbered and mobile[0].is_numbered)


def _with_sorted_objects(text: str) -> str:
    """A text with the keys sorted in each JSON object that it holds."""
    pieces, done, start, false_starts = [], 0, 0, 0
    while false_starts < _MOST_FALSE_STARTS and (opening := _OBJECT.search(text, start)):
        try:
            value, start = json.JSONDecoder().raw_decode(text, opening.start())
            pieces += [
                text[done : opening.start()],
                _written_like(text[opening.start() : start], value),
            ]
            done = start
        except (ValueError, RecursionError):
            start, false_starts = opening.end(), false_starts + 1
    return "".join([*pieces, text[done:]])


def _written_like(original: str, value: object) -> str:
    """A value with sorted keys, in the original's layout. An unusual layout is left alone."""
    for layout in ({}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4}, {"indent": 1}):
        for escapes in (False, True):
            style: Any = layout | {"ensure_ascii": escapes}
            if json.dumps(value, **style) == original:
                return json.dumps(sorted_json(value), **style)
    return original
