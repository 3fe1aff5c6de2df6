"""Answer a call as each provider does: with a JSON object, or with a list of a stream's events."""

import json
import time

from tests.exporters.traffic import TOOL

OPENAI_CALL_ID, ANTHROPIC_CALL_ID, BEDROCK_CALL_ID = "call_01", "toolu_01", "tooluse_01"


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def uncached(call):
    return call.prompt_tokens - call.cached_tokens - call.written_tokens


def openai_details(call):
    return {"cached_tokens": call.cached_tokens, "cache_write_tokens": call.written_tokens}


def openai_message(message):
    if message.arguments:
        function = {"name": TOOL["name"], "arguments": json.dumps(message.arguments)}
        calls = [{"id": OPENAI_CALL_ID, "type": "function", "function": function}]
        return {"role": "assistant", "content": None, "tool_calls": calls}
    answers = {"tool_call_id": OPENAI_CALL_ID} if message.role == "tool" else {}
    return {"role": message.role, "content": message.text, **answers}


def openai_chat(number, call, body):
    head = {"id": f"chatcmpl-{number:04}", "created": int(time.time()), "model": body["model"]}
    head["service_tier"] = "default"
    message = openai_message(call.reply)
    finish = "tool_calls" if call.reply.arguments else "stop"
    usage = {
        "prompt_tokens": call.prompt_tokens,
        "completion_tokens": call.output_tokens,
        "total_tokens": call.prompt_tokens + call.output_tokens,
        "prompt_tokens_details": {**openai_details(call), "audio_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 0, "audio_tokens": 0},
    }
    if not body.get("stream"):
        choice = {"index": 0, "message": {**message, "refusal": None}, "finish_reason": finish}
        return {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
    if call.reply.arguments:
        opening = {"index": 0, **message["tool_calls"][0]}
        pieces = halves(opening["function"]["arguments"])
        opening["function"]["arguments"] = ""
        deltas = [{**message, "tool_calls": [opening]}]
        deltas += [{"tool_calls": [{"index": 0, "function": {"arguments": p}}]} for p in pieces]
    else:
        deltas = [{**message, "content": ""}, *({"content": p} for p in halves(call.reply.text))]
    choices = [{"index": 0, "delta": d, "finish_reason": None if d else finish} for d in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": finish})
    head["object"] = "chat.completion.chunk"
    if not body.get("stream_options", {}).get("include_usage"):
        return [*({**head, "choices": [choice]} for choice in choices), "[DONE]"]
    chunks = [{**head, "choices": [choice], "usage": None} for choice in choices]
    return [*chunks, {**head, "choices": [], "usage": usage}, "[DONE]"]


def responses_item(message):
    if message.arguments:
        function = {"name": TOOL["name"], "arguments": json.dumps(message.arguments)}
        return {"type": "function_call", "call_id": OPENAI_CALL_ID, **function}
    if message.role == "tool":
        return {"type": "function_call_output", "call_id": OPENAI_CALL_ID, "output": message.text}
    return {"role": message.role, "content": message.text}


def openai_responses(number, call, body):
    if call.reply.arguments:
        item = {"id": f"fc_{number:04}", **responses_item(call.reply)}
    else:
        content = [{"type": "output_text", "text": call.reply.text, "annotations": []}]
        item = {"id": f"msg_{number:04}", "type": "message", "role": "assistant"}
        item["content"] = content
    return {
        "id": f"resp_{number:04}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "completed",
        "error": None,
        **{key: body.get(key) for key in ("model", "instructions", "max_output_tokens", "tools")},
        "output": [{**item, "status": "completed"}],
        "parallel_tool_calls": True,
        "previous_response_id": None,
        "service_tier": "default",
        "tool_choice": "auto",
        "usage": {
            "input_tokens": call.prompt_tokens,
            "input_tokens_details": openai_details(call),
            "output_tokens": call.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": call.prompt_tokens + call.output_tokens,
        },
    }


def anthropic_block(message):
    if message.arguments:
        use = {"id": ANTHROPIC_CALL_ID, "name": TOOL["name"], "input": message.arguments}
        return {"type": "tool_use", **use}
    if message.role == "tool":
        return {"type": "tool_result", "tool_use_id": ANTHROPIC_CALL_ID, "content": message.text}
    return {"type": "text", "text": message.text}


def anthropic(number, call, body):
    block = anthropic_block(call.reply)
    stop = {"stop_reason": "tool_use" if call.reply.arguments else "end_turn"}
    stop["stop_sequence"] = None
    counts = {
        "input_tokens": uncached(call),
        "cache_creation_input_tokens": call.written_tokens,
        "cache_read_input_tokens": call.cached_tokens,
        "output_tokens": call.output_tokens,
    }
    tiers = {"ephemeral_5m_input_tokens": call.written_tokens, "ephemeral_1h_input_tokens": 0}
    usage = {**counts, "cache_creation": tiers, "service_tier": "standard"}
    head = {"id": f"msg_{number:04}", "type": "message", "role": "assistant"}
    head["model"] = body["model"]
    if not body.get("stream"):
        return {**head, "content": [block], **stop, "usage": usage}
    if call.reply.arguments:
        pieces, block["input"] = halves(json.dumps(call.reply.arguments)), {}
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
    else:
        pieces, block["text"] = halves(call.reply.text), ""
        deltas = [{"type": "text_delta", "text": piece} for piece in pieces]
    start = {**head, "content": [], **dict.fromkeys(stop), "usage": {**usage, "output_tokens": 1}}
    return [
        {"type": "message_start", "message": start},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "ping"},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": counts},
        {"type": "message_stop"},
    ]


def gemini_content(message):
    if message.arguments:
        part = {"functionCall": {"name": TOOL["name"], "args": message.arguments}}
    elif message.role == "tool":
        part = {"functionResponse": {"name": TOOL["name"], "response": {"output": message.text}}}
    else:
        part = {"text": message.text}
    return {"parts": [part], "role": "model" if message.role == "assistant" else "user"}


def gemini(number, call, model):
    usage = {
        "promptTokenCount": call.prompt_tokens,
        "candidatesTokenCount": call.output_tokens,
        "totalTokenCount": call.prompt_tokens + call.output_tokens,
        "promptTokensDetails": [{"modality": "TEXT", "tokenCount": call.prompt_tokens}],
    }
    if call.cached_tokens:
        usage["cachedContentTokenCount"] = call.cached_tokens
        usage["cacheTokensDetails"] = [{"modality": "TEXT", "tokenCount": call.cached_tokens}]
    return {
        "candidates": [{"content": gemini_content(call.reply), "finishReason": "STOP", "index": 0}],
        "usageMetadata": usage,
        "modelVersion": model,
        "responseId": f"response-{number:04}",
    }


def bedrock_message(message):
    if message.arguments:
        use = {"toolUseId": BEDROCK_CALL_ID, "name": TOOL["name"], "input": message.arguments}
        block = {"toolUse": use}
    elif message.role == "tool":
        block = {"toolResult": {"toolUseId": BEDROCK_CALL_ID, "content": [{"text": message.text}]}}
    else:
        block = {"text": message.text}
    return {"role": "assistant" if message.role == "assistant" else "user", "content": [block]}


def bedrock(call):
    return {
        "metrics": {"latencyMs": 20},
        "output": {"message": bedrock_message(call.reply)},
        "stopReason": "tool_use" if call.reply.arguments else "end_turn",
        "usage": {
            "inputTokens": uncached(call),
            "cacheReadInputTokens": call.cached_tokens,
            "cacheWriteInputTokens": call.written_tokens,
            "outputTokens": call.output_tokens,
            "totalTokens": call.prompt_tokens + call.output_tokens,
        },
    }


def answer(path, number, call, body):
    """Return the address that the real provider has for this path, and its answer."""
    if path.endswith("/chat/completions"):
        return "https://api.openai.com", openai_chat(number, call, body)
    if path.endswith("/responses"):
        return "https://api.openai.com", openai_responses(number, call, body)
    if path.endswith("/messages"):
        return "https://api.anthropic.com", anthropic(number, call, body)
    if path.endswith(":generateContent"):
        model = path.split("/")[-1].split(":")[0]
        return "https://generativelanguage.googleapis.com", gemini(number, call, model)
    if path.endswith("/converse"):
        return "https://bedrock-runtime.us-east-1.amazonaws.com", bedrock(call)
    raise ValueError(f"No provider has the path {path}")
