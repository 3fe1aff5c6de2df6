"""The Compile and Keys tabs in real JupyterLab. The tour's test follows a whole run."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.lab import MINUTE
from tests.runtime import quick

pytestmark = pytest.mark.browser

SET_UP = f"""
import os, whymiss as wm
os.environ.update({quick.ENVIRONMENT!r}, HF_HUB_OFFLINE="1")
"""
MODEL = """
import time, torch
def helper(x):
    return x.cos()
class Net(torch.nn.Module):
    def forward(self, x, mask):
        if len(x) == 5 and torch.compiler.is_compiling():
            forever()
        return helper(x) * mask
@torch.compiler.assume_constant_result
def forever():
    time.sleep(3600)
net = Net()
"""
LEFT_BEHIND = "import psutil; print(len(psutil.Process().children()), 'left')"


@pytest.mark.slow
def test_a_notebooks_two_argument_model_is_swept_until_cancelled_and_its_compile_opens(lab, page):
    notebook = lab.new(page, SET_UP + MODEL, "wm.workbench()", "print(6 * 7)", LEFT_BEHIND)
    notebook.run(0)
    notebook.run(1)
    tab = notebook.widget(1)
    tab.get_by_role("tab", name="Compile").click()
    run = tab.get_by_role("button", name=re.compile(r"Run$"))
    expect(tab).to_contain_text("Press Run")

    tab.get_by_label("Shapes", exact=True).fill("four")
    run.click()
    expect(tab.get_by_role("alert")).to_contain_text("Write shapes like 1x8")

    tab.get_by_role("combobox", name="Model").fill("nett")
    tab.get_by_label("Shapes", exact=True).fill("4")
    run.click()
    expect(tab.get_by_role("alert")).to_contain_text("no variable or folder named nett")

    tab.get_by_label("or a variable").select_option("net")
    expect(tab.get_by_role("combobox", name="Model")).to_have_value("net")
    tab.get_by_label("Shapes", exact=True).fill("4, 5")
    for state in ("portable", "aot"):
        tab.get_by_label(state, exact=True).uncheck()
    run.click()
    unfit = re.compile("argument: 'mask'.*under Inputs")
    expect(tab.get_by_role("alert")).to_contain_text(unfit, timeout=2 * MINUTE)

    tab.get_by_label("Inputs").fill("torch.randn(shape), torch.ones(shape)")
    run.press("Enter")
    expect(tab).to_contain_text("(5,): cold", timeout=5 * MINUTE)
    chart = tab.locator("img.wm-figure")
    expect(chart).to_have_attribute("alt", re.compile(r"\(4,\) disk: \d.*\(5,\) cold: waiting"))
    notebook.run(2)
    expect(notebook.output(2)).to_contain_text("42")

    notebook.run(1)  # The workbench comes back with its running sweep.
    tab.locator('.wm-spots [data-choice="(4,) cold"]').click()
    tab.get_by_role("tab", name="Graph").click()
    expect(tab.get_by_role("group", name="Graph")).to_contain_text("cos: f32[4] = x.cos()")

    tab.get_by_role("button", name="Cancel").click()
    expect(chart).to_have_attribute("alt", re.compile(r"\(4,\) disk: \d.*no result: cancelled"))
    expect(run).to_be_enabled()
    expect(tab).to_contain_text("cos: f32[4] = x.cos()")

    described = chart.get_attribute("alt")
    run.click()  # It goes on from the bar that was cancelled.
    expect(tab).to_contain_text("(5,): cold")
    tab.get_by_role("button", name="Cancel").click()
    expect(run).to_be_enabled()
    expect(chart).to_have_attribute("alt", described)

    tab.get_by_label("Inputs").fill("torch.randn(shape)")
    run.click()
    expect(tab.get_by_role("alert")).to_contain_text(unfit, timeout=2 * MINUTE)
    expect(chart).to_have_attribute("alt", described)
    notebook.run(3)
    expect(notebook.output(3)).to_contain_text("0 left")


@pytest.mark.slow
def test_the_keys_tab_shows_a_wrong_hit_and_then_its_cure(lab, page):
    notebook = lab.new(page, SET_UP + "wm.workbench()")
    notebook.run(0)
    tab = notebook.widget(0)
    tab.get_by_role("tab", name="Keys").click()

    def start(number):
        tab.get_by_role("button", name="Start").click()
        rows = tab.locator("table", has_text="cause").locator("tbody tr")
        expect(rows).to_have_count(number, timeout=5 * MINUTE)
        expect(tab.get_by_role("button", name="Start")).to_be_enabled()
        return rows.first

    tab.get_by_label("Source", exact=True).select_option("left out")
    tab.get_by_label("activation").select_option("relu")
    expect(start(1)).to_contain_text(re.compile("miss.*equals eager.*first_compile"))
    tab.get_by_label("activation").select_option("silu")
    expect(start(2)).to_contain_text(re.compile(r"hit.*wrong.*wrong_hit: keys_model\.py"))
    tab.get_by_label("Source", exact=True).select_option("traced files")
    expect(start(3)).to_contain_text(re.compile("miss.*equals eager.*setting: key policy$"))
    expect(tab).to_contain_text("For a wrong hit")
    expect(tab).to_contain_text("code.files.keys_model.py")

    def report(name):
        with page.expect_download() as download:
            tab.get_by_role("button", name="Download report").click()
        assert download.value.suggested_filename == name
        return download.value.path().read_text()

    expect(tab.get_by_role("button", name="Save result")).to_have_count(0)
    whole = report("keys-report.html")
    tab.get_by_role("checkbox", name="redact the report").check()
    redacted = report("keys-redacted-report.html")
    assert "wrong_hit: keys_model.py" in whole
    assert "wrong_hit: keys_model.py" in redacted
    assert "silu" in whole
    assert "silu" not in redacted

    tab.get_by_label("Save after").select_option("capture sizes too")
    tab.get_by_label("scale").select_option("2")
    expect(start(4)).to_contain_text("Save after: capture sizes too; scale: 2")
    expect(start(5).locator("td").nth(1)).to_have_text("nothing")
    expect(tab).not_to_contain_text("config.scale changed")
