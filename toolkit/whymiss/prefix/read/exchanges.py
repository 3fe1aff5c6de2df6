"""HTTP traffic: chat and completions bodies, bare or wrapped, and calls that change the server."""

from itertools import groupby
from typing import Annotated, Any

import msgspec

from whymiss import files
from whymiss.errors import WhymissError
from whymiss.findings import NoteKind
from whymiss.prefix.read import anthropic, openai, replies
from whymiss.prefix.read.reading import Labels, Reading, Row, shaped
from whymiss.prefix.read.replies import Reply
from whymiss.prefix.requests import chat as chats
from whymiss.prefix.requests.model import Chat, Media, Request, pack
from whymiss.prefix.requests.tokenizers import STOP_ID


class _Exchange(msgspec.Struct):
    request: dict[str, Any] | str | None = None
    request_json: dict[str, Any] | str | None = None
    body: dict[str, Any] | str | None = None
    response: Any = None
    response_json: Any = None
    path: str | None = None
    url: str | None = None
    status: int | str | None = None
    status_code: int | None = None


class _Options(Labels):
    prompt: Any = None
    add_special_tokens: bool = True
    n: Annotated[int, msgspec.Meta(ge=1)] | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None


class _LoadBody(msgspec.Struct):
    lora_name: str
    lora_path: str
    load_inplace: bool = False


def read_body(row: Row, reading: Reading) -> None:
    _add(row, row.get("response"), reading)


def read_exchange(row: Row, reading: Reading) -> None:
    exchange = shaped(row, _Exchange)
    body = exchange.request or exchange.request_json or exchange.body or {}
    if isinstance(body, str):
        body = shaped(files.parse_json(body, "request"), Row)
    if isinstance(body.get("body"), dict):
        return read_exchange(row | body | {"request": body["body"]}, reading)
    response, status = _unwrapped(exchange.response or exchange.response_json)
    status = str(exchange.status_code or exchange.status or status)
    path = (exchange.path or exchange.url or "").partition("?")[0].rstrip("/")
    if row.get("custom_id") is not None:
        reading.batch_inputs[str(row["custom_id"])] = None
    if status.startswith(("4", "5")) or replies.failed(response):
        reading.remark("Left out {} that the server refused.")
    elif path.endswith("/reset_prefix_cache"):
        if response != {"success": False}:
            reading.log.resets.add(len(reading.log.requests))
    elif path.endswith("/load_lora_adapter"):
        reading.adapters.load(*msgspec.structs.astuple(shaped(body, _LoadBody)))
    elif path.endswith(("/completions", "/messages")) or not path:
        # The wrapper's labels, such as custom_id, go with the body.
        labels = {key: row[key] for key in Labels.__struct_fields__ if row.get(key) is not None}
        if "custom_id" in labels:
            reading.batch_inputs[str(row["custom_id"])] = len(reading.log.requests), body
        _add(body | labels, response, reading)
    elif not path.endswith("/unload_lora_adapter"):
        reading.remark("Left out {} to other endpoints, such as embeddings.")
    return None


def read_batch_output(row: Row, reading: Reading) -> None:
    if str(row["custom_id"]) not in reading.batch_inputs:
        raise WhymissError(
            "is a batch's output, with no input before it. Pass both files: [input, output]."
        )
    response, _ = _unwrapped(row.get("response"))
    if not (given := reading.batch_inputs[str(row["custom_id"])]) or replies.failed(response):
        return
    start, body = given
    answered = _requests(body, shaped(body, _Options), response, reading)
    for request, complete in zip(reading.log.requests[start:], answered, strict=False):
        for name in ("tokens", "prompt_length", "output_length", "media", "observed"):
            setattr(request, name, getattr(complete, name))


def chat_request(chat: Chat, reply: Reply, reading: Reading) -> Request:
    identifiers = chats.media_in(chat)
    if reply.prompt_ids:
        prompt, media = reply.prompt_ids, _locate(identifiers, reply.prompt_ids)
    else:
        prompt, media = chats.encode(chat, reading.tokenizer, reply.prompt_length)
    if identifiers:
        reading.remark(
            "Images and other media in {} are told apart by their address. Without token ids or "
            f"usage from the server, each is assumed to take {chats.ASSUMED_MEDIA_TOKENS} tokens."
        )
    request = _request(prompt, reply, chat, reading)
    request.media = media
    return request


def _add(body: Row, response: Any, reading: Reading) -> None:
    # Client-side logs keep vLLM's own arguments where OpenAI's client takes them.
    if isinstance(extra := body.get("extra_body"), dict):
        body = body | extra
    options = shaped(body, _Options)
    if body.get("chat_template"):
        reading.remark("Ignored the chat_template in the body of {}, as vLLM does by default.")
    for request in _requests(body, options, response, reading):
        request.reads_cache = options.prompt_logprobs is None
        reading.add(request, options)


def _requests(body: Row, options: _Options, response: Any, reading: Reading) -> list[Request]:
    answers = replies.read(response)
    if body.get("messages") is not None:
        style = anthropic if anthropic.recognises(body) else openai
        chat = style.chat_of(body, reading.release.strips_billing_header)
        requests = [chat_request(chat, answers[0], reading)]
    else:
        prompts = _prompts(body.get("prompt_token_ids") or options.prompt)
        if len(prompts) > 1:
            answers[0].cached_tokens = answers[0].prompt_length = None
        requests = [
            _completion(prompt, answers[index * (options.n or 1)], options, reading)
            for index, prompt in enumerate(prompts)
        ]
    return [_truncated(request, options) for request in requests]


def _prompts(prompt: Any) -> list[Any]:
    if prompt is None:
        raise WhymissError("the request has neither messages nor a prompt.")
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return list(prompt) if several else [prompt]


def _completion(prompt: Any, reply: Reply, options: _Options, reading: Reading) -> Request:
    if isinstance(prompt, str) and not reply.prompt_ids:
        prompt = reading.tokenizer.encode(prompt, options.add_special_tokens)
    return _request(reply.prompt_ids or prompt, reply, None, reading)


def _request(prompt: list[int], reply: Reply, chat: Chat | None, reading: Reading) -> Request:
    output, tokenizer = reply.output_ids, reading.log.tokenizer
    if not output and tokenizer and (reply.text or reply.reasoning or reply.calls):
        text = chats.reply_text(chat, reply.message(), tokenizer) if chat else reply.text
        output = tokenizer.encode(text) + ([] if reply.cut_short else [STOP_ID])
    elif not output:
        reading.remark(
            "The log has no reply for {}. A server caches replies too, so later turns of a "
            "conversation hit more there than here.",
            NoteKind.NO_REPLIES,
        )
    tokens = pack(prompt, "prompt") + pack(output, "token_ids")
    if reply.prompt_length not in (None, len(prompt)):
        reading.remark(
            "The server counted another number of prompt tokens for {}. "
            "Check the tokenizer and the chat template."
        )
    return Request(
        "",
        tokens,
        len(prompt),
        len(output),
        observed=reply.cached_tokens,
        chat=chat,
        prompt_field="prompt",
    )


def _truncated(request: Request, options: _Options) -> Request:
    keep, length = options.truncate_prompt_tokens or 0, request.prompt_length
    if 0 < keep < length and not request.media:
        start = 0 if options.truncation_side == "right" else length - keep
        request.tokens = request.ids(start, start + keep).tobytes() + request.ids(length).tobytes()
        request.prompt_length = keep
    return request


def _locate(identifiers: list[str], prompt: list[int]) -> tuple[Media, ...]:
    """Where each item is in the server's ids, which show it as a long run of one placeholder."""
    if not identifiers:
        return ()
    runs, offset = [], 0
    for _, run in groupby(prompt):
        runs.append((offset, length := len(list(run))))
        offset += length
    longest = sorted(sorted(runs, key=lambda run: -run[1])[: len(identifiers)])
    return tuple(Media(name, *run) for name, run in zip(identifiers, longest, strict=False))


def _unwrapped(response: Any) -> tuple[Any, object]:
    """The response inside a batch's, and its status."""
    if isinstance(response, dict) and "body" in response:
        return response["body"], response.get("status_code")
    return response, None
