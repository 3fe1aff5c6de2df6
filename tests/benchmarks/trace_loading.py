"""Load a large trace and read its `.compiles` and `.findings`, beside tlparse.

    python -m tests.benchmarks.trace_loading TRACE.log.gz [TLPARSE]

The trace is repeated 128 times. whymiss is timed in process, after its imports, and as a whole
process. tlparse also writes its report in its time, so it does more than read.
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
EXPLAIN = """
import sys, time, pandas, whymiss.compiles.read.trace_file
began = time.process_time()
run = whymiss.load(sys.argv[1])
assert len(run.compiles) and run.findings
print(time.process_time() - began)
"""


def measure(command):
    """Return a process's CPU seconds, its peak memory in MB, and what it printed."""
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    with process.stdout:
        printed = process.stdout.read()
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, printed


def main(trace, tlparse="tlparse"):
    with tempfile.TemporaryDirectory() as folder:
        log, once = Path(folder, "big.log"), gzip.decompress(Path(trace).read_bytes())
        with log.open("wb") as file:
            file.writelines([once] * COPIES)
        ours = [sys.executable, "-c", EXPLAIN, log]
        theirs = [tlparse, "-p", "--no-browser", "--overwrite", log, "-o", f"{folder}/out"]
        rounds = [(measure(ours), measure(theirs)) for _ in range(ROUNDS)]
        print(f"{log.stat().st_size / 1e6:.1f} MB, median of {ROUNDS} rounds")
    rows = {
        "tlparse -p": [theirs[:2] for _, theirs in rounds],
        "whymiss, in process": [(float(ours[2]), ours[1]) for ours, _ in rounds],
        "whymiss, whole process": [ours[:2] for ours, _ in rounds],
    }
    medians = {name: statistics.median(one[0] for one in row) for name, row in rows.items()}
    for name, row in rows.items():
        ratio, memory = medians["tlparse -p"] / medians[name], max(one[1] for one in row)
        print(f"{name}: {medians[name]:.2f} CPU s, {ratio:.1f} times faster, {memory:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
