"""What a cell keeps once the kernel has gone, and what is left of it after an export."""

import html
import re
import sys
from types import ModuleType

import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from nbconvert.filters.strings import clean_html

from tests import samples
from whymiss.render.notebook import CellOutput, _fitted, still_outputs
from whymiss.results import report_of

PICTURES = {
    "recording": 1,
    "recordings": 1,
    "sweep": 1,
    "sweeps": 1,
    "start-up logs": 1,
    "replay": 2,
    "replays": 2,
    "start-up log": 1,
    "capture": 1,
    "tree": 1,
}


def outputs_of(kind):
    return [output.data for output in still_outputs(report_of(samples.sample(kind)), [])]


def words(markup):
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


@pytest.mark.parametrize("kind", samples.KINDS)
def test_pictures_are_outputs_and_the_export_changes_no_word(kind):
    outputs = outputs_of(kind)
    assert sum("image/png" in output for output in outputs) == PICTURES.get(kind, 0)
    for markup in (output["text/html"] for output in outputs if "text/html" in output):
        assert words(clean_html(markup)) == words(markup)


def test_labels_and_marks_need_no_styles():
    (markup,) = (output["text/html"] for output in outputs_of("explanation"))
    assert "■ volatile_text ▌ first difference" in words(markup)
    assert re.search("<b>[^<]+</b>", clean_html(markup).rpartition("▌")[2])
    assert "Advice: " in words(outputs_of("recordings")[0]["text/html"])


def test_a_picture_that_has_no_room_leaves_its_description_in_its_place():
    outputs = [
        CellOutput(data, {})
        for n in range(7)
        for data in ({"text/html": f"caption {n}. "}, {"image/png": "", "text/plain": f"chart {n}"})
    ]
    *fitting, last = _fitted(outputs)
    assert [one.data.get("text/html") or one.data["text/plain"] for one in fitting] == [
        said for n in range(6) for said in (f"caption {n}. ", f"chart {n}")
    ]
    assert (
        words(last.data["text/html"]) == "caption 6. This copy had no room for a picture: chart 6"
    )


@pytest.mark.parametrize("host", ["VS Code", "Colab"])
def test_a_host_that_cannot_hide_outputs_gets_one(host, monkeypatch):
    shell = InteractiveShell.instance()
    if host == "Colab":
        monkeypatch.setitem(sys.modules, "google.colab", ModuleType("colab"))
    else:
        monkeypatch.setitem(shell.user_ns, "__vsc_ipynb_file__", "a.ipynb")
    try:
        with capture_output() as captured:
            samples.sample("tree")._ipython_display_()
    finally:
        InteractiveShell.clear_instance()
    (output,) = captured.outputs
    assert "application/vnd.jupyter.widget-view+json" in output.data
    assert output.data["text/html"].count("<img") == 1
