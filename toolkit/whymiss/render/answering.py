"""Answer the questions that a widget's script asks through `explorer/kernel.js`."""

from collections.abc import Callable
from typing import Any

import anywidget


def answer_with(widget: anywidget.AnyWidget, look_up: Callable[[dict[str, Any]], str]) -> None:
    """Send back the JSON that `look_up` gives for each question, or its error."""

    def answer(_widget: object, asked: dict[str, Any], _buffers: object) -> None:
        try:
            widget.send({"ticket": asked["ticket"], "json": look_up(asked)})
        except Exception as error:  # Jupyter would hide it in the log console.
            widget.send({"ticket": asked["ticket"], "error": f"{type(error).__name__}: {error}"})
            raise

    widget.on_msg(answer)
