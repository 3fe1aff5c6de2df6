"""Hiding passwords, tokens and signed URLs, which settings and logs often hold."""

import hashlib
import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

HIDDEN = "(hidden)"

_MAX_DEPTH = 100
_SECRET_NAME = re.compile(
    r"(?:^|_)(?:secrets?|credentials?|passwords?)(?:_|$)"
    r"|(?:api|access|account|private|secret|license|master|subscription|functions)_?keys?(?:_id)?$"
    r"|(?:password|passwd|passphrase|secret|token)$"
    r"|(?:^|_)(?:pwd|auth|authorization|cookies?|(?:auth|api|access)_tokens)$"
)
# A model's own tokens are words of its vocabulary.
_VOCABULARY = re.compile(
    r"(?:^|_)(?:[be]os|eo[td]|pad|unk|sep|cls|mask|start|end|stop|special|image|video|audio|vision"
    r"|first|last|next|new|per|max|min|num|n)_token$"
)
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z\d]+")
_SEAL = re.compile(r"\(hidden [0-9a-f]{6}\)")
_UNSEALED = r"(?!\(hidden)"
# In each of these, the group `secret` is hidden.
_SHAPES = [
    re.compile(pattern)
    for pattern in (
        rf"://(?P<secret>{_UNSEALED}[^/\s\"'?#]{{1,500}})@",
        r"\b(?:Bearer|bearer|Basic)\s+(?P<secret>(?![a-zA-Z][a-z]{0,14}\b(?![.-]\w))[\w.~+/=-]{4,})",
        r"(?i:[?&;](?:[\w-]{0,20}(?:signature|credential|token|key|key-pair-id|secret)|sig|policy))="
        rf"(?P<secret>{_UNSEALED}[^&\s\"'\\]+)",
        r"(?<![\w-])(?P<secret>hf_[A-Za-z\d]{20,}|sk-[\w-]{16,}|gh[pousr]_\w{20,}|AKIA[A-Z\d]{16}"
        r"|github_pat_\w{20,}|xox[abp]-[\w-]{10,}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)",
    )
]
_CLUE = r"(?i:key|token|secret|passw|passphrase|pwd|auth|cookie|credential)"
# `name='value'`, `"name": "value"`, `L['name'] == 'value'`, `NAME=value` and `--name value`.
_ASSIGNMENT = re.compile(
    rf"(?<![\w-])(?P<name>(?=[\w-]{{0,60}}?{_CLUE})[\w-]{{1,80}})"
    r"(?:\\?['\"]?\]?\s?(?:==?|:)\s?\[?\\?(?P<quote>['\"])"
    rf"(?P<quoted>{_UNSEALED}(?:(?!\\?(?P=quote)).){{1,4000}})"
    r"|(?P<link>=|: | )(?:(?:Bearer|Basic|Token) )?"
    rf"(?P<bare>{_UNSEALED}[^\s,;&'\"()\[\]{{}}\\]+))"
)
_HAS_A_CLUE = re.compile(_CLUE)
# Most text has none of these, and one search is quicker than all of the above.
_MAY_HOLD_ONE = re.compile(
    rf"{_CLUE}|://|=|[Bb]earer|Basic|\(hidden |hf_|sk-|gh[pousr]_|github_pat|AKIA|AIza|xox|eyJ"
)


def hidden(value: Any, name: str = "") -> Any:
    """A value, or a text, with each credential in it replaced by "(hidden)"."""
    return _replaced(value, name, lambda secret: HIDDEN, 0)


def sealed(value: Any) -> Any:
    """Like `hidden`, with a short checksum of each credential, so that a change still shows."""
    return _replaced(value, "", _seal, 0)


@lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    """Whether a setting, header or variable of this name holds a credential."""
    words = _WORD_BREAK.sub("_", name).strip("_").lower()
    return bool(_SECRET_NAME.search(words)) and not _VOCABULARY.search(words)


@lru_cache(maxsize=4096)
def _seal(secret: str) -> str:
    if _SEAL.fullmatch(secret):
        return secret
    digest = hashlib.pbkdf2_hmac("sha256", secret.encode(errors="replace"), b"whymiss", 5_000)
    return f"(hidden {digest[:3].hex()})"


def _replaced(value: Any, name: str, cover: Callable[[str], str], depth: int) -> Any:
    if depth > _MAX_DEPTH:
        return cover(str(value))
    if isinstance(value, dict):
        return {
            key: _replaced(item, name if is_secret(name) else str(key), cover, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [
            _replaced(item, _name_of_item(value, at) or name, cover, depth + 1)
            for at, item in enumerate(value)
        ]
        return items if isinstance(value, list) else tuple(items)
    if type(value) in (str, int) and is_secret(name) and _could_be_secret(name, str(value)):
        return cover(str(value))
    if isinstance(value, str) and _MAY_HOLD_ONE.search(value):
        return _in_text(str(value), cover, depth)
    return value


def _could_be_secret(name: str, text: str) -> bool:
    """False for a switch, and for a short number such as a token's id."""
    is_short_number = text.isdecimal() and len(text) <= 6 and "pass" not in name.lower()
    return not is_short_number and text.lower() not in ("", "none", "null", "true", "false")


def _name_of_item(items: list[Any] | tuple[Any, ...], at: int) -> str:
    """The item before this one, if that names it: `["api_key", X]` or `[..., "--api-key", X]`."""
    before = items[at - 1] if at else None
    if isinstance(before, str) and (len(items) == 2 or before.startswith("--")):
        return before if is_secret(before) else ""
    return ""


def _in_text(text: str, cover: Callable[[str], str], depth: int) -> str:
    if text.startswith(("{", "[")) and _HAS_A_CLUE.search(text):
        try:
            parsed = json.loads(text)
        except (ValueError, RecursionError):
            pass
        else:
            covered = _replaced(parsed, "", cover, depth + 1)
            return text if covered == parsed else json.dumps(covered, ensure_ascii=False)

    def cover_group(match: re.Match[str], group: str = "secret") -> str:
        start, end = match.span(group)
        return (
            match.string[match.start() : start]
            + cover(match[group])
            + match.string[end : match.end()]
        )

    def cover_assigned(match: re.Match[str]) -> str:
        if not is_secret(match["name"]) or not (match["quoted"] or _is_bare_secret(match)):
            return match[0]
        return cover_group(match, "quoted" if match["quoted"] else "bare")

    text = _SEAL.sub(lambda seal: cover(seal[0]), text)
    if _HAS_A_CLUE.search(text):
        text = _ASSIGNMENT.sub(cover_assigned, text)
    for shape in _SHAPES:
        text = shape.sub(cover_group, text)
    return text


def _is_bare_secret(match: re.Match[str]) -> bool:
    """Whether an unquoted value is a credential, rather than code or a sentence's next word."""
    name, link, value = match["name"], match["link"], match["bare"]
    if link == " ":
        return name.startswith("--") and not value.startswith("-")
    is_code = value.startswith("=") or name in value
    if is_code or not _could_be_secret(name, value):
        return False
    if link == "=" or name.lower() == "authorization":
        return True
    return len(value) >= 6 and not value.rstrip(".").isalpha()
