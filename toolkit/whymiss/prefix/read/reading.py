"""What the readers of all formats share while one log is read."""

import json
import math
from collections import Counter
from typing import Annotated, Any, TypeVar

import msgspec

from whymiss import files, prose
from whymiss.errors import WhymissError
from whymiss.findings import Note, NoteKind
from whymiss.prefix.cache.rules import Release
from whymiss.prefix.read.adapters import Adapters
from whymiss.prefix.requests import tokenizers
from whymiss.prefix.requests.model import Log, Request

Row = dict[str, Any]
PlacedRow = tuple[object, int | None, Any]
"""The source, the line and the row. A row that cannot be parsed is the error that says why."""
Shape = TypeVar("Shape")
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


MISSING = {"", "-", "n/a", "#n/a", "na", "<na>", "nan", "none", "null", "\\n"}
"""How exports write an empty cell, in lower case."""


class _LoraLabels(msgspec.Struct, kw_only=True):
    lora_name: str | None = None
    lora_int_id: int | None = None
    lora_path: str | None = None


class Labels(_LoraLabels, kw_only=True):
    """What any row may say about its request, besides the prompt."""

    id: str | int | None = None
    custom_id: str | int | None = None
    request_id: str | int | None = None
    label: Any = None
    session_id: str | int | None = None
    model: str | None = None
    lora_request: _LoraLabels | None = None
    adapter: Any = None
    prompt_adapter_id: int | None = None
    weights_version: str | int | None = None
    cache_salt: str | None = None
    cached_tokens: Count | None = None


def shaped(value: Any, shape: type[Shape]) -> Shape:
    """A value as a type. It is lenient, because pandas turns 1 into 1.0 and CSV into "1"."""
    try:
        return msgspec.convert(value, shape, strict=False)
    except UnicodeEncodeError:
        # Text that was cut in the middle of an emoji holds half a surrogate pair.
        mended = json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace")
        return shaped(json.loads(mended), shape)
    except msgspec.ValidationError:
        return msgspec.convert(_without_gaps(value), shape, strict=False)


def _without_gaps(value: Any, name: str = "", depth: int = 0) -> Any:
    """A value with None for each NaN, and for each count of tokens that says N/A."""
    if isinstance(value, dict) and depth < files.MAX_NESTING:
        return {key: _without_gaps(item, str(key), depth + 1) for key, item in value.items()}
    if isinstance(value, list) and depth < files.MAX_NESTING:
        return [_without_gaps(item, "", depth + 1) for item in value]
    is_blank = name.endswith("tokens") and str(value).strip().lower() in MISSING
    return None if is_blank or (isinstance(value, float) and math.isnan(value)) else value


class Reading:
    def __init__(
        self,
        tokenizer: object,
        chat_template: str | None,
        adapters: Adapters,
        release: Release,
        block_size: int | None,
    ) -> None:
        self.log = Log()
        self.adapters = adapters
        self.release = release
        self.asked_block_size = block_size
        self.batch_inputs: dict[str, tuple[int, Row] | None] = {}
        """Where each request of a batch stands, until its output comes. None if left out."""
        self.stand_in_ids: dict[object, int] = {}
        self._chat_template = chat_template
        self._remarks: Counter[Note] = Counter()
        if tokenizer is not None:
            self.use_tokenizer(tokenizer)

    def use_tokenizer(self, tokenizer: object) -> None:
        self.log.tokenizer = tokenizers.load(tokenizer, self._chat_template)

    @property
    def tokenizer(self) -> tokenizers.Tokenizer:
        if self.log.tokenizer is None:
            raise WhymissError(
                "holds text, and the cache works on tokens. Give replay a tokenizer= "
                "(--tokenizer): the Hugging Face name or folder of the served model, or "
                '"words" for an estimate.'
            )
        return self.log.tokenizer

    def remark(self, sentence: str, kind: NoteKind = NoteKind.REMARK) -> None:
        """Count a request towards a note. `{}` in the sentence becomes "3 requests"."""
        self._remarks[Note(sentence, kind)] += 1

    def add(self, request: Request, labels: Labels, hash_only: bool = False) -> None:
        requests = self.log.requests
        if not request.prompt_length:
            raise WhymissError("the prompt is empty.")
        if requests and hash_only != self.log.hash_only:
            raise WhymissError("a hash-only trace cannot be mixed with other requests.")
        self.log.hash_only = hash_only
        for label in (labels.id, labels.custom_id, labels.request_id, labels.label, len(requests)):
            if isinstance(label, str | int):
                request.id = files.well_formed(str(label))
                break
        request.salt = files.well_formed(labels.cache_salt) if labels.cache_salt else None
        request.prompt_adapter_id = labels.prompt_adapter_id
        if labels.cached_tokens is not None:
            request.observed = labels.cached_tokens
        if labels.session_id is not None:
            request.session = str(labels.session_id)
        if labels.weights_version is not None:
            request.weights_version = str(labels.weights_version)
        lora = labels.lora_request or labels
        if name := lora.lora_name or _stand_in_name(lora, labels.adapter):
            request.adapter = self.adapters.named(name, lora.lora_int_id, lora.lora_path)
        elif labels.model:
            self.adapters.ask_for(files.well_formed(labels.model), len(requests))
        requests.append(request)

    def finish(self) -> Log:
        log = self.log
        assumed = self.adapters.settle(log.requests, log.tokenizer.name if log.tokenizer else "")
        log.notes += map(Note, assumed)
        for (sentence, kind), count in self._remarks.items():
            log.notes.append(Note(sentence.format(prose.count(count, "request")), kind))
        _make_ids_unique(log.requests)
        return log


def _stand_in_name(lora: _LoraLabels, adapter: object) -> str | None:
    """A name for an adapter that a row gives only by `adapter`, its path or its id."""
    if adapter and isinstance(adapter, str):
        return adapter
    return lora.lora_path or (f"lora-{lora.lora_int_id}" if lora.lora_int_id else None)


def _make_ids_unique(requests: list[Request]) -> None:
    taken = {request.id for request in requests}
    if len(taken) == len(requests):
        return
    seen: Counter[str] = Counter()
    for request in requests:
        given = request.id
        seen[given] += 1
        if seen[given] > 1:
            while (numbered := f"{given}#{seen[given]}") in taken:
                seen[given] += 1
            request.id = numbered
