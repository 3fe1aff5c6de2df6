import json

import pytest

import whymiss as wm
from tests.paths import SAMPLES
from tests.prefix.traffic import chat, replayed, text
from tests.rendering import as_page, as_widget, find, markup
from whymiss.render import palette
from whymiss.render.notebook import still_outputs
from whymiss.render.tree import canvas
from whymiss.render.tree.colouring import ADAPTER_COLOURS, colours_of
from whymiss.render.tree.layout import rows_of
from whymiss.render.tree.outline import Lora
from whymiss.results import report_of


def page(result):
    return as_page(result)


@pytest.fixture(scope="module")
def sample():
    return wm.replay(SAMPLES / "multi-lora.jsonl", num_blocks=36)


def test_an_adapter_keeps_its_colour_unless_another_has_it():
    alone = {lora: colours_of([lora])[lora] for lora in map(Lora, ("sql", "support", "french"))}
    assert colours_of([*alone, None]) == alone | {None: palette.NEUTRAL}
    pair = colours_of([Lora("chat"), Lora("sql")])
    assert len({ADAPTER_COLOURS[colour] for colour in pair.values()}) == 2
    crowd = [Lora("sql", f"v{n}") for n in range(30)]
    assert len(set(colours_of(crowd).values())) == 30
    assert colours_of(crowd) == colours_of(reversed(crowd))


def test_past_seven_adapters_every_row_names_its_own():
    rows = [{"prompt_token_ids": [0] * 4 + [n] * 5, "lora_name": f"a{n % 8}"} for n in range(1, 33)]
    branches = wm.replay(rows, 4).tree()._analysis.outline.branches
    drawn = [row for row in rows_of(branches, 4) if row.branches]
    assert len(drawn) == 32
    assert all(row.label.startswith(branches[row.branches[0]].lora.name) for row in drawn)


def scene_data(replay):
    (drawn,) = find(as_widget(replay.tree()), canvas.Canvas)
    return json.loads(drawn.scene)


def with_a_clock(adapters):
    prompts = (f"It is 09:{n:02}. {text('rules', 40)}" for n in range(len(adapters)))
    return [
        chat(prompt, "hi", lora_name=name) for prompt, name in zip(prompts, adapters, strict=True)
    ]


def steady_traffic(repeats):
    """Twelve adapters that share a long prompt, so that each but the first loses it once."""
    return [chat(text("long", 120), "hi", lora_name=f"a{n}") for n in range(12)] * repeats


def test_a_loss_that_is_spread_over_many_branches_is_listed_and_drawn_first():
    replay = wm.replay(steady_traffic(3) + with_a_clock(["bot"] * 50), 16, tokenizer="words")
    scene, lost = scene_data(replay), replay.misses.groupby("cause").tokens.sum()
    worst, *others, rest = scene["rankings"]["Wasted"]
    assert worst["figure"] == f"{lost['volatile_text']:,} tokens missed: volatile_text"
    assert worst["place"] == "bot, 49 requests"
    assert len(others) == 9
    assert rest == f"And 2 more, with {lost['adapter'] // 11 * 2} tokens in all."
    assert scene["rows"][0][4] == "bot · missed: volatile_text"


def test_a_cause_that_many_adapters_share_is_listed():
    rows = steady_traffic(1) + with_a_clock([f"b{n // 2}" for n in range(60)])
    *listed, _ = scene_data(wm.replay(rows, 16, tokenizer="words"))["rankings"]["Wasted"]
    assert [one["figure"].split()[-1] for one in listed] == ["adapter"] * 10 + ["volatile_text"]


def test_a_large_search_draws_requests_from_the_whole_log():
    rows = [{"prompt_token_ids": [7, 7, 7, 7, n]} for n in range(600)]
    (drawn,) = find(as_widget(wm.replay(rows, 4).tree()), canvas.Canvas)
    found = drawn._look_up({"search": "7 7"})
    assert (found["total"], len(found["matches"])) == (600, 500)
    assert sorted(found["requests"]) == list(range(600))
    assert found["requests"][:4] == [0, 300, 150, 450]


def test_selecting_a_request_shows_it_beside_the_closest(sample):
    view = as_widget(sample)
    (drawn,) = find(view, canvas.Canvas)
    drawn.step = sample.requests.id.tolist().index("clock-2")
    assert "Closest earlier request: clock-1" in markup(view)
    assert "First difference, at token 7" in markup(view)


def test_the_charts_add_up_to_the_tables(sample):
    bars = [bar for one in sample.plot().axes[0].collections for bar in one.get_paths()]
    assert sum(bar.get_extents().height for bar in bars) == sample.misses.tokens.sum()
    line = sample.plot("capacity").axes[0].lines[0]
    assert dict(line.get_xydata())[36] == sample.hit_rate
    assert len(sample.plot("adapters").axes[0].patches) == 4
    with pytest.raises(wm.WhymissError, match="chart must be one of"):
        sample.plot("tree")


def test_a_redacted_report_has_no_text_salt_or_ids(tmp_path):
    rows = [
        chat(f"zebra 09:0{n} {text(0, 40)}", "hi", cache_salt=f"pepper{n // 2}") for n in range(4)
    ]
    replay = replayed([*rows, {"prompt_token_ids": [987654321] * 40}])
    plain, redacted = (
        replay.to_html(tmp_path / "report.html", redact=redact).read_text()
        for redact in (False, True)
    )
    for secret in ("zebra", "pepper", "987654321", replay.block_hashes(0)[0]):
        assert secret in plain
        assert secret not in redacted


def test_prompts_stay_text():
    replay = replayed(
        [chat(None, "<img src=x> $a_$ 中 " * 9, model="$\\bad{$", id="<b>")] * 2, base_model=""
    )
    assert "<img src=x" not in page(replay.explain("<b>"))
    assert "Request &lt;b&gt;" in page(replay.explain("<b>"))
    assert '<td class="wm-cell"><b>' not in page(replay)
    assert any("image/png" in one.data for one in still_outputs(report_of(replay.tree()), []))


def test_a_log_with_no_full_block_has_an_empty_state():
    replay = wm.replay([{"prompt_token_ids": [1, 2]}])
    assert "No full block" in page(replay)
    assert "No full block" in markup(as_widget(replay))


def test_the_first_difference_is_marked_although_another_request_shares_more_of_the_start():
    turns = [("10 : 03", text("a", 80)), ("10 : 1 5", text("b", 80)), ("10 : 1 8", text("a", 80))]
    shown = replayed(chat(f"It is {clock}.", rest) for clock, rest in turns).explain("2")
    assert shown.closest == "0"
    assert page(shown).count("First difference, at") == 2
