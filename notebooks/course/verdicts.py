"""How a checker answers: a few words that start with "Right" or "Not yet"."""

import functools
import textwrap
import traceback
from collections.abc import Callable
from typing import ParamSpec

import whymiss as wm

Arguments = ParamSpec("Arguments")


class NotYet(Exception):
    """What is still wrong with an answer."""


def say(*texts: object) -> None:
    """Print each text in short lines. JupyterLab breaks a long one in mid-word."""
    for text in texts:
        lines = textwrap.wrap(
            str(text), 88, break_long_words=False, break_on_hyphens=False
        )
        print(*lines, sep="\n")


def require(condition: object, otherwise: str = "") -> None:
    """Object to an answer. With no reason, the verdict says what form it needs."""
    if not condition:
        raise NotYet(otherwise)


def is_list_of(kind: type, answer: object) -> bool:
    """Tell whether an answer is a list, or the like, of items of one type."""
    is_list = isinstance(answer, list | tuple | set | range)
    return is_list and all(type(item) is kind for item in answer)


def checker(
    form: str,
) -> Callable[[Callable[Arguments, str]], Callable[Arguments, None]]:
    """Print a check's verdict. If the answer raises, say why, and give its `form`."""

    def decorate(check: Callable[Arguments, str]) -> Callable[Arguments, None]:
        @functools.wraps(check)
        def judge(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
            try:
                say(f"Right: {check(*args, **kwargs)}")
            except (NotYet, wm.WhymissError) as objection:
                say(f"Not yet: {str(objection) or form}")
            except Exception as error:
                say(f"Not yet: {form}", _described(error))

        return judge

    return decorate


def _described(error: Exception) -> str:
    """Give an error's first line, and the line of any cell that raised it."""
    in_cells = [
        frame.line
        for frame in traceback.extract_tb(error.__traceback__)
        if "ipykernel_" in frame.filename
    ]
    where = f" at `{in_cells[-1]}`" if in_cells else ""
    reason = str(error).partition("\n")[0]
    return f"Yours raised {type(error).__name__}{where}: {reason}"
