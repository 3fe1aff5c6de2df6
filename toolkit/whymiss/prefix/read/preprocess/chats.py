"""Converts the body of a chat, Anthropic or Responses call to what vLLM gives the template."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

from whymiss.errors import WhymissError
from whymiss.prefix.read.calls import Api, ApiCall
from whymiss.prefix.read.preprocess import anthropic, openai
from whymiss.prefix.read.schemas import message_formats
from whymiss.prefix.read.schemas.transcripts import check_length
from whymiss.prefix.read.values import Remarks, Row, as_text, objects, once_each, value_at
from whymiss.prefix.requests.chat import HistoryCache
from whymiss.prefix.requests.model import Chat, Message
from whymiss.prefix.requests.tokenizers import Tokenizer


class ChatConverter:
    """Converts bodies to chats. Each interned message and list of tools is converted once."""

    def __init__(self, strips_billing_header: bool) -> None:
        self._strips = strips_billing_header
        self._message = once_each(self._convert)
        self._system = once_each(self._convert_system)
        self._tools = once_each(_convert_tools)
        self._is_anthropic_message = once_each(anthropic.is_anthropic_message)
        self._fields: dict[str, list[str]] = {}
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
        tools, options = body.get("tools"), body if api == "chat" else _openai_options(body)
        if api == "responses":
            messages = self._system(body.get("instructions"), "instructions")
            messages = messages + _join_assistant_turns(asked)
        elif api == "anthropic":
            messages = self._system(body.get("system"), "system") + asked
            if changes := changes + _tool_changes(given[done:]):
                tools = anthropic.tools_in_effect(tools, changes)
        self._histories.add(given, (api, asked, changes))
        if not messages:
            raise WhymissError("messages is empty.")
        is_usual = openai.OPTIONS.isdisjoint(options)
        settings = self._usual_options if is_usual else openai.template_options(options)
        chat = Chat(messages, None if tools is None else self._tools(tools, api), *settings)
        if api == "anthropic" and tokenizer and _must_merge(chat, tokenizer):
            chat.messages, chat.as_sent = anthropic.with_one_system_message(messages), messages
        return chat

    def _is_anthropic(self, body: Row, messages: list[Any]) -> bool:
        has_blocks = (one for one in objects(messages) if isinstance(one.get("content"), list))
        return anthropic.is_anthropic_body(body) or any(map(self._is_anthropic_message, has_blocks))

    def _each(
        self, api: Api, given: list[Any], field: str | Sequence[str], start: int
    ) -> list[Message]:
        pairs = zip(given[start:], self._names(field, len(given))[start : len(given)], strict=True)
        return [message for source, at in pairs for message in self._message(source, api, at)]

    def _convert_system(self, text: Any, field: str) -> list[Message]:
        """Return the system message of an API that has a field for it."""
        message = {"role": "system", "content": text}
        return self._convert(message, "anthropic", field) if text else []

    def _convert(self, source: Any, api: Api, field: str) -> list[Message]:
        forms: Iterable[Any] = (source,)
        if api == "anthropic":
            forms = anthropic.convert_message(source, field.removesuffix(".content"), self._strips)
        elif api == "responses" and isinstance(source, dict) and "role" not in source:
            forms = message_formats.translate_item(source) if source.get("type") else forms
        return [openai.convert_message(form, field, self._strips) for form in forms]

    def _names(self, field: str | Sequence[str], count: int) -> Sequence[str]:
        if not isinstance(field, str):
            return field
        names = self._fields.setdefault(field, [])
        names += (f"{field}[{index}].content" for index in range(len(names), count))
        return names


def _convert_tools(tools: Any, api: Api) -> list[Row] | None:
    if api == "anthropic":
        tools = anthropic.convert_tools(tools)
    elif api == "responses":  # A chat has each function under `function`.
        tools = [
            tool if "function" in tool or tool.get("type") != "function" else {"function": tool}
            for tool in objects(tools)
        ]
    return openai.convert_tools(tools)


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


def _openai_options(body: Row) -> Row:
    """Return the template's arguments in an Anthropic or Responses body, under a chat's names."""
    effort = value_at(body, ["reasoning", "effort"]) or value_at(body, ["output_config", "effort"])
    if value_at(body, ["thinking", "type"]) == "disabled":
        effort = "none"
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
