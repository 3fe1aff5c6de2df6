"""matplotlib figures in one style, made without pyplot so that no global state changes."""

import base64
import io

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from whymiss.views.html import tag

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
        return _png(self), {"width": _css_width(self)}


def tidy(axes: Axes) -> Axes:
    axes.set_facecolor("white")
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(FAINT)
    axes.tick_params(colors=FAINT, labelcolor=INK, labelsize=9)
    return axes


def literal(text: str) -> str:
    """Users' text for a label. matplotlib would read it as a formula between dollar signs."""
    return text.replace("$", r"\$")


def image(figure: Figure, description: str) -> Markup:
    source = "data:image/png;base64," + base64.b64encode(_png(figure)).decode()
    return tag("img.wm-figure", src=source, alt=description, width=_css_width(figure))


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_CSS_PIXELS_PER_INCH * _SHARPNESS)
    return buffer.getvalue()


def _css_width(figure: Figure) -> int:
    return round(figure.get_figwidth() * _CSS_PIXELS_PER_INCH)
