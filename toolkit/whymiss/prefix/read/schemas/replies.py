"""Reads a response's reply and usage: whole or streamed, from any API, however wrapped."""

from collections import defaultdict
from typing import Any

import msgspec

from whymiss import files
from whymiss.errors import WhymissError
from whymiss.prefix.read import values
from whymiss.prefix.read.calls import Answer, Reply
from whymiss.prefix.read.schemas import message_formats, usage
from whymiss.prefix.read.values import InternStore, Row, as_text, convert, objects, plain_name
from whymiss.prefix.requests.model import pack

_WRAPPERS = {
    *("body", "response", "message", "messages", "output", "data", "value", "text", "content"),
    *("completion", "generations", "candidates", "chunks", "events", "ws_events", "sse_events"),
    *("output_text", "generated_text", "streamed_data", "output_body_json", "content_block_delta"),
}
"""The keys under which a reply is looked for, in an object that is not one itself."""
_NO_RESULT = ("errored", "expired", "canceled")


class _FunctionDelta(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class _CallDelta(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _FunctionDelta = msgspec.field(default_factory=_FunctionDelta)


class _Delta(msgspec.Struct):
    content: str | list[Any] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_CallDelta] | None = None
    # Anthropic's names
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None


class _ReplyChoice(msgspec.Struct):
    index: int | None = None
    text: str | None = None
    message: _Delta | None = None
    delta: _Delta | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    finish_reason: str | None = None


class ResponseReader:
    """Gathers one answer from the values of a row that may hold it."""

    def __init__(self, counts: usage.Counts | None = None) -> None:
        self.counts = usage.Counts(counts or {})
        self.status: object = None
        self._replies: defaultdict[int, Reply] = defaultdict(Reply)
        self._answer = Answer()

    @property
    def has_reply(self) -> bool:
        return any(reply.has_words or reply.output_ids for reply in self._replies.values())

    def add(self, response: Any, is_http: bool = True) -> None:
        """Read a value. Unless it `is_http`, JSON of no known shape is what the model wrote."""
        earlier = self._replies if self.has_reply else None
        if earlier:  # A tracer may give the reply twice, and the usage only the second time.
            self._replies = defaultdict(Reply)
        if is_http and isinstance(response, str) and response.lstrip().startswith("{"):
            response = values.stream_events(response) or files.parse_json(response, "response")
        self._answer.failed |= is_http and _is_error(response)
        try:
            self._take(response, 0)
        except (WhymissError, msgspec.ValidationError):
            if is_http:
                raise
        if not any(
            usage.count_kind(name) == "cached" for one in self.counts.values() for name in one
        ):
            self.counts.search(response if is_http or not isinstance(response, str) else None)
        if isinstance(response, str) and not (is_http or self.has_reply or self._answer.id):
            self._replies[0].text = response
        self._replies = earlier or self._replies

    def answer(self, store: InternStore, is_traced: bool = False) -> Answer:
        for reply in self._replies.values():
            reply.text, reply.reasoning = store.intern(reply.text), store.intern(reply.reasoning)
        self._answer.replies = dict(self._replies)
        self._answer.usage = self.counts.usage(is_traced)
        return self._answer

    def _take(self, value: Any, depth: int) -> None:
        if depth > values.MAX_DEPTH:
            return
        if isinstance(value, str):
            value = values.stream_events(value) or values.unwrap(value)
        if isinstance(value, str):
            self._replies[0].text += value
        elif isinstance(value, list | tuple):
            for item in _without_history(value):
                self._take(item, depth + 1)
        elif isinstance(value, dict):
            self._take_object(value, depth)

    def _take_object(self, chunk: Row, depth: int) -> None:
        self._take_facts(chunk)
        if chunk.get("choices") is not None:
            self._take_choices(convert(chunk["choices"], list[_ReplyChoice], "choices"))
            return
        kind = as_text(chunk.get("type"))
        if kind.startswith("response."):
            self._take_responses_event(kind, chunk, depth)
        elif isinstance(chunk.get("delta"), dict):
            self._take_delta(self._replies[0], convert(chunk["delta"], _Delta, "delta"))
        elif isinstance(chunk.get("content_block"), dict) or kind in ("tool_use", "thinking"):
            part = chunk.get("content_block", chunk)
            self._take_message({"role": "assistant", "content": [part]})
        elif message_formats.is_responses_item(chunk):
            if chunk.get("name") or kind == "reasoning":
                self._take_message(chunk)
        elif message_formats.is_message(chunk):
            self._take_message(chunk)
            for key in ("message", "kwargs"):
                if isinstance(chunk.get(key), dict):
                    self._take_facts(chunk[key])
        elif chunk.get("tool_calls") or objects(chunk.get("content")):
            self._take_message({"role": "assistant"} | chunk)
        else:
            self._take_wrapped(chunk, depth)

    def _take_wrapped(self, wrapper: Row, depth: int) -> None:
        keys = [
            key
            for key, value in wrapper.items()
            if value and (plain_name(key) in _WRAPPERS or values.stream_events(value))
        ]
        # The fullest form first: an object may also give its text alone.
        keys.sort(key=lambda key: isinstance(wrapper[key], str))
        before = self._size()
        for key in keys:
            if key == "body":
                self._answer.failed |= _is_error(wrapper[key])
            if self._size() == before:
                self._take(wrapper[key], depth + 1)

    def _size(self) -> int:
        return sum(len(reply.text) + len(reply.calls or ()) for reply in self._replies.values())

    def _take_facts(self, chunk: Row) -> None:
        answer = self._answer
        for key, value in chunk.items():
            if value is None or self.counts.add(name := plain_name(key), value, is_strict=True):
                continue
            if name == "prompt_token_ids" and value:
                self._replies[0].prompt_ids = pack(value, name)
            elif name == "id":
                answer.id = answer.id or as_text(value)
            elif name in ("model", "model_version"):
                answer.model = answer.model or as_text(value)
            elif name in ("status", "status_code") or (name == "type" and value in _NO_RESULT):
                self.status = self.status or value
            if name in ("status", "stop_reason") and value in ("incomplete", "max_tokens"):
                self._replies[0].cut_short = True

    def _take_choices(self, choices: list[_ReplyChoice]) -> None:
        for position, choice in enumerate(choices):
            reply = self._replies[position if choice.index is None else choice.index]
            if choice.prompt_token_ids:
                reply.prompt_ids = pack(choice.prompt_token_ids, "prompt")
            if choice.token_ids:
                reply.output_ids += pack(choice.token_ids, "token_ids")
            reply.cut_short |= choice.finish_reason == "length"
            self._take_delta(reply, choice.message or choice.delta or _Delta(choice.text))

    def _take_responses_event(self, kind: str, event: Row, depth: int) -> None:
        """Read an event of a Responses stream. The last one may repeat all the others."""
        item, response = event.get("item"), event.get("response")
        if kind == "response.output_text.delta":
            self._replies[0].text += as_text(event.get("delta"))
        elif kind == "response.output_item.done" and isinstance(item, dict):
            if item.get("type") != "message" or not self._replies[0].text:
                self._take(item, depth + 1)
        elif isinstance(response, dict):
            if response.get("output"):
                self._replies.clear()
            self._take(response, depth + 1)

    def _take_message(self, message: Row) -> None:
        reply = self._replies[0]
        for said in message_formats.translate_message(message):
            if said["role"] == "assistant":
                reply.text += "".join(part.get("text", "") for part in said["content"])
                reply.reasoning += said.get("reasoning", "")
                for call in said.get("tool_calls", ()):
                    reply.calls = reply.calls or {}
                    reply.calls[len(reply.calls)] = call

    @staticmethod
    def _take_delta(reply: Reply, delta: _Delta) -> None:
        reply.text += message_formats.text_in(delta.content) or delta.text or ""
        reply.reasoning += delta.reasoning or delta.reasoning_content or delta.thinking or ""
        if delta.partial_json and reply.calls:
            reply.calls[max(reply.calls)]["function"]["arguments"] += delta.partial_json
        for position, call in enumerate(delta.tool_calls or ()):
            piece = message_formats.tool_call(
                call.function.name, call.function.arguments or "", call.id
            )
            reply.calls = reply.calls or {}
            whole = reply.calls.setdefault(position if call.index is None else call.index, piece)
            if whole is not piece:
                whole["function"]["arguments"] += piece["function"]["arguments"]


def _is_error(response: Any) -> bool:
    return isinstance(response, dict) and bool(
        response.get("error") or response.get("object") == "error"
    )


def _without_history(items: Any) -> Any:
    """Drop the conversation that some frameworks put before the reply in a list of output."""
    for index in range(len(items) - 1, -1, -1):
        if isinstance(items[index], dict) and message_formats.is_from_client(items[index]):
            return items[index + 1 :]
    return items
