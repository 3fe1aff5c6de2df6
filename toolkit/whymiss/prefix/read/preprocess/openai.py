"""Normalises OpenAI chat bodies, as vLLM does before it applies the template.

Text parts are joined with a newline unless the template loops over them. A tool call's arguments
become an object, and only a tool's `parameters` keep the client's key order.
"""

import hashlib
import re
from typing import Any

import msgspec

from whymiss import files
from whymiss.errors import WhymissError
from whymiss.prefix.read.schemas import message_formats
from whymiss.prefix.read.values import Row, as_text, convert, objects
from whymiss.prefix.requests.chat import media_part
from whymiss.prefix.requests.model import Message

BILLING_HEADER = "x-anthropic-billing-header"
"""A line that a coding client changes in every request. Newer servers drop it."""

# A part's type, and the key that holds its text.
_TEXT_PARTS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "thinking": "thinking",
    "refusal": "refusal",
    "tool_reference": "name",
}
_MEDIA_WORDS = ("image", "audio", "video", "embeds")
_NO_EXTRAS: Row = {}
IDENTIFIED = "media:"
"""Starts the address of an item in a log that whymiss wrote, which knew only its identifier."""


class _ToolCall(msgspec.Struct):
    function: dict[str, Any]


class _ChatMessage(msgspec.Struct):
    role: str
    content: str | list[str | dict[str, Any]] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class _Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class _Tool(msgspec.Struct):
    function: _Function
    defer_loading: bool | None = None


class _ChatOptions(msgspec.Struct):
    documents: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False


OPTIONS = frozenset(_ChatOptions.__struct_fields__)


def convert_message(message: Row, field: str = "", strip_billing_header: bool = False) -> Message:
    if _is_only_text(message):
        converted = Message(message["role"], [message["content"]], field, _NO_EXTRAS)
    else:
        converted = _message(convert(message, _ChatMessage, field.removesuffix(".content")), field)
    if strip_billing_header and converted.role == "system":
        converted.parts = _without_billing_header(converted.parts)
    return converted


def convert_tools(tools: Any) -> list[Row] | None:
    listed = [
        tool
        if tool.get("type", "function") == "function"
        else message_formats.translate_other_tool(tool)
        for tool in convert(tools, list[Row], "tools")
    ]
    return [_tool(tool) for tool in convert(listed, list[_Tool], "tools")] or None


def billing_header(body: Row) -> str:
    """Return the billing line that opens a body's system prompt, if one does."""
    messages = body.get("messages")
    first = objects(messages[:1]) if isinstance(messages, list) and "system" not in body else ()
    system = first[0].get("content") if first else body.get("system")
    text = as_text(next(iter(objects(system)), {}).get("text") or system)
    return text.partition("\n")[0][:200] if text.startswith(BILLING_HEADER) else ""


def _is_only_text(message: Any) -> bool:
    """Tell whether a message needs no converting, as most do not."""
    if not isinstance(message, dict) or len(message) != 2 or not as_text(message.get("role")):
        return False
    return bool(as_text(message.get("content")))


def _message(message: _ChatMessage, field: str) -> Message:
    content = message.content or message.refusal or []
    parts = [content] if isinstance(content, str) else [_part(part) for part in content]
    reasoning = message.reasoning or message.reasoning_content
    extras = {
        "tool_calls": [_call(call) for call in message.tool_calls or ()] or None,
        "reasoning": reasoning,
        "reasoning_content": reasoning,
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    given = {key: value for key, value in extras.items() if value is not None}
    return Message(message.role, [part for part in parts if part], field, given or _NO_EXTRAS)


def _part(part: str | Row) -> str:
    if isinstance(part, str):
        return part
    kind = str(part.get("type") or " ".join(part))
    if kind in _TEXT_PARTS:
        return convert(part.get(_TEXT_PARTS[kind]) or "", str)
    if not any(word in kind for word in _MEDIA_WORDS):
        return _part(message_formats.translate_other_part(part))
    # vLLM hashes the decoded item. Its address or its data is the nearest that a log has.
    source = part.get("uuid") or part.get(kind) or part.get("image_url") or part
    if isinstance(source, dict):
        source = source.get("url", source)
    if isinstance(source, str) and re.fullmatch(f"{IDENTIFIED}[0-9a-f]{{16}}", source):
        return media_part(source.removeprefix(IDENTIFIED))
    return media_part(hashlib.sha256(ascii(source).encode()).hexdigest()[:16])


def _call(call: Row) -> Row:
    """Parse a tool call's arguments as an object, which is empty if they are anything else."""
    function = convert(
        message_formats.translate_call(call) if "custom" in call else call, _ToolCall
    ).function
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = files.parse_json(arguments, "arguments")
        except WhymissError:
            arguments = None
    arguments = arguments if isinstance(arguments, dict) else {}
    # Validation keeps only these keys, in this order.
    known = call | {"function": {"arguments": arguments, "name": function.get("name")}}
    return {key: known[key] for key in ("id", "function", "type") if key in known}


def _tool(tool: _Tool) -> Row:
    """Put a tool's fields in vLLM's order. Only `parameters` keeps the client's."""
    fields = msgspec.structs.asdict(tool.function)
    deferred = {} if tool.defer_loading is None else {"defer_loading": tool.defer_loading}
    for optional in ("strict", "defer_loading"):
        if fields[optional] is None:
            del fields[optional]
    return {"type": "function", "function": fields | deferred | fields, **deferred}


def template_options(given: Row) -> tuple[Row, bool]:
    """Return the template's arguments, and whether the tokenizer adds its special tokens."""
    body = convert(given, _ChatOptions)
    options = dict(body.chat_template_kwargs or {})
    # A template from a file would be code from a file. vLLM too refuses one by default.
    for reserved in ("chat_template", "tools", "messages", "conversation", "tokenize"):
        options.pop(reserved, None)
    options["add_generation_prompt"] = body.add_generation_prompt
    if body.continue_final_message:
        options |= {"continue_final_message": True, "add_generation_prompt": False}
    if body.documents is not None:
        options["documents"] = body.documents
    if body.reasoning_effort is not None:
        options["reasoning_effort"] = body.reasoning_effort
        options.setdefault("enable_thinking", body.reasoning_effort != "none")
    return options, body.add_special_tokens


def _without_billing_header(parts: list[str]) -> list[str]:
    kept = (part.partition("\n")[2] if part.startswith(BILLING_HEADER) else part for part in parts)
    return [part for part in kept if part]
