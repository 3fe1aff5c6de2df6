"""The template works on each kind of file that it asks for, with only its first cell changed."""

import nbformat
import pytest

from tests.paths import FIXTURES, NOTEBOOKS, SAMPLES

LOGS, CACHE = SAMPLES / "vllm" / "logs", SAMPLES / "vllm" / "torch_compile_cache"
TRACES = FIXTURES / "traces" / "2.13"


@pytest.mark.parametrize(
    ("path", "earlier", "causes"),
    [
        (LOGS / "warm.log", None, set()),
        (LOGS / "config-changed.log", LOGS / "cold.log", {"setting"}),
        (CACHE, None, {"setting"}),
        (TRACES / "cold.log.gz", None, {"first_compile"}),
        (TRACES / "change_dtype.log.gz", TRACES / "cold.log.gz", {"dtype"}),
    ],
)
def test_it_names_the_causes_and_writes_a_report(path, earlier, causes, tmp_path):
    notebook = nbformat.read(NOTEBOOKS / "investigate-slow-start.ipynb", as_version=4)
    _, *cells = (cell.source for cell in notebook.cells if cell.cell_type == "code")
    names = {"PATH": path, "EARLIER": earlier, "REPORT": tmp_path / "report.html", "display": repr}
    names["WORK"] = None
    exec("\n".join(cells), names)
    assert set(names["steps"]["cause"]) == causes
    assert names["REPORT"].read_text().startswith("<!doctype html>")
