"""What the canvas and the still picture of a tree both draw from: rows, colours and text."""

import heapq
from collections.abc import Mapping, Sequence
from weakref import WeakValueDictionary

from whymiss import prose
from whymiss.render import palette
from whymiss.render.tree import colouring, layout
from whymiss.render.tree.excerpt import TreeExcerpt
from whymiss.render.tree.outline import Lora, Outline, Waste
from whymiss.report import Chip, Fold, Group, Remark, Section, Tree

_HOW_TO_READ = "Each row is a prompt, drawn from where it parts from the row that it hangs from."
_WHAT_IS_FOLDED = "Those that hit or lost most tokens are shown, and the rest are folded."
_MOST_TEXTS = 2_000
_MOST_KEYS = 24
_MOST_RANKED = 10
_MOST_BLOCKS_WITH_ROOM_FOR_TEXT = 400


class Scene:
    def __init__(self, tree: Tree, whole: "Scene | None" = None, only: Sequence[int] = ()) -> None:
        """Lay out a tree or, in the colours of the `whole` scene, `only` some requests' paths."""
        outline: Outline = tree.outline
        self.tree, self.block_size = tree, outline.block_size
        self.reused = [] if whole else _most_reused(outline)
        """The branches that were reused most, by their numbers in the outline."""
        self.wasted, self.lesser_wastes = ([], []) if whole else _worst_wastes(outline)
        pinned = [*(number for number, _ in self.wasted), *self.reused]
        self._excerpt = TreeExcerpt(outline, only or tree.examples, pinned, whole is not None)
        self.branches, self.steps = self._excerpt.branches, self._excerpt.steps
        self.branch_numbers = self._excerpt.branch_numbers
        self.request_numbers = self._excerpt.step_numbers
        self.rows = layout.rows_of(self.branches, self.block_size)
        loras = (branch.lora for branch in outline.branches)
        self.colours: Mapping[Lora | None, str] = (
            whole.colours if whole else colouring.colours_of(loras)
        )
        self.colourings = colouring.offered(self.branches, bool(outline.steps), self.colours)
        self.texts = self._first_texts()
        blocks = sum(branch.end - branch.start for branch in self.branches)
        roomy = blocks <= _MOST_BLOCKS_WITH_ROOM_FOR_TEXT and len(self.rows) <= layout.MOST_UNFOLDED
        self.row_height = 42 if roomy and any(map(any, self.texts.values())) else 22

    def guide(self, stepping: bool) -> Remark:
        """Say how to read the tree, and what it leaves out."""
        folded = _WHAT_IS_FOLDED if any(row.opens for row in self.rows) else ""
        sentences = [_HOW_TO_READ, folded, self._excerpt.left_out(stepping)]
        return Remark(" ".join(filter(None, sentences)))

    def still_legend(self) -> Group:
        """Make a legend of the first colouring, for just the rows that are not folded."""
        first = self.colourings[0]
        shown = (number for row in self.rows if row.group == 0 for number in row.branches)
        used = {colour for number in shown for _, colour in first.coats[number]}
        return self.legend([key for key in first.keys if key.colour in used])

    def legend(self, colours: Sequence[Chip]) -> Group:
        """Make a legend of some colours and of the marks that this tree has."""
        keys: list[Section] = [*colours]
        if rest := keys[_MOST_KEYS:]:
            keys[_MOST_KEYS:] = [Fold(f"{len(rest):,} more", rest)]
        if any(end < branch.end for branch in self.branches for _, end in branch.history):
            keys.append(Chip("no longer cached", sign="□"))
        if any(branch.breaks for branch in self.branches):
            keys.append(Chip("where a prompt broke its prefix", palette.WRONG, "▲"))
        if any(branch.resumes is not None for branch in self.branches):
            keys.append(Chip("where a hit can end, as the last request left the pool", sign="◆"))
        if any(branch.wrong_from is not None for branch in self.branches):
            keys.append(Chip("wrong hit", palette.WRONG, "□"))
        return Group("legend", keys)

    def texts_of(self, branch: int, most: int = _MOST_TEXTS) -> list[str]:
        """Decode the first blocks of a branch, which goes by its number in the whole outline."""
        whole = self.tree.outline.branches[branch]
        positions = range(whole.start, whole.end)[:most]
        return [prose.shorten(self.tree.text(branch, at), 120) for at in positions]

    def _first_texts(self) -> dict[int, list[str]]:
        """Decode the blocks of the first rows on show. A widget fetches the others'."""
        texts, room = {}, _MOST_TEXTS
        for row in sorted(self.rows, key=lambda row: row.group):
            for number in row.branches:
                texts[number] = self.texts_of(self.branch_numbers[number], room)
                room -= len(texts[number])
                if not room:
                    return texts
        return texts


_scenes: WeakValueDictionary[int, Scene] = WeakValueDictionary()


def scene_of(tree: Tree) -> Scene:
    """Lay out a tree, once for a widget and its still copy. A scene keeps its tree's id in use."""
    scene = _scenes[id(tree)] = _scenes.get(id(tree)) or Scene(tree)
    return scene


def _most_reused(outline: Outline) -> list[int]:
    hits = [branch.hits for branch in outline.branches]
    ranked = heapq.nlargest(_MOST_RANKED, range(len(hits)), key=hits.__getitem__)
    return [number for number in ranked if hits[number]]


def _worst_wastes(outline: Outline) -> tuple[list[tuple[int, Waste]], list[Waste]]:
    """Return the largest wastes and the largest of each cause, by branch, and then the others."""
    wastes = [(at, one) for at, branch in enumerate(outline.branches) for one in branch.wastes]
    wastes.sort(key=lambda placed: -placed[1].tokens)
    # A cause that many adapters share can be the worst although each part of it is small.
    firsts = {waste.cause: rank for rank, (_, waste) in reversed(list(enumerate(wastes)))}
    listed = {*range(_MOST_RANKED), *firsts.values()}
    return (
        [placed for rank, placed in enumerate(wastes) if rank in listed],
        [waste for rank, (_, waste) in enumerate(wastes) if rank not in listed],
    )
