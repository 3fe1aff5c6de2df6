"""What a function's compiles show and its calls do not: modes, dtypes, pieces and the limit."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from whymiss.compiles import guards, names
from whymiss.compiles.model import Call, Compile
from whymiss.findings import grouped

_WRAPPED_ARGUMENT = re.compile(r"args\[\d+\]")
_OBJECT_ID = re.compile(r"___check_obj_id\(.*?, (\d+)\)")
_LIMIT_MET = re.compile(r"\((\d{1,9})\)")
_LIMIT_SET = re.compile(r'"(?:accumulated_)?(?:recompile|cache_size)_limit": (\d{1,9})\b')


class CallContext(NamedTuple):
    """What, besides its arguments, chose the graph that a call ran."""

    frame: str
    state: tuple[tuple[str, str], ...] = ()


class CompileIndex:
    """Compiles by id and time. Ids start again after a reset."""

    def __init__(self, compiles: Iterable[Compile]) -> None:
        self._by_id = grouped(sorted(compiles, key=lambda one: one.start), lambda one: one.id)

    def of(self, call: Call) -> Iterator[Compile]:
        for compile_id in call.compiles:
            twins = self._by_id[compile_id]
            if later := bisect_right(twins, call.start + call.seconds, key=lambda one: one.start):
                yield twins[later - 1]


class FunctionFacts:
    """What the compiles of one function say about its calls."""

    def __init__(self, calls: Sequence[Call], index: CompileIndex) -> None:
        used = [list(index.of(call)) for call in calls]
        self._compiles = {id(one): one for own in used for one in own}.values()
        later_pieces = {one.frame for own in used for one in own[1:]}
        roots = [own[0] if own and own[0].frame not in later_pieces else None for own in used]
        whole = {id(root): root for root in roots if root and not root.limit and not root.error}
        arguments = {name for call in calls for name in (*call.shapes, *call.values)}
        states = {key: _state(root, arguments) for key, root in whole.items()}
        varying = _varying(item for state in states.values() for item in state.items())
        contexts = {
            key: CallContext(root.frame, tuple(i for i in states[key].items() if i[0] in varying))
            for key, root in whole.items()
        }
        self.contexts = [contexts.get(id(root)) for root in roots]
        """For each call. None where no compile of this recording served it."""
        self.pieces = max(1, *(sum(bool(one.graph) for one in own) for own in used))
        self.unseen = _varying(
            (name, tensor.shape)
            for root in whole.values()
            for tensor in root.inputs
            if not tensor.is_weight
            if (name := names.of_source(tensor.source, root)) not in arguments
            if not _WRAPPED_ARGUMENT.fullmatch(name)
        )
        """Tensors that changed shape, and are not arguments themselves."""

    @property
    def has_compiles(self) -> bool:
        return bool(self._compiles)

    @property
    def limit(self) -> int | None:
        """The limit that was met, or else the one that was last set."""
        for compiled in reversed(self._compiles):
            if met := _LIMIT_MET.search(compiled.limit):
                return int(met[1])
            if limits := _LIMIT_SET.findall(compiled.configs.get("dynamo", "")):
                return min(map(int, limits))
        return None

    def guarded(self, arguments: Iterable[str]) -> list[str]:
        """Those of `arguments` that a graph may depend on. One that no guard names is unused."""
        named = {name for compiled in self._compiles for name, _, _ in _assumed(compiled)}
        cannot_tell = not named or any(map(_WRAPPED_ARGUMENT.fullmatch, named))
        return [name for name in arguments if cannot_tell or name in named]


def _state(compiled: Compile, arguments: set[str]) -> dict[str, str]:
    state = dict(guards.modes(compiled.guards))
    for tensor in compiled.inputs:
        name = names.of_source(tensor.source, compiled)
        state[f"{name}.dtype"], state[f"{name}.device"] = tensor.dtype, tensor.device
        state[f"{name}.requires_grad"] = str(tensor.requires_grad)
    for name, aspect, value in _assumed(compiled):
        if value and name not in arguments and not _WRAPPED_ARGUMENT.fullmatch(name):
            state[name if aspect == "value" else f"the {aspect} of {name}"] = value
    return state


def _assumed(compiled: Compile) -> Iterator[tuple[str, str, str | None]]:
    for line in compiled.guards.splitlines():
        for source, aspect, value in _assumed_in(line):
            yield names.of_source(source, compiled), aspect, value


@lru_cache(maxsize=16_384)  # Most guards are the same in every compile of a function.
def _assumed_in(line: str) -> list[tuple[str, str, str | None]]:
    identity = _OBJECT_ID.search(line)
    return [
        (found.source, found.aspect, identity[1] if identity else found.value)
        for found in guards.assumptions(line)
    ]


def _varying(pairs: Iterable[tuple[str, object]]) -> list[str]:
    values = defaultdict(set)
    for name, value in pairs:
        values[name].add(value)
    return [name for name, seen in values.items() if len(seen) > 1]
