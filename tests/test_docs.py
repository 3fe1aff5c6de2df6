"""The manual stays short, its examples run, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.paths import ROOT, SAMPLES

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page, language):
    """A block that needs a server or a download says `no-run` after its language."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(page):
    lines = "".join(examples(page, "sh")).splitlines()
    return [line for line in lines if line.startswith("whymiss ") and " data/" in line]


def pages_with(found):
    pages = [page for page in PAGES if found(page)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(SAMPLES, tmp_path / "data")
    return tmp_path


@pytest.mark.slow
@pages_with(lambda page: examples(page, "python"))
def test_python_examples_run(page, folder):
    (folder / "example.py").write_text("\n".join(examples(page, "python")))
    ended = subprocess.run([sys.executable, "example.py"], cwd=folder, capture_output=True)
    assert ended.returncode == 0, ended.stderr.decode()


@pytest.mark.slow
@pages_with(commands)
def test_commands_on_the_samples_run(page, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for command in commands(page):
        ended = subprocess.run(
            command, shell=True, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True
        )
        failed_on_purpose = ended.returncode == 1 and b"failing on" in ended.stderr
        assert ended.returncode == 0 or failed_on_purpose, ended.stderr.decode()


@pages_with(bool)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]


@pytest.mark.parametrize(
    ("patterns", "budget"),
    [(["README.md", "docs/guides/*.md"], 4_500), (["docs/*.md"], 12_800)],
    ids=["readme and guides", "reference"],
)
def test_the_manual_stays_within_its_word_budget(patterns, budget):
    pages = [page for pattern in patterns for page in ROOT.glob(pattern)]
    assert sum(len(page.read_text().split()) for page in pages) <= budget


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    names = [page.relative_to(ROOT).as_posix() for page in (ROOT / "docs").rglob("*.md")]
    assert [name for name in names if f"]({name})" not in readme] == []
