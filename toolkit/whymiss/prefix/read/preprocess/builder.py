"""Builds requests from API calls, with the tokens that vLLM would have made of them."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any

import msgspec

from whymiss import files
from whymiss.errors import WhymissError
from whymiss.findings import NoteKind
from whymiss.prefix.read.calls import ApiCall, Labels, MediaItem, Reply, Usage
from whymiss.prefix.read.preprocess import openai
from whymiss.prefix.read.preprocess.chats import ChatConverter
from whymiss.prefix.read.values import BAD_INPUT, Remarks, Row, as_text, convert
from whymiss.prefix.requests import chat as chats
from whymiss.prefix.requests import tokenizers
from whymiss.prefix.requests.model import Chat, Log, Media, Request, common_length
from whymiss.prefix.requests.packing import ID_BYTES, pack, unpack

CUT_WORDS = ("runcated", "RUNCATED", "edacted", "EDACTED")
"""Each mark of a cut holds one of these."""

_EXPORTERS_CUT = re.compile(
    r"[. (]{0,5}litellm_truncated skipped \d|redacted-by-litellm|__REDACTED__|<truncated due to"
)
_ANY_CUT = re.compile(rf"{_EXPORTERS_CUT.pattern}|(?i:[\[<(][^\])>\n]{{0,40}}(truncat|redact)ed)")
_TEMPLATE_TOKENS = 512
"""How many tokens a server may add to a prompt, as a default system prompt does."""
_MOST_UNLOGGED = 1 << 21
_SECONDS = {"s": 1, "m": 60, "h": 3600}
_MARKERS = {
    "cache_creation_input_tokens": "cache_control",
    "cache_write_input_tokens": "cachePoint",
}
"""The APIs that count writes under these names cache only up to such a marker."""
_BREAKPOINTS = {*_MARKERS.values(), "prompt_cache_breakpoint"}
_STOP = pack([tokenizers.STOP_ID])


class _Sampling(msgspec.Struct):
    add_special_tokens: bool = True
    n: Annotated[int, msgspec.Meta(ge=1)] | None = None
    prompt_logprobs: int | None = None
    echo: bool | None = None
    logprobs: Any = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None


_SAMPLING = frozenset(_Sampling.__struct_fields__)
_USUAL_SAMPLING = _Sampling()


class RequestBuilder:
    """Tokenizes each call of a log, and notes what had to be assumed."""

    def __init__(
        self, log: Log, strips_billing_header: bool, remarks: Remarks, template: str | None = None
    ) -> None:
        """Start on a log. `template` is for the stand-in tokenizer, should it need one."""
        self.converter = ChatConverter(strips_billing_header)
        self.looks_for_cuts, self.text_lengths = False, Counter[int]()
        self.is_own_log = False
        """Whether whymiss wrote the log, with each call once and each cut prompt labelled."""
        self._strips = strips_billing_header
        self._cuts = 0
        self._log, self._remarks, self._template = log, remarks, template
        self._shows_tools: dict[str, bool] = {}
        self._turns: dict[int, tuple[Chat, chats.TurnPrompt]] = {}

    def measurer(self) -> Callable[[ApiCall], int]:
        """Return a function that counts a logged prompt's tokens, and leaves this log as it is."""
        log = Log(tokenizer=self._log.tokenizer)
        builder = RequestBuilder(log, self._strips, Remarks(), self._template)

        def measure(api_call: ApiCall) -> int:
            # A transcript lacks its system prompt, and the size of media is only assumed.
            if api_call.recorder and api_call.api != "unlogged":
                with suppress(ValueError, *BAD_INPUT):
                    [request] = builder.build(msgspec.structs.replace(api_call, recorder=""))
                    return 0 if request.media else request.prompt_length
            return 0

        return measure

    def prepare(self, api_calls: list[ApiCall]) -> None:
        """Make the prompts of long transcripts together, which takes far less than one by one."""
        long = [
            one
            for one in api_calls
            if one.api == "chat" and len(one.body["messages"]) >= chats.LONG_HISTORY
        ]
        long = [one for one in long if not (one.is_logged or one.answer.reply().prompt_ids)]
        with suppress(*BAD_INPUT):  # Each is met again, in its own place.
            made = [
                self.converter.convert_chat(x.api, x.body, self._tokenizer(), x.field) for x in long
            ]
            prompts = chats.turn_prompts(made, self._tokenizer()) if made else {}
            self._turns = {id(long[at]): (made[at], prompt) for at, prompt in prompts.items()}

    def build(self, api_call: ApiCall) -> list[Request]:
        """Make a request for each prompt, with all but its id, its adapter and its base model."""
        body, usage = api_call.body, api_call.answer.usage
        is_usual = _SAMPLING.isdisjoint(body)
        sampling = _USUAL_SAMPLING if is_usual else convert(body, _Sampling)
        if api_call.api == "tokens":
            reply = api_call.answer.replies[0]
            requests = [_joined(reply.prompt_ids, reply.output_ids)]
        elif api_call.api == "hashes":
            requests = [self._hashed(body)]
        elif api_call.api == "unlogged":
            requests = [self._cut_at(_joined(b"", b""), 0, usage)]
        elif api_call.api == "completions":
            requests = self._completions(api_call, sampling)
        else:
            requests = [self._chat(api_call)]
        if api_call.recorder:
            count = (usage and len(requests) == 1 and usage.prompt) or 0
            requests = [self._without_cut(request, api_call, count) for request in requests]
        for request in requests:
            if usage and len(requests) == 1:
                self._observe(request, usage, api_call)
            if not is_usual:
                _apply_sampling(sampling, request)
            if sampling.truncate_prompt_tokens == -1:
                self._remarks.add(
                    "Nothing was cut from {} with truncate_prompt_tokens=-1, because the log does "
                    "not give the model's length."
                )
            if not request.prompt_length:
                raise WhymissError("the prompt is empty.")
            _apply_labels(request, api_call.labels)
            request.start, request.end = api_call.start, api_call.end
        return requests

    def _hashed(self, body: Row) -> Request:
        self._log.tokens_per_id = self._log.block_size = size = body["block_size"]
        self._remarks.add(
            f"The trace has one hash per {size} tokens and no text, so its {{}} are replayed as "
            "prompts alone, and whatever follows a divergence counts as new.",
            NoteKind.PROMPTS_ALONE,
        )
        return Request(
            "", body["hash_ids"], body["input_length"], unseen_output=body["output_length"]
        )

    def _completions(self, api_call: ApiCall, sampling: _Sampling) -> list[Request]:
        given, requests = api_call.body["prompt"], []
        for index, prompt in enumerate(given if isinstance(given, list) else [given]):
            reply = api_call.answer.reply(index * (sampling.n or 1))
            text = prompt if isinstance(prompt, str) else None
            if is_made := text is not None and not reply.prompt_ids:
                prompt = self._tokenizer().packed(prompt, sampling.add_special_tokens)
            request = self._request(reply.prompt_ids or prompt, reply, None, is_made)
            request.text = text
            if api_call.is_logged:
                request.body = api_call.body if given is text else api_call.body | {"prompt": text}
            requests.append(request)
        return requests

    def _chat(self, api_call: ApiCall) -> Request:
        body, reply, usage = api_call.body, api_call.answer.reply(), api_call.answer.usage
        tokenizer = self._log.tokenizer if reply.prompt_ids else self._tokenizer()
        chat, known = self._turns.pop(id(api_call), (None, None))
        chat = chat or self.converter.convert_chat(api_call.api, body, tokenizer, api_call.field)
        if tokenizer is None or reply.prompt_ids:
            prompt, media = reply.prompt_ids, _locate_media(chats.media_in(chat), reply.prompt_ids)
        else:
            # A count that includes what the log leaves out says nothing about an image.
            counted = usage.prompt if usage and api_call.is_logged else None
            prompt, media = (
                (known.packed(), ()) if known else chats.packed(chat, tokenizer, counted)
            )
            self._check_tools(chat, tokenizer)
        if media:
            self._remarks.add(
                "Images and other media in {} are told apart by their address. Without token ids "
                "or usage from the server, each is assumed to take "
                f"{chats.ASSUMED_MEDIA_TOKENS} tokens."
            )
        if body.get("chat_template"):
            self._remarks.add(
                "Ignored the chat_template in the body of {}, as vLLM does by default."
            )
        request = self._request(
            prompt, reply, known.excerpt if known else chat, not reply.prompt_ids
        )
        request.chat, request.media = chat, media
        if api_call.is_logged:
            request.body = body
        return request

    def _request(self, prompt: bytes, reply: Reply, chat: Chat | None, is_made: bool) -> Request:
        """Join a prompt and its reply. `is_made` says that we tokenized the prompt."""
        if is_made and self._log.is_estimate:
            self._remarks.add(
                "No tokenizer was given, so the tokens of {} are an estimate: one for each word "
                "or sign. For exact figures pass tokenizer= (--tokenizer), the Hugging Face name "
                "or folder of the served model."
            )
        said = openai.convert_message(reply.message()) if reply.has_words else None
        output = reply.output_ids
        # A stand-in's ids would mean nothing after the server's.
        tokenizer = self._log.tokenizer if is_made or not self._log.is_estimate else None
        if not output and tokenizer and said:
            text = chats.reply_text(chat, said, tokenizer) if chat else reply.text
            output = tokenizer.packed(text) + (b"" if reply.cut_short else _STOP)
        elif not output:
            self._remarks.add(
                "The log has no reply for {}. A server caches replies too, so later turns of a "
                "conversation hit more there than here.",
                NoteKind.NO_REPLIES,
            )
        request = _joined(prompt, output)
        request.reply, request.prompt_field = said, "prompt"
        return request

    def _tokenizer(self) -> tokenizers.Tokenizer:
        """Return the log's tokenizer, which is a stand-in if none was given."""
        log = self._log
        if log.tokenizer is None:
            log.tokenizer, log.is_estimate = tokenizers.load("words", self._template), True
        return log.tokenizer

    def _check_tools(self, chat: Chat, tokenizer: tokenizers.Tokenizer) -> None:
        if not chat.tools:
            return
        template = tokenizer.template(chat.tools)
        if template not in self._shows_tools:
            try:
                without = chats.render(msgspec.structs.replace(chat, tools=None), tokenizer)
            except WhymissError:
                without = None
            self._shows_tools[template] = without != chats.render(chat, tokenizer)
        if not self._shows_tools[template]:
            self._remarks.add(
                "The chat template drops the tools of {}, so a change in them cannot show. If "
                "the server has another template, pass it as chat_template= (--chat-template).",
                NoteKind.DAMAGE,
            )

    def _without_cut(self, request: Request, api_call: ApiCall, count: int) -> Request:
        """Keep only what comes before an exporter's cut. `count` is the server's, or 0."""
        # Tools cut their output too. Only the server's count shows that the model saw more.
        is_short, tokenizer = count > 2 * request.prompt_length, self._log.tokenizer
        has_text = (request.chat or request.text) and not api_call.answer.reply().prompt_ids
        if not (tokenizer and has_text and (is_short or self.looks_for_cuts)):
            return request
        text = chats.render(request.chat, tokenizer) if request.chat else request.text or ""
        mark = (_ANY_CUT if is_short else _EXPORTERS_CUT).search(text)
        end = mark.start() if mark else None
        # A stand-in tokenizer may count too few, but hardly any text has a token for two bytes.
        size = len(text.encode(errors="replace")) // 2
        is_far_short = is_short and count > max(size, request.prompt_length + _TEMPLATE_TOKENS)
        may_be_cut = api_call.labels.prompt_is_cut or not self.is_own_log
        if end is None and is_far_short and may_be_cut and not request.media:
            end = self._unmarked_cut(request, api_call, text)
        if end is None:
            return request
        before = tokenizer.packed(text[:end], request.chat is None)
        return self._cut_at(request, common_length(before, request.tokens), api_call.answer.usage)

    def _unmarked_cut(self, request: Request, api_call: ApiCall, text: str) -> int | None:
        """Find where a prompt that is far too short was cut: at the end of its longest text."""
        chat = request.chat
        parts = [part for one in chat.messages for part in one.parts] if chat else [text]
        longest = max(parts, key=len, default="")
        kept, length = longest.removesuffix("...").removesuffix("…"), len(longest)
        is_round = length % 100 == 0 or (length >= 128 and length.bit_count() == 1)
        # One text in a hundred is round by chance. At a limit, more texts stop than go past.
        past = (count for other, count in self.text_lengths.items() if other > length)
        is_limit = is_round and sum(past) < max(self.text_lengths[length], 1)
        # With no sign of a cut, the server may have added to it, as a hosted tool does.
        if kept != longest or is_limit or api_call.labels.prompt_is_cut:
            return max(text.find(kept.strip()), 0) + len(kept.strip())
        self._remarks.add(
            "The server counted over twice the tokens that the log shows for {}. The replay "
            "covers only what was logged.",
            NoteKind.DAMAGE,
        )
        return None

    def _cut_at(self, request: Request, shown: int, usage: Usage | None) -> Request:
        self._remarks.add(
            "The prompts of {} were truncated, redacted or not logged. What is missing from them "
            "cannot hit in the replay, and its cause is unknown.",
            NoteKind.DAMAGE,
        )
        length = max((usage and usage.prompt) or request.prompt_length, shown + 1)
        self._cuts += 1
        filler = pack([tokenizers.STOP_ID + self._cuts]) * min(length - shown, _MOST_UNLOGGED)
        cut = _joined(request.tokens[: shown * ID_BYTES] + filler, b"")
        cut.prompt_field, cut.logged_length, cut.body = "prompt", shown, request.body
        return cut

    def _observe(self, request: Request, usage: Usage, api_call: ApiCall) -> None:
        request.observed, request.observed_prompt = usage.cached, usage.prompt
        request.observed_written, request.settings = usage.written, api_call.settings
        if line := openai.billing_header(api_call.body):
            request.settings = (request.settings or {}) | {openai.BILLING_HEADER: line}
        is_estimate = isinstance(self._log.tokenizer, tuple(tokenizers.BUILT_IN.values()))
        is_whole = api_call.is_logged and not api_call.body.get("truncate_prompt_tokens")
        if usage.prompt not in (None, request.prompt_length) and is_whole and not is_estimate:
            self._remarks.add(
                "The server counted another number of prompt tokens for {}. "
                "Check the tokenizer and the chat template."
            )
        if (marks := api_call.cache_marks) is None:
            return
        lives = (re.fullmatch(r"(\d{1,9})([smh])", as_text(mark.get("ttl"))) for mark in marks)
        seconds = (float(life[1]) * _SECONDS[life[2]] for life in lives if life)
        request.cache_seconds = max(seconds, default=None)
        is_explicit = any(mark.get("mode") == "explicit" for mark in marks)
        if marker := "prompt_cache_breakpoint" if is_explicit else _MARKERS.get(usage.written_name):
            request.cache_marker = marker
            request.asks_for_caching = any(mark["name"] in _BREAKPOINTS for mark in marks)


def _joined(prompt: bytes, output: bytes) -> Request:
    return Request("", prompt + output, len(prompt) // ID_BYTES, len(output) // ID_BYTES)


def _apply_sampling(sampling: _Sampling, request: Request) -> None:
    # Echoing a prompt needs its log probabilities: in a chat always, and otherwise if asked for.
    echoes = sampling.echo and (request.chat is not None or sampling.logprobs is not None)
    request.reads_cache = sampling.prompt_logprobs is None and not echoes
    keep, length = sampling.truncate_prompt_tokens or 0, request.prompt_length
    if 0 < keep < length and not request.media:
        start = 0 if sampling.truncation_side == "right" else length - keep
        request.tokens = request.ids(start, start + keep).tobytes() + request.ids(length).tobytes()
        request.prompt_length = keep


def _apply_labels(request: Request, labels: Labels) -> None:
    if labels.cache_salt:
        request.salt = files.well_formed(labels.cache_salt)
    request.prompt_adapter_id = labels.prompt_adapter_id
    request.model = labels.model and files.well_formed(labels.model)
    if labels.session_id is not None:
        request.session = files.well_formed(str(labels.session_id))
    if labels.replica is not None:
        # pandas writes 1 as 1.0 in a column with gaps.
        zero = ".0" if isinstance(labels.replica, float) else ""
        request.replica = files.well_formed(str(labels.replica).removesuffix(zero))
    if labels.weights_version is not None:
        request.weights_version = str(labels.weights_version)
    if labels.mm:
        request.media = _listed_media(labels.mm, request.prompt_length)


def _listed_media(items: list[MediaItem], prompt_length: int) -> tuple[Media, ...]:
    if any(item.offset + item.length > prompt_length for item in items):
        raise WhymissError("an item of mm reaches past the end of the prompt.")
    items = sorted(items, key=lambda item: item.offset)
    return tuple(Media(item.identifier, item.offset, item.length) for item in items)


def _locate_media(identifiers: list[str], prompt: bytes) -> tuple[Media, ...]:
    """Find each media item in the server's ids, where it is a long run of one placeholder."""
    if not identifiers:
        return ()
    runs, offset = [], 0
    for _, run in groupby(unpack(prompt)):
        runs.append((offset, length := len(list(run))))
        offset += length
    longest = sorted(sorted(runs, key=lambda run: -run[1])[: len(identifiers)])
    return tuple(Media(name, *run) for name, run in zip(identifiers, longest, strict=False))
