"""How a checker answers: one line that starts with "Right" or "Not yet"."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import whymiss as wm

Arguments = ParamSpec("Arguments")


class NotYet(Exception):
    """What is still wrong with an answer."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NotYet(otherwise)


def checker(check: Callable[Arguments, str]) -> Callable[Arguments, None]:
    """Print a check's verdict. An error in the student's code keeps its traceback."""

    @functools.wraps(check)
    def judge(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        try:
            print(f"Right: {check(*args, **kwargs)}")
        except (NotYet, wm.WhymissError) as objection:
            print(f"Not yet: {objection}")

    return judge
