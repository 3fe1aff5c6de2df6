"""The Compile and Keys tabs, driven through their widgets with real workers."""

import pytest

from tests.rendering import markup
from tests.runtime import quick
from whymiss.app.compile_tab import CompileTab
from whymiss.app.keys_tab import KeysTab

pytestmark = pytest.mark.slow


def run(tab):
    with quick.workers():
        tab.buttons.run_button.click()
        tab.buttons.wait()


def test_run_continues_a_cancelled_sweep():
    tab = CompileTab()
    for state, box in tab.form.states.items():
        box.value = state == "cold"
    tab.progress.observe(cancel := lambda _: tab.buttons.cancel(), "value")
    run(tab)
    first, missing = tab.result.table.seconds
    assert first > 0 and not missing > 0
    tab.progress.unobserve(cancel, "value")
    activities = []
    tab.buttons.status.observe(lambda change: activities.append(change.new), "value")
    run(tab)
    kept, added = tab.result.table.seconds
    assert kept == first and added > 0
    assert not any("(1, 8)" in activity for activity in activities)


def test_a_mistyped_variable_is_called_that(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    tab = CompileTab()
    tab.form.model.value = "nett"
    run(tab)
    assert "There is no variable or folder named nett" in markup(tab)


def test_a_start_with_nothing_changed_blames_no_change():
    tab = KeysTab()
    run(tab)
    tab.config["scale"].label, tab.policy["Save after"].label = "2", "capture sizes too"
    run(tab)
    run(tab)
    assert [found.cause for found in tab.starts[-1].findings] == ["absent"]
    assert "Save after: capture sizes too; scale: 2" in markup(tab)
    assert "from 1 to 2" not in markup(tab)
