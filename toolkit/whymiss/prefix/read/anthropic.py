"""Anthropic-style bodies, turned into OpenAI's form as vLLM's /v1/messages does."""

from collections.abc import Iterator
from typing import Any

import msgspec

from whymiss.prefix.read import openai
from whymiss.prefix.read.reading import Row, shaped
from whymiss.prefix.requests.model import Chat

_OWN_BLOCKS = ("tool_use", "tool_result", "redacted_thinking")


class ContentBlock(msgspec.Struct):
    type: str
    text: str = ""
    thinking: str = ""
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str = ""
    content: "str | list[ContentBlock] | None" = None
    source: Any = None


class _AnthropicMessage(msgspec.Struct):
    role: str
    content: str | list[ContentBlock] | None = None


class _AnthropicTool(msgspec.Struct):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class _AnthropicBody(msgspec.Struct):
    messages: list[_AnthropicMessage]
    system: str | list[ContentBlock] | None = None
    tools: list[_AnthropicTool] | None = None
    chat_template_kwargs: Any = None


def recognises(body: Row) -> bool:
    """Whether a body is Anthropic's. One with none of these signs reads alike in both styles."""
    blocks = [
        block
        for message in _objects(body["messages"])
        for block in _objects(message.get("content"))
    ]
    return (
        body.get("system") is not None
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(block.get("type") in _OWN_BLOCKS for block in blocks)
        or any("source" in block or "signature" in block for block in blocks)
    )


def chat_of(body: Row, strip_billing_header: bool) -> Chat:
    fields = shaped(body, _AnthropicBody)
    named: list[tuple[str, Row]] = []
    system = [block.text for block in _blocks(fields.system)]
    if strip_billing_header and isinstance(fields.system, list):
        system = [text for text in system if not text.startswith(openai.BILLING_HEADER)]
    if any(system):
        named.append(("system", {"role": "system", "content": "".join(system)}))
    for index, message in enumerate(fields.messages):
        converted = messages_of(message.role, _blocks(message.content))
        named += [(f"messages[{index}].content", each) for each in converted]
    tools = [
        {"function": msgspec.structs.asdict(tool) | {"parameters": tool.input_schema}}
        for tool in fields.tools or ()
    ]
    chat = openai.chat_of(
        {
            "messages": [message for _, message in named],
            "tools": tools or None,
            "chat_template_kwargs": fields.chat_template_kwargs,
        },
        strip_billing_header,
    )
    for (field, _), normalised in zip(named, chat.messages, strict=True):
        normalised.field = field
    return chat


def messages_of(role: str, blocks: list[ContentBlock]) -> Iterator[Row]:
    """One message as OpenAI's, in which each tool result is a message that comes first."""
    for result in _of_type(blocks, "tool_result"):
        inner = _blocks(result.content)
        text = "\n".join(block.text for block in _of_type(inner, "text"))
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
        if images := _parts(_of_type(inner, "image")):
            yield {"role": "user", "content": images}
    parts = _parts(blocks)
    calls = [
        openai.tool_call(block.name, block.input or {}, block.id)
        for block in _of_type(blocks, "tool_use")
    ]
    reasoning = "".join(block.thinking for block in blocks)
    if parts or role != "user":
        yield {"role": role, "content": parts, "tool_calls": calls, "reasoning": reasoning or None}


def _parts(blocks: list[ContentBlock]) -> list[str | Row]:
    return [
        block.text if block.type == "text" else {"type": "image_url", "image_url": block.source}
        for block in blocks
        if block.type in ("text", "image")
    ]


def _blocks(content: str | list[ContentBlock] | None) -> list[ContentBlock]:
    return [ContentBlock("text", content)] if isinstance(content, str) else content or []


def _of_type(blocks: list[ContentBlock], kind: str) -> list[ContentBlock]:
    return [block for block in blocks if block.type == kind]


def _objects(items: Any) -> list[Row]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
