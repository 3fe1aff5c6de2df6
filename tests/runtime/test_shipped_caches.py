"""Caches that travel: saved artifacts, AOT functions, precompiled packages and bypasses."""

import os
import subprocess
import sys

import pytest
import torch

import whymiss as wm
from tests.runtime import quick
from tests.runtime.causes.programs import only_finding, recorded, with_first_fix
from whymiss.errors import DamagedInputWarning
from whymiss.runtime.internals import inductor

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def product(x):
    return x @ x


@pytest.fixture
def shipped(tmp_path, empty_disk_cache):
    inductor.forget_compiles()
    torch.compile(product)(torch.ones(4, 4))
    (path := tmp_path / "artifacts.bin").write_bytes(torch.compiler.save_cache_artifacts()[0])
    return path


def test_artifacts_explain_a_run_that_missed_them(shipped):
    assert list(wm.load(shipped).entries.function) == ["product"]
    run = recorded(lambda: torch.compile(product)(torch.ones(4, 4).double()))
    (found,) = wm.diff(shipped, run).findings
    assert (found.cause, found.subject, found.after) == ("dtype", "x", "float64")


def test_artifacts_that_were_cut_short_are_damaged_or_refused(shipped):
    data = shipped.read_bytes()
    shipped.write_bytes(data[:-1])
    with pytest.warns(DamagedInputWarning, match="checksum"):
        assert [found.cause for found in wm.load(shipped).findings] == ["load_failure"]
    shipped.write_bytes(data[:200])
    with pytest.raises(wm.WhymissError, match="no whole artifact"):
        wm.load(shipped)


@torch._dynamo.config.patch(enable_aot_compile=True)
def test_an_aot_functions_calls_and_refusals_are_recorded(tmp_path):
    built = torch.compile(product, fullgraph=True).aot_compile(((torch.ones(4, 4),), {}))
    built.save_compiled_function(str(tmp_path / "product.aot"))
    with (tmp_path / "product.aot").open("rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    with wm.record() as run:
        assert torch.equal(loaded(torch.ones(4, 4)), torch.full((4, 4), 4.0))
        with pytest.raises(RuntimeError):
            loaded(torch.ones(5, 5))
    assert list(run.calls.served_by) == ["memory", "error"]
    found = only_finding(run)
    assert (found.cause, found.subject, found.before, found.after) == ("shape", "x", 4, 5)


class Flatten(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view(-1)

    @staticmethod
    def backward(ctx, grad):
        return grad.view(2, 2)


def test_a_bypass_is_expected_against_its_baseline_and_its_fix_lifts_it():
    def program():
        torch.compile(lambda x: Flatten.apply(x))(torch.ones(2, 2, requires_grad=True))

    first = recorded(program)
    assert only_finding(first).cause == "uncached"
    assert "0x" not in only_finding(first).subject
    assert all(found.expected for found in wm.diff(first, recorded(program)).findings)
    with with_first_fix(first):
        assert list(recorded(program).compiles.aot_cache) != ["bypass"]


def run_job(folder, code, **variables):
    (folder / "job.py").write_text(f"import torch\n{code}\n")
    variables |= {**quick.ENVIRONMENT, "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}
    command = [sys.executable, "-m", "whymiss", "run", "--save", "run.json", "job.py"]
    subprocess.run(command, cwd=folder, env=os.environ | variables, check=True, capture_output=True)
    return wm.load(folder / "run.json")


@pytest.mark.slow
def test_a_miss_under_precompile_is_explained_and_the_advice_ends_it(tmp_path):
    job = "def score(x):\n    return x @ x\ntorch.compile(score)(torch.ones(4, 4))"
    saving = f"{job}\ntorch.compiler.save_cache_artifacts()"
    first, second, third = (
        run_job(tmp_path, code, TORCH_CACHING_PRECOMPILE="1") for code in (job, saving, saving)
    )
    (found,) = wm.diff(first, second).findings
    assert (found.cause, found.subject) == ("needless_key", "caching_precompile")
    assert "save_cache_artifacts" in found.advice
    assert "miss" not in list(third.compiles.aot_cache)


@pytest.mark.slow
def test_kernels_built_again_are_charged_behind_a_bypass(tmp_path):
    job = (
        "def score(x):\n    with torch.autocast('cpu'):\n        return x.sin() + 1\n"
        "torch.compile(score)(torch.ones(8))"
    )
    run_job(tmp_path, job)
    for kernel in tmp_path.rglob("*.main.so"):
        kernel.unlink()
    run = run_job(tmp_path, job)
    costs = {found.cause: found.cost for found in run.findings}
    assert costs["absent"] == run.compiles.phases[0]["cpp"]
    assert "uncached" in costs
