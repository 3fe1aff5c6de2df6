"""Adapters' names, cut to fit a label without becoming alike."""

from collections import Counter
from collections.abc import Iterable

from whymiss.render.tree.outline import Lora

BASE_MODEL = "base model"

_WIDTH = 26
_CONTEXT = 6


def distinct(names: Iterable[str]) -> dict[str, str]:
    """Shorten each name, keeping the part where it first differs from the name most like it."""
    ordered = sorted(set(names))
    labels = {}
    for at, name in enumerate(ordered):
        neighbours = ordered[max(at - 1, 0) : at] + ordered[at + 1 : at + 2]
        shared = max((_shared(name, other) for other in neighbours), default=0)
        labels[name] = _around(name, shared)
    uses = Counter(labels.values())
    return {name: label if uses[label] == 1 else name for name, label in labels.items()}


def label_adapters(loras: Iterable[Lora | None]) -> dict[Lora | None, str]:
    """Label adapters. Two with one name and different paths are told apart by their hashes."""
    present = set(filter(None, loras))
    short, uses = distinct(one.name for one in present), Counter(one.name for one in present)
    labels: dict[Lora | None, str] = {None: BASE_MODEL}
    for lora in present:
        labels[lora] = short[lora.name] + (f" {lora.digest}" if uses[lora.name] > 1 else "")
    return labels


def _shared(one: str, other: str) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, pair in pairs if pair[0] != pair[1]), min(len(one), len(other)))


def _around(name: str, difference: int) -> str:
    if len(name) <= _WIDTH:
        return name
    if difference < _WIDTH - _CONTEXT:
        return f"{name[: _WIDTH - 1]}…"
    room = _WIDTH - _CONTEXT - 2
    start = min(difference - _CONTEXT, len(name) - room)
    return f"{name[:_CONTEXT]}…{name[start : start + room]}" + "…" * (start + room < len(name))
