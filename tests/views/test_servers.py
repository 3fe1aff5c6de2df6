"""What is shown of a server: its timeline, its resume points and its options."""

import ipywidgets
import pytest

import whymiss as wm
from tests.paths import SAMPLES
from tests.prefix.traffic import ids
from tests.views.widgets import find, markup
from whymiss.app import prefix_tab
from whymiss.views.pages import blocks
from whymiss.views.tree import picture
from whymiss.views.tree.scene import Scene


def questions(count, reply=0):
    return [
        {
            "prompt_token_ids": ids("document", 64) + ids(number, 40),
            "output_token_ids": ids(("reply", number), reply),
            "timestamp": 1_700_000_000 + number / 10,
        }
        for number in range(count)
    ]


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_timeline_adds_up_to_the_requests(replicas):
    server = wm.Server(["full", "sliding:32"], block_size=16, num_blocks=40)
    replay = wm.replay(questions(12, reply=200), replicas=replicas, server=server)
    table, requests = replay._timeline, replay.requests
    assert table.hit_tokens.sum() == requests.cached_tokens.sum()
    assert (table.hit_tokens + table.missed_tokens).sum() == requests.prompt_tokens.sum()
    assert table.preemptions.sum() == requests.preemptions.sum() > 0
    assert 0 < table.blocks_in_use.min() <= table.blocks_in_use.max() == 39
    assert replay.plot("timeline").axes[-1].get_xlabel().startswith("Modelled time")


def test_there_is_no_timeline_without_a_server():
    with pytest.raises(wm.WhymissError, match="server="):
        wm.replay(questions(2)).plot("timeline")


@pytest.mark.parametrize(("groups", "points"), [("full", []), ("full,recurrent", [4, 6, 6])])
def test_the_still_tree_marks_where_a_hybrid_model_can_resume(groups, points):
    replay = wm.replay(questions(2), 16, server=wm.Server(groups))
    scene = Scene(blocks.section(replay.tree()))
    marks = [x for line in picture.draw(scene).axes[0].lines for x in line.get_xdata()]
    assert sorted(map(round, marks)) == points
    assert ("◆" in repr(scene.legend(stepping=False))) == bool(points)


@pytest.mark.slow
def test_the_workbench_replays_on_a_server():
    tab = prefix_tab.tab()
    boxes = {box.description: box for box in find(tab, ipywidgets.Text)}
    boxes["Request log"].value = str(SAMPLES / "multi-lora.jsonl")
    boxes["Start-up log or metrics"].value = str(SAMPLES / "vllm" / "metrics.txt")
    boxes["Groups"].value = "full, recurrent"
    (button,) = (one for one in find(tab, ipywidgets.Button) if one.description == "Replay")
    button.click()
    assert "Read from the metrics page" in markup(tab)
    assert "Given: groups" in markup(tab)
    boxes["Retention interval"].value = "often"
    assert "must be a number of tokens" in markup(tab)
