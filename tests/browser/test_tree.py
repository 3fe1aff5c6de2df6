import json

import pytest
from playwright.sync_api import expect

import whymiss as wm
from tests.paths import SAMPLES
from tests.prefix.traffic import ids
from whymiss.render import palette
from whymiss.render.tree import excerpt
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
        self.canvas.click(
            position={"x": view["x"] + (block + 0.5) * view["scale"], "y": view["rows"][row]}
        )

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
    finder = page.get_by_label("Find a request by id")
    assert len(tree.after(lambda: finder.fill("150"))["rows"]) == 26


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
    output.get_by_label("Find a request by id").fill("nobody")
    expect(tree.caption).to_contain_text("No request on this slider has the id nobody")
    output.get_by_label("Find a request by id").fill("clock-2")
    expect(output).to_contain_text("Closest earlier request: clock-1")
    output.get_by_text("What if").click()
    expect(output.locator("table")).to_contain_text("move the volatile text to the end")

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
    expect(page.get_by_text("only 40 of its 201 runs")).to_be_visible()
    page.get_by_label("Find a request by id").fill("150")
    expect(tree.caption).to_contain_text("150: hit 0 of 17 tokens; missed 8 adapter")
