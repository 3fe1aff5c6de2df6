import re
from contextlib import suppress

import pytest
from hypothesis import given

import whymiss as wm
from tests.mutation import mutations
from tests.paths import FIXTURES

TEXT = (FIXTURES / "traces" / "recompiles.txt").read_text()
BARE = re.sub(r"(?m)^.*\[__recompiles\] ", "", TEXT)
EXPECTED = {
    ("dtype", "x"): ("0/1",),
    ("value", "mode"): ("0/2",),
    ("value", "extra"): ("0/3",),
    ("global_state", "grad_mode"): ("0/4",),
    ("shape", "x"): ("0/5",),
    ("value", "SCALE"): ("0/6",),
}


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        (FIXTURES / "traces" / "recompiles_verbose.txt").read_text(),
        BARE,
        re.sub(" +", " ", BARE),
        TEXT.replace("- ", "\u2013 ").replace("'", "\u2019").replace(" ", "\xa0"),
        re.sub(r"(?m)^(?=V)", "trainer-1  | [rank3]:", TEXT),
        re.sub(r"(?m)^(V.*?\])", "\x1b[32m\\1\x1b[0m", TEXT),
        "epoch 1\n- a list item\n" + TEXT.replace("\nV", "\nloss 0.3\nV", 2),
    ],
    ids=[
        "plain",
        "verbose",
        "bare",
        "squeezed",
        "restyled",
        "prefixed",
        "coloured",
        "among other output",
    ],
)
def test_each_recompile_gets_its_own_cause(text):
    assert {(one.cause, one.subject): one.where for one in wm.load(text).findings} == EXPECTED


def test_a_later_failure_reveals_the_new_value():
    (found,) = (one for one in wm.load(TEXT).findings if one.subject == "mode")
    assert (found.before, found.after) == ("pos", "neg")
    assert 'if mode == "neg"' in found.evidence["source line"]


def test_no_time_is_made_up():
    run = wm.load(TEXT)
    assert run.compiles.seconds.isna().all()
    assert {found.cost for found in run.findings} == {0}


def test_an_early_release_with_no_ids_and_the_old_names():
    prefix = "[2024-01-05 10:00:00,123] [0/1] torch._dynamo.guards.__recompiles: [DEBUG] "
    lines = [
        "Recompiling function step in /srv/train.py:7",
        "    triggered by the following guard failure(s):",
        "    - tensor 'L['ids']' size mismatch at index 1. expected 40, actual 70",
    ]
    (found,) = wm.load("".join(f"{prefix}{line}\n" for line in lines)).findings
    assert (found.cause, found.subject, found.before, found.after) == ("shape", "ids", 40, 70)
    assert "Make dim 1 of ids dynamic" in found.advice


def test_changes_in_two_dimensions_are_described_apart():
    (found,) = wm.load(
        "Recompiling function f in a.py:1\n"
        " - 0/0: tensor 'x' size mismatch at index 0. expected 2, actual 3\n"
        "Recompiling function f in a.py:1\n"
        " - 0/1: tensor 'x' size mismatch at index 1. expected 4, actual 5\n"
    ).findings
    described = re.findall(r"im (\d) of the shape of x changed from (\d) to (\d)", found.summary)
    assert described == [("0", "2", "3"), ("1", "4", "5")]


def test_the_limit_warning_alone():
    (found,) = wm.load(
        "torch._dynamo hit config.cache_size_limit (8)\n"
        "   function: 'forward' (/srv/model.py:23)\n"
        "   last reason: 0/7: L['self'].pos == 7   # y = x + self.pos  # model.py:24 in forward\n"
    ).findings
    assert (found.cause, found.subject) == ("recompile_limit", "forward")
    assert "self.pos" in found.summary


def test_a_guard_that_we_cannot_read_is_unknown():
    (found,) = wm.load("Recompiling function f in a.py:1\n - 0/0: ___novel_check(7)\n").findings
    assert found.cause == "unknown"
    assert found.evidence["failed guard"] == "___novel_check(7)"


@given(mutations(BARE.encode()))
def test_mutated_logs_give_a_result_or_a_clear_error(data):
    with suppress(wm.WhymissError):
        run = wm.load(data.decode(errors="replace") + "\n.\n.")
        assert repr(run)
        assert {place for found in run.findings for place in found.where} <= set(run.compiles.id)


def test_a_recompile_whose_guard_was_cut_off_is_counted():
    assert "Left out 1 recompile" in repr(wm.load(TEXT + "\nRecompiling function g in a.py:1\n"))
