"""Small logs in the shapes that people have, each with one known answer."""

import pytest

import whymiss as wm
from tests.paths import FIXTURES
from tests.prefix.injected.logs import faults_in

pytestmark = pytest.mark.slow

FIELD = FIXTURES / "prefix" / "field"


@pytest.fixture
def run(smol):
    def replay(number, twin="", block_size=16):
        [path] = [one for one in FIELD.glob(f"{number}-*") if (".fixed" in one.name) == bool(twin)]
        return wm.replay(path, block_size, tokenizer=smol, chat_template=FIELD / "template.jinja")

    return replay


@pytest.mark.parametrize(
    ("number", "cause", "words", "percent", "mended"),
    [
        ("01b", "reordered", "passages recur in varying order", 37, 65),
        ("02", "edited", "a question stands before a document", 11, 86),
        ("03", "edited", "tool_3 was added at turn 4 (request 3), tool_4 was added", 58, 86),
        ("04", "history_rewritten", "a window of 4 turns slides", 30, 78),
        ("05", "edited", "swaps its conversation's system prompt and drops the tools", 71, 87),
        ("06", "volatile_text", "a clock time changes", 0, 86),
        ("07", "edited", "Recalled notes:", 10, 74),
    ],
)
def test_a_fault_is_named_and_the_plan_mends_it(run, number, cause, words, percent, mended):
    replay, twin = run(number), run(number, "fixed")
    [finding] = faults_in(replay)
    assert finding.cause == cause
    assert words in finding.summary
    assert [round(100 * one.hit_rate) for one in (replay, twin)] == [percent, mended]
    assert replay.plan().gain.sum() >= 0.99 * (twin.hit_rate - replay.hit_rate)


def test_a_fault_that_hides_another_says_so(run):
    assert 'the plan goes on with "sort keys and tools"' in faults_in(run("06"))[0].advice


@pytest.mark.parametrize(
    ("number", "cause", "where", "reported"),
    [
        ("08", "expired", "36", 60),
        ("09", "concurrent", "1234567", 0),
        ("14", "uncached", "12345", 0),
    ],
)
def test_the_servers_own_figures_lead(run, number, cause, where, reported):
    replay = run(number)
    assert [(one.cause, one.where) for one in faults_in(replay)] == [(cause, tuple(where))]
    assert round(100 * replay.observed_hit_rate) == reported
    assert repr(replay).startswith(f"The server reported {replay.observed_hit_rate:.1%}")
    assert replay.hit_rate > 0.8


@pytest.mark.parametrize(
    ("number", "twin", "percent"),
    [
        ("01b", "fixed", 65),
        ("10", "", 62),
        ("11", "", 86),
        ("13", "", 71),
        ("16a", "", 55),
        ("16b", "", 52),
        ("16c", "", 70),
        ("16d", "", 55),
        ("21", "", 0),
    ],
)
def test_healthy_traffic_has_no_fault_and_no_fix(run, number, twin, percent):
    replay = run(number, twin)
    assert (faults_in(replay), len(replay.plan())) == ([], 0)
    assert round(100 * replay.hit_rate) == percent


def test_each_base_model_has_its_own_cache(run):
    assert "for each of 3 base models" in " ".join(repr(run("10")).split())


def test_logged_replicas_are_honoured(run):
    replay = run("12")
    assert [one.cause for one in faults_in(replay)] == ["other_replica"]
    assert (round(100 * replay.hit_rate), replay.requests.replica.nunique()) == (18, 4)


def test_a_break_is_found_in_hashes(run):
    [finding] = faults_in(run("15", block_size=None))
    assert "request 5 leaves its conversation's history at block 10" in finding.summary


def test_a_servers_log_gives_its_release_and_block_size(run):
    assert round(100 * run("17", block_size=None).hit_rate, 1) == 54.5
