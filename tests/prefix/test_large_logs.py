"""What keeps a large log small: shared tokens, and a bound on the tree that is shown."""

import numpy as np
import pandas as pd
import pytest

import whymiss as wm
from tests.prefix.traffic import alarms, conversations, ids, replayed, text
from whymiss.prefix.pages import tree as blocks
from whymiss.prefix.requests import sharing
from whymiss.render.tree import excerpt
from whymiss.render.tree.scene import Scene


def test_turns_share_their_tokens_and_nothing_else_changes(monkeypatch, tmp_path):
    def system(number, turn):
        return f"It is 10:{turn:02}. " * (number == 0) + text("system", 200)

    rows = list(conversations(5, 6, system))
    plain = replayed(rows, num_blocks=150)
    monkeypatch.setattr(sharing, "UNSHARED_BYTES", 0)
    shared = replayed(rows, num_blocks=150)
    requests = shared._analysis.simulation.log.requests
    assert len({id(sharing.backing_bytes(request.tokens)) for request in requests}) == 6 + 4
    for request, own in zip(requests, plain._analysis.simulation.log.requests, strict=True):
        assert request.ids().tolist() == own.ids().tolist()
    for replay in (shared, wm.load(shared.save(tmp_path / "shared.json"))):
        assert replay.findings == plain.findings
        pd.testing.assert_frame_equal(replay.misses, plain.misses)
        pd.testing.assert_frame_equal(replay.what_if(), plain.what_if())
        pd.testing.assert_frame_equal(replay.plan(), plain.plan())
    logs = (one.save(tmp_path / "log.jsonl", as_log=True).read_text() for one in (shared, plain))
    assert next(logs) == next(logs)
    assert shared.to_html(tmp_path / "shared.html").exists()


@pytest.mark.parametrize("length", [3, 440, 1500])
def test_turns_are_found_wherever_the_last_one_ended(monkeypatch, length):
    monkeypatch.setattr(sharing, "UNSHARED_BYTES", 0)
    requests = replayed(
        conversations(3, 12, text("system", length))
    )._analysis.simulation.log.requests
    assert len({id(sharing.backing_bytes(request.tokens)) for request in requests}) == 3


def test_a_small_log_keeps_its_own_tokens():
    replay = replayed(conversations(2, 3, text("system", 100)))
    assert {type(request.tokens) for request in replay._analysis.simulation.log.requests} == {bytes}


@pytest.fixture
def crowded(monkeypatch):
    """A branch for each of 300 requests. One is much reused, and one request has an adapter."""
    for name, most in {"MOST_BRANCHES": 60, "MOST_STEPS": 25, "MOST_CHANGES": 400}.items():
        monkeypatch.setattr(excerpt, name, most)
    numbers = [*range(300), *[299] * 5]
    rows = [{"prompt_token_ids": ids("root", 8) + ids(n, 9)} for n in numbers]
    rows[211]["lora_name"] = "rare"
    return wm.replay(rows, 4, 40).tree()


def cached_end(branch, step):
    return next((end for at, end in reversed(branch.history) if at <= step), None)


def test_a_large_tree_keeps_what_matters_and_says_what_it_left_out(crowded):
    scene = Scene(blocks.section(crowded._analysis, examples=[77]))
    assert len(scene.branches) == 60
    assert {"77", "211"} <= {step.id for step in scene.steps}
    assert sorted(branch.hits for branch in scene.branches)[-2] == 5
    said = scene.guide(stepping=True).text
    assert "only 60 of its 301 runs" in said
    assert "25 of the 305 requests" in said


@pytest.mark.parametrize("most_changes", [400, 90])
def test_what_a_large_tree_keeps_is_true(crowded, monkeypatch, most_changes):
    monkeypatch.setattr(excerpt, "MOST_CHANGES", most_changes)
    scene, whole = Scene(blocks.section(crowded._analysis)), crowded._analysis.outline
    numbers = scene.branch_numbers
    assert sum(len(branch.history) for branch in scene.branches) <= most_changes
    for at, step in enumerate(scene.steps):
        index = scene.request_numbers[at]
        assert (step.id, numbers[step.branch]) == (str(index), whole.steps[index].branch)
        for branch, number in zip(scene.branches, numbers, strict=True):
            assert cached_end(branch, at) == cached_end(whole.branches[number], index)
    for at, branch in enumerate(scene.branches):
        original = whole.branches[numbers[at]]
        assert branch.cached_end == original.cached_end
        assert (None if branch.parent is None else numbers[branch.parent]) == original.parent


def test_any_request_can_be_drawn_alone(crowded):
    whole = Scene(blocks.section(crowded._analysis))
    index = min(set(range(305)) - set(whole.request_numbers))
    narrow = Scene(whole.tree, whole, [index])
    assert [step.id for step in narrow.steps] == [str(index)]
    assert [(branch.start, branch.end) for branch in narrow.branches] == [(0, 2), (2, 4)]


def test_a_real_repeat_is_found_among_chance_ones():
    first, other = np.random.default_rng(0).integers(4, size=(2, 6000)).tolist()
    rows = [
        {"prompt_token_ids": prompt} for prompt in (first, other[:50] + first[100:], other[60:])
    ]
    replay = wm.replay(rows, 16)
    assert len(alarms(replay)) == 1
    assert replay.misses.groupby("id").tokens.max()["1"] >= 5900
