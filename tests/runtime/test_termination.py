"""A command that is terminated, as by a cluster's scheduler, saves what it had finished."""

import subprocess
import sys

import pytest

import whymiss as wm

pytestmark = pytest.mark.slow

TERMINATE = """
import os, signal, time, torch

@torch.compiler.assume_constant_result
def terminate():
    if os.environ["COMMAND_PID"] != str(os.getpid()):
        os.kill(int(os.environ["COMMAND_PID"]), signal.SIGTERM)
        time.sleep(600)
"""
MODEL = """
def double(x):
    if torch.compiler.is_compiling() and len(x) == 3:
        terminate()
    return x * 2
"""
SCRIPT = """
if torch.compiler.config.dynamic_sources:
    terminate()
step = torch.compile(lambda x: x * 2, backend="eager")
step(torch.ones(2)), step(torch.ones(3))
"""


def saved_by(folder, code, *arguments):
    (folder / "mine.py").write_text(TERMINATE + code)
    command = [sys.executable, "-m", "whymiss", arguments[0], "--save", "kept.json", *arguments[1:]]
    with_pid = ["sh", "-c", 'COMMAND_PID=$$ exec "$@"', "sh", *command]
    assert subprocess.run(with_pid, cwd=folder, capture_output=True, check=False).returncode == 130
    return wm.load(folder / "kept.json")


def test_a_sweep_keeps_its_finished_bars(tmp_path):
    sweep = saved_by(tmp_path, MODEL, "sweep", "mine:double", "--shapes", "2,3", "--states", "cold")
    assert list(sweep.table.observed.fillna("gap")) == ["cold", "gap"]


def test_what_if_keeps_the_run_and_its_finished_trials(tmp_path):
    run = saved_by(tmp_path, SCRIPT, "run", "--what-if", "mine.py")
    assert len(run.compiles) == 2
    assert [(row.fix, row.graphs) for row in run._analysis.trials.rows] == [("as it is", 2)]
