"""wm.Server beside vLLM's own scheduler: whether they agree, and how fast each is in CPU time.

    python -m tests.benchmarks.server --driver SCRIPT --python VLLM_PYTHON [--cases N] [--speed]
        [--approximate N]
    python -m tests.benchmarks.server --trace FILE [--sizing]
    python -m tests.benchmarks.server --report N [--groups GROUPS] [--num-blocks N]

SCRIPT defines `build_scheduler(block_size, num_blocks, groups, **flags)`, which gives vLLM's
scheduler, and `serve(rows, scheduler, step_seconds, token_seconds)`, which runs it on the clock of
docs/servers.md. That returns each row's `cached_tokens`, `preemptions` and `first_token_seconds`,
or exits if the scheduler is stuck. One process of VLLM_PYTHON serves every case.
"""

import argparse
import json
import random
import resource
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import whymiss as wm
from tests.benchmarks.replay import workload
from tests.prefix.servers.workloads import chat_rows, drafting_case, offload_case, random_case
from whymiss.prefix.cache.rules import RELEASES

COMPARED = ["cached_tokens", "preemptions", "first_token_seconds"]
CHAT_SERVER = {
    "async_scheduling": True,
    "block_size": 16,
    "num_blocks": 20_000,
    "max_num_seqs": 256,
    "max_num_batched_tokens": 8192,
    "max_loras": 16,
    "prefix_cache_retention_interval": 0,
    "step_seconds": 0.01,
    "token_seconds": 0.00005,
}


def ask(worker, rows, server):
    print(json.dumps([rows, server]), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def agrees(table, results):
    return table[COMPARED].to_dict("records") == [
        {name: result[name] for name in COMPARED} for result in results
    ]


def compare(worker, seeds, is_async, rules):
    counts = Counter()
    for seed in seeds:
        rows, server = random_case(seed)
        server["async_scheduling"] = is_async
        takes_an_interval = RELEASES[rules].spaces_states or "recurrent" not in server["groups"]
        if server["prefix_cache_retention_interval"] and not takes_an_interval:
            server["prefix_cache_retention_interval"] = None
        results = ask(worker, rows, server)["results"]
        table = wm.replay(rows, rules=rules, server=wm.Server(**server)).requests
        if results is None:
            outcome = (
                "stuck in vLLM, and " + ("" if any(table.status != "ok") else "NOT ") + "refused"
            )
        else:
            outcome = "equal" if agrees(table, results) else "NOT equal"
            counts.update(requests=len(rows), preemptions=int(table.preemptions.sum()))
        counts[outcome] += 1
        if "NOT" in outcome:
            print(f"seed {seed} is {outcome}: {server}")
    print(dict(counts))


def spread(worker, seeds, make_case):
    """Print how far the hit rate is from vLLM's, in points, where the model is not exact."""
    gaps = []
    for seed in seeds:
        rows, server = make_case(seed)
        if results := ask(worker, rows, server)["results"]:
            table = wm.replay(rows, server=wm.Server(**server)).requests
            theirs = sum(result["cached_tokens"] for result in results)
            gaps.append(100 * (table.cached_tokens.sum() - theirs) / table.prompt_tokens.sum())
    sizes = sorted(map(abs, gaps))
    print(
        f"{make_case.__name__}: {len(gaps)} cases, from {min(gaps):+.2f} to {max(gaps):+.2f} "
        f"points. Median size {sizes[len(sizes) // 2]:.2f}, {sum(n > 1 for n in sizes)} over 1."
    )


def warm_up():
    """Import all that a replay and its report need, outside any timing."""
    write_report(wm.replay(chat_rows(3), server=wm.Server()))


def write_report(replay):
    with tempfile.TemporaryDirectory() as folder:
        replay.to_html(Path(folder, "report.html"))


def time_report(count, groups, num_blocks):
    rows = chat_rows(count)
    warm_up()
    start = time.process_time()
    replay = wm.replay(rows, 16, num_blocks, server=wm.Server(groups))
    count, hits = len(replay.requests), time.process_time() - start
    write_report(replay)
    rest = time.process_time() - start - hits
    print(
        f"{count:,} chats: {hits:.2f} s. Findings and report {rest:.2f} s, {rest / hits:.1f} times."
    )


def time_sizing(path, num_blocks):
    warm_up()
    start = time.process_time()
    replay = wm.replay(path, num_blocks=num_blocks)
    count, hits = len(replay.requests), time.process_time() - start
    rows, rest = len(replay.sizing()), time.process_time() - start - hits
    print(
        f"{count:,} requests: {hits:.2f} s. {rows} rows in {rest:.1f} s, {rest / hits:.1f} times."
    )


def shared_prefix_rows(count):
    """The replay benchmark's long prompts under four adapters, at six a second, with replies."""
    rng, rows = random.Random(0), list(workload(count))
    for at, row in enumerate(rows):
        row |= {"id": f"r{at}", "timestamp": at / 6}
        row["output_token_ids"] = rng.choices(range(10, 32_000), k=50)
        if name := row.pop("lora_name"):
            row |= {"lora_name": str(name), "lora_int_id": ord(name)}
    return rows


def race(worker, groups, make_rows, count):
    rows = make_rows(count)
    warm_up()
    server = CHAT_SERVER | {"groups": groups.split(",")}
    theirs = ask(worker, rows, server)
    start = time.process_time()
    table = wm.replay(rows, server=wm.Server(**server)).requests
    ours = time.process_time() - start
    print(
        f"{make_rows.__name__}, {groups}: {len(rows):,} requests, "
        f"{table.prompt_tokens.sum():,} prompt and {table.output_tokens.sum():,} output tokens. "
        f"Equal: {agrees(table, theirs['results'])}. "
        f"vLLM {theirs['cpu_seconds']:.2f} s, whymiss {ours:.2f} s: "
        f"{theirs['cpu_seconds'] / ours:.1f} times faster."
    )


def time_trace(path, groups, block_size, num_blocks):
    start = time.process_time()
    replay = wm.replay(path, block_size, num_blocks, server=wm.Server(groups))
    count, hits = len(replay.requests), time.process_time() - start
    assert replay.findings
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{count:,} requests hit {replay.hit_rate:.1%}. Hits in {hits:.1f} s, findings in "
        f"{time.process_time() - start:.1f} s, at most {peak:,.0f} MiB."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--driver")
    parser.add_argument("--python")
    parser.add_argument("--cases", type=int, default=0)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--rules", default="vllm-0.35", help="the release that the cases run on")
    parser.add_argument("--synchronous", action="store_true")
    parser.add_argument("--approximate", type=int, default=0, help="cases of offload and drafts")
    parser.add_argument("--speed", type=int, nargs="?", const=3000, help="requests")
    parser.add_argument("--report", type=int, help="chat requests")
    parser.add_argument("--trace")
    parser.add_argument("--sizing", action="store_true")
    parser.add_argument("--groups", default="full")
    parser.add_argument("--block-size", type=int)
    parser.add_argument("--num-blocks", type=int)
    args = parser.parse_args()
    if args.report:
        time_report(args.report, args.groups, args.num_blocks)
    if args.trace and args.sizing:
        time_sizing(args.trace, args.num_blocks)
    elif args.trace:
        time_trace(args.trace, args.groups, args.block_size, args.num_blocks)
    if args.driver:
        command = [args.python, Path(__file__).with_name("vllm_worker.py"), args.driver]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as worker:
            if args.speed:
                for groups in ("full", "full,sliding:128"):
                    for make_rows in (chat_rows, shared_prefix_rows):
                        race(worker, groups, make_rows, args.speed)
            if args.cases:
                compare(
                    worker,
                    range(args.first_seed, args.first_seed + args.cases),
                    not args.synchronous,
                    args.rules,
                )
            for make_case in (offload_case, drafting_case) if args.approximate else ():
                spread(
                    worker, range(args.first_seed, args.first_seed + args.approximate), make_case
                )


if __name__ == "__main__":
    main()
