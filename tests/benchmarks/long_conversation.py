"""Replay, save and load one conversation, at 100 turns and at ten times as many.

    python -m tests.benchmarks.long_conversation [TOKENIZER]

Times are CPU time, the best of five. Memory is the peak that Python allocated, in a further run.
"""

import json
import sys
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import whymiss as wm
from tests.prefix.traffic import text

TURNS = 100, 1000
ROUNDS = 5


def sharegpt(turns):
    speakers = ("human", "gpt")
    return [{"conversations": [{"from": speakers[n % 2], "value": text(n, 90)} for n in turns]}]


def agent_transcript(turns):
    """A line for each message, with a tool call in each reply and the server's counts."""
    rows = []
    for n in turns:
        if n % 2:
            call = {"type": "tool_use", "id": f"t{n}", "name": "read", "input": {"line": n}}
            usage = {"input_tokens": 200, "cache_read_input_tokens": 110 * (n - 1)}
            content = [{"type": "text", "text": text(n, 90)}, call]
            message = {"role": "assistant", "id": f"m{n}", "content": content, "usage": usage}
        else:
            result = {"type": "tool_result", "tool_use_id": f"t{n - 1}", "content": text(n, 90)}
            message = {"role": "user", "content": [result] if n else text(n, 90)}
        rows.append({"type": message["role"], "message": message})
    return rows


def steps(log, saved, tokenizer):
    """Yield each step's name once it is done."""
    replay = wm.replay(log, tokenizer=tokenizer)
    assert replay.findings
    yield "replay"
    replay.save(saved)
    yield "save"
    assert wm.load(saved).hit_rate == replay.hit_rate
    yield "load"


def seconds(run):
    taken, start = {}, time.process_time()
    for name in run:
        taken[name], start = time.process_time() - start, time.process_time()
    return taken | {"all three": sum(taken.values())}


def measure(form, turns, folder, tokenizer):
    log, saved = folder / "log.jsonl", folder / "replay.json"
    log.write_text("".join(json.dumps(row) + "\n" for row in form(range(2 * turns))))
    rounds = [seconds(steps(log, saved, tokenizer)) for _ in range(ROUNDS)]
    figures = {f"{name}, s": min(one[name] for one in rounds) for name in rounds[0]}
    tracemalloc.start()
    seconds(steps(log, saved, tokenizer))
    figures["peak memory, MB"] = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return figures | {"log, MB": log.stat().st_size / 1e6, "saved, MB": saved.stat().st_size / 1e6}


def main(tokenizer=None):
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        for form in (sharegpt, agent_transcript):
            few, many = (measure(form, turns, Path(folder), tokenizer) for turns in TURNS)
            print(f"{form.__name__}, {TURNS[0]:,} and {TURNS[1]:,} turns")
            for name in few:
                print(f"  {name}: {few[name]:.3f}, {many[name]:.3f}, {many[name] / few[name]:.1f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
