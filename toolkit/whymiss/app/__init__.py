"""Provide `workbench`, the whole tool as one widget."""

from typing import Any

import ipywidgets

from whymiss.app import compile_tab, keys_tab
from whymiss.app.open_tab.tab import OpenTab
from whymiss.render import controls, html, notebook
from whymiss.report import Remark

_TABS = {"Open a file": OpenTab, "Compile": compile_tab.tab, "Keys": keys_tab.tab}
_WITHOUT_A_KERNEL = "The workbench needs a running kernel. Run this cell in JupyterLab to use it."


class Workbench(controls.Silent):
    def _ipython_display_(self, **_: Any) -> None:
        still = html.section(Remark(_WITHOUT_A_KERNEL, "empty"))
        output = notebook.markup_output(still, _WITHOUT_A_KERNEL)
        notebook.display_both([output], controls.Silent(self.children))


def workbench() -> ipywidgets.Widget:
    """Open any file, sweep a model or try a compile key, with no code."""
    tabs = controls.lazy(ipywidgets.Tab, list(_TABS.items()))
    if compile_tab.running():
        tabs.selected_index = list(_TABS).index("Compile")
    return Workbench([controls.root(tabs)])
