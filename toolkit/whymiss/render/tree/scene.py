"""What the canvas and the still picture of a tree both draw from: rows, colours and text."""

from collections.abc import Mapping

from whymiss import prose
from whymiss.render import palette
from whymiss.render.tree import colouring, layout
from whymiss.render.tree.excerpt import TreeExcerpt
from whymiss.render.tree.outline import Outline
from whymiss.report import Chip, Fold, Group, Remark, Section, Tree

_HOW_TO_READ = "Each row is a prompt, drawn from where it parts from the row that it hangs from."
_WHAT_IS_FOLDED = "Those that hit or lost most tokens are shown, and the rest are folded."
_MOST_TEXTS = 2_000
_MOST_KEYS = 24
_MOST_BLOCKS_WITH_ROOM_FOR_TEXT = 400


class Scene:
    def __init__(self, tree: Tree) -> None:
        outline: Outline = tree.outline
        self._tree, self._excerpt = tree, TreeExcerpt(outline, tree.examples)
        self.block_size = outline.block_size
        self.branches, self.steps = self._excerpt.branches, self._excerpt.steps
        self.rows = layout.rows_of(self.branches, self.block_size)
        self.colourings = colouring.offered(self.branches, bool(outline.steps))
        self.texts = self._first_texts()
        blocks = sum(branch.end - branch.start for branch in self.branches)
        roomy = blocks <= _MOST_BLOCKS_WITH_ROOM_FOR_TEXT and len(self.rows) <= layout.MOST_UNFOLDED
        self.row_height = 42 if roomy and any(map(any, self.texts.values())) else 22

    def facts(self, branch: int, position: int, step: int = -1) -> Mapping[str, str]:
        request = self.request_at(step) if step >= 0 else None
        return self._tree.facts(self._excerpt.branch_numbers[branch], position, request)

    def request_at(self, step: int) -> int:
        """Return the index in the log of a step's request, or -1 for no step."""
        return self._excerpt.step_numbers[step] if step >= 0 else -1

    def guide(self, stepping: bool) -> Remark:
        """Say how to read the tree, and what it leaves out."""
        folded = _WHAT_IS_FOLDED if any(row.opens for row in self.rows) else ""
        sentences = [_HOW_TO_READ, folded, self._excerpt.left_out(stepping)]
        return Remark(" ".join(filter(None, sentences)))

    def legend(self, colours: colouring.Colouring) -> Group:
        """Make a legend of a colouring's keys and of the marks that this tree has."""
        keys: list[Section] = [*colours.keys]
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

    def _first_texts(self) -> dict[int, list[str]]:
        """Decode the blocks of the first rows on show. A click fetches any other's text."""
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
