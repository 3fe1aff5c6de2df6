"""What a response tells about its request. A whole response is read as a stream of one chunk."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import msgspec

from whymiss import files
from whymiss.prefix.read import anthropic, openai
from whymiss.prefix.read.reading import Count, Row, shaped
from whymiss.prefix.requests.model import Message


class _Details(msgspec.Struct):
    cached_tokens: Count | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None
    cache_read_input_tokens: Count | None = None


class _FunctionDelta(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class _CallDelta(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _FunctionDelta = msgspec.field(default_factory=_FunctionDelta)


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_CallDelta] | None = None
    # Anthropic's names for the first two
    text: str | None = None
    thinking: str | None = None


class _ReplyChoice(msgspec.Struct):
    index: int | None = None
    text: str | None = None
    message: _Delta | None = None
    delta: _Delta | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Chunk(msgspec.Struct):
    choices: list[_ReplyChoice] | None = None
    prompt_token_ids: list[int] | None = None
    usage: _Usage | None = None
    # Anthropic's form
    content: list[anthropic.ContentBlock] | None = None
    delta: _Delta | None = None
    message: "_Chunk | None" = None


@dataclass
class Reply:
    prompt_ids: list[int] | None = None
    output_ids: list[int] = field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    calls: dict[int, Row] = field(default_factory=dict)
    cut_short: bool = False
    """Otherwise the model also sampled a stop token, which the text does not show."""
    prompt_length: int | None = None
    cached_tokens: int | None = None

    def message(self) -> Message:
        return openai.message_of(
            {
                "role": "assistant",
                "content": self.text,
                "reasoning": self.reasoning,
                "tool_calls": list(self.calls.values()),
            }
        )


def failed(response: Any) -> bool:
    return isinstance(response, dict) and bool(
        response.get("error") or response.get("object") == "error"
    )


def read(response: Any) -> defaultdict[int, Reply]:
    """The reply of each choice, by index. Usage covers them all, and is given with the first."""
    replies: defaultdict[int, Reply] = defaultdict(Reply)
    for chunk in shaped(_chunks(response), list[_Chunk]):
        _add_chunk(replies[0], chunk.message or chunk)
        for position, choice in enumerate(chunk.choices or ()):
            reply = replies[position if choice.index is None else choice.index]
            reply.prompt_ids = choice.prompt_token_ids or reply.prompt_ids
            reply.output_ids += choice.token_ids or ()
            reply.cut_short |= choice.finish_reason == "length"
            _add_delta(reply, choice.message or choice.delta or _Delta(choice.text))
    return replies


def _chunks(response: Any) -> Any:
    if not isinstance(response, str):
        return [response] if isinstance(response, dict) else response or []
    if response.lstrip().startswith("{"):
        return [files.parse_json(response, "response")]
    events = [line[5:].strip() for line in response.split("\n") if line.startswith("data:")]
    if not events:
        return [{"choices": [{"text": response}]}]
    return [files.parse_json(event, "response") for event in events if event != "[DONE]"]


def _add_chunk(reply: Reply, chunk: _Chunk) -> None:
    reply.prompt_ids = chunk.prompt_token_ids or reply.prompt_ids
    if usage := chunk.usage:
        reply.prompt_length = usage.prompt_tokens
        details = usage.prompt_tokens_details
        cached = details.cached_tokens if details else usage.cache_read_input_tokens
        if cached is not None:
            reply.cached_tokens = cached
    if chunk.delta:
        _add_delta(reply, chunk.delta)
    for block in chunk.content or ():
        call = _CallDelta(len(reply.calls), block.id, _FunctionDelta(block.name, block.input))
        calls = [call] if block.type == "tool_use" else None
        _add_delta(reply, _Delta(block.text, block.thinking, tool_calls=calls))


def _add_delta(reply: Reply, delta: _Delta) -> None:
    reply.text += delta.content or delta.text or ""
    reply.reasoning += delta.reasoning or delta.reasoning_content or delta.thinking or ""
    for position, call in enumerate(delta.tool_calls or ()):
        piece = openai.tool_call(call.function.name, call.function.arguments or "", call.id)
        whole = reply.calls.setdefault(position if call.index is None else call.index, piece)
        if whole is not piece:
            whole["function"]["arguments"] += piece["function"]["arguments"]
