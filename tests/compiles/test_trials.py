"""Judging trials, merging ranks and naming a script: all that needs no torch."""

import json

import pytest
import typer

import whymiss as wm
from tests.rendering import as_json
from whymiss.analysis import ComparisonAnalysis
from whymiss.cli.output import Destination
from whymiss.compiles import fixes, merging
from whymiss.compiles.analysis import RecordingAnalysis
from whymiss.compiles.merging import RankTrace
from whymiss.compiles.model import Call, Compile, Trace
from whymiss.compiles.results import Recording
from whymiss.compiles.trials import candidates, table, verdict
from whymiss.compiles.trials.model import AS_IT_IS, CANCELLED, FixTrial, Trials
from whymiss.results import Comparison
from whymiss.runtime.scripts.script import Script

THREE = FixTrial(AS_IT_IS, graphs=3, eager_calls=0)


@pytest.mark.parametrize(
    ("baseline", "tried", "helps"),
    [
        (THREE, FixTrial("", graphs=1), True),
        (THREE, FixTrial("", graphs=3), False),
        (THREE, FixTrial("", graphs=1, agrees=False), False),
        (THREE, FixTrial("", graphs=0, eager_calls=3), False),
        (THREE, FixTrial("", graphs=1, frames_given_up=1), False),
        (THREE, FixTrial("", error="it crashed"), False),
        (FixTrial("", graphs=8, eager_calls=2), FixTrial("", graphs=10), True),
        (FixTrial("", error="it raised"), FixTrial("", graphs=1), True),
        (FixTrial("", graphs=1, wrong_hits=1), FixTrial("", graphs=2, agrees=False), True),
    ],
)
def test_a_fix_helps_only_if_it_scores_better_and_keeps_the_values(baseline, tried, helps):
    assert list(table.to_frame(Trials([baseline, tried])).helps) == [False, helps]


@pytest.mark.parametrize(
    ("trials", "words"),
    [
        (Trials([THREE]), "Nothing helps: the work needs 3 graphs"),
        (Trials([FixTrial(AS_IT_IS, graphs=1)]), "nothing to fix"),
        (Trials([FixTrial(AS_IT_IS, error="OSError")]), "fails in a worker as it is"),
        (
            Trials([FixTrial(AS_IT_IS, graphs=1, wrong_hits=1), FixTrial("hooks", graphs=2)]),
            "in place of 1 graph and 1 wrong hit",
        ),
        (Trials(unfinished=CANCELLED), "cancelled after 0 runs"),
        (Trials([THREE], unfinished=CANCELLED), "Nothing had helped by then"),
    ],
)
def test_the_verdict_is_shown_with_the_table(trials, words):
    assert words in verdict.summary(trials)
    assert words in repr(table.to_frame(trials))
    assert words in table.to_frame(trials)._repr_html_()


def test_fixes_add_to_each_other_and_to_the_programs_own_settings():
    x, y = fixes.dynamic("x", ["L['x']"]), fixes.dynamic("y", ["L['y']"])
    both = ((fixes.DYNAMIC_SOURCES, "L['x'],L['y']"),)
    assert fixes.together([y, x]).settings == both
    assert candidates.on_top_of(x, dict(y.settings)).settings == both
    assert candidates.on_top_of(x, dict(both)) is None
    assert candidates.on_top_of(fixes.higher_limit(16), {fixes.RECOMPILE_LIMIT: 32}) is None


def test_trials_are_saved_and_shown_and_a_redacted_report_drops_their_text(tmp_path):
    fix = fixes.dynamic("batch['zebra']", ["L['batch']['zebra']"])
    run = Recording(RecordingAnalysis(Trace(live=True)))
    run._analysis.trials = Trials(
        [FixTrial(AS_IT_IS, error="KeyError: zebra"), FixTrial(fix.name, fix.line, 1)]
    )
    opened = wm.load(run.save(tmp_path / "run.json"))
    assert json.loads(as_json(opened))["what_if"][1]["line"] == fix.line
    assert fix.line in repr(opened)
    assert "zebra" in opened.to_html(tmp_path / "whole.html").read_text()
    redacted = opened.to_html(tmp_path / "redacted.html", redact=True).read_text()
    assert "What if" in redacted
    assert "zebra" not in redacted


def test_merging_marks_each_rank_and_misses_none_silently():
    trace = Trace([Compile("0/0", function="f\ud800")], [Call("f", 0, 0, "compile")], live=True)
    parts = [RankTrace.decoded(RankTrace(rank, trace).encoded()) for rank in (2, 0)]
    run = Recording(RecordingAnalysis(merging.merged(parts, range(3))))
    assert list(run.compiles["rank"]) == list(run.calls["rank"]) == [0, 2]
    assert "No recording came from rank 1." in run.notes


def test_more_ranks_are_not_more_compiles():
    trace = Trace([Compile("0/0", function="f")], live=True)
    one, two = (
        Recording(
            RecordingAnalysis(merging.merged([RankTrace(rank, trace) for rank in range(size)], []))
        )
        for size in (1, 2)
    )
    assert wm.diff(one, two).findings == []


def test_an_expected_compile_fails_by_its_cause_but_is_no_fault():
    found = wm.Finding(cause=wm.Cause.VALUE, subject="training", summary="", expected=True)
    run = Recording(RecordingAnalysis(Trace()))
    result = Comparison(ComparisonAnalysis((run._analysis,) * 2, "", [found], run.calls))
    Destination(False, None, False, None, ["any"]).deliver(result)
    with pytest.raises(typer.Exit):
        Destination(False, None, False, None, ["value"]).deliver(result)
    with pytest.raises(wm.WhymissError, match="Did you mean 'shape'"):
        Destination(False, None, False, None, ["shapes"])


def test_dash_m_is_ours_only_in_place_of_the_script():
    module = Script("json.tool", ("a",), is_module=True)
    assert (
        Script.from_command("-m", "json.tool", "a")
        == Script.from_command("-mjson.tool", "a")
        == module
    )
    assert Script.from_command(__file__, "-m", "json") == Script(__file__, ("-m", "json"))
    assert Script.from_command("bin/torchrun", "a.py") == Script.from_command(
        "-m", "torch.distributed.run", "a.py"
    )


@pytest.mark.parametrize("words", [["-m"], ["-m", "no_such_module.x"], ["-m", "--x"], ["no.py"]])
def test_a_missing_script_or_module_is_refused(words):
    with pytest.raises(wm.WhymissError):
        Script.from_command(*words)
