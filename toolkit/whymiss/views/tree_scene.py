"""What the canvas and the still picture of a tree both draw from: rows, colours and text."""

import colorsys
import zlib
from collections.abc import Iterable

from whymiss import prose
from whymiss.prefix import layout
from whymiss.prefix.tree import BlockTree, Lora
from whymiss.views import palette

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
    """An adapter's hash picks its colour. It takes another only if one on show has that hue.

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
            taken[lora] = max(free, key=hue_is_free, default=_spare_colour(len(taken)))
    base: dict[Lora | None, str] = {None: palette.NEUTRAL} if None in present else {}
    return base | {lora: taken[lora] for lora in ordered}


def _spare_colour(number: int) -> str:
    """Golden-angle hues. No palette keeps this many apart for everyone, so rows carry names."""
    channels = colorsys.hls_to_rgb(number * 0.382 % 1, (0.4, 0.55, 0.7)[number % 3], 0.6)
    return "#" + "".join(f"{round(channel * 255):02x}" for channel in channels)
