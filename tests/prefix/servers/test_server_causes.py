"""Causes, fixes and the tree on top of a server."""

import pytest

import whymiss as wm
from tests.prefix.servers.workloads import random_case
from tests.prefix.traffic import alarms, conversations, ids, replayed, text

HYBRIDS = pytest.mark.parametrize("kind", ["sliding:32", "recurrent"])


def questions(count, document="document"):
    shared = ids(document, 160)
    return [
        {"id": f"{document}{number}", "prompt_token_ids": shared + ids((document, number), 70)}
        for number in range(count)
    ]


def finding(replay, cause):
    [found] = [found for found in replay.findings if found.cause == cause]
    return found


@HYBRIDS
def test_a_shared_document_misses_twice(kind):
    replay = wm.replay(questions(3), 16, server=wm.Server(["full", kind], max_num_seqs=8))
    assert replay.requests.cached_tokens.tolist() == [0, 0, 160]
    found = finding(replay, "no_checkpoint")
    assert (found.subject, found.cost, found.where) == (kind, 160, ("document1",))
    assert "matched 160 tokens" in found.summary
    assert "inside the prompt of document0" in found.summary
    assert replay.edited(replay.plan()).requests.cached_tokens.tolist() == [0, 160, 160]
    assert "prefix_cache_retention_interval" in replay.plan().fix[0]


def test_a_short_document_is_resumed_with_the_shortest_step_that_the_server_allows():
    replay = wm.replay(questions(3), 16, server=wm.Server(["full", "recurrent"], max_num_seqs=128))
    assert replay.plan().fix[0].endswith("max_num_batched_tokens to 128")
    assert replay.edited(replay.plan()).requests.cached_tokens[1] == 128


@HYBRIDS
def test_the_tree_knows_where_a_model_can_resume(kind):
    replay = wm.replay(questions(2), 16, server=wm.Server(["full", kind]))
    assert [list(one.resumes) for one in replay.tree()._analysis.outline.branches] == [
        [10],
        [14],
        [14],
    ]


def test_a_window_is_not_kept_in_a_reply_but_a_state_is():
    prompt, reply = ids("prompt", 70), ids("reply", 100)
    rows = [
        {"prompt_token_ids": prompt, "output_token_ids": reply},
        {"prompt_token_ids": prompt + reply + ids("next", 20)},
    ]
    both = wm.replay(rows, 16, server=wm.Server(["full", "recurrent", "sliding:32"]))
    found = finding(both, "no_checkpoint")
    assert (found.subject, found.before, found.after) == ("sliding:32", 64, 160)
    assert "was token 64. The match ends inside the reply of 0" in found.summary
    assert alarms(wm.replay(rows, 16, server=wm.Server(["full", "recurrent"]))) == []


@HYBRIDS
def test_a_checkpoint_that_was_pushed_out_is_evicted(kind):
    [first], [other] = questions(1), questions(1, "other")
    rows, server = [first, other, first | {"id": "again"}], wm.Server(["full", kind])
    small = wm.replay(rows, 16, 32, server=server)
    assert alarms(small) == [("evicted", "num_blocks")]
    assert "pushed out by other0" in finding(small, "evicted").summary
    assert alarms(wm.replay(rows, 16, finding(small, "evicted").after, server=server)) == []


def test_a_turn_sent_before_its_reply_has_ended_is_concurrent():
    prompt, reply = ids("prompt", 64), ids("reply", 97)
    first = {"id": "first", "timestamp": 0, "prompt_token_ids": prompt, "output_token_ids": reply}
    second = {"id": "second", "prompt_token_ids": prompt + reply}
    early = wm.replay([first, second | {"timestamp": 0}], 16, server=wm.Server())
    found = finding(early, "concurrent")
    assert (found.subject, found.cost, found.where) == ("first", 96, ("second",))
    assert alarms(wm.replay([first, second | {"timestamp": 5}], 16, server=wm.Server())) == []


def test_only_a_serial_replay_in_a_full_pool_warns_of_overlap():
    def warns(rows, num_blocks, server):
        notes = wm.replay(rows, 16, num_blocks, server=server).notes
        return any("Overlapping requests" in note for note in notes)

    rows = questions(1) + questions(1, "other")
    timed = [row | {"timestamp": number} for number, row in enumerate(rows)]
    assert warns(timed, 20, None)
    assert warns(rows, 20, wm.Server())
    assert not warns(timed, 20, wm.Server())
    assert not warns(rows, 200, None)


def test_a_server_that_falls_behind_says_so():
    rows = [row | {"timestamp": 0} for row in questions(3)]
    replay = wm.replay(rows, 16, server=wm.Server(max_num_seqs=1, step_seconds=40, token_seconds=0))
    assert any("the median request waits 80 s" in note for note in replay.notes)


@pytest.mark.filterwarnings("ignore:.*holds prompts")
def test_edits_sizes_and_saved_files_keep_the_server(tmp_path):
    rows = conversations(2, 3, lambda *turn: f"It is 10:{turn[1]}{turn[0]}. {text('rules', 120)}")
    rows = [row | {"timestamp": number / 10} for number, row in enumerate(rows)]
    server = wm.Server(["full", "sliding:32"])
    replay = replayed(rows, num_blocks=90, server=server)
    assert replay.edited(lambda body: body).requests.equals(replay.requests)
    assert replay.edited(replay.plan()).hit_rate == replay.plan().hit_rate.iloc[-1]
    assert "preemptions" in replay.edited(replay.plan()).requests
    assert replay.capacity().hit_rate.iloc[-1] == replayed(rows, server=server).hit_rate
    opened = wm.load(replay.save(tmp_path / "replay.json"))
    assert opened.requests.equals(replay.requests)
    assert opened.findings == replay.findings


def test_a_block_holds_one_group_of_layers():
    config = {"num_hidden_layers": 4, "num_attention_heads": 2, "hidden_size": 64}
    table = wm.replay(questions(2), 16, server=wm.Server("full,sliding:32")).capacity(config)
    assert (table.gib * 2**30 / table.num_blocks == 16 * 2 * (2 * 64 * 2)).all()


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 20))]
)
def test_every_missed_token_has_one_cause(seed):
    assert_is_consistent(seed)


def assert_is_consistent(seed):
    rows, arguments = random_case(seed)
    if seed % 3 == 0:
        rows.insert(len(rows) // 2, {"op": "reset"})
    replay = wm.replay(rows, replicas=1 + seed % 2, server=wm.Server(**arguments))
    table, simulation = replay.requests.set_index("id"), replay._analysis.simulation
    missed = table.prompt_tokens - table.cached_tokens
    assert replay.misses.groupby("id").tokens.sum().to_dict() == missed.to_dict()
    assert sum(found.cost for found in replay.findings) == missed.sum()
    boundaries = replay.misses[replay.misses.cause == "block_boundary"]
    assert (boundaries.tokens <= arguments["block_size"]).all()
    for found in replay.findings:
        if found.cause == "evicted":
            grown, unbounded = (simulation.rerun(num_blocks=n) for n in (found.after, None))
            gain = unbounded.hit_rate - replay.hit_rate
            assert grown.hit_rate >= min(replay.hit_rate + 0.95 * gain, unbounded.hit_rate)
    assert replay.tree().table.blocks.min() > 0
    moments = [moment for timeline in simulation.timelines() for moment in timeline]
    assert sum(moment.preemptions for moment in moments) == table.preemptions.sum()
    assert max(moment.blocks_in_use for moment in moments) < arguments["num_blocks"]
    assert {timeline[-1].blocks_in_use for timeline in simulation.timelines()} == {0}
