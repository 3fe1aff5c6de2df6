"""Lays out a block tree, from a replay or from KV events, marking its private text."""

from collections.abc import Callable, Sequence
from functools import cache

from msgspec.structs import replace

from whymiss import credentials
from whymiss.prefix.analysis.tree import BlockTreeAnalysis
from whymiss.render.tree.outline import Branch, Outline
from whymiss.report import Remark, Section, Sections, Subset, Tree
from whymiss.sensitive import Sensitive

# A hash is private too, because it confirms a guess at the text.
_PUBLIC_FACTS = {"tokens", "stored by", "hits", "evictions", "copies"}
_PUBLIC_FACTS |= {"as of", "adapter", "missed for", "wrongly served to"}


def section(
    tree: BlockTreeAnalysis,
    explain: Callable[[int, str], Sections] | None = None,
    examples: Sequence[int] = (),
    findings: Sequence[Subset] = (),
) -> Section:
    if not tree.outline.branches:
        return Remark(tree.why_empty, "empty")

    def text(branch: int, position: int) -> str:
        return Sensitive(tree.block_text(branch, position), "")

    def facts(branch: int, position: int, step: int | None) -> dict[str, str]:
        known = tree.block_facts(branch, position, step).items()
        return {name: fact if name in _PUBLIC_FACTS else Sensitive(fact) for name, fact in known}

    return Tree(
        _without_credentials(tree.outline),
        f"A tree of {tree.headline()}",
        text,
        facts,
        explain,
        examples,
        [*findings, *tree.subsets],
        tree.search,
    )


def _without_credentials(outline: Outline) -> Outline:
    """Mask credentials in names here, since an outline is too large for general redaction."""
    hidden = cache(credentials.hidden)

    def shown(branch: Branch) -> Branch:
        lora = branch.lora and branch.lora._replace(name=hidden(branch.lora.name))
        is_same = lora == branch.lora and hidden(branch.remark) == branch.remark
        return branch if is_same else replace(branch, lora=lora, remark=hidden(branch.remark))

    return replace(outline, branches=list(map(shown, outline.branches)))
