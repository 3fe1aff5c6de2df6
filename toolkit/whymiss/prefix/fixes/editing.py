"""Edits a log's requests as a client could, and tokenizes them again."""

import copy
import dataclasses
import json
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any

from msgspec.structs import replace

from whymiss import prose
from whymiss.errors import WhymissError
from whymiss.prefix.read.calls import Answer, Api, ApiCall, Labels
from whymiss.prefix.read.log import with_location
from whymiss.prefix.read.preprocess import anthropic, openai
from whymiss.prefix.read.preprocess.builder import RequestBuilder
from whymiss.prefix.read.schemas.bodies import BodyExtractor
from whymiss.prefix.read.schemas.scan import FieldScan
from whymiss.prefix.read.values import (
    BAD_INPUT,
    InternStore,
    Remarks,
    Row,
    as_text,
    convert,
    objects,
)
from whymiss.prefix.requests import chat as chats
from whymiss.prefix.requests import tokenizers
from whymiss.prefix.requests.model import Adapter, Chat, Log, Media, Message, Request
from whymiss.prefix.requests.packing import ID_BYTES, pack
from whymiss.prefix.requests.sharing import with_shared_tokens

UNOBSERVED: Row = {"observed": None, "observed_prompt": None, "observed_written": None}
_IDENTITY = ("model", "lora_name", "lora_path", "lora_int_id", "lora_request", "adapter")
_BODY_OPTIONS = ("add_generation_prompt", "continue_final_message")


def with_chat(request: Request, chat: Chat, log: Log) -> Request:
    """Give a request another chat, rendered and tokenized again. Its output stays."""
    prompt, media = _packed(chat, _tokenizer_of(log), request.media)
    return replace(_with_prompt(request, prompt), chat=chat, media=media, text=None)


def with_text(request: Request, text: str, log: Log) -> Request:
    """Give a request another text for its prompt. Its output stays."""
    tokenizer = _tokenizer_of(log)
    prompt = tokenizer.packed(text, _has_special_tokens(request, tokenizer))
    return replace(_with_prompt(request, prompt), chat=None, media=(), text=text)


def edited(log: Log, function: Callable[[Row], Row | None]) -> Log:
    """Return the log with `function` applied to a copy of each request's body."""
    if log.hash_only:
        raise WhymissError("A hash-only trace has no bodies to edit.")
    editor = _Editor(log)
    requests = with_shared_tokens(editor.apply(function, request) for request in log.requests)
    bases = {request.base_model or editor.usual_base for request in requests}
    for request in requests:
        request.base_model = (request.base_model or editor.usual_base) if len(bases) > 1 else None
    return dataclasses.replace(log, requests=requests, resets={*log.resets}, notes=[*log.notes])


class BodyReader:
    """Reads an edited body with the same API and release rules as the request's original one."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._builders = [RequestBuilder(log, strips, Remarks()) for strips in (True, False)]

    def api_of(self, request: Request) -> Api:
        return self._builder_and_api(request)[1]

    def chat_like(self, request: Request, body: Row) -> Chat:
        builder, api = self._builder_and_api(request)
        return builder.converter.convert_chat(api, body, self._log.tokenizer)

    def requests_like(self, request: Request, api_call: ApiCall) -> list[Request]:
        builder, api = self._builder_and_api(request)
        if api_call.api == "chat" and api == "anthropic":
            api_call.api = api
        return builder.build(api_call)

    def _builder_and_api(self, request: Request) -> tuple[RequestBuilder, Api]:
        body, chat, tokenizer = request.body, request.chat, self._log.tokenizer
        if chat is None or body is None:
            return self._builders[0], "chat" if chat else "completions"
        apis: list[Api] = ["chat", "anthropic"] if "messages" in body else ["responses"]
        has_own_blocks = any(map(anthropic.is_anthropic_message, objects(body.get("messages"))))
        if "messages" in body and (has_own_blocks or anthropic.is_anthropic_body(body)):
            apis = ["anthropic"]
        for api, builder in product(apis, self._builders):
            with suppress(*BAD_INPUT):
                if chat_content(
                    builder.converter.convert_chat(api, body, tokenizer)
                ) == chat_content(chat):
                    return builder, api
        return self._builders[0], apis[0]


class _Editor:
    def __init__(self, log: Log) -> None:
        self._log, self._bodies, self._reader = log, BodyExtractor(InternStore()), BodyReader(log)
        self._adapters = {each.adapter.name: each.adapter for each in log.requests if each.adapter}
        self._has_adapters, self._bases = bool(self._adapters), base_models(log)
        self.usual_base = next(iter(self._bases), "base")

    def apply(self, function: Callable[[Row], Row | None], request: Request) -> Request:
        before = body_of(request, self._log)
        given = copy.deepcopy(before)
        place = f"request {prose.shorten(request.id, 60)}"
        try:
            returned = function(given)
        except Exception as error:
            raise WhymissError(f"{place}: the function raised {error!r}.") from error
        after = given if returned is None else returned
        if not isinstance(after, dict):
            raise WhymissError(f"{place}: the function gave a {type(after).__name__}, not a body.")
        request = replace(request, **UNOBSERVED)
        try:
            if _is_same(before, after):
                return request
            return self._relabelled(self._rebuilt(request, before, after), before, after)
        except BAD_INPUT as error:
            raise with_location(error, place, None) from error.__cause__

    def _rebuilt(self, request: Request, before: Row, after: Row) -> Request:
        if "prompt_token_ids" in after and after.keys().isdisjoint(("messages", "prompt", "input")):
            prompt = pack(after["prompt_token_ids"], "prompt_token_ids")
            if not prompt:
                raise WhymissError("the prompt is empty.")
            body = request.body and {k: v for k, v in after.items() if k != "prompt_token_ids"}
            media, reads_cache = _moved_media(request, prompt), after.get("prompt_logprobs") is None
            request = replace(_with_prompt(request, prompt), chat=None, text=None, body=body)
            return replace(request, media=media, reads_cache=reads_cache)
        if (found := FieldScan(after).prompt()) is None:
            raise WhymissError("the edited body has neither messages nor a prompt.")
        api, body, *_ = self._bodies.extract(found, {}, "/responses")
        api_call = ApiCall(api, body, Labels(), Answer())
        if _is_same(_prompt_part(before), _prompt_part(after)):
            return replace(request, body=request.body and api_call.body)
        _tokenizer_of(self._log)
        built, *others = self._reader.requests_like(request, api_call)
        if others:
            raise WhymissError("the function gave several prompts for one.")
        if built.chat == request.chat and built.text == request.text and request.media:
            built.tokens, built.media = request.tokens, request.media
            built.prompt_length = request.prompt_length
        elif built.chat and built.media and request.media:
            built.tokens, built.media = _packed(built.chat, _tokenizer_of(self._log), request.media)
            built.prompt_length = len(built.tokens) // ID_BYTES
        prompt = built.ids(0, built.prompt_length).tobytes()
        kept = {
            name: getattr(built, name) for name in ("chat", "text", "body", "media", "reads_cache")
        }
        return replace(_with_prompt(request, prompt), **kept)

    def _relabelled(self, request: Request, before: Row, after: Row) -> Request:
        old, new = (convert(_with_extra(body), Labels) for body in (before, after))
        if new.model != old.model:
            request.model = new.model
        if new.cache_salt != old.cache_salt:
            request.salt = new.cache_salt or None
        if new.session_id != old.session_id:
            request.session = None if new.session_id is None else str(new.session_id)
        if all(getattr(old, name) == getattr(new, name) for name in _IDENTITY):
            return request
        names_adapter = any(getattr(old, name) != getattr(new, name) for name in _IDENTITY[1:])
        lora = new.lora_request or new
        name = (lora.lora_name or as_text(new.adapter) or None) if names_adapter else new.model
        # A new name is an adapter's only in a log that shows adapters.
        is_base = name is None or name in self._bases or not self._has_adapters
        if not names_adapter and is_base and name not in self._adapters:
            request.adapter, request.base_model = None, name or request.base_model
        else:
            number, path = lora.lora_int_id, lora.lora_path
            request.adapter = self._adapter(name, number, path) if name else None
        return request

    def _adapter(self, name: str, number: int | None, path: str | None) -> Adapter:
        if name not in self._adapters:
            fresh = max((each.id for each in self._adapters.values()), default=0) + 1
            self._adapters[name] = Adapter(name, fresh, f"adapters/{name}")
        known = self._adapters[name]
        return known._replace(id=known.id if number is None else number, path=path or known.path)


def base_models(log: Log) -> dict[str, None]:
    names = (request.base_model or request.model for request in log.requests if not request.adapter)
    return dict.fromkeys(filter(None, names))


def _tokenizer_of(log: Log) -> tokenizers.Tokenizer:
    if log.tokenizer is None:
        raise WhymissError(
            "Changing a prompt's text needs the served model's tokenizer. "
            "Give replay a tokenizer= (--tokenizer)."
        )
    return log.tokenizer


def _with_prompt(request: Request, prompt: bytes) -> Request:
    tokens = prompt + request.ids(request.prompt_length).tobytes()
    length = len(prompt) // ID_BYTES
    return replace(request, tokens=tokens, prompt_length=length, body=None, **UNOBSERVED)


def _packed(
    chat: Chat, tokenizer: tokenizers.Tokenizer, earlier: tuple[Media, ...]
) -> tuple[bytes, tuple[Media, ...]]:
    """Tokenize a chat, with its media as long as they were before the edit."""
    prompt, media = chats.packed(chat, tokenizer)
    lengths = {item.identifier: item.length for item in earlier}
    pieces, moved, done, length = [], [], 0, 0
    for item in media:
        size = lengths.get(item.identifier, item.length)
        length += item.offset - done
        moved.append(Media(item.identifier, length, size))
        pieces += [prompt[done * ID_BYTES : item.offset * ID_BYTES]]
        pieces += [pack([tokenizers.PLACEHOLDER_ID]) * size]
        done, length = item.offset + item.length, length + size
    return b"".join([*pieces, prompt[done * ID_BYTES :]]), tuple(moved)


def _moved_media(request: Request, prompt: bytes) -> tuple[Media, ...]:
    """Find each media item's placeholders in edited ids. An item that lost them is gone."""
    moved, start = [], 0
    for item in request.media:
        found = prompt.find(request.ids(item.offset, item.offset + item.length).tobytes(), start)
        if found >= 0 and found % ID_BYTES == 0:
            moved.append(item._replace(offset=found // ID_BYTES))
            start = found + item.length * ID_BYTES
    return tuple(moved)


def _has_special_tokens(request: Request, tokenizer: tokenizers.Tokenizer) -> bool:
    if request.body is not None and "add_special_tokens" in request.body:
        return bool(request.body["add_special_tokens"])
    if request.text is None or tokenizer.packed("", True) == b"":
        return True
    return tokenizer.packed(request.text) != request.tokens[: request.prompt_length * ID_BYTES]


def _is_same(one: Any, other: Any) -> bool:
    """Tell whether two values are equal, down to the order of their keys."""
    return bool(one == other) and json.dumps(one, default=str) == json.dumps(other, default=str)


def _with_extra(body: Row) -> Row:
    extra = body.get("extra_body")
    return body | extra if isinstance(extra, dict) else body


def _prompt_part(body: Row) -> Row:
    return {key: value for key, value in body.items() if key not in Labels.__struct_fields__}


def chat_content(chat: Chat) -> object:
    messages = [(each.role, each.parts, each.extras) for each in chat.messages]
    return messages, chat.tools, chat.options


def without_none(row: Row) -> Row:
    return {key: value for key, value in row.items() if value is not None}


def body_of(request: Request, log: Log) -> Row:
    """Return the body that a user's function is given."""
    if request.body is not None and request.logged_length is None:
        # A body of a client's own has had its extra_body merged into it.
        body = {key: value for key, value in request.body.items() if key != "extra_body"}
        if request.chat or request.text:
            return body
        return {key: body[key] for key in body if key != "prompt"} | _plain_body(request, log)
    labels = {"model": request.model or request.base_model, "cache_salt": request.salt}
    labels["lora_name"] = request.adapter.name if request.adapter else None
    return _plain_body(request, log) | without_none(labels)


def _plain_body(request: Request, log: Log) -> Row:
    """Write a request's prompt in OpenAI's form."""
    body: Row = {} if request.reads_cache else {"prompt_logprobs": 0}
    if chat := request.chat:
        arguments = {key: value for key, value in chat.options.items() if key not in _BODY_OPTIONS}
        options = {
            "tools": chat.tools,
            "chat_template_kwargs": arguments or None,
            "add_generation_prompt": None if chat.options.get("add_generation_prompt") else False,
            "continue_final_message": chat.options.get("continue_final_message"),
            "add_special_tokens": chat.add_special_tokens or None,
        }
        return {"messages": list(map(as_logged, chat.messages)), **without_none(options), **body}
    if request.text is None:
        return {"prompt_token_ids": request.ids(0, request.prompt_length).tolist(), **body}
    if log.tokenizer and not _has_special_tokens(request, log.tokenizer):
        body["add_special_tokens"] = False
    return {"prompt": request.text, **body}


def as_logged(message: Message) -> Row:
    """Write a message in OpenAI's form."""
    parts = [_as_part(message, part) for part in message.parts]
    is_text = len(parts) <= 1 and all("text" in part for part in parts)
    row = {"role": message.role, "content": "".join(message.parts) if is_text else parts}
    extras = {key: value for key, value in message.extras.items() if key != "reasoning_content"}
    if "tool_calls" in extras:
        extras["tool_calls"] = copy.deepcopy(extras["tool_calls"])
        for function in (call["function"] for call in extras["tool_calls"]):
            function["arguments"] = json.dumps(
                function["arguments"], ensure_ascii=False, default=str
            )
    return row | extras


def _as_part(message: Message, part: str) -> Row:
    for identifier in chats.media_in(Chat([Message(message.role, [part], "")])):
        return {"type": "image_url", "image_url": {"url": openai.IDENTIFIED + identifier}}
    return {"type": "text", "text": part}
