"""Data flows one way: capture or read, then plain data, then findings, then views."""

import ast
import functools
import graphlib
import re
import subprocess
import sys

import pytest

import whymiss as wm
from tests.paths import ROOT

PACKAGE = ROOT / "toolkit" / "whymiss"
LAYERS = [
    {"compiles", "prefix", "keys"},
    {"deployments"},
    {"investigation", "runtime"},
    {"views"},
    {"app", "cli"},
]
"""A package may import those in the rows above its own, and the core modules."""
LAZY_HOOK = ("results", "views")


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


def import_graph():
    """Each module, with the modules of ours that it imports at any time."""
    trees = {
        re.sub(r"(/?__init__)?\.py$", "", name).replace("/", "."): tree for name, tree in modules()
    }

    def home(imported):
        name = imported.removeprefix("whymiss").removeprefix(".")
        return name if name in trees else name.rpartition(".")[0]

    return {
        name: {home(found) for found in imports(tree) if found.startswith("whymiss")} - {name}
        for name, tree in trees.items()
    }


def test_no_layer_imports_one_above_or_beside_it():
    def level(package):
        return next((at for at, row in enumerate(LAYERS) if package in row), -1)

    edges = {
        (name.split(".")[0], other.split(".")[0])
        for name, others in import_graph().items()
        for other in others
        if name not in ("", "__main__")
    }
    upward = {(one, two) for one, two in edges if one != two and level(two) >= max(level(one), 0)}
    assert upward == {LAZY_HOOK}


def test_there_is_no_import_cycle_but_the_lazy_hook():
    graph = import_graph()
    graph[LAZY_HOOK[0]].remove(LAZY_HOOK[1])
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_no_view_is_told_to_redact():
    def takes_the_flag(tree):
        return any(isinstance(node, ast.arg) and node.arg == "redact" for node in ast.walk(tree))

    takers = {
        name for name, tree in modules() if takes_the_flag(tree) and not name.startswith("cli/")
    }
    assert takers == {"report.py", "results.py"}


@pytest.mark.parametrize(
    ("library", "home"),
    [
        ("torch", "runtime/"),
        ("depyf", "compiles/bytecode/decompiler/"),
        ("matplotlib", "views/"),
        ("ipywidgets", ("views/", "app/")),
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
