"""Bytecode on demand and the live tree, in JupyterLab."""

import pytest
from playwright.sync_api import expect

from tests.browser.lab import MINUTE
from tests.deployments.kv_events import Publisher, message, stored
from tests.paths import FIXTURES

pytestmark = pytest.mark.browser

SHOW_BYTECODE = f"""
import msgspec, sys
sys.modules["torch"] = None
from whymiss.compiles.results import Bytecode
from whymiss.compiles.bytecode.analysis import BytecodeAnalysis
from whymiss.compiles.bytecode.frames import FrameCode
saved = open({str(FIXTURES / "bytecode" / "python3.13.json")!r}).read()
Bytecode(BytecodeAnalysis(msgspec.json.decode(saved, type=FrameCode)))
"""


def test_source_is_a_key_press_away(lab, page):
    notebook = lab.new(page, SHOW_BYTECODE)
    notebook.run_all()
    view = notebook.output(0).locator(".wm-live")
    expect(view).to_contain_text("Transformed bytecode", timeout=MINUTE)
    view.get_by_role("button", name="Show source").press("Enter")
    source, raw = view.locator(".wm-decompiled pre").first, view.locator("details pre")
    expect(source).to_contain_text("if graph_out_0[0]:", timeout=MINUTE)
    expect(source).not_to_contain_text("record_pregraph")
    expect(view).to_contain_text("reading aid")
    view.locator("summary").click()
    expect(raw).to_be_visible()
    expect(raw).to_contain_text("record_pregraph")


def test_the_tree_follows_a_server_while_a_cell_runs(lab, page):
    with Publisher() as vllm:
        listen = f"import time, whymiss as wm\nlive = wm.listen({vllm.endpoint!r})\nlive"
        notebook = lab.new(page, listen, "while len(live.blocks) < 4: time.sleep(0.1)")
        notebook.run(0)
        view = notebook.output(0)
        expect(view).to_contain_text("No block has been stored yet", timeout=MINUTE)
        notebook.run(1, wait=False)
        vllm.wait_for_a_subscriber()
        vllm.send(message(0, stored(1, 2), stored(3, lora_name="<b>sql</b>")))
        expect(view.locator(".wm-legend")).to_contain_text("<b>sql</b>", timeout=MINUTE)
        expect(view.locator("canvas[data-view]")).to_be_visible()
        vllm.send(message(2, stored(4, parent=2)))
        expect(view).to_contain_text("a gap of 1 message", timeout=MINUTE)
        view.get_by_role("button", name="Stop listening").click()
        expect(view).to_contain_text("Stopped listening", timeout=MINUTE)
    assert notebook.errors() == []
