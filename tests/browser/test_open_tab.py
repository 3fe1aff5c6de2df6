import pytest
from playwright.sync_api import expect

from tests.paths import FIXTURES

pytestmark = pytest.mark.browser


def test_any_file_opens_in_its_own_view(lab, page):
    lab.new(page, "import whymiss as wm; wm.workbench()").run_all()
    page.get_by_role("tab", name="Open a file").click()
    workbench = page.locator(".wm-live").first

    def open_typed(path):
        workbench.get_by_label("File", exact=True).fill(str(path))
        workbench.get_by_role("button", name="Open", exact=True).click()

    open_typed("nowhere.log")
    expect(workbench.get_by_role("alert")).to_contain_text("nowhere.log: cannot be read")

    open_typed("../data/multi-lora.jsonl")
    expect(workbench.locator(".wm-tree-port canvas")).to_be_visible()

    with page.expect_file_chooser() as chooser:
        workbench.get_by_role("button", name="Upload").first.click()
    chooser.value.set_files(FIXTURES / "traces" / "2.13" / "change_dtype.log.gz")
    workbench.get_by_label("Details of").select_option(index=1)
    workbench.get_by_role("tab", name="FX graph").click()
    expect(workbench.locator("pre.wm-code:visible")).to_contain_text("f64[4, 16]")

    workbench.get_by_label("Earlier").fill(str(FIXTURES / "traces" / "2.13" / "cold.log.gz"))
    workbench.get_by_role("button", name="Open", exact=True).click()
    expect(workbench).to_contain_text("The dtype of x changed from float32 to float64")
    workbench.get_by_text("Evidence").click()
    expect(workbench.get_by_text("dtype=torch.float32 -> dtype=torch.float64")).to_be_visible()

    workbench.get_by_role("button", name="Save report").click()
    expect(workbench).to_contain_text("Saved ")
    assert len(list(lab.folder.glob("notebooks/whymiss-report-*.html"))) == 1
