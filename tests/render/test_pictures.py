"""What a replay's pictures and tables say at a glance."""

import io
import warnings

import ipywidgets
import pytest
from matplotlib.image import imread

import whymiss as wm
from tests.paths import FIXTURES, SAMPLES
from tests.prefix.traffic import chat, conversations, ids, replayed, text
from tests.rendering import as_page, find, markup
from whymiss.prefix.pages import charts
from whymiss.prefix.pages import tree as blocks
from whymiss.render import figures, palette, tables, widgets
from whymiss.render.tree import labels
from whymiss.render.tree.scene import Scene
from whymiss.results import report_of

FIELD = FIXTURES / "prefix" / "field"


def bars(replay):
    splits = report_of(replay).lead()
    return [{share.name: share.amount for share in split.shares} for split in splits]


def scene_of(replay):
    return Scene(blocks.section(replay.tree()._analysis))


def open_labels(scene):
    return [row.label for row in scene.rows if row.group == 0]


def test_the_bar_splits_every_prompt_token():
    replay = wm.replay(SAMPLES / "multi-lora.jsonl", num_blocks=36)
    missed = replay.misses.groupby("cause").tokens.sum().to_dict()
    assert bars(replay) == [{"hit": replay.requests.cached_tokens.sum(), **missed}]


def test_a_wrong_hit_is_not_drawn_as_a_hit():
    rows = [{"prompt_token_ids": ids(0, 9), "lora_name": name} for name in "aab"]
    (bar,) = bars(wm.replay(rows, 4, rules=wm.Rules(adapter="none")))
    assert (bar["right hit"], bar["wrong_hit"], sum(bar.values())) == (8, 8, 27)


def test_the_servers_own_figures_lead():
    replay = wm.replay(next(FIELD.glob("08-*")), 16)
    reported, predicted = bars(replay)
    assert reported["hit"] / sum(reported.values()) == replay.observed_hit_rate
    assert reported["expired"] == replay.findings[0].cost
    assert "expired" not in predicted
    assert replay._analysis.conversations.strips[0].broken == [3, 6]


def test_a_strip_shows_the_turn_that_broke():
    replay = replayed(conversations(3, 6, text("system", 80), history=lambda past: past[-6:]))
    chosen, total, broken = replay._analysis.conversations
    assert (total, broken) == (3, 3)
    said = "Turn 5 of 6 broke (request 12): history_rewritten. So did 1 later turn"
    assert charts.describe_conversation(chosen[0]) == said
    own = replay.requests.set_index("id").loc[chosen[0].ids]
    assert [sum(turn.values()) for turn in chosen[0].turns] == own.prompt_tokens.tolist()
    assert [turn.get("hit", 0) for turn in chosen[0].turns] == own.cached_tokens.tolist()


def test_a_clock_shows_its_break_and_its_rows_fold():
    rows = [chat(f"It is 10:{n}. {text(0, 99)}", text(n, 20)) for n in range(10, 40)]
    replay = replayed(rows)
    scene = scene_of(replay)
    assert scene.colourings[0].name == "cause"
    assert open_labels(scene) == [
        *["missed: volatile_text"] * 3,
        "",
        "26 more rows, all missed: volatile_text",
    ]
    marks = [point * 16 for branch in scene.branches for point in branch.breaks]
    assert marks == [replay.explain(index).first_difference for index in range(1, 30)]


def test_a_row_counts_the_hits_of_all_its_blocks_and_reuse_colours_them():
    rows = [{"prompt_token_ids": ids("root", 4) + ids(n, 9)} for n in [*range(20), 0]]
    scene = scene_of(wm.replay(rows, 4))
    assert open_labels(scene)[0] == f"{20 * 4 + 8} tokens hit in all"
    reuse = scene.colourings[0]
    assert [key.text for key in reuse.keys] == ["never hit", "hit once", "10 to 29 times"]
    assert reuse.coats[0] == [(0, palette.REUSE[10][1])]


@pytest.mark.parametrize(("repeats", "is_missed"), [(3, True), (40, False)])
def test_one_miss_does_not_colour_blocks_that_mostly_hit(repeats, is_missed):
    rows = [{"prompt_token_ids": ids(0, 9), "lora_name": name} for name in "a" + "b" * repeats]
    assert (
        any("missed" in label for label in open_labels(scene_of(wm.replay(rows, 4)))) == is_missed
    )


def test_long_names_stay_apart():
    long = [f"customer-support-assistant-{tail}" for tail in ("eu-v1", "eu-v2", "us-v1", "x" * 50)]
    short = set(labels.distinct(long).values())
    assert len(short) == 4
    assert max(map(len, short)) <= 27


def test_a_pool_that_rejects_everything_asks_for_more_blocks():
    replay = wm.replay([{"prompt_token_ids": ids(0, 99)}], 4, 2)
    assert "Raise num_blocks" in blocks.section(replay.tree()._analysis).text


def test_a_long_table_turns_pages_and_rates_are_percentages():
    requests = wm.replay([{"prompt_token_ids": [1, 2]}] * 120).requests.assign(hit_rate=0.515556)
    view = widgets.body([tables.from_frame(requests)])
    back, on = find(view, ipywidgets.Button)
    on.click()
    on.click()
    assert find(view, ipywidgets.Label)[0].value == "Rows 101 to 120 of 120"
    assert (back.disabled, on.disabled) == (False, True)
    assert ">119<" in markup(view)
    assert ">51.6%<" in markup(view)


def test_a_chart_has_no_background_and_warns_of_no_glyph():
    replay = wm.replay([{"prompt_token_ids": ids(0, 9), "lora_name": one} for one in "中文"], 4)
    with warnings.catch_warnings(action="error"):
        chart = replay.plot("adapters")
        pixels = imread(io.BytesIO(figures.png(chart)[0]))
    assert pixels[0, 0, 3] == 0
    assert len({label.get_text() for label in chart.axes[0].get_yticklabels()}) == 2


def test_a_report_has_a_still_tree_for_where_scripts_are_off():
    page = as_page(wm.replay([{"prompt_token_ids": ids(0, 9)}], 4).tree())
    holder = page.partition('class="wm-tree-page"')[2].partition("<script")[0]
    assert "Trust HTML" in holder
    assert "<img" in holder
