"""A tree of blocks, from a replay or from KV events."""

from collections.abc import Callable, Sequence

from whymiss.deployments.events.capture import Capture
from whymiss.prefix.results.tree import BlockTree
from whymiss.quotes import Quote
from whymiss.report import Remark, Section, Sections, Tree

# A hash is private too, because it confirms a guess at the text.
_PUBLIC_FACTS = {"tokens", "stored by", "hits", "evictions", "copies"}


def of_tree(tree: BlockTree) -> Sections:
    return [section(tree)]


def of_capture(capture: Capture) -> Sections:
    tree = capture.tree()
    return [section(tree) if len(tree.table) else Remark("No block has been stored yet.", "empty")]


def section(
    tree: BlockTree, explain: Callable[[int], Sections] | None = None, examples: Sequence[int] = ()
) -> Section:
    if not tree._outline.branches:
        return Remark(
            "No full block was stored, so there is no tree. Try a smaller block size.", "empty"
        )

    def text(branch: int, position: int) -> str:
        return Quote(tree._text(branch, position), "")

    def facts(branch: int, position: int) -> dict[str, str]:
        known = tree._facts(branch, position).items()
        return {name: fact if name in _PUBLIC_FACTS else Quote(fact) for name, fact in known}

    return Tree(tree._outline, f"A tree of {tree._headline()}", text, facts, explain, examples)
