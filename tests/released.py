"""The public surface of a release as plain data, and a check that it is still all there."""

import inspect
import json

import pandas as pd

from tests.paths import FIXTURES

SURFACE = FIXTURES / "released" / "surface.json"


def released(*path):
    found = json.loads(SURFACE.read_text())
    for name in path:
        found = found[name]
    return found


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [[one.name, one.kind.name, repr(one.default)] for one in listed]


def members(result):
    """A method's parameters, a table's columns, and None for any other member."""

    def described(value):
        if inspect.ismethod(value):
            return {"parameters": parameters(value)}
        return {"columns": list(value.columns)} if isinstance(value, pd.DataFrame) else None

    return {name: described(getattr(result, name)) for name in dir(result) if name[0] != "_"}


def with_todays_default(entry):
    """These two of replay's defaults are None since CHANGELOG.md's step for them."""
    if entry[0] in ("rules", "skip_bad_lines"):
        return [*entry[:2], "None"]
    return (
        [entry[0], "None", entry[2]] if entry[0] in (["--rules"], ["--skip-bad-lines"]) else entry
    )


def assert_takes_the_same_calls(now, then):
    """Parameters may be added, with defaults, where no released call would reach them."""
    then = (
        list(map(with_todays_default, then)) if then[:1] and then[0][0] == "path_or_rows" else then
    )
    positional = [one for one in then if one[1] != "KEYWORD_ONLY"]
    assert now[: len(positional)] == positional
    assert [one for one in then if one not in now] == []
    required = repr(inspect.Parameter.empty)
    assert [one for one in now if one not in then and one[2] == required] == []


def assert_keeps_its_members(kind, result):
    now = members(result)
    for name, then in released("results", kind).items():
        assert name in now
        if then and "parameters" in then:
            assert_takes_the_same_calls(now[name]["parameters"], then["parameters"])
        elif then:
            kept = [column for column in now[name]["columns"] if column in then["columns"]]
            assert kept == then["columns"]
