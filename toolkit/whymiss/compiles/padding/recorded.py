"""The demand in a recording's calls: the dimensions that vary, and all else that takes a graph."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from whymiss import prose
from whymiss.compiles.model import Call, Trace
from whymiss.compiles.padding import ties
from whymiss.compiles.padding.contexts import CallContext, CompileIndex, FunctionFacts
from whymiss.compiles.padding.demand import LARGEST, Case, Demand, Slot, Tie
from whymiss.compiles.padding.ladder import Column
from whymiss.errors import WhymissError
from whymiss.findings import grouped

Fixed = TypeVar("Fixed", int, str)


class _Signature(NamedTuple):
    """A call, less its time and its outcome."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    values: tuple[tuple[str, str], ...]
    context: CallContext | None


class _Form(NamedTuple):
    """All of a call but its sizes that vary."""

    shapes: tuple[tuple[str, tuple[int | Tie, ...]], ...]
    values: tuple[tuple[str, str | Tie], ...]


_Row = tuple[tuple[int, int], ...]
"""Each dimension of a call, with its size."""


def demand_of(trace: Trace, function: str | None = None) -> Demand:
    """The demand of every call that returned, or of those of one function."""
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
    return Demand(
        dimensions.slots,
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
    """The dimensions of all functions. Those that took the very same sizes are one."""

    def __init__(self) -> None:
        self.slots: list[list[Slot]] = []
        self._sizes: list[frozenset[int]] = []

    def number(self, slots: list[Slot], sizes: frozenset[int]) -> int:
        for number, known in enumerate(self.slots):
            # Within a function, `ties` has settled what moves together.
            if self._sizes[number] == sizes and known[-1].function != slots[0].function:
                known += slots
                return number
        self.slots.append(slots)
        self._sizes.append(sizes)
        return len(self.slots) - 1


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
        leaders, tied = ties.tied(self._columns())
        rows = self._rows(leaders, tied)
        # A size that differs only between cases, as in train and eval, is no use to pad.
        sizes = [_columns_of(own) for own in rows.values()]
        numbers = {}
        for at in range(len(leaders)):
            if any(len(set(own.get(at, ()))) > 1 for own in sizes):
                slots = [slot for slot, tie in tied.items() if tie.dimension == at]
                seen = frozenset(size for own in sizes for size in own.get(at, ()))
                numbers[at] = dimensions.number(slots, seen)
        limit = self.facts.limit
        for ((form, context), own), columns in zip(rows.items(), sizes, strict=True):
            values = {name: _settled(value, numbers, columns) for name, value in form.values}
            yield Case(
                {numbers[at]: column for at, column in columns.items() if at in numbers},
                list(own.values()),
                {
                    name: [_settled(size, numbers, columns) for size in shape]
                    for name, shape in form.shapes
                },
                self._name,
                {name: one if isinstance(one, Tie) else str(one) for name, one in values.items()},
                dict(context.state),
                context.frame,
                self.facts.pieces,
                limit,
            )

    def _columns(self) -> dict[Slot, Column]:
        columns: defaultdict[Slot, Column] = defaultdict(
            lambda: np.full(len(self._counts), ties.ABSENT)
        )
        for row, signature in enumerate(self._counts):
            for slot, size in self._sizes(signature).items():
                columns[slot][row] = size
        return columns

    def _sizes(self, signature: _Signature) -> dict[Slot, int]:
        sizes = {
            Slot(self._name, name, dim): size
            for name, shape in signature.shapes
            for dim, size in enumerate(shape)
        }
        if not all(0 <= size <= LARGEST for size in sizes.values()):
            raise WhymissError(f"A call of {self._name} has a shape that no tensor can have.")
        for name, value in signature.values:
            if value.isdecimal() and len(value) < 16:
                sizes[Slot(self._name, name)] = int(value)
        return sizes

    def _rows(
        self, leaders: list[Slot], tied: dict[Slot, Tie]
    ) -> dict[tuple[_Form, CallContext], Counter[_Row]]:
        """By case, the sizes of its calls and how often each occurred."""
        by_form = grouped(self._counts, lambda signature: self._form(signature, tied))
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

    def _form(self, signature: _Signature, tied: dict[Slot, Tie]) -> _Form:
        def shape_of(name: str, shape: tuple[int, ...]) -> tuple[int | Tie, ...]:
            return tuple(tied.get(Slot(self._name, name, d), size) for d, size in enumerate(shape))

        def value_of(name: str, value: str) -> str | Tie:
            is_a_size = value.isdecimal() and len(value) < 16
            return tied.get(Slot(self._name, name), value) if is_a_size else value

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


def _settled(
    size: Fixed | Tie, numbers: dict[int, int], columns: dict[int, list[int]]
) -> Fixed | int | Tie:
    """A tie under its dimension's number among all functions, or its one size if it is fixed."""
    if not isinstance(size, Tie):
        return size
    if size.dimension in numbers:
        return Tie(numbers[size.dimension], size.times, size.plus)
    return size.at(columns[size.dimension][0])
