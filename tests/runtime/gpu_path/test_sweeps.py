"""Sweeps on a machine with a GPU, by stand-ins."""

import subprocess
import sys
from functools import partial

import pytest
import torch

import whymiss as wm
from tests.paths import ROOT
from tests.runtime import quick
from tests.runtime.gpu_path import stand_ins
from whymiss.runtime import devices
from whymiss.runtime.internals import inductor
from whymiss.runtime.sweep.context import SweepContext
from whymiss.runtime.sweep.run import SweepRun


@pytest.fixture(autouse=True)
def quick_workers():
    with quick.workers():
        yield


def wave(x):
    return x.sin() + 1


@pytest.mark.slow
def test_the_cpu_can_be_swept_beside_a_gpu(tmp_path, monkeypatch):
    stand_ins.in_workers(stand_ins.GPU_IN_SIGHT, tmp_path, monkeypatch)
    sweep = wm.sweep(wave, [(4,)], ["cold", "memory"], "cpu")
    assert sweep.table.observed.tolist() == ["cold", "memory"], sweep.table.note[0]


@pytest.mark.slow
def test_every_spawned_worker_has_run_inductor_before_it_is_timed(tmp_path, monkeypatch):
    stand_ins.in_workers(stand_ins.SPAWNING, tmp_path, monkeypatch)
    log = tmp_path / "primers"

    def inputs(shape):
        counts = torch._dynamo.utils.counters["inductor"]
        with log.open("a") as file:
            print(
                counts["fxgraph_cache_miss"],
                "missed,",
                counts["fxgraph_cache_hit"],
                "hit",
                file=file,
            )
        return torch.ones(shape)

    sweep = wm.sweep(wave, [(4,)], ["cold", "disk"], inputs=inputs)
    assert sweep.table.observed.tolist() == ["cold", "disk"]
    uncompiled = "0 missed, 0 hit"
    assert set(log.read_text().splitlines()) == {uncompiled, "1 missed, 1 hit"}


def test_a_compiler_that_fails_is_not_blamed_on_memory(monkeypatch):
    monkeypatch.setenv("CXX", "/bin/false")
    with pytest.raises(
        wm.WhymissError, match=r"does not work on cpu here.*C\+\+ compiler"
    ) as error:
        wm.sweep(wave, [(4,)], ["cold"])
    assert "memory" not in str(error.value)


@pytest.mark.parametrize("lacking", ["Triton", "C compiler", r"Python\.h"])
def test_what_triton_needs_is_named(lacking, monkeypatch, tmp_path):
    monkeypatch.setattr(inductor, "has_triton_package", lambda: lacking != "Triton", raising=False)
    monkeypatch.setenv("CC", "no-such-gcc" if lacking == "C compiler" else sys.executable)
    for name in ("get_path", "get_config_var"):
        monkeypatch.setattr(f"sysconfig.{name}", lambda _: str(tmp_path))
    with pytest.raises(wm.WhymissError, match=f"needs (a )?{lacking} on a GPU"):
        inductor.require_compiler("cuda")


class Where(torch.nn.Linear):
    def forward(self, x):
        return {self.weight.device.type, x.device.type}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda module: module.forward,
        lambda module: lambda x: module(x),
        lambda module: partial(Where.forward, module),
    ],
)
def test_a_functions_weights_move_with_its_inputs(wrap):
    (job,) = SweepRun(wrap(Where(4, 4)), [(4,)], ["cold"])._jobs
    context = SweepContext(job.arguments[0])
    context.device = "meta"  # It stands in for a GPU.
    assert context.inputs((4,)).pass_to(context.model) == {"meta"}


@pytest.mark.slow
def test_auto_falls_back_to_the_cpu_and_says_so(tmp_path, monkeypatch):
    stand_ins.in_workers(stand_ins.GPU_IN_SIGHT, tmp_path, monkeypatch)
    sweep = wm.sweep(wave, [(4,)], ["eager"])
    assert sweep.table.observed.tolist() == ["eager"]
    assert "does not run on cuda as it stands, so the CPU was used" in sweep.notes[0]


@pytest.mark.parametrize(
    ("built_for", "why"), [(None, "built without CUDA"), ("13.0", "a driver for CUDA 13.0")]
)
def test_auto_says_why_it_passes_over_a_gpu(built_for, why, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_NVIDIA_DRIVER", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    served = wm.generate("tiny", [{"prompt_token_ids": [1, 2]}], max_tokens=1)
    assert why in " ".join(served.notes)


def test_the_gpu_checks_fail_without_a_gpu():
    command = [sys.executable, "-m", "tests.gpu.check"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (1, "")
    assert "There is no GPU" in run.stderr
