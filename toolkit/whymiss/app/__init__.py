"""Provide `workbench`, the whole tool as one widget."""

from functools import cache
from typing import Any

import ipywidgets

from whymiss.app.compile_tab import CompileTab
from whymiss.app.keys_tab import KeysTab
from whymiss.app.open_tab.tab import OpenTab
from whymiss.render import controls, html, notebook
from whymiss.report import Remark

_TABS = {"Open a file": OpenTab, "Compile": CompileTab, "Keys": KeysTab}
_WITHOUT_A_KERNEL = (
    "The workbench needs a running kernel, so run this cell to use it. Any result below is a still "
    "copy of what it last showed."
)


class Workbench(controls.Silent):
    def _ipython_display_(self, **_: Any) -> None:
        still = html.section(Remark(_WITHOUT_A_KERNEL, "empty"))
        output = notebook.markup_output(still, _WITHOUT_A_KERNEL)
        notebook.display_both([output], controls.Silent(self.children))


def workbench() -> ipywidgets.Widget:
    """Open any file, sweep a model or try a compile key, with no code.

    A kernel has one workbench, so calling this again keeps its results and its running work.
    """
    if not _the_workbench().comm:  # It was closed.
        _the_workbench.cache_clear()
    return _the_workbench()


@cache
def _the_workbench() -> Workbench:
    tabs = controls.lazy(ipywidgets.Tab, list(_TABS.items())).add_class("wm-workbench")
    return Workbench([controls.root(tabs)])
