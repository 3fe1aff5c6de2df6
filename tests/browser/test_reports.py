"""Reports opened from disk, with the network blocked."""

import pytest
from playwright.sync_api import expect

import whymiss as wm
from tests.paths import FIXTURES, SAMPLES

pytestmark = pytest.mark.browser

MARKUP = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><b>$x$</b>"


def markup_replay():
    rows = [
        {"id": f"<i>{n}</i>", "lora_name": "<u>a</u>", "prompt": f"{MARKUP} {n}:00 {MARKUP * 3}"}
        for n in range(10, 14)
    ]
    return wm.replay(rows, block_size=64, tokenizer="bytes")


def test_a_prompt_with_markup_is_shown_as_text(page, tmp_path):
    page.goto(markup_replay().to_html(tmp_path / "report.html").as_uri())
    canvas = page.locator(".wm-tree-port canvas")
    canvas.focus()
    for key in ("ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".wm-tree-facts")).to_contain_text("<script>window.ran = 1</script>")
    expect(page.locator("body")).to_contain_text("<b>$x$</b>")
    assert page.evaluate("window.ran") is None
    assert page.locator("b:text('$x$'), u, i:text('10'), img[src=x]").count() == 0


def test_redacted_reports_hold_no_prompt_text_or_source(tmp_path):
    traces = FIXTURES / "traces" / "2.13"
    secrets = [
        (wm.load(SAMPLES / "multi-lora.jsonl"), ["Fern", "bookshop"]),
        (wm.load(traces / "recompiles.log.gz"), ["x * SCALE", "for e in extra", "GraphModule"]),
        (wm.load(traces / "graph_breaks.log.gz"), ["halfway", "x.sum()"]),
        (wm.diff(traces / "cold.log.gz", traces / "change_code.log.gz"), ["gelu"]),
    ]
    for result, words in secrets:
        whole = result.to_html(tmp_path / "whole.html").read_text()
        redacted = result.to_html(tmp_path / "redacted.html", redact=True).read_text()
        assert [word for word in words if word in whole] == words
        assert [word for word in words if word in redacted] == []
