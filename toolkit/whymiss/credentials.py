"""Hiding passwords, tokens and signed URLs, which settings, logs and prompts often hold."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from whymiss import credential_patterns as patterns
from whymiss.credential_patterns import Span
from whymiss.credential_patterns import is_secret as is_secret

HIDDEN = "(hidden)"

Cover = Callable[[str], str]
"""Gives what to put in a credential's place."""

_MAX_DEPTH = 100
_SHORTEST = 6
"""No shorter text can both hold a credential and show that it is one."""
_SEAL = re.compile(r"\(hidden [0-9a-f]{6}\)")
_RUN = re.compile(r"\\[nrt]|([A-Za-z\d]{3,})")
# A word or a variable's name is hidden where it stands for a credential, but not elsewhere.
_ORDINARY = re.compile(r"[A-Za-z][a-z]{0,14}\d{0,2}(?:[_.][A-Za-z]{0,15}\d{0,2})*|\(hidden.*")


def hidden(value: Any, name: str = "") -> Any:
    """Replace each credential in a value, or in a text, with "(hidden)"."""
    return Secrets().covered(value, hide, name)


def sealed(value: Any, name: str = "") -> Any:
    """Replace each credential with a short checksum of it, so that a change still shows."""
    return Secrets(value).covered(value, seal, name)


def each_sealed(values: Iterable[Any]) -> list[Any]:
    """Seal each value of a column, where none names the next and most are repeats."""
    return list(Secrets().covered(list(values), seal, by_name=False))


def hide(_secret: str) -> str:
    return HIDDEN


@lru_cache(maxsize=4096)
def seal(secret: str) -> str:
    if _SEAL.fullmatch(secret):
        return secret
    digest = hashlib.pbkdf2_hmac("sha256", secret.encode(errors="replace"), b"whymiss", 5_000)
    return f"(hidden {digest[:3].hex()})"


class Secrets:
    """The credentials that were found in some values, to hide wherever else they stand.

    With `by_name` off, a value's keys and lists give nothing away, and only its texts are searched.
    """

    def __init__(self, value: Any = None, *, by_name: bool = True) -> None:
        self.count = 0
        """How often one was met."""
        self.known: set[str] = set()
        """Those that could be nothing else, wherever they stand."""
        self._by_run: defaultdict[str, list[str]] = defaultdict(list)
        """Each of them under a run of its letters, so that a search takes one pass for all."""
        self.add(value, by_name=by_name)

    def add(self, value: Any, *, by_name: bool = True) -> None:
        _walk(value, "" if by_name else None, self._learn, self._learn_in, 0)

    def spans(self, text: str) -> list[Span]:
        """Find where each credential in a text starts and ends, in order and without overlaps."""
        found = patterns.spans(text)
        for run in self._by_run.keys() & _RUN.findall(text) if self.known else ():
            for secret in self._by_run[run]:
                at = -1
                while (at := text.find(secret, at + 1)) >= 0:
                    found.append((at, at + len(secret)))
        merged: list[Span] = []
        for start, end in sorted(found):
            if merged and start < merged[-1][1]:
                start, end = merged[-1][0], max(end, merged.pop()[1])
            merged.append((start, end))
        return merged

    def covered(self, value: Any, cover: Cover, name: str = "", *, by_name: bool = True) -> Any:
        """Return a text, or plain data, with `cover(secret)` in the place of each credential."""
        done: dict[str, str] = {}

        def in_text(text: str) -> str:
            if text not in done:
                done[text] = self._covered_text(text, cover)
            return text if done[text] == text else done[text]

        return _walk(value, name if by_name else None, cover, in_text, 0)

    def _covered_text(self, text: str, cover: Cover) -> str:
        if cover is hide and "(hidden " in text:
            text = _SEAL.sub(HIDDEN, text)
        parts, done = [], 0
        for start, end in self.spans(text):
            parts += [text[done:start], cover(text[start:end])]
            done = end
        return "".join([*parts, text[done:]]) if parts else text

    def _learn_in(self, text: str) -> str:
        for start, end in patterns.spans(text):
            self._learn(text[start:end])
        return text

    def _learn(self, secret: str) -> str:
        self.count += 1
        if (
            secret not in self.known
            and len(secret) >= _SHORTEST
            and not _ORDINARY.fullmatch(secret)
        ):
            self.known.add(secret)
            if runs := list(filter(None, _RUN.findall(secret))):
                rarest = min(runs, key=lambda run: (len(self._by_run.get(run, ())), -len(run)))
                self._by_run[rarest].append(secret)
        return secret


def _walk(value: Any, name: str | None, cover: Cover, in_text: Cover, depth: int) -> Any:
    """Copy plain data, covering each value that a name gives away. With None, no name does."""
    if depth > _MAX_DEPTH:
        return cover(str(value))
    if isinstance(value, dict):
        return {
            _walk(key, None, cover, in_text, depth + 1): _walk(
                item, _name_of_entry(value, key, name), cover, in_text, depth + 1
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [
            _walk(item, _name_of_item(value, at, name), cover, in_text, depth + 1)
            for at, item in enumerate(value)
        ]
        return items if isinstance(value, list) else tuple(items)
    is_plain = type(value) in (str, int)
    if name and is_plain and is_secret(name) and patterns.could_be_secret(name, text := str(value)):
        # A repr keeps its quotes, so that the same secret is covered alike in other texts.
        quote = text[0] if text[0] == text[-1] in "'\"" else ""
        return quote + cover(text[1:-1] if quote else text) + quote
    return in_text(value) if isinstance(value, str) and len(value) >= _SHORTEST else value


def _name_of_entry(entries: dict[Any, Any], key: object, outer: str | None) -> str | None:
    """Return the name that says whether a dict's value is a credential."""
    if outer is None or (is_secret(outer) and key not in patterns.SCHEMA_WORDS):
        return outer
    # Kubernetes lists a variable as its name and its value.
    return str(entries["name"] if key == "value" and "name" in entries else key)


def _name_of_item(items: list[Any] | tuple[Any, ...], at: int, outer: str | None) -> str | None:
    """Return the item that names this one: `["api_key", X]` or `[..., "--api-key", X]`."""
    if outer is None or not at:
        return outer
    before = items[max(at - patterns.MOST_VALUES, 0) : at]
    earlier = [item for item in before if isinstance(item, str)]
    if not earlier or (isinstance(items[at], str) and items[at].startswith("--")):
        return outer
    names = earlier if len(items) == 2 else [item for item in earlier if item.startswith("--")]
    return names[-1] if names and " " not in names[-1] and is_secret(names[-1]) else outer
