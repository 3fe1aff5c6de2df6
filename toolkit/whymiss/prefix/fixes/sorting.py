"""Puts tools, JSON keys and passages in one order. Nothing is added or lost."""

import json
import re
import string
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from msgspec.structs import replace as changed

from whymiss.prefix.causes.diagnosis import Diagnosis
from whymiss.prefix.causes.divergence import Kind, texts_at
from whymiss.prefix.causes.fields import sorted_json, with_descriptions
from whymiss.prefix.causes.passages import Passage, is_balanced, passages_of, texts_in
from whymiss.prefix.fixes import chat_edits
from whymiss.prefix.requests.chat import text_of
from whymiss.prefix.requests.model import Chat, Log, Message

_OBJECT = re.compile(r'\{\s*"')
_SPANS_ITEMS = re.compile(r"```|^</|>$|[{\[]$")
"""Signs that a passage may be only a piece of a code block, an element or an object."""
_MOST_FALSE_STARTS = 20
_IN_A_NAME = string.ascii_letters + string.digits + "_-"


def with_sorted_json(diagnosis: Diagnosis) -> Log:
    """Sort the tools, documents, shuffled lists and JSON keys in every request."""
    log, pairs = diagnosis.log, _faulty_texts(diagnosis, Kind.SHUFFLED)
    models: dict[str, str] = {}
    for mine, theirs in pairs:
        lengths = {len(one) for one in _lists_in(mine) - _lists_in(theirs)}
        for one in sorted(_lists_in(theirs) - _lists_in(mine)):
            if len(one) in lengths:
                models.setdefault("".join(sorted(one)), one)
    lengths = set(map(len, models))
    order = _Order({text for pair in pairs for text in pair}, texts_in(log, {None}))

    def as_first_sent(text: str) -> str:
        model = models.get("".join(sorted(text)), text) if len(text) in lengths else text
        return model if _is_shuffle(text, model) else text

    @cache
    def in_text(text: str) -> str:
        return _with_sorted_objects("\n".join(map(as_first_sent, as_first_sent(text).split("\n"))))

    @cache
    def in_description(text: str) -> str:
        return (
            _with_sorted_objects(lines) if (lines := order.applied(text)) != text else in_text(text)
        )

    def in_message(message: Message) -> Message:
        # What the model wrote is cached as it wrote it.
        if message.role == "assistant":
            return message
        return changed(message, parts=list(map(in_text, message.parts)))

    def in_chat(_: int, chat: Chat) -> Chat:
        tools = chat.tools and [
            tool | {"function": function | {"parameters": sorted_json(function["parameters"])}}
            for tool in sorted(chat.tools, key=lambda tool: tool["function"]["name"])
            for function in [with_descriptions(tool["function"], in_description)]
        ]
        options = dict(chat.options)
        if documents := options.get("documents"):
            options["documents"] = sorted(sorted_json(documents), key=repr)
        return changed(
            chat, messages=list(map(in_message, chat.messages)), tools=tools, options=options
        )

    return chat_edits.with_each(log, in_chat, in_text)


def with_sorted_passages(diagnosis: Diagnosis) -> Log:
    """Sort each list of passages in one order: the most used first."""
    log, pairs = diagnosis.log, _faulty_texts(diagnosis, Kind.PASSAGES)
    roles = {
        one.field.role for one in diagnosis.divergences.values() if one.fix_kind == Kind.PASSAGES
    }
    order = _Order({text for pair in pairs for text in pair}, texts_in(log, roles))
    sort: Callable[[str], str] = cache(order.applied)

    def in_chat(_: int, chat: Chat) -> Chat:
        messages = [
            chat_edits.with_text(one, sort(text_of(one))) if one.role in roles else one
            for one in chat.messages
        ]
        return changed(chat, messages=messages)

    return chat_edits.with_each(log, in_chat, sort)


def _faulty_texts(diagnosis: Diagnosis, kind: Kind) -> list[tuple[str, str]]:
    faulty = (found for found in diagnosis.divergences.values() if found.fix_kind == kind)
    return list(filter(None, (texts_at(diagnosis.log, found) for found in faulty)))


def _lists_in(text: str) -> set[str]:
    """Return the parts of a text that may be a shuffled list: any line, or all of them."""
    return {text, *text.split("\n")}


def _is_shuffle(text: str, other: str) -> bool:
    """Tell whether two texts differ only in the order of a list's items."""
    if len(text) != len(other) or text == other:
        return False
    differing = [at for at, pair in enumerate(zip(text, other, strict=True)) if pair[0] != pair[1]]
    start = len(text[: differing[0]].rstrip(_IN_A_NAME))
    end = len(text) - len(text[differing[-1] + 1 :].lstrip(_IN_A_NAME))
    mine, theirs = (sorted(re.split(r"\s*[,;|\n]\s*", one[start:end])) for one in (text, other))
    return mine == theirs


class _Order:
    """Sorts the passages of a text by how often the log uses each."""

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
        """Sort a text's passages, from the first that moves about to the last."""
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
    """Sort the keys of each JSON object in a text."""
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
    """Write a value with sorted keys, in the original's layout. An unusual one is left alone."""
    for layout in ({}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4}, {"indent": 1}):
        for escapes in (False, True):
            style: Any = layout | {"ensure_ascii": escapes}
            if json.dumps(value, **style) == original:
                return json.dumps(sorted_json(value), **style)
    return original
