"""Replaces a log's credentials with made-up ones, in its texts and its tokens, for saving.

A stand-in has the shape of its credential, so it is hidden again when the file is shown. Two share
a start or an end just where the originals do, so hits and causes stay the same. Its characters and
ids go by order of appearance, and so say nothing of the ones that they replace.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from copy import deepcopy
from functools import cache
from itertools import count
from typing import Any

from whymiss.credentials import KEY_PREFIX
from whymiss.prefix.requests import tokenizers
from whymiss.prefix.requests.model import Log
from whymiss.prefix.requests.packing import ID_BYTES, pack, unpack
from whymiss.prefix.requests.sharing import RadixPath, own_ids
from whymiss.prefix.requests.tokenizers import PLACEHOLDER_ID, STOP_ID, unknown_piece

# Hex digits stay hex, so that what looked like an id still does.
_ALPHABETS = ("1234567890", "fedcba", "FEDCBA", "xyzwvutsrqponmlkjihg", "XYZWVUTSRQPONMLKJIHG")
_FIRST_LETTERS = {2: 0x100, 3: 0x4E00, 4: 0x20000}
"""Beyond ASCII, by the length in UTF-8, which a stand-in keeps."""


class Masker:
    """Replaces the credentials in the tokens and values of one replay that is being saved."""

    def __init__(self, log: Log, paths: Sequence[RadixPath], values: Iterable[Any]) -> None:
        """Search all that is to be saved first, since one prompt may give away another's."""
        self._secrets = deepcopy(log.secrets)
        self._in_texts = log.secrets.count > 0
        self._decoder = log.tokenizer and log.tokenizer.masking_decoder
        self._stand_in = cache(_FakeSecrets().make)
        self._ids: dict[Hashable, int] = {}
        self.pieces: dict[int, bytes] = {}
        """The text of each id that was made up."""
        for value in values:
            self._secrets.add(value)
        if self._decoder:
            for path in paths:
                self._secrets.add(self._decoder.spelled(unpack(_in_context(path))))
        self.found_any = self._secrets.count > 0
        used = {*unpack(b"".join(own_ids(paths)))} if self.found_any else ()
        self._unused_ids = (number for number in count(STOP_ID + 1) if number not in used)

    def own_ids(self, path: RadixPath) -> bytes:
        """Return what a path adds to its parent, with made-up ids for those of each credential."""
        ids = unpack(window := _in_context(path))
        self._replace_credentials(window, ids)
        own = ids[min(path.shared, tokenizers.MAX_SECRET_TOKENS) :]
        return pack(list(map(self._renumbered, own)) if self._in_texts else own)

    def masked(self, value: Any) -> Any:
        """Return plain data with a stand-in for each credential."""
        return self._secrets.masked(value, lambda secret: self._stand_in(secret)[0])

    def _replace_credentials(self, tokens: bytes, ids: list[int]) -> None:
        if not self._decoder:
            return
        for first, last, secret, offset in self._decoder.secrets_in(tokens, self._secrets):
            text, marks = self._stand_in(secret)
            pieces = [self.pieces.get(n) or self._decoder.piece(n) for n in ids[first:last]]
            masked = bytearray(b"".join(pieces))
            masked[offset : offset + len(marks)] = text.encode(errors="surrogateescape")
            done = 0
            for at, piece in enumerate(pieces, first):
                spelling = bytes(masked[done : done + len(piece)])
                mark = marks[min(max(done - offset, 0), len(marks) - 1)]
                ids[at] = self._new_id((mark, ids[at], spelling), spelling)
                done += len(piece)

    def _renumbered(self, number: int) -> int:
        """Give a new id to a token whose text is not known, since it may be a credential's."""
        if number in self.pieces or number in (PLACEHOLDER_ID, STOP_ID):
            return number
        if self._decoder and self._decoder.piece(number) != unknown_piece(number):
            return number
        return self._new_id(number, None)

    def _new_id(self, key: Hashable, piece: bytes | None) -> int:
        if key not in self._ids:
            self._ids[key] = number = next(self._unused_ids)
            self.pieces[number] = unknown_piece(number) if piece is None else piece
        return self._ids[key]


class _FakeSecrets:
    """Makes up each credential's characters, from tries of the starts and the ends seen so far."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Hashable, str], int] = {}
        self._chosen: dict[int, tuple[int, str]] = {}
        """For each node, its mark and its made-up character. Nodes that match have one mark."""
        self._taken: defaultdict[Hashable, set[str]] = defaultdict(set)

    def make(self, secret: str) -> tuple[str, list[Hashable]]:
        """Return a stand-in, and a mark for each of its bytes that only a matching byte has."""
        prefix = match[0] if (match := KEY_PREFIX.match(secret)) else ""
        rest = secret[len(prefix) :]
        heads = list(self._path(prefix, rest))
        tails = reversed(list(self._path(None, reversed(rest))))
        letters, marks = [prefix], list[Hashable]((prefix, at) for at in range(len(prefix)))
        for at, (character, tail) in enumerate(zip(rest, tails, strict=True)):
            head, taken = heads[at], self._taken[heads[at - 1] if at else prefix]
            if head not in self._chosen:
                is_escape = rest[at - 1 : at] == "\\" and character in "bfnrtu"
                choices = [character] if is_escape else _choices(character)
                mark, letter = self._chosen.get(tail, (head, ""))
                if not letter or letter in taken or (is_escape and letter != character):
                    mark, letter = head, next((one for one in choices if one not in taken), "x")
                self._chosen[head] = mark, letter
                taken.add(letter)
            mark, letter = self._chosen[head]
            self._chosen.setdefault(tail, (mark, letter))
            letters.append(letter)
            marks += [(mark, byte) for byte in range(len(letter.encode(errors="replace")))]
        return "".join(letters), marks

    def _path(self, node: Hashable, characters: Iterable[str]) -> Iterator[int]:
        for character in characters:
            yield (node := self._nodes.setdefault((node, character), len(self._nodes)))


def _choices(character: str) -> Iterable[str]:
    """Return what may stand for a character: others of its kind, or itself if it is a sign."""
    if not character.isalnum():
        return character
    if character.isascii():
        return next(alphabet for alphabet in _ALPHABETS if character in alphabet)
    return map(chr, count(_FIRST_LETTERS[len(character.encode())]))


def _in_context(path: RadixPath) -> bytes:
    return path.ids[max(path.shared - tokenizers.MAX_SECRET_TOKENS, 0) * ID_BYTES :]
