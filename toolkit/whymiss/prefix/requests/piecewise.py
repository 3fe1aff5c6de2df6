"""A Hugging Face tokenizer that encodes each distinct turn, line and word once."""

import re
from itertools import pairwise
from typing import Any, Self

import msgspec

from whymiss.prefix.requests import cuts
from whymiss.prefix.requests.memo import Memo
from whymiss.prefix.requests.packing import pack

_SHORT = 2_000
"""In characters. The lines of a shorter piece are not worth remembering apart from it."""
_ENCODING_METHODS = ("encode", "_encode_plus", "_batch_encode_plus", "_convert_encoding")


class Piecewise:
    def __init__(self, backend: Any, config: cuts.Config, templates: str) -> None:
        self._backend = backend
        self.markers = cuts.markers(config, templates)
        self.cuts_words = cuts.ends_words(config)
        self._marker = re.compile("|".join(map(re.escape, self.markers)) or "(?!)")
        self._turns = Memo(self._by_lines if self.cuts_words else self._whole)
        self._lines = Memo(self._by_words)
        self._words = Memo(self._whole)
        self._surround = _surround(backend)

    @classmethod
    def of(cls, tokenizer: Any, templates: str) -> Self | None:
        """Works on a copy of the tokenizer. None if its ids may depend on code of its own."""
        is_bare = type(tokenizer).__module__ == "tokenizers"
        if not is_bare and not _only_calls_its_backend(tokenizer):
            return None
        original = tokenizer if is_bare else tokenizer.backend_tokenizer
        if original.encode_special_tokens or getattr(tokenizer, "split_special_tokens", False):
            return None
        try:
            backend = type(original).from_str(text := original.to_str())
        except Exception:  # What tokenizers raises for a step that is written in Python.
            return None
        config = msgspec.json.decode(text)
        if not is_bare:  # As transformers does in each call.
            backend.no_truncation()
            backend.no_padding()
            config |= {"truncation": None, "padding": None}
        return cls(backend, config, templates) if cuts.is_steady(config) else None

    def packed(self, text: str, add_special_tokens: bool) -> bytes:
        if not add_special_tokens:
            return self._by_turns(text)
        if self._surround is None:
            return pack(self._backend.encode(text).ids)
        return self._by_turns(text).join(self._surround)

    def _by_turns(self, text: str) -> bytes:
        starts = [found.start() for found in self._marker.finditer(text)] if self.markers else []
        if not starts and self.cuts_words:
            return self._by_lines(text)
        return self._turns.joined(_pieces(text, starts))

    def _by_lines(self, text: str) -> bytes:
        if len(text) < _SHORT:
            return self._by_words(text)
        ends = [found.end() for found in cuts.FIRST_WORD_OF_A_LINE.finditer(text)]
        return self._lines.joined(_pieces(text, ends))

    def _by_words(self, text: str) -> bytes:
        return self._words.joined(cuts.WORD.findall(text))

    def _whole(self, text: str) -> bytes:
        return pack(self._backend.encode(text, add_special_tokens=False).ids)


def _pieces(text: str, places: list[int]) -> list[str]:
    return [text[start:end] for start, end in pairwise([0, *places, len(text)]) if start < end]


def _only_calls_its_backend(tokenizer: Any) -> bool:
    """Whether it encodes as transformers' base classes do. A model's own class may edit text."""
    methods = (getattr(tokenizer, name) for name in _ENCODING_METHODS if hasattr(tokenizer, name))
    homes = (getattr(method, "__module__", None) or "" for method in methods)
    is_stock = all(home.startswith("transformers.tokenization_utils") for home in homes)
    return is_stock and hasattr(tokenizer, "backend_tokenizer")


def _surround(backend: Any) -> tuple[bytes, bytes] | None:
    """The special tokens before and after any text. No post-processor looks at what it wraps."""
    try:
        bare, wrapped = (backend.encode("a", add_special_tokens=adds) for adds in (False, True))
    except Exception:  # A vocabulary with neither this letter nor a token for unknown text.
        return None
    own = [at for at, is_added in enumerate(wrapped.special_tokens_mask) if not is_added]
    if not own or wrapped.ids[own[0] : own[-1] + 1] != bare.ids:
        return None
    return pack(wrapped.ids[: own[0]]), pack(wrapped.ids[own[-1] + 1 :])
