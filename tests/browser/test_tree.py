import json

import pytest
from playwright.sync_api import expect

import whymiss as wm
from tests.browser.lab import PANEL
from tests.paths import SAMPLES
from tests.prefix.traffic import ids, text
from whymiss.render import palette
from whymiss.render.tree import excerpt, scene
from whymiss.render.tree.layout import rows_of

pytestmark = pytest.mark.browser

SAMPLE = SAMPLES / "multi-lora.jsonl"


class Tree:
    def __init__(self, scope):
        self.canvas = scope.locator("canvas[data-view]")
        self.facts = scope.locator(".wm-tree-facts")
        self.caption = scope.locator(".wm-tree-caption")

    @property
    def view(self):
        return json.loads(self.canvas.get_attribute("data-view"))

    def click(self, row, block):
        view = self.view
        x, y = view["x"] + (block + 0.5) * view["scale"], view["rows"][row]
        self.canvas.click(position={"x": x, "y": y})

    def after(self, action):
        """The view once an action has changed it."""
        before = self.canvas.get_attribute("data-view")
        action()
        expect(self.canvas).not_to_have_attribute("data-view", before)
        return self.view


def reported(page, result, folder):
    page.goto(result.to_html(folder / "report.html").as_uri())
    return Tree(page)


def test_a_report_answers_clicks_and_keys_without_a_kernel(page, tmp_path):
    replay = wm.replay(SAMPLE)
    tree = reported(page, replay.tree(), tmp_path)
    labels = [each.label for each in rows_of(replay.tree()._analysis.outline.branches, 8)]
    row = labels.index("french · missed: adapter · 24 tokens hit in all")
    tree.click(row, 1)
    hashes = replay.block_hashes("french-shipping")
    expect(tree.facts).to_contain_text(f"hash{hashes[1]}parent{hashes[0]}")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")
    expect(tree.facts).to_contain_text(f"hash{hashes[2]}")
    page.get_by_role("slider").press("ArrowLeft")
    expect(tree.caption).to_contain_text("gift-wrap: hit 24 of 41 tokens")


def test_a_share_leads_to_its_finding_and_the_tree_changes_colour(page, tmp_path):
    tree = reported(page, wm.replay(SAMPLE), tmp_path)
    page.get_by_role("button", name="volatile_text 8.7%").click()
    expect(page.locator(".wm-chosen")).to_contain_text("a clock time changes")
    view = tree.view
    x, y = view["x"] + 1.5 * view["scale"], view["rows"][-1] - 18
    pixel = f"c => [...c.getContext('2d').getImageData({x}, {y}, 1, 1).data]"
    page.get_by_label("Colour by cause").click()
    expect(page.locator(".wm-tree-legend")).to_contain_text("missed: volatile_text")
    page.evaluate("new Promise(requestAnimationFrame)")
    orange = list(bytes.fromhex(palette.TOKENS["volatile_text"][1:]))
    assert tree.canvas.evaluate(pixel)[:3] == pytest.approx(orange, abs=3)


def test_folds_open_and_a_selected_request_comes_out_of_its_fold(page, tmp_path):
    rows = [{"prompt_token_ids": ids("root", 4) + ids(n, 9)} for n in range(200)]
    tree = reported(page, wm.replay(rows, 4).tree(), tmp_path)
    assert len(tree.view["rows"]) == 15
    assert len(tree.after(lambda: tree.click(14, 1))["rows"]) == 25
    finder = page.get_by_label("Search")
    assert len(tree.after(lambda: finder.fill("150"))["rows"]) == 16


def test_the_live_tree_steps_by_keys_and_zooms_while_it_is_busy(lab, page):
    notebook = lab.new(
        page,
        "import whymiss as wm\nwm.replay('../data/multi-lora.jsonl')",
        "import time\nprint('busy')\ntime.sleep(600)",
    )
    notebook.run(0)
    output, tree = notebook.output(0), Tree(notebook.output(0))
    tree.click(0, 0)
    expect(tree.facts).to_contain_text("system: You help the customers of Fern")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")
    expect(tree.facts).to_contain_text("and Folio, a small bookshop")
    # JupyterLab would take the arrow keys for itself.
    output.get_by_role("slider").focus()
    for key, shown in [("Home", "shipping"), ("ArrowRight", "returns"), ("ArrowLeft", "shipping")]:
        page.keyboard.press(key)
        expect(tree.caption).to_contain_text(f"{shown}: hit")
        expect(tree.facts).to_contain_text(f"as ofrequest {shown}")
    output.get_by_label("Next request").click()
    expect(tree.caption).to_contain_text("returns: hit")
    page.keyboard.press("ArrowLeft")
    expect(tree.caption).to_contain_text("shipping: hit")
    output.get_by_label("Search").fill("nobody")
    expect(output).to_contain_text("Nothing has that text, id or hash")
    output.get_by_label("Search").fill("clock-2")
    expect(output).to_contain_text("Closest earlier request: clock-1")
    output.get_by_text("What if", exact=True).click()
    expect(output.locator(".wm-live .wm-scroll")).to_contain_text(
        "move the volatile text to the end"
    )

    notebook.run(1, wait=False)
    expect(notebook.output(1)).to_contain_text("busy")
    scale = tree.view["scale"]
    assert tree.after(output.get_by_label("Zoom in").click)["scale"] == pytest.approx(2 * scale)
    assert notebook.errors() == []


def test_a_bounded_tree_says_so_and_steps_through_what_it_kept(page, tmp_path, monkeypatch):
    monkeypatch.setattr(excerpt, "MOST_BRANCHES", 40)
    rows = [{"prompt_token_ids": ids("root", 8) + ids(n, 9)} for n in range(200)]
    rows[150]["lora_name"] = "rare"
    tree = reported(page, wm.replay(rows, 4).tree(), tmp_path)
    page.get_by_text("Part of a large tree").click()
    expect(page.get_by_text("only 40 of its 201 runs")).to_be_visible()
    page.get_by_label("Search").fill("150")
    expect(tree.caption).to_contain_text("150: hit 0 of 17 tokens; missed 8 adapter")


def test_a_report_searches_across_blocks_and_shows_the_selected_requests_text(page, tmp_path):
    tree = reported(page, wm.replay(SAMPLE), tmp_path)
    page.get_by_label("Search").fill("customers of Fern and Folio")
    expect(tree.caption).to_contain_text("Only those with “customers of Fern and Folio”")
    page.get_by_role("button", name="french-returns", exact=True).click()
    expect(page.locator(".wm-tree-selected")).to_contain_text("Request french-returns hit")
    expect(tree.facts).to_contain_text("Folio")


def test_a_finding_an_adapter_or_a_span_narrows_the_tree(page, tmp_path):
    replay = wm.replay(SAMPLE)
    tree = reported(page, replay, tmp_path)
    whole = len(tree.view["rows"])
    assert len(tree.after(page.get_by_text("Show in the tree").click)["rows"]) < whole
    expect(tree.caption).to_contain_text("Only volatile_text: messages[0].content: 2 requests")
    rows = page.locator(".wm-tree-list tbody tr")
    worst_first = replay.adapters.sort_values("hit_rate")
    expect(rows.locator("td:last-child")).to_have_text(
        [f"{rate:.1%}" for rate in worst_first.hit_rate]
    )
    rows.filter(has_text="french").click()
    expect(tree.caption).to_contain_text("Only french: 2 requests")
    expect(page.locator(".wm-tree-legend")).to_contain_text("the same tokens under another key")
    page.locator(".wm-tree-spans button").nth(2).click()
    expect(tree.caption).to_contain_text("Only request support-shipping: 1 request")
    page.get_by_role("tab", name="Reused").click()
    page.locator(".wm-tree-item").first.click()
    expect(tree.facts).to_contain_text(f"hits{replay.tree().table.hits.max()}")


def test_playing_steps_through_the_log_and_no_wrong_hit_shows_before_its_time(page, tmp_path):
    rows = [{"prompt_token_ids": ids(0, 9), "lora_name": name} for name in "ab"]
    page.clock.install()
    tree = reported(page, wm.replay(rows, 4, rules=wm.Rules(adapter="none")).tree(), tmp_path)
    expect(tree.canvas).to_be_visible()
    page.clock.pause_at(page.evaluate("Date.now() / 1000 + 3600"))
    is_red = """(canvas, red) => canvas.getContext('2d')
        .getImageData(0, 0, canvas.width, canvas.height)
        .data.some((_, at, all) => at % 4 == 0 && red.every((value, i) => all[at + i] == value))"""
    red = [*bytes.fromhex(palette.WRONG[1:]), 255]
    page.get_by_label("Play the log").dispatch_event("click")
    for milliseconds, caption, is_wrong in [(100, "0: hit 0", False), (700, "1: hit 8", True)]:
        page.clock.run_for(milliseconds)
        expect(tree.caption).to_contain_text(caption)
        assert tree.canvas.evaluate(is_red, red) == is_wrong


def test_the_kernel_brings_any_request_of_a_large_tree(lab, page):
    cell = """import whymiss as wm
from whymiss.render.tree import excerpt
excerpt.MOST_BRANCHES = 40
filler = "Some words that every prompt has. " * 60
prompts = (f"{n} {filler} parcel number {n}. {filler}" for n in range(90))
rows = [{"prompt": prompt, "lora_name": f"a{n % 3}"} for n, prompt in enumerate(prompts)]
wm.replay(rows, tokenizer="words")"""
    notebook = lab.new(page, cell)
    notebook.run(0)
    output, tree = notebook.output(0).locator(".wm-live"), Tree(notebook.output(0))
    output.get_by_label("Search").fill("parcel number 77.")
    expect(tree.caption).to_contain_text("77: hit")
    expect(tree.facts).to_contain_text("parcel")
    expect(output.locator(".wm-prompt").first).to_contain_text("parcel number 77.")
    output.get_by_role("tab", name="Adapters").click()
    output.locator(".wm-tree-list tr", has_text="a1").first.click()
    expect(tree.caption).to_contain_text("30 requests")


def test_a_report_fits_a_phone_and_its_tables_sort_and_filter(page, tmp_path):
    page.set_viewport_size({"width": 390, "height": 800})
    replay = wm.replay(SAMPLE)
    expect(reported(page, replay, tmp_path).canvas).to_be_visible()
    page.locator("details").evaluate_all("folds => folds.forEach(fold => { fold.open = true; })")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    table = page.locator("table", has_text="evicted blocks")
    table.get_by_text("prompt tokens").click()
    expect(table.locator("td").nth(2)).to_have_text(str(replay.requests.prompt_tokens.max()))
    table.locator("xpath=../preceding-sibling::input[1]").fill("clock")
    expect(table.locator("tbody tr:visible")).to_have_count(2)


def test_a_report_does_not_pass_off_its_search_as_exact(page, tmp_path, monkeypatch):
    monkeypatch.setattr(scene, "_MOST_TEXTS", 8)
    prompts = (f"a b c parcel {'pelican' if n == 9 else n} {text(n, 12)}" for n in range(10))
    replay = wm.replay([{"prompt": prompt} for prompt in prompts], 8, tokenizer="words")
    assert (replay.find("parcel").token.tolist(), len(replay.find("pelican"))) == ([3] * 10, 1)
    tree, found = reported(page, replay.tree(), tmp_path), page.locator(".wm-tree-list")
    page.get_by_label("Search").fill("parcel")
    expect(tree.caption).to_have_text("Only those with “parcel”: at least 4 requests.")
    expect(found.get_by_role("button")).to_have_text(["0", "1", "2", "3"])
    page.get_by_label("Search").fill("pelican")
    expect(found).to_contain_text("Not found here. This page holds only part of the text.")


def test_an_adapters_own_rows_come_before_their_twins(page, tmp_path):
    names = [*"aaabbbccc", "last"]
    rows = [{"prompt_token_ids": ids(0, 9), "lora_name": name} for name in names]
    tree = reported(page, wm.replay(rows, 4).tree(), tmp_path)
    expect(tree.canvas).to_be_visible()
    tree.after(page.locator(".wm-tree-list tr", has_text="last").click)
    assert len(tree.view["rows"]) == 2
    tree.click(0, 0)
    expect(tree.facts).to_contain_text("adapterlast")


def test_a_choice_takes_the_place_of_a_search_and_a_header_says_how_it_sorts(page, tmp_path):
    tree = reported(page, wm.replay(SAMPLE), tmp_path)
    page.get_by_label("Search").fill("Fern")
    expect(page.get_by_role("tab", name="Found")).to_be_visible()
    page.get_by_text("Show in the tree").click()
    expect(tree.caption).to_contain_text("Only volatile_text")
    expect(page.get_by_label("Search")).to_have_value("")
    expect(page.locator(".wm-tree [role=tab]")).to_have_text(["Adapters", "Reused", "Wasted"])
    sorted_by = page.locator(".wm-tree th[aria-sort]")
    expect(sorted_by).to_have_text("hit rate")
    page.locator(".wm-tree th").first.click()
    expect(sorted_by).to_have_text("adapter")


def test_a_short_tree_leaves_no_gap(page, tmp_path):
    rows = [{"prompt_token_ids": ids("root", 4) + ids(n, 9)} for n in range(3)]
    tree = reported(page, wm.replay(rows, 4).tree(), tmp_path)
    tree.click(0, 0)
    expect(tree.facts).to_contain_text("hash")
    body, canvas, facts = (
        one.bounding_box()["height"]
        for one in (page.locator(".wm-tree-body"), tree.canvas, tree.facts)
    )
    assert body == pytest.approx(canvas + facts, abs=1)


def test_a_search_waits_for_a_busy_kernel_and_not_for_one_that_has_stopped(lab, page):
    notebook = lab.new(
        page,
        "import whymiss as wm\nwm.replay('../data/multi-lora.jsonl').tree()",
        "import os, time\nprint('busy')\nwhile not os.path.exists('go'): time.sleep(0.1)",
        "import time\nprint('busy')\ntime.sleep(600)",
    )
    notebook.run(0)
    output, tree = notebook.output(0), Tree(notebook.output(0))

    def search_while_busy(cell, phrase):
        notebook.run(cell, wait=False)
        expect(notebook.output(cell)).to_contain_text("busy")
        output.get_by_label("Search").fill(phrase)
        page.wait_for_timeout(1500)
        expect(tree.caption).to_have_text("Searching…")

    total = len(wm.replay(SAMPLE).find("Fern"))
    search_while_busy(1, "Fern")
    (lab.folder / "notebooks/go").touch()
    expect(tree.caption).to_have_text(f"Only those with “Fern”: {total} requests.")
    search_while_busy(2, "Folio")
    page.evaluate(f"{PANEL}.sessionContext.shutdown()")
    expect(tree.caption).to_contain_text("Only those with “Folio”: at least")
    output.get_by_label("Search").fill("nobody")
    expect(output).to_contain_text("Not found here")
