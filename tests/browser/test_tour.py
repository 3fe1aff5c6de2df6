import json
import re

import pytest
from playwright.sync_api import expect

from tests.browser.lab import MINUTE
from tests.notebooks.kernel import read

pytestmark = pytest.mark.browser

TOUR = "notebooks/00-tour.ipynb"


def click_first_block(page):
    canvas = page.locator(".wm-live .wm-tree-port canvas").first
    expect(canvas).to_have_attribute("data-view", re.compile("rows"))
    view = json.loads(canvas.get_attribute("data-view"))
    canvas.click(position={"x": view["x"] + view["scale"] / 2, "y": view["rows"][0]})
    return page.locator(".wm-live .wm-tree-facts").first


@pytest.mark.slow
def test_the_tour_from_run_all_to_its_export(lab, page, tmp_path):
    tour = lab.open(page, TOUR)
    tour.run_all()
    assert tour.errors() == []

    facts = click_first_block(page)
    expect(facts).to_contain_text("You help the customers")
    expect(facts).to_contain_text(re.compile("[0-9a-f]{12}"))

    recording = page.locator(".wm-live", has_text="Of 5 calls")
    expect(recording).to_contain_text("The shape of input_ids changed from (1, 8) to (1, 32)")
    expect(recording.locator("img.wm-figure")).to_have_count(2)

    workbench = tour.widget(tour.index_of("workbench"))
    workbench.get_by_role("tab", name="Compile").click()
    workbench.get_by_label("Shapes", exact=True).fill("1x8")
    workbench.get_by_role("button", name=re.compile(r"Run$")).click()
    chart = workbench.locator("img.wm-figure")
    expect(chart).to_be_visible(timeout=10 * MINUTE)
    tour.run(tour.index_of("set-up"))
    assert "waiting" in chart.get_attribute("alt"), "The sweep ended before the cell ran again."
    expect(workbench.get_by_role("button", name=re.compile(r"Run$"))).to_be_enabled(
        timeout=10 * MINUTE
    )
    bars = chart.get_attribute("alt")
    measured = re.findall(r"(\w+): [\d.]+ m?s", bars)
    assert measured[:5] == ["cold", "portable", "disk", "aot", "memory"]
    assert "observed" not in bars and "waiting" not in bars
    assert tour.errors() == []

    workbench.locator('.wm-spots [data-choice="(1, 8) cold"]').click()
    workbench.get_by_role("tab", name="As Python").click()
    expect(workbench.get_by_role("group", name="As Python")).to_contain_text(
        "def forward(self, input"
    )

    check_export(page, tour.export(tmp_path / "tour.html"), lab.folder / TOUR)


def check_export(page, exported, saved):
    outputs = [output for cell in read(saved).cells for output in cell.get("outputs", [])]
    pictures = sum("image/png" in output.get("data", {}) for output in outputs)
    # From disk, the page would ask other hosts for MathJax and the widgets' scripts.
    page.evaluate(
        "markup => document.body.innerHTML = markup", exported.read_text().partition("</head>")[2]
    )
    assert page.locator("img[src^='data:image/png']").count() == pictures >= 4
    expect(page.get_by_role("heading", name="A tour of whymiss")).to_be_visible()
    assert re.findall(r"</?[a-z]\w*[ >]|\{\s*[a-z-]+: .*;", page.inner_text("body")) == []
