"""OpenAI chat bodies, normalised as vLLM does before it applies the template."""

import hashlib
import json
from typing import Any

import msgspec

from whymiss import files
from whymiss.errors import WhymissError
from whymiss.prefix.read.reading import Row, shaped
from whymiss.prefix.requests.chat import media_part
from whymiss.prefix.requests.model import Chat, Message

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


class _ToolCall(msgspec.Struct):
    function: dict[str, Any]


class _ChatMessage(msgspec.Struct):
    role: str
    content: str | list[str | dict[str, Any]] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class _Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(msgspec.Struct):
    function: _Function


class _ChatBody(msgspec.Struct):
    messages: list[_ChatMessage]
    tools: list[_Tool] | None = None
    documents: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False


def chat_of(body: Row, strip_billing_header: bool = False) -> Chat:
    fields = shaped(body, _ChatBody)
    if not fields.messages:
        raise WhymissError("messages is empty.")
    messages = [
        _message(message, f"messages[{index}].content")
        for index, message in enumerate(fields.messages)
    ]
    for message in messages if strip_billing_header else ():
        if message.role == "system":
            message.parts = _without_billing_header(message.parts)
    tools = None if fields.tools is None else [_tool(tool.function) for tool in fields.tools]
    return Chat(messages, tools, _template_options(fields), fields.add_special_tokens)


def message_of(message: Row) -> Message:
    return _message(shaped(message, _ChatMessage), "")


def _message(message: _ChatMessage, field: str) -> Message:
    content = message.content or message.refusal or []
    parts = [content] if isinstance(content, str) else [_part(part) for part in content]
    reasoning = message.reasoning or message.reasoning_content
    calls = message.tool_calls or []
    if message.function_call and not calls:
        calls = [{"type": "function", "function": message.function_call}]
    extras = {
        "tool_calls": [_call(call) for call in calls] or None,
        "reasoning": reasoning,
        "reasoning_content": reasoning,
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    given = {key: value for key, value in extras.items() if value is not None}
    return Message(message.role, [part for part in parts if part], field, given)


def _part(part: str | Row) -> str:
    if isinstance(part, str):
        return part
    kind = str(part.get("type") or " ".join(part))
    if kind in _TEXT_PARTS:
        return shaped(part.get(_TEXT_PARTS[kind]) or "", str)
    if not any(word in kind for word in _MEDIA_WORDS):
        raise WhymissError(f"has a content part of type {kind!r}, which vLLM does not take.")
    # vLLM hashes the decoded item. Its address or its data is the nearest that a log has.
    source = part.get("uuid") or part.get(kind) or part.get("image_url") or part
    if isinstance(source, dict):
        source = source.get("url", source)
    return media_part(hashlib.sha256(ascii(source).encode()).hexdigest()[:16])


def _call(call: Row) -> Row:
    """A tool call with its arguments as an object, which is empty if they are anything else."""
    function = shaped(call, _ToolCall).function
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = files.parse_json(arguments, "arguments")
        except WhymissError:
            arguments = None
    arguments = arguments if isinstance(arguments, dict) else {}
    return call | {"function": function | {"arguments": arguments}}


def _tool(function: _Function) -> Row:
    """A tool with its fields in vLLM's order. Only `parameters` keeps the client's."""
    fields = msgspec.structs.asdict(function)
    if function.strict is None:
        del fields["strict"]
    return {"type": "function", "function": fields}


def _template_options(body: _ChatBody) -> Row:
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
    return options


def _without_billing_header(parts: list[str]) -> list[str]:
    kept = (part.partition("\n")[2] if part.startswith(BILLING_HEADER) else part for part in parts)
    return [part for part in kept if part]


def tool_call(name: object, arguments: object, call_id: object = None) -> Row:
    """A call in OpenAI's form, for the formats that are turned into it."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, default=str)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}
