"""Converts the body of a chat, Anthropic or Responses call to what vLLM gives the template."""

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from whymiss.errors import WhymissError
from whymiss.prefix.read.calls import Api, ApiCall
from whymiss.prefix.read.preprocess import anthropic, openai
from whymiss.prefix.read.schemas import message_formats
from whymiss.prefix.read.schemas.transcripts import check_length
from whymiss.prefix.read.values import Remarks, Row, as_text, objects
from whymiss.prefix.requests.chat import HistoryCache
from whymiss.prefix.requests.model import Chat, Message
from whymiss.prefix.requests.tokenizers import Tokenizer


class _Converted(NamedTuple):
    source: Any
    """Held, so that its `id` is not given to another object."""
    field: str
    messages: list[Message]


class ChatConverter:
    """Converts bodies to chats. Each interned message and list of tools is converted once."""

    def __init__(self, strips_billing_header: bool) -> None:
        self._strips = strips_billing_header
        self._messages: dict[Api, dict[int, _Converted]] = {}
        self._system: dict[object, _Converted] = {}
        self._tools: dict[tuple[Api, int], tuple[Any, list[Row] | None]] = {}
        self._fields: dict[str, list[str]] = {}
        self._signs: dict[int, tuple[Any, bool]] = {}
        self._histories = HistoryCache[tuple[Api, list[Message], list[Row]]]()
        self._usual_options = openai.template_options({})

    def convert_chat(
        self,
        api: Api,
        body: Row,
        tokenizer: Tokenizer | None,
        field: str | Sequence[str] = "messages",
    ) -> Chat:
        given = input_items(body) if api == "responses" else body["messages"]
        done, (earlier_api, asked, changes) = self._histories.pop(given, (api, [], []))
        if api == "chat" and (earlier_api == "anthropic" or self._is_anthropic(body, given[done:])):
            api = "anthropic"
        if api != earlier_api:
            done, asked, changes = 0, [], []
        messages = asked = asked + self._each(api, given, field, done)
        tools, options = body.get("tools"), body
        if api == "responses":
            messages = self._first(body, "instructions") + _join_assistant_turns(asked)
            options = _responses_options(body)
        elif api == "anthropic":
            messages, options = (
                self._first(body, "system") + asked,
                anthropic.template_options(body),
            )
            if changes := changes + _tool_changes(given[done:]):
                tools = anthropic.tools_in_effect(tools, changes)
        self._histories.add(given, (api, asked, changes))
        if not messages:
            raise WhymissError("messages is empty.")
        is_usual = openai.OPTIONS.isdisjoint(options)
        settings = self._usual_options if is_usual else openai.template_options(options)
        chat = Chat(messages, None if tools is None else self._tools_of(api, tools), *settings)
        if api == "anthropic" and tokenizer and _must_merge(chat, tokenizer):
            chat.messages, chat.as_sent = anthropic.with_one_system_message(messages), messages
        return chat

    def _is_anthropic(self, body: Row, messages: list[Any]) -> bool:
        if anthropic.is_anthropic_body(body):
            return True
        for message in messages:
            if isinstance(message, dict) and isinstance(message.get("content"), list):
                if (known := self._signs.get(id(message))) is None:
                    known = self._signs[id(message)] = (
                        message,
                        anthropic.is_anthropic_message(message),
                    )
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
        """Return the system message of an API that has a field for it."""
        if not (text := body.get(field)):
            return []
        if (converted := self._system.get((id(text), field))) is None:
            messages = self._convert("anthropic", {"role": "system", "content": text}, field)
            converted = self._system[id(text), field] = _Converted(text, field, messages)
        return list(converted.messages)

    def _convert(self, api: Api, source: Any, field: str) -> list[Message]:
        forms: Iterable[Any] = (source,)
        if api == "anthropic":
            forms = anthropic.convert_message(source, field.removesuffix(".content"), self._strips)
        elif api == "responses":
            forms = _convert_responses_item(source)
        return [openai.convert_message(form, field, self._strips) for form in forms]

    def _names(self, field: str | Sequence[str], count: int) -> Sequence[str]:
        if not isinstance(field, str):
            return field
        names = self._fields.setdefault(field, [])
        names += (f"{field}[{index}].content" for index in range(len(names), count))
        return names

    def _tools_of(self, api: Api, tools: Any) -> list[Row] | None:
        if (known := self._tools.get((api, id(tools)))) is None:
            in_openai_form = {
                "anthropic": anthropic.convert_tools,
                "responses": _convert_responses_tools,
            }
            listed = in_openai_form[api](tools) if api in in_openai_form else tools
            known = self._tools[api, id(tools)] = tools, openai.convert_tools(listed)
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


def _convert_responses_item(item: Any) -> Iterator[Row]:
    """Translate an item as an OpenAI message."""
    if not isinstance(item, dict) or "role" in item or not as_text(item.get("type")):
        yield item
    elif item["type"] == "reasoning":
        if text := message_formats.text_in(item.get("content") or item.get("summary")):
            yield {"role": "assistant", "reasoning": text}
    elif item["type"].endswith("_output"):
        text = message_formats.text_in(item.get("output"))
        yield {"role": "tool", "tool_call_id": item.get("call_id"), "content": text}
    elif item["type"].endswith("_call"):
        yield {"role": "assistant", "tool_calls": [message_formats.translate_call(item)]}
    else:
        yield {"role": "user", "content": [message_formats.translate_other_part(item)]}


def _join_assistant_turns(messages: list[Message]) -> list[Message]:
    """Join the reasoning, text and calls of each turn into one message, as they were written."""
    turns: list[Message] = []
    for message in messages:
        last = turns[-1] if turns else None
        if last and last.role == message.role == "assistant" and _continues(last, message):
            calls = [*last.extras.get("tool_calls", ()), *message.extras.get("tool_calls", ())]
            called = {"tool_calls": calls} if calls else {}
            extras = called | last.extras | called
            field = message.field if message.parts else last.field
            turns[-1] = Message("assistant", last.parts + message.parts, field, extras)
        else:
            turns.append(message)
    return turns


def _convert_responses_tools(tools: Any) -> list[Row]:
    """Put each function under `function`, as in a chat."""
    return [
        tool if "function" in tool or tool.get("type") != "function" else {"function": tool}
        for tool in objects(tools)
    ]


def _responses_options(body: Row) -> Row:
    reasoning = body.get("reasoning")
    effort = reasoning.get("effort") if isinstance(reasoning, dict) else None
    options = {"chat_template_kwargs": body.get("chat_template_kwargs"), "reasoning_effort": effort}
    return {key: value for key, value in options.items() if value is not None}


def input_items(body: Row) -> list[Any]:
    given = body["input"]
    return given if isinstance(given, list) else [{"role": "user", "content": given}]


class ResponseChains:
    """Gives a request that names a `previous_response_id` the history that the server kept."""

    def __init__(self, api_calls: list[ApiCall], remarks: Remarks) -> None:
        self._by_id = {each.answer.id: each for each in api_calls if each.answer.id}
        self._remarks = remarks

    def complete(self, api_call: ApiCall) -> None:
        chain: list[ApiCall] = []
        while name := as_text(api_call.body.get("previous_response_id")):
            chain.append(api_call)
            check_length(chain)  # This also ends a chain that loops.
            if name not in self._by_id:
                break
            api_call = self._by_id[name]
        for each in reversed(chain):
            body = dict(each.body)
            if earlier := self._by_id.get(as_text(body.pop("previous_response_id", None))):
                reply = earlier.answer.reply()
                said = [reply.message()] if reply.has_words else []
                body["input"] = [*input_items(earlier.body), *said, *input_items(body)]
                check_length(body["input"])
            else:
                self._remarks.add(
                    "The log lacks the response that {} continued, so that history is missing."
                )
            each.body = body


def _continues(last: Message, message: Message) -> bool:
    is_only_calls = not message.parts and "reasoning" not in message.extras
    was_only_reasoning = not last.parts and "tool_calls" not in last.extras
    return is_only_calls or (was_only_reasoning and "reasoning" not in message.extras)
