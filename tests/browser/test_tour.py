import json
import re

import pytest
from playwright.sync_api import expect

from tests.browser.lab import MINUTE

pytestmark = pytest.mark.browser


def click_first_block(page):
    canvas = page.locator(".wm-live .wm-tree-port canvas").first
    expect(canvas).to_have_attribute("data-view", re.compile("rows"))
    view = json.loads(canvas.get_attribute("data-view"))
    canvas.click(position={"x": view["x"] + view["scale"] / 2, "y": view["rows"][0]})
    return page.locator(".wm-live .wm-tree-facts").first


@pytest.mark.slow
def test_the_tour_from_run_all_to_bytecode(lab, page):
    tour = lab.open(page, "notebooks/00-tour.ipynb")
    tour.run_all()
    assert tour.errors() == []

    facts = click_first_block(page)
    expect(facts).to_contain_text("You help the customers")
    expect(facts).to_contain_text(re.compile("[0-9a-f]{12}"))

    recording = page.locator(".wm-live", has_text="Of 5 calls")
    expect(recording).to_contain_text("The shape of input_ids changed from (1, 8) to (1, 32)")
    expect(recording.locator("img.wm-figure")).to_have_count(2)

    workbench = page.locator(".wm-live", has_text="Open a file")
    workbench.get_by_role("tab", name="Compile").click()
    workbench.get_by_label("Shapes", exact=True).fill("1x8")
    workbench.get_by_role("button", name="Run").click()
    chart = workbench.locator("img.wm-figure")
    expect(chart).to_be_visible(timeout=10 * MINUTE)
    expect(workbench.get_by_role("button", name="Run")).to_be_enabled(timeout=10 * MINUTE)
    bars = chart.get_attribute("alt")
    assert "waiting" not in bars
    assert all(state in bars for state in ("cold", "portable", "disk", "aot", "memory"))

    workbench.get_by_label("Compile", exact=True).last.select_option(index=0)
    workbench.get_by_role("tab", name="Bytecode").click()
    expect(workbench.locator(".wm-listings")).to_contain_text("__compiled_fn")
    workbench.get_by_role("button", name="Show source").click()
    expect(workbench.locator(".wm-decompiled")).to_contain_text("def forward(self, input_ids")
