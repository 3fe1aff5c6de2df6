"""Each notebook runs in one kernel, as it would in a class, and is then exported."""

import html
import re

import pytest
from nbconvert import HTMLExporter
from nbconvert.filters.strings import clean_html

from tests.notebooks import claims, kernel
from tests.paths import NOTEBOOKS, ROOT
from tests.runtime import quick
from whymiss.cli.lab import copy_starter_files

pytestmark = pytest.mark.slow

TEMPLATES = sorted(NOTEBOOKS.glob("investigate-*.ipynb"))
REPEATED_BLOCKS = """
import torch

class Block(torch.nn.Module):
    def forward(self, x):
        return x + (x * 2).sin().cos().relu()

model = torch.nn.Sequential(*(Block() for _ in range(12)))

def WORK():
    with torch.no_grad():
        return torch.compile(model, backend="eager")(torch.ones(4))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """As `whymiss lab` makes it. Kernels get no download, and must leave torch's cache empty."""
    copy_starter_files(tmp_path)
    (temporary := tmp_path / "tmp").mkdir()
    settings = {"HF_HUB_OFFLINE": 1, "OMP_NUM_THREADS": 1, "TMPDIR": temporary}
    for name, value in (settings | quick.ENVIRONMENT).items():
        monkeypatch.setenv(name, str(value))
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.delenv(name)  # torch then keeps its cache under TMPDIR.
    yield tmp_path / "notebooks"
    assert [path for path in temporary.glob("torchinductor_*/**/*") if path.is_file()] == []


@pytest.mark.parametrize("path", claims.LESSONS, ids=lambda path: path.stem)
def test_a_lesson_says_what_happens_whichever_cells_run_again(path, folder):
    lesson = claims.module_of(path)
    with kernel.session(path, folder) as session:
        for id in session.cells:
            run_and_check(session, id, lesson)
        check_export(session.notebook)
        check_outputs_read_well(session.notebook)
        if "exercise" in session.cells:
            check_exercise(session, lesson.ATTEMPTS)
        # Backwards, so that each cell meets what it and all the later ones left behind.
        for id in reversed(session.cells):
            if id not in getattr(lesson, "SLOW", ()):
                run_and_check(session, id, lesson)


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_template_runs_and_keeps_its_pictures(path, folder):
    with kernel.session(path, folder) as session:
        for id in session.cells:
            session.run(id)
    check_export(session.notebook)


def test_the_template_sizes_the_server_for_the_mended_log(folder):
    with kernel.session(NOTEBOOKS / "investigate-low-hit-rate.ipynb", folder) as session:
        shown = {id: session.run(id) for id in session.cells}
        gain = "print(mended.sizing().query('recommended').hit_rate.item() / found.replay.hit_rate)"
        assert float(session.execute(gain)) > 2
    assert "Recommended: a GPU pool of" in shown["sizing"]


def test_the_template_measures_a_faster_start_for_work_that_it_is_given(folder):
    with kernel.session(NOTEBOOKS / "investigate-slow-start.ipynb", folder) as session:
        shown = {id: session.run(id) for id in session.cells}
        assert "Set WORK" in shown["faster-start"]
        session.execute(REPEATED_BLOCKS)
        assert "compile each" in session.run("faster-start")


def run_and_check(session, id, lesson):
    shown = session.run(id)
    session.execute(
        f"__import__('site').addsitedir({str(ROOT)!r})\n"
        f"__import__('importlib').import_module({claims.__name__!r})"
        f".check_in_kernel({lesson.__name__!r}, {id!r}, {shown!r}, globals());"
    )


def check_exercise(session, attempts):
    assert kernel.text_of(session.cells["check"].outputs).startswith("Not yet: ")
    for attempt, expected in ({kernel.answer_in(session.notebook): "Right: "} | attempts).items():
        session.run("exercise")
        session.execute(attempt)
        verdict = " ".join(session.run("check").split())
        word, _, reason = expected.partition(": ")
        assert verdict.startswith(word) and reason in verdict, f"{attempt}\ngot: {verdict}"


def check_export(notebook):
    """With nbconvert's own sanitiser, which is stricter than that of `whymiss lab`."""
    page, _ = HTMLExporter(sanitize_html=True).from_notebook_node(notebook)
    pictures = [data for data in outputs(notebook, "data") if "image/png" in data]
    assert len(re.findall(r'<img [^>]*src="data:image/png', page)) == len(pictures) > 0


def check_outputs_read_well(notebook):
    """The export prints each tag that it does not allow, be it a picture or a stylesheet."""
    for data in outputs(notebook, "data"):
        assert words(clean_html(markup := data.get("text/html", ""))) == words(markup)
    assert "stderr" not in outputs(notebook, "name")


def outputs(notebook, field):
    found = (output for cell in notebook.cells for output in cell.get("outputs", []))
    return [output[field] for output in found if field in output]


def words(markup):
    return html.unescape(re.sub(r"<[^>]*>", "", markup)).split()
