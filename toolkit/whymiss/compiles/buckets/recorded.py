"""Build a size histogram from a recording's calls, and estimate what padding would cost.

The calls give the sizes. Their compiles give what else takes a graph: modes, dtypes and graph
breaks.
"""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np

from whymiss import prose
from whymiss.compiles import guards, names
from whymiss.compiles.buckets.histogram import (
    ABSENT,
    DEFAULT_LIMIT,
    LARGEST,
    Case,
    Column,
    DimRef,
    LinkedDim,
    SizeHistogram,
    link_dims,
)
from whymiss.compiles.buckets.planner import Planner
from whymiss.compiles.model import Call, Compile, Trace
from whymiss.errors import WhymissError
from whymiss.findings import grouped

_WRAPPED_ARGUMENT = re.compile(r"args\[\d+\]")
_OBJECT_ID = re.compile(r"___check_obj_id\(.*?, (\d+)\)")
_LIMIT_MET = re.compile(r"\((\d{1,9})\)")
_LIMIT_SET = re.compile(r'"(?:accumulated_)?(?:recompile|cache_size)_limit": (\d{1,9})\b')
Fixed = TypeVar("Fixed", int, str)


class CallContext(NamedTuple):
    """Holds what chose a call's graph, besides its arguments."""

    frame: str
    state: tuple[tuple[str, str], ...] = ()


class CompileIndex:
    """Finds a call's compiles by id and time, since ids start again after a reset."""

    def __init__(self, compiles: Iterable[Compile]) -> None:
        self._by_id = grouped(sorted(compiles, key=lambda one: one.start), lambda one: one.id)

    def used_by(self, call: Call) -> Iterator[Compile]:
        for compile_id in call.compiles:
            same_id = self._by_id[compile_id]
            if later := bisect_right(same_id, call.start + call.seconds, key=lambda one: one.start):
                yield same_id[later - 1]


class FunctionFacts:
    """Derives each call's context, and the graphs per shape, from a function's compiles."""

    def __init__(self, calls: Sequence[Call], index: CompileIndex) -> None:
        used = [list(index.used_by(call)) for call in calls]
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
            if (name := names.source_name(tensor.source, root)) not in arguments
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
        """Return the arguments that a graph may depend on. One that no guard names is unused."""
        named = {name for compiled in self._compiles for name, _, _ in _assumed(compiled)}
        cannot_tell = not named or any(map(_WRAPPED_ARGUMENT.fullmatch, named))
        return [name for name in arguments if cannot_tell or name in named]


def _state(compiled: Compile, arguments: set[str]) -> dict[str, str]:
    state = dict(guards.modes(compiled.guards))
    for tensor in compiled.inputs:
        name = names.source_name(tensor.source, compiled)
        state[f"{name}.dtype"], state[f"{name}.device"] = tensor.dtype, tensor.device
        state[f"{name}.requires_grad"] = str(tensor.requires_grad)
    for name, aspect, value in _assumed(compiled):
        if value and name not in arguments and not _WRAPPED_ARGUMENT.fullmatch(name):
            state[name if aspect == "value" else f"the {aspect} of {name}"] = value
    return state


def _assumed(compiled: Compile) -> Iterator[tuple[str, str, str | None]]:
    for line in compiled.guards.splitlines():
        for source, aspect, value in _assumed_in(line):
            yield names.source_name(source, compiled), aspect, value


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


class _Signature(NamedTuple):
    """Describes a call without its time and its outcome."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    values: tuple[tuple[str, str], ...]
    context: CallContext | None


class _Form(NamedTuple):
    """Describes a call with each varying size replaced by its link to a dimension."""

    shapes: tuple[tuple[str, tuple[int | LinkedDim, ...]], ...]
    values: tuple[tuple[str, str | LinkedDim], ...]


_Row = tuple[tuple[int, int], ...]
"""Each dimension of a call, with its size."""


def from_trace(trace: Trace, function: str | None = None) -> SizeHistogram:
    """Count the sizes of every call that returned, or of one function's calls."""
    calls = [
        call
        for call in trace.calls
        if call.served_by != "error" and function in (None, call.function)
    ]
    if not calls:
        raise WhymissError(_why_no_calls(trace))
    index = CompileIndex(trace.compiles)
    functions = [
        _FunctionCalls(name, own, FunctionFacts(own, index))
        for name, own in grouped(calls, lambda call: call.function).items()
    ]
    dimensions = _SharedDimensions()
    cases = [case for one in functions for case in one.cases(dimensions)]
    return SizeHistogram(
        dimensions.refs,
        cases,
        list(dict.fromkeys(name for one in functions for name in one.facts.unseen)),
        [*trace.notes, *(note for one in functions for note in one.notes())],
        trace.damage,
    )


def _why_no_calls(trace: Trace) -> str:
    if trace.calls:
        return "No call in this recording returned, so it has no sizes to plan for."
    if trace.live:
        return "This recording has no call of a compiled function, so it has no sizes to plan for."
    return (
        "A trace file or a log holds no calls, so it does not say how often each size occurs. "
        "Record with `wm.record()` or `whymiss run --save`, or give the sizes themselves."
    )


class _SharedDimensions:
    """Numbers the dimensions of all functions. Those with the same sizes share a number."""

    def __init__(self) -> None:
        self.refs: list[list[DimRef]] = []
        self._sizes: list[frozenset[int]] = []

    def number(self, refs: list[DimRef], sizes: frozenset[int]) -> int:
        for number, known in enumerate(self.refs):
            # Within a function, `link_dims` has already joined what varies together.
            if self._sizes[number] == sizes and known[-1].function != refs[0].function:
                known += refs
                return number
        self.refs.append(refs)
        self._sizes.append(sizes)
        return len(self.refs) - 1


class _FunctionCalls:
    def __init__(self, name: str, calls: Sequence[Call], facts: FunctionFacts) -> None:
        self._name, self.facts = name, facts
        given = dict.fromkeys(argument for call in calls for argument in call.values)
        varying = [
            argument for argument in given if len({call.values.get(argument) for call in calls}) > 1
        ]
        tensors = dict.fromkeys(argument for call in calls for argument in call.shapes)
        guarded = facts.guarded(varying) if varying else []
        signatures = [
            _Signature(
                tuple((one, call.shapes[one]) for one in tensors if one in call.shapes),
                tuple((one, call.values[one]) for one in guarded if one in call.values),
                context,
            )
            for call, context in zip(calls, facts.contexts, strict=True)
        ]
        self._counts = Counter(signatures)
        compiled = [
            signature
            for signature, call in zip(signatures, calls, strict=True)
            if call.served_by in ("compile", "disk")
        ]
        # A compile with no context is of a later piece alone, so no new size led to it.
        self._other_compiles = len(compiled) - len({one for one in compiled if one.context})

    def notes(self) -> Iterator[str]:
        if not self.facts.has_compiles:
            yield (
                f"{self._name} did not compile in this recording, so its graph breaks, dtypes and "
                "modes are unknown. Each shape is taken to need one graph."
            )
        elif self._other_compiles:
            yield (
                f"{self._name} compiled {prose.count(self._other_compiles, 'more time')} for "
                "another reason than its sizes. The plan does not count those graphs: the "
                "recording's findings explain them."
            )

    def cases(self, dimensions: _SharedDimensions) -> Iterator[Case]:
        leaders, links = link_dims(self._columns())
        rows = self._rows(leaders, links)
        # A size that differs only between cases, as in train and eval, is no use to pad.
        sizes = [_columns_of(own) for own in rows.values()]
        numbers = {}
        for at in range(len(leaders)):
            if any(len(set(own.get(at, ()))) > 1 for own in sizes):
                refs = [ref for ref, link in links.items() if link.dimension == at]
                seen = frozenset(size for own in sizes for size in own.get(at, ()))
                numbers[at] = dimensions.number(refs, seen)
        limit = self.facts.limit
        for ((form, context), own), columns in zip(rows.items(), sizes, strict=True):
            values = {name: _renumbered(value, numbers, columns) for name, value in form.values}
            yield Case(
                {numbers[at]: column for at, column in columns.items() if at in numbers},
                list(own.values()),
                {
                    name: [_renumbered(size, numbers, columns) for size in shape]
                    for name, shape in form.shapes
                },
                self._name,
                {
                    name: one if isinstance(one, LinkedDim) else str(one)
                    for name, one in values.items()
                },
                dict(context.state),
                context.frame,
                self.facts.pieces,
                limit,
            )

    def _columns(self) -> dict[DimRef, Column]:
        columns: defaultdict[DimRef, Column] = defaultdict(
            lambda: np.full(len(self._counts), ABSENT)
        )
        for row, signature in enumerate(self._counts):
            for ref, size in self._sizes(signature).items():
                columns[ref][row] = size
        return columns

    def _sizes(self, signature: _Signature) -> dict[DimRef, int]:
        sizes = {
            DimRef(self._name, name, dim): size
            for name, shape in signature.shapes
            for dim, size in enumerate(shape)
        }
        if not all(0 <= size <= LARGEST for size in sizes.values()):
            raise WhymissError(f"A call of {self._name} has a shape that no tensor can have.")
        for name, value in signature.values:
            if value.isdecimal() and len(value) < 16:
                sizes[DimRef(self._name, name)] = int(value)
        return sizes

    def _rows(
        self, leaders: list[DimRef], links: dict[DimRef, LinkedDim]
    ) -> dict[tuple[_Form, CallContext], Counter[_Row]]:
        """Count the sizes of the calls in each case."""
        by_form = grouped(self._counts, lambda signature: self._form(signature, links))
        anywhere = _contexts_among(list(self._counts)) or [CallContext(self._name)]
        rows: defaultdict[tuple[_Form, CallContext], Counter[_Row]] = defaultdict(Counter)
        for form, signatures in by_form.items():
            possible = _contexts_among(signatures) or anywhere
            for signature in signatures:
                sizes = self._sizes(signature)
                row = tuple((at, sizes[one]) for at, one in enumerate(leaders) if one in sizes)
                # An eager call shows no context, so a graph is kept for it in each that was seen.
                first, *others = [signature.context] if signature.context else possible
                rows[form, first][row] += self._counts[signature]
                for context in others:
                    rows[form, context][row] += 0
        return rows

    def _form(self, signature: _Signature, links: dict[DimRef, LinkedDim]) -> _Form:
        def shape_of(name: str, shape: tuple[int, ...]) -> tuple[int | LinkedDim, ...]:
            return tuple(
                links.get(DimRef(self._name, name, d), size) for d, size in enumerate(shape)
            )

        def value_of(name: str, value: str) -> str | LinkedDim:
            is_a_size = value.isdecimal() and len(value) < 16
            return links.get(DimRef(self._name, name), value) if is_a_size else value

        return _Form(
            tuple((name, shape_of(name, shape)) for name, shape in signature.shapes),
            tuple((name, value_of(name, value)) for name, value in signature.values),
        )


def _contexts_among(signatures: list[_Signature]) -> list[CallContext]:
    return list(dict.fromkeys(one.context for one in signatures if one.context))


def _columns_of(rows: Counter[_Row]) -> dict[int, list[int]]:
    columns = defaultdict(list)
    for row in rows:
        for dimension, size in row:
            columns[dimension].append(size)
    return columns


def _renumbered(
    size: Fixed | LinkedDim, numbers: dict[int, int], columns: dict[int, list[int]]
) -> Fixed | int | LinkedDim:
    """Give a link its dimension's overall number, or its one size if that never varies."""
    if not isinstance(size, LinkedDim):
        return size
    if size.dimension in numbers:
        return LinkedDim(numbers[size.dimension], size.times, size.plus)
    return size.at(columns[size.dimension][0])


class PaddingEstimate(NamedTuple):
    edges: list[tuple[str, tuple[int, ...]]]
    """Each dimension, such as `dim 1 of ids`, with its sizes. The names are Sensitive strings."""
    shapes: int
    """How many distinct calls remain. It is within the recompile limit."""
    waste: float
    """The share of the padded work that is padding."""


def padding_for(trace: Trace, function: str, most_shapes: int = 8) -> PaddingEstimate | None:
    """Find the best padding for the calls whose `Call.function` is `function`.

    None if no size varies in them, or if no padding gets them within `most_shapes` and the limit.
    """
    try:
        histogram = from_trace(trace, function)
    except WhymissError:
        return None
    case = histogram.cases[0]
    most_graphs = min(most_shapes, case.limit or DEFAULT_LIMIT) * case.pieces
    if not histogram.dimensions or histogram.unseen or histogram.fewest_graphs > most_graphs:
        return None
    plan = Planner(histogram).best(most_graphs)[-1]
    edges = list(zip(histogram.labels, plan.edges, strict=True))
    return PaddingEstimate(edges, plan.graphs // case.pieces, plan.waste)
