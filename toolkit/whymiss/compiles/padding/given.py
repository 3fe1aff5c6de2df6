"""The demand in a collection of sizes or shapes, however it is held."""

import numbers
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np

from whymiss import prose
from whymiss.compiles.padding import ties
from whymiss.compiles.padding.demand import LARGEST, Case, Demand, Slot, Tie
from whymiss.compiles.padding.ladder import Column
from whymiss.errors import WhymissError

_MOST_DIMENSIONS = 16
_TAKES = "buckets takes sizes, shapes, a mapping of size to count, a recording or its path"


def demand_in(given: Any) -> Demand:
    notes = []
    if _is_value_counts(given):
        given = given.to_dict()
        notes.append("This Series was read as `value_counts()` makes it: a count for each size.")
    if isinstance(given, Mapping):
        sizes = _whole_numbers(list(given), "size")
        counts = _whole_numbers(list(given.values()), "count")
        if counts.ndim > 1:
            raise WhymissError("Each size must have one count, not several.")
        sizes, counts = sizes[counts > 0], counts[counts > 0]
    else:
        sizes = _whole_numbers(given, "size")
        counts = np.ones(len(sizes), np.int64)
    if not sizes.size:
        raise WhymissError("buckets was given no sizes.")
    if counts.sum(dtype=float) > LARGEST:
        raise WhymissError(f"The counts add up to more than the limit of {LARGEST:,}.")
    if sizes.ndim == 1:
        dimensions, case = [[Slot()]], _case([sizes], counts, [Tie(0)])
    else:
        dimensions, case = _of_shapes(sizes, counts)
    return Demand(dimensions, [case], notes=notes)


def _is_value_counts(given: Any) -> bool:
    """Whether this is a Series of counts. Its values, taken for sizes, would give a wrong plan."""
    if getattr(given, "name", None) != "count" or not hasattr(given, "value_counts"):
        return False
    import pandas as pd

    is_a_column = given.index.name is None and given.index.equals(pd.RangeIndex(len(given)))
    return given.index.is_unique and not is_a_column


def _of_shapes(shapes: Column, counts: Column) -> tuple[list[list[Slot]], Case]:
    if shapes.shape[1] > _MOST_DIMENSIONS:
        raise WhymissError(
            f"Each row was read as a shape, and has {shapes.shape[1]:,} numbers. For sequences, "
            "give their lengths."
        )
    columns = {Slot(dim=dim): np.ascontiguousarray(sizes) for dim, sizes in enumerate(shapes.T)}
    leaders, tied = ties.tied(columns)
    dimensions = [
        [slot for slot, tie in tied.items() if tie.dimension == number]
        for number in range(len(leaders))
    ]
    shape = [tied.get(slot, int(sizes[0])) for slot, sizes in columns.items()]
    return dimensions, _case([columns[leader] for leader in leaders], counts, shape)


def _case(columns: list[Column], counts: Column, shape: list[int | Tie]) -> Case:
    """The calls, with equal rows counted together."""
    order = np.lexsort(columns[::-1]) if columns else np.arange(len(counts))
    is_new = np.arange(len(counts)) == 0
    for column in columns:
        is_new[1:] |= np.diff(column[order]) != 0
    firsts = np.flatnonzero(is_new)
    sizes = {number: column[order[firsts]].tolist() for number, column in enumerate(columns)}
    return Case(sizes, np.add.reduceat(counts[order], firsts).tolist(), {"": shape})


def _whole_numbers(given: Any, noun: str) -> Column:
    """A row for each item: a number, or the numbers of a shape."""
    if hasattr(given, "tolist") and hasattr(given, "requires_grad"):
        given = given.tolist()  # A tensor may be on a GPU, or of a type that numpy lacks.
    is_one_number = getattr(given, "ndim", None) == 0
    if is_one_number or isinstance(given, bytes | bytearray) or not isinstance(given, Iterable):
        raise WhymissError(f"{_TAKES}, not {_brief(given)}.")
    items = given if hasattr(given, "__array__") else list(given)
    try:
        array = np.asarray(items)
    except (ValueError, TypeError, RuntimeError):
        raise WhymissError(_why_ragged(items, noun)) from None
    if array.dtype == object and array.size and isinstance(array.flat[0], tuple | list):
        return _whole_numbers(array.tolist(), noun)  # A Series of shapes.
    if array.ndim > 2:
        raise WhymissError(f"{_TAKES}, not an array of {array.ndim} dimensions.")
    if array.dtype.kind not in "iuf":
        for item in np.asarray(items, dtype=object).flat:
            if isinstance(item, bool) or not isinstance(item, numbers.Real):
                raise WhymissError(f"A {noun} must be a whole number, not {_brief(item)}.")
    with np.errstate(invalid="ignore"):
        for is_wrong, rule in (
            (array % 1 != 0, "a whole number"),
            (array < 0, "0 or more"),
            (array > np.int64(LARGEST), f"at most {LARGEST:,}"),
        ):
            if is_wrong.any():
                raise WhymissError(f"A {noun} must be {rule}, not {_brief(array[is_wrong][0])}.")
    return array.astype(np.int64)


def _why_ragged(items: Iterable[Any], noun: str) -> str:
    by_length = {len(item) if _has_length(item) else None: item for item in items}
    if len(by_length) < 2 or noun != "size":
        return f"Each {noun} must be a whole number, or for a shape a tuple of them."
    first, second, *_ = map(_brief, by_length.values())
    return (
        f"Shapes must have one number of dimensions, unlike {first} and {second}. For sequences, "
        "give their lengths."
    )


def _has_length(item: Any) -> bool:
    return isinstance(item, Sized) and getattr(item, "ndim", 1) > 0


def _brief(item: Any) -> str:
    if isinstance(item, int) and item.bit_length() > 128:
        return "a huge integer"  # Python refuses to print the largest.
    return prose.shorten(repr(item.item() if isinstance(item, np.generic) else item), 40)
