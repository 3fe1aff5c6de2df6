"""What the canvas and the still picture of a tree both draw from: rows, colours and text."""

import colorsys
import zlib
from collections.abc import Iterable

from whymiss import prose
from whymiss.prefix import layout
from whymiss.prefix.tree import BlockTree, Lora
from whymiss.views import palette

# Paul Tol's bright and muted sets, without the hues that mean hit, miss and wrong.
ADAPTER_COLOURS = ("#66ccee", "#228833", "#ccbb44", "#ee8899", "#aa3377", "#8866dd", "#4477aa")

_MOST_TEXTS = 2_000
_MOST_BLOCKS_WITH_ROOM_FOR_TEXT = 400


class Scene:
    def __init__(self, tree: BlockTree, redact: bool) -> None:
        self.block_size = tree._block_size
        self.branches = tree._branches
        self.steps = tree._steps
        self.rows = layout.rows_of(self.branches)
        self.colours = colours_of(branch.lora for branch in self.branches)
        self.texts = {} if redact else self._first_texts(tree)
        blocks = sum(branch.end - branch.start for branch in self.branches)
        roomy = blocks <= _MOST_BLOCKS_WITH_ROOM_FOR_TEXT and len(self.rows) <= layout.MOST_UNFOLDED
        self.row_height = 42 if roomy and self.texts else 22

    def _first_texts(self, tree: BlockTree) -> dict[int, list[str]]:
        """The text of the blocks in the first rows to show. A click fetches any other's."""
        texts, room = {}, _MOST_TEXTS
        for row in sorted(self.rows, key=lambda row: row.group):
            for number in row.branches:
                positions = range(self.branches[number].start, self.branches[number].end)[:room]
                texts[number] = [prose.shorten(tree._text(number, at), 120) for at in positions]
                if not (room := room - len(positions)):
                    return texts
        return texts


def colours_of(loras: Iterable[Lora | None]) -> dict[Lora | None, str]:
    """An adapter's hash picks its colour. It takes another only if one on show has that already.

    The name alone is hashed for this, because KV events do not carry the path.
    """
    present = set(loras)
    wanted = {
        lora: zlib.crc32(lora.name.encode(errors="replace")) % len(ADAPTER_COLOURS)
        for lora in sorted(filter(None, present))
    }
    owners = {slot: lora for lora, slot in reversed(wanted.items())}
    free = [colour for slot, colour in enumerate(ADAPTER_COLOURS) if slot not in owners]
    colours: dict[Lora | None, str] = {None: palette.NEUTRAL} if None in present else {}
    for lora, slot in wanted.items():
        if owners[slot] == lora:
            colours[lora] = ADAPTER_COLOURS[slot]
        else:
            colours[lora] = free.pop(0) if free else _spare_colour(len(colours))
    return colours


def _spare_colour(number: int) -> str:
    """Golden-angle hues. No palette keeps this many apart for everyone, so rows carry names."""
    channels = colorsys.hls_to_rgb(number * 0.382 % 1, (0.4, 0.55, 0.7)[number % 3], 0.6)
    return "#" + "".join(f"{round(channel * 255):02x}" for channel in channels)
