"""Results in the cells of one notebook, used as a reader would use them."""

import re
from itertools import pairwise

import pytest
from playwright.sync_api import expect

import whymiss as wm
from tests.browser import chromium
from tests.browser.test_tree import SAMPLE, Tree

pytestmark = pytest.mark.browser

SET_UP = """import whymiss as wm
LOG = "../data/multi-lora.jsonl"
replay = wm.replay(LOG)
def prompt(n):
    clock = f"It is {9 + n // 600}:{n // 10 % 60:02}. " * (n % 20 == 7)
    return f"{clock}You are the assistant of a small bookshop. Where is the parcel number {n}?"
crowd = [{"id": f"r{n}", "lora_name": f"a{n % 20}", "prompt": prompt(n)} for n in range(2500)]
"""
CELLS = {
    "replay": "replay",
    "fixed": "wm.diff(replay, replay.edited(replay.plan().fix))",
    "wrong": "wm.diff(replay, wm.replay(LOG, rules=wm.Rules(adapter='none')))",
    "windows": "wm.diff(replay, wm.replay(LOG, server=wm.Server(groups=['sliding:16'])))",
    "frame": "replay.what_if()",
    "sweep": "wm.load('../data/sweep-tiny.json.gz')",
    "small pool": "wm.replay(LOG, num_blocks=14)",
    "sizing": "sizing = wm.replay(LOG, num_blocks=14).sizing(); sizing",
    "priced": "sizing['price'] = 3 * sizing.replicas; sizing",
    "crowd": "wm.replay(crowd, 4, tokenizer='words')",
}


@pytest.fixture(scope="module")
def notebook(server):
    with chromium.offline_page(1366, 768) as (page, errors, blocked):
        opened = server.new(page, SET_UP, *CELLS.values())
        opened.run_all()
        yield opened
        assert opened.errors() == []
    server.stop_kernels()
    assert errors == blocked == []


@pytest.fixture
def cell(notebook):
    return lambda name: notebook.widget(list(CELLS).index(name) + 1)


def test_the_first_screen_has_the_answer_and_the_top_of_the_tree(notebook, cell):
    tree = Tree(cell("replay"))
    tree.click(0, 0)
    notebook.cell(1).evaluate("cell => cell.scrollIntoView()")
    for part in (cell("replay").locator(".wm-answer"), tree.facts.get_by_text("You help the")):
        expect(part).to_be_in_viewport(ratio=1)


def test_a_comparison_leads_with_the_change_and_keeps_notes_to_their_side(cell):
    expect(cell("fixed").locator(".wm-answer")).to_contain_text("changed most is volatile_text")
    expect(cell("fixed").locator(".wm-split:visible .wm-label")).to_have_text(["Before", "After"])
    expect(cell("fixed").get_by_text("had text that was new")).to_be_hidden()
    cell("wrong").get_by_text("Table", exact=True).click()
    expect(cell("wrong").get_by_role("cell", name="wrong_hit")).to_be_visible()
    expect(cell("windows").get_by_text("full attention only")).to_contain_text("Before: ")


def test_a_frame_has_figures_as_in_the_prose(notebook):
    table = notebook.output(list(CELLS).index("frame") + 1)
    expect(table.get_by_role("cell")).to_contain_text(["49.0%", "+7.9 points"])


def test_a_sweep_answers_above_its_chart_and_a_bar_opens(cell):
    sweep = cell("sweep")
    answer, chart = (sweep.locator(part).bounding_box() for part in (".wm-headline", ".wm-figure"))
    assert answer["y"] < chart["y"]
    bar = sweep.locator('[data-choice="(1, 8) cold"]')
    expect(bar).to_have_attribute("title", re.compile("Inductor"))
    bar.click()
    expect(sweep.locator(".wm-explorer")).to_be_visible()


def test_a_conversation_breaks_where_it_was_evicted(cell):
    expect(
        cell("small pool").get_by_alt_text(re.compile("Turn 2 of 2 broke.*evicted"))
    ).to_be_visible()


def test_evicted_blocks_show_in_the_dark(notebook, cell):
    notebook.theme("Dark")
    tree = Tree(cell("small pool"))
    tree.canvas.scroll_into_view_if_needed()
    view = tree.view
    points = [[view["x"] + view["scale"] / 2, y - 21] for y in view["rows"]]
    # The top of each row's first block: how bright its edge is on black, and whether it is hollow.
    tops = tree.canvas.evaluate(
        """(canvas, points) => points.map(([x, y]) => {
            const pixel = down => canvas.getContext("2d").getImageData(x, y + down, 1, 1).data;
            const [red, green, blue, alpha] = pixel(0);
            return [(0.3 * red + 0.6 * green + 0.1 * blue) * alpha / 255, pixel(3)[3] == 0];
        })""",
        points,
    )
    edges = [brightness for brightness, is_hollow in tops if is_hollow and brightness]
    assert min(edges) > 130


def test_the_sliders_of_a_sizing_rest_on_measured_points(cell):
    shown = cell("small pool")
    shown.get_by_text("Sizing", exact=True).click()
    measured = wm.replay(SAMPLE, num_blocks=14).sizing()
    single = measured.query("replicas == 1 and offload_blocks == 0")
    pool, _, replicas, _ = (shown.locator(".widget-slider").nth(at) for at in range(4))
    reading = shown.get_by_text("Hit rate: ")

    (best,) = measured[measured.recommended].itertuples()
    expect(reading).to_have_text(f"Hit rate: {best.hit_rate:.1%}.")
    pool.get_by_role("slider").press("ArrowLeft")
    smaller = single[single.num_blocks < best.num_blocks].sort_values("num_blocks").iloc[-1]
    expect(pool).to_contain_text(f"{smaller.num_blocks} blocks")
    expect(reading).to_have_text(f"Hit rate: {smaller.hit_rate:.1%}.")

    # Several replicas were measured only with the pool that the replay has.
    replicas.get_by_role("slider").press("ArrowRight")
    expect(reading).to_contain_text("Load on each replica")
    expect(pool).to_contain_text("14 blocks")


def test_a_sizing_shows_its_chart_and_sliders_until_its_table_is_changed(notebook, cell):
    measured = wm.replay(SAMPLE, num_blocks=14).sizing()
    (best,) = measured[measured.recommended].itertuples()
    shown = cell("sizing")
    expect(shown.locator(".wm-headline")).to_contain_text(f"-override {best.num_blocks})")
    expect(shown.locator(".widget-slider")).to_have_count(4)
    expect(shown.get_by_alt_text("Hit rate against GPU memory")).to_be_visible()
    priced = notebook.output(list(CELLS).index("priced") + 1)
    expect(priced.get_by_role("columnheader", name="price")).to_be_visible()


def test_twenty_adapters_have_the_worst_first_and_every_request_opens(cell):
    shown, tree = cell("crowd"), Tree(cell("crowd"))
    rows = shown.locator(".wm-tree-list tbody tr")
    expect(rows).to_have_count(20)
    expect(rows.first.locator("button")).to_have_text("■ a7")

    for request in ("r2497", "r2498", "r2499"):  # The page holds only 2,000 of them.
        shown.get_by_label("Search").fill(request)
        expect(tree.caption).to_contain_text(f"{request}: hit")


def test_a_late_row_gets_its_text_and_its_facts_do_not_overlap(cell):
    shown, tree = cell("crowd"), Tree(cell("crowd"))
    shown.get_by_text("Reset", exact=True).click()
    shown.get_by_role("tab", name="Adapters").click()
    shown.locator(".wm-tree-list tbody tr").last.click()
    expect(tree.caption).to_contain_text("125 requests")
    hint = shown.locator(".wm-tree-hint")
    for _ in range(100):  # The hint changes only when the pointer moves.
        tree.click(10, 3)
        if "number" in hint.inner_text():
            break
    assert "number" in hint.inner_text()
    expect(tree.facts).to_contain_text("stored by")
    boxes = [value.bounding_box() for value in tree.facts.locator(".wm-value").all()]
    assert all(one["y"] + one["height"] <= two["y"] + 1 for one, two in pairwise(boxes))
