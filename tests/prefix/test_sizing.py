"""Each row of a sizing is a replay, and the recommended one is the least that gives the gain."""

import json
from dataclasses import replace

import ipywidgets
import pytest
from typer.testing import CliRunner

import whymiss as wm
from tests.prefix.traffic import ids
from whymiss.cli import app
from whymiss.prefix.pages import sizing as page
from whymiss.render import widgets
from whymiss.report import Sliders, sanitized

CONFIG = {"num_hidden_layers": 32, "num_attention_heads": 8, "hidden_size": 1024}
"""512 blocks of 16 tokens to a GiB."""


def traffic():
    """Five documents in turn under one system prompt, and one very late repeat."""
    stray = [{"prompt_token_ids": ids("stray", 32) + ids(n, 4)} for n in range(2)]
    asked = [ids("system", 32) + ids(("document", n % 5), 160) + ids(n, 50) for n in range(40)]
    rows = [stray[0], *({"prompt_token_ids": prompt} for prompt in asked), stray[1]]
    return [row | {"timestamp": n, "lora_name": None} for n, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("server", "blocks", "replicas"),
    [
        (None, 30, 1),
        (None, None, 2),
        (wm.Server(), 30, 1),
        (wm.Server(offload_blocks=35), 30, 1),
        (wm.Server("full,sliding:32"), 40, 1),
    ],
)
def test_each_row_equals_a_replay_with_its_settings(server, blocks, replicas):
    rows = traffic()
    table = wm.replay(rows, 16, blocks, server=server, replicas=replicas).sizing()
    assert table.recommended.sum() == 1
    assert {"round_robin", "prefix", "conversation"} == set(table.routing)
    assert table.offload_blocks.any() == (server is None or len(server.groups) == 1)
    for row in table.itertuples():
        own = server
        if server or row.offload_blocks:
            serial = wm.Server(max_num_seqs=1, async_scheduling=False)
            own = replace(server or serial, offload_blocks=row.offload_blocks)
        routed = {"replicas": row.replicas, "routing": row.routing}
        assert wm.replay(rows, 16, row.num_blocks, server=own, **routed).hit_rate == row.hit_rate


@pytest.mark.parametrize("server", [None, wm.Server()])
def test_the_plans_pool_is_the_least_that_gives_95_percent_of_the_gain(server):
    rows = traffic()
    replay = wm.replay(rows, 16, 30, server=server)
    [knee] = replay.sizing().query("recommended").num_blocks
    assert replay.plan().fix[0] == f"grow the pool to {knee} blocks"
    less, enough, most = (wm.replay(rows, 16, n, server=server) for n in (knee - 2, knee, None))
    target = replay.hit_rate + 0.95 * (most.hit_rate - replay.hit_rate)
    assert less.hit_rate < target <= enough.hit_rate < most.hit_rate


def test_a_server_that_offloads_is_told_to_grow_its_cpu_tier():
    replay = wm.replay(traffic(), 16, 30, server=wm.Server(offload_blocks=35))
    [best] = replay.sizing(CONFIG).query("recommended").itertuples()
    assert (best.num_blocks, best.cpu_gib) == (30, best.offload_blocks / 512)
    assert replay.plan().fix[0] == f"grow the CPU tier to {best.offload_blocks} blocks"
    [evicted] = [found for found in replay.findings if found.cause == "evicted"]
    assert (evicted.subject, evicted.after) == ("offload_blocks", best.offload_blocks)


def advice(replay, model=None):
    return " ".join(replay._analysis.sizing(model).advice())


def test_a_pool_that_is_too_large_gives_way_to_one_that_hits_as_much():
    replay = wm.replay(traffic(), 16, 900)
    [best] = replay.sizing().query("recommended").itertuples()
    assert best.num_blocks < 300 and best.hit_rate == replay.hit_rate
    assert "Less would do" in advice(replay)


def test_a_pool_that_rejects_requests_is_told_so():
    said = advice(wm.replay([{"prompt_token_ids": ids(n, 300)} for n in range(3)], 16, 10))
    assert "too small for the longest request" in said and "override 20)" in said


def test_a_pool_under_the_models_length_comes_with_the_length_that_it_can_hold():
    replay = wm.replay(traffic(), 16)
    [blocks] = replay.sizing().query("recommended").num_blocks
    limit = f"--max-model-len of at most {(blocks - 1) * 16:,}."
    assert limit in advice(replay, CONFIG | {"max_position_embeddings": 131_072})
    assert "--max-model-len" not in advice(replay, CONFIG | {"max_position_embeddings": 512})
    assert "--max-model-len" not in advice(wm.replay(traffic(), 16, 30))


def test_a_plan_grows_the_memory_once():
    assert wm.replay(traffic(), 16, 30).plan().fix.str.startswith("grow").sum() == 1


def test_routing_comes_before_memory_where_it_gains_more():
    assert "routed by prefix" in advice(wm.replay(traffic(), 16, 70, replicas=4)).split(". ")[0]


def test_the_servers_model_gives_gib_and_is_saved(tmp_path):
    replay = wm.replay(traffic(), 16, 30, server={"model": CONFIG})
    with pytest.warns(UserWarning, match="holds prompts"):
        reopened = wm.load(replay.save(tmp_path / "replay.json"))
    assert replay.sizing(CONFIG).equals(replay.sizing())
    assert replay.sizing(CONFIG).equals(reopened.sizing())


def test_a_tier_that_a_log_gives_in_gib_is_sized_by_the_model():
    log = (
        "INFO 08-05 12:00:00 [api_utils.py:273] non-default args: "
        "{'block_size': 16, 'kv_offloading_size': 0.0625}\n"
        "INFO 08-05 12:00:09 [kv_cache_utils.py:2235] GPU KV cache size: 480 tokens\n"
    )
    unsized = wm.replay(traffic(), server=log)
    stated = wm.replay(traffic(), 16, 30, server=wm.Server(offload_blocks=32))
    assert unsized.sizing(CONFIG).equals(stated.sizing(CONFIG))
    assert advice(unsized).startswith("Sizing this server needs its model")


def test_a_row_with_the_logs_own_replicas_can_be_replayed():
    rows = [row | {"replica": f"pod {n % 3}"} for n, row in enumerate(traffic())]
    [best] = wm.replay(rows, 16, 30).sizing().query("recommended").itertuples()
    again = wm.replay(rows, 16, best.num_blocks, replicas=best.replicas, routing=best.routing)
    assert (best.routing, again.hit_rate) == ("logged", best.hit_rate)
    with pytest.raises(wm.WhymissError, match="names its replicas"):
        wm.replay(traffic(), routing="logged")


def test_an_adapter_that_pushes_out_another_is_named_though_its_victim_evicts_too():
    rows = []
    for n in range(30):
        rows.append({"prompt_token_ids": ids(n % 3, 640) + ids(("q", n), 5), "adapter": "victim"})
        rows.append({"prompt_token_ids": ids(("own", n), 900), "adapter": "hog"})
    [evicted] = [one for one in wm.replay(rows, 64, 60).findings if one.cause == "evicted"]
    assert "Requests for the adapter hog" in evicted.summary


def test_routing_by_prefix_keeps_a_document_on_one_replica_and_spreads_the_load():
    rates = {}
    for routing in ("round_robin", "prefix"):
        replay = wm.replay(traffic(), 16, 50, replicas=2, routing=routing)
        rates[routing] = replay.hit_rate
    assert rates["prefix"] > 2 * rates["round_robin"]
    same = [{"prompt_token_ids": ids("system", 160) + ids(n, 20)} for n in range(80)]
    served = wm.replay(same, 16, replicas=4, routing="prefix").requests.replica
    assert served.value_counts(normalize=True).max() < 0.35


def test_the_command_gives_gib_and_flags(tmp_path):
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, traffic())))
    (config := tmp_path / "config.json").write_text(json.dumps(CONFIG))
    options = ["--block-size", "16", "--num-blocks", "30", "--sizing", "--model", str(config)]
    command = ["replay", str(log), *options]
    rows = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)["sizing"]
    [best] = [row for row in rows if row["recommended"]]
    said = " ".join(CliRunner().invoke(app, command).stdout.split())
    assert f"GiB (--num-gpu-blocks-override {best['num_blocks']})" in said
    assert "--kv-offloading-size 0." in said


def test_sliders_rest_only_on_measured_points():
    sizing = wm.replay(traffic(), 16, 30)._analysis.sizing()
    [part] = [one for one in sanitized(page.sections(sizing)) if isinstance(one, Sliders)]
    [box] = widgets.body([part]).children
    sliders = [one for one in box.children if isinstance(one, ipywidgets.SelectionSlider)]
    for slider in sliders:
        for position in range(len(slider.options)):
            slider.value = position
            assert slider.value == position
            point = part.points.index([one.value for one in sliders])
            assert f"{sizing.hit_rate(sizing.points[point]):.1%}" in box.children[-1].value


@pytest.mark.parametrize("server", [None, wm.Server("full,recurrent")])
def test_the_chart_draws_the_measured_rates(server):
    replay = wm.replay(traffic(), 16, server=server)
    drawn = replay.plot("sizing", model=CONFIG).axes[0].lines[0]
    alone = replay.sizing(CONFIG).query("replicas == 1 and offload_blocks == 0")
    assert drawn.get_xydata().tolist() == alone[["gpu_gib", "hit_rate"]].to_numpy().tolist()
