"""A program written against a release keeps working, and what a release saved still opens."""

import dataclasses
import json

import pytest
import typer
from typer.testing import CliRunner

import whymiss as wm
from tests import samples
from tests.paths import FIXTURES
from tests.released import (
    assert_keeps_its_members,
    assert_takes_the_same_calls,
    parameters,
    released,
    with_todays_default,
)
from whymiss.cli import app

NEED_TORCH = {"CompileCache", "audit", "expect", "generate", "record"}


def options(command):
    return [
        [one.opts if one.param_type_name == "option" else one.name, repr(one.default), one.multiple]
        for one in typer.main.get_command(app).commands[command].params
    ]


def json_keys(arguments):
    """The object's keys, each with the keys of its rows."""
    printed = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    return {
        name: list(rows[0]) if rows and isinstance(rows[0], dict) else []
        for name, rows in printed.items()
    }


def test_names_causes_and_fields_stay():
    assert set(released("names")) <= set(wm.__all__)
    assert set(released("causes")) <= set(wm.Cause)
    fields = [field.name for field in dataclasses.fields(wm.Finding)]
    assert fields[: len(released("finding"))] == released("finding")


@pytest.mark.parametrize("name", released("functions"))
def test_functions_take_the_same_calls(name):
    if name in NEED_TORCH:
        pytest.importorskip("torch")
    assert_takes_the_same_calls(parameters(getattr(wm, name)), released("functions", name))


@pytest.mark.parametrize("kind", samples.KINDS)
def test_results_keep_their_members_and_columns(kind):
    assert_keeps_its_members(kind, samples.sample(kind))


@pytest.mark.parametrize("kind", samples.KINDS)
def test_findings_and_notes_hold_plain_strings(kind):
    result = samples.sample(kind)
    texts = list(result.notes)
    for found in result.findings:
        texts += [found.subject, found.summary, found.advice, *found.where]
        texts += found.evidence.values()
    assert {type(text) for text in texts} <= {str}


def test_the_tables_that_a_replay_works_out_keep_their_columns():
    replay = samples.sample("replay")
    for name, columns in released("replay tables").items():
        assert list(getattr(replay, name)().columns)[: len(columns)] == columns


def test_a_listener_keeps_its_members():
    with wm.listen("tcp://127.0.0.1:*") as listener:
        assert_keeps_its_members("listener", listener)


@pytest.mark.parametrize("command", released("commands"))
def test_commands_keep_their_flags(command):
    now = options(command)
    then = released("commands", command)
    then = map(with_todays_default, then) if command == "replay" else then
    assert [one for one in then if one not in now] == []


@pytest.mark.parametrize("kind", released("json"))
def test_json_keeps_its_keys(kind):
    now = json_keys(samples.command(kind))
    for name, keys in released("json", kind).items():
        assert set(keys) <= set(now[name])


def test_a_capture_saved_in_format_1_opens_whole():
    capture = wm.load(FIXTURES / "saved" / "capture-v1.jsonl.gz")
    assert capture.complete
    assert capture.blocks.equals(samples.sample("capture").blocks)


def test_a_compile_cache_of_format_1_opens():
    folder = wm.load(FIXTURES / "saved" / "compile-cache-v1")
    assert folder.factors.set_index("factor").iloc[:, -1]["config.scale"] == 2
