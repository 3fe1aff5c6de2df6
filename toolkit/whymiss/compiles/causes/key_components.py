"""Comparing disk-cache keys, component by component."""

import re
from functools import lru_cache
from typing import NamedTuple

from whymiss import prose
from whymiss.changes import Change, differing
from whymiss.compiles.model import Compile, Lookup
from whymiss.findings import Cause

_COMPONENT = re.compile(r"\[(\w+)\] (.+?): ?(.*)", re.S)


class _ParsedKey(NamedTuple):
    hashes: dict[str, str]
    texts: dict[str, str]


class Component(NamedTuple):
    """A part of the key whose hash differs. None is the side that lacks it."""

    name: str
    before: str | None
    after: str | None

    @property
    def group(self) -> str:
        """`inductor_config` for `inductor_config[epilogue_fusion]`."""
        return self.name.partition("[")[0]

    @property
    def member(self) -> str:
        return self.name.partition("[")[2].partition("]")[0]

    def as_change(self, cause: Cause, subject: str, aspect: str = "") -> Change:
        was, now = _readable(self.before), _readable(self.after)
        if was == now:
            return Change(cause, subject, aspect=aspect)
        return Change(cause, subject, was, now, aspect)


def missed_pairs(before: Compile, after: Compile) -> list[tuple[Lookup, Lookup]]:
    """Each lookup that missed in `after`, with the same step of `before`."""
    pairs = []
    for cache in ("aot", "fx"):
        old, new = ([one for one in side.lookups if one.cache == cache] for side in (before, after))
        pairs += [pair for pair in zip(old, new, strict=False) if pair[1].result == "miss"]
    return pairs


def changed_components(before: Compile, after: Compile) -> list[Component]:
    """The components whose hashes differ. Their text holds addresses, and can hide a change."""
    changed: dict[str, Component] = {}
    for earlier, later in missed_pairs(before, after):
        if not (earlier.components and later.components) or earlier.components == later.components:
            continue
        old, new = _parsed(earlier.components), _parsed(later.components)
        for name, _, _ in differing(old.hashes, new.hashes):
            changed.setdefault(name, Component(name, old.texts.get(name), new.texts.get(name)))
    return list(changed.values())


def texts(compiled: Compile) -> dict[str, str]:
    """The text of each component of a compile's keys, by name."""
    parsed = (_parsed(lookup.components).texts for lookup in compiled.lookups)
    return {name: text for one in parsed for name, text in one.items()}


def describe(components: list[Component], most: int = 30) -> str:
    lines = [f"{found.name}: {_difference(found)}" for found in components[:most]]
    if len(components) > most:
        lines.append(f"and {len(components) - most:,} more")
    return "\n".join(lines)


def _readable(text: str | None) -> str:
    if text is None:
        return "absent"
    if "\ufffd" in text or "\x00" in text:
        return "<bytes>"
    return prose.shorten(text, 120) or "''"


@lru_cache(maxsize=64)
def _parsed(components: tuple[str, ...]) -> _ParsedKey:
    matches = list(filter(None, map(_COMPONENT.match, components)))
    return _ParsedKey({one[2]: one[1] for one in matches}, {one[2]: one[3] for one in matches})


def _difference(component: Component) -> str:
    was, now = component.before, component.after
    if was and now and was.startswith("TensorMetadata"):
        old, new = (re.split(r", (?=[a-z_]+=)", text.partition("(")[2]) for text in (was, now))
        was = ", ".join(field for field in old if field not in new)
        now = ", ".join(field for field in new if field not in old)
    if _readable(was) == _readable(now) or "\n" in f"{was}":
        return "differs"
    return f"{_readable(was)} -> {_readable(now)}"
