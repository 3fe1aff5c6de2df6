"""A sweep whose workers are spawned, as on a GPU or a Mac, against one whose workers are forked.

python -m tests.benchmarks.spawning
"""

import sys
import tempfile
import time
from pathlib import Path

import whymiss as wm
from tests.runtime.gpu_path.stand_ins import SPAWNING


def timed():
    began = time.perf_counter()
    table = wm.sweep("tiny", device="cpu").table
    return table, time.perf_counter() - began


def main():
    forked, forked_seconds = timed()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(SPAWNING)
        sys.path.insert(0, folder)
        spawned, spawned_seconds = timed()
    print("same observed states:", forked.observed.equals(spawned.observed))
    for one, other in zip(forked.itertuples(), spawned.itertuples(), strict=True):
        busy = "  (machine busy)" * (one.busy or other.busy)
        print(
            f"{one.shape} {one.state}: {one.seconds:.3g} s forked, {other.seconds:.3g} s spawned, "
            f"ratio {other.seconds / one.seconds:.2f}{busy}"
        )
    ratio = spawned_seconds / forked_seconds
    print(
        f"in all: {forked_seconds:.0f} s forked, {spawned_seconds:.0f} s spawned, ratio {ratio:.2f}"
    )


if __name__ == "__main__":
    main()
