"""What holds of every notebook before it runs."""

import re

import nbformat
import pytest

from tests.notebooks import claims, kernel
from tests.paths import NOTEBOOKS
from whymiss.cli.lab import copy_starter_files

PRIVATE_NAME = re.compile(r"from whymiss|import whymiss\.|\bwm\._")
HELPERS = sorted(NOTEBOOKS.glob("course/*.py"))
# An earlier lesson may use these in their everyday sense.
EVERYDAY_WORDS = {"block", "factor", "step", "turn"}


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


@each(claims.COURSE[1:])
def test_each_lesson_has_a_folded_answer_and_a_cheat_to_try(path):
    assert kernel.answer_in(kernel.read(path))
    verdicts = claims.module_of(path).ATTEMPTS.values()
    assert any(verdict.startswith("Not yet") for verdict in verdicts)


@each(claims.COURSE)
def test_each_lesson_says_what_it_assumes_and_takes_and_links_the_glossary(path):
    opening = kernel.read(path).cells[0].source
    assert re.search(r"This assumes .* It takes about \d+ minutes.*\(glossary.ipynb\)", opening)


@each(claims.COURSE[:9])
def test_each_lesson_opens_on_a_picture(path):
    ids = [cell.id for cell in kernel.read(path).cells if cell.cell_type == "code"]
    assert "picture" in ids[:2]


def test_no_term_of_the_glossary_comes_before_the_place_that_explains_it():
    """That place has it in bold. Headings, links and code do not count."""
    (glossary,) = kernel.read(NOTEBOOKS / "glossary.ipynb").cells
    terms = re.findall(r"^\| (.+?) \|.*\((\S+)\) \|$", glossary.source, re.M)
    prose = {path.name: prose_of(path) for path in claims.COURSE}
    early = []
    for term, lesson in terms:
        use = re.compile(rf"(\*\*)?\b{term}s?\b(?!-)", re.I)
        searched = [lesson] if term in EVERYDAY_WORDS else prose
        where, first = next((name, m) for name in searched if (m := use.search(prose[name])))
        if where != lesson or not first[1]:
            early.append((term, where, first.string[max(first.start() - 30, 0) : first.end()]))
    assert len(terms) > 50
    assert not early, "\n".join(map(str, early))


def prose_of(path):
    text = "\n".join(c.source for c in kernel.read(path).cells if c.cell_type == "markdown")
    return " ".join(re.sub(r"(?m)^#.*|(?s:```.*?```)|`.*?`|\[.*?\]\(.*?\)", "", text).split())
