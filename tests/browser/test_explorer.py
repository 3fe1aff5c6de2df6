"""The explorer in Chromium: in a saved report, and in a cell of JupyterLab."""

import os
from pathlib import Path

import pytest
from playwright.sync_api import expect

import whymiss as wm
from tests.browser.lab import MINUTE, PANEL
from tests.runtime import explored
from tests.runtime.explored import line_of

pytestmark = pytest.mark.browser


def opened(page, run, tmp_path):
    page.goto(run.to_html(tmp_path / "report.html").as_uri())
    return page.locator(".wm-explorer")


def choose_line(view, number):
    view.locator(f'.wm-x-line[data-line="{number}"] .wm-x-number').click()


def show(view, tab):
    view.get_by_role("tab", name=tab, exact=True).click()


def marked_line(view):
    return view.locator(".wm-x-line.wm-x-marked .wm-x-number")


def test_each_look_alike_line_leads_to_its_own_kernel_and_back(page, tmp_path):
    view = opened(page, explored.record_look_alikes(), tmp_path)
    show(view, "Kernels")
    for number, factor in enumerate((2, 3, 5)):
        choose_line(view, line_of(f"* {factor}"))
        expect(view.locator("summary.wm-x-marked")).to_contain_text([f"mul_tanh_{number}"])
        expect(view.locator("details[open]")).to_contain_text([f"({factor}.0)"])
    for number, factor in enumerate((2, 3, 5)):
        view.get_by_text(f"cpp_fused_mul_tanh_{number}line").click()
        expect(marked_line(view)).to_have_text([str(line_of(f"* {factor}"))])
    view.get_by_role("group", name="Source").press("ArrowUp")
    expect(view.locator("summary.wm-x-marked")).to_contain_text(["extern_kernels.mm"])
    view.get_by_role("group", name="Kernels").press("ArrowUp")
    expect(marked_line(view)).to_have_text([str(line_of("* 3"))])


def test_a_strangers_cuda_trace_leads_from_a_line_to_its_triton_kernel(page, tmp_path):
    trace = Path(os.environ.get("WHYMISS_OUTSIDE_DATA", "/none"), "tlparse/cuda_provenance.log.gz")
    if not trace.exists():
        pytest.skip("tlparse's logs are not at hand")
    run = wm.load(trace)
    assert dict(zip(run.lines("0/0").line, run.lines("0/0").kernels, strict=True))[32] == [
        "triton_poi_fused_mul_1"
    ]
    view = opened(page, run, tmp_path)
    show(view, "Kernels")
    choose_line(view, 34)
    expect(view.locator("details[open]")).to_contain_text(["def triton_poi_fused_addmm_gelu_2("])


def test_a_finding_a_call_and_a_resume_function_each_lead_on(page, tmp_path):
    view = opened(page, explored.record_net(), tmp_path)
    page.locator('.wm-finding[data-cause="value"] .wm-explore').click()
    expect(marked_line(view)).to_have_text([str(line_of("if step == 0"))])
    expect(view.locator(".wm-x-cause")).to_have_text(["step == 0"])
    show(view, "Compare")
    expect(view.locator(".wm-x-removed").first).to_have_text("step == 0")
    expect(view.locator(".wm-x-added")).to_contain_text(["step != 0"])
    show(view, "Graph")
    view.get_by_role("button", name="Block.forward").click()
    expect(view.get_by_role("status")).to_contain_text(f"{line_of('self.up(self.norm')}: 8 nodes")
    view.get_by_label("Compile", exact=True).select_option("0")
    show(view, "Time")
    expect(view.locator(".wm-x-icicle").last).to_contain_text("Block ×2")
    show(view, "As Python")
    view.get_by_role("button", name="__resume_at_").click()
    expect(view.get_by_label("Compile", exact=True)).to_have_value("1")


CELL = """%%whymiss run
@torch.compile(backend="eager")
def greet(x, name):
    if name == "</script><img src=x onerror=alert(1)>":
        x = x.cos()
    return x.sin()

for name in ("a", "b"):
    greet(torch.ones(2), name)"""


def test_the_explorer_says_when_its_kernel_has_stopped(lab, page):
    notebook = lab.new(page, "import whymiss as wm\nwm.load('../data/traces/recompiles.log.gz')")
    notebook.run(0)
    shown = notebook.widget(0).locator(".wm-explorer")
    expect(shown).to_contain_text("6th compile")
    page.evaluate(f"{PANEL}.sessionContext.shutdown()")
    shown.locator("select").first.select_option(index=0)
    expect(shown).to_contain_text("The kernel has stopped")


def test_a_cell_opens_on_its_failed_guard_and_decompiles_on_demand(lab, page):
    depyf = "print('depyf' in __import__('sys').modules)"
    notebook = lab.new(page, "%load_ext whymiss\nimport torch", CELL, depyf)
    notebook.run_all()
    view = notebook.output(1).locator(".wm-explorer")
    expect(marked_line(view)).to_have_text(["4"], timeout=2 * MINUTE)
    expect(view).to_contain_text("greet in In[2]")
    expect(view.locator(".wm-x-marked").first).to_contain_text("</script><img src=x")
    expect(notebook.output(2)).to_have_text("False")
    view.get_by_role("group", name="Source").press("ArrowDown")
    expect(marked_line(view)).to_have_text(["6"])
    show(view, "Cache entries")
    expect(view.locator(".wm-x-entry")).to_contain_text(["name == 'b'", "name == 'a'"])
    expect(view.locator(".wm-x-entry").first).to_contain_text("return __compiled_fn_")
    show(view, "As Python")
    page.wait_for_function(
        f"JSON.stringify({PANEL}.content.model.toJSON()).includes('__compiled_fn')"
    )
    assert notebook.errors() == []
