"""Settings for a lesson's kernel. Each can be made again without harm."""

import logging
import os
import re

import pandas as pd
from IPython import get_ipython

from course.scratch import empty_folder

# nbconvert's sanitiser prints these tags as text, and pandas' stylesheet with them.
_STAND_INS = {
    r"(?s)<style.*?</style>|</?t(head|body)>": "",
    r"<th\b([^>]*)>": r"<td\1><b>",
    r"</th>": "</b></td>",
    r"<(/?)p>": r"<\1div>",
}


def use_plain_tables() -> None:
    """Show each DataFrame in markup that survives an export, with its text whole."""
    formatter = get_ipython().display_formatter.formatters["text/html"]
    formatter.for_type(pd.DataFrame, _plain_table)


def use_scalar_kernels() -> None:
    """Build CPU kernels without vector instructions, which takes far less time.

    It counts only before the kernel's first compile.
    """
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")


def use_private_compile_cache() -> None:
    """Give Inductor a new, empty cache folder in place of your own."""
    from torch._inductor import config

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(empty_folder())
    config.cpp_cache_precompile_headers = False  # They ignore that variable.


def hide_dynamo_warnings() -> None:
    """Keep Dynamo's long warnings out of cells that provoke them on purpose."""
    logging.getLogger("torch._dynamo").setLevel(logging.ERROR)


def _plain_table(table: pd.DataFrame) -> str:
    with pd.option_context("display.max_colwidth", None):
        markup = table._repr_html_()
    for pattern, stand_in in _STAND_INS.items():
        markup = re.sub(pattern, stand_in, markup)
    return markup
