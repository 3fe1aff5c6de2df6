"""Each control of a lesson's picture, moved in JupyterLab. One kernel serves them all."""

import pytest
from playwright.sync_api import expect

from tests.browser import chromium
from tests.browser.lab import PANEL
from tests.runtime import quick

pytestmark = [pytest.mark.browser, pytest.mark.slow]

SET_UP = f"""
import os
os.environ.update({quick.ENVIRONMENT!r})
import torch
import course
from course import compile_pictures, prefix_pictures
course.hide_dynamo_warnings()

def branching(x):
    y = x * 2
    if y.sum() > 0:
        return y / y.sum()
    return -y

def mended(x):
    y = x * 2
    return torch.where(y.sum() > 0, y / y.sum(), -y)

class Model(torch.nn.Module):
    def forward(self, ids, embeds):
        return (ids.float() if embeds is None else embeds) * 2
"""
WAITS_FOR_A_FILE = """
import time
from course import drawing

def draw(wait):
    while wait and not os.path.exists("go-on"):
        time.sleep(0.05)
    return drawing.Picture(20)

drawing.show(draw, wait=drawing.switch("Wait", False))
"""
# For each picture: its cell, what it says at first, and what it says after each move.
# A slider moves by a number of notches, and any other control is given a value.
PICTURES = {
    "two-caches": (
        "prefix_pictures.two_caches()",
        "The compile cache missed, and the start took 51 s. The prefix cache held 5 of",
        ("The server has started before", True, "The compile cache hit, and the start took 12 s"),
        ("Length of the common prefix", 2, "held 7 of the prompt's 10 tokens"),
    ),
    "guards": (
        "compile_pictures.guards_and_graphs()",
        "Every guard holds",
        ("Second call's factor", 1, "multiply by 3"),
        ("Rows of x", 1, "x has shape [5, 8] factor == 3"),
        ("Second call's factor", -1, "The guard on x fails"),
    ),
    "graph-break": (
        "compile_pictures.graph_break(branching, mended, torch.ones(4))",
        "Graphs compiled: 3.",
        ("Call it with -x too", False, "not compiled yet"),
        ("Use torch.where", True, "Graphs compiled: 1."),
    ),
    "states": (
        "compile_pictures.cache_states()",
        "The first call in the cold state",
        ("State of the caches", 2, "The first call in the disk state"),
    ),
    "padding": (
        "compile_pictures.padding([10, 20, 30, 40, 50, 60])",
        "Graphs: 6. Padding is 0% of the work.",
        ("Graphs allowed", -4, "Graphs: 2. Padding is 22% of the work."),
    ),
    "pending": (
        "compile_pictures.pending_sizes()",
        "8 and 16 stay pending",
        ("Size to compile", 1, "4 stays pending 8 is compiled and captured size 8 8 is done"),
        ("Wait for the capture sizes too", False, "none is pending: the cache is written"),
        ("Size to compile", 1, "8 is only captured 16 is compiled and captured size 16 16 is done"),
    ),
    "keys": (
        "compile_pictures.two_keys()",
        "is a needed miss",
        ("The key holds", "only shift and gain", "is a wrong hit"),
        ("The second start has", "another log level", "is a hit"),
        ("The key holds", "every field", "is a needless miss"),
        ("The second start has", "gain in place of shift", "is a needed miss"),
        ("The key holds", "only the sections that are set", "is a wrong hit"),
    ),
    "guard-check": (
        "compile_pictures.guard_check(Model(), torch.arange(8), torch.ones(8))",
        "The compiled code ran. Outcome: right.",
        ("The call passes", "both", "The uncompiled model ran. Outcome: right."),
        ("Keep the guards", False, "The compiled code ran. Outcome: wrong."),
        ("The call passes", "embeddings", "The compiled code ran. Outcome: crash."),
    ),
    "chain": (
        "prefix_pictures.hash_chain()",
        "6 of the second prompt's 13 tokens hit",
        ("Block size", 1, "4 of the second prompt's 13 tokens hit"),
        ("Second prompt", "the quick brown fox jumps over the fence <b>", "8 of the second"),
    ),
    "adapters": (
        "prefix_pictures.adapter_tree()",
        "each adapter has blocks of its own",
        ("The adapter is in the key", False, "french was served blocks of sql"),
        ("First to arrive", "french", "sql was served blocks of french"),
    ),
    "clock": (
        "prefix_pictures.clock_in_a_prompt()",
        "With 200 tokens before the clock, 192 of",
        ("Tokens before the clock", 2, "With 240 tokens before the clock, 240 of"),
    ),
    "resume": (
        "prefix_pictures.resume_points()",
        "full attention 320, sliding window 0, recurrent 0",
        ("Retention interval", 2, "sliding window 256, recurrent 0"),
        ("Tokens in a step", -4, "sliding window 256, recurrent 256"),
    ),
}


@pytest.fixture(scope="module")
def notebook(server):
    with chromium.offline_page() as (page, errors, blocked):
        cells = (cell for cell, *_ in PICTURES.values())
        notebook = server.new(page, SET_UP, *cells, WAITS_FOR_A_FILE)
        notebook.run_all()
        assert notebook.errors() == []
        yield notebook
    server.stop_kernels()
    assert errors == blocked == []


def output_of(notebook, name):
    return notebook.output(1 + list(PICTURES).index(name))


def move(output, label, to):
    if type(to) is int:
        handle = output.locator(".widget-slider", has_text=label).locator(".noUi-handle")
        for _ in range(abs(to)):
            handle.press("ArrowRight" if to > 0 else "ArrowLeft")
    elif type(to) is bool:
        output.get_by_label(label).set_checked(to)
    elif output.locator(".widget-dropdown", has_text=label).count():
        output.get_by_label(label).select_option(label=to)
    else:
        output.get_by_label(label).fill(to)


@pytest.mark.parametrize("name", PICTURES)
def test_moving_a_control_changes_the_picture(notebook, name):
    output, (_, at_first, *moves) = output_of(notebook, name), PICTURES[name]
    picture = output.locator(".course-picture")
    expect(picture).to_contain_text(at_first)
    controls = picture.locator(".widget-slider, select, input").count()
    assert controls == len({label for label, *_ in moves})
    for label, to, says in moves:
        drawing = picture.locator("svg").text_content()
        move(picture, label, to)
        expect(picture).to_contain_text(says)
        expect(picture.locator("svg")).not_to_have_text(drawing)
        expect(picture.get_by_text("Working…")).to_be_hidden()


def test_the_still_copy_is_hidden_and_the_ink_follows_the_theme(notebook):
    output = output_of(notebook, "chain")
    heading = output.locator("svg text", has_text="First prompt")
    expect(output.locator("img")).to_have_count(1)
    expect(output.locator("img")).to_be_hidden()
    notebook.theme("Dark")
    expect(heading).to_have_css("fill", "rgb(255, 255, 255)")
    notebook.theme("Light")
    expect(heading).not_to_have_css("fill", "rgb(255, 255, 255)")


def test_a_picture_that_is_being_drawn_says_so(notebook, server):
    output = notebook.output(1 + len(PICTURES))
    move(output, "Wait", True)
    try:
        expect(output.get_by_text("Working…")).to_be_visible()
    finally:
        (server.folder / "notebooks" / "go-on").touch()
    expect(output.get_by_text("Working…")).to_be_hidden()


def test_a_reopened_notebook_shows_the_still_copy_and_no_error(notebook, server):
    page = notebook.page.context.browser.new_page()
    small = server.new(page, "from course import prefix_pictures\nprefix_pictures.hash_chain()")
    small.run_all()
    path = small.save()
    page.evaluate(f"{PANEL}.sessionContext.shutdown()")
    output = server.open(page, path).output(0)
    expect(output.locator(".lm-Panel.jupyter-widgets").first).to_be_attached()
    expect(output.locator("img")).to_be_visible()
    assert output.inner_text().strip() == ""
