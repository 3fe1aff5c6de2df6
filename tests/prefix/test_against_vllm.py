"""Whatever vLLM was recorded doing, the replay does."""

import gzip
import json

import pytest

import whymiss as wm
from tests.paths import FIXTURES
from tests.prefix.traffic import alarms

HERE = FIXTURES / "prefix"
RUNS = json.loads(gzip.decompress((HERE / "vllm" / "runs.json.gz").read_bytes()))
CASES = json.loads((HERE / "causes" / "expected.json").read_text())
EXCHANGES = HERE / "exchanges.jsonl.gz"


def _name(run):
    return "-".join(str(run[key]) for key in ("release", "requests", "num_blocks", "algorithm"))


@pytest.mark.parametrize("run", RUNS, ids=_name)
def test_each_request_matches_vllms_kv_cache_manager(run, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    rules = wm.Rules(run["release"], algorithm=run["algorithm"], seed=run["seed"])
    replay = wm.replay(HERE / "vllm" / run["requests"], run["block_size"], run["num_blocks"], rules)
    table = replay.requests
    for column, expected in run["expected"].items():
        found = map(replay.block_hashes, table.id) if column == "block_hashes" else table[column]
        assert list(found) == expected
    missed = (table.prompt_tokens - table.cached_tokens).tolist()
    assert replay.misses.groupby("id", sort=False).tokens.sum().tolist() == missed


def test_the_seed_comes_from_the_environment_as_in_vllm(monkeypatch):
    run = next(run for run in RUNS if run["release"] == "vllm-0.20" and run["seed"] == "0")
    path = HERE / "vllm" / run["requests"]
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    assert "random bytes" in wm.replay(path, 4, rules="vllm-0.20").notes[-1]
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    replay = wm.replay(path, 4, rules="vllm-0.20")
    assert replay.block_hashes("base-1") == run["expected"]["block_hashes"][0]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_single_cause_log_matches_vllm(name, smol):
    case, folder = CASES[name], HERE / "causes"
    replay = wm.replay(
        folder / f"{name}.jsonl.gz",
        tokenizer=smol,
        chat_template=folder / "template.jinja",
        **case["options"],
    )
    assert replay.requests.prompt_tokens.tolist() == case["prompt_tokens"]
    assert replay.requests.cached_tokens.tolist() == case["cached_tokens"]
    if case["cause"] in (None, "block_boundary"):
        assert alarms(replay) == []
        assert ("block_boundary" in set(replay.what_if().cause)) == bool(case["cause"])
    else:
        [(cause, subject)] = alarms(replay)
        assert cause == case["cause"]
        assert subject.startswith(case["subject_starts_with"] or "")


@pytest.mark.parametrize("adapters", [None, {"sql": "adapters/sql", "support": "adapters/support"}])
def test_a_server_with_streaming_reloads_and_a_reset(adapters):
    replay = wm.replay(EXCHANGES, 16, 64, adapters=adapters)
    table = replay.requests
    assert table.observed_tokens.count() == 30
    assert table.cached_tokens.tolist() == table.observed_tokens.tolist()
    assert set(table.adapter) == {None, "sql", "support"}
    assert any("adapters/NAME" in note for note in replay.notes) == (adapters is None)


def test_a_wrong_starting_path_shows_as_a_disagreement():
    replay = wm.replay(EXCHANGES, 16, 64, adapters={"sql": "elsewhere", "support": "b"})
    row = replay.disagreements.squeeze()
    assert (row.id, row.cached_tokens, row.observed_tokens) == ("sql-after-reload", 0, 64)
    assert "sql-after-reload" in repr(replay).partition("Disagreements")[2]


@pytest.mark.slow
def test_chat_templating_matches_the_server(smol):
    rows = [json.loads(line) for line in gzip.decompress(EXCHANGES.read_bytes()).splitlines()]
    bodies = [row["request"] for row in rows if row["path"].endswith("completions")]
    ours, theirs = wm.replay(bodies, 1, tokenizer=smol), wm.replay(EXCHANGES, 1)
    assert ours.requests.prompt_tokens.tolist() == theirs.requests.prompt_tokens.tolist()
    assert ours.block_hashes(3)[-1] in theirs.block_hashes("base-turn-2")


@pytest.mark.parametrize("pool", ["1000", "10000", "50000", "unbounded"])
def test_the_mooncake_conversation_trace(outside_data, pool):
    folder = outside_data / "mooncake"
    with gzip.open(folder / "conversation.expected.jsonl.gz") as lines:
        expected = [json.loads(line)["cached_tokens"][pool] for line in lines]
    blocks = int(pool) if pool.isdigit() else None
    replay = wm.replay(folder / "conversation_trace.jsonl.gz", num_blocks=blocks)
    assert len(expected) == 12_031
    assert replay.requests.cached_tokens.tolist() == expected
    assert {cause for cause, _ in alarms(replay)} <= {"evicted"}
