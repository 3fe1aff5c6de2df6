"""`Change`: one difference between two runs, and how to find and untangle such differences."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar

from whymiss.findings import Cause, grouped

Key = TypeVar("Key")


class _Unset(Enum):
    UNSET = "(not set)"

    def __str__(self) -> str:
        return self.value


UNSET = _Unset.UNSET
"""The value of a name that only the other side has."""


@dataclass(frozen=True)
class Change:
    """One named thing, with its value before and after. In a trace, None is a value not logged."""

    cause: Cause
    subject: str
    before: Any = None
    after: Any = None
    aspect: str = ""
    """Which kind of its cause this is, such as `length` or `size_one`."""
    likewise: tuple[str, ...] = ()
    """Other inputs that changed in the same way."""
    is_suspect: bool = False
    """Whether this is one of several differences, and the records do not say which counted."""

    @property
    def comes_or_goes(self) -> bool:
        return self.before is UNSET or self.after is UNSET


def differing(
    before: Mapping[Key, Any], after: Mapping[Key, Any], *, in_both: bool = False
) -> Iterator[tuple[Key, Any, Any]]:
    """Each key whose value differs, with both values. `in_both` skips a key that one side lacks."""
    for key in {**after, **before}:
        old, new = before.get(key, UNSET), after.get(key, UNSET)
        if old != new and not (in_both and (old is UNSET or new is UNSET)):
            yield key, old, new


def between(before: Any, after: Any, name: str = "") -> Iterator[Change]:
    """The leaves that differ between two trees of settings, by dotted name.

    A section that only one side has is a single change.
    """
    if fingerprint(before) == fingerprint(after):
        return
    # An empty section is one that is off, but an empty group, such as `config`, just lacks fields.
    is_group = "." not in name
    if isinstance(before, dict) and isinstance(after, dict) and (is_group or (before and after)):
        keys = list({**before, **after})
    else:
        keys = _only_key(before, after) or _only_key(after, before)
    if not keys:
        yield Change(Cause.SETTING, name, before, after)
    for key in keys:
        yield from between(_child(before, key), _child(after, key), _dotted(name, key))


def roots(
    found: Sequence[Change], cause_of: Callable[[Change], Change | None]
) -> list[tuple[Change, list[Change]]]:
    """The root causes among `found`, each with its consequences.

    `cause_of` gives the change that directly brought one about, if any did.
    """
    parents = {id(change): cause_of(change) for change in found}

    def root_of(change: Change) -> int:
        passed = set()
        while (parent := parents[id(change)]) and id(change) not in passed:
            passed.add(id(change))
            change = parent
        return id(change)

    families = grouped(found, root_of)
    return [
        (change, [other for other in families[id(change)] if other is not change])
        for change in found
        if id(change) in families
    ]


def leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each value in a tree of settings, by dotted name."""
    if not isinstance(tree, dict):
        yield name, tree
        return
    for key, value in tree.items():
        yield from leaves(value, _dotted(name, key))


def fingerprint(value: Any) -> str:
    """A value as text that is equal where vLLM's hash would be: 1, 1.0 and True all differ."""
    return json.dumps(value, sort_keys=True, default=str)


def is_on(section: Any) -> bool:
    return section is not UNSET and bool(section)


def _only_key(section: Any, other: Any) -> list[str]:
    """The key of a section that appears with a single setting, which then names the change."""
    alone = isinstance(section, dict) and len(section) == 1 and not is_on(other)
    return list(section) if alone else []


def _child(tree: Any, key: str) -> Any:
    return tree.get(key, UNSET) if isinstance(tree, dict) else UNSET


def _dotted(name: str, key: str) -> str:
    return f"{name}.{key}" if name else key
