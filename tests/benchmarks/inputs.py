"""Seeded inputs of any size. Each maker writes under a folder, and returns the paths."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections import deque
from functools import wraps

from tests.deployments import kv_events
from tests.prefix.injected.logs import Application
from tests.samples import VLLM, inductor_cache

_PROGRAM = """
import random, sys, torch

torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
count, rng = int(sys.argv[1]), random.Random(sys.argv[2])
layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8))

@torch.compile(backend="eager", dynamic=False)
def step(x, mode, unit):
    return layers(x) * len(mode + unit)

length = mode = unit = 2
for _ in range(count):
    change = rng.randrange(4)
    length, mode, unit = length + (change == 0), mode + (change > 0), unit + (change == 3)
    step(torch.ones(length, 8), f"mode {mode}", f"unit {unit}")
"""


def _file_of(lines):
    """Make a maker from a function of a `Random` and a count, which gives lines or JSON rows."""

    @wraps(lines)
    def make(folder, count):
        made = lines(random.Random(f"{folder.name} {count}"), count)
        with (path := folder / f"{lines.__name__}.log").open("w") as file:
            file.writelines(one if isinstance(one, str) else json.dumps(one) + "\n" for one in made)
        return [path]

    return make


def two(make):
    """Make two inputs of one kind, to compare."""
    return lambda folder, count: [
        path for side in ("before", "after") for path in make(_made(folder / side), count)
    ]


def saved(make, read):
    return lambda folder, count: [read(*make(folder, count)).save(folder / "saved.json.gz")]


def _made(folder):
    folder.mkdir(parents=True)
    return folder


@_file_of
def agents(rng, count):
    """Sessions that grow by tool results, under 24 adapters of which a few are popular."""
    sessions = {}
    for number in range(count):
        session = int(number / 12 + rng.expovariate(0.2))
        adapter = f"tenant-{int(24 * random.Random(session).random() ** 2)}"
        said = sessions.get(session) or random.Random(adapter).choices(range(50_000), k=700)
        prompt = said + rng.choices(range(50_000), k=rng.randint(30, 400))
        reply = rng.choices(range(50_000), k=rng.randint(10, 90))
        sessions[session] = prompt + reply
        row = {"prompt_token_ids": prompt, "output_token_ids": reply}
        yield row | {"timestamp": number / 2, "lora_name": adapter}


@_file_of
def chats(rng, count):
    """The requests of one application that has a clock in its prompt and shuffles its tools."""
    application, rows = Application(0, ["clock", "shuffled tools"]), []
    application.random.seed(rng.random())
    for number in range(count):
        if len(rows) < count:
            rows += application.conversation(number)
    return sorted(rows[:count], key=lambda row: row["start_time"])


@_file_of
def four_tokens(rng, length):
    """Twenty prompts from a vocabulary of four, in which chance repeats abound."""
    return ({"prompt_token_ids": rng.choices(range(4), k=length)} for _ in range(20))


@_file_of
def comb(_rng, count):
    """Prompts that each leave a shared text one block of 4 later."""
    return ({"prompt_token_ids": [*range(4 * n), *[10**6 + n] * 9]} for n in range(count))


@_file_of
def statistics(rng, count):
    """The periodic lines of four engines, whose hit rate halves midway."""
    for number in range(count):
        stamp = time.strftime("%m-%d %H:%M:%S", time.gmtime(number // 4 * 10))
        rate = rng.uniform(70, 80) / (1 + (number > count / 2))
        yield (
            f"INFO {stamp} [loggers.py:257] Engine {number % 4:03}: Avg prompt throughput: 9.0 "
            f"tokens/s, Running: {rng.randrange(60)} reqs, Waiting: {rng.randrange(9)} reqs, "
            f"GPU KV cache usage: {rng.uniform(0, 99):.1f}%, Prefix cache hit rate: {rate:.1f}%\n"
        )


@_file_of
def starts(rng, count):
    """Real starts, cold and warm and with changed settings, one after another."""
    names = ["cold", "warm", "config-changed", "env-changed"]
    return ((VLLM / "logs" / f"{rng.choice(names)}.log").read_text() for _ in range(count))


@_file_of
def metrics(rng, count):
    """A real page's lines, for each of many engines."""
    page = (VLLM / "metrics.txt").read_text()
    for engine in range(count):
        own = page.replace('engine="0"', f'engine="{engine}"')
        yield own.replace(" 848.0", f" {rng.randrange(2800)}.0")


@_file_of
def events(rng, count):
    """Messages that each store ten blocks below a recent one, and remove as many old ones."""
    chains, parents = deque(), [None]
    for number in range(count):
        hashes, tokens = range(10 * number + 1, 10 * number + 11), rng.choices(range(50_000), k=160)
        parent = rng.choice([None, *parents[-20:]])
        batch = [kv_events.stored(*hashes, parent=parent, tokens=tokens, block_size=16)]
        chains.append(hashes)
        parents.append(rng.choice(hashes))
        if len(chains) > count // 2:
            batch.append(kv_events.removed(*reversed(chains.popleft())))
        yield kv_events.as_lines([kv_events.message(number, *batch)]).decode()


def sizes(_folder, count):
    """Log-normal lengths, as a list."""
    rng = random.Random(count)
    return [[int(rng.lognormvariate(5, 1)) + 1 for _ in range(count)]]


def trace(folder, count):
    """Run torch on a function that recompiles for a new length, a new string or two."""
    command = [sys.executable, "-c", _PROGRAM, str(count), folder.name]
    settings = {"TORCH_TRACE": str(folder / "trace"), "TORCH_LOGS": "recompiles"}
    with (folder / "messages.log").open("w") as messages:
        subprocess.run(command, env=os.environ | settings, stderr=messages, check=True)
    return list((folder / "trace").iterdir())


def recompile_messages(folder, count):
    trace(folder, count)
    return [folder / "messages.log"]


def cache_folder(folder, count):
    """Entries of vLLM's compile cache, each with other values of three real factors."""
    rng, real = random.Random(folder.name), next(VLLM.rglob("cache_key_factors.json"))
    for _ in range(count):
        factors = json.loads(real.read_text())
        for name in rng.sample(sorted(factors["env"])[:12], 2):
            factors["env"][name] = rng.randrange(3)
        factors["config"]["cache"]["block_size"] = rng.choice([16, 32, 64])
        entry = folder / "torch_compile_cache" / f"{rng.getrandbits(40):010x}"
        (_made(entry / "rank_0_0" / "backbone") / real.name).write_text(json.dumps(factors))
    return [folder / "torch_compile_cache"]


def inductor_folder(folder, count):
    """A real Inductor cache, with copies of its entry under other keys."""
    cache = inductor_cache(folder)
    entry = next(cache.glob("fxgraph/*/*"))
    for number in range(count - 1):
        shutil.copytree(entry, entry.with_name(f"{entry.name[:-6]}{number:06}"))
    return [cache]


def evidence(folder, count):
    """What a team would collect: `count` starts and entries, and 30 requests for each."""
    for make, size in ((starts, 1), (cache_folder, 1), (metrics, 1), (agents, 30)):
        make(folder, size * count)
    return [folder]
