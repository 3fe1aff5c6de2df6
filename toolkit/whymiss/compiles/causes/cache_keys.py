"""Compare the keys of torch's two disk caches, component by component."""

import re
from functools import lru_cache
from typing import NamedTuple

from whymiss import prose
from whymiss.changes import Change, differing
from whymiss.compiles.model import Compile, Lookup
from whymiss.findings import Cause

_COMPONENT = re.compile(r"\[(\w+)\] (.+?): ?(.*)", re.S)
_AUTOTUNE = frozenset({"max_autotune", "coordinate_descent_tuning"})
_MODE_BY_SETTINGS = {
    frozenset[str](): "'default'",
    frozenset({"triton.cudagraphs"}): "'reduce-overhead'",
    _AUTOTUNE: "'max-autotune-no-cudagraphs'",
    _AUTOTUNE | {"triton.cudagraphs"}: "'max-autotune'",
}
MODE_SETTINGS = frozenset[str]().union(*_MODE_BY_SETTINGS)
"""The Inductor settings that torch.compile's `mode=` can turn on."""


class _ParsedKey(NamedTuple):
    hashes: dict[str, str]
    texts: dict[str, str]


class KeyComponent(NamedTuple):
    """A part of a cache key whose hash differs between two compiles. None means absent."""

    name: str
    before: str | None
    after: str | None

    @property
    def group(self) -> str:
        """The name less its subscript, as `inductor_config` of `inductor_config[debug]`."""
        return self.name.partition("[")[0]

    @property
    def member(self) -> str:
        return self.name.partition("[")[2].partition("]")[0]

    def as_change(self, cause: Cause, subject: str) -> Change:
        was, now = _format_value(self.before), _format_value(self.after)
        if was == now:
            return Change(cause, subject)
        return Change(cause, subject, was, now)


def pair_missed_lookups(before: Compile, after: Compile) -> list[tuple[Lookup, Lookup]]:
    """Pair each lookup that missed in `after` with the corresponding lookup of `before`."""
    pairs = []
    for cache in ("aot", "fx"):
        old, new = ([one for one in side.lookups if one.cache == cache] for side in (before, after))
        pairs += [pair for pair in zip(old, new, strict=False) if pair[1].result == "miss"]
    return pairs


def diff_components(before: Compile, after: Compile) -> list[KeyComponent]:
    """Find the key components whose hashes differ.

    Their text is not compared, because it holds memory addresses and can hide a change.
    """
    changed: dict[str, KeyComponent] = {}
    for earlier, later in pair_missed_lookups(before, after):
        if not (earlier.components and later.components) or earlier.components == later.components:
            continue
        old, new = _parse_key(earlier.components), _parse_key(later.components)
        for name, _, _ in differing(old.hashes, new.hashes):
            changed.setdefault(name, KeyComponent(name, old.texts.get(name), new.texts.get(name)))
    return list(changed.values())


def inductor_settings(compiled: Compile) -> dict[str, str]:
    """Return Inductor's settings from a compile's keys. The logged config lacks `options=`."""
    parsed = (_parse_key(lookup.components).texts for lookup in compiled.lookups)
    texts = {name: text for one in parsed for name, text in one.items()}
    return {
        name.partition("[")[2].removesuffix("]"): text
        for name, text in texts.items()
        if name.startswith("inductor_config[") and " at 0x" not in text
    }


def find_compile_mode(settings: dict[str, str]) -> str | None:
    """Find the `mode=` of torch.compile that gives these Inductor settings."""
    turned_on = frozenset(name for name in MODE_SETTINGS if settings.get(name) == "True")
    return _MODE_BY_SETTINGS.get(turned_on)


def describe_components(components: list[KeyComponent], most: int = 30) -> str:
    lines = [f"{found.name}: {_describe_difference(found)}" for found in components[:most]]
    if len(components) > most:
        lines.append(f"and {len(components) - most:,} more")
    return "\n".join(lines)


def _format_value(text: str | None) -> str:
    if text is None:
        return "absent"
    if "\ufffd" in text or "\x00" in text:
        return "<bytes>"
    return prose.shorten(text, 120) or "''"


@lru_cache(maxsize=64)
def _parse_key(components: tuple[str, ...]) -> _ParsedKey:
    matches = list(filter(None, map(_COMPONENT.match, components)))
    return _ParsedKey({one[2]: one[1] for one in matches}, {one[2]: one[3] for one in matches})


def _describe_difference(component: KeyComponent) -> str:
    was, now = component.before, component.after
    if was and now and was.startswith("TensorMetadata"):
        old, new = (re.split(r", (?=[a-z_]+=)", text.partition("(")[2]) for text in (was, now))
        was = ", ".join(field for field in old if field not in new)
        now = ", ".join(field for field in new if field not in old)
    if _format_value(was) == _format_value(now) or "\n" in f"{was}":
        return "differs"
    return f"{_format_value(was)} -> {_format_value(now)}"
