"""Compare the FX graphs that Dynamo traced, from their printed text."""

import re
from functools import lru_cache
from itertools import zip_longest

from whymiss import prose
from whymiss.compiles.model import Compile

_ANNOTATION = re.compile(r': "[^"\n]*"')
_FREED_VARIABLES = re.compile(r";  [\w =]+ = None$", re.M)
_INPUT_NAME = re.compile(r"\b[lLgG]_\w+")
_WORD = re.compile(r"[\w.'-]+")
_SOURCE_LINE = re.compile(r"# File: (.+):(\d{1,9}) in (\S+), code: (.*)")


def differ(before: Compile, after: Compile) -> bool:
    """Tell whether the operations differ, ignoring the inputs' names, dtypes and shapes."""
    old, new = (_INPUT_NAME.sub("", _operations(side.graph)) for side in (before, after))
    return old != new


def was_edited(before: Compile, after: Compile) -> bool:
    """Tell whether the operations differ and a source line of both graphs has changed."""
    old, new = _source_lines(before), _source_lines(after)
    return differ(before, after) and any(old.get(at, code) != code for at, code in new.items())


def resemble(before: Compile, after: Compile) -> bool:
    """Tell whether two graphs take the same inputs and have most of their lines in common."""
    if [tensor.source for tensor in before.inputs] != [tensor.source for tensor in after.inputs]:
        return False
    old, new = (set(_operations(side.graph).splitlines()) for side in (before, after))
    return len(old & new) > 0.7 * len(old | new)


def swapped_words(before: Compile, after: Compile) -> set[tuple[str | None, str | None]]:
    """Return each word or number that differs between the graphs, paired with its replacement."""
    old, new = (_WORD.findall(_operations(side.graph)) for side in (before, after))
    return {pair for pair in zip_longest(old, new) if pair[0] != pair[1]}


def diff(before: Compile, after: Compile) -> str:
    labels = f"before ({before.id})", f"after ({after.id})"
    return prose.unified_diff(_operations(before.graph), _operations(after.graph), labels)


def source_code(compiled: Compile) -> list[str]:
    """List the source lines that a graph's operations came from."""
    return [code for *_, code in _SOURCE_LINE.findall(compiled.graph)]


@lru_cache(maxsize=256)
def _operations(graph: str) -> str:
    """Strip a graph of its comments, type annotations and `x = None` statements."""
    lines = _FREED_VARIABLES.sub("", _ANNOTATION.sub("", graph)).splitlines()
    return "\n".join(line for line in lines if line.strip() and not line.strip().startswith("#"))


def symbol_order(compiled: Compile) -> list[str]:
    """List the dynamic sizes that a graph takes, in the order of its parameters."""
    signature = next((line for line in compiled.graph.splitlines() if "def forward" in line), "")
    return re.findall(r'"Sym\((\w+)\)"', signature)


def _source_lines(compiled: Compile) -> dict[tuple[str, int], str]:
    # Lines count from the function's own, so that a comment added above it moves nothing.
    return {
        (function, int(line) - (compiled.line if file == compiled.file else 0)): code
        for file, line, function, code in _SOURCE_LINE.findall(compiled.graph)
    }
