import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial

import psutil
import pytest
import torch

import whymiss as wm
from tests.runtime import quick
from whymiss.compiles.sweeps.measurements import STATES
from whymiss.runtime.sweep.run import SweepRun

OFFSET = 1.5


@pytest.fixture(scope="module", autouse=True)
def quick_workers():
    with quick.workers():
        yield


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The only place where a sweep may write."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "the-users-cache"))
    return tmp_path


def working_under(folder):
    """Subprocesses, workers and compilers inherit a TMPDIR of their own."""
    found = []
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("TMPDIR", "").startswith(f"{folder}/whymiss-"):
            found.append(process)
    return found


def observed(sweep):
    return sweep.table.observed.fillna("gap").tolist()


def wave(x):
    return x.sin() + OFFSET


@pytest.fixture(scope="module")
def static():
    class Local(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(4, 4)

        def forward(self, x, scale=2):
            return wave(self.linear(x)) * scale

    return wm.sweep(Local(), [(2, 4), (2, 5)], list(STATES))


def test_each_state_is_observed_as_asked(static):
    assert observed(static)[:6] == list(STATES)
    assert static.table["shape"][0] == (2, 4)


def test_each_state_does_only_its_own_work(static):
    phases = dict(zip(STATES, static.table.phases, strict=False))
    assert {"dynamo", "aot_autograd", "inductor", "cpp"} <= phases["cold"].keys()
    assert "dynamo" in phases["disk"] and "aot_autograd" not in phases["disk"]
    assert phases["aot"].keys() == {"cache_load", "run"}
    assert phases["memory"].keys() == {"run"}
    assert [item.state for item in static._analysis.data.items if item.built_kernels] == [
        "cold",
        "portable",
    ]
    assert "starting the compiler" in static.one_time


def test_a_shape_that_the_model_rejects_is_a_gap_with_the_reason(static):
    gaps = static.table[6:]
    assert gaps.seconds.isna().all()
    assert gaps.note.str.contains("cannot be multiplied").all()


def test_a_bar_has_its_recording(static):
    recording = static.recording((2, 4), "cold")
    assert recording.compiles.fx_cache.tolist() == ["miss"]
    assert "__compiled_fn" in recording.bytecode("0/0").source
    assert static.recording((2, 4), "disk").compiles.aot_cache.tolist() == ["hit"]


def test_an_aot_bar_says_that_nothing_was_traced(static):
    bytecode = static.recording((2, 4), "aot").bytecode("aot")
    assert "loading one traces nothing" in bytecode.failure


@pytest.mark.slow
def test_dynamic_shapes_share_one_graph():
    def inputs(shape):
        return {"x": torch.ones(shape)}

    sweep = wm.sweep(wave, [(2, 8), (2, 16)], ["cold", "disk", "aot"], inputs=inputs, dynamic=True)
    assert observed(sweep) == ["cold", "disk", "aot", "memory", "memory", "memory"]
    assert sweep.table.speedup[3:].isna().all()


@pytest.mark.slow
def test_a_graph_break_and_a_crash_are_gaps_and_the_rest_is_kept(scratch):
    def troubled(x):
        if len(x) == 3:
            os.abort()
        return x.sin() if x.sum() > -1e9 else x

    sweep = wm.sweep(troubled, [(2,), (3,)], ["cold", "aot"])
    assert observed(sweep) == ["cold", "gap", "gap", "gap"]
    assert sweep.table.note[1].startswith("unsupported")
    assert "SIGABRT" in sweep.table.note[2]
    assert {"graph_break", "uncached", "unknown"} <= {found.cause for found in sweep.findings}
    assert working_under(scratch) == []
    assert [path for path in scratch.rglob("*") if path.name != "the-users-cache"] == []


@pytest.mark.slow
def test_with_caches_off_disk_is_observed_as_cold(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_FORCE_DISABLE_CACHES", "1")
    sweep = wm.sweep(wave, [(4,)], ["disk", "portable"])
    assert observed(sweep) == ["cold", "gap"]
    assert {found.cause for found in sweep.findings} == {"uncached"}
    assert "observed: cold" in repr(sweep)


def test_cancel_keeps_what_finished_and_leaves_nothing_behind(scratch):
    run = SweepRun(wave, [(4,), (5,)], ["cold"])
    for activity in run.steps():
        if activity == "(5,): cold":
            assert working_under(scratch)
            canceller = threading.Thread(target=run.cancel)
            canceller.start()
    canceller.join()
    assert observed(run.result()) == ["cold", "gap"]
    assert run.result().table.note[1] == "cancelled"
    assert working_under(scratch) == []
    assert list(scratch.glob("whymiss-*")) == []


SCRIPT = """
import torch, whymiss as wm
print("ran")
SCALE = 3
def helper(x):
    return x.cos() * SCALE
class Net(torch.nn.Module):
    def forward(self, x, y=None):
        return helper(x)
sweep = wm.sweep(torch.compile(Net()), [(4,)], ["cold", "aot"])
print(sweep.table.observed.tolist(), sweep.table.note[1].split()[0] != "0")
print("x.cos() * SCALE" in sweep.recording((4,)).compiles.graph[0])
"""


@pytest.mark.slow
def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    run = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert run.stdout.splitlines() == ["ran", "['cold', 'aot'] True", "True"], run.stderr


def test_workers_end_when_their_caller_is_killed(scratch):
    with subprocess.Popen(
        [sys.executable, "-c", "import whymiss; whymiss.sweep('tiny')"]
    ) as caller:
        while not working_under(scratch):
            assert caller.poll() is None
            time.sleep(0.1)
        caller.kill()
    deadline = time.monotonic() + 60
    while working_under(scratch) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert working_under(scratch) == []
    assert list(scratch.glob("whymiss-*")) == []


@pytest.mark.slow
def test_the_command_prints_json_and_saves(tmp_path):
    (tmp_path / "mine.py").write_text("def double(x):\n    return x * 2\n")
    options = ["--shapes", "2x3", "--states", "cold,memory", "--json", "--save", "saved.json"]
    command = [sys.executable, "-m", "whymiss", "sweep", "mine:double", *options]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert [row["observed"] for row in json.loads(run.stdout)["table"]] == ["cold", "memory"]
    assert observed(wm.load(tmp_path / "saved.json")) == ["cold", "memory"]


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-g++")
    with pytest.raises(wm.WhymissError, match=r"needs a C\+\+ compiler.*no-such-g\+\+"):
        wm.sweep("tiny", device="cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_asking_for_cuda_without_one_is_a_clear_error():
    with pytest.raises(wm.WhymissError, match="needs CUDA"):
        wm.sweep("tiny", device="cuda")


def test_a_model_that_runs_at_no_shape_is_refused():
    with pytest.raises(wm.WhymissError, match=r"even uncompiled.*pass inputs="):
        wm.sweep(torch.nn.Linear(3, 3), [(1, 8)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": torch.nn.Linear}, "model must be"),
        ({"shapes": (1, 8)}, "list of tuples"),
        ({"shapes": [(1, 0)]}, "positive"),
        ({"shapes": ((1, n) for n in range(1, 10**12))}, "at most 1,000 shapes"),
        ({"states": ["warm"]}, "must be one of"),
        ({"states": []}, "must be one of"),
        ({"inputs": torch.ones(1)}, "function from a shape"),
        ({"variants": ["blocks"]}, "variants must map names"),
        ({"variants": {"tuned": "max-autotune"}}, "'tuned' must be a dict"),
        ({"variants": {1: {}}}, "name must be text"),
        ({"executor": 4}, "concurrent.futures.Executor"),
        ({"model": partial(wave, threading.Lock())}, "cannot be sent"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(arguments, message):
    with pytest.raises(wm.WhymissError, match=message):
        wm.sweep(**{"model": "tiny"} | arguments)


@pytest.mark.slow
def test_distilgpt2_reaches_every_state():
    sweep = wm.sweep("distilbert/distilgpt2", [(1, 8)], list(STATES))
    assert observed(sweep) == list(STATES)
    assert "__compiled_fn" in sweep.recording((1, 8)).bytecode("0/0").source
