"""The CPU time of each feature that works from files, by each way in, at two sizes.

    python -m tests.benchmarks.features [FEATURE ...]

Each figure starts from the file, in a process of its own. Only the command's includes imports.
"""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import whymiss as wm
from tests.benchmarks import inputs
from tests.prefix.injected.logs import TEMPLATE
from whymiss.results import analysis_of

POOL = {"block_size": 16, "num_blocks": 3000}
MODERN = {"offload_blocks": 6000, "speculative_tokens": 2}
HYBRID = {"groups": "full,sliding:128"}
TEXT = {"block_size": 16, "tokenizer": "words", "chat_template": TEMPLATE}
REQUESTS, COMPILES = 500, 20


class Feature(NamedTuple):
    make: Callable
    """Takes a folder and a size, and returns the arguments of `read`."""
    size: int
    unit: str
    read: Callable = wm.load
    use: Callable = lambda result: result.findings
    """What the API is asked for."""
    command: list[str] | None = ["explain"]  # noqa: RUF012
    is_shown: bool = True
    """Whether a cell and a report have more of it than they do of another feature."""


def replay_command(options, *more):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return ["replay", *flags, *more]


def on_server(**options):
    return partial(wm.replay, **POOL, server=wm.Server(**options))


def with_plan(path):
    (replay := of_text(path)).plan()
    return replay


def with_sizing(path):
    analysis = analysis_of(replay := of_ids(path))
    analysis.asked_sizing = analysis.sizing()
    return replay


def last_explained(path):
    replay = of_text(path)
    return replay.explain(replay.requests.id.iloc[-1])


def saving(path):
    return of_text(path).save(path.with_name("again.json.gz"))


def compared(make, size, unit):
    return Feature(inputs.two(make), size, unit, wm.diff, command=["diff"])


of_ids, of_text = partial(wm.replay, **POOL), partial(wm.replay, **TEXT)
ids = partial(Feature, inputs.agents, REQUESTS, "requests")
text = partial(Feature, inputs.chats, REQUESTS // 2, "requests")
traced = partial(Feature, inputs.trace, COMPILES, "compiles")
UNSHOWN = {"command": None, "is_shown": False}

FEATURES = {
    "token ids": ids(of_ids, command=replay_command(POOL)),
    "chats": text(of_text, command=replay_command(TEXT)),
    "plan": text(with_plan, command=replay_command(TEXT, "--plan")),
    "fixed log": text(
        lambda path: (replay := of_text(path)).edited(replay.plan().fix),
        lambda fixed: fixed.save("fixed.jsonl", as_log=True),
        replay_command(TEXT, "--fixed-log=fixed.jsonl"),
        is_shown=False,
    ),
    "explain": text(last_explained, lambda one: one.spans, replay_command(TEXT, "--explain=9")),
    "tree": ids(lambda path: of_ids(path).tree(), lambda tree: tree.table, None),
    "find": text(of_text, lambda replay: replay.find("current time"), **UNSHOWN),
    "adapters": ids(of_ids, lambda replay: replay.adapters, **UNSHOWN),
    "sizing": ids(with_sizing, lambda replay: replay.sizing(), replay_command(POOL, "--sizing")),
    "server": ids(on_server(**MODERN), command=replay_command(POOL | MODERN)),
    "hybrid server": ids(on_server(**HYBRID), command=replay_command(POOL | HYBRID)),
    "four tokens": Feature(inputs.four_tokens, 8000, "tokens each"),
    "capacity": Feature(
        inputs.comb,
        120,
        "forks",
        partial(wm.replay, block_size=4),
        lambda one: one.capacity(),
        None,
    ),
    "two replays": compared(inputs.agents, REQUESTS, "requests"),
    "save": text(saving, str, replay_command(TEXT, "--save=again.json.gz"), is_shown=False),
    "load": Feature(inputs.saved(inputs.chats, of_text), REQUESTS // 2, "requests"),
    "trace": traced(),
    "explorer": traced(lambda path: wm.load(path).explore(), repr, None),
    "two traces": compared(inputs.trace, COMPILES, "compiles"),
    "saved trace": Feature(inputs.saved(inputs.trace, wm.load), COMPILES, "compiles"),
    "recompile messages": Feature(inputs.recompile_messages, COMPILES, "compiles"),
    "buckets": Feature(inputs.sizes, 100_000, "sizes", wm.buckets, lambda plan: plan.table, None),
    "Inductor cache": Feature(inputs.inductor_folder, 30, "entries"),
    "keys": Feature(inputs.cache_folder, 20, "entries"),
    "two key folders": compared(inputs.cache_folder, 20, "entries"),
    "start-up log": Feature(inputs.starts, 10, "starts"),
    "two start-up logs": compared(inputs.starts, 10, "starts"),
    "running log": Feature(inputs.statistics, 8640, "lines", use=lambda log: log.timeline),
    "KV events": Feature(inputs.events, 2000, "messages", use=lambda capture: capture.blocks),
    "metrics": Feature(inputs.metrics, 8, "engines"),
    "investigate": Feature(inputs.evidence, 10, "starts", wm.investigate, command=["investigate"]),
}


def ways_in(feature, given):
    """Map each way in to an action, or to None where the feature has no such way."""

    def command():
        line = [sys.executable, "-m", "whymiss", *feature.command, *given]
        subprocess.run(line, check=True, capture_output=True)

    read = partial(feature.read, *given)
    return {
        "API": lambda: feature.use(read()),
        "command": feature.command and command,
        "cell": feature.is_shown and (lambda: read()._ipython_display_()),
        "report": feature.is_shown and (lambda: read().to_html("report.html")),
    }


def quietly(action):
    with contextlib.redirect_stdout(io.StringIO()):
        action()


def seconds(action):
    """Time an action in a fork, so that it leaves nothing cached for the next."""
    if not (child := os.fork()):
        try:
            quietly(action)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    _, status, usage = os.wait4(child, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime


def main():
    print("| Feature | Sizes | API | Command | Cell | Report |\n|---|---|---|---|---|---|")
    made = {}
    warnings.filterwarnings("ignore", ".* holds prompts")
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        for name in sys.argv[1:] or FEATURES:
            feature = FEATURES[name]
            sizes = max(feature.size // 20, 3), feature.size, 10 * feature.size
            for size in sizes:
                if (feature.make, size) not in made:
                    (folder := Path(root, str(len(made)), "input")).mkdir(parents=True)
                    made[feature.make, size] = feature.make(folder, size)
            tiny, *measured = (ways_in(feature, made[feature.make, size]) for size in sizes)
            cells = [name, f"{sizes[1]:,}, {sizes[2]:,} {feature.unit}"]
            for way, action in tiny.items():
                if action and way != "command":
                    quietly(action)  # For its imports.
                cells.append(", ".join(f"{seconds(one[way]):.2f}" for one in measured if action))
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
