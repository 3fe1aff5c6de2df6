"""What goes into a key. Nothing here compiles."""

import enum
import re
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

import whymiss as wm
from whymiss.runtime.compile_cache import hashing


@dataclass
class Lora:
    rank: int = 8
    path: str = "a"


@dataclass
class Config:
    lora: Lora | None = field(default_factory=Lora)
    log_level: str = "INFO"


@dataclass
class Silu:
    pass


@dataclass
class Relu:
    pass


Mode = enum.Enum("Mode", "A B")


def key(config, **policy):
    return wm.CompileCache("unused", **policy).key(config)


def test_values_that_differ_have_keys_that_differ():
    values = [1, 1.0, True, "1", None, [1], [[1]], {"a": 1}, {1: 1}, {"1": 1}, [], {}, Mode.A]
    values += [Mode.B, Silu(), Relu(), torch.float16, torch.bfloat16, float("nan"), float("inf")]
    values += [torch.relu, torch.sin, Path("x"), b"y", Lora(), Lora(rank=4), Lora]
    assert len({key({"field": value}) for value in values}) == len(values)


def test_a_key_is_the_same_under_another_hash_seed():
    script = (
        "from whymiss.runtime.compile_cache.hashing import digest, to_json;"
        "print(digest(to_json({'names': set('abcdefgh'), 'by': {('a', 1): {'x', 'y'}}}, 'c')))"
    )
    # One interpreter would order a set the same way twice.
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    from whymiss.runtime.compile_cache.hashing import digest, to_json

    here = digest(to_json({"by": {("a", 1): {"y", "x"}}, "names": set("hgfedcba")}, "c"))
    assert run.stdout.strip() == here


@pytest.mark.parametrize("value", [threading.Lock(), lambda: 0, object(), torch.ones(2)])
def test_a_value_with_no_stable_hash_is_refused_by_name(value):
    config = {"server": {"hooks": [1, value]}}
    with pytest.raises(wm.WhymissError, match=re.escape("config.server.hooks[1] is a")):
        key(config)
    assert key(config, ignore=["server.hooks"]) == key({"server": {}})


def test_a_config_that_holds_itself_is_refused():
    config = {}
    config["again"] = config
    with pytest.raises(wm.WhymissError, match="holds itself"):
        key(config)


def test_ignore_and_only_take_dotted_names():
    moved, wider = Config(Lora(path="b")), Config(Lora(rank=4))
    for policy in [{"ignore": ["lora.path"]}, {"only": ["lora.rank"]}]:
        assert key(Config(), **policy) == key(moved, **policy) != key(wider, **policy)
    assert key(Config(), only=["lora"]) != key(moved, only=["lora"])
    assert key(Config(), only=["lora.rank"]) != key(Config(None), only=["lora.rank"])


def test_a_misspelt_opt_in_field_is_refused():
    with pytest.raises(wm.WhymissError, match="Did you mean 'rank'"):
        key(Config(), only=["lora.rnak"])


def test_only_declared_variables_count(monkeypatch):
    before = key({}, env=["MY_SWITCH"])
    monkeypatch.setenv("OTHER_SWITCH", "1")
    assert key({}, env=["MY_SWITCH"]) == before
    monkeypatch.setenv("MY_SWITCH", "")
    assert key({}, env=["MY_SWITCH"]) != before


def cell(text):
    """A model defined as a notebook defines one: in no file."""
    namespace = {"__name__": "__main__", "torch": torch}
    exec(text, namespace)
    return hashing.hashed_sources(namespace["Model"](), [])


CELL = """
SCALE = 2
def activate(x):
    return x.relu() * SCALE
def unused(x):
    return x + 1
class Model(torch.nn.Module):
    def forward(self, x):
        return activate(x)
"""


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("relu", "tanh", ["activate"]),
        ("SCALE = 2", "SCALE = 3", ["activate"]),
        ("return activate(x)", "return -activate(x)", ["Model"]),
        ("x + 1", "x + 2", []),
        ("SCALE = 2", "# a comment\n\nSCALE = 2", []),
    ],
)
def test_code_in_cells_is_hashed_by_what_the_model_reaches(old, new, changed):
    before, after = cell(CELL), cell(CELL.replace(old, new))
    assert [source["path"] for source in after if source not in before] == changed


@pytest.mark.parametrize(
    ("policy", "arguments", "message"),
    [
        ({"source": "file"}, {}, "Did you mean 'files'"),
        ({"ignore": 3}, {}, "list of names"),
        ({}, {"compile_sizes": [0]}, "positive whole numbers"),
        ({}, {"capture_sizes": range(1, 10**12)}, "limit"),
        ({}, {"config": 3}, "dict or a dataclass"),
        ({}, {"inputs": (None,)}, "must hold a tensor"),
        ({"source": "version"}, {}, "needs version="),
    ],
)
def test_bad_arguments_are_refused(tmp_path, policy, arguments, message):
    with pytest.raises(wm.WhymissError, match=message):
        cache = wm.CompileCache(tmp_path, **policy)
        cache.compile(**{"model": lambda x: x, "inputs": torch.ones(2)} | arguments)
