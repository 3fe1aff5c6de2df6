"""Data flows one way: capture or read, then plain data, then findings, then views."""

import ast
import re
import subprocess
import sys

import pytest

import whymiss as wm
from tests.paths import ROOT

PACKAGE = ROOT / "toolkit" / "whymiss"
MAY_IMPORT = {
    "compiles": set(),
    "prefix": set(),
    "deployments": {"compiles", "prefix"},
    "runtime": {"compiles", "prefix", "deployments"},
    "views": {"compiles", "prefix", "deployments", "runtime"},
    "cli": {"compiles", "prefix", "deployments", "runtime", "views"},
}


def modules():
    for path in sorted(PACKAGE.rglob("*.py")):
        yield path.relative_to(PACKAGE).as_posix(), ast.parse(path.read_text())


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body.clear()  # It never runs.
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_layer_imports_one_above_it():
    upward = {
        (name, layer)
        for name, tree in modules()
        for layer in (found.split(".")[1] for found in imports(tree) if "whymiss." in found)
        if layer in MAY_IMPORT and not name.startswith("__")
        if layer not in {name.split("/")[0], *MAY_IMPORT.get(name.split("/")[0], ())}
    }
    assert upward == {("results.py", "views")}  # The one lazy hook.


@pytest.mark.parametrize(
    ("library", "home"),
    [
        ("torch", "runtime/"),
        ("depyf", "compiles/decompiler/"),
        ("matplotlib", "views/"),
        ("ipywidgets", "views/"),
    ],
)
def test_heavy_libraries_stay_in_their_place(library, home):
    users = [
        name
        for name, tree in modules()
        if any(found.split(".")[0] == library for found in imports(tree))
    ]
    assert users
    assert [name for name in users if not name.startswith(home)] == []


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
    assert "whymiss.findings" in loaded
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
