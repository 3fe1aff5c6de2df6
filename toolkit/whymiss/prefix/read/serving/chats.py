"""`Converter`: the body of any API as the chat that vLLM gives to the template."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from whymiss.errors import WhymissError
from whymiss.prefix.read.exchange import Api
from whymiss.prefix.read.serving import anthropic, openai, responses
from whymiss.prefix.read.values import Row, objects
from whymiss.prefix.requests.histories import Histories
from whymiss.prefix.requests.model import Chat, Message
from whymiss.prefix.requests.tokenizers import Tokenizer


class _Converted(NamedTuple):
    source: Any
    """Held, so that its `id` is not given to another object."""
    field: str
    messages: list[Message]


class Converter:
    """Converts each message and list of tools once, if a `Store` has made the equal ones one."""

    def __init__(self, strips_billing_header: bool) -> None:
        self._strips = strips_billing_header
        self._messages: dict[Api, dict[int, _Converted]] = {}
        self._system: dict[object, _Converted] = {}
        self._tools: dict[tuple[Api, int], tuple[Any, list[Row] | None]] = {}
        self._fields: dict[str, list[str]] = {}
        self._signs: dict[int, tuple[Any, bool]] = {}
        self._histories = Histories[tuple[Api, list[Message], list[Row]]]()
        self._usual_options = openai.options_of({})

    def chat_of(
        self,
        api: Api,
        body: Row,
        tokenizer: Tokenizer | None,
        field: str | Sequence[str] = "messages",
    ) -> Chat:
        given = responses.items_of(body) if api == "responses" else body["messages"]
        done, (earlier_api, asked, changes) = self._histories.pop(given, (api, [], []))
        if api == "chat" and (earlier_api == "anthropic" or self._is_anthropic(body, given[done:])):
            api = "anthropic"
        if api != earlier_api:
            done, asked, changes = 0, [], []
        messages = asked = asked + self._each(api, given, field, done)
        tools, options = body.get("tools"), body
        if api == "responses":
            messages = self._first(body, "instructions") + responses.joined(asked)
            options = responses.options_of(body)
        elif api == "anthropic":
            messages, options = self._first(body, "system") + asked, anthropic.options_of(body)
            if changes := changes + _tool_changes(given[done:]):
                tools = anthropic.tools_in_effect(tools, changes)
        self._histories.add(given, (api, asked, changes))
        if not messages:
            raise WhymissError("messages is empty.")
        is_usual = openai.OPTIONS.isdisjoint(options)
        settings = self._usual_options if is_usual else openai.options_of(options)
        chat = Chat(messages, None if tools is None else self._tools_of(api, tools), *settings)
        if api == "anthropic" and tokenizer and _must_merge(chat, tokenizer):
            chat.messages, chat.as_sent = anthropic.with_one_system_message(messages), messages
        return chat

    def _is_anthropic(self, body: Row, messages: list[Any]) -> bool:
        if anthropic.shows_in_body(body):
            return True
        for message in messages:
            if isinstance(message, dict) and isinstance(message.get("content"), list):
                if (known := self._signs.get(id(message))) is None:
                    known = self._signs[id(message)] = message, anthropic.shows_in(message)
                if known[1]:
                    return True
        return False

    def _each(
        self, api: Api, given: list[Any], field: str | Sequence[str], start: int
    ) -> list[Message]:
        known = self._messages.setdefault(api, {})
        messages: list[Message] = []
        names = self._names(field, len(given))[start : len(given)]
        for source, at in zip(given[start:], names, strict=True):
            if (last := known.get(id(source))) is None:
                known[id(source)] = last = _Converted(source, at, self._convert(api, source, at))
            elif last.field != at:
                moved = [Message(one.role, one.parts, at, one.extras) for one in last.messages]
                known[id(source)] = last = _Converted(source, at, moved)
            messages += last.messages
        return messages

    def _first(self, body: Row, field: str) -> list[Message]:
        """The system message of an API that has a field for it."""
        if not (text := body.get(field)):
            return []
        if (converted := self._system.get((id(text), field))) is None:
            messages = self._convert("anthropic", {"role": "system", "content": text}, field)
            converted = self._system[id(text), field] = _Converted(text, field, messages)
        return list(converted.messages)

    def _convert(self, api: Api, source: Any, field: str) -> list[Message]:
        forms: Iterable[Any] = (source,)
        if api == "anthropic":
            forms = anthropic.messages_of(source, field.removesuffix(".content"), self._strips)
        elif api == "responses":
            forms = responses.messages_of(source)
        return [openai.message_of(form, field, self._strips) for form in forms]

    def _names(self, field: str | Sequence[str], count: int) -> Sequence[str]:
        if not isinstance(field, str):
            return field
        names = self._fields.setdefault(field, [])
        names += (f"{field}[{index}].content" for index in range(len(names), count))
        return names

    def _tools_of(self, api: Api, tools: Any) -> list[Row] | None:
        if (known := self._tools.get((api, id(tools)))) is None:
            in_openai_form = {"anthropic": anthropic.tools_of, "responses": responses.tools_of}
            listed = in_openai_form[api](tools) if api in in_openai_form else tools
            known = self._tools[api, id(tools)] = tools, openai.tools_of(listed)
        return known[1]


def _must_merge(chat: Chat, tokenizer: Tokenizer) -> bool:
    has_later = "system" in map(attrgetter("role"), chat.messages[1:])
    return has_later and not anthropic.takes_later_system_messages(tokenizer.template(chat.tools))


def _tool_changes(messages: list[Any]) -> list[Row]:
    return [
        block
        for message in objects(messages)
        if message.get("role") == "system"
        for block in objects(message.get("content"))
        if block.get("type") in anthropic.TOOL_CHANGES
    ]
