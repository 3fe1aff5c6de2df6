"""Hiding passwords, tokens and signed URLs, which settings and logs often hold."""

import hashlib
import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

HIDDEN = "(hidden)"

_MAX_DEPTH = 100
_MOST_VALUES = 8
"""That one flag of a command line may take."""
_SECRET_NAME = re.compile(
    r"(?:^|_)(?:secrets?|credentials?|passwords?)(?:_|$)"
    r"|(?:api|access|account|private|secret|license|master|subscription|functions|ssh|signing"
    r"|encryption|openai|anthropic)_?keys?(?:_id)?$"
    r"|(?:password|passwd|passphrase|secret|token)(?:_\d+|_value)?$"
    r"|(?:^|_)(?:auth|authorization|cookies?|(?:auth|api|access)_tokens)$|_pwd$"
)
# In code these endings are harmless, but not in an environment variable.
_SECRET_VARIABLE = re.compile(r"(?<![a-z])[A-Z][A-Z\d_]*(?<!CACHE)(?<!PUBLIC)_(?:KEY|PASS)$")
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
        # A login in a URL: a user and a password, or a token alone.
        rf"""://(?P<secret>{_UNSEALED}(?:[^/\s"':@]*:(?!\d+/)[^\s"']{{1,500}}"""
        r"|[\w-]{16,500}))@(?=[\w\[])",
        r"(?i:[?&;](?:[\w-]{0,20}(?:signature|credential|token|key-pair-id|secret)|sig|key))="
        rf"""(?P<secret>{_UNSEALED}[^&\s"'\\]+)""",
        r"""(?i:\b(?:authorization: +(?:[a-z]+ +)?|cookie: +))"""
        rf"""(?P<secret>{_UNSEALED}(?!Bearer )[^\n"'\\]{{4,}})""",
        r"\b[Bb]earer\s+(?P<secret>(?![a-zA-Z][a-z]{0,14}\b(?![.-]\w))[\w.~+/=-]{4,})",
        r"\bBasic\s+(?P<secret>(?=\w*[a-z]\w*[A-Z\d])[A-Za-z\d+/]{8,}=*)",
        rf"-----BEGIN [A-Z ]*PRIVATE KEY-----(?P<secret>{_UNSEALED}[^-]+)",
        r"(?<![\w-])(?P<secret>hf_[A-Za-z\d]{20,}|sk-[\w-]{16,}|gh[pousr]_\w{20,}|AKIA[A-Z\d]{16}"
        r"|github_pat_\w{20,}|xox[abp]-[\w-]{10,}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)",
    )
]
_CLUE = r"(?i:key|token|secret|pass|pwd|auth|cookie|credential)"
# `name='value'`, `"name": "value"`, `L['name'] == 'value'`, `NAME=value` and `--name value`.
_ASSIGNMENT = re.compile(
    rf"(?<![\w-])(?P<name>(?=[\w-]{{0,60}}?{_CLUE})[\w-]{{1,80}})"
    r"""(?:\\?['"]?\]?\s?(?:==?|:)\s?\[?\\?(?P<quote>['"])"""
    rf"(?P<quoted>{_UNSEALED}(?:(?!\\?(?P=quote)).){{1,4000}})"
    rf"""|(?P<link>=|: | )(?P<bare>{_UNSEALED}[^\s,;&'"()\[\]{{}}\\][^\s,;&'")\]}}\\]*))"""
)
# An attribute, a call, a tensor's type in a graph, or a special token.
_CODE = re.compile(r"(?:self|torch)\.[\w.(]+|\w+\d\[.*|<.*>|\[.*\]|[lL]_\w+_|Bearer|Basic")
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


def spans(text: str) -> list[tuple[int, int]]:
    """Where each credential in a text starts and ends, in order. They may overlap."""
    if not _MAY_HOLD_ONE.search(text):
        return []
    found = [match.span("secret") for shape in _SHAPES for match in shape.finditer(text)]
    if _HAS_A_CLUE.search(text):
        assignments = _ASSIGNMENT.finditer(text)
        found += [match.span(group) for match in assignments if (group := _secret_group(match))]
    return sorted(found)


@lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    """Whether a setting, header or variable of this name holds a credential."""
    words = _WORD_BREAK.sub("_", name).strip("_").lower()
    return bool(
        _SECRET_NAME.search(words) or _SECRET_VARIABLE.search(name)
    ) and not _VOCABULARY.search(words)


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
        # Kubernetes lists a variable as its name and its value.
        names = {"value": str(value["name"])} if "name" in value else {}
        return {
            _replaced(key, "", cover, depth + 1): _replaced(
                item, name if is_secret(name) else names.get(key, str(key)), cover, depth + 1
            )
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
    """False for a switch, for code, and for what may be one of a model's tokens or its id."""
    word = text.strip("'\"")
    if word.lower() in ("", "0", "1", "none", "null", "true", "false") or _CODE.fullmatch(word):
        return False
    return "token" not in name.lower() or len(word) > (6 if word.isdecimal() else 4)


def _name_of_item(items: list[Any] | tuple[Any, ...], at: int) -> str:
    """The item before this one, if that names it: `["api_key", X]` or `[..., "--api-key", X]`."""
    earlier = [item for item in items[max(at - _MOST_VALUES, 0) : at] if isinstance(item, str)]
    flags = [item for item in earlier if item.startswith("--")]
    if not earlier or (isinstance(items[at], str) and items[at].startswith("--")):
        return ""
    names = earlier if len(items) == 2 else flags
    return names[-1] if names and is_secret(names[-1]) else ""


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
        return cover_group(match, group) if (group := _secret_group(match)) else match[0]

    text = _SEAL.sub(lambda seal: cover(seal[0]), text)
    for shape in _SHAPES:
        text = shape.sub(cover_group, text)
    return _ASSIGNMENT.sub(cover_assigned, text) if _HAS_A_CLUE.search(text) else text


def _secret_group(match: re.Match[str]) -> str | None:
    """The group of an assignment that holds a credential, if it assigns one."""
    group, name = "quoted" if match["quoted"] else "bare", match["name"]
    is_one = is_secret(name) and _could_be_secret(name, match[group])
    return group if is_one and not _is_prose(match) else None


def _is_prose(match: re.Match[str]) -> bool:
    """Whether what follows a credential's name is a variable or a sentence's next word."""
    name, link, value = match["name"], match["link"], match["bare"]
    if link == " ":
        return not name.startswith("--") or value.startswith("-")
    if link == "=":
        return value == name or value.startswith("=")
    return link == ": " and (len(value) < 6 or value.rstrip(".").isalpha())
