"""What differs between two trees of settings, and how that reads in a sentence."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from itertools import takewhile
from typing import Any

from whymiss import prose


class _Unset(Enum):
    UNSET = "(not set)"

    def __str__(self) -> str:
        return self.value


UNSET = _Unset.UNSET
"""Stands where one side has no such name. None is a value like any other."""

_SECRET = re.compile(
    r"(api_?key|secret|password|access_key|(?:^|[._])(?:hf|auth|access|hub)_token$|credential)",
    re.I,
)
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_NAMES_A_HOST = re.compile(r"(?:^|[._])(?:host|hostname|ips?|addr|address|port|node_name)$", re.I)
_ADDRESS = re.compile(
    r"(?<![\w.])(?:(?:25[0-5]|2[0-4]\d|1?\d?\d)\.){3}\d{1,3}(?![\w.])"
    r"|^\[?(?:[0-9a-f]{0,4}:){3,7}[0-9a-f]{1,4}\]?(?::\d+)?$"
    r"|\.(?:svc|cluster\.local|internal)\b"
    r"|^(?:tcp|ipc)://",
    re.I,
)
_HOME = re.compile(r"/(?:home|Users)/")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)


@dataclass(frozen=True)
class Change:
    name: str
    before: Any
    after: Any

    @property
    def comes_or_goes(self) -> bool:
        return self.before is UNSET or self.after is UNSET

    @property
    def public_values(self) -> tuple[Any, Any]:
        return public(self.name, self.before), public(self.name, self.after)

    def __str__(self) -> str:
        name, before, after = self.name, self.before, self.after
        if _SECRET.search(name):
            return f"{name} changed"
        if isinstance(before, list) and isinstance(after, list) and len(before + after) > 8:
            return f"{name} {_list_difference(before, after)}"
        if isinstance(after, dict) and not _holds_anything(before):
            return f"{name} was turned on"
        if isinstance(before, dict) and not _holds_anything(after):
            return f"{name} was turned off"
        old, new = shown(name, before), shown(name, after)
        return f"{name} changed" if old == new else f"{name} changed from {old} to {new}"


def between(before: Any, after: Any, name: str = "") -> Iterator[Change]:
    """The leaves that differ. A section that only one side has is a single change."""
    if _same(before, after):
        return
    # An empty section is one that is off, but an empty group, such as `config`, just lacks fields.
    is_group = "." not in name
    if isinstance(before, dict) and isinstance(after, dict) and (is_group or (before and after)):
        keys = list({**before, **after})
    else:
        keys = _only_key(before, after) or _only_key(after, before)
    if not keys:
        yield Change(name, before, after)
    for key in keys:
        yield from between(_child(before, key), _child(after, key), _dotted(name, key))


def leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(tree, dict):
        yield name, tree
        return
    for key, value in tree.items():
        yield from leaves(value, _dotted(name, key))


def public(name: str, value: Any) -> Any:
    """A value that may be shown. Older releases wrote credentials among their factors."""
    if value is UNSET:
        return None
    if isinstance(value, dict):
        return {key: public(_dotted(name, key), item) for key, item in value.items()}
    if _SECRET.search(name) and value not in (None, True, False):
        return "(hidden)"
    return _LOGIN_IN_URL.sub("(hidden)", value) if isinstance(value, str) else value


def shown(name: str, value: Any) -> str:
    if value is UNSET:
        return "unset"
    value = public(name, value)
    if isinstance(value, str) and re.fullmatch(r"[0-9a-f]{32,}", value):
        return value[:10]
    return prose.shorten(value if value and isinstance(value, str) else repr(value), 70)


def moved_prefix(before: Any, after: Any) -> tuple[str, str] | None:
    """The two prefixes, if these are one path under different roots."""
    if not (isinstance(before, str) and isinstance(after, str)) or before == after:
        return None
    old, new = before.split("/"), after.split("/")
    shared = sum(takewhile(bool, map(str.__eq__, reversed(old), reversed(new))))
    if not shared or shared >= min(len(old), len(new)) or not any(old[-shared:]):
        return None
    rooted = any(path.startswith(("/", "~", "<")) for path in (before, after))
    return ("/".join(old[:-shared]) or "/", "/".join(new[:-shared]) or "/") if rooted else None


def looks_specific_to_a_host(change: Change) -> bool:
    if moved_prefix(change.before, change.after) or _NAMES_A_HOST.search(change.name):
        return True
    return any(names_a_host(change.name, value) for value in (change.before, change.after))


def names_a_host(name: str, value: Any) -> bool:
    """Whether a value holds an address, a random id or someone's home folder."""
    if not isinstance(value, str) or "version" in name.lower():  # 12.4.1.3 is no address.
        return False
    local = value.startswith(("127.", "0.0.0.0"))
    return not local and bool(_ADDRESS.search(value) or _UUID.search(value) or _HOME.match(value))


def fingerprint(value: Any) -> str:
    """Equal where vLLM's hash would be: 1, 1.0 and True differ, and NaN equals itself."""
    return json.dumps(value, sort_keys=True, default=str)


def _holds_anything(value: Any) -> bool:
    return value is not UNSET and bool(value)


def _same(before: Any, after: Any) -> bool:
    return fingerprint(before) == fingerprint(after)


def _only_key(section: Any, other: Any) -> list[str]:
    """A section that appears with one setting is named by that setting."""
    alone = isinstance(section, dict) and len(section) == 1 and not _holds_anything(other)
    return list(section) if alone else []


def _child(tree: Any, key: str) -> Any:
    return tree.get(key, UNSET) if isinstance(tree, dict) else UNSET


def _dotted(name: str, key: str) -> str:
    return f"{name}.{key}" if name else key


def _list_difference(before: list[Any], after: list[Any]) -> str:
    old, new = (dict.fromkeys(map(str, items)) for items in (before, after))
    sides = {"gained": [x for x in new if x not in old], "lost": [x for x in old if x not in new]}
    parts = [
        f"{verb} {prose.listing(map(prose.shorten, items), 4)}"
        for verb, items in sides.items()
        if items
    ]
    return ", and ".join(parts) or "holds the same items in another order or number"
