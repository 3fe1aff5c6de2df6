"""matplotlib figures in one style, made without pyplot so that no global state changes."""

import io

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from whymiss import credentials, prose

INK = "#202124"
FAINT = "#5f6368"
WIDTH_INCHES = 8.0

_CSS_PIXELS_PER_INCH = 96
_SHARPNESS = 2


class Chart(Figure):
    """A figure that shows itself in a cell, whether or not pyplot's inline backend is on."""

    def __init__(self, height: float, width: float = WIDTH_INCHES) -> None:
        super().__init__(figsize=(width, height), layout="constrained", facecolor="white")
        FigureCanvasAgg(self)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        data, width = png(self)
        return data, {"width": width}


def tidy(axes: Axes) -> Axes:
    axes.set_facecolor("white")
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(FAINT)
    axes.tick_params(colors=FAINT, labelcolor=INK, labelsize=9)
    return axes


def literal(text: str) -> str:
    """A name as a label. matplotlib would read it as a formula between dollar signs."""
    return prose.printable(credentials.hidden(f"{text}")).replace("$", r"\$")


def png(figure: Figure) -> tuple[bytes, int]:
    """A figure as a PNG file, and its width in CSS pixels."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_CSS_PIXELS_PER_INCH * _SHARPNESS)
    return buffer.getvalue(), round(figure.get_figwidth() * _CSS_PIXELS_PER_INCH)


def legend(chart: Chart, entries: list[tuple[str, str]]) -> None:
    """Put a key of labels and colours above a chart."""
    patches = [Patch(color=colour, label=label) for label, colour in entries]
    chart.legend(
        handles=patches,
        loc="outside upper left",
        ncols=5,
        frameon=False,
        fontsize=8.5,
        handlelength=1,
        columnspacing=1.4,
    )
