"""The ways to colour a tree: by adapter, by the cause of each miss, or by reuse."""

import colorsys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from whymiss.findings import Cause
from whymiss.render import palette
from whymiss.render.tree import labels
from whymiss.render.tree.outline import Branch, Lora
from whymiss.report import Chip

# From Paul Tol's sets, each with its hue. Two of one hue are on show together only in a crowd.
ADAPTER_COLOURS = {
    "#66ccee": "blue",
    "#228833": "green",
    "#ccbb44": "yellow",
    "#ee8899": "red",
    "#aa3377": "red",
    "#cc5511": "orange",
    "#4477aa": "blue",
}

Coat = list[tuple[int, str]]
"""A branch's colours, each with the block at which it starts."""


class Colouring(NamedTuple):
    name: str
    keys: list[Chip]
    coats: list[Coat]
    """One for each branch."""


def offered(
    branches: Sequence[Branch], knows_requests: bool, colours: Mapping[Lora | None, str]
) -> list[Colouring]:
    """List the colourings that apply. By adapter is first, unless all would be grey."""
    adapter = _by_adapter(branches, colours)
    if not knows_requests:
        return [adapter]
    cause, reuse = _by_cause(branches), _by_reuse(branches)
    if any(branch.lora for branch in branches):
        return [adapter, cause, reuse]
    has_faults = any(branch.lost_blocks for branch in branches)
    return [cause, reuse, adapter] if has_faults else [reuse, cause, adapter]


def _by_adapter(branches: Sequence[Branch], colours: Mapping[Lora | None, str]) -> Colouring:
    keys = [
        Chip(f"{lora.name} {lora.digest}" if lora else labels.BASE_MODEL, colour)
        for lora, colour in colours.items()
    ]
    return Colouring("adapter", keys, [[(one.start, colours[one.lora])] for one in branches])


def _by_cause(branches: Sequence[Branch]) -> Colouring:
    outcomes = list(map(_outcomes, branches))
    present = {outcome for own in outcomes for _, outcome in own}
    labels = {"hit": "hit later", Cause.NEW: "new, and never hit"}
    labels |= {cause: f"missed: {cause}" for cause in sorted(present - labels.keys())}
    keys = [Chip(text, palette.TOKENS[name]) for name, text in labels.items() if name in present]
    coats = [[(start, palette.TOKENS[outcome]) for start, outcome in own] for own in outcomes]
    return Colouring("cause", keys, coats)


def _outcomes(branch: Branch) -> list[tuple[int, str]]:
    """Return the outcome of each stretch of a branch. Of several faults, the latest shows."""
    faults = branch.losses[::-1]
    cuts = {branch.start, *(at for start, end, _ in faults for at in (start, end))} - {branch.end}
    healthy = "hit" if branch.hits else Cause.NEW
    return [
        (at, next((cause for start, end, cause in faults if start <= at < end), healthy))
        for at in sorted(cuts)
    ]


def _by_reuse(branches: Sequence[Branch]) -> Colouring:
    levels = [max(least for least in palette.REUSE if least <= one.hits) for one in branches]
    keys = [Chip(*palette.REUSE[least]) for least in sorted(set(levels))]
    pairs = zip(branches, levels, strict=True)
    return Colouring("reuse", keys, [[(one.start, palette.REUSE[at][1])] for one, at in pairs])


def colours_of(loras: Iterable[Lora | None]) -> dict[Lora | None, str]:
    """Pick each adapter's colour by its hash, unless another on show has that hue.

    The name alone is hashed for this, because KV events do not carry the path.
    """
    present, choices = set(loras), list(ADAPTER_COLOURS)
    ordered = sorted(filter(None, present))
    taken: dict[Lora | None, str] = {}

    def hue_is_free(colour: str) -> bool:
        return ADAPTER_COLOURS[colour] not in map(ADAPTER_COLOURS.get, taken.values())

    for lora in ordered:
        own = choices[zlib.crc32(lora.name.encode(errors="replace")) % len(choices)]
        if hue_is_free(own):
            taken[lora] = own
    for lora in ordered:
        if lora not in taken:
            free = [colour for colour in choices if colour not in taken.values()]
            taken[lora] = max(free, key=hue_is_free, default=_spare_colour(lora))
    base: dict[Lora | None, str] = {None: palette.NEUTRAL} if None in present else {}
    return base | {lora: taken[lora] for lora in ordered}


def _spare_colour(lora: Lora) -> str:
    """Pick any hue by the hash. No palette keeps so many apart, so each row is named too."""
    hue, lightness, saturation = (byte / 256 for byte in bytes.fromhex(lora.digest))
    channels = colorsys.hls_to_rgb(hue, 0.38 + 0.34 * lightness, 0.45 + 0.35 * saturation)
    return "#" + "".join(f"{round(channel * 255):02x}" for channel in channels)
