"""What recording adds to a cold compile of the tiny model, and to a call from memory.

    python -m tests.benchmarks.recording_overhead [PAIRS]

Each compile is a forked process with an empty cache folder. One-time costs are paid first, so they
do not flatter the ratio. Times are CPU seconds, the C++ compiler's included.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from contextlib import nullcontext

os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}

import torch

import whymiss as wm
from whymiss.runtime.tiny import TinyLlama

CALLS = 2000


def cpu_seconds():
    return sum(os.times()[:4])


def measure(recording):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
    model, ids = torch.compile(TinyLlama()), torch.arange(8)[None]
    start = cpu_seconds()
    with wm.record() if recording else nullcontext():
        model(ids)
    cold = cpu_seconds() - start
    start = time.process_time()
    with wm.record() if recording else nullcontext():
        for _ in range(CALLS):
            model(ids)
    return cold, (time.process_time() - start) / CALLS


def main(pairs):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
    with wm.record():
        torch.compile(lambda x: x.sin())(torch.ones(2))
    times = {False: [], True: []}
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for pair in range(pairs):
            for recording in (pair % 2 == 0, pair % 2 == 1):
                times[recording].append(pool.apply(measure, (recording,)))
    for column, (name, scale, unit) in enumerate([("cold compile", 1, "s"), ("call", 1e6, "µs")]):
        plain, recorded = ([row[column] * scale for row in times[side]] for side in (False, True))
        ratios = [with_ / without for with_, without in zip(recorded, plain, strict=True)]
        print(
            f"{name}: {statistics.median(plain):.2f} {unit} plain, "
            f"{statistics.median(recorded):.2f} {unit} recorded; median ratio of {pairs} pairs "
            f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        os.environ["TMPDIR"] = tempfile.tempdir
        main(int(sys.argv[1]) if sys.argv[1:] else 10)
