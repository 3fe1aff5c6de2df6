"""Collectors' prefixes and Markdown fences are stripped, and text that resembles them is kept."""

import json

import pytest

import whymiss as wm
from tests.samples import sample
from tests.test_inputs import ROWS, docker, prefixed

LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
COMPOSE = prefixed(LINES, "\x1b[36mapi-1  | \x1b[0m")


@pytest.mark.parametrize(
    "text",
    [
        f"Here is the log from pod 3:\n```\n{LINES}```\nAny idea why?\n",
        f"```json\n{docker(LINES)}```",
        COMPOSE,
        f"~~~\n{COMPOSE}~~~\n",
        "".join(json.dumps(row | {"log": "ok", "time": "2026-01-01"}) + "\n" for row in ROWS),
    ],
    ids=["prose", "fenced Docker", "compose", "fenced compose", "a field called log"],
)
def test_the_requests_inside_are_read(text):
    assert wm.load(text).requests.equals(wm.replay(ROWS).requests)


@pytest.mark.parametrize("start", ["2026-01-01T10:00:00Z ", "alice | "])
def test_prompts_that_look_like_a_prefix_keep_it(start):
    replay = wm.replay("prompt\n" + f"{start}be brief\n" * 4, 2, tokenizer="words")
    assert "".join(replay.explain(3).spans.text) == f"{start}be brief"


@pytest.mark.parametrize("damage", [lambda text: f"# mine\n{text}", lambda text: text[:-40]])
@pytest.mark.parametrize("sort_keys", [False, True])
def test_a_damaged_saved_log_is_not_taken_for_a_log(damage, sort_keys, tmp_path):
    document = json.loads(sample("start-up log").save(tmp_path / "saved.json").read_text())
    with pytest.raises(wm.WhymissError, match="not valid JSON"):
        wm.load(damage(json.dumps(document, sort_keys=sort_keys, indent=1)))


@pytest.mark.parametrize(
    ("page", "rate"),
    [
        (
            'vllm:prefix_cache_queries_total{a="b"} 50.0\nvllm:prefix_cache_hits_total{a="b"} 8.0',
            0.16,
        ),
        ('vllm:prefix_cache_queries_total{a="b"} 50\nvllm:prefix_cache_hits_total{a="b"} 8', 0.16),
        ('vllm:gpu_prefix_cache_hit_rate{a="b"} 0.35', 0.35),
    ],
)
def test_a_whole_metrics_page_needs_no_last_newline(page, rate):
    assert wm.load(page).hit_rate == rate


def test_a_cut_number_is_caught_although_a_newline_follows_it():
    with pytest.raises(wm.WhymissError, match="line 2: the file is truncated"):
        wm.load("vllm:prefix_cache_queries_total 1000.0\nvllm:prefix_cache_hits_total 3\n")
