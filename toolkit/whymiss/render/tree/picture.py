"""The block tree with its folds closed, for exports and notebooks without a kernel."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgb
from matplotlib.ticker import FuncFormatter, MaxNLocator

from whymiss import prose
from whymiss.render import figures, palette
from whymiss.render.tree.colouring import Coat
from whymiss.render.tree.outline import Branch
from whymiss.render.tree.scene import Scene

_PIXELS_PER_INCH = 96
_WIDTH = 750
_CHARACTER = 5.2
_LABEL_CHARACTER = 5.7
"""These three are in pixels."""
_WIDEST_BLOCK = 180
_LONGEST_LABEL = 64
_HALF_HEIGHT = 0.42

_Box = tuple[Sequence[tuple[float, float]], tuple[float, ...], str, float]
"""Corners, fill, outline and its width."""


def draw(scene: Scene) -> figures.Chart:
    shown = [number for number, row in enumerate(scene.rows) if row.group == 0]
    level = {number: at for at, number in enumerate(shown)}
    rows = [scene.rows[number] for number in shown]
    ends = [scene.branches[row.branches[-1]].end if row.branches else row.start for row in rows]
    labels = [prose.shorten(row.label, _LONGEST_LABEL) for row in rows]
    rooms = (_WIDTH - 12 - _LABEL_CHARACTER * len(label) for label in labels)
    scale = min(_WIDEST_BLOCK, *(room / end for room, end in zip(rooms, ends, strict=True) if end))

    chart = figures.Chart(0.55 + len(rows) * scene.row_height / _PIXELS_PER_INCH)
    axes = _axes(chart, scene.block_size, scale, len(rows))
    stems, boxes = [], list[_Box]()
    for y, row in enumerate(rows):
        for number in row.branches:
            boxes += _draw_branch(axes, scene, number, y, scale)
        if row.parent is not None:
            x = row.start - 5 / scale
            stems.append([(x, level[row.parent] + _HALF_HEIGHT), (x, y), (row.start, y)])
        _write(axes, ends[y] + 6 / scale, y, labels[y], 7.5, figures.INK)
    corners, faces, edges, widths = zip(*boxes, strict=True) if boxes else [()] * 4
    blocks = PolyCollection(corners, facecolors=faces, edgecolors=edges, linewidths=widths)
    axes.add_collection(blocks, autolim=False)
    axes.add_collection(LineCollection(stems, colors=palette.NEUTRAL, linewidths=0.7, zorder=0))
    return chart


def _axes(chart: figures.Chart, block_size: int, scale: float, rows: int) -> Axes:
    axes = figures.tidy(chart.subplots())
    axes.set(xlim=(-6 / scale, _WIDTH / scale), ylim=(rows - 0.5, -0.5), yticks=[])
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda block, _: f"{block * block_size:,.0f}"))
    axes.set_xlabel("Position in the prompt, in tokens", fontsize=9, color=figures.INK)
    return axes


def _draw_branch(axes: Axes, scene: Scene, number: int, y: int, scale: float) -> Iterator[_Box]:
    """Draw a branch's marks and text, and yield its boxes, which are drawn all at once."""
    branch = scene.branches[number]
    coat, gap = scene.colourings[0].coats[number], (2 if scale >= 5 else 0) / scale
    top, bottom = y - _HALF_HEIGHT, y + _HALF_HEIGHT
    for x, end in _pieces(branch, coat, each_block=scale >= 5):
        colour = next(one for at, one in reversed(coat) if at <= x)
        is_wrong = branch.wrong_from is not None and x >= branch.wrong_from
        corners = [(x, top), (end - gap, top), (end - gap, bottom), (x, bottom)]
        face = _tint(colour, x < branch.cached_end)
        yield (corners, face, palette.WRONG, 2) if is_wrong else (corners, face, colour, 0.7)
    if branch.resumes:
        points = [point - gap / 2 for point in branch.resumes]
        axes.plot(points, [bottom] * len(points), "D", color=figures.INK, ms=4, clip_on=False)
    if branch.breaks:
        marks = [bottom] * len(branch.breaks)
        axes.plot(branch.breaks, marks, "^", color=palette.WRONG, ms=6, clip_on=False)
    if scale > 36:
        columns, lines = int((scale - 6) / _CHARACTER), (scene.row_height - 8) // 11
        for x, text in enumerate(scene.texts.get(number, ()), branch.start):
            wrapped = textwrap.fill(text, columns, max_lines=lines, placeholder="…")
            ink = "#202124" if x < branch.cached_end else figures.INK
            _write(axes, x + 3 / scale, y, wrapped, 6.5, ink)


def _tint(colour: str, is_cached: bool) -> tuple[float, ...]:
    """Make a colour pale and opaque, so that dark text reads on it in either theme."""
    return *(0.45 + 0.55 * channel for channel in to_rgb(colour)), float(is_cached)


def _pieces(branch: Branch, coat: Coat, each_block: bool) -> Iterator[tuple[int, int]]:
    if each_block:
        return pairwise(range(branch.start, branch.end + 1))
    cuts = {*dict(coat), branch.cached_end, branch.wrong_from or branch.start, branch.end}
    return pairwise(sorted(cuts))


def _write(axes: Axes, x: float, y: float, text: str, size: float, ink: str) -> None:
    drawable = figures.drawable(prose.printable(text), lambda _: "□")
    label = axes.text(x, y, drawable, fontsize=size, color=ink, va="center")
    label.set(parse_math=False, in_layout=False)
