"""Turn what was observed of a compile into a `Profile`, with the source of what was traced."""

import linecache
import os
import textwrap
from collections.abc import Iterable, Iterator
from functools import cache
from types import CodeType

import torch

from whymiss.compiles import guards, names
from whymiss.compiles.model import Compile
from whymiss.compiles.profile import NONE, Frame, Function, Module, Profile, Sample
from whymiss.compiles.read import torch_messages
from whymiss.runtime import cells
from whymiss.runtime.internals.profiling import Modules, Observed, Stack

_TORCH = os.path.dirname(torch.__file__) + os.sep  # noqa: PTH120
# These only pass a call on, so they say nothing even where all the code is torch's.
_PLUMBING = (f"{_TORCH}_dynamo", f"{_TORCH}nn{os.sep}modules{os.sep}module.py")


def build_profile(observed: Observed, compiled: Compile) -> Profile:
    trees, profile = _Trees(observed.root_module), Profile()
    samples: dict[tuple[int, int], Sample] = {}
    for place, seconds in list(observed.seconds.items()):
        key = trees.frame(place[0]), trees.module(place[1])
        sample = samples.setdefault(key, Sample(*key, 0, 0))
        sample.seconds = round(sample.seconds + seconds, 6)
        if _shown(place[0])[-1:] == place[0][-1:]:  # Not a loop inside torch, below the line.
            sample.iterations += observed.iterations[place]
    profile.samples = list(samples.values())

    frame_of_trace = cache(lambda text: trees.frame(one[:3] for one in torch_messages.stack(text)))
    graph, *aten = (observed.graphs.get(hash(one), {}) for one in (compiled.graph, *compiled.aten))
    profile.nodes = {
        key: (frame_of_trace(trace), trees.module(modules))
        for key, (trace, modules) in graph.items()
    }
    profile.aten_nodes = [
        {key: frame_of_trace(trace) for key, (trace, _) in nodes.items()} for nodes in aten
    ]
    profile.kernels = [
        {
            name: [sorted({*map(frame_of_trace, traces)} - {NONE}) for traces in calls]
            for name, calls in kernels.items()
        }
        for kernels in observed.kernels[: len(compiled.code)]
    ]
    profile.guards = [
        trees.frame((one.filename, one.lineno, one.name) for one in observed.guards.get(code, ()))
        for code, _ in guards.listed(compiled.guards)
    ]
    profile.frames, profile.modules = list(trees.frames), list(trees.modules)
    profile.functions = list(_functions(observed.traced, profile.frames))
    return profile


class _Trees:
    """Numbers frames and modules, each after its caller."""

    def __init__(self, root_module: Modules) -> None:
        self.frames: dict[Frame, int] = {}
        self.modules: dict[Module, int] = {}
        self._root_module = root_module
        self._by_stack: dict[Stack, int] = {}

    def frame(self, entries: Iterable[tuple[str, int, str]]) -> int:
        if (stack := tuple(entries)) not in self._by_stack:
            index = NONE
            for file, line, function in _shown(stack):
                frame = Frame(index, cells.name_of(file), line, names.before_breaks(function))
                index = self.frames.setdefault(frame, len(self.frames))
            self._by_stack[stack] = index
        return self._by_stack[stack]

    def module(self, modules: Modules) -> int:
        index = NONE
        for kind, instance in dict.fromkeys((*self._root_module, *modules)):
            index = self.modules.setdefault(Module(index, kind, instance), len(self.modules))
        return index


def _shown(stack: Stack) -> Stack:
    """Keep the frames of the model's own code or, if it has none, those of torch's layers."""
    readable = [one for one in stack if (one[1] or 0) > 0 and not one[0].startswith(_PLUMBING)]
    own = tuple(one for one in readable if _is_model_code(one[0]))
    return own or tuple(readable)


@cache
def _is_model_code(file: str) -> bool:
    is_builtin = file.startswith(_TORCH) or names.library_of(file) == "Python"
    return not is_builtin and bool(linecache.getlines(file))


def _functions(traced: Iterable[CodeType], frames: list[Frame]) -> Iterator[Function]:
    """Read the source of each function that has a frame. One inside another is left to that."""
    used = {(frame.file, frame.line) for frame in frames}
    for code in sorted(traced, key=lambda one: (one.co_firstlineno, -_last_line(one))):
        file, numbers = code.co_filename, range(code.co_firstlineno, _last_line(code) + 1)
        if held := used & {(cells.name_of(file), number) for number in numbers}:
            used -= held
            text = "".join(linecache.getline(file, number) or "\n" for number in numbers)
            name = code.co_qualname.rpartition("<locals>.")[2]
            lines = textwrap.dedent(text).split("\n")[: len(numbers)]
            yield Function(cells.name_of(file), name, code.co_firstlineno, lines)


def _last_line(code: CodeType) -> int:
    return max([code.co_firstlineno, *(end for _, end, _, _ in code.co_positions() if end)])
