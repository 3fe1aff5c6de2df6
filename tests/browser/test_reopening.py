"""What a notebook shows once the kernel that ran it has gone."""

import os
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient
from playwright.sync_api import expect

from tests.browser.lab import KERNEL, PANEL

pytestmark = pytest.mark.browser

REPLAY = "import whymiss as wm\nwm.replay('../data/multi-lora.jsonl')"
BYTECODE = "wm.load('../data/sweep-tiny.json.gz').recording((1, 8), 'cold').bytecode('0/0')"


def expect_a_still_copy(output, words, pictures):
    """Check what can be seen, once JupyterLab has given up on the widget."""
    expect(
        output.locator(".lm-Panel .jupyter-widgets, .lm-Panel.jupyter-widgets").first
    ).to_be_attached()
    expect(output).to_contain_text(words, use_inner_text=True)
    expect(output.locator("img:visible")).to_have_count(pictures)
    assert "Error displaying" not in output.inner_text()
    assert "Loading widget" not in output.inner_text()


def test_a_saved_notebook_keeps_its_pictures_and_the_workbench_its_result(lab, page):
    notebook = lab.new(page, REPLAY, "wm.workbench()", BYTECODE)
    notebook.run_all()
    notebook.widget(2).get_by_role("button", name="Show source").click()
    expect(notebook.widget(2)).to_contain_text("def forward(")
    replay, workbench = notebook.output(0), notebook.output(1)
    replay.get_by_text("What if", exact=True).click()
    expect(replay.locator(".wm-live")).to_contain_text("tokens no longer computed")
    replay.get_by_label("Search").fill("french-returns")
    expect(replay.locator(".wm-live")).to_contain_text("Request french-returns hit")
    workbench.get_by_label("File", exact=True).fill("../data/sweep-tiny.json.gz")
    page.keyboard.press("Enter")
    expect(workbench.locator(".wm-live img.wm-figure")).to_be_visible()
    notebook.run(1)
    expect(workbench.locator(".wm-live img.wm-figure")).to_be_visible()
    expect(workbench.locator("img:visible")).to_have_count(1)

    path = notebook.save()
    page.evaluate(f"{PANEL}.sessionContext.shutdown()")
    notebook = lab.open(page, path)
    expect_a_still_copy(notebook.output(0), "tokens no longer computed", pictures=2)
    expect_a_still_copy(notebook.output(0), "Request french-returns hit", pictures=2)
    expect(notebook.output(0).get_by_role("heading", name="What if")).to_be_visible()
    expect_a_still_copy(notebook.output(1), "sweep-tiny.json.gz", pictures=1)
    expect_a_still_copy(notebook.output(2), "def forward(", pictures=0)

    # An edit from outside breaks the notebook's signature, so it is no longer trusted.
    saved = nbformat.read(lab.folder / path, 4)
    saved.cells[0].source += " "
    nbformat.write(saved, lab.folder / "notebooks/untrusted.ipynb")
    output = lab.open(page, "notebooks/untrusted.ipynb").output(0)
    expect(output.locator("img:visible")).to_have_count(2)
    assert "Error displaying" not in output.inner_text()
    assert "JavaScript" not in output.inner_text()


def test_the_workbenchs_still_copy_has_each_picture_in_its_place(lab, page):
    notebook = lab.new(page, "import whymiss as wm\nwm.workbench()", REPLAY)
    notebook.run_all()
    notebook.output(0).get_by_label("File", exact=True).fill("../data/multi-lora.jsonl")
    page.keyboard.press("Enter")
    expect(notebook.output(0).locator(".wm-tree")).to_be_visible()
    expect(notebook.output(0).locator("img")).to_have_count(2)
    workbench, replay = (
        [
            "picture" if "image/png" in one.data else "text"
            for one in cell.outputs
            if {"image/png", "text/html"} & set(one.data)
        ]
        for cell in nbformat.read(lab.folder / notebook.save(), 4).cells
    )
    assert workbench[1:] == replay == ["text", "picture", "text", "picture", "text"]


def test_widgets_from_saved_state_give_way_to_the_still_copy(lab, page):
    cells = [nbformat.v4.new_code_cell(REPLAY)]
    saved = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": KERNEL})
    NotebookClient(saved).execute(cwd=lab.folder / "notebooks")
    nbformat.write(saved, path := lab.folder / "notebooks/executed.ipynb")
    settings = os.environ | {"JUPYTER_DATA_DIR": str(lab.folder.parent / "JUPYTER_DATA_DIR")}
    subprocess.run([sys.executable, "-m", "jupyter", "trust", path], env=settings, check=True)
    output = lab.open(page, "notebooks/executed.ipynb").output(0)
    expect(output.locator(".wm-live")).to_be_attached()
    expect_a_still_copy(output, "run the cell", pictures=2)
