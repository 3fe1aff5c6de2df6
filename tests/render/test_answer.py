"""The answer comes first, and what nobody can change comes last."""

import ipywidgets
import pandas as pd
import pytest

import whymiss as wm
from tests import brevity
from tests.paths import SAMPLES
from tests.prefix.traffic import ids
from tests.rendering import as_page, as_widget, find, markup
from whymiss.render import tables, terminal, widgets
from whymiss.results import report_of

LOG = SAMPLES / "multi-lora.jsonl"


@pytest.fixture(scope="module")
def replay():
    return wm.replay(LOG)


def test_the_answer_has_the_avoidable_share_and_the_best_measured_fix(replay):
    share = replay.misses.query("cause == 'volatile_text'").tokens.sum() / 584
    best = replay.what_if().iloc[0]
    answer = report_of(replay).answer
    assert answer.startswith(f"{share:.1%} of prompt tokens missed")
    assert f'"{best.fix}", gives a hit rate of {best.hit_rate:.1%}' in answer


def test_a_fix_too_small_to_move_the_hit_rate_is_not_the_answer():
    rows = [{"prompt_token_ids": ids(name, 9)} for name in "a" + "bc" * 2 + "a" * 2000]
    slight = wm.replay(rows, 4, num_blocks=6)
    assert 0 < slight.what_if().gain.max() < 0.001
    assert report_of(slight).answer.endswith("gains as much as 0.1 points.")


def test_a_page_goes_from_the_answer_to_the_fault_the_tree_and_the_rest(replay):
    body = as_page(replay).partition("<body")[2]
    marks = ["The best fix", "a clock time changes", 'class="wm-tree-page"', "Nothing to act on"]
    places = [body.index(mark) for mark in [*marks, "text that was new", "1 note<"]]
    assert places == sorted(places)


@pytest.mark.parametrize("name", brevity.ONCE)
def test_a_terminal_prints_half_of_what_it_did_and_loses_nothing(name):
    result = brevity.result(name)
    report = report_of(result)
    folded = brevity.squeezed(terminal.render(report, is_folded=True))
    if name == "sweep-tiny.json.gz":  # Its table is the terminal's picture.
        folded = folded.replace(brevity.squeezed(report.printed()), "")
    if name in ("vllm/logs/warm.log", "vllm/metrics.txt"):  # The headline alone is over half.
        assert folded.removesuffix(" Add --all for more.") == report.headline
    else:
        assert len(folded) <= brevity.ONCE[name].terminal / 2
    assert brevity.missing(result, repr(result)) == []


def test_advice_is_folded_only_where_the_answer_has_measured_that_fix(replay):
    assert "Advice" not in terminal.render(report_of(replay), is_folded=True)
    wrong = wm.replay(LOG, rules=wm.Rules(adapter="none"))
    assert report_of(wrong).answered_causes != ["wrong_hit"]
    assert "Advice" in terminal.render(report_of(wrong), is_folded=True)


@pytest.mark.parametrize(
    "files",
    [("traces/before.log.gz", "traces/after.log.gz"), ("vllm/logs/warm.log", "vllm/logs/cold.log")],
)
def test_a_comparison_of_times_draws_the_largest_change_first(files):
    (picture,) = report_of(wm.diff(*(SAMPLES / name for name in files))).picture()
    before, after = (
        [bar.get_width() for bar in bars] for bars in picture.draw().axes[0].containers
    )
    changes = [abs(one - two) for one, two in zip(before, after, strict=True)]
    assert changes == sorted(changes, reverse=True)
    assert changes[0] > changes[-1]


def test_the_ticks_of_a_low_hit_rate_differ():
    rows = [{"prompt_token_ids": ids(n % 99, 9)} for n in range(100)]
    chart = wm.replay(rows, 4).plot("capacity")
    chart.canvas.draw()
    assert [one.get_text() for one in chart.axes[0].get_yticklabels()][:3] == ["0%", "0.2%", "0.4%"]


def test_a_comparison_leads_with_what_changed_most(replay):
    report = report_of(wm.diff(replay, replay.edited(replay.plan().fix)))
    assert report.answer.startswith("What changed most is volatile_text, from 8.7%")
    assert [bar.title for bar in report.lead()] == ["Before", "After"]
    assert report_of(wm.diff(replay, replay)).answer == ""


def test_a_comparison_has_a_row_for_wrong_hits_and_keeps_notes_to_their_side(replay):
    wrong = wm.diff(replay, wm.replay(LOG, rules=wm.Rules(adapter="none")))
    assert wrong.table.set_index("cause").change["wrong_hit"] > 0
    windows = wm.replay(LOG, server=wm.Server(groups=["sliding:16"]))
    (note,) = (note for note in wm.diff(replay, windows).notes if "full attention only" in note)
    assert note.startswith("Before: ")


def test_a_cell_shows_a_frame_as_the_prose_does_and_its_values_stay_numbers(replay):
    table = replay.what_if()
    assert f">{table.hit_rate[0]:.1%}<" in table._repr_html_()
    assert f">{100 * table.gain[0]:+.1f} points<" in table._repr_html_()


def test_a_long_table_sorts_and_filters_all_its_rows():
    view = widgets.body(
        [tables.from_frame(pd.DataFrame({"id": map("r{}".format, range(200)), "n": range(200)}))]
    )
    find(view, ipywidgets.Dropdown)[0].label = "n, largest first"
    assert markup(view).index(">r199<") < markup(view).index(">r198<")
    find(view, ipywidgets.Text)[0].value = "R7"
    assert find(view, ipywidgets.Label)[0].value == "Rows 1 to 11 of 11"


def test_ids_sort_by_their_numbers_and_counts_have_commas():
    counts = pd.array([20016, None, 3], dtype="Int64")
    frame = pd.DataFrame({"id": ["r10", "r2", "r1"], "n": counts})
    rows = tables.from_frame(frame, most=2).page(0, "", 0, True).rows
    assert rows == [["r10", "20,016"], ["r2", "–"]]


def test_blocks_that_are_far_too_large_are_a_fault():
    rows = [{"prompt_token_ids": ids("system", 120) + ids(n, 10)} for n in range(20)]
    report = report_of(wm.replay(rows, 64))
    assert [found.cause for found in report.actionable] == ["block_boundary"]
    assert report.answer.startswith(f"{19 * 48 / 2600:.1%} of prompt tokens missed for a fixable")


def test_the_chart_of_adapters_keeps_the_worst_and_says_what_it_leaves_out():
    rows = [{"prompt_token_ids": ids(n, 9), "lora_name": f"a{n}"} for n in [*range(25)] * 2]
    rows.append({"prompt_token_ids": ids("cold", 5), "lora_name": "cold"})
    (axes,) = wm.replay(rows, 4).plot("adapters").axes
    assert axes.get_yticklabels()[0].get_text() == "cold"
    assert "the lowest 20 of 26" in axes.get_title("left")


def test_a_conversation_breaks_at_the_turn_that_was_evicted():
    strips = wm.replay(LOG, num_blocks=14)._analysis.conversations.strips
    assert {tuple(strip.broken) for strip in strips if strip.broken} == {(1,)}


def test_an_investigation_draws_the_tree_of_its_requests():
    assert 'class="wm-tree-page"' in as_page(wm.investigate([LOG, SAMPLES / "vllm/metrics.txt"]))


def test_a_sweeps_sentence_comes_before_its_chart_and_its_list_says_what_to_do():
    view = as_widget(wm.load(SAMPLES / "sweep-tiny.json.gz"))
    assert markup(view).index("The first call at") < markup(view).index("<img")
    assert [one.label for one in find(view, ipywidgets.Dropdown)] == ["choose…"]


def test_a_trace_opens_with_what_its_faults_cost_together():
    run = brevity.result("traces/recompiles.log.gz")
    recompiles = run.compiles.seconds[1:].sum()
    assert repr(run).splitlines()[1] == f"{recompiles:.1f} s went to 6 faults."
    assert "went to" not in repr(brevity.result("traces/before.log.gz"))
