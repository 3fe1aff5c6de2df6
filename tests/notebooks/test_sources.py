"""What holds of every notebook before it runs."""

import re

import nbformat
import pytest

from tests.notebooks import claims, kernel
from tests.paths import NOTEBOOKS
from whymiss.cli.lab import copy_starter_files

PRIVATE_NAME = re.compile(r"from whymiss|import whymiss\.|\bwm\._")
HELPERS = sorted(NOTEBOOKS.glob("course/*.py"))


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


@each(sorted(NOTEBOOKS.glob("*.ipynb")))
def test_it_is_committed_clean_and_uses_only_public_names(path):
    notebook = kernel.read(path)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        assert not cell.get("outputs")
        assert cell.cell_type != "code" or not PRIVATE_NAME.search(cell.source)
        for link in re.findall(r"\]\(([\w./-]+\.ipynb)\)", cell.source):
            assert (NOTEBOOKS / link).exists()


def test_the_helpers_use_only_public_names_and_are_copied_with_the_notebooks(tmp_path):
    assert HELPERS
    copy_starter_files(tmp_path)
    for path in HELPERS:
        assert not PRIVATE_NAME.search(path.read_text())
        assert (tmp_path / path.relative_to(NOTEBOOKS.parent)).read_text() == path.read_text()


@each(claims.LESSONS)
def test_no_cell_asserts_an_answer_or_sets_up_a_cache_folder(path):
    code = "\n".join(cell.source for cell in kernel.read(path).cells if cell.cell_type == "code")
    assert re.findall(r"\bassert|tempfile|CACHE_DIR|TMPDIR", code) == []


@each(claims.LESSONS)
def test_each_claim_follows_a_cell_and_quotes_the_prose(path):
    cells, module = kernel.read(path).cells, claims.module_of(path)
    ids = {cell.id for cell in cells if cell.cell_type == "code"}
    prose = " ".join(" ".join(cell.source for cell in cells if cell.id not in ids).split())
    checks = claims.claims_in(module)
    assert checks
    assert {check.cell for check in checks} | getattr(module, "SLOW", set()) <= ids
    assert [words for check in checks for words in check.says if words not in prose] == []


@each(claims.LESSONS[1:])
def test_each_lesson_has_a_folded_answer_and_a_cheat_to_try(path):
    assert kernel.answer_in(kernel.read(path))
    verdicts = claims.module_of(path).ATTEMPTS.values()
    assert any(verdict.startswith("Not yet") for verdict in verdicts)
