"""What holds for `new` and for every fix, on logs with one fault, or two, or three."""

import random
from functools import cache
from itertools import combinations

import pytest

import whymiss as wm
from tests.prefix.injected import logs
from tests.prefix.traffic import alarms, chat, conversations, replayed, text


def mixes(size, count):
    every = [
        faults
        for faults in combinations(logs.CLIENT_FAULTS, size)
        if all(logs.can_combine(*pair) for pair in combinations(faults, 2))
    ]
    return random.Random(size).sample(every, count)


ALONE = [(fault,) for fault in logs.CLIENT_FAULTS]
MIXES = [*mixes(2, 8), *mixes(3, 4), ("clock", "shuffled keys"), ("clock", "shuffled results")]
every_log = pytest.mark.parametrize("faults", ALONE + MIXES, ids=" and ".join)


@cache
def tried(faults):
    """A replay, and the replay of each fix that it offers and of its plan."""
    replay = logs.replayed(8, faults)
    offers = [[fix] for fix in replay.what_if().fix] + [list(replay.plan().fix)]
    return replay, [replay.edited(list(fixes)) for fixes in dict.fromkeys(map(tuple, offers))]


def new_tokens(replay):
    return replay.misses.tokens[replay.misses.cause == "new"].sum()


@every_log
def test_tokens_called_new_are_still_missed_after_every_fix(faults):
    replay, fixed = tried(faults)
    for each in fixed:
        assert new_tokens(replay) <= each.misses.tokens.sum()


@every_log
def test_every_fix_that_is_offered_saves_what_it_says(faults):
    replay, fixed = tried(faults)
    saved = [replay.misses.tokens.sum() - each.misses.tokens.sum() for each in fixed]
    alone, plan = replay.what_if(), replay.plan()
    assert list(alone.saved_tokens) == saved[: len(alone)]
    assert plan.saved_tokens.sum() in saved
    assert min(*alone.saved_tokens, *plan.saved_tokens) > 0


@pytest.mark.parametrize("faults", ALONE, ids=" and ".join)
def test_one_fault_takes_one_fix_which_adds_no_other(faults):
    replay, fixed = tried(faults)
    [finding], [step] = logs.faults_in(replay), replay.plan().itertuples()
    assert step.cause == finding.cause and finding.advice
    # A window that is cut seldom is still cut.
    rest = [("history_rewritten", finding.subject)] * (faults == ("window",))
    assert [alarms(each) for each in fixed] == [rest] * len(fixed)


@pytest.mark.parametrize("faults", MIXES, ids=" and ".join)
def test_only_injected_causes_remain_after_a_fix(faults):
    put_in = {logs.FAULTS[fault][0] for fault in faults}
    for each in tried(faults)[1]:
        assert {cause for cause, _ in alarms(each)} <= put_in


def test_a_client_that_sorts_what_the_model_wrote_is_not_told_to_sort():
    [finding] = logs.faults_in(tried(("sorted arguments",))[0])
    assert finding.advice.startswith("Keep history as it was sent and generated")


def test_history_is_kept_as_ids_only_after_the_fixes_that_need_text():
    template = logs.TEMPLATE.replace("m.content or ''", "m.content.split('</think>')[-1]")
    rows = conversations(
        3,
        5,
        lambda number, _: f"Session {number}3f9a1c.\n{text(0, 90)}",
        reply=lambda *turn: f"<think>Well.</think>{text(turn, 300)}",
    )
    replay = replayed(rows, chat_template=template)
    assert list(replay.plan().fix) == list(replay.what_if().fix)[::-1]
    assert alarms(replay.edited(replay.plan())) == []


def test_a_shuffle_with_nothing_after_it_is_not_new():
    names = [f"name_{n}" for n in range(30)]
    systems = (f"{text(0, 90)}\n{', '.join(random.Random(n).sample(names, 30))}" for n in range(9))
    replay = replayed(chat(system, text(n + 1, 9)) for n, system in enumerate(systems))
    assert alarms(replay) == [("reordered", "messages[0].content")]
    assert new_tokens(replay) <= replay.edited(replay.plan()).misses.tokens.sum()


def test_history_after_different_retrieved_passages_is_not_new():
    def system(number, turn):
        picked = sorted(random.Random(f"{number} {turn}").sample(range(9), 4))
        listed = (f"[{at + 1}] {text(('passage', n), 40)}" for at, n in enumerate(picked))
        return "\n\n".join([text(0, 50), *listed])

    replay = replayed(conversations(3, 8, system))
    said = wm.replay(list(conversations(3, 8, text(0, 50))), 16, tokenizer="words")
    assert new_tokens(replay) <= new_tokens(said) + 24 * 4 * 45
