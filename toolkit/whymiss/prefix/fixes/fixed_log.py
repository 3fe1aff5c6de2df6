"""Writes a log as rows, each with a body that can be sent again and what is known about it.

A body keeps its API's form, settings and media. A request with `previous_response_id` gets the
whole history in its `input`, and a list of prompts becomes a request for each. A tracer's copy or a
transcript becomes an OpenAI chat with no settings, and a chat that a fix turned into ids becomes a
completions body. Reasoning that a fix puts back has no signature, which a hosted API may require.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from whymiss.prefix.fixes.editing import BodyReader, as_logged, base_models, body_of, without_none
from whymiss.prefix.read.calls import Answer, ApiCall, Labels, Reply
from whymiss.prefix.read.schemas.scan import fact_named
from whymiss.prefix.read.values import BAD_INPUT, Row
from whymiss.prefix.requests import tokenizers
from whymiss.prefix.requests.model import Log, Request
from whymiss.prefix.requests.packing import ID_BYTES, pack, unpack

_CHAT_PATH = "/v1/chat/completions"
_PATHS = {"anthropic": "/v1/messages", "responses": "/v1/responses"}


def log_rows(log: Log) -> Iterator[Row]:
    """Yield the log as rows of JSON Lines, which read back as the same tokens in the same order."""
    tokenizer = log.tokenizer
    is_built_in = isinstance(tokenizer, tuple(tokenizers.BUILT_IN.values()))
    settings = {
        "tokenizer": tokenizer.name if tokenizer and is_built_in and not log.is_estimate else None,
        "block_size": log.block_size,
        "release": log.release,
    }
    reader, model = BodyReader(log), next(iter(base_models(log)), None)
    yield {"op": "settings", "order": "file", **without_none(settings)}
    for index in range(len(log.requests) + 1):
        if index in log.resets:
            yield {"op": "reset"}
        if index < len(log.requests):
            request = log.requests[index]
            yield _labels_of(request, model) | _content_of(request, log, reader)


def _labels_of(request: Request, usual_model: str | None) -> Row:
    labels = {
        "id": request.id,
        "model": None if request.adapter else request.base_model or usual_model,
        "start_time": request.start,
        "end_time": request.end,
        "session_id": request.session,
        "replica": request.replica,
        "base_model": request.base_model,
        "cache_salt": request.salt,
        "prompt_adapter_id": request.prompt_adapter_id,
        "weights_version": request.weights_version,
    }
    if adapter := request.adapter:
        labels |= {"lora_name": adapter.name, "lora_int_id": adapter.id, "lora_path": adapter.path}
        labels["lora_reloads"] = adapter.reloads or None
    counts = {"prompt_tokens": request.observed_prompt, "cached_tokens": request.observed}
    counts["cache_write_tokens"] = request.observed_written
    return without_none({**labels, "usage": without_none(counts) or None})


def _content_of(request: Request, log: Log, reader: BodyReader) -> Row:
    if log.hash_only:
        lengths = {"block_size": log.tokens_per_id, "input_length": request.prompt_length}
        if request.unseen_output:
            lengths["output_length"] = request.unseen_output
        return {**lengths, "hash_ids": unpack(request.tokens)}
    if request.logged_length is not None:  # Its tokens are stand-ins, which no server would take.
        if not request.body:
            return _unlogged(request)
        return {"request": _as_sent(request.body, request), "prompt_is_cut": True}
    request = replace(request, tokens=request.ids().tobytes())
    body, cut = body_of(request, log), request.prompt_length * ID_BYTES
    prompt, output = request.tokens[:cut], request.tokens[cut:]
    media = {"mm": [item._asdict() for item in request.media]} if request.media else {}
    if "prompt_token_ids" in body and request.body is None:
        return body | ({"output_token_ids": unpack(output)} if output else {}) | media
    if "prompt_token_ids" in body:
        body["prompt"] = body.pop("prompt_token_ids")
    api = reader.api_of(request)
    if api == "responses" and isinstance(body["input"], list):
        body["input"] = [each for item in body["input"] for each in _as_items(item)]
    choice: Row = {"message": as_logged(request.reply)} if request.reply and output else {}
    if request.reply and not output.endswith(pack([tokenizers.STOP_ID])):
        choice["finish_reason"] = "length"
    response: Row = {"choices": [choice]}
    has_text = bool(request.chat or request.text)
    made = _remade(request, body, reader) if log.tokenizer and has_text else b""
    if has_text and (request.media or not made.startswith(prompt)):
        response["prompt_token_ids"] = unpack(prompt)
    if output and (made != request.tokens or request.media):
        choice["token_ids"] = unpack(output)
    path = {"path": _PATHS[api]} if api in _PATHS else {}
    return {**path, "request": _as_sent(body, request), "response": response, **media}


def _unlogged(request: Request) -> Row:
    """Make a row that reads back as a call whose prompt was not logged."""
    counts = {"prompt_tokens": request.prompt_length, "cached_tokens": request.observed}
    return {"usage": counts | {"cache_write_tokens": request.observed_written}, "path": _CHAT_PATH}


def _as_items(item: Any) -> Iterator[Any]:
    """Yield the Responses API's form of a reply that stood behind a `previous_response_id`."""
    if not isinstance(item, dict) or not (item.get("tool_calls") or item.get("reasoning")):
        yield item
        return
    if item.get("reasoning"):
        content = [{"type": "reasoning_text", "text": item["reasoning"]}]
        yield {"type": "reasoning", "summary": [], "content": content}
    if item.get("content"):
        yield {"role": "assistant", "content": item["content"]}
    for call in item.get("tool_calls") or ():
        yield {"type": "function_call", "call_id": call.get("id"), **call["function"]}


def _as_sent(body: Row, request: Request) -> Row:
    """Drop from a body what a log put beside it of the answer, and restore its extra_body."""
    sent = {key: value for key, value in body.items() if fact_named(key) not in ("usage", "reply")}
    if isinstance(extra := (request.body or {}).get("extra_body"), dict):
        sent["extra_body"] = {key: sent.pop(key) for key in extra if key in sent}
    return {key: value for key, value in sent.items() if request.body or key != "lora_name"}


def _remade(request: Request, body: Row, reader: BodyReader) -> bytes:
    """Tokenize a row's text alone. Return nothing if that gives a prompt of another length."""
    reply = Reply(cut_short=not request.tokens.endswith(pack([tokenizers.STOP_ID])))
    if request.reply and request.output_length:
        said = as_logged(request.reply)
        reply.text, reply.reasoning = "".join(request.reply.parts), said.get("reasoning", "")
        reply.calls = dict(enumerate(said.get("tool_calls", ())))
    api_call = ApiCall(reader.api_of(request), body, Labels(), Answer({0: reply}))
    with suppress(*BAD_INPUT):
        made = reader.requests_like(request, api_call)[0]
        if made.prompt_length == request.prompt_length:
            return made.tokens
    return b""
