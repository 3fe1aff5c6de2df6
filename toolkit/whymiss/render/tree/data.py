"""A scene as the plain data that the tree's script reads."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from markupsafe import Markup

from whymiss import prose
from whymiss.render import palette
from whymiss.render.tree.outline import Lora
from whymiss.render.tree.scene import Scene
from whymiss.report import Chip, Group, Section

_STEP_KEYS = [
    Chip("hit", palette.HIT, "▬"),
    Chip("miss", palette.MISS, "▬"),
    Chip("first difference", sign="▲"),
]
_TWIN_KEY = Chip("the same tokens under another key", sign="┅")
_BLOCKS_QUOTED = 3

Drawer = Callable[[Section], Markup]


def of_scene(scene: Scene, draw: Drawer) -> dict[str, Any]:
    """Describe the rows, their colours and the requests' paths through them."""
    paints: dict[str, int] = {}
    has_table = any(one.kind == "adapter" for one in scene.tree.subsets)
    colourings = [
        {
            "name": one.name,
            # The table of adapters is their legend.
            "legend": str(
                draw(scene.legend([] if has_table and one.name == "adapter" else one.keys))
            ),
            "coats": [
                [(start, paints.setdefault(colour, len(paints))) for start, colour in coat]
                for coat in one.coats
            ],
        }
        for one in scene.colourings
    ]
    return {
        "blockSize": scene.block_size,
        "branches": [
            (
                one.parent,
                one.start,
                one.end,
                one.wrong_from,
                one.wrong_since,
                one.history,
                one.breaks,
                one.resumes,
            )
            for one in scene.branches
        ],
        "branchNumbers": list(scene.branch_numbers),
        "requestNumbers": list(scene.request_numbers),
        "rows": scene.rows,
        "rowHeight": scene.row_height,
        "steps": scene.steps,
        "texts": scene.texts,
        "colourings": colourings,
        "paints": list(paints),
        "hit": palette.HIT,
        "miss": palette.MISS,
        "wrong": palette.WRONG,
    }


def of_whole(scene: Scene, draw: Drawer) -> dict[str, Any]:
    """Describe the first scene, and the lists that stay beside any narrower one."""
    outline = scene.tree.outline
    return of_scene(scene, draw) | {
        "guide": scene.guide(stepping=True).text,
        "isWhole": len(scene.branches) == len(outline.branches)
        and len(scene.steps) == len(outline.steps),
        "stepLegend": str(draw(Group("legend", _STEP_KEYS))),
        "twinLegend": str(draw(Group("legend", [_TWIN_KEY]))),
        "subsets": list(_subsets(scene)),
        "rankings": {"Reused": list(_reused(scene)), "Wasted": list(_wasted(scene))},
    }


def facts(scene: Scene, branch: int, position: int, request: int = -1) -> dict[str, str]:
    """Describe a block, by its branch's number in the outline, as a request left it."""
    known = scene.tree.facts(branch, position, request if request >= 0 else None)
    return {name: prose.printable(fact) for name, fact in known.items()}


def _subsets(scene: Scene) -> Iterator[dict[str, Any]]:
    is_held = np.zeros(len(scene.tree.outline.steps), bool)
    is_held[list(scene.request_numbers)] = True
    for number, subset in enumerate(scene.tree.subsets):
        lora = Lora(*subset.lora) if subset.lora else None
        yield {
            "subset": number,
            "kind": subset.kind,
            "label": prose.printable(subset.label),
            "total": len(subset.requests),
            "requests": subset.requests[is_held[subset.requests]].tolist(),
            "tokens": subset.prompt_tokens,
            "rate": subset.hit_rate,
            "hash": lora.digest if lora else "",
            "colour": scene.colours.get(lora, palette.NEUTRAL),
        }


def _reused(scene: Scene) -> Iterator[dict[str, Any]]:
    size = scene.block_size
    for number in scene.reused:
        branch = scene.tree.outline.branches[number]
        place = f"tokens {branch.start * size:,} to {branch.end * size - 1:,}"
        yield _entry(scene, number, branch.start, prose.count(branch.hits, "hit"), place)


def _wasted(scene: Scene) -> Iterator[dict[str, Any] | str]:
    for number, waste in scene.wasted:
        figure = f"{prose.count(waste.tokens, 'token')} missed: {waste.cause}"
        yield _entry(scene, number, waste.block, figure, prose.count(waste.requests, "request"))
    if rest := scene.lesser_wastes:
        tokens = prose.count(sum(waste.tokens for waste in rest), "token")
        yield f"And {len(rest):,} more, with {tokens} in all."


def _entry(scene: Scene, number: int, block: int, figure: str, place: str) -> dict[str, Any]:
    """Describe a line of a ranking, which quotes a branch from a block on and leads there."""
    branch, held = scene.tree.outline.branches[number], scene.branch_numbers
    quoted, at = range(block, branch.end)[:_BLOCKS_QUOTED], bisect_left(held, number)
    text = " ".join(scene.tree.text(number, position).strip() for position in quoted)
    if len(scene.colours) > 1 or branch.lora:
        place = f"{branch.lora.name if branch.lora else 'base model'}, {place}"
    return {
        "branch": at if number in held[at : at + 1] else None,
        "block": block,
        "figure": figure,
        "place": prose.printable(place),
        "text": prose.printable(prose.shorten(text, 80)),
    }
