"""Search for the bucket edges that waste least padding, for each number of graphs.

One dimension is solved exactly, by `best_edges`. Several are combined by a bounded search.
"""

import heapq
import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from whymiss.compiles.buckets.histogram import Case, Column, SizeHistogram

_EXPANDED_FOR_EACH_COUNT = 3
# Counts, and not a time, so that the same calls always give the same plan.
_MOST_ADJUSTMENTS = 4_000
_MOST_ROWS_ADJUSTED = 8_000_000
_FEW_SIZES = 12
Edges = tuple[int, ...]


class PaddingPlan(NamedTuple):
    graphs: int
    waste: float
    """The share of the padded work that is padding."""
    edges: tuple[Edges, ...]
    """For each dimension."""


class Planner:
    def __init__(self, histogram: SizeHistogram) -> None:
        self._histogram = histogram
        self._cases = [_Rows(case) for case in histogram.cases]
        self._work = sum(rows.work for rows in self._cases)

    @property
    def is_exact(self) -> bool:
        """Whether the plan is exactly optimal, as it is when each edge costs the same in graphs."""
        columns = [rows.columns[0] for rows in self._cases if 0 in rows.columns]
        alike = all(np.array_equal(np.sort(one), np.sort(columns[0])) for one in columns[1:])
        return len(self._histogram.dimensions) <= 1 and alike

    def evaluate(self, edges: Sequence[Edges]) -> PaddingPlan:
        """Work out the graphs and the padding that these edges cost."""
        costs = [rows.cost(edges) for rows in self._cases]
        padding = sum(padding for _, padding in costs)
        waste = padding / (padding + self._work) if padding else 0.0
        return PaddingPlan(sum(graphs for graphs, _ in costs), waste, tuple(edges))

    def best(self, most_graphs: int) -> list[PaddingPlan]:
        """Return each plan that wastes less than any with fewer graphs, from the fewest up."""
        # What padding costs in one dimension depends on how far the others are padded.
        crossed = any(len(rows.columns) > 1 for rows in self._cases)
        found: list[PaddingPlan] = []
        for by_other_sizes in (False, True) if crossed else (False,):
            options = [
                best_edges(*self._weighted(dimension, by_other_sizes), most_graphs)
                for dimension in range(len(self._histogram.dimensions))
            ]
            found += self._allocate_edges(options, most_graphs)
        plans = list(_improving(found))
        return plans if self.is_exact else self._adjusted(plans, most_graphs)

    def powers_of_two(self) -> PaddingPlan:
        """Evaluate padding to powers of two, the usual choice, as a comparison."""
        powers = (0, *(2**power for power in range(54)))
        return self.evaluate([powers] * len(self._histogram.dimensions))

    def padded(self, plan: PaddingPlan) -> Iterator[tuple[Case, dict[int, int], int]]:
        """Yield each distinct call after padding: its case, its sizes and its count."""
        for rows in self._cases:
            for sizes, count in rows.padded(plan.edges):
                yield rows.case, sizes, count

    def _weighted(self, dimension: int, by_other_sizes: bool) -> tuple[Column, Column]:
        """Return a dimension's distinct sizes, and what one more unit of padding costs at each."""
        sizes, weights = [], []
        for rows in self._cases:
            if dimension in rows.columns:
                others = [
                    column.astype(float) if by_other_sizes else float(column.max())
                    for other, column in rows.columns.items()
                    if other != dimension
                ]
                sizes.append(rows.columns[dimension])
                weights.append(math.prod(others, start=rows.counts))
        distinct, positions = np.unique(np.concatenate(sizes), return_inverse=True)
        weight = np.concatenate(weights)
        summed = np.zeros(len(distinct), weight.dtype)
        np.add.at(summed, positions, weight)
        return distinct, summed

    def _allocate_edges(
        self, options: list[list[Edges]], most_graphs: int
    ) -> Iterator[PaddingPlan]:
        """Share edges among the dimensions, adding one at a time to the best few plans so far."""

        def at(indices: tuple[int, ...]) -> tuple[PaddingPlan, tuple[int, ...]]:
            return self.evaluate(
                [one[index] for one, index in zip(options, indices, strict=True)]
            ), indices

        waiting = [at((0,) * len(options))]
        seen, least_waste = set(), math.inf
        expanded: Counter[int] = Counter()
        while waiting and waiting[0][0].graphs <= most_graphs:
            plan, indices = heapq.heappop(waiting)
            yield plan
            expanded[plan.graphs] += 1
            if expanded[plan.graphs] > _EXPANDED_FOR_EACH_COUNT and plan.waste >= least_waste:
                continue
            least_waste = min(least_waste, plan.waste)
            for dimension, choices in enumerate(options):
                higher = (*indices[:dimension], indices[dimension] + 1, *indices[dimension + 1 :])
                if higher[dimension] < len(choices) and higher not in seen:
                    seen.add(higher)
                    heapq.heappush(waiting, at(higher))

    def _adjusted(self, plans: list[PaddingPlan], most_graphs: int) -> list[PaddingPlan]:
        """Improve the plans by trying small changes to each, from the fewest graphs up.

        Edges that are best for each dimension alone need not line up. Where sizes go together, as
        long sequences do with small batches, edges that do line up take fewer graphs.
        """
        rows = sum(len(one.counts) + 200 for one in self._cases)  # A case has its own overhead.
        budget = min(_MOST_ADJUSTMENTS, _MOST_ROWS_ADJUSTED // rows)
        tried, done = {plan.edges for plan in plans}, set()
        while budget > _FEW_SIZES and (
            plan := next((one for one in plans if one not in done), None)
        ):
            done.add(plan)
            changes = list(islice(self._changes(plan), budget))
            new = [one for one in dict.fromkeys(changes) if one not in tried]
            tried.update(new)
            budget -= len(changes)
            affordable = (one for one in map(self.evaluate, new) if one.graphs <= most_graphs)
            plans = list(_improving([*plans, *affordable]))
        return plans

    def _changes(self, plan: PaddingPlan) -> Iterator[tuple[Edges, ...]]:
        """Yield the edges with one added or moved, and again with other dimensions aligned."""
        go_together = any(rows.skips_combinations(plan.edges) for rows in self._cases)
        for dimension, edges in enumerate(plan.edges):
            sizes = {size for rows in self._cases for size in rows.likely(dimension, plan.edges)}
            for size in sorted(sizes - set(edges)):
                at = bisect_left(edges, size)
                below, above = edges[:at], edges[at:]
                choices = [(below, above), (below[:-1], above), (below, above[1:] or above)]
                for lower, upper in dict.fromkeys(choices):
                    changed = (*lower, size, *upper)
                    yield (*plan.edges[:dimension], changed, *plan.edges[dimension + 1 :])
                    if go_together:
                        yield self._aligned(plan.edges, dimension, changed)

    def _aligned(self, edges: Sequence[Edges], leader: int, own: Edges) -> tuple[Edges, ...]:
        """Put each other dimension's edges at its largest size in each of the leader's buckets."""
        largest: defaultdict[int, set[int]] = defaultdict(set)
        for rows in self._cases:
            if leader in rows.columns:
                for dimension, sizes in rows.largest_in_each(leader, own):
                    largest[dimension] |= {*sizes, edges[dimension][-1]}
        return tuple(
            own if dimension == leader else tuple(sorted(largest.get(dimension, old)))
            for dimension, old in enumerate(edges)
        )


class _Rows:
    """Holds a case as arrays. A call's work is the product of its sizes that vary."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.columns = {dimension: np.array(sizes) for dimension, sizes in case.sizes.items()}
        self.counts = np.array(case.counts)
        self._work = math.prod(self.columns.values(), start=self.counts.astype(float))
        self.work = float(self._work.sum()) if self.columns else 0.0
        self._costs: dict[tuple[Edges, ...], tuple[int, float]] = {}

    def cost(self, edges: Sequence[Edges]) -> tuple[int, float]:
        """Return the graphs that these calls need, and their padding."""
        own = tuple(edges[dimension] for dimension in self.columns)
        if own not in self._costs:
            cells, columns = self._cells(edges)
            padded = math.prod(columns, start=self.counts.astype(float))
            graphs = int(np.count_nonzero(np.bincount(cells))) * self.case.pieces
            self._costs[own] = graphs, float((padded - self._work).sum())
        return self._costs[own]

    def padded(self, edges: Sequence[Edges]) -> Iterator[tuple[dict[int, int], int]]:
        cells, columns = self._cells(edges)
        counts = np.bincount(cells, self.counts)
        for cell, row in zip(*np.unique(cells, return_index=True), strict=True):
            sizes = (int(column[row]) for column in columns)
            yield dict(zip(self.columns, sizes, strict=True)), int(counts[cell])

    def likely(self, dimension: int, edges: Sequence[Edges]) -> Iterator[int]:
        """Yield candidate edges: a spread of sizes, and those that align with another's edges."""
        if (column := self.columns.get(dimension)) is None:
            return
        distinct = self._distinct[dimension]
        yield from distinct[:: -math.ceil(len(distinct) / _FEW_SIZES)].tolist()
        for other in self.columns.keys() - {dimension}:
            for edge in edges[other][:-1]:
                is_above = self.columns[other] > edge
                yield from (
                    int(one.max()) for one in (column[is_above], column[~is_above]) if one.size
                )

    def skips_combinations(self, edges: Sequence[Edges]) -> bool:
        possible = math.prod(len(edges[dimension]) for dimension in self.columns)
        return self.cost(edges)[0] < possible * self.case.pieces

    def largest_in_each(self, leader: int, edges: Edges) -> Iterator[tuple[int, list[int]]]:
        positions = np.searchsorted(edges, self.columns[leader])
        for dimension in self.columns.keys() - {leader}:
            largest = np.full(len(edges), -1)
            np.maximum.at(largest, positions, self.columns[dimension])
            yield dimension, largest[largest >= 0].tolist()

    @cached_property
    def _distinct(self) -> dict[int, Column]:
        return {dimension: np.unique(column) for dimension, column in self.columns.items()}

    def _cells(self, edges: Sequence[Edges]) -> tuple[Column, list[Column]]:
        """Return each row's bucket number, and its padded sizes."""
        cells, columns = np.zeros(len(self.counts), np.int64), []
        for dimension, column in self.columns.items():
            own = np.array(edges[dimension])
            positions = np.searchsorted(own, column)
            columns.append(own[positions])
            cells = cells * len(own) + positions
            if cells.max() > max(len(cells), 4096):  # Many dimensions would overflow.
                cells = np.unique(cells, return_inverse=True)[1]
        return cells, columns


def _improving(plans: Iterable[PaddingPlan]) -> Iterator[PaddingPlan]:
    least_waste = math.inf
    for plan in sorted(plans):
        if plan.waste < least_waste:
            least_waste = plan.waste
            yield plan


def best_edges(sizes: Column, weights: Column, most: int) -> list[Edges]:
    """Return the best 1, 2, ... `most` edges for `sizes`, which are distinct and ascending.

    With `total[j]` the weight up to `j`, the least padded work with one more edge, at `j`, is the
    least over `i` of `work[i] + sizes[j] * (total[j] - total[i])`. The best `i` never falls as `j`
    grows, so divide and conquer finds it for every `j` in n log n steps.
    """
    values = sizes
    if weights.dtype.kind != "f" and weights.sum(dtype=float) * (float(sizes[-1]) + 1) > 2**61:
        values, weights = sizes.astype(object), weights.astype(object)  # Slow, but still exact.
    total = np.cumsum(weights)
    work = values * total
    edge_below: list[Column] = []
    found: list[Edges] = [(int(sizes[-1]),)]
    for count in range(2, min(most, len(sizes)) + 1):
        chosen = [len(sizes) - 1, int(np.argmin(work - values[-1] * total))]
        for below in reversed(edge_below):
            chosen.append(int(below[chosen[-1]]))
        found.append(tuple(sizes[sorted(set(chosen))].tolist()))
        if count < most:
            below = _lowest_lines(work, total, values)
            work = work[below] + values * (total - total[below])
            edge_below.append(below.astype(np.int32))
    return found


def _lowest_lines(heights: Column, slopes: Column, points: Column) -> Column:
    """Find, for each point, the first `i` that minimises `heights[i] - point * slopes[i]`.

    Each round settles the points halfway between those that are settled. Their ranges of `i` meet
    only at the ends, so a round is one pass over the lines.
    """
    count = len(points)
    step = 1 << count.bit_length()
    # Point `j` is at `j + 1`. The places before and after hold the bounds.
    best = np.full(step + 1, count - 1)
    best[0] = 0
    while step := step // 2:
        middles = np.arange(step, count + 1, 2 * step)
        low, high = best[middles - step], best[middles + step]
        best[middles] = low
        if not (unsettled := np.flatnonzero(low < high)).size:
            continue
        middles, low, high = middles[unsettled], low[unsettled], high[unsettled]
        at, lengths, span = points[middles - 1], high - low, slice(low[0], high[-1])
        starts = low - low[0]
        values = heights[span] - np.repeat(at, lengths) * slopes[span]
        least = np.minimum.reduceat(values, starts)
        lowest = np.flatnonzero(values == np.repeat(least, lengths))
        first = lowest if len(lowest) == len(starts) else lowest[np.searchsorted(lowest, starts)]
        best[middles] = np.where(heights[high] - at * slopes[high] < least, high, first + low[0])
    return best[1 : count + 1]
