"""ShareGPT's conversations, as chat bodies."""

from typing import Any

import msgspec

from whymiss import files
from whymiss.errors import WhymissError
from whymiss.prefix.read.values import Row, shaped

_ROLES = {
    "human": "user",
    "user": "user",
    "system": "system",
    "observation": "tool",
    "tool": "tool",
} | dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "function_call"), "assistant")


class _Utterance(msgspec.Struct):
    speaker: str = msgspec.field(name="from")
    value: str | None = None


class _Conversation(msgspec.Struct):
    conversations: list[_Utterance]
    system: str | None = None
    tools: str | list[dict[str, Any]] | None = None


def body_of(row: Row) -> tuple[Row, list[str]]:
    """The whole conversation, and where the row holds each of its messages."""
    fields = shaped(row, _Conversation)
    named = [("system", "system", fields.system)] if fields.system else []
    for index, turn in enumerate(fields.conversations):
        if (role := _ROLES.get(turn.speaker.lower())) is None:
            raise WhymissError(f"conversations[{index}] is from {turn.speaker!r}, an unknown role.")
        named.append((f"conversations[{index}].value", role, turn.value or ""))
    tools = fields.tools or None
    if isinstance(tools, str):
        tools = shaped(files.parse_json(tools, "tools"), list[dict[str, Any]])
    body = {
        "messages": [{"role": role, "content": text} for _, role, text in named],
        "tools": tools and [{"function": tool.get("function", tool)} for tool in tools],
    }
    return body, [field for field, _, _ in named]
