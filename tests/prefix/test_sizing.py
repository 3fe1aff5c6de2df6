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


def test_a_pool_that_is_large_enough_is_left_as_it_is():
    assert wm.replay(traffic(), 16, 900).sizing().query("recommended").num_blocks.item() == 900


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
