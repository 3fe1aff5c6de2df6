"""The scheduler does what vLLM's was recorded doing, and what the run pool does one at a time."""

import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import whymiss as wm
from tests.paths import FIXTURES
from tests.prefix.servers.workloads import random_case
from tests.prefix.test_pool import logs, releases
from tests.prefix.traffic import ids

HERE = FIXTURES / "prefix" / "scheduler"
RUNS = json.loads(gzip.decompress((HERE / "runs.json.gz").read_bytes()))
EXACT, APPROXIMATE = ([run for run in RUNS if key in run] for key in ("expected", "totals"))


def row(name, prompt, output=1, **labels):
    tokens = {"prompt_token_ids": prompt, "output_token_ids": ids(("reply", name), output)}
    return {"id": name, **tokens, **labels}


def recorded_server(run):
    return wm.Server(**{"async_scheduling": False} | run["server"])


@pytest.mark.parametrize("run", APPROXIMATE, ids=lambda run: run["name"])
def test_a_cpu_tier_and_drafting_come_within_a_point_of_a_recorded_vllm_run(run):
    table = wm.replay(HERE / run["requests"], server=recorded_server(run)).requests
    for column, tokens in run["totals"].items():
        assert abs(table[column].sum() - tokens) < 0.01 * table.prompt_tokens.sum()


@pytest.mark.parametrize("run", EXACT, ids=lambda run: run["name"])
def test_the_scheduler_matches_each_request_of_a_recorded_vllm_run(run):
    source = run.get("rows") or HERE / run["requests"]
    table = wm.replay(source, server=recorded_server(run)).requests
    assert {column: table[column].tolist() for column in run["expected"]} == run["expected"]


@settings(max_examples=40)
@given(logs, st.integers(1, 4), st.integers(2, 24), releases, st.integers(1, 2), st.integers(1, 20))
def test_serial_full_attention_equals_the_serial_pool(
    rows, size, blocks, release, replicas, budget
):
    assert_equals_the_serial_pool(rows, budget, size, blocks, release, replicas=replicas)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_serial_full_attention_equals_the_serial_pool_on_long_logs(seed):
    rows, server = random_case(seed)
    rows = [{key: value for key, value in one.items() if key != "timestamp"} for one in rows]
    sizes = server["block_size"], server["num_blocks"] // len(server["groups"]) + 2
    assert_equals_the_serial_pool(rows, server["max_num_batched_tokens"], *sizes)


def assert_equals_the_serial_pool(rows, budget, *arguments, **options):
    plain = wm.replay(rows, *arguments, **options)
    # Async scheduling preempts a reply that outgrows the pool before its last block has a hash.
    is_async = "truncated" not in set(plain.requests.status)
    server = wm.Server(max_num_batched_tokens=budget, async_scheduling=is_async)
    served = wm.replay(rows, *arguments, **options, server=server)
    assert served.requests[plain.requests.columns].equals(plain.requests)
    assert served.misses.equals(plain.misses)
    for step in range(len(plain.requests)):
        assert cached_after(served, step) == cached_after(plain, step)


def cached_after(replay, step):
    """The blocks that the tree draws as cached after a request, and all of its hits."""
    cached = hits = 0
    for branch in replay.tree()._analysis.outline.branches:
        end = next((end for at, end in reversed(branch.history) if at <= step), 0)
        cached += min(max(end, branch.start), branch.end) - branch.start
        hits += branch.hits * (branch.end - branch.start)
    return cached, hits


def test_the_clock_counts_steps_and_tokens():
    rows = [row("a", ids(0, 100), 3, timestamp=1.7e9), row("b", ids(1, 10), timestamp=1.7e9 + 50)]
    clock = {"step_seconds": 1, "token_seconds": 0.01}
    server = wm.Server(max_num_batched_tokens=64, async_scheduling=False, **clock)
    replay = wm.replay(rows, 16, server=server)
    assert replay.requests.first_token_seconds.tolist() == [3, 1.1]
    assert any(note.startswith("Times are modelled") for note in replay.notes)
    [timeline] = replay._analysis.simulation.timelines()
    assert [(one.seconds, one.blocks_in_use, one.missed_tokens) for one in timeline] == [
        (1.64, 4, 100),
        (3, 7, 0),
        (5.02, 0, 0),
        (51.1, 0, 10),
    ]


def test_replicas_have_clocks_of_their_own():
    rows = [row(name, ids(name, 20), timestamp=0) for name in "abcd"]
    server = wm.Server(max_num_seqs=1, step_seconds=1, token_seconds=0)
    table = wm.replay(rows, 16, replicas=2, server=server).requests
    assert table.first_token_seconds.tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize("groups", ["full", "full,sliding:24", "full,recurrent", "sliding:200"])
def test_a_request_that_cannot_fit_does_not_block_the_queue(groups):
    lengths = {"first": (20, 2), "long prompt": (400, 2), "long reply": (20, 400), "last": (20, 2)}
    rows = [row(name, ids(name, n), more, timestamp=0) for name, (n, more) in lengths.items()]
    replay = wm.replay(rows, 8, 12, server=wm.Server(groups))
    assert replay.requests.status.tolist() == ["ok", "rejected", "truncated", "ok"]
    assert replay.requests.first_token_seconds.isna().tolist() == [False, True, False, False]
    [rejected] = [found for found in replay.findings if found.cause == "rejected"]
    grown = wm.replay(rows, 8, rejected.after, server=wm.Server(groups))
    assert "rejected" not in set(grown.requests.status)


def test_a_trace_of_hashes_uses_its_times_and_output_lengths(tmp_path):
    rows = [
        {"timestamp": 0, "input_length": 1100, "output_length": 1000, "hash_ids": [1, 2, 3]},
        {"timestamp": 2000, "input_length": 1100, "output_length": 1, "hash_ids": [1, 2, 4]},
    ]
    server = wm.Server(max_num_seqs=1, token_seconds=0)
    replay = wm.replay(rows, server=server)
    assert replay.requests.cached_tokens.tolist() == [0, 1024]
    assert replay.requests.output_tokens.tolist() == [1000, 1]
    assert replay.requests.first_token_seconds.tolist() == [0.01, 8.01]
    assert replay.tree().table.blocks.sum() == 2
    assert not any("prompts alone" in note for note in replay.notes)
    assert wm.replay(rows, num_blocks=5, server=server).requests.status[0] == "truncated"
    assert wm.replay(rows).requests.output_tokens.tolist() == [0, 0]
    written = replay.save(tmp_path / "log.jsonl", as_log=True)
    assert wm.replay(written, server=server).requests.equals(replay.requests)


def test_a_trace_cannot_ask_for_endless_decoding():
    rows = [{"input_length": 16, "output_length": 1e30, "hash_ids": [1], "block_size": 16}] * 600
    with pytest.raises(wm.WhymissError, match="outputs fill"):
        wm.replay(rows, server=wm.Server())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": []}, "groups must list"),
        ({"groups": ["full", "chunked:8192"]}, "chunked local attention.* is not modelled"),
        ({"groups": ["sliding"]}, "'sliding' is not modelled"),
        ({"groups": ["sliding:1"]}, "2 tokens or more"),
        ({"max_num_seqs": 0}, "max_num_seqs must be"),
        ({"async_scheduling": "no"}, "True or False"),
        ({"speculative_tokens": -1}, "speculative_tokens must be"),
        ({"groups": "recurrent", "offload_blocks": 9}, "CPU tier .* is not modelled"),
        ({"max_loras": True}, "max_loras must be"),
        ({"step_seconds": float("nan")}, "step_seconds must be"),
        ({"token_seconds": "1"}, "token_seconds must be"),
        ({"prefix_cache_retention_interval": 64}, "this server has none"),
        ({"groups": "recurrent", "prefix_cache_retention_interval": 24}, "a multiple of"),
        ({"block_size": 32}, "Give only one"),
    ],
)
def test_bad_servers_are_refused_by_name(arguments, message):
    with pytest.raises(wm.WhymissError, match=message):
        wm.replay([{"prompt_token_ids": [1]}], 16, server=wm.Server(**arguments))
