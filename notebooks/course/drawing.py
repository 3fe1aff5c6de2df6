"""Draw a lesson's picture, and draw it again whenever one of its controls moves."""

import base64
import html
import io
import re
from collections.abc import Callable, Iterable
from typing import Any

import ipywidgets
import matplotlib
from IPython.display import display
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, Rectangle

WIDTH = 760
# Pale fills under dark text can be read in either theme.
GREEN, ORANGE, RED = "#9fd8bf", "#f7c873", "#f5a3a3"
BLUE, PURPLE, GREY = "#a6cdf0", "#dcbce8", "#d9dde3"
_ON_FILL = "#1a1a1a"
_INK = "#797979"
"""Lines and free text. A live picture swaps this grey for the theme's ink."""
# A cell's outputs are the still copy, a script and the widget. The widget hides the
# still copy while it has a kernel. The script hides the error of a dead widget.
_HIDE_THE_STILL = """<style>
.jp-OutputArea-child:has(+ * + * .course-picture:not(.jupyter-widgets-disconnected)),
.course-picture.jupyter-widgets-disconnected { display: none; }
</style>"""
_HIDE_A_DEAD_WIDGET = """
if (typeof element !== "undefined" && element.append) {
  const style = document.createElement("style");
  const own = ".jp-OutputArea-child:has(.course-script)";
  const dead = `${own} + * > .lm-Panel.jp-OutputArea-output:not(:has(*))`;
  style.className = "course-script";
  style.textContent = `${own}, ${dead} { display: none; }`;
  element.append(style);
}
"""


class Picture:
    """A drawing in pixels from the top left, with a caption."""

    def __init__(self, height: float) -> None:
        self.caption = ""
        self._figure = Figure(figsize=(WIDTH / 72, height / 72))
        self._axes = self._figure.add_axes((0, 0, 1, 1))
        self._axes.set(xlim=(-2, WIDTH + 2), ylim=(height, 0))
        self._axes.set_axis_off()

    def text(self, x: float, y: float, words: str, **style: Any) -> None:
        style = {"color": _INK, "size": 13, "va": "center"} | style
        self._axes.text(x, y, words, parse_math=False, **style)

    def heading(self, x: float, y: float, words: str, **style: Any) -> None:
        self.text(x, y, words, weight="bold", **style)

    def box(
        self,
        x: float,
        y: float,
        width: float,
        height: float,
        words: str = "",
        fill: str | None = GREY,
        size: float = 12,
    ) -> None:
        """Draw a box, with its words if they fit. With no fill, it is an outline."""
        look = {
            "fc": fill or "none",
            "ec": _INK,
            "lw": 0.8,
            "ls": "-" if fill else ":",
        }
        self._axes.add_artist(Rectangle((x, y), width, height, clip_on=False, **look))
        longest = max(map(len, words.split("\n")))
        fitting = min(size, (width - 4) / (0.56 * longest)) if longest else 0
        if fitting >= 9:
            centre, ink = (x + width / 2, y + height / 2), _ON_FILL if fill else _INK
            self.text(*centre, words, ha="center", color=ink, size=fitting)

    def arrow(self, x: float, y: float, to_x: float, to_y: float) -> None:
        look = {"arrowstyle": "-|>", "mutation_scale": 12, "shrinkA": 0, "shrinkB": 0}
        self._axes.add_artist(
            FancyArrowPatch((x, y), (to_x, to_y), color=_INK, clip_on=False, **look)
        )

    def area(self, tops: list[float], bottom: float, width: float, fill: str) -> None:
        """Draw bars of equal width side by side, from the left edge."""
        edges = [width * n / len(tops) for n in range(len(tops) + 1)]
        self._axes.stairs(
            tops, edges, baseline=bottom, fill=True, color=fill, zorder=2
        )

    def legend(self, y: float, meanings: dict[str | None, str], x: float = 0) -> None:
        for fill, meaning in meanings.items():
            self.box(x, y - 7, 14, 14, fill=fill)
            self.text(x + 20, y, meaning, size=12)
            x += 44 + 6.6 * len(meaning)

    def as_markup(self) -> str:
        """Give it as SVG that takes its ink from the page, above its caption."""
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            svg = self._saved("svg").decode()
        size = f'style="width: 100%; max-width: {WIDTH}px"'
        svg = re.sub(
            r'width="\S+" height="\S+"', size, svg[svg.index("<svg") :], count=1
        )
        svg = re.sub(r"(?s)<(style|metadata).*?</\1>", "", svg)
        caption = f'<p style="line-height: 1.5">{html.escape(self.caption)}</p>'
        return svg.replace(_INK, "currentColor") + caption

    def _repr_mimebundle_(self, **_: object) -> tuple[dict[str, str], dict[str, Any]]:
        png = base64.b64encode(self._saved("png")).decode()
        data = {"image/png": png, "text/plain": self.caption}
        return data, {"image/png": {"width": WIDTH}}

    def _saved(self, format: str) -> bytes:
        file = io.BytesIO()
        self._figure.savefig(file, format=format, dpi=144, transparent=True)
        return file.getvalue()


def show(draw: Callable[..., Picture], **controls: ipywidgets.ValueWidget) -> None:
    """Display `draw`'s picture under its controls, each of which sets one argument.

    A still copy comes first, for exports. It is hidden while the kernel lives.
    """

    def drawn() -> Picture:
        return draw(**{name: control.value for name, control in controls.items()})

    def redraw(_change: object) -> None:
        progress.layout.visibility = "visible"
        try:
            view.value = drawn().as_markup()
        except Exception as error:  # JupyterLab would show it only in its log.
            view.value = html.escape(f"This cannot be drawn: {error}")
        finally:
            progress.layout.visibility = "hidden"

    first = drawn()
    view = ipywidgets.HTML(first.as_markup(), layout={"max_width": f"{WIDTH}px"})
    progress = ipywidgets.Label("Working…", layout={"visibility": "hidden"})
    for control in controls.values():
        control.style.description_width = "initial"
        control.layout.margin = "2px 24px 2px 0"
        control.observe(redraw, "value")
    bar = ipywidgets.HBox(
        [*controls.values(), progress], layout={"flex_flow": "wrap"}
    )
    rule = ipywidgets.HTML(_HIDE_THE_STILL, layout={"display": "none"})
    live = ipywidgets.VBox([bar, view, rule]).add_class("course-picture")
    display(first)
    widget = {"version_major": 2, "version_minor": 0, "model_id": live.model_id}
    for kind, data in [
        ("application/javascript", _HIDE_A_DEAD_WIDGET),
        ("application/vnd.jupyter.widget-view+json", widget),
    ]:
        display({kind: data, "text/plain": ""}, raw=True)


def slider(label: str, options: Iterable[Any], value: Any) -> ipywidgets.ValueWidget:
    return ipywidgets.SelectionSlider(
        description=label,
        options=list(options),
        value=value,
        layout={"width": f"{270 + 7 * len(label)}px"},
    )


def choice(label: str, options: Iterable[Any]) -> ipywidgets.ValueWidget:
    return ipywidgets.Dropdown(
        description=label, options=list(options), layout={"width": "max-content"}
    )


def switch(label: str, value: bool) -> ipywidgets.ValueWidget:
    return ipywidgets.Checkbox(
        value, description=label, indent=False, layout={"width": "max-content"}
    )


def text_box(label: str, value: str) -> ipywidgets.ValueWidget:
    return ipywidgets.Text(value, description=label, layout={"width": "600px"})
