import json

import pytest
from playwright.sync_api import expect

import whymiss as wm
from tests.paths import SAMPLES
from tests.prefix.traffic import ids
from whymiss.views.tree import excerpt
from whymiss.views.tree.layout import rows_of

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
    row = [each.label for each in rows_of(replay.tree()._outline.branches)].index("french, 1 hit")
    tree.click(row, 1)
    hashes = replay.block_hashes("french-shipping")
    expect(tree.facts).to_contain_text(f"hash{hashes[1]}parent{hashes[0]}")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")
    expect(tree.facts).to_contain_text(f"hash{hashes[2]}")
    page.get_by_role("slider").press("ArrowLeft")
    expect(tree.caption).to_contain_text("gift-wrap: hit 24 of 41 tokens")


def test_folds_open_and_a_selected_request_comes_out_of_its_fold(page, tmp_path):
    rows = [{"prompt_token_ids": ids("root", 4) + ids(n, 9)} for n in range(200)]
    tree = reported(page, wm.replay(rows, 4).tree(), tmp_path)
    assert len(tree.view["rows"]) == 15
    assert len(tree.after(lambda: tree.click(14, 1))["rows"]) == 25
    finder = page.get_by_label("Find a request by id")
    assert len(tree.after(lambda: finder.fill("150"))["rows"]) == 26


def test_the_live_tree_asks_the_kernel_and_zooms_while_it_is_busy(lab, page):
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
    output.get_by_label("Find a request by id").fill("clock-2")
    expect(output).to_contain_text("Closest earlier request: clock-1")
    output.get_by_text("What if").click()
    expect(output.locator("table")).to_contain_text("move the volatile text to the end")

    notebook.run(1, wait=False)
    expect(notebook.output(1)).to_contain_text("busy")
    scale = tree.view["scale"]
    assert tree.after(output.get_by_label("Zoom in").click)["scale"] == pytest.approx(2 * scale)
    assert notebook.errors() == []


def test_the_prefix_tab_replays_an_upload_with_other_settings(lab, page, tmp_path):
    imports = "from whymiss.views.render import controls\nfrom whymiss.app import prefix_tab"
    notebook = lab.new(page, f"{imports}\ncontrols.root(prefix_tab.tab())")
    notebook.run(0)
    output = notebook.output(0)
    output.get_by_role("button", name="Replay").click()
    expect(output).to_contain_text("over 14 requests")

    (log := tmp_path / "mine.jsonl").write_text(
        2 * (json.dumps({"prompt_token_ids": ids(0, 100)}) + "\n")
    )
    with page.expect_file_chooser() as chooser:
        output.get_by_role("button", name="Upload").click()
    chooser.value.set_files(log)
    expect(output).to_contain_text("64 of 200")
    for label, value, shown in [
        ("Block size", "16", "96 of 200"),
        ("Blocks in the pool", "3", "did not fit in the pool"),
        ("Blocks in the pool", "many", "must be a whole number"),
    ]:
        output.get_by_label(label).fill(value)
        page.keyboard.press("Enter")
        expect(output).to_contain_text(shown)


def test_a_bounded_tree_says_so_and_steps_through_what_it_kept(page, tmp_path, monkeypatch):
    monkeypatch.setattr(excerpt, "MOST_BRANCHES", 40)
    rows = [{"prompt_token_ids": ids("root", 8) + ids(n, 9)} for n in range(200)]
    rows[150]["lora_name"] = "rare"
    tree = reported(page, wm.replay(rows, 4).tree(), tmp_path)
    expect(page.get_by_text("only 40 of its 201 runs")).to_be_visible()
    page.get_by_label("Find a request by id").fill("150")
    expect(tree.caption).to_contain_text("150: hit 0 of 17 tokens; missed 8 adapter")
