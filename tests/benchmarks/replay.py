"""How fast wm.replay is beside vLLM's own cache manager, and how it scales. All in CPU time.

    python -m tests.benchmarks.replay [--baseline SCRIPT --python VLLM_PYTHON] [--scale]

SCRIPT defines `workload(count)`, BLOCK_SIZE and NUM_BLOCKS. Run by VLLM_PYTHON, it prints a JSON
object with `cached_tokens` and `cpu_seconds` on its last line. Without one, a workload of the same
shape is replayed and there is nothing to compare with.
"""

import argparse
import gc
import json
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import numpy as np

import whymiss as wm

REQUESTS = 10_000
ROUNDS = 5


def workload(count):
    """A 1,000-token prefix out of 50, then about as many new tokens, under one of five keys."""
    random = np.random.default_rng(0)
    prefixes = random.integers(32_000, size=(50, 1000))
    for _ in range(count):
        tail = random.integers(32_000, size=random.integers(800, 1200))
        lora = random.choice([None, "a", "b", "c", "d"])
        yield {"prompt_token_ids": np.r_[random.choice(prefixes), tail].tolist(), "lora_name": lora}


def measure(source, pool):
    start = time.process_time()
    replay = wm.replay(source, **pool)
    requests = replay.requests
    hits = time.process_time() - start
    assert replay.misses.tokens.sum() == (requests.prompt_tokens - requests.cached_tokens).sum()
    assert replay.findings
    return {
        "hits": hits,
        "causes": time.process_time() - start,
        "cached": int(requests.cached_tokens.sum()),
        "prompt": int(requests.prompt_tokens.sum()),
    }


def compare(rows, pool, baseline, python):
    """Time the two in turns, so that a busy spell slows both, and print the median of each."""
    assert wm.replay(rows[:1]).findings  # As in the baseline, imports are not timed.
    rounds = []
    for _ in range(ROUNDS):
        gc.collect()  # Freeing the last round's pool is no part of this one.
        rounds.append(ours := measure(rows, pool))
        if baseline:
            theirs = last_json(python, baseline)
            assert theirs["cached_tokens"] == ours["cached"]
            ours["vLLM"] = theirs["cpu_seconds"]
    middle = {name: statistics.median(one[name] for one in rounds) for name in rounds[0]}
    hits, causes = middle["hits"], middle["causes"]
    print(f"whymiss: hits in {hits:.2f} s, all causes in {causes:.2f} s")
    if seconds := middle.get("vLLM"):
        print(f"vLLM:    hits in {seconds:.2f} s, and the same {middle['cached']:,} cached tokens")
        print(f"{seconds / hits:.1f}x faster, {seconds / causes:.1f}x with causes")
        first = rounds[0]["vLLM"] / rounds[0]["causes"]
        print(f"{first:.1f}x with causes in the first round, whose memory is new to the process")


def scale(make_rows, pool):
    runs = []
    for count in (REQUESTS, 10 * REQUESTS):
        with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
            file.writelines(msgspec.json.encode(row) + b"\n" for row in make_rows(count))
            file.flush()
            run = last_json(
                sys.executable, "-m", __spec__.name, "--file", file.name, json.dumps(pool)
            )
        runs.append(run)
        print(
            f"{count:,} requests from a file: hits in {run['hits']:.1f} s, all causes in "
            f"{run['causes']:.1f} s, {run['peak'] / run['prompt']:.1f} bytes a prompt token at peak"
        )
    growth = {name: runs[1][name] / runs[0][name] for name in ("hits", "causes")}
    print(f"time grew {growth['hits']:.1f}x for hits, {growth['causes']:.1f}x with causes")


def measure_alone(path, pool):
    """In a process of its own, whose whole peak memory counts."""
    wm.replay([{"prompt_token_ids": [1]}])
    run = measure(path, json.loads(pool))
    # getrusage would report the parent's peak, which survives exec.
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(json.dumps(run | {"peak": int(peak) * 1024}))


def last_json(*command):
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", metavar="SCRIPT")
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--scale", action="store_true", help="also at ten times the size (1.2 GB)")
    parser.add_argument("--file", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.file:
        measure_alone(*arguments.file)
        return
    given = runpy.run_path(arguments.baseline) if arguments.baseline else {}
    make_rows = given.get("workload", workload)
    pool = {
        "block_size": given.get("BLOCK_SIZE", 16),
        "num_blocks": given.get("NUM_BLOCKS", 20_000),
    }
    compare(list(make_rows(REQUESTS)), pool, arguments.baseline, arguments.python)
    if arguments.scale:
        scale(make_rows, pool)


if __name__ == "__main__":
    main()
