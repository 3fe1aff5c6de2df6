"""Encodes and decodes text, with a model's own tokenizer or one of two that need no download."""

import os
import re
import zlib
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from whymiss import credentials, files, prose
from whymiss.credentials import Secrets
from whymiss.errors import WhymissError
from whymiss.prefix.requests import templates
from whymiss.prefix.requests.packing import pack, unpack
from whymiss.prefix.requests.piecewise import EncodingCache, PiecewiseEncoder

MAX_SECRET_TOKENS = 8192
"""How many tokens a credential, with what gives it away, is taken to span at most."""
_NONE_KNOWN = Secrets()

PLACEHOLDER_ID = (1 << 31) + 1
"""Stands for a token of an image. No vocabulary reaches this far."""
STOP_ID = PLACEHOLDER_ID + 1
"""Stands for the stop token. The last token is never cached, so its value does not matter.

Each id above it stands for what the log does not show of one prompt.
"""

_PLAIN_TEMPLATE = """\
{% for message in messages %}
{{ message.role }}: {{ message.content }}
{%- if loop.first and tools %} {{ tools | tojson }}{% endif %}
{%- for call in message.tool_calls %} {{ call.function | tojson }}{% endfor %}

{% endfor %}
{% if add_generation_prompt %}assistant: {% endif %}"""


class SecretTokens(NamedTuple):
    """Locates a credential in the tokens from `start` up to `end`."""

    start: int
    end: int
    secret: str
    offset: int
    """The bytes of the first token that come before it."""


class MaskingDecoder:
    """Decodes a range of tokens with credentials hidden, even one that crosses its edge."""

    def __init__(self, decode: Callable[[list[int]], str], piece: Callable[[int], bytes]) -> None:
        self._decode = decode
        self.piece = piece
        self._secrets_in = lru_cache(256)(self.secrets_in)

    def text(
        self,
        ids: NDArray[np.uint32],
        start: int,
        end: int,
        known: Secrets = _NONE_KNOWN,
        whole: bytes | None = None,
    ) -> str:
        """Decode `ids[start:end]`, with "(hidden)" for the tokens of each credential.

        `whole` is a packed sequence that starts with `ids`, where several share one.
        """
        parts: list[str] = []
        done = start
        for low, high, _, _ in self._secrets_in(whole or ids.tobytes(), known):
            if high > done and low < min(end, len(ids)):
                if low > done or not parts:
                    parts += [self._decode(ids[done:low].tolist()), credentials.HIDDEN]
                done = high
        return "".join([*parts, self._decode(ids[done:end].tolist())])

    def spelled(self, ids: Sequence[int]) -> str:
        """Join the tokens' pieces. Unlike decoding, this keeps every byte."""
        return b"".join(map(self.piece, ids)).decode(errors="surrogateescape")

    def secrets_in(self, tokens: bytes, known: Secrets) -> list[SecretTokens]:
        text = self.spelled(ids := unpack(tokens))
        spans = known.spans(text)
        starts = list(accumulate(map(len, map(self.piece, ids)), initial=0)) if spans else []
        found, done, high = [], 0, 0
        for start, end in spans:
            low = high + len(text[done:start].encode(errors="surrogateescape"))
            high, done = low + len(text[start:end].encode(errors="surrogateescape")), end
            first = bisect_right(starts, low) - 1
            last = bisect_left(starts, high)
            found.append(SecretTokens(first, last, text[start:end], low - starts[first]))
        return found


class Vocabulary(msgspec.Struct):
    """Holds enough of a tokenizer to decode some ids. It is saved: add fields, never rename one."""

    name: str
    phrase: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    pieces: dict[int, bytes]
    drops_first_space: bool = False
    """As SentencePiece does."""


class Tokenizer(ABC):
    """Encodes text, decodes ids and renders chats."""

    phrase = 16
    """Shorter repeats than this many tokens are chance, or a template's own words."""

    def __init__(self, name: str, template: str | None) -> None:
        self.name = name
        self._template = template
        self.piece = cache(self._piece)

    @abstractmethod
    def packed(self, text: str, add_special_tokens: bool = False) -> bytes:
        """Encode a text, with its ids packed as in `Request.tokens`."""

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return unpack(self.packed(text, add_special_tokens))

    def decode(self, ids: list[int]) -> str:
        """Join the tokens' pieces, which is many times faster than a library's own decoding."""
        text = b"".join(map(self.piece, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self._drops_first_space else text

    @cached_property
    def masking_decoder(self) -> MaskingDecoder:
        return MaskingDecoder(self.decode, self.piece)

    def vocabulary(self, ids: list[int]) -> Vocabulary:
        pieces = {number: self.piece(number) for number in ids}
        return Vocabulary(self.name, self.phrase, pieces, self._drops_first_space)

    @abstractmethod
    def _piece(self, number: int) -> bytes:
        """Return the bytes that a token adds to a text. They may be part of a character."""

    @cached_property
    def _drops_first_space(self) -> bool:
        return False

    def template(self, tools: object) -> str:
        return self._template or _PLAIN_TEMPLATE

    def render(self, messages: list[dict[str, Any]], tools: object, **options: Any) -> str:
        template = templates.compiled(self.template(tools))
        return template.render(options | {"messages": messages, "tools": tools})


class _Pieces(dict[int, str]):
    """Maps ids to their text. It is a dict, so that a known id runs no Python."""

    def __missing__(self, number: int) -> str:
        return _unknown(number)


class Words(Tokenizer):
    """Makes a token of each word or sign with the space after it. Its id is a checksum."""

    _PIECE = re.compile(r"(?:<\|\w+\|>|[^\W\d]+|\d|\S) ?|\s")

    def __init__(self, name: str, template: str | None) -> None:
        super().__init__(name, template)
        self._pieces = _Pieces()
        # A space or a newline always ends a token, so the text can be cut after either.
        self._lines = EncodingCache(self._line)
        self._words = EncodingCache(self._whole)
        self._spaced_words = EncodingCache(lambda word: self._whole(word + " "))

    def packed(self, text: str, add_special_tokens: bool = False) -> bytes:
        return self._lines.joined(files.well_formed(text).split("\n"), self._words["\n"])

    @staticmethod
    def id_of(piece: bytes) -> int:
        """Return a piece's id. Saved replays depend on it, so it never changes."""
        return zlib.crc32(piece) >> 1

    def _line(self, line: str) -> bytes:
        *words, last = line.split(" ")
        return self._spaced_words.joined(words) + self._words[last]

    def _whole(self, text: str) -> bytes:
        pieces = self._PIECE.findall(text)
        ids = [self.id_of(piece.encode()) for piece in pieces]
        self._pieces.update(zip(ids, pieces, strict=True))
        return pack(ids)

    def decode(self, ids: list[int]) -> str:
        return "".join(map(self._pieces.__getitem__, ids))

    def _piece(self, number: int) -> bytes:
        return self._pieces[number].encode()


class Bytes(Tokenizer):
    """Makes a token of each byte of UTF-8."""

    phrase = 64

    def packed(self, text: str, add_special_tokens: bool = False) -> bytes:
        return np.frombuffer(text.encode(errors="replace"), np.uint8).astype("<u4").tobytes()

    def decode(self, ids: list[int]) -> str:
        return np.minimum(ids, 255).astype(np.uint8).tobytes().decode(errors="replace")

    def _piece(self, number: int) -> bytes:
        return bytes([min(number, 255)])


class SavedTokenizer(Tokenizer):
    """Decodes the ids of a saved replay. It cannot encode."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary.name, None)
        self.phrase = vocabulary.phrase
        self._pieces, self._drops_first_space = vocabulary.pieces, vocabulary.drops_first_space

    def packed(self, text: str, add_special_tokens: bool = False) -> bytes:
        raise WhymissError("A saved replay has no tokenizer. Replay the original log instead.")

    def _piece(self, number: int) -> bytes:
        piece = self._pieces.get(number)
        return unknown_piece(number) if piece is None else piece


class HuggingFace(Tokenizer):
    """Adapts a tokenizer from `transformers` or `tokenizers`."""

    def __init__(self, tokenizer: Any, template: str | None) -> None:
        super().__init__(getattr(tokenizer, "name_or_path", ""), template)
        self._tokenizer = tokenizer
        # transformers warns of every prompt that is longer than the model's stated limit.
        self._quiet = {"verbose": False} if hasattr(tokenizer, "model_max_length") else {}
        self._size = len(tokenizer) if hasattr(tokenizer, "__len__") else 1 << 31

    def packed(self, text: str, add_special_tokens: bool = False) -> bytes:
        text = files.well_formed(text)
        if self._piecewise:
            return self._piecewise.packed(text, add_special_tokens)
        encoded = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, **self._quiet)
        # A bare `tokenizers.Tokenizer` wraps its ids.
        return pack(list(getattr(encoded, "ids", encoded)))

    @cached_property
    def _piecewise(self) -> PiecewiseEncoder | None:
        # Only the markers that a template can write are worth looking for.
        own = (getattr(self._tokenizer, name, "") for name in ("chat_template", "eos_token"))
        return PiecewiseEncoder.from_tokenizer(
            self._tokenizer, " ".join(map(str, [self._template, *own]))
        )

    @cached_property
    def _renderer(self) -> templates.ChatRenderer:
        return templates.ChatRenderer(self._tokenizer)

    def _piece(self, number: int) -> bytes:
        if number >= self._size:
            return unknown_piece(number)
        # After another token, because some tokenizers drop the space that starts a text.
        ids, letter = self._letter
        text = self._decoded([*ids, number]).removeprefix(letter)
        for method in ("convert_ids_to_tokens", "id_to_token") if "\ufffd" in text else ():
            if hasattr(self._tokenizer, method):
                return _spelled_bytes(getattr(self._tokenizer, method)(number)) or text.encode()
        return text.encode()

    @cached_property
    def _letter(self) -> tuple[list[int], str]:
        ids = self.encode("a")
        return ids, self._decoded(ids)

    @cached_property
    def _drops_first_space(self) -> bool:
        ids, letter = self._letter
        return b"".join(map(self.piece, ids)) == f" {letter}".encode()

    def _decoded(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def template(self, tools: object) -> str:
        if self._template:
            return self._template
        if not getattr(self._tokenizer, "chat_template", None):
            raise WhymissError(
                "holds chat messages, but the tokenizer has no chat template. "
                "Pass chat_template= (--chat-template) with the one that the server uses."
            )
        return str(self._tokenizer.get_chat_template(tools=tools))

    def render(self, messages: list[dict[str, Any]], tools: object, **options: Any) -> str:
        if not hasattr(self._tokenizer, "apply_chat_template"):
            return super().render(messages, tools, **options)
        return self._renderer.render(self.template(tools), messages, tools, options)


BUILT_IN: dict[str, type[Words | Bytes]] = {"words": Words, "bytes": Bytes}


def load(tokenizer: object, template: str | None) -> Tokenizer:
    if isinstance(tokenizer, str) and tokenizer in BUILT_IN:
        return BUILT_IN[tokenizer](tokenizer, template)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _pretrained(os.path.expanduser(tokenizer))  # noqa: PTH111 (it may be a name)
    if not (hasattr(tokenizer, "encode") and hasattr(tokenizer, "decode")):
        raise WhymissError(
            "tokenizer must be a Hugging Face name, a folder, or an object with encode and "
            f"decode, not {type(tokenizer).__name__}."
        )
    return HuggingFace(tokenizer, template)


def read_template(template: files.PathLike | None) -> str | None:
    """Return the text of a chat template, given that text or a path."""
    if template is None or (isinstance(template, str) and re.search(r"\{[{%]", template)):
        return template
    return files.read_text(Path(template))


def _pretrained(name: str) -> Any:
    is_a_path = name.startswith((".", "/", "~")) or name.endswith("/") or name.count("/") > 1
    if is_a_path and not Path(name).exists():
        raise WhymissError(f"The tokenizer {name!r} cannot be loaded: there is no such folder.")
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise WhymissError(
            f"The tokenizer {name!r} needs transformers: pip install transformers."
        ) from None
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        reason = prose.shorten(str(error), 300)
        raise WhymissError(
            f"The tokenizer {name!r} cannot be loaded: {reason} For an estimate, use 'words'."
        ) from error


def _spelled_bytes(token: str) -> bytes | None:
    """Return the bytes of a token that is written as <0xE2>, or in byte-level BPE's alphabet."""
    if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
        return bytes.fromhex(token[3:5])
    # Visible bytes stand for themselves there, and the rest are numbered from 256.
    invisible = [*range(33), *range(127, 161), 173]
    codes = [ord(character) for character in token]
    if max(codes) >= 256 + len(invisible):
        return None
    return bytes(code if code < 256 else invisible[code - 256] for code in codes)


def unknown_piece(number: int) -> bytes:
    return _unknown(number).encode()


def _unknown(number: int) -> str:
    known = {PLACEHOLDER_ID: "▒", STOP_ID: ""}
    return "░" if number > STOP_ID else known.get(number, f"<{number}>")
