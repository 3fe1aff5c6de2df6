"""`Sensitive`: text that holds some of the user's input, which a redacted report leaves out."""

import re
from collections.abc import Callable, Iterable
from typing import Any, Self

OMITTED = "[redacted]"

# Booleans, None and release numbers say nothing about anyone's data.
_IMPERSONAL = re.compile(
    r"True|False|None|v?\d{1,4}\.\d{1,3}\.\d{1,3}(?:[.+]?(?:rc|dev|cpu|cu)\d*)*"
)
_NUMBER = re.compile(r"-?\d+(?:\.\d*)?(?:e[+-]?\d+)?")
# Any subscript but a small index. The name of an environment variable is a setting's.
_KEY = re.compile(
    r"""(?<!environ)\[(?!-?\d{1,3}\])(?:b?'(?:[^'\\]|\\.)*'\]|b?"(?:[^"\\]|\\.)*"\]|.*)""", re.S
)
# What getattr was given, which need not be an identifier.
_ODD_ATTRIBUTE = re.compile(r"""(?<=, )['"].*|(?<=\.)\w*[^\w\s.,()\[\]<>=].*""", re.S)
# File names are public. The keys of a map of labels are data, even where they look like names.
_SETTING = re.compile(
    r"code\.files\..*|[\w ]+$|\w+(?:(?<!label2id)\.[\w-]+(?![^.])(?![\w.-]*@))*", re.S
)


class Sensitive(str):
    """A string, with what stands in its place in a redacted report.

    `+`, `fill`, `joined`, `prose.shorten` and `prose.listing` keep both. An f-string would keep
    only the private one, so it raises. `str`, `str.join`, slicing and the like give plain text.
    """

    redacted: str

    def __new__(cls, text: object, redacted: str = OMITTED) -> Self:
        quote = super().__new__(cls, text)
        quote.redacted = redacted
        return quote

    def __format__(self, specification: str) -> str:
        raise TypeError("Formatting a Sensitive string would make it public. Use sensitive.fill.")

    def __add__(self, other: str) -> str:
        return joined("", [self, other])

    def __radd__(self, other: str) -> str:
        return joined("", [other, self])


def derived(function: Callable[..., str], *parts: Any) -> str:
    """Call `function(*parts)`, and return a Sensitive string if any part is one."""
    text = function(*(str(part) if isinstance(part, Sensitive) else part for part in parts))
    if not any(isinstance(part, Sensitive) for part in parts):
        return text
    stand_ins = (part.redacted if isinstance(part, Sensitive) else part for part in parts)
    return Sensitive(text, function(*stand_ins))


def fill(template: str, *parts: object, **named: object) -> str:
    """Format a template as `str.format` does, keeping any Sensitive string's redacted form."""

    def formatted(*values: object) -> str:
        by_name = dict(zip(named, values[len(parts) :], strict=True))
        return template.format(*values[: len(parts)], **by_name)

    return derived(formatted, *parts, *named.values())


def joined(separator: str, parts: Iterable[str]) -> str:
    """Join parts as `str.join` does, keeping any Sensitive string's redacted form."""
    return derived(lambda *texts: separator.join(texts), *parts)


def value(text: str, *, numbers_are_public: bool = False) -> Sensitive:
    """Quote a printed value. A setting's number is public, but an argument's may be anything."""
    public = _IMPERSONAL.fullmatch(text) or (numbers_are_public and _NUMBER.fullmatch(text))
    return Sensitive(text, text if public else OMITTED)


def expression(name: str) -> Sensitive:
    """Quote a name such as `batch['user']`: its variables are public and its keys are not."""
    without_keys = _KEY.sub(OMITTED, name)
    return Sensitive(name, _ODD_ATTRIBUTE.sub(OMITTED, without_keys))


def setting(name: str) -> Sensitive:
    """Quote a setting's dotted name, which is public as far as it is made of identifiers."""
    public = match[0] if (match := _SETTING.match(name)) else ""
    return Sensitive(name, name if public == name else f"{public}.{OMITTED}".lstrip("."))
