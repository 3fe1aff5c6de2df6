"""What the canvas and the still picture of a tree both draw from: rows, colours and text."""

import colorsys
import zlib
from collections.abc import Iterable, Mapping

from whymiss import prose
from whymiss.prefix.results.tree import Lora, Outline
from whymiss.report import Chip, Fold, Group, Remark, Section, Tree
from whymiss.views import palette
from whymiss.views.tree import layout
from whymiss.views.tree.excerpt import TreeExcerpt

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
_MOST_KEYS = 24
_MOST_BLOCKS_WITH_ROOM_FOR_TEXT = 400


class Scene:
    def __init__(self, tree: Tree) -> None:
        outline: Outline = tree.outline
        self._tree, self._excerpt = tree, TreeExcerpt(outline, tree.examples)
        self.block_size = outline.block_size
        self.branches, self.steps = self._excerpt.branches, self._excerpt.steps
        self.rows = layout.rows_of(self.branches)
        self.colours = colours_of(branch.lora for branch in self.branches)
        self.texts = self._first_texts()
        blocks = sum(branch.end - branch.start for branch in self.branches)
        roomy = blocks <= _MOST_BLOCKS_WITH_ROOM_FOR_TEXT and len(self.rows) <= layout.MOST_UNFOLDED
        self.row_height = 42 if roomy and any(map(any, self.texts.values())) else 22

    def facts(self, branch: int, position: int) -> Mapping[str, str]:
        return self._tree.facts(self._excerpt.branch_numbers[branch], position)

    def request_at(self, step: int) -> int:
        """The index in the log of a step's request, or -1 for no step."""
        return self._excerpt.step_numbers[step] if step >= 0 else -1

    def legend(self, stepping: bool) -> Group:
        """The adapters' colours and the marks, with those of a selected request if `stepping`."""
        keys: list[Section] = [
            Chip(f"{lora.name} {lora.digest}" if lora else "base model", colour)
            for lora, colour in self.colours.items()
        ]
        if rest := keys[_MOST_KEYS:]:
            keys[_MOST_KEYS:] = [Fold(f"{len(rest):,} more adapters", rest)]
        keys.append(Chip("evicted", sign="□"))
        if any(branch.resumes is not None for branch in self.branches):
            keys.append(Chip("where a hit can end, as the last request left the pool", sign="◆"))
        if any(branch.wrong_from is not None for branch in self.branches):
            keys.append(Chip("wrong hit", palette.WRONG, "□"))
        if stepping and self.steps:
            keys += [Chip("hit", palette.HIT, "▬"), Chip("miss", palette.MISS, "▬")]
            keys += [Chip("twin", sign="┅"), Chip("diverges", sign="▲")]
        legend = Group("legend", keys)
        if left_out := self._excerpt.left_out(stepping):
            return Group("excerpt", [Remark(left_out, "note"), legend])
        return legend

    def _first_texts(self) -> dict[int, list[str]]:
        """The text of the blocks in the first rows to show. A click fetches any other's."""
        texts, room = {}, _MOST_TEXTS
        for row in sorted(self.rows, key=lambda row: row.group):
            for number in row.branches:
                positions = range(self.branches[number].start, self.branches[number].end)[:room]
                whole = self._excerpt.branch_numbers[number]
                texts[number] = [prose.shorten(self._tree.text(whole, at), 120) for at in positions]
                room -= len(positions)
                if not room:
                    return texts
        return texts


def colours_of(loras: Iterable[Lora | None]) -> dict[Lora | None, str]:
    """Each adapter's colour, picked by its hash unless another on show has that hue.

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
    """A hue by the golden angle. No palette keeps this many apart, so rows carry names too."""
    channels = colorsys.hls_to_rgb(number * 0.382 % 1, (0.4, 0.55, 0.7)[number % 3], 0.6)
    return "#" + "".join(f"{round(channel * 255):02x}" for channel in channels)
