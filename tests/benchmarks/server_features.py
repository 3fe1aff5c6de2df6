"""The CPU time of each feature for servers, by each way in, at a usual size and ten times it.

    python -m tests.benchmarks.server_features [FEATURE ...]

Every figure starts from the file, in a process that has its imports.
"""

import contextlib
import io
import json
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from typer.testing import CliRunner

import whymiss as wm
from whymiss.cli import app
from whymiss.render import notebook
from whymiss.results import analysis_of, report_of

REQUESTS, LINES = 150, 2000
POOL = {"block_size": 16, "num_blocks": 1500}
MODERN = {"offload_blocks": 3000, "speculative_tokens": 2}


def agents(count):
    """Sessions that grow by tool results, under 24 adapters of which a few are popular."""
    rng, sessions = random.Random(count), {}
    for number in range(count):
        session = int(number / 12 + rng.expovariate(0.2))
        adapter = f"tenant-{int(24 * random.Random(session).random() ** 2)}"
        said = sessions.get(session) or random.Random(adapter).choices(range(50_000), k=700)
        prompt = said + rng.choices(range(50_000), k=rng.randint(30, 400))
        reply = rng.choices(range(50_000), k=rng.randint(10, 90))
        sessions[session] = prompt + reply
        row = {"prompt_token_ids": prompt, "output_token_ids": reply}
        yield json.dumps(row | {"timestamp": number / 2, "lora_name": adapter}) + "\n"


def statistics(count):
    rng = random.Random(count)
    for number in range(count):
        stamp = time.strftime("%m-%d %H:%M:%S", time.gmtime(number // 4 * 10))
        rate = rng.uniform(70, 80) / (1 + (number > count / 2))
        yield (
            f"INFO {stamp} [loggers.py:257] Engine {number % 4:03}: Avg prompt throughput: 9.0 "
            f"tokens/s, Running: {rng.randrange(60)} reqs, Waiting: {rng.randrange(9)} reqs, "
            f"GPU KV cache usage: {rng.uniform(0, 99):.1f}%, Prefix cache hit rate: {rate:.1f}%\n"
        )


def flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def with_sizing(path):
    analysis = analysis_of(replay := wm.replay(path, **POOL))
    analysis.asked_sizing = analysis.sizing()
    return replay


# Its input and usual size, its result, the member that the API reads, and its command.
FEATURES = {
    "server": (
        (agents, REQUESTS),
        partial(wm.replay, **POOL, server=wm.Server(**MODERN)),
        lambda replay: replay.findings,
        ["replay", *flags(POOL | MODERN)],
    ),
    "adapters": (
        (agents, REQUESTS),
        partial(wm.replay, **POOL),
        lambda replay: replay.adapters,
        ["replay", *flags(POOL)],
    ),
    "sizing": (
        (agents, REQUESTS),
        with_sizing,
        lambda replay: replay.sizing(),
        ["replay", "--sizing", *flags(POOL)],
    ),
    "log": ((statistics, LINES), wm.load, lambda log: log.timeline, ["explain"]),
}


def ways_in(path, make, member, command):
    def run():
        assert CliRunner().invoke(app, [*command, str(path)]).exit_code == 0

    return {
        "API": lambda: member(make(path)),
        "command": run,
        "cell": lambda: notebook.display_report(report_of(make(path))),
        "report": lambda: make(path).to_html(path.with_suffix(".html")),
    }


def seconds(action):
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        action()
    return time.process_time() - start


def main():
    for name in sys.argv[1:] or FEATURES:
        (lines, usual), *feature = FEATURES[name]
        for count in (8, usual, 10 * usual):  # The first is for the imports.
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, "input.log")).write_text("".join(lines(count)))
                times = {way: seconds(action) for way, action in ways_in(path, *feature).items()}
            if count >= usual:
                figures = ", ".join(f"{way} {took:.2f} s" for way, took in times.items())
                print(f"{name}, {count:,}: {figures}", flush=True)


if __name__ == "__main__":
    main()
