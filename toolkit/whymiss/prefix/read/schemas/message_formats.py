"""Translates the messages and tools of tracers and agent frameworks into OpenAI's form.

OpenTelemetry, OpenInference, LangChain, Gemini, Bedrock, ShareGPT and the AI SDK each spell the
same few things their own way: a role, text, reasoning, a call and a call's result.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from whymiss.prefix.read import values
from whymiss.prefix.read.values import Row, as_text, objects, plain_name

_ROLES = {
    **dict.fromkeys(("user", "human", "human_message", "prompter"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "aimessage", "aimessage_chunk"), "assistant"),
    **dict.fromkeys(("gemini", "gpt", "chatgpt", "bing", "bard"), "assistant"),
    **dict.fromkeys(("system", "system_message"), "system"),
    **dict.fromkeys(("tool", "tool_result", "tool_message", "observation"), "tool"),
    **dict.fromkeys(("function", "function_response", "ipython"), "tool"),
    "developer": "developer",
}
_NOTICES = ("info", "warning", "error")
"""The types of what an agent tells its user and no model."""
_SPEAKERS = {*_ROLES, *_NOTICES} - {"function"}
_CALLS = {"tool_call", "tool_use", "function_call"}
_RESULTS = {"tool_call_response", "tool_result", "function_response"}
_OWN_SPELLINGS = {"tool_call", "toolCall", "tool-call", "tool-result", "tool_call_response"}
MEDIA = re.compile(r"image|audio|video|blob|uri|file|document|inline_?data", re.I)
CACHE_MARK = re.compile(r"cache_?(control|point)|prompt_cache_(breakpoint|options|retention)", re.I)
_GEMINI_SCHEMA = ("parametersJsonSchema", "parameters_json_schema")
_PART_AS_TEXT = re.compile(r'\{"cachePoint"|\{".*"type": "tool_use"')
_RESPONSES_ITEMS = ("_call", "_call_output", "reasoning", "item_reference")


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    message = _unwrapped(value)
    is_typed = plain_name(as_text(message.get("type"))) in _SPEAKERS and "content" in message
    return isinstance(message.get("role"), str) or is_typed or message.keys() == {"parts"}


def is_from_client(message: Row) -> bool:
    return _ROLES.get(as_text(message.get("role"))) in ("user", "tool")


def is_responses_item(value: Any) -> bool:
    """Tell whether a value is one of the Responses API's items that have no role."""
    return isinstance(value, dict) and as_text(value.get("type")).endswith(_RESPONSES_ITEMS)


def is_native(message: Any) -> bool:
    """Tell whether a message is for an API that vLLM serves, or else too odd to be translated."""
    if not isinstance(message, dict):
        return True
    role, content = message.get("role"), message.get("content")
    if role is None:
        return not is_message(message)
    if isinstance(content, dict):
        return False
    if role == "toolResult" or (content is None and ("parts" in message or "contents" in message)):
        return False
    for part in objects(content):
        if as_text(part.get("type")) in _OWN_SPELLINGS or not part.keys() & {"type", "image_url"}:
            return False
    calls = message.get("tool_calls")
    return not calls or all("function" in call for call in objects(calls))


def translate_message(given: Row) -> Iterator[Row]:
    """Translate a message to OpenAI's form, in which a call's result is a message of its own."""
    if is_responses_item(given) and "role" not in given:
        yield from translate_item(given)
        return
    message = _unwrapped(given)
    speaker = as_text(message.get("role")) or as_text(message.get("type")) or "user"
    if speaker in _NOTICES:
        return
    role = _ROLES.get(plain_name(speaker), speaker)
    content = _first(message, "content", "parts", "contents")
    parts: list[Any] = []
    made = objects(_first(message, "tool_calls", "toolCalls"))
    calls = list(map(translate_call, made))
    reasoning, results = as_text(_first(message, "reasoning", "reasoning_content")), 0
    for whole in content if isinstance(content, list) else [content] if content else []:
        kind, part = _kind_of(whole)
        if kind in _CALLS:
            # LangChain lists a call both among the parts and apart from them.
            is_known = _call_id(part) and _call_id(part) in [call["id"] for call in calls]
            calls += [] if is_known else [translate_call(part)]
        elif kind in _RESULTS:
            results += 1
            yield _result(part)
        elif kind in ("reasoning", "thinking"):
            reasoning += text_in(_first(part, "thinking", "text", "content"))
        elif kind == "text":
            parts.append({"type": "text", "text": text_in(_first(part, "text", "content"))})
        elif kind not in ("redacted_thinking", "step_start", "cache_point"):
            parts.append(translate_other_part(part))
    if parts or calls or not results:
        extras = {
            "tool_calls": calls,
            "reasoning": reasoning,
            "tool_call_id": role == "tool" and _call_id(message),
        }
        yield {"role": role, "content": parts} | {key: at for key, at in extras.items() if at}
        yield from (_result(call) for call in made if call.get("result") is not None)


def translate_item(item: Row) -> Iterator[Row]:
    """Translate an item of the Responses API that has no role."""
    kind = as_text(item.get("type"))
    if kind == "reasoning":
        if text := text_in(item.get("content") or item.get("summary")):
            yield {"role": "assistant", "content": [], "reasoning": text}
    elif kind.endswith("_output"):
        yield _result(item)
    elif kind.endswith("_call"):
        yield {"role": "assistant", "content": [], "tool_calls": [translate_call(item)]}
    else:
        yield {"role": "user", "content": [translate_other_part(item)]}


def translate_other_part(part: Row) -> Row:
    """Translate a part of any other type: as media if it is a file, and otherwise as text."""
    own = {key: value for key, value in part.items() if not CACHE_MARK.fullmatch(str(key))}
    source = _inner(own, "source")
    if source.get("type") == "text":
        return {"type": "text", "text": text_in(_first(source, "data", "text"))}
    if MEDIA.search(as_text(own.get("type")) or " ".join(map(str, own))):
        return {"type": "image_url", "image_url": own}
    return {"type": "text", "text": json.dumps(own, ensure_ascii=False, default=str)}


def translate_other_tool(tool: Row) -> Row:
    """Translate a tool that is no function as one, with all that it says as its parameters."""
    own = {key: value for key, value in tool.items() if not CACHE_MARK.fullmatch(str(key))}
    kind = as_text(own.get("type")) or next(map(str, own), "")
    return {"function": {"name": as_text(_inner(own, kind).get("name")) or kind, "parameters": own}}


def _result(part: Row) -> Row:
    result = text_in(_first(part, "response", "result", "output", "content"))
    return {"role": "tool", "content": result, "tool_call_id": _call_id(part)}


def translate_call(given: Row) -> Row:
    call = _inner(given, "tool_call")
    function = _inner(call, "function", "custom")
    arguments = _first(function, "arguments", "args", "input", "action")
    if "custom" in as_text(call.get("type")):  # Its input is free text.
        arguments = {"input": arguments}
    name = as_text(_first(function, "name", "toolName", "type"))
    return tool_call(name, arguments or "", _call_id(call))


def tool_call(name: object, arguments: object, call_id: object = None) -> Row:
    """Make a tool call in OpenAI's form."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, default=str)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def translate_tools(given: Any) -> list[Row]:
    """Translate a list of tools to OpenAI's form."""
    tools = []
    listed = values.unwrap(given)
    for item in objects(list(map(values.unwrap, listed)) if isinstance(listed, list) else None):
        tool = _inner(item, "tool", "json_schema", "function", "toolSpec")
        declared = _first(tool, "functionDeclarations", "function_declarations")
        for function in objects(declared) or [tool]:
            schema = _first(function, "parameters", "input_schema", "inputSchema", *_GEMINI_SCHEMA)
            if isinstance(name := function.get("name"), str):
                fields = {"name": name, "description": as_text(function.get("description")) or None}
                schema = values.unwrap(schema) if as_text(schema) else schema
                schema = _inner(schema, "json") if isinstance(schema, dict) else None
                tools.append({"type": "function", "function": {**fields, "parameters": schema}})
            elif "cachePoint" not in function:
                tools.append(translate_other_tool(function))
    return tools


def text_in(value: Any) -> str:
    """Return the text of a string, a part or a list of parts. Any other value becomes JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, dict) and "parts" in value:
        value = value["parts"]
    parts = [_kind_of(part) for part in (value if isinstance(value, list) else [value])]
    if all(kind in ("text", "cache_point") for kind, _ in parts):
        texts = (text_in(_first(part, "text", "content")) for _, part in parts)
        return "\n".join(filter(None, texts))
    return json.dumps(value, ensure_ascii=False, default=str)


def _unwrapped(message: Row) -> Row:
    if "role" in message:
        return message
    if "value" in message and (speaker := plain_name(as_text(message.get("from")))):  # ShareGPT
        role = "assistant" if speaker == "function_call" else _ROLES.get(speaker, speaker)
        return {"role": role, "content": message["value"]}
    if isinstance(path := message.get("id"), list) and isinstance(message.get("kwargs"), dict):
        return {"type": path[-1] if path else None, **message["kwargs"]}  # As LangChain saves it.
    return _inner(message, "message", "data")


def _kind_of(part: Any) -> tuple[str, Row]:
    """Return a part's kind, whether a `type` or its only key names it, and the part's fields."""
    if not isinstance(part, dict):
        return ("text", {"text": part}) if isinstance(part, str) else ("", {"value": part})
    part = _inner(part, "message_content")
    if _PART_AS_TEXT.match(as_text(part.get("content"))) and part.get("type") == "text":
        part = _inner(part, "content")  # OpenLLMetry writes a part that it does not know as JSON.
    if "cachePoint" in part:
        return "cache_point", {}
    if kind := plain_name(as_text(part.get("type"))):
        return "text" if kind.endswith("_text") else kind, part
    for key, inner in part.items():
        if plain_name(key) in _CALLS | _RESULTS and isinstance(inner, dict):
            return plain_name(key), inner
    return ("thinking" if part.get("thought") else "text") if "text" in part else "", part


def _inner(holder: Row, *keys: str) -> Row:
    """Descend through each of these keys that holds an object, in turn."""
    for key in keys:
        if key in holder and isinstance(inner := values.unwrap(holder[key]), dict):
            holder = inner
    return holder


def _first(holder: Row, *keys: str) -> Any:
    return next((holder[key] for key in keys if holder.get(key) is not None), None)


def _call_id(holder: Row) -> str | None:
    keys = ("tool_call_id", "toolCallId", "call_id", "tool_use_id", "toolUseId", "id")
    return as_text(_first(holder, *keys)) or None
