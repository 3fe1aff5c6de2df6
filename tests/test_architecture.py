"""The rules of CONTRIBUTING.md that import-linter cannot hold."""

import ast
import functools
import graphlib
import re
import subprocess
import sys

import grimp
import pytest

import whymiss as wm
from tests.paths import ROOT

PACKAGE = ROOT / "toolkit" / "whymiss"


@functools.cache
def modules():
    paths = sorted(PACKAGE.rglob("*.py"))
    return [(path.relative_to(PACKAGE).as_posix(), ast.parse(path.read_text())) for path in paths]


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body.clear()  # It never runs.
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_module_is_in_an_import_circle():
    """The layers in pyproject.toml hold between packages. This holds inside them."""
    graph = grimp.build_graph("whymiss", exclude_type_checking_imports=True, cache_dir=None)
    imported = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert set(graphlib.TopologicalSorter(imported).static_order()) == graph.modules


def test_no_view_is_told_to_redact():
    def takes_the_flag(tree):
        return any(isinstance(node, ast.arg) and node.arg == "redact" for node in ast.walk(tree))

    takers = {
        name for name, tree in modules() if takes_the_flag(tree) and not name.startswith("cli/")
    }
    assert takers == {"report.py", "results.py"}


def test_torchs_private_apis_stay_in_one_place():
    def uses_them(tree):
        attributes = (
            ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)
        )
        return any(
            re.match(r"torch(\.\w+)*\._(?!_)", name) for name in (*imports(tree), *attributes)
        )

    users = [name for name, tree in modules() if uses_them(tree)]
    assert users
    assert [name for name in users if not name.startswith("runtime/internals/")] == []


@pytest.mark.parametrize("arguments", [["-c", "import whymiss"], ["-m", "whymiss", "--help"]])
def test_starting_loads_neither_torch_nor_matplotlib(arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert re.search(r"\| +whymiss$", loaded, re.M)
    assert not re.search(r"\| +(torch|matplotlib|pandas|depyf)$", loaded, re.M)


def test_every_public_name_exists_and_is_documented():
    pytest.importorskip("torch")
    manual = (ROOT / "docs" / "api.md").read_text()
    for name in wm.__all__:
        assert getattr(wm, name).__doc__
        assert f"wm.{name}" in manual


def test_every_cause_is_documented():
    manual = (ROOT / "docs" / "causes.md").read_text()
    assert [cause for cause in wm.Cause if f"| `{cause}` |" not in manual] == []
