"""matplotlib figures in one style, made without pyplot so that no global state changes.

A picture outlives the theme that it was drawn under. So it has no background, and its ink is a grey
that reads on white and on black.
"""

import base64
import io
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager, get_font
from matplotlib.patches import Patch
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, MaxNLocator

from whymiss import credentials, prose

INK = "#777b81"
FAINT = "#868a90"
WIDTH_INCHES = 8.0
KEYS_IN_A_ROW = 5

_CSS_PIXELS_PER_INCH = 96
_SHARPNESS = 2


class Hotspot(NamedTuple):
    """A part of a picture to hover over or click. Its place is in shares of the picture's size."""

    left: float
    top: float
    width: float
    height: float
    tooltip: str
    choice: str | None
    """The title of the option of a `Choice` that a click opens."""


class Chart(Figure):
    """A figure that shows itself in a cell, whether or not pyplot's inline backend is on."""

    def __init__(self, height: float, width: float = WIDTH_INCHES) -> None:
        super().__init__(figsize=(width, height), layout="constrained", facecolor="white")
        FigureCanvasAgg(self)
        self.marked_rows: list[tuple[Axes, int, str, str | None]] = []

    def hotspots(self) -> list[Hotspot]:
        """Locate the marked rows. The chart must have been drawn, which settles its layout."""
        found = []
        for axes, row, tooltip, choice in self.marked_rows:
            to_figure = axes.get_yaxis_transform() + self.transFigure.inverted()
            (left, one), (right, two) = to_figure.transform([(0, row - 0.5), (1, row + 0.5)])
            found.append(
                Hotspot(left, 1 - max(one, two), right - left, abs(one - two), tooltip, choice)
            )
        return found

    def draw(self, renderer: Any) -> None:
        self.style_texts()
        super().draw(renderer)

    def style_texts(self) -> None:
        for text in self.findobj(Text):
            if text.get_color() == "black":  # matplotlib's default.
                text.set_color(INK)
            if not text.get_text().isascii():
                text.set_fontfamily(families_for(text.get_text()))

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        data, width = png(self)
        return data, {"width": width}

    def _ipython_display_(self) -> None:
        """Display the figure as a PNG. Once pyplot is in use, it would draw it on white."""
        from IPython.display import display

        data, metadata = self._repr_png_()
        bundle = {"image/png": base64.b64encode(data).decode(), "text/plain": repr(self)}
        display(bundle, metadata={"image/png": metadata}, raw=True)


def add_hotspot(axes: Axes, row: int, tooltip: str, choice: str | None = None) -> None:
    """Give a row of a bar chart a tooltip and something to open, for a page or a widget."""
    assert isinstance(axes.figure, Chart)
    axes.figure.marked_rows.append(
        (axes, row, credentials.hidden(tooltip), credentials.hidden(choice))
    )


def tidy(axes: Axes) -> Axes:
    axes.set_facecolor("white")
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(FAINT)
    axes.tick_params(colors=FAINT, labelcolor=INK, labelsize=9)
    return axes


def in_percent(axis: Axis) -> None:
    """Tick a share at round percentages, with the decimals that keep small ones apart."""
    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:g}%"))


def literal(text: str) -> str:
    """Escape a name for a label. matplotlib would read text between dollar signs as a formula."""
    shown = prose.printable(credentials.hidden(f"{text}"))
    return drawable(shown, lambda missing: ascii(missing)[1:-1]).replace("$", r"\$")


def bars(
    axes: Axes, lefts: Any, width: float, heights: Any, bottoms: Any = 0, **style: Any
) -> None:
    """Draw upright bars as one artist, which takes far less time than a patch for each."""
    lefts, heights, bottoms = np.broadcast_arrays(lefts, heights, bottoms)
    xs, ys = (
        lefts[:, None] + [0, width, width, 0],
        bottoms[:, None] + np.outer(heights, [0, 0, 1, 1]),
    )
    boxes = PolyCollection(list(np.dstack([xs, ys])), linewidths=0, **style)
    boxes.sticky_edges.y.append(0)
    axes.add_collection(boxes)
    axes.autoscale_view()


def png(figure: Chart) -> tuple[bytes, int]:
    """Return a figure as a PNG file, and its width in CSS pixels."""
    buffer, engine, dpi = io.BytesIO(), figure.get_layout_engine(), figure.dpi
    try:
        figure.set_dpi(_CSS_PIXELS_PER_INCH * _SHARPNESS)
        if engine:  # Left to savefig, the layout would cost a second drawing.
            figure.style_texts()
            engine.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(buffer, format="png", dpi=figure.dpi, transparent=True)
    finally:
        figure.set_dpi(dpi)
        figure.set_layout_engine(engine)
    return buffer.getvalue(), round(figure.get_figwidth() * _CSS_PIXELS_PER_INCH)


def legend(chart: Chart, entries: list[tuple[str, str]], *, below: bool = False) -> None:
    """Put a key of labels and colours above a chart, or below it."""
    patches = [Patch(color=colour, label=label) for label, colour in entries]
    chart.legend(
        handles=patches,
        loc="outside lower left" if below else "outside upper left",
        ncols=KEYS_IN_A_ROW,
        frameon=False,
        fontsize=8.5,
        handlelength=1,
        columnspacing=1.4,
    )


_USUAL = "DejaVu Sans"


def drawable(text: str, stand_in: Callable[[str], str]) -> str:
    """Replace each character that no installed font has by a stand-in."""
    return "".join(each if each.isascii() or _family_of(each) else stand_in(each) for each in text)


def families_for(text: str) -> list[str]:
    found = (_family_of(each) for each in text if not each.isascii())
    return list(dict.fromkeys([_USUAL, *filter(None, found)]))


@cache
def _family_of(character: str) -> str | None:
    # Last Resort has a placeholder for every character.
    fonts = (one for one in fontManager.ttflist if not one.name.startswith("Last Resort"))
    upright = (one for one in fonts if one.style == "normal" and one.weight in (400, "normal"))
    for font in sorted(upright, key=lambda one: (one.name != _USUAL, one.name)):
        try:
            if get_font(font.fname).get_char_index(ord(character)):
                return font.name
        except (OSError, RuntimeError):  # It has gone since matplotlib listed it.
            continue
    return None
