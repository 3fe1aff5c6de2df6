"""The workbench's front door, in real JupyterLab."""

import json
import shutil

import pytest
from playwright.sync_api import expect

from tests.paths import FIXTURES, SAMPLES
from tests.prefix.traffic import conversations, text

pytestmark = pytest.mark.browser

TRACES = FIXTURES / "traces" / "2.13"
HINT_FITS = """box => {
    const pen = document.createElement("canvas").getContext("2d");
    pen.font = getComputedStyle(box).font;
    return box.placeholder && pen.measureText(box.placeholder).width < box.clientWidth - 16;
}"""
GROWING = """
from whymiss.results import report_of
from whymiss.render import controls, html
opening = html.closing(report_of(wm.load("../data/multi-lora.jsonl")))
box = controls.text(opening)
controls.root(box)
"""


def upload(page, *paths):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Upload").first.click()
    chooser.value.set_files(paths)


def test_any_file_opens_compares_and_is_saved(lab, page):
    grow = "controls.put(box, opening + 'One more bar')"
    notebook = lab.new(page, "import whymiss as wm; wm.workbench()", GROWING, grow)
    notebook.run(0)
    workbench = notebook.widget(0)
    file, origin = workbench.get_by_label("File", exact=True), workbench.locator(".wm-origin")

    file.fill("nowhere.log")
    file.press("Enter")
    expect(workbench.get_by_role("alert")).to_contain_text("nowhere.log: cannot be read")

    upload(page, TRACES / "cold.log.gz")
    expect(origin).to_have_text("cold.log.gz")
    expect(workbench.get_by_label("tokenizer")).to_be_hidden()
    upload(page, TRACES / "change_dtype.log.gz")
    expect(origin).to_have_text("change_dtype.log.gz")
    workbench.get_by_role("tab", name="Graph").click()
    expect(workbench.get_by_role("group", name="Graph")).to_contain_text("f64[4, 16]")

    workbench.get_by_label("Compare with").select_option("cold.log.gz")
    expect(workbench).to_contain_text("The dtype of x changed from float32 to float64")
    with page.expect_download() as download:
        workbench.get_by_role("button", name="Download report").click()
    assert "From cold.log.gz to change_dtype.log.gz" in download.value.path().read_text()

    notebook.run(1)
    notebook.output(1).get_by_text("Nothing to act on").click()
    notebook.run(2)
    expect(notebook.output(1)).to_contain_text("One more bar")
    expect(notebook.output(1).locator("details[open]")).to_contain_text("support-shipping")


def test_samples_namesakes_and_options_in_the_workbench(lab, page, tmp_path):
    page.set_viewport_size({"width": 1366, "height": 768})
    notebook = lab.new(page, "import whymiss as wm; wm.workbench()")
    notebook.run(0)
    workbench = notebook.widget(0)
    headline = workbench.locator(".wm-headline")

    workbench.get_by_role("button", name="A request log").click()
    expect(workbench.locator(".wm-answer")).to_be_in_viewport(ratio=1)
    assert workbench.get_by_label("num_blocks").evaluate(HINT_FITS)
    workbench.get_by_text("1 note").click()
    expect(workbench.get_by_text("full attention only")).to_contain_text("give the server's groups")

    for name, verdict in [("cold", "missed"), ("warm", "hit")]:
        (tmp_path / name).mkdir()
        log = shutil.copy(SAMPLES / f"vllm/logs/{name}.log", tmp_path / name / "server.log")
        upload(page, log)
        expect(headline).to_contain_text(f"The compile cache {verdict}")
    earlier = headline.element_handle()
    workbench.get_by_role("button", name="Open", exact=True).click()
    earlier.wait_for_element_state("hidden")
    expect(headline).to_be_visible()
    workbench.get_by_label("Compare with").select_option("server.log (1 back)")
    expect(headline).to_contain_text("51 s (miss) became a start in 12 s (hit)")
    expect(workbench.get_by_alt_text("Before and after")).to_be_visible()

    (prompts := tmp_path / "prompts.jsonl").write_text('{"prompt": "Hello"}\n')
    upload(page, prompts)
    expect(headline).to_contain_text("over 1 request")
    workbench.get_by_label("tokenizer").fill("./no/such")
    page.keyboard.press("Enter")
    expect(workbench.get_by_role("alert")).to_contain_text("there is no such folder")


@pytest.mark.slow
def test_a_50_mb_chat_log_is_uploaded_and_its_redacted_report_saved(lab, page, tmp_path):
    prompt = "zebra " + text("system", 3000)
    rows = conversations(240, 12, lambda n, turn: f"It is 10:{turn:02}. " * (n < 9) + prompt)
    (log := tmp_path / "chats.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert log.stat().st_size > 50e6
    notebook = lab.new(page, "import whymiss as wm; wm.workbench()")
    notebook.run(0)
    workbench = notebook.widget(0)

    upload(page, log)
    expect(workbench.locator(".wm-headline")).to_contain_text("over 2,880 requests")
    workbench.get_by_label("redact the report").check()
    workbench.get_by_role("button", name="Save report").click()
    expect(workbench).to_contain_text("chats-redacted-report.html")
    report = (lab.folder / "notebooks" / "chats-redacted-report.html").read_text()
    for kept in ("chats.jsonl", "over 2,880 requests", "volatile_text", "9 of 240 conversations"):
        assert kept in report
    assert "zebra" not in report
