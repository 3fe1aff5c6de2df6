"""`workbench`: the whole tool as one widget."""

from typing import Any

import ipywidgets
from IPython.display import display

from whymiss.views import html, widgets
from whymiss.views.workbench import compile_tab, keys_tab, open_tab, prefix_tab

_TABS = {
    "Compile": compile_tab.tab,
    "Prefix cache": prefix_tab.tab,
    "Keys": keys_tab.tab,
    "Open a file": open_tab.tab,
}
_WITHOUT_A_KERNEL = "The workbench needs a running kernel. Run this cell in JupyterLab to use it."


class Workbench(widgets.Silent):
    def _ipython_display_(self, **_: Any) -> None:
        display(self._repr_mimebundle_(), raw=True)
        still = html.styled(html.empty(_WITHOUT_A_KERNEL), "wm-still")
        display({"text/html": str(still), "text/plain": _WITHOUT_A_KERNEL}, raw=True)


def workbench() -> ipywidgets.Widget:
    """Sweep a model, replay a request log, try a compile key or open a file, with no code."""
    return Workbench([widgets.root(widgets.lazy_tabs(_TABS))])
