"""Blocks as a tree to draw, whether they come from a replay or from a server's events."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import pandas as pd

from whymiss import prose
from whymiss.analysis import Analysis
from whymiss.findings import Note
from whymiss.render.tree.outline import Branch, Outline, RequestStep


class BlockTreeAnalysis(Analysis):
    """The blocks that a cache has stored, with a branch wherever two prompts part."""

    kind = "block_tree"
    noun = "block tree"

    def __init__(
        self,
        block_size: int,
        branches: list[Branch],
        steps: list[RequestStep],
        text: Callable[[int, int], str],
        facts: Callable[..., dict[str, str]],
        notes: Sequence[str] = (),
        notable: Sequence[int] = (),
        why_empty: str = "No block has been stored yet.",
    ) -> None:
        """`text` and `facts` describe a block, given its branch and its position.

        `facts` may also be given a step, to describe the block as that request left it.
        """
        self.why_empty = why_empty
        self.outline = Outline(block_size, branches, steps, notable)
        self.block_text = text
        self.block_facts = facts
        self._remarks = list(notes)

    def notes(self) -> list[Note]:
        return list(map(Note, self._remarks))

    @cached_property
    def table(self) -> pd.DataFrame:
        rows = [
            (
                branch.parent,
                branch.start,
                branch.end - branch.start,
                branch.cached_end - branch.start,
                branch.lora and branch.lora.name,
                branch.hits,
                branch.wrong_from is not None,
            )
            for branch in self.outline.branches
        ]
        columns = ["parent", "start", "blocks", "cached_blocks", "adapter", "hits", "wrong_hit"]
        return pd.DataFrame(rows, columns=columns).astype({"parent": "Int64"})

    def headline(self) -> str:
        blocks, cached = int(self.table.blocks.sum()), int(self.table.cached_blocks.sum())
        loras = len({branch.lora for branch in self.outline.branches} - {None})
        return (
            f"{prose.count(blocks, 'block')} of {self.outline.block_size} tokens"
            + (f" under {prose.count(loras, 'adapter')}" if loras else "")
            + (", all still cached." if cached == blocks else f", {cached:,} still cached.")
        )

    def tables(self) -> Mapping[str, pd.DataFrame]:
        return {"runs": self.table}
