"""Results and the workbench in a real kernel with the versions that Colab pins.

Colab's own page is not here. Its module is imitated, which is all that whymiss looks for.
"""

import os
import subprocess
import sys
import tomllib

import nbformat
import pytest
from nbclient import NotebookClient
from packaging.requirements import Requirement

from tests.paths import SAMPLES

PINS = {"ipywidgets": "7.7.1", "ipykernel": "6.17.1", "ipython": "7.34.0"}
THEIR_DEPENDENCIES = ["ipython_genutils", "backcall", "pickleshare", "decorator", "nest_asyncio"]

SET_UP = """
import sys, types, ipykernel, ipywidgets
sys.modules["google.colab"] = types.ModuleType("colab")
import whymiss as wm
print(ipywidgets.__version__, ipykernel.__version__)
"""
RESULTS = [
    "wm.replay('multi-lora.jsonl')",
    "wm.load('traces/recompiles.log.gz')",
    "wm.load('sweep-tiny.json.gz')",
    "wm.investigate('vllm')",
    "bench = wm.workbench(); bench",
]
USE_THE_WORKBENCH = """
def find(widget, kind):
    inside = [one for child in getattr(widget, "children", ()) for one in find(child, kind)]
    return [widget] * isinstance(widget, kind) + inside
next(one for one in find(bench, ipywidgets.Button) if one.description == "A request log").click()
panels = find(bench, ipywidgets.Accordion)[-1]
for index in range(len(panels.children)):
    panels.selected_index = index
for index in (1, 2):
    find(bench, ipywidgets.Tab)[0].selected_index = index
print(*(one.value for one in find(bench, ipywidgets.HTML) if "<style" not in one.value))
"""


def test_installing_leaves_the_pins_in_place():
    project = tomllib.loads((SAMPLES.parent / "pyproject.toml").read_text())["project"]
    ours = {one.name: one.specifier for one in map(Requirement, project["dependencies"])}
    assert [name for name, version in PINS.items() if version not in ours[name]] == []


@pytest.mark.slow
def test_results_and_the_workbench_work_under_the_pins(tmp_path, monkeypatch):
    wanted = [*(f"{name}=={version}" for name, version in PINS.items()), *THEIR_DEPENDENCIES]
    install = ["pip", "install", "--quiet", "--no-deps", "--target", tmp_path, *wanted]
    subprocess.run([sys.executable, "-m", *install], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    cells = list(map(nbformat.v4.new_code_cell, [SET_UP, *RESULTS, USE_THE_WORKBENCH]))
    NotebookClient(notebook := nbformat.v4.new_notebook(cells=cells)).execute(cwd=SAMPLES)
    first, *results, last = (cell.outputs for cell in notebook.cells)
    assert first[-1].text == "7.7.1 6.17.1\n"
    for (output,) in results:
        assert {"application/vnd.jupyter.widget-view+json", "text/html"} <= output.data.keys()
    shown = "".join(output.text for output in last)
    for words in ("The best fix", "tokens no longer computed", "Press Run", "Press Start"):
        assert words in shown
    assert "wm-error" not in shown
