"""What a CPU tier and drafting do to hits, and how findings and reports show it."""

import json

import pytest

import whymiss as wm
from tests.prefix.servers.workloads import offload_case
from tests.prefix.traffic import alarms, ids

ROUNDS = [{"prompt_token_ids": ids(n % 3, 160) + ids(("end", n), 8)} for n in range(6)]


def test_a_cpu_tier_serves_what_the_pool_evicted_and_is_shown_apart():
    assert wm.replay(ROUNDS, 16, 12, server=wm.Server()).hit_rate == 0
    replay = wm.replay(ROUNDS, 16, 12, server=wm.Server(offload_blocks=30))
    assert replay.requests.cached_tokens.tolist() == [0, 0, 0, 160, 160, 160]
    assert replay.requests.offloaded_tokens.equals(replay.requests.cached_tokens)
    assert alarms(replay) == []
    assert "480 came from CPU memory" in replay._analysis.headline()
    assert replay._analysis.replayed_shares["hit in CPU memory"] == 480


def test_a_full_cpu_tier_keeps_the_start_of_a_prompt():
    replay = wm.replay(ROUNDS[:4], 16, 12, server=wm.Server(offload_blocks=24))
    assert replay.requests.cached_tokens[3] == 4 * 16
    assert replay.misses.set_index("cause").tokens["evicted"] == 6 * 16


@pytest.mark.parametrize(("seed", "vllms"), [(9001, 1744), (9024, 720), (9051, 5008), (9062, 6480)])
def test_requests_that_wait_for_a_load_hit_as_they_did_in_vllm(seed, vllms):
    rows, server = offload_case(seed)
    table = wm.replay(rows, server=wm.Server(**server)).requests
    assert abs(table.cached_tokens.sum() - vllms) < 0.01 * table.prompt_tokens.sum()


@pytest.mark.parametrize("seed", range(20))
def test_requests_that_hold_a_loaded_hit_all_get_to_run(seed):
    rows, server = offload_case(seed)
    server |= {"speculative_tokens": seed % 4, "max_loras": 1 + seed % 3}
    replay = wm.replay(rows, server=wm.Server(**server))
    assert set(replay.requests.status) == {"ok"}
    assert replay._analysis.simulation.timelines()[0][-1].blocks_in_use == 0


def test_a_wrong_hit_is_still_wrong_after_a_trip_through_the_cpu_tier():
    rows = [row | {"lora_name": "ab"[n > 2]} for n, row in enumerate(ROUNDS)]
    server = wm.Server(offload_blocks=30)
    replay = wm.replay(rows, 16, 12, rules=wm.Rules(adapter="none"), server=server)
    assert (replay.findings[0].cause, replay.findings[0].cost) == ("wrong_hit", 480)


@pytest.mark.parametrize(
    ("release", "shared", "hit"),
    [("vllm-0.35", 64, 48), ("vllm-0.35", 65, 64), ("vllm-0.20", 64, 48), ("vllm-0.20", 79, 48)],
)
def test_drafting_takes_the_last_block_of_a_hit_by_its_releases_rule(release, shared, hit):
    rows = [{"prompt_token_ids": ids("shared", shared) + ids(n, 30)} for n in range(2)]
    replay = wm.replay(rows, 16, rules=release, server=wm.Server(speculative_tokens=2))
    assert replay.requests.cached_tokens[1] == hit
    assert alarms(replay) == [("setting", "speculative_config")] * (hit < 64)


@pytest.mark.parametrize("groups", ["full", "full,sliding:32", "full,recurrent"])
def test_drafts_give_their_blocks_back(groups):
    rows = [row | {"timestamp": 0, "output_token_ids": ids("reply", 40)} for row in ROUNDS]
    replay = wm.replay(rows, 16, 45, server=wm.Server(groups, speculative_tokens=5))
    assert set(replay.requests.status) == {"ok"}
    assert replay._analysis.simulation.timelines()[0][-1].blocks_in_use == 0


@pytest.mark.filterwarnings("ignore:.*holds prompts")
def test_a_replay_saved_before_async_scheduling_opens_as_synchronous(tmp_path):
    rows = [
        row | {"timestamp": n / 90, "output_token_ids": [1] * 9} for n, row in enumerate(ROUNDS)
    ]
    replay = wm.replay(rows, 16, server=wm.Server(async_scheduling=False))
    assert not replay.requests.equals(wm.replay(rows, 16, server=wm.Server()).requests)
    path = replay.save(tmp_path / "replay.json")
    text = json.dumps(json.loads(path.read_text()))
    path.write_text(text.replace('"async_scheduling": false, ', ""))
    assert "async_scheduling" not in path.read_text()
    assert wm.load(path).requests.equals(replay.requests)


@pytest.mark.parametrize("release", ["vllm-0.36", "vllm-0.20"])
def test_no_advice_sets_an_interval_that_the_release_refuses(release):
    rows = [{"prompt_token_ids": ids("shared", 160) + ids(n, 70)} for n in range(3)]
    server = wm.Server("full,recurrent", max_num_seqs=8)
    replay = wm.replay(rows, 16, rules=release, server=server)
    [found] = [found for found in replay.findings if found.cause == "no_checkpoint"]
    if release == "vllm-0.20":
        assert "retention" not in found.advice + "".join(replay.what_if().fix)
        return
    assert "--prefix-cache-retention-interval None" in found.advice
    assert replay.what_if().fix.str.contains("interval to None").all()
    assert replay.edited(replay.plan()).requests.cached_tokens[1] == 160
    spaced = wm.Server("full,recurrent", prefix_cache_retention_interval=32)
    with pytest.raises(wm.WhymissError, match="0 or None"):
        wm.replay(rows, 16, rules=release, server=spaced)
