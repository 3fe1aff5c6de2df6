"""A few logs of each kind from the benchmark, and what must hold for every fix of them."""

from collections import Counter

import pytest

import whymiss as wm
from tests.prefix.injected import logs
from whymiss.prefix.causes.passages import WORD
from whymiss.prefix.requests.chat import text_of

PAIRS = [
    ("clock", "shuffled keys"),
    ("clock", "recalled notes"),
    ("clock", "later system"),
    ("clock", "question first"),
    ("shuffled tools", "window"),
    ("session id", "passages"),
    ("added tool", "swapped system"),
]
CASES = [(), *((fault,) for fault in logs.FAULTS), *PAIRS]
ONLY_MOVE_TEXT = ("move", "sort", "put")


@pytest.mark.parametrize("faults", CASES, ids=lambda faults: " and ".join(faults) or "healthy")
def test_each_fault_is_named_and_nothing_else_is(faults):
    for seed in range(2 if faults else 8):
        assert logs.score(logs.replayed(seed, faults), faults) == ([], [])


@pytest.mark.parametrize(
    "faults", [(fault,) for fault in logs.CLIENT_FAULTS] + PAIRS, ids=" and ".join
)
def test_each_forecast_is_the_replay_of_the_log_that_it_writes(faults, tmp_path):
    replay = logs.replayed(3, faults)
    alone, plan = replay.what_if(), replay.plan()
    forecasts = [([row.fix], row.hit_rate) for row in alone.itertuples()]
    forecasts += [(plan.fix[: at + 1], plan.hit_rate[at]) for at in range(1, len(plan))]
    assert forecasts
    for fixes, hit_rate in forecasts:
        path = replay.edited(fixes).save(tmp_path / "fixed.jsonl", as_log=True)
        assert wm.replay(path, 16, chat_template=logs.TEMPLATE).hit_rate == hit_rate


def words_of(request):
    texts = [*map(text_of, request.chat.messages), str(request.chat.tools)]
    # A comma or a brace stays in its place when the keys around it move.
    return Counter(WORD.findall(" ".join(texts).translate(dict.fromkeys(b"{}[],", " "))))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "fault",
    [
        "clock",
        "session id",
        "shuffled tools",
        "shuffled keys",
        "passages",
        "question first",
        "recalled notes",
    ],
)
def test_a_fix_that_moves_text_keeps_every_word_of_each_request(fault, seed):
    replay = logs.replayed(seed, [fault])
    best = replay.what_if().iloc[0]
    assert best.fix.startswith(ONLY_MOVE_TEXT)
    before, after = (
        one._analysis.simulation.log.requests for one in (replay, replay.edited(best.fix))
    )
    assert [one.chat for one in before] != [one.chat for one in after]
    sent = set()
    for old, new in zip(map(words_of, before), map(words_of, after), strict=True):
        # A later turn keeps what was moved into its history.
        sent |= old.keys()
        assert old <= new and new.keys() <= sent
    assert words_of(before[0]) == words_of(after[0])


@pytest.mark.parametrize("fault", logs.CLIENT_FAULTS)
def test_following_the_plan_ends_the_fault(fault):
    replay = logs.replayed(4, [fault])
    mended = replay.edited(replay.plan())
    assert mended.hit_rate > replay.hit_rate
    assert not any(logs.names(finding, fault) for finding in mended.findings)
