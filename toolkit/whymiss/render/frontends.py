"""What the notebook's front end can do, as far as its kernel can tell."""

import sys

from IPython.core.getipython import get_ipython


def hides_outputs() -> bool:
    """Tell whether a widget can hide the outputs before it, which needs Jupyter's own page."""
    is_vs_code = "__vsc_ipynb_file__" in getattr(get_ipython(), "user_ns", {})
    return not is_vs_code and not _is_colab()


def follows_threads() -> bool:
    """Tell whether a widget shows a change that a background thread made."""
    return not _is_colab()


def _is_colab() -> bool:
    return "google.colab" in sys.modules
