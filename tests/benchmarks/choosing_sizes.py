"""Plan 8 graphs for a million sizes. The target is 5 s.

python -m tests.benchmarks.choosing_sizes
"""

import statistics
import time

import numpy as np

import whymiss as wm

SIZES = 1_000_000
ROUNDS = 3
TARGET_SECONDS = 5


def inputs():
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(5, 1, SIZES).astype(int) + 1
    yield "log-normal lengths", lengths.tolist()
    yield "random up to a billion", rng.integers(1, 10**9, SIZES).tolist()
    yield "every size up to a million", rng.permutation(SIZES).tolist()
    batches, long = rng.integers(1, 65, SIZES).tolist(), rng.integers(1, 2**17, SIZES)
    for name, column in (("log-normal", lengths), ("uniform", long)):
        yield f"(batch, {name} length)", list(zip(batches, column.tolist(), strict=True))


def measure(sizes):
    began = time.process_time()
    plan = wm.buckets(sizes)
    assert repr(plan)
    return time.process_time() - began


def main():
    slowest = 0
    for name, sizes in inputs():
        seconds = statistics.median(measure(sizes) for _ in range(ROUNDS))
        slowest = max(slowest, seconds)
        print(f"{name}: {len(set(sizes)):,} distinct, {seconds:.2f} CPU s")
    assert slowest <= TARGET_SECONDS


if __name__ == "__main__":
    main()
