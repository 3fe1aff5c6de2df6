"""A notebook in one kernel, whose cells can run in any order."""

import re
from contextlib import contextmanager

import nbformat
from nbclient import NotebookClient


class Session:
    def __init__(self, notebook, client):
        self.notebook = notebook
        """As JupyterLab would save it: each cell has the outputs of its latest run."""
        self.cells = {cell.id: cell for cell in notebook.cells if cell.cell_type == "code"}
        self._client = client

    def run(self, id):
        """Run a cell, and give the text of its outputs."""
        self.cells[id].outputs = self._outputs_of(self.cells[id].source)
        return text_of(self.cells[id].outputs)

    def execute(self, source):
        """Run code that is in no cell, and give the text of its outputs."""
        return text_of(self._outputs_of(source))

    def _outputs_of(self, source):
        history = self._client.nb.cells
        history.append(nbformat.v4.new_code_cell(source))
        return self._client.execute_cell(history[-1], len(history) - 1).outputs


@contextmanager
def session(path, folder):
    """Open a notebook as if it were in `folder`."""
    client = NotebookClient(nbformat.v4.new_notebook(), timeout=900, kernel_name="python3")
    client.reset_execution_trackers()
    with client.setup_kernel(cwd=str(folder)):
        yield Session(read(path), client)


def read(path):
    return nbformat.read(path, as_version=4)


def text_of(outputs):
    parts = (each.get("text") or each.get("data", {}).get("text/plain", "") for each in outputs)
    return " ".join(" ".join(parts).split())


def answer_in(notebook):
    """The code that is folded away under an exercise."""
    (cell,) = (cell for cell in notebook.cells if cell.id == "answer")
    return re.fullmatch(r"<details>.*```python\n(.*?)```.*</details>", cell.source, re.S)[1]
