"""One agent's two calls, in the shapes of tools that cannot be run to record a fixture."""

import gzip
import json

from tests.paths import FIXTURES
from whymiss.prefix.cache.rules import Rules
from whymiss.prefix.options import ReplayOptions
from whymiss.prefix.read.log import read_log

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SYSTEM, QUESTION, RESULT, ANSWER = "Be brief.", "Is the pump on?", "running", "It is."
ARGUMENTS = {"part": "pump"}
FUNCTION = {"name": "check", "description": "Look.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
_CALL = {"id": "c", "function": {"name": "check", "arguments": json.dumps(ARGUMENTS)}}
CHAT = [
    {"role": "system", "content": SYSTEM},
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "c", "content": RESULT},
    {"role": "assistant", "content": ANSWER},
]
BLOCKS = [
    CHAT[1],
    {"role": "assistant", "content": [{"type": "tool_use", "name": "check", "input": ARGUMENTS}]},
    {"role": "user", "content": [{"type": "tool_result", "content": RESULT}]},
    {"role": "assistant", "content": [{"type": "text", "text": ANSWER}]},
]
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
    {"type": "function_call", "call_id": "c", **_CALL["function"]},
    {"type": "function_call_output", "call_id": "c", "output": RESULT},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]},
]
EPOCH = 1_772_442_000
STARTS = [EPOCH, EPOCH + 10]
PROMPT_TOKENS, CACHED_TOKENS = [100, 150], [0, 96]


def read(source, tokenizer="bytes", template=TEMPLATE, **options):
    return read_log(
        source, ReplayOptions(rules=Rules(), tokenizer=tokenizer, chat_template=template, **options)
    )


def recorded(name):
    """The rows that a real exporter wrote."""
    with gzip.open(FIXTURES / "exporters" / f"{name}.jsonl.gz") as file:
        return list(map(json.loads, file))


def texts(log):
    """Each request's prompt and output, without the stop token."""
    return [log.text(request, 0, len(request.tokens)).rstrip("\ufffd") for request in log.requests]


def notes(log):
    return " ".join(note.text for note in log.notes)


def iso(seconds):
    return f"2026-03-02T09:00:{seconds - EPOCH:02}Z"


def body(n):
    return {"model": "m", "messages": CHAT[: 2 + 2 * n], "tools": TOOLS}


def completion(n):
    usage = {
        "prompt_tokens": PROMPT_TOKENS[n],
        "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS[n]},
    }
    return {"choices": [{"message": CHAT[2 + 2 * n]}], "usage": usage}


def anthropic_usage(n):
    return {
        "input_tokens": 4,
        "cache_creation_input_tokens": PROMPT_TOKENS[n] - CACHED_TOKENS[n] - 4,
        "cache_read_input_tokens": CACHED_TOKENS[n],
    }


def helicone(n):
    return {
        "request_created_at": iso(STARTS[n]),
        "delay_ms": 2000,
        "request_path": "https://example.com/v1/chat/completions",
        "request_body": body(n),
        "request_properties": {"Helicone-Session-Id": "s"},
        "response_status": 200,
        "response_body": json.dumps(completion(n)),
    }


def responses_chain(n):
    usage = {
        "input_tokens": PROMPT_TOKENS[n],
        "input_tokens_details": {"cached_tokens": CACHED_TOKENS[n]},
    }
    request = {
        "instructions": SYSTEM,
        "tools": [{"type": "function", **FUNCTION}],
        "input": [ITEMS[2 * n]],
        "previous_response_id": "resp-0" if n else None,
    }
    events = [
        {"type": "response.created", "response": {"id": f"resp-{n}", "output": []}},
        {"type": "response.output_item.done", "item": ITEMS[1 + 2 * n]},
        {"type": "response.completed", "response": {"output": [], "usage": usage}},
    ]
    return {
        "started_at": iso(STARTS[n]),
        "latency_sec": 2,
        "conversation_id": "s",
        "request": {"path": "/v1/responses", "body": request},
        "response": {"status": 101, "ws_events": events},
    }


def _step(n):
    times = {"start": STARTS[n], "end": STARTS[n] + 2}
    return {"messages": body(n)["messages"], "response": completion(n), **times}


def _both(export):
    return [export(0), export(1)]


EXPORTS = {
    "helicone": _both(helicone),
    "responses chain": _both(responses_chain),
    "steps": [{"session": "s", "tools": TOOLS, "history": CHAT, "trajectory": _both(_step)}],
    "wrapped twice": [
        {"log": json.dumps({"event": {"data": helicone(n)}}), "stream": "stdout"} for n in (0, 1)
    ],
}


def claude_code():
    """The calls without the system prompt or the tools, and with the first reply in two lines."""
    thought = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}]}
    lines = [{"type": "summary", "summary": "Pumps"}]
    said = [(BLOCKS[0], 0), (thought, 1), (BLOCKS[1], 2), (BLOCKS[2], 10), (BLOCKS[3], 12)]
    for number, (message, second) in enumerate(said):
        if message["role"] == "assistant":
            n = second // 10
            message = message | {"id": f"msg-{n}", "model": "claude-x", "usage": anthropic_usage(n)}
        lines.append(
            {
                "type": message["role"],
                "uuid": f"u{number}",
                "parentUuid": f"u{number - 1}" if number else None,
                "sessionId": "s",
                "timestamp": iso(EPOCH + second),
                "message": message,
            }
        )
    return lines


OTHERS = {
    "claude code": claude_code(),
    "trajectory": [{"task_id": 1, "traj": CHAT}],
    "whole conversation": [{"messages": CHAT, "tools": TOOLS}],
    "text": [{"timestamp": EPOCH, "input": QUESTION, "output": ANSWER}],
    "conversation of hashes": [
        {"id": "a", "block_size": 4, "requests": [{"t": 1.5, "in": 9, "hash_ids": [1, 2]}]}
    ],
}
