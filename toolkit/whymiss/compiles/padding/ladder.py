"""The sizes that waste least padding in one dimension, exactly, for each number of them.

With the sizes sorted and `total[j]` the weight up to `j`, the least padded work for the sizes up
to `j` with one more edge, at `j`, is the least over `i` of

    work[i] + sizes[j] * (total[j] - total[i])

The best `i` never falls as `j` grows, so halving finds it for every `j` in n log n steps.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Column = NDArray[Any]
Edges = tuple[int, ...]


def best_edges(sizes: Column, weights: Column, most: int) -> list[Edges]:
    """The best 1, 2, ... `most` edges for `sizes`, which are distinct and ascending."""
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
    """For each point, the first `i` at which `heights[i] - point * slopes[i]` is least.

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
