"""Show a progress bar that leaves no output behind, in a terminal or a saved notebook."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm


@contextmanager
def progress_bar(total: int, unit: str) -> Iterator[Any]:
    options = {"desc": "Starting a worker", "total": total, "unit": unit, "leave": False}
    if not any(kind.__module__ == "tqdm.notebook" for kind in tqdm.__mro__):
        with tqdm(**options, disable=None) as bar:
            yield bar
        return
    from IPython.display import display

    # Closing the widget would leave its first text, "0%", among the cell's outputs.
    with tqdm(**options, display=False, disable=False) as bar:
        output = display(bar.container, display_id=True)
        try:
            yield bar
        finally:
            output.update({"text/plain": ""}, raw=True)
