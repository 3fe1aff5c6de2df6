"""Bodies of the Responses API, turned into chats as vLLM's /v1/responses does."""

from collections.abc import Iterator
from typing import Any

from whymiss.prefix.read.exchange import Exchange
from whymiss.prefix.read.shapes import dialects
from whymiss.prefix.read.shapes.transcripts import check_length
from whymiss.prefix.read.values import Remarks, Row, objects, word
from whymiss.prefix.requests.model import Message


def messages_of(item: Any) -> Iterator[Row]:
    """Translate an item as an OpenAI message."""
    if not isinstance(item, dict) or "role" in item or not word(item.get("type")):
        yield item
    elif item["type"] == "reasoning":
        if text := dialects.text_in(item.get("content") or item.get("summary")):
            yield {"role": "assistant", "reasoning": text}
    elif item["type"].endswith("_output"):
        text = dialects.text_in(item.get("output"))
        yield {"role": "tool", "tool_call_id": item.get("call_id"), "content": text}
    elif item["type"].endswith("_call"):
        yield {"role": "assistant", "tool_calls": [dialects.call_of(item)]}
    else:
        yield {"role": "user", "content": [dialects.other_part(item)]}


def joined(messages: list[Message]) -> list[Message]:
    """Messages with the reasoning, text and calls of each turn as one, as they were written."""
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


def tools_of(tools: Any) -> list[Row]:
    """Put each function under `function`, as in a chat."""
    return [
        tool if "function" in tool or tool.get("type") != "function" else {"function": tool}
        for tool in objects(tools)
    ]


def options_of(body: Row) -> Row:
    reasoning = body.get("reasoning")
    effort = reasoning.get("effort") if isinstance(reasoning, dict) else None
    options = {"chat_template_kwargs": body.get("chat_template_kwargs"), "reasoning_effort": effort}
    return {key: value for key, value in options.items() if value is not None}


def items_of(body: Row) -> list[Any]:
    given = body["input"]
    return given if isinstance(given, list) else [{"role": "user", "content": given}]


class Chains:
    """Gives a request that names a `previous_response_id` the history that the server kept."""

    def __init__(self, exchanges: list[Exchange], remarks: Remarks) -> None:
        self._by_id = {each.answer.id: each for each in exchanges if each.answer.id}
        self._remarks = remarks

    def complete(self, exchange: Exchange) -> None:
        chain: list[Exchange] = []
        while name := word(exchange.body.get("previous_response_id")):
            chain.append(exchange)
            check_length(chain)  # This also ends a chain that loops.
            if name not in self._by_id:
                break
            exchange = self._by_id[name]
        for each in reversed(chain):
            body = dict(each.body)
            if earlier := self._by_id.get(word(body.pop("previous_response_id", None))):
                reply = earlier.answer.reply()
                said = [reply.message()] if reply.has_words else []
                body["input"] = [*items_of(earlier.body), *said, *items_of(body)]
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
