"""Load and explain a large trace, beside tlparse.

    python -m tests.benchmarks.trace_loading TRACE.log.gz [TLPARSE]

The trace is repeated 128 times. Both are timed as whole processes, start-up included. tlparse also
writes its report in that time, so it does more than read.
"""

import gzip
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

COPIES = 128
ROUNDS = 5
EXPLAIN = "import sys, whymiss; assert whymiss.load(sys.argv[1]).findings"


def measure(command):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main(trace, tlparse="tlparse"):
    with tempfile.TemporaryDirectory() as folder:
        log, once = Path(folder, "big.log"), gzip.decompress(Path(trace).read_bytes())
        with log.open("wb") as file:
            file.writelines([once] * COPIES)
        commands = {
            "whymiss": [sys.executable, "-c", EXPLAIN, log],
            "tlparse -p": [
                tlparse,
                "-p",
                "--no-browser",
                "--overwrite",
                log,
                "-o",
                f"{folder}/out",
            ],
        }
        rounds = [{name: measure(run) for name, run in commands.items()} for _ in range(ROUNDS)]
        print(f"{log.stat().st_size / 1e6:.1f} MB, median of {ROUNDS} rounds")
    seconds = {name: statistics.median(one[name][0] for one in rounds) for name in commands}
    for name in commands:
        print(f"{name}: {seconds[name]:.2f} CPU s, {max(one[name][1] for one in rounds):.0f} MB")
    print(f"ratio: {seconds['tlparse -p'] / seconds['whymiss']:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
