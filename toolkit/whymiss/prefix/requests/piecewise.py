"""Speeds up a Hugging Face tokenizer by encoding each distinct turn, line and word once.

A fast tokenizer takes out its added tokens, then normalizes and pre-tokenizes each stretch between
them, then encodes each pre-token by itself. Text is cut only where that is known to be safe.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, Self

import msgspec

from whymiss.prefix.requests.packing import pack

MOST_BYTES = 24 << 20
"""For each of a memo's two generations."""
_ENTRY_BYTES = 150

_SHORT = 2_000
"""In characters. The lines of a shorter piece are not worth remembering apart from it."""
_ENCODING_METHODS = ("encode", "_encode_plus", "_batch_encode_plus", "_convert_encoding")

Config = dict[str, Any]
"""What `tokenizer.json` holds, or a part of it."""

_SPACE_MARK = "▁"
_BLANK, _NON_BLANK = rf"[\s{_SPACE_MARK}]", rf"[^\s{_SPACE_MARK}]"
_WORD = re.compile(rf"{_BLANK}*+{_NON_BLANK}++(?:(?! ){_BLANK}++{_NON_BLANK}*+)*+|{_BLANK}+")
"""From one word's end to the next. A word ends where a space follows a solid character."""
_FIRST_WORD_OF_A_LINE = re.compile(rf"\n[^\n]*?{_NON_BLANK}(?= )")

_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# The alternatives in the patterns of GPT-2, GPT-4o, Llama 3, Qwen and Tekken. None of them looks
# behind, or takes in a space after a solid character.
_ALTERNATIVES = [
    _CONTRACTIONS,
    f"(?i:{_CONTRACTIONS})",
    r" ?\p{L}+",
    r" ?\p{N}+",
    r"[^\r\n\p{L}\p{N}]?\p{L}+",
    r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+",
    *(
        r"[^\r\n\p{L}\p{N}]?" + letters + ending
        for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
        for ending in ("", f"(?i:{_CONTRACTIONS})?")
    ),
    r"\p{N}",
    r"\p{N}{1,3}",
    *(
        signs + ending
        for signs in (r" ?[^\s\p{L}\p{N}]+", r" ?[^\s\p{L}\p{M}\p{N}]+")
        for ending in ("", r"[\r\n]*", r"[\r\n/]*")
    ),
    r"\s*[\r\n]+",
]
# The ending matches any space, so a match does start at each word's end.
_WORD_PATTERN = re.compile(
    rf"(?:(?:{'|'.join(map(re.escape, _ALTERNATIVES))})\|)*" + re.escape(r"\s+(?!\S)|\s+")
)


class EncodingCache(dict[str, bytes]):
    """Caches the ids of recent pieces of text. It is a dict, so that a hit runs no Python."""

    def __init__(self, encode: Callable[[str], bytes]) -> None:
        self._encode = encode
        self._older: dict[str, bytes] = {}
        self._room = MOST_BYTES

    def __missing__(self, piece: str) -> bytes:
        ids = self._older.get(piece) or self._encode(piece)
        if self._room < 0:
            # What is not asked for again before the next turnover is forgotten.
            self._older, self._room = dict(self), MOST_BYTES
            self.clear()
        self._room -= len(piece) + len(ids) + _ENTRY_BYTES
        self[piece] = ids
        return ids

    def joined(self, pieces: Iterable[str], between: bytes = b"") -> bytes:
        return between.join(map(self.__getitem__, pieces))


class PiecewiseEncoder:
    """Encodes a text as cached pieces, which gives the same ids as encoding it whole."""

    def __init__(self, backend: Any, config: Config, templates: str) -> None:
        self._backend = backend
        self.markers = _safe_markers(config, templates)
        self.cuts_words = _can_cut_words(config)
        self._marker = re.compile("|".join(map(re.escape, self.markers)) or "(?!)")
        self._turns = EncodingCache(self._by_lines if self.cuts_words else self._whole)
        self._lines = EncodingCache(self._by_words)
        self._words = EncodingCache(self._whole)
        self._surround = _surround(backend)

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, templates: str) -> Self | None:
        """Wrap a copy of a tokenizer. Return None if its ids may depend on code of its own."""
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
        return cls(backend, config, templates) if _is_deterministic(config) else None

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
        ends = [found.end() for found in _FIRST_WORD_OF_A_LINE.finditer(text)]
        return self._lines.joined(_pieces(text, ends))

    def _by_words(self, text: str) -> bytes:
        return self._words.joined(_WORD.findall(text))

    def _whole(self, text: str) -> bytes:
        return pack(self._backend.encode(text, add_special_tokens=False).ids)


def _pieces(text: str, places: list[int]) -> list[str]:
    return [text[start:end] for start, end in pairwise([0, *places, len(text)]) if start < end]


def _only_calls_its_backend(tokenizer: Any) -> bool:
    """Tell whether a tokenizer encodes as transformers' base classes do, without editing text."""
    methods = (getattr(tokenizer, name) for name in _ENCODING_METHODS if hasattr(tokenizer, name))
    homes = (getattr(method, "__module__", None) or "" for method in methods)
    is_stock = all(home.startswith("transformers.tokenization_utils") for home in homes)
    return is_stock and hasattr(tokenizer, "backend_tokenizer")


def _surround(backend: Any) -> tuple[bytes, bytes] | None:
    """Find the special tokens that go before and after any text, whatever it says."""
    try:
        bare, wrapped = (backend.encode("a", add_special_tokens=adds) for adds in (False, True))
    except Exception:  # A vocabulary with neither this letter nor a token for unknown text.
        return None
    own = [at for at, is_added in enumerate(wrapped.special_tokens_mask) if not is_added]
    if not own or wrapped.ids[own[0] : own[-1] + 1] != bare.ids:
        return None
    return pack(wrapped.ids[: own[0]]), pack(wrapped.ids[own[-1] + 1 :])


def _is_deterministic(config: Config) -> bool:
    """Tell whether a piece's ids depend on neither chance nor the length of the whole."""
    return not (config["truncation"] or config["padding"] or config["model"].get("dropout"))


def _safe_markers(config: Config, used_in: str) -> list[str]:
    """Return the added tokens in `used_in` that a text can be cut before.

    A piece keeps its marker, so a prefix that only the start of a text gets is not added to it.
    """
    raw = [token for token in config["added_tokens"] if not token["normalized"]]
    return [
        marker
        for marker in (token["content"] for token in raw)
        # A neighbour may strip a space, or ask not to touch a word.
        if marker in used_in
        and re.match(r"[<\[]", marker)
        and not any(_overlaps_marker(token, marker) for token in raw)
    ]


def _can_cut_words(config: Config) -> bool:
    """Tell whether a text can be cut at the end of each word."""
    for token in config["added_tokens"]:
        if token["rstrip"] or token["single_word"] or re.search(r"\S ", token["content"]):
            return False
    if any(step["type"] != "NFC" for step in _steps(config["normalizer"], "normalizers")):
        return False
    steps = list(_steps(config["pre_tokenizer"], "pretokenizers"))
    match [step for step in steps if step["type"] != "Digits"]:
        case [{"type": "ByteLevel", "use_regex": True}]:
            return True
        case [
            {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": regex}},
            {"type": "ByteLevel"},
        ]:
            return _WORD_PATTERN.fullmatch(regex) is not None
        case [{"type": "Metaspace", "replacement": mark, "split": splits}] if mark == _SPACE_MARK:
            return splits or _merges_within_words(config["model"])
    return False


def _overlaps_marker(token: Config, marker: str) -> bool:
    """Tell whether a token can reach across a marker's start, or be passed over in its place."""
    content = token["content"]
    if content.startswith(marker) and (token["lstrip"] or token["single_word"]):
        return True
    tails = (content[at:] for at in range(1, len(content)) if content[at] == marker[0])
    return any(tail.startswith(marker) or marker.startswith(tail) for tail in tails)


def _merges_within_words(model: Config) -> bool:
    """Tell whether a model that sees a whole text at once has no token that joins two words."""
    whole_word_rules = ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")
    if model["type"] != "BPE" or any(map(model.get, whole_word_rules)):
        return False
    joins = re.compile(f"[^{_SPACE_MARK}]{_SPACE_MARK}").search
    return _SPACE_MARK in model["vocab"] and not any(map(joins, model["vocab"]))


def _steps(stage: Config | None, key: str) -> Iterator[Config]:
    if stage and stage["type"] == "Sequence":
        for step in stage[key]:
            yield from _steps(step, key)
    elif stage:
        yield stage
