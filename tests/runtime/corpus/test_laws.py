"""The laws of compile answers, on sound programs and on programs with a known fault."""

import re
import runpy
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import torch

import whymiss as wm
from tests.runtime.causes.programs import recorded
from tests.runtime.corpus.architectures import SOUND
from whymiss.compiles.fixes import CONFIGS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_dynamo")]

FAULTY = {
    path.stem: path for path in sorted(Path(__file__).parents[2].glob("fixtures/programs/*.py"))
}
EVERY = [*SOUND, *FAULTY]
PASTE = re.compile(r"`(torch\.[\w.]+ = [^`]+)`")
INTERNAL = re.compile(
    r"0x[0-9a-f]{6}|\b\d{12,}\b|\b[LG]\[|___|__import_|\._(?:modules|parameters|buffers)\b"
    r"|torch_dynamo_resume|__resume_at|__compiled_fn|dict\.keys\("
)


@cache
def program(name):
    return SOUND.get(name) or runpy.run_path(str(FAULTY[name]))["run"]


def run_once(name, paste=""):
    with ExitStack() as settings:
        for config in map(import_module, CONFIGS):
            settings.callback(config.load_config, config.get_config_copy())
        exec(paste, {"torch": torch})
        torch.manual_seed(0)
        return recorded(program(name))


first_run = cache(run_once)


def faults(run):
    return [found for found in run.findings if not found.expected]


@pytest.mark.parametrize("name", EVERY)
def test_a_run_equals_itself_and_its_repeat(name, tmp_path):
    run = first_run(name)
    assert not wm.diff(run, run.save(tmp_path / "run.json")).findings
    assert not wm.diff(run, run_once(name)).findings


@pytest.mark.parametrize("name", SOUND)
def test_sound_code_passes_the_gate(name):
    assert len(first_run(name).compiles)
    assert not faults(first_run(name))


@pytest.mark.parametrize("name", EVERY)
def test_no_subject_or_advice_holds_an_address_or_an_internal_name(name):
    # A line to paste has to spell a source as torch does.
    texts = [PASTE.sub("", f"{one.subject} {one.advice}") for one in first_run(name).findings]
    assert texts
    assert not list(filter(INTERNAL.search, texts))


def test_every_line_in_the_advice_removes_what_it_is_offered_for():
    offered = [
        (name, found, line)
        for name in FAULTY
        for found in faults(first_run(name))
        for line in PASTE.findall(found.advice)
    ]
    assert len(offered) > 2
    for name, found, line in offered:
        left = [
            place
            for one in run_once(name, line).findings
            if (one.cause, one.subject) == (found.cause, found.subject)
            for place in one.where
        ]
        assert len(left) < len(found.where), (name, line)
