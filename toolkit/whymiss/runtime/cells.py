"""Name a notebook's code by its cell, such as `In[3]`, and not by IPython's made-up file."""

import re
import sys

# Dynamo's comments cut the front off a path.
_FILE = re.compile(r"""[^\s"'(]*ipykernel_\d+[/\\]\d+\.py|<ipython-input-\d+-\w+>""")


def name_of(file: str) -> str:
    number = _numbers().get(file)
    return file if number is None else f"In[{number}]"


def with_cell_names(text: str) -> str:
    """Replace each cell's file in one of torch's messages, guards or graphs."""
    if "ipykernel_" not in text and "<ipython-input-" not in text:
        return text
    by_ending = {file[-24:]: name_of(file) for file in _numbers()}
    return _FILE.sub(lambda found: by_ending.get(found[0][-24:], found[0]), text)


def _numbers() -> dict[str, int]:
    """Return the execution count of each cell that has run, by its file."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(getattr(shell, "compile", None), "_filename_map", {})
