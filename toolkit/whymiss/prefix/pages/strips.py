"""Conversations as strips: a bar for each turn, as tall as its prompt."""

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from whymiss import prose
from whymiss.prefix.analysis import shares
from whymiss.prefix.analysis.strips import Strip
from whymiss.render import figures, palette

_FEWEST_SLOTS = 8


def draw(strips: list[Strip]) -> figures.Chart:
    chart = figures.Chart(0.5 + 1.15 * len(strips))
    slots = max(_FEWEST_SLOTS, *(len(strip.turns) for strip in strips))
    rows = chart.subplots(len(strips), squeeze=False)[:, 0]
    for axes, strip in zip(rows, strips, strict=True):
        _draw_strip(figures.tidy(axes), strip, slots)
    rows[-1].set_xlabel("Turn", fontsize=9, color=figures.INK, labelpad=1, loc="left")
    outcomes = shares.ordered({name: 1 for one in strips for turn in one.turns for name in turn})
    figures.legend(chart, [(name, palette.TOKENS[name]) for name in outcomes])
    return chart


def describe(strip: Strip) -> str:
    first, count = prose.shorten(strip.ids[0], 24), len(strip.turns)
    if not strip.broken:
        return f"{count:,} turns, from request {first}: none broke"
    at, *later = strip.broken
    cause = next(iter(shares.faults(strip.turns[at])))
    return (
        f"Turn {at + 1:,} of {count:,} broke (request {prose.shorten(strip.ids[at], 24)}): {cause}"
        + (f". So did {prose.count(len(later), 'later turn')}" if later else "")
    )


def _draw_strip(axes: Axes, strip: Strip, slots: int) -> None:
    boxes, colours, half = [], [], 0.42 if slots < 150 else 0.5
    for x, turn in enumerate(strip.turns, 1):
        low = 0
        for outcome, tokens in turn.items():
            high = low + tokens
            boxes.append([(x - half, low), (x + half, low), (x + half, high), (x - half, high)])
            colours.append(palette.TOKENS[outcome])
            low = high
    axes.add_collection(PolyCollection(boxes, facecolors=colours, linewidths=0))
    heights = [sum(turn.values()) for turn in strip.turns]
    for at in strip.broken[:1]:
        axes.plot(
            at + 1, heights[at] + 0.13 * max(heights), "v", color=palette.WRONG, clip_on=False
        )
    axes.set(xlim=(0.4, slots + 0.6), ylim=(0, 1.25 * max(heights)))
    turns = MaxNLocator(20, integer=True, steps=[1, 2, 5, 10]).tick_values(1, len(heights))
    axes.spines["bottom"].set_bounds(0.4, len(heights) + 0.6)
    axes.set_xticks([turn for turn in turns if 1 <= turn <= len(heights)])
    axes.yaxis.set_major_locator(MaxNLocator(2, integer=True))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.set_ylabel("Tokens", fontsize=9, color=figures.INK)
    axes.set_title(figures.literal(describe(strip)), loc="left", fontsize=9.5, color=figures.INK)
