"""One agent's two calls to a model, as each of many tools would log them."""

import json

from whymiss.prefix.cache.rules import Rules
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
_PARTS = [
    {"role": "user", "parts": [{"type": "text", "content": QUESTION}]},
    {
        "role": "assistant",
        "parts": [{"type": "tool_call", "name": "check", "arguments": ARGUMENTS}],
    },
    {"role": "tool", "parts": [{"type": "tool_call_response", "response": RESULT}]},
    {"role": "assistant", "parts": [{"type": "text", "content": ANSWER}]},
]
EPOCH = 1_772_442_000
STARTS = [EPOCH, EPOCH + 10]
PROMPT_TOKENS, CACHED_TOKENS = [100, 150], [0, 96]


def read(source, tokenizer="bytes", template=TEMPLATE, **options):
    return read_log(source, Rules(), tokenizer, template, **options)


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


def flattened(value, prefix):
    if not isinstance(value, dict | list):
        return {} if value is None else {prefix: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in flattened(item, f"{prefix}.{key}").items()}


def litellm(n):
    return {
        "call_type": "acompletion",
        "status": "success",
        "startTime": STARTS[n] + 0.0,
        "endTime": STARTS[n] + 2.0,
        "prompt_tokens": PROMPT_TOKENS[n],
        "messages": body(n)["messages"],
        "model_parameters": {"tools": TOOLS},
        "metadata": {"session_id": "s", "url": "https://example.com/page", "status": 404},
        "response": completion(n),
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


def langfuse(n):
    counts = {"input": PROMPT_TOKENS[n] - CACHED_TOKENS[n], "input_cached_tokens": CACHED_TOKENS[n]}
    return {
        "type": "GENERATION",
        "startTime": iso(STARTS[n]),
        "endTime": iso(STARTS[n] + 2),
        "input": json.dumps({"tools": TOOLS, "messages": body(n)["messages"]}),
        "output": CHAT[2 + 2 * n],
        "usageDetails": counts,
    }


def langsmith(n):
    def saved(message):
        kind = {"user": "Human", "assistant": "AI"}.get(message["role"], message["role"].title())
        calls = [{"name": "check", "args": ARGUMENTS}] if "tool_calls" in message else []
        fields = {"content": message["content"] or "", "tool_calls": calls}
        return {
            "lc": 1,
            "type": "constructor",
            "id": ["schema", f"{kind}Message"],
            "kwargs": fields,
        }

    said = saved(CHAT[2 + 2 * n])
    said["kwargs"]["usage_metadata"] = {
        "input_tokens": PROMPT_TOKENS[n],
        "input_token_details": {"cache_read": CACHED_TOKENS[n]},
    }
    return {
        "run_type": "llm",
        "start_time": iso(STARTS[n]).removesuffix("Z"),
        "end_time": iso(STARTS[n] + 2).removesuffix("Z"),
        "inputs": {"messages": [list(map(saved, body(n)["messages"]))]},
        "outputs": {"generations": [[{"text": "", "message": said}]]},
        "extra": {"metadata": {"thread_id": "s"}, "invocation_params": {"tools": TOOLS}},
    }


def openinference(n):
    def wrapped(message):
        calls = [{"tool_call": call} for call in message.get("tool_calls", ())]
        return {"message": message | {"tool_calls": calls}}

    llm = {
        "input_messages": list(map(wrapped, body(n)["messages"])),
        "output_messages": [wrapped(CHAT[2 + 2 * n])],
        "tools": [{"tool": {"json_schema": json.dumps(TOOLS[0])}}],
        "token_count": {
            "prompt": PROMPT_TOKENS[n],
            "prompt_details": {"cache_read": CACHED_TOKENS[n]},
        },
    }
    return {
        "context": {"span_id": f"span-{n}"},
        "start_time": STARTS[n] * 10**6,
        "end_time": (STARTS[n] + 2) * 10**6,
        "attributes": {"openinference.span.kind": "LLM", "session.id": "s"} | flattened(llm, "llm"),
    }


def otlp(n):
    attributes = {
        "gen_ai.conversation.id": "s",
        "gen_ai.system_instructions": json.dumps([{"type": "text", "content": SYSTEM}]),
        "gen_ai.tool.definitions": json.dumps([{"type": "function", **FUNCTION}]),
        "gen_ai.input.messages": json.dumps(_PARTS[: 1 + 2 * n]),
        "gen_ai.output.messages": json.dumps([_PARTS[1 + 2 * n]]),
        "gen_ai.usage.input_tokens": PROMPT_TOKENS[n],
        "gen_ai.usage.cache_read.input_tokens": CACHED_TOKENS[n],
    }
    return {
        "spanId": f"span-{n}",
        "startTimeUnixNano": str(STARTS[n] * 10**9),
        "endTimeUnixNano": str((STARTS[n] + 2) * 10**9),
        "attributes": [
            {"key": key, "value": {"intValue" if value == 0 else "stringValue": str(value)}}
            for key, value in attributes.items()
        ],
    }


def openllmetry(n):
    def flat(message):
        return message | {"tool_calls": [c["function"] for c in message.get("tool_calls", ())]}

    gen_ai = {
        "prompt": list(map(flat, body(n)["messages"])),
        "completion": [flat(CHAT[2 + 2 * n])],
        "usage": {"prompt_tokens": PROMPT_TOKENS[n], "cache_read_input_tokens": CACHED_TOKENS[n]},
    }
    function = FUNCTION | {"parameters": json.dumps(FUNCTION["parameters"])}
    return {
        "startTime": [STARTS[n], 0],
        "endTime": [STARTS[n] + 2, 0],
        "attributes": flattened(gen_ai, "gen_ai")
        | flattened([function], "llm.request.functions")
        | {"traceloop.association.properties.session_id": "s"},
    }


def anthropic_stream(n):
    [block] = BLOCKS[1 + 2 * n]["content"]
    deltas = [{"partial_json": '{"part": '}, {"partial_json": '"pump"}'}]
    events = [
        {"type": "message_start", "message": {"role": "assistant", "usage": anthropic_usage(n)}},
        {"type": "content_block_start", "content_block": block | {"input": {}, "text": ""}},
        *({"delta": delta} for delta in ([{"text": ANSWER}] if n else deltas)),
        {"type": "message_delta", "delta": {}, "usage": {"input_tokens": 0, "output_tokens": 5}},
    ]
    tool = {"name": "check", "description": "Look.", "input_schema": FUNCTION["parameters"]}
    request = {"system": SYSTEM, "tools": [tool], "messages": BLOCKS[: 1 + 2 * n]}
    return {
        "ts": STARTS[n] * 1000,
        "elapsed": "2s",
        "request": {"headers": {"x-session-id": "s"}, "body": json.dumps(request)},
        "response": {"body": "".join(f"event: e\ndata: {json.dumps(e)}\n\n" for e in events)},
    }


def responses_chain(n):
    usage = {
        "input_tokens": PROMPT_TOKENS[n],
        "input_tokens_details": {"cached_tokens": CACHED_TOKENS[n]},
    }
    request = {
        "instructions": SYSTEM,
        "tools": [{"type": "function", **FUNCTION}, {"type": "web_search"}],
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


def gemini(n):
    turns = [
        {"role": "user", "parts": [{"text": QUESTION}]},
        {"role": "model", "parts": [{"functionCall": {"name": "check", "args": ARGUMENTS}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "check", "response": RESULT}}]},
        {"role": "model", "parts": [{"text": ANSWER}]},
    ]
    usage = {"promptTokenCount": PROMPT_TOKENS[n], "cachedContentTokenCount": CACHED_TOKENS[n]}
    return {
        "time": f"Mon, 02 Mar 2026 09:00:{10 * n:02} GMT",
        "duration_us": 2_000_000,
        "sessionId": "s",
        "request": {
            "systemInstruction": {"parts": [{"text": SYSTEM}]},
            "tools": [{"functionDeclarations": [FUNCTION]}],
            "contents": turns[: 1 + 2 * n],
        },
        "response": {"candidates": [{"content": turns[1 + 2 * n]}], "usageMetadata": usage},
    }


def _step(n):
    times = {"start": STARTS[n], "end": STARTS[n] + 2}
    return {"messages": body(n)["messages"], "response": completion(n), **times}


def _both(export):
    return [export(0), export(1)]


_AROUND = {"type": "SPAN", "input": CHAT[:2], "output": ANSWER}
EXPORTS = {
    **{
        export.__name__: _both(export)
        for export in (litellm, helicone, langsmith, openinference, openllmetry, gemini)
    },
    "anthropic stream": _both(anthropic_stream),
    "responses chain": _both(responses_chain),
    "langfuse": [
        {"sessionId": "s", "input": QUESTION, "observations": [_AROUND, *_both(langfuse)]}
    ],
    "otlp": [{"resourceSpans": [{"scopeSpans": [{"spans": [{"name": "db"}, *_both(otlp)]}]}]}],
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
