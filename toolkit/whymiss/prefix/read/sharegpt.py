"""ShareGPT conversations. Each turn of the assistant is the reply to a request."""

from typing import Any

import msgspec

from whymiss import files
from whymiss.errors import WhymissError
from whymiss.prefix.read import exchanges, openai
from whymiss.prefix.read.reading import Labels, Reading, Row, shaped
from whymiss.prefix.read.replies import Reply
from whymiss.prefix.requests.model import Chat

MAX_TURNS = 2_000
"""Each request repeats all turns before it, so the work grows with the square of this."""

_ROLES = {
    "human": "user",
    "user": "user",
    "system": "system",
    "observation": "tool",
    "tool": "tool",
} | dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "function_call"), "assistant")


class _Turn(msgspec.Struct):
    speaker: str = msgspec.field(name="from")
    value: str | None = None


class _Conversation(Labels):
    conversations: list[_Turn]
    system: str | None = None
    tools: str | list[dict[str, Any]] | None = None


def read_conversation(row: Row, reading: Reading) -> None:
    fields = shaped(row, _Conversation)
    if not fields.conversations:
        return
    if len(fields.conversations) > MAX_TURNS:
        raise WhymissError(f"the conversation has more than the limit of {MAX_TURNS:,} turns.")
    chat = _whole_chat(fields)
    name = len(reading.log.requests) if fields.id is None else fields.id
    messages, requests = chat.messages, []
    for index, last in enumerate(messages):
        answer = messages[index + 1] if index + 1 < len(messages) else None
        if last.role in ("user", "tool") and (answer is None or answer.role == "assistant"):
            asked = Chat(messages[: index + 1], chat.tools, chat.options)
            reply = Reply(text="".join(answer.parts) if answer else "")
            requests.append(exchanges.chat_request(asked, reply, reading))
    for turn, request in enumerate(requests, 1):
        reading.add(request, msgspec.structs.replace(fields, id=f"{name}/{turn}", session_id=name))
        reading.remark(
            "ShareGPT has no times, so its {} are replayed one whole conversation after another. "
            "In a small pool, interleaved traffic hits less."
        )


def _whole_chat(fields: _Conversation) -> Chat:
    named = [("system", "system", fields.system)] if fields.system else []
    for index, turn in enumerate(fields.conversations):
        if (role := _ROLES.get(turn.speaker.lower())) is None:
            raise WhymissError(f"conversations[{index}] is from {turn.speaker!r}, an unknown role.")
        named.append((f"conversations[{index}].value", role, turn.value or ""))
    tools = fields.tools or None
    if isinstance(tools, str):
        tools = shaped(files.parse_json(tools, "tools"), list[dict[str, Any]])
    chat = openai.chat_of(
        {
            "messages": [{"role": role, "content": text} for _, role, text in named],
            "tools": tools and [{"function": tool.get("function", tool)} for tool in tools],
        }
    )
    for (field, _, _), message in zip(named, chat.messages, strict=True):
        message.field = field
    return chat
