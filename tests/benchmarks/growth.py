"""How the time of some awkward cases grows with their size. All in CPU time.

python -m tests.benchmarks.growth [recompiles] [two_changes] [four_tokens] [capacity]
"""

import sys
import time
from functools import partial
from itertools import pairwise

import numpy as np

import whymiss as wm
from whymiss.compiles import guards
from whymiss.compiles.analysis import RecordingAnalysis
from whymiss.compiles.causes import differences
from whymiss.compiles.results import Recording


def seconds(prepare, work):
    """The best of three, each on a fresh result."""

    def once():
        result, start = prepare(), time.process_time()
        work(result)
        return time.process_time() - start

    return min(once() for _ in range(3))


def recorded(count, changing):
    """The trace of a function that recompiles because `changing` of its two strings are new."""
    import torch

    def scaled(x, mode, unit):
        return x * len(mode + unit)

    torch._dynamo.reset()
    limits = {"recompile_limit": 1000, "accumulated_recompile_limit": 1000}
    with torch._dynamo.config.patch(limits), wm.record() as run:
        compiled = torch.compile(scaled, backend="eager")
        for number in range(count + 1):
            compiled(torch.ones(2), f"mode {number}", f"unit {number * (changing - 1)}")
    return run._analysis.trace


def recompiles(changing=1):
    """A recording's findings, where a string is new in each call."""

    def undiagnosed(trace):
        for parser in (
            differences._parse_guards_once,
            guards.modes,
            guards.open_dimensions,
            guards.types,
        ):
            parser.cache_clear()
        return Recording(RecordingAnalysis(trace))

    for count in (50, 100, 200):
        trace = recorded(count, changing)
        yield count, seconds(partial(undiagnosed, trace), lambda run: run.findings)


def two_changes():
    """The same with two new strings, so that no earlier compile is plainly the nearest."""
    return recompiles(changing=2)


def four_tokens():
    """A replay's findings for 20 prompts of four tokens at random, so chance repeats abound."""
    for length in (20_000, 40_000, 80_000):
        prompts = np.random.default_rng(0).integers(4, size=(20, length)).tolist()
        rows = [{"prompt_token_ids": prompt} for prompt in prompts]
        yield length, seconds(partial(wm.replay, rows), lambda replay: replay.findings)


def capacity():
    """The capacity of a tree in which each prompt leaves a shared text one block later."""
    for count in (300, 600, 1200):
        rows = [{"prompt_token_ids": [*range(4 * n), *[10_000 + n] * 9]} for n in range(count)]
        yield count, seconds(partial(wm.replay, rows, 4), lambda replay: replay.capacity())


if __name__ == "__main__":
    cases = {case.__name__: case for case in (recompiles, two_changes, four_tokens, capacity)}
    for name in sys.argv[1:] or cases:
        runs = dict(cases[name]())
        times = ", ".join(f"{size:,} in {taken:.3f} s" for size, taken in runs.items())
        growth = ", ".join(f"{later / earlier:.1f}x" for earlier, later in pairwise(runs.values()))
        print(f"{name}: {times}. Each doubling took {growth}")
