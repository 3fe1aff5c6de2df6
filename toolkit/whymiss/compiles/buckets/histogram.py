"""Count how often each size occurs, and find the dimensions that vary together.

The fields of these structs are the saved format: add, never rename.
"""

import numbers
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from whymiss import prose, sensitive
from whymiss.errors import WhymissError

Column = NDArray[Any]

DEFAULT_LIMIT = 8
"""torch's own `recompile_limit`."""
LARGEST = 2**53
"""Past this, a float cannot tell one whole number from the next."""
ABSENT = -1
"""In a column, a call that lacks this argument."""
_MOST_DIMENSIONS = 16
_TAKES = "buckets takes sizes, shapes, a mapping of size to count, a recording or its path"


class DimRef(Struct, frozen=True, omit_defaults=True):
    """Names where a size appears: a dimension of an argument, or an argument's value."""

    function: str = ""
    argument: str = ""
    dim: int | None = None

    def label(self, with_function: bool) -> str:
        parts = [f"dim {self.dim}"] if self.dim is not None else []
        parts += [sensitive.expression(self.argument)] if self.argument else []
        label = sensitive.joined(" of ", parts) or "size"
        return label + f" in {self.function}" if with_function else label


class LinkedDim(Struct, frozen=True, omit_defaults=True):
    """Gives a size as `times * size + plus` of one of the dimensions that vary."""

    dimension: int
    times: int = 1
    plus: int = 0

    def at(self, size: int) -> int:
        return self.times * size + self.plus


class Case(Struct, omit_defaults=True):
    """Groups calls that differ only in their sizes, and so share a graph once padded alike."""

    sizes: dict[int, list[int]]
    """By dimension, a column with a row for each distinct call."""
    counts: list[int]
    """How often each row occurred. 0 is for a call that may belong here, and counts elsewhere."""
    shapes: dict[str, list[int | LinkedDim]]
    function: str = ""
    values: dict[str, str | LinkedDim] = {}
    """The plain arguments that vary and that the graph depends on."""
    state: dict[str, str] = {}
    """What else sets this case apart, such as a dtype or grad mode."""
    frame: str = ""
    """Cases of one frame share a recompile limit."""
    pieces: int = 1
    """The graphs that one shape takes. Graph breaks make it more than one."""
    limit: int | None = None
    """The recompile limit, if it was recorded."""

    def __post_init__(self) -> None:
        columns = [self.counts, *self.sizes.values()]
        if not self.counts or any(len(column) != len(self.counts) for column in columns):
            raise ValueError("sizes and counts must be as many, and at least one")
        if any(min(column) < 0 or max(column) > LARGEST for column in columns) or self.pieces < 1:
            raise ValueError("a size or a count is out of range")
        refs = [*self.values.values(), *(size for one in self.shapes.values() for size in one)]
        if any(isinstance(ref, LinkedDim) and ref.dimension not in self.sizes for ref in refs):
            raise ValueError("a shape follows a dimension that has no sizes")


class SizeHistogram(Struct, omit_defaults=True):
    """Counts the calls at each combination of the sizes that vary."""

    dimensions: list[list[DimRef]]
    """For each dimension that varies, the sizes that move together. The first names it."""
    cases: list[Case]
    unseen: list[str] = []
    """Tensors that changed shape, and that no call shows."""
    notes: list[str] = []
    damage: list[str] = []

    def __post_init__(self) -> None:
        used = {dimension for case in self.cases for dimension in case.sizes}
        if not self.cases or not all(self.dimensions) or used != set(range(len(self.dimensions))):
            raise ValueError("its cases and its dimensions do not match")

    @property
    def functions(self) -> list[str]:
        return list(dict.fromkeys(case.function for case in self.cases))

    @property
    def fewest_graphs(self) -> int:
        return sum(case.pieces for case in self.cases)

    @property
    def unpadded_graphs(self) -> int:
        return sum(case.pieces * len(case.counts) for case in self.cases)

    def label(self, ref: DimRef) -> str:
        return ref.label(with_function=len(self.functions) > 1)

    @property
    def labels(self) -> list[str]:
        return [self.label(refs[0]) for refs in self.dimensions]


def link_dims(columns: Mapping[DimRef, Column]) -> tuple[list[DimRef], dict[DimRef, LinkedDim]]:
    """Return the independent dimensions, and how each varying size follows from one of them.

    A plain number can follow a dimension, but not lead one: it cannot be padded.
    """
    present = {ref: column[column != ABSENT] for ref, column in columns.items()}
    varying = [ref for ref, sizes in present.items() if sizes.size and np.ptp(sizes)]
    # A leader is in every call that its followers are in, and moves in the smallest steps.
    varying.sort(key=lambda ref: (ref.dim is None, -present[ref].size, np.ptp(present[ref])))
    leaders: list[DimRef] = []
    lines: dict[DimRef, tuple[DimRef, int, int]] = {}
    for ref in varying:
        for leader in leaders:
            if line := _line(columns[leader], columns[ref]):
                lines[ref] = leader, *line
                break
        else:
            if ref.dim is not None:
                leaders.append(ref)
                lines[ref] = ref, 1, 0
    leaders.sort(key=list(columns).index)
    return leaders, {
        ref: LinkedDim(leaders.index(leader), times, plus)
        for ref, (leader, times, plus) in lines.items()
    }


def _line(leader: Column, follower: Column) -> tuple[int, int] | None:
    """Fit `follower = times * leader + plus` exactly, in whole numbers, or return None."""
    xs, ys = leader[follower != ABSENT], follower[follower != ABSENT]
    if xs.min() == ABSENT or not np.ptp(xs):
        return None
    times = int(np.ptp(ys) // np.ptp(xs))
    plus = int(ys[0]) - times * int(xs[0])
    if times < 1 or not np.array_equal(ys - ys[0], times * (xs - xs[0])):
        return None
    # Any two points lie on a line, so all but equality takes a third.
    has_a_third = np.any((xs != xs.min()) & (xs != xs.max()))
    return (times, plus) if (times, plus) == (1, 0) or has_a_third else None


def from_sizes(given: Any) -> SizeHistogram:
    """Count sizes or shapes, given as a sequence, array, Series or mapping of counts."""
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
        dimensions, case = [[DimRef()]], _case([sizes], counts, [LinkedDim(0)])
    else:
        dimensions, case = _split_shapes(sizes, counts)
    return SizeHistogram(dimensions, [case], notes=notes)


def _is_value_counts(given: Any) -> bool:
    """Return whether this is a Series of counts, whose values must not be read as sizes."""
    if getattr(given, "name", None) != "count" or not hasattr(given, "value_counts"):
        return False
    import pandas as pd

    is_a_column = given.index.name is None and given.index.equals(pd.RangeIndex(len(given)))
    return given.index.is_unique and not is_a_column


def _split_shapes(shapes: Column, counts: Column) -> tuple[list[list[DimRef]], Case]:
    if shapes.shape[1] > _MOST_DIMENSIONS:
        raise WhymissError(
            f"Each row was read as a shape, and has {shapes.shape[1]:,} numbers. For sequences, "
            "give their lengths."
        )
    columns = {DimRef(dim=dim): np.ascontiguousarray(sizes) for dim, sizes in enumerate(shapes.T)}
    leaders, links = link_dims(columns)
    dimensions = [
        [ref for ref, link in links.items() if link.dimension == number]
        for number in range(len(leaders))
    ]
    shape = [links.get(ref, int(sizes[0])) for ref, sizes in columns.items()]
    return dimensions, _case([columns[leader] for leader in leaders], counts, shape)


def _case(columns: list[Column], counts: Column, shape: list[int | LinkedDim]) -> Case:
    """Build a case, counting equal rows together."""
    order = np.lexsort(columns[::-1]) if columns else np.arange(len(counts))
    is_new = np.arange(len(counts)) == 0
    for column in columns:
        is_new[1:] |= np.diff(column[order]) != 0
    firsts = np.flatnonzero(is_new)
    sizes = {number: column[order[firsts]].tolist() for number, column in enumerate(columns)}
    return Case(sizes, np.add.reduceat(counts[order], firsts).tolist(), {"": shape})


def _whole_numbers(given: Any, noun: str) -> Column:
    """Convert sizes or shapes to an integer array, with a row for each."""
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
