"""Converts Anthropic-style bodies to OpenAI's form, as vLLM's /v1/messages does."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import jinja2.sandbox
import msgspec

from whymiss.prefix.read.preprocess.openai import BILLING_HEADER
from whymiss.prefix.read.schemas import message_formats
from whymiss.prefix.read.values import Row, as_text, convert, objects
from whymiss.prefix.requests.model import Message

TOOL_CHANGES = ("tool_addition", "tool_removal")
_OWN_BLOCKS = ("tool_use", "tool_result", "redacted_thinking", *TOOL_CHANGES)
_NO_CONTENT = (*_OWN_BLOCKS, "thinking", "tool_reference")


class _AnthropicMessage(msgspec.Struct):
    role: str
    content: str | list[Row] | None = None


class _AnthropicTool(msgspec.Struct):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


def is_anthropic_body(body: Row) -> bool:
    """Tell whether a body is Anthropic's by anything but its messages."""
    tools = objects(body.get("tools"))
    return body.get("system") is not None or any("input_schema" in tool for tool in tools)


def is_anthropic_message(message: Row) -> bool:
    return any(
        block.get("type") in _OWN_BLOCKS or "source" in block or "signature" in block
        for block in objects(message.get("content"))
    )


def convert_message(given: Any, at: str, strip_billing_header: bool) -> Iterator[Row]:
    """Convert a message to OpenAI's form, where each tool result is a message that comes first."""
    if isinstance(given, dict) and _is_openais(given):
        yield given  # Gateways mix the two forms.
        return
    message = convert(given, _AnthropicMessage, at)
    blocks = _blocks(message.content)
    if message.role == "system":
        texts = [as_text(block.get("text")) for block in blocks]
        if strip_billing_header and isinstance(message.content, list):
            texts = [text for text in texts if not text.startswith(BILLING_HEADER)]
        if any(texts):
            yield {"role": "system", "content": "".join(texts)}
        return
    for result in _blocks_of_type(blocks, "tool_result"):
        yield from _results(result)
    parts = _parts(blocks)
    calls = [
        message_formats.tool_call(block.get("name"), block.get("input") or {}, block.get("id"))
        for block in _blocks_of_type(blocks, "tool_use")
    ]
    reasoning = "".join(as_text(block.get("thinking")) for block in blocks) or None
    if parts or message.role != "user":
        yield {"role": message.role, "content": parts, "tool_calls": calls, "reasoning": reasoning}


def convert_tools(tools: Any) -> list[Row]:
    """Convert tools to OpenAI's form, which some already have."""
    return [
        tool
        if "function" in tool or "name" not in tool
        else _function(convert(tool, _AnthropicTool, f"tools[{index}]"))
        for index, tool in enumerate(convert(tools, list[Row], "tools"))
    ]


def tools_in_effect(tools: Any, changes: list[Row]) -> list[Row]:
    """Apply the blocks that add and remove tools, since a template sees only one list."""
    declared = {as_text(tool.get("name")): tool for tool in objects(tools)}
    removed = set()
    for change in changes:
        tool = convert(change.get("tool"), Row, "tool")
        definition = tool.get("definition")
        name = as_text((definition if isinstance(definition, dict) else tool).get("name"))
        if change["type"] == "tool_removal":
            removed.add(name)
            continue
        removed.discard(name)
        if isinstance(definition, dict):
            declared[name] = definition
        elif name in declared:
            declared[name] = declared[name] | {"defer_loading": None}
    return [tool for name, tool in declared.items() if name not in removed]


def with_one_system_message(messages: list[Message]) -> list[Message]:
    system = [message for message in messages if message.role == "system"]
    text = "".join(part for message in system for part in message.parts)
    others = [message for message in messages if message.role != "system"]
    return [Message("system", [text], system[0].field), *others]


@lru_cache(maxsize=16)
def takes_later_system_messages(template: str) -> bool:
    """Tell whether a template allows a system message after the first, by vLLM's own test."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        extensions=["jinja2.ext.loopcontrols"]
    )
    messages = [{"role": role, "content": "t"} for role in ("system", "user") * 2]
    try:
        environment.from_string(template).render(messages=messages, add_generation_prompt=False)
    except Exception:  # A template is a program, and can fail in any way.
        return False
    return True


def _is_openais(message: Row) -> bool:
    parts = objects(message.get("content"))
    return any("image_url" in part for part in parts) or any(
        message.get(key) for key in ("tool_calls", "tool_call_id", "reasoning")
    )


def _results(result: Row) -> Iterator[Row]:
    inner = _blocks(result.get("content"))
    answer = {"role": "tool", "tool_call_id": as_text(result.get("tool_use_id"))}
    text = "\n".join(as_text(block.get("text")) for block in _blocks_of_type(inner, "text"))
    names = [
        block.get("tool_name") or block.get("name")
        for block in _blocks_of_type(inner, "tool_reference")
    ]
    if text or not any(names):
        yield answer | {"content": text}
    if others := _parts([block for block in inner if block.get("type") != "text"]):
        yield {"role": "user", "content": others}
    if any(names):
        yield {**answer, "content": list(filter(None, names))}


def _function(tool: _AnthropicTool) -> Row:
    schema = tool.input_schema
    if schema is not None and "type" not in schema:
        schema = schema | {"type": "object"}
    return {"function": msgspec.structs.asdict(tool) | {"parameters": schema}}


def _parts(blocks: list[Row]) -> list[Row]:
    return [
        {"type": "image_url", "image_url": block.get("source")}
        if block.get("type") == "image"
        else block
        for block in blocks
        if block.get("type") not in _NO_CONTENT
    ]


def _blocks(content: Any) -> list[Row]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else objects(content)


def _blocks_of_type(blocks: list[Row], kind: str) -> list[Row]:
    return [block for block in blocks if block.get("type") == kind]
