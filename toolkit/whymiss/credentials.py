"""Finds and masks passwords, tokens and signed URLs, by their format, name or place in JSON."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

Span = tuple[int, int]

_RANDOM = r"(?=[\w-]{0,20}[A-Za-z\d]{16})[\w-]+"
"""Has a long run of letters and digits, as the name of a model or a variable does not."""
# The prefix of each well-known kind of key, and what follows it.
_KEYS = {
    **dict.fromkeys(("sk_live_", "sk_test_", "rk_live_", "whsec_", "gsk_", "xai-"), _RANDOM),
    **dict.fromkeys(("pplx-", "nvapi-", "r8_", "lsv2_", r"ya29\."), _RANDOM),
    **dict.fromkeys(("sk-", "glpat-"), r"[\w-]{16,}"),
    **dict.fromkeys(("gh[pousr]_", "github_pat_"), r"\w{20,}"),
    "hf_": r"[A-Za-z\d]{20,}",
    "AKIA": r"[A-Z\d]{16}",
    "xox[abp]-": r"[\w-]{10,}",
    "AIza": r"[\w-]{30,}",
    "eyJ": r"[\w-]{8,}\.[\w-]{8,}\.[\w-]+",
}
KEY_PREFIX = re.compile("|".join([*_KEYS, ""]))
"""The start that all keys of one kind share, if any."""
_MOST_VALUES = 8
"""That one flag of a command line may take."""
_SCHEMA_WORDS = {"type", "title", "description", "format", "required", "minLength", "maxLength"}
"""Under a credential's name, these describe it and do not hold it."""

_LONGEST = 4000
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
# An attribute, a call, a tensor's type in a graph, or a special token.
_CODE = re.compile(r"(?:self|torch)\.[\w.(]+|\w+\d\[.*|<.*>|\[.*\]|[lL]_\w+_|Bearer|Basic")

# Each pattern is tried only where its keyword stands in the lowered text, which is quick to search.
_START = r"(?:(?<![\w-])|(?<=\\[nrt]))"
_PATTERNS = [
    (re.compile(keyword), re.compile(pattern, re.ASCII))
    for keyword, pattern in {
        # A login in a URL: a user and a password, or a token alone.
        b"://": r"""://((?:[^/\s"':@]*:(?!\d+/)[^\s"']{1,500}|[\w-]{16,500}))@(?=[\w\[])""",
        b"authorization: ": r"""(?i)\w+: +(?:[a-z]+ +)?+((?!Bearer )[^\n"'\\]{4,})""",
        b"cookie: ": r"""\w+: +([^\n"'\\]{4,})""",
        b"bearer": _START + r"[Bb]earer\s+((?![a-zA-Z][a-z]{0,14}\b(?![.-]\w))[\w.~+/=-]{4,})",
        b"basic": _START + r"Basic\s+((?=\w*[a-z]\w*[A-Z\d])[A-Za-z\d+/]{8,}=*)",
        b"private key-----": r"PRIVATE KEY-----(?<!END PRIVATE KEY-----)(?=\s|\\+[nr])([^-]+)",
        **{key.lower().encode(): f"{_START}({key}{rest})" for key, rest in _KEYS.items()},
    }.items()
]
_NAME_KEYWORDS = [
    re.compile(keyword)
    for keyword in (
        rb"key(?=s?(?:id)?[^a-z])",
        rb"token(?=(?:s|value)?[^a-z])",
        rb"pass(?=w|phrase|[^a-z])",
        rb"auth(?=(?:orization)?[^a-z])",
        rb"sig(?=(?:nature)?=)",
        *(b"secret", b"credential", b"cookie", b"pwd"),
    )
]
_ANY_KEYWORD = re.compile(
    b"|".join(keyword.pattern for keyword in [*dict(_PATTERNS), *_NAME_KEYWORDS])
)
_SHORT = 400
"""Up to this length, one search for any keyword is quicker than one for each."""
_NAME = re.compile(r"[\w-]{0,80}", re.ASCII)
_IN_A_QUERY = re.compile(
    r"(?<=[?&;])(?i:[\w-]{0,20}(?:signature|credential|token|key-pair-id|secret)|sig|key)="
    r"""([^&\s"'\\]+)"""
)

# JSON may be cut short, indented, written as Python does, or escaped inside other JSON.
_QUOTE = r"""\\*+["']"""
_GAP = r"(?:\s|\\+[nrt])*+"
_STRING = rf"(?P<quote>{_QUOTE})(?P<quoted>(?:(?!(?<!\\)(?P=quote)).){{0,{_LONGEST}}})(?P=quote)?"
_TYPE = r"""(?::[A-Za-z_.\[\]|&? \t]{1,40}?| +string)(?=[ \t]=|=\\*["'])"""
_SIGN = r":=|=>|==?|:"
_SPACE = r"(?:[ \t]|\\+t)"
# What follows the name in `name: str = 'value'`, `"name": [...]`, `L['name'] == 'value'`,
# `"name": 12`, `NAME = value`, `**name:** value` and `--name value`.
_ASSIGNED = re.compile(
    rf"(?:{_QUOTE}|{_TYPE})?\]?(?:\*\*)?{_GAP}(?:{_SIGN})(?:\*\*)?{_GAP}"
    rf"(?:{_STRING}|(?P<opening>[\[{{]))"
    rf"|{_QUOTE}\s*:\s*(?P<number>\d+)"
    rf"|(?:{_TYPE})?\]?(?:\*\*)?(?P<link>{_SPACE}*+(?::?=|:(?:\*\*)?{_SPACE}){_SPACE}*+| is | )`?"
    r"""(?P<bare>[^\s,;&'"`()\[\]{}\\][^\s,;&'"`)\]}\\]*)"""
)
_EXPRESSION = re.compile(r"[\w.]+[(\[].*|[A-Za-z]{0,15}\d{0,2}(?:[_.][A-Za-z]{0,15}\d{0,2})+")
_WORD_BEFORE = re.compile(r"(?P<words>[A-Za-z]+ )\Z")
_NEXT_ITEM = re.compile(rf"{_GAP},{_GAP}{_STRING}(?P<closing>{_GAP}[\])])?")
_JSON_PART = re.compile(rf"{_STRING}(?P<colon>\s*:)?|(?P<number>\d+)|(?P<bracket>[\[\]{{}}])")
_AFTER_A_WORD = re.compile(rf"(?P<words>{_QUOTE}[\w .-]*?[ .])\Z")
_OPENS_A_PAIR = re.compile(rf"(?<!required\W: )(?<!required\W:)[\[(]{_GAP}{_QUOTE}\Z")
_IS_THE_NAME = re.compile(rf"\bname(?:{_QUOTE})?\s*:\s*(?:{_QUOTE})?\Z")
_THE_VALUE = re.compile(rf"\bvalue(?=(?:{_QUOTE})?\s*:)")
_END_OF_NAME = re.compile(_QUOTE)

HIDDEN = "(hidden)"

Mask = Callable[[str], str]
"""Gives what to put in a credential's place."""

_MAX_DEPTH = 100
_SHORTEST = 6
"""No shorter text can both hold a credential and show that it is one."""
_DIGEST = re.compile(r"\(hidden [0-9a-f]{6}\)")
_RUN = re.compile(r"\\[nrt]|([A-Za-z\d]{3,})")
# A word or a variable's name is hidden where it stands for a credential, but not elsewhere.
_ORDINARY = re.compile(r"[A-Za-z][a-z]{0,14}\d{0,2}(?:[_.][A-Za-z]{0,15}\d{0,2})*|\(hidden.*")


def _find_spans(text: str) -> list[Span]:
    """Find where each credential in a text starts and ends, in no order. They may overlap."""
    if len(text) < _SHORT and _has_no_keyword(text):
        return []
    lowered = text.encode("ascii", "replace").lower()
    found = [
        match.span(1)
        for keyword, shape in _PATTERNS
        for hit in keyword.finditer(lowered)
        if (match := shape.match(text, hit.start()))
    ]
    for at in [hit.start() for keyword in _NAME_KEYWORDS for hit in keyword.finditer(lowered)]:
        start = at - len(_name_at(text[max(at - 60, 0) : at][::-1], 0))
        found += _values_of_name(text, start, _name_at(text, start))
    return [(start, end) for start, end in found if not text.startswith("(hidden", start)]


@lru_cache(maxsize=4096)  # The same names and values recur throughout a file.
def _has_no_keyword(text: str) -> bool:
    return not may_hold_secret(text.encode("ascii", "replace"))


def may_hold_secret(data: bytes) -> bool:
    """Tell whether some bytes are worth searching."""
    return _ANY_KEYWORD.search(data.lower()) is not None


@lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    """Tell whether a setting, header or variable of this name holds a credential."""
    words = _WORD_BREAK.sub("_", name).strip("_").lower()
    return bool(
        _SECRET_NAME.search(words) or _SECRET_VARIABLE.search(name)
    ) and not _VOCABULARY.search(words)


def _could_be_secret(name: str, text: str) -> bool:
    """Rule out a switch, code, and what may be one of a model's tokens or its id."""
    word = text.strip("'\"")
    if word.lower() in ("", "0", "1", "none", "null", "true", "false") or _CODE.fullmatch(word):
        return False
    return "token" not in name.lower() or len(word) > (6 if word.isdecimal() else 4)


def _name_at(text: str, start: int) -> str:
    return match[0] if (match := _NAME.match(text, start)) else ""


def _values_of_name(text: str, start: int, name: str) -> Iterator[Span]:
    """Yield the credentials that a name gives away, if it is a credential's."""
    if query := _IN_A_QUERY.match(text, start):
        yield query.span(1)
    end, before = start + len(name), text[max(start - 80, 0) : start]
    closing = _END_OF_NAME.match(text, end)
    longer = _AFTER_A_WORD.search(before) if closing else None
    if longer := longer or (_WORD_BEFORE.search(before) if name.lower() == "key" else None):
        name = longer["words"] + name
    if not is_secret(name):
        return
    values = list(_assigned_values(text, end, name))
    if _IS_THE_NAME.search(before):
        values += _value_beside_name(text, start, name)
    elif closing and name.startswith("--"):
        values += _arguments(text, closing.end())
    elif closing and _OPENS_A_PAIR.search(before):
        item = _NEXT_ITEM.match(text, closing.end())
        values += [item.span("quoted")] if item and item["closing"] else []
    yield from (span for span in values if _could_be_secret(name, text[slice(*span)]))


def _assigned_values(text: str, end: int, name: str) -> Iterator[Span]:
    if not (match := _ASSIGNED.match(text, end)):
        return
    if match["opening"]:
        yield from _contents(text, match.start("opening"))
    elif match["quote"] or match["number"]:
        yield match.span("quoted" if match["quote"] else "number")
    elif not _is_prose(name, match["link"], match["bare"]):
        yield match.span("bare")


def _contents(text: str, start: int) -> Iterator[Span]:
    """Yield the strings and numbers in an array or an object, apart from its keys."""
    depth, key = 0, ""
    for part in _JSON_PART.finditer(text, start, start + 5 * _LONGEST):
        if part["bracket"]:
            depth += 1 if part["bracket"] in "[{" else -1
            if not depth:
                return
        elif part["colon"]:
            key = part["quoted"]
        elif key not in _SCHEMA_WORDS and (part["quote"] or len(part[0]) > 3):
            yield part.span("quoted" if part["quote"] else "number")


def _value_beside_name(text: str, start: int, name: str) -> Iterator[Span]:
    """Yield the `value` that goes with a `name`, as Kubernetes lists a variable."""
    low, high = max(start - _LONGEST, 0), start + _LONGEST
    # In YAML, the next item ends it as a brace does in JSON.
    ending = re.compile(r"[{}]|(?:\n|\\n) *- ").search(text, start, high)
    opening = text.rfind("{", low, start)
    is_inside = opening >= 0 and "}" not in text[opening:start]
    for value in _THE_VALUE.finditer(
        text, opening if is_inside else start, ending.start() if ending else high
    ):
        yield from _assigned_values(text, value.end(), name)


def _arguments(text: str, end: int) -> Iterator[Span]:
    """Yield the items that follow a flag in a list, up to the next flag."""
    for _ in range(_MOST_VALUES):
        item = _NEXT_ITEM.match(text, end)
        if not item or item["quoted"].startswith("--"):
            return
        yield item.span("quoted")
        if item["closing"]:
            return
        end = item.end()


def _is_prose(name: str, link: str, value: str) -> bool:
    """Tell whether what follows a credential's name is a variable or a sentence's next word."""
    if link == " ":
        return not name.startswith("--") or value.startswith("-")
    if "=" in link and (value == name or value.startswith(("=", ">"))):
        return True
    if link == "=":
        return False
    is_word = value.rstrip(".").isalpha() and len(value) < 20
    if "=" in link:  # With spaces it may be code, in which a token is seldom a credential.
        return bool(_EXPRESSION.fullmatch(value)) or (is_word and "token" in name.lower())
    if link == " is ":
        return is_word or len(value) < 12 or bool(_EXPRESSION.fullmatch(value))
    return len(value) < 6 or is_word


def hidden(value: Any, name: str = "") -> Any:
    """Replace each credential in a value, or in a text, with "(hidden)"."""
    is_short = type(value) is str and not name and len(value) < _SHORT
    if is_short and _has_no_keyword(value) and "(hidden " not in value:
        return value  # As nearly every text of a report is.
    return Secrets().masked(value, hide, name)


def hidden_with_digest(value: Any, name: str = "") -> Any:
    """Replace each credential with a short checksum of it, so that a change still shows."""
    return Secrets(value).masked(value, hide_with_digest, name)


def each_hidden_with_digest(values: Iterable[Any]) -> list[Any]:
    """Apply `hidden_with_digest` to each value of a column, searching repeats only once."""
    return list(Secrets().masked(list(values), hide_with_digest, by_name=False))


def hide(_secret: str) -> str:
    return HIDDEN


@lru_cache(maxsize=4096)
def hide_with_digest(secret: str) -> str:
    if _DIGEST.fullmatch(secret):
        return secret
    digest = hashlib.pbkdf2_hmac("sha256", secret.encode(errors="replace"), b"whymiss", 5_000)
    return f"(hidden {digest[:3].hex()})"


class Secrets:
    """Collects the credentials in some values, to hide them wherever else they stand.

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
        found = _find_spans(text)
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

    def masked(self, value: Any, mask: Mask, name: str = "", *, by_name: bool = True) -> Any:
        """Return a text, or plain data, with `cover(secret)` in the place of each credential."""
        done: dict[str, str] = {}

        def in_text(text: str) -> str:
            if text not in done:
                done[text] = self._masked_text(text, mask)
            return text if done[text] == text else done[text]

        return _walk(value, name if by_name else None, mask, in_text, 0)

    def _masked_text(self, text: str, mask: Mask) -> str:
        if mask is hide and "(hidden " in text:
            text = _DIGEST.sub(HIDDEN, text)
        parts, done = [], 0
        for start, end in self.spans(text):
            parts += [text[done:start], mask(text[start:end])]
            done = end
        return "".join([*parts, text[done:]]) if parts else text

    def _learn_in(self, text: str) -> str:
        for start, end in _find_spans(text):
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


def _walk(value: Any, name: str | None, mask: Mask, in_text: Mask, depth: int) -> Any:
    """Copy plain data, covering each value that a name gives away. With None, no name does."""
    if depth > _MAX_DEPTH:
        return mask(str(value))
    if isinstance(value, dict):
        return {
            _walk(key, None, mask, in_text, depth + 1): _walk(
                item, _name_of_entry(value, key, name), mask, in_text, depth + 1
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [
            _walk(item, _name_of_item(value, at, name), mask, in_text, depth + 1)
            for at, item in enumerate(value)
        ]
        return items if isinstance(value, list) else tuple(items)
    is_plain = type(value) in (str, int)
    if name and is_plain and is_secret(name) and _could_be_secret(name, text := str(value)):
        # A repr keeps its quotes, so that the same secret is covered alike in other texts.
        quote = text[0] if text[0] == text[-1] in "'\"" else ""
        return quote + mask(text[1:-1] if quote else text) + quote
    return in_text(value) if isinstance(value, str) and len(value) >= _SHORTEST else value


def _name_of_entry(entries: dict[Any, Any], key: object, outer: str | None) -> str | None:
    """Return the name that says whether a dict's value is a credential."""
    if outer is None or (is_secret(outer) and key not in _SCHEMA_WORDS):
        return outer
    # Kubernetes lists a variable as its name and its value.
    return str(entries["name"] if key == "value" and "name" in entries else key)


def _name_of_item(items: list[Any] | tuple[Any, ...], at: int, outer: str | None) -> str | None:
    """Return the item that names this one: `["api_key", X]` or `[..., "--api-key", X]`."""
    if outer is None or not at:
        return outer
    before = items[max(at - _MOST_VALUES, 0) : at]
    earlier = [item for item in before if isinstance(item, str)]
    if not earlier or (isinstance(items[at], str) and items[at].startswith("--")):
        return outer
    names = earlier if len(items) == 2 else [item for item in earlier if item.startswith("--")]
    return names[-1] if names and " " not in names[-1] and is_secret(names[-1]) else outer
