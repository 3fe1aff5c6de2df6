"""Render `Sliders` as widgets. They rest only on measured points, so moving one may move others."""

from collections.abc import Sequence
from functools import partial

import ipywidgets

from whymiss.render import controls
from whymiss.report import Heading, Remark, Sliders

_GUIDE = Remark("Move a slider. The others follow it to the nearest point that was measured.")


def live(part: Sliders) -> ipywidgets.Widget:
    sliders = [
        ipywidgets.SelectionSlider(
            options=[(label, at) for at, label in enumerate(labels)],
            description=name,
            disabled=len(labels) < 2,
            layout={"width": "32em", "max_width": "100%"},
        )
        for name, labels in part.stops.items()
    ]
    reading, is_moving = controls.text(), False

    def show(point: int) -> None:
        nonlocal is_moving
        is_moving = True
        for slider, position in zip(sliders, part.points[point], strict=True):
            slider.value = position
        is_moving = False
        controls.put(reading, Heading(part.readings[point]))

    def on_move(moved: int, _change: object) -> None:
        if not is_moving:
            show(_nearest(part.points, [slider.value for slider in sliders], moved))

    show(part.first)
    for number, slider in enumerate(sliders):
        slider.observe(partial(on_move, number), "value")
    return ipywidgets.VBox([controls.text(_GUIDE), *sliders, reading])


def _nearest(points: Sequence[Sequence[int]], wanted: Sequence[int], moved: int) -> int:
    """Find the point that keeps the moved slider in place, and moves the others least."""

    def distance(number: int) -> tuple[int, int, int]:
        gaps = [abs(own - other) for own, other in zip(points[number], wanted, strict=True)]
        return gaps[moved], sum(map(bool, gaps)), sum(gaps)

    return min(range(len(points)), key=distance)
