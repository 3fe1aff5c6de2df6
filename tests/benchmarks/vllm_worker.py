"""Runs cases through vLLM's scheduler for `server.py`: a line of JSON in, and one out.

It is started by a Python that has vLLM, and imports nothing of whymiss.
"""

import json
import runpy
import sys
import time
from pathlib import Path


def limited(schedule, most_steps):
    """vLLM restarts for ever a request that outgrows the pool, so give up on it."""
    steps = iter(range(most_steps))

    def step(*arguments):
        if next(steps, None) is None:
            raise SystemExit
        return schedule(*arguments)

    return step


def run(driver, rows, server):
    clock = server.pop("step_seconds"), server.pop("token_seconds")
    scheduler = driver["build_scheduler"](**server)
    tokens = sum(len(row["prompt_token_ids"] + row["output_token_ids"]) for row in rows)
    scheduler.schedule = limited(scheduler.schedule, 4 * tokens)
    start = time.process_time()
    try:
        results = driver["serve"](rows, scheduler, *clock)
    except SystemExit:
        results = None
    return {"results": results, "cpu_seconds": time.process_time() - start}


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    sys.path.insert(0, str(Path(sys.argv[1]).parent))
    driver = runpy.run_path(sys.argv[1])
    for line in sys.stdin:
        print(json.dumps(run(driver, *json.loads(line))), file=answers, flush=True)
