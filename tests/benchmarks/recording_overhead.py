"""What recording adds to a cold compile of the tiny model, and to a call from memory.

    python -m tests.benchmarks.recording_overhead [PAIRS]

Each compile is a forked process with an empty cache folder. One-time costs are paid first, so they
do not flatter the ratio. Times are CPU seconds, the C++ compiler's included. The two compiles of a
pair run at once, because a shared machine's speed drifts by more than recording costs. With 0
pairs, only the calls are timed.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from contextlib import nullcontext

os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Any compile would start CUDA, which a fork refuses.

import torch

import whymiss as wm
from whymiss.runtime.tiny import TinyLlama

CALLS = 2000
TURNS = 15


def cpu_seconds():
    return sum(os.times()[:4])


def measure(recording):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
    model, ids = torch.compile(TinyLlama()), torch.arange(8)[None]
    start = cpu_seconds()
    with wm.record() if recording else nullcontext():
        model(ids)
    return cpu_seconds() - start


def time_calls():
    """Time runs of calls in turns, with and without a recording and its closing."""
    model, ids = torch.compile(TinyLlama()), torch.arange(8)[None]
    with wm.record():  # Calls of a graph that a recording saw made have more to check.
        model(ids)

    def run(block):
        start = time.process_time()
        with block:
            for _ in range(CALLS):
                model(ids)
        return (time.process_time() - start) / CALLS * 1e6

    turns = [(run(nullcontext()), run(wm.record())) for _ in range(TURNS)]
    low, added, high = statistics.quantiles([recorded - plain for plain, recorded in turns])
    plain = statistics.median(plain for plain, _ in turns)
    print(f"call: {plain:.0f} µs plain, {added:.0f} µs added (quartiles {low:.0f} and {high:.0f})")


def main(pairs):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
    with wm.record():
        torch.compile(lambda x: x.sin())(torch.ones(2))
    times = {False: [], True: []}
    for pair in range(pairs):
        sides = [pair % 2 == 0, pair % 2 == 1]
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            for side, row in zip(sides, pool.map(measure, sides, chunksize=1), strict=True):
                times[side].append(row)
    if pairs > 1:
        ratios = [with_ / without for with_, without in zip(times[True], times[False], strict=True)]
        print(
            f"cold compile: {statistics.mean(times[False]):.2f} s plain, "
            f"{statistics.mean(times[True]):.2f} s recorded; "
            f"mean ratio of {pairs} pairs {statistics.mean(ratios):.3f}, "
            f"standard error {statistics.stdev(ratios) / pairs**0.5:.3f}"
        )
    time_calls()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        os.environ["TMPDIR"] = tempfile.tempdir
        main(int(sys.argv[1]) if sys.argv[1:] else 30)
