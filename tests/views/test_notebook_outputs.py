"""What a cell keeps once the kernel has gone, and what is left of it after an export."""

import html
import re

import ipywidgets
import pytest
from nbconvert.filters.strings import clean_html

from tests import samples
from tests.paths import SAMPLES
from tests.views.widgets import find
from whymiss import views
from whymiss.app import prefix_tab
from whymiss.views.render.notebook import still_outputs

PICTURES = {"recording": 1, "sweep": 1, "replay": 1, "start-up log": 1, "capture": 1, "tree": 1}


def outputs_of(kind):
    return [output.data for output in still_outputs(views.report_of(samples.sample(kind)), [])]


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


def test_replaying_again_in_the_workbench_leaks_no_widget():
    tab = prefix_tab.tab()
    find(tab, ipywidgets.Combobox)[0].value = str(SAMPLES / "multi-lora.jsonl")
    (button,) = (one for one in find(tab, ipywidgets.Button) if one.description == "Replay")
    counts = []
    for _ in range(3):
        button.click()
        counts.append(len(ipywidgets.widgets.widget._instances))
    assert find(tab, ipywidgets.Accordion)
    assert counts == counts[:1] * 3
