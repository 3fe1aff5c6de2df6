"""What is shown of a server: its timeline and its resume points."""

import pytest

import whymiss as wm
from tests.prefix.traffic import ids
from whymiss.prefix.pages import tree as blocks
from whymiss.render.tree import picture
from whymiss.render.tree.scene import Scene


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
    table, requests = replay._analysis.timeline, replay.requests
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
    scene = Scene(blocks.section(replay.tree()._analysis))
    marks = [x for line in picture.draw(scene).axes[0].lines for x in line.get_xdata()]
    assert sorted(map(round, marks)) == points
    assert ("◆" in repr(scene.legend(scene.colourings[0]))) == bool(points)
