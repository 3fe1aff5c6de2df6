"""Every notebook runs from top to bottom. The lessons assert their own claims."""

import re
import shutil

import nbformat
import pytest
from nbclient import NotebookClient
from nbconvert import HTMLExporter

from tests.paths import NOTEBOOKS, SAMPLES

every_notebook = pytest.mark.parametrize(
    "path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem
)


@every_notebook
def test_it_is_committed_clean_and_uses_only_public_names(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        assert not cell.get("outputs")
        if cell.cell_type == "code":
            assert not re.search(r"from whymiss|import whymiss\.|\bwm\._", cell.source)
        for link in re.findall(r"\]\(([\w./-]+\.ipynb)\)", cell.source):
            assert (NOTEBOOKS / link).exists()


@pytest.mark.slow
@every_notebook
def test_it_runs_with_no_download_and_keeps_its_pictures_when_exported(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    shutil.copytree(SAMPLES, tmp_path / "data")
    (folder := tmp_path / "notebooks").mkdir()
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": folder}}).execute()
    page, _ = HTMLExporter().from_notebook_node(notebook)
    assert re.search(r'<img [^>]*src="data:image/png', page)
