"""How much shorter a second start is, with vLLM's faulty pending set and with the right one.

    python -m tests.benchmarks.compile_cache

Each start is a new process that compiles the tiny model for any length and for length 1.
"""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import whymiss as wm


def start(folder, pending):
    from whymiss.runtime.tiny import TinyLlama

    model, cache = TinyLlama(), wm.CompileCache(folder, pending=pending)
    began = time.perf_counter()
    started = cache.compile(
        model,
        lambda size: model.example_inputs(1, size),
        compile_sizes=[1],
        capture_sizes=[1, 2, 4],
    )
    return started.hit, started.seconds, time.perf_counter() - began


def main():
    for pending in ("all_sizes", "compile_sizes"):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes,
        ):
            first, second = processes.map(start, [folder] * 2, [pending] * 2)
        print(f"pending={pending!r}: the second start {'hit' if second[0] else 'missed'}")
        for name, index in {"compile time": 1, "with once-a-process costs": 2}.items():
            ratio = first[index] / second[index]
            print(f"  {name}: {first[index]:.1f} s, then {second[index]:.2f} s ({ratio:.1f}×)")


if __name__ == "__main__":
    main()
