"""What a lesson says about its outputs, kept here so that no cell gives an answer away.

Each notebook has a module in lessons/, which may hold:

- functions marked `@claim`, which run in the notebook's kernel;
- `ATTEMPTS`, from code that a student might write to words of the checker's verdict on it;
- `SLOW`, the ids of cells that take too long to run a second time.
"""

import importlib
import inspect

from tests.paths import NOTEBOOKS

LESSONS = sorted(NOTEBOOKS.glob("[0-9]*.ipynb"))
COURSE = [path for path in LESSONS if path.stem != "00-tour"]
"""The opening, the eight lessons and the two mysteries."""


def claim(cell, *says):
    """Check what the prose `says`, each time that the cell with this id has run.

    Each argument of the function is the notebook's variable of that name, but for `shown`, which
    is the text of the cell's outputs. A test fails if the notebook no longer has those words.
    """

    def mark(check):
        check.cell, check.says = cell, says
        return check

    return mark


def module_of(path):
    name = "tour" if path.stem == "00-tour" else f"lesson_{int(path.stem[:2])}"
    return importlib.import_module(f"tests.notebooks.lessons.{name}")


def claims_in(module):
    return [each for each in vars(module).values() if hasattr(each, "says")]


def check_in_kernel(module_name, cell, shown, variables):
    known = variables | {"shown": shown}
    for check in claims_in(importlib.import_module(module_name)):
        if check.cell == cell:
            check(*(known[name] for name in inspect.signature(check).parameters))


def causes(result):
    return {(found.cause, found.subject) for found in result.findings}
