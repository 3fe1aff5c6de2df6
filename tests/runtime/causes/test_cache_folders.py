"""A hit on disk that still costs a build, or fails."""

import os
import subprocess
import sys

import pytest
import torch

import whymiss as wm

pytestmark = pytest.mark.slow

PROGRAM = "import torch\ntorch.compile(lambda x: x.exp().mean(0))(torch.ones(4, 64))\n"


@pytest.fixture
def run(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)

    def run(**variables):
        folders = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache", "TORCH_TRACE": tmp_path / "trace"}
        for old in (tmp_path / "trace").glob("*"):
            old.unlink()
        command = [sys.executable, "-m", "whymiss", "run", "--save", "run.json", "program.py"]
        environment = {**os.environ, **folders, **variables}
        subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=False)
        return wm.load(tmp_path / "run.json"), wm.load(tmp_path / "trace")

    return run


def test_a_folder_without_its_kernels_or_from_another_cpu(run, tmp_path):
    cold, _ = run()
    for hit in run():
        assert hit.findings == []
    for source in (tmp_path / "cache").rglob("*.so"):
        if 'extern "C" void __avx_chk_kernel' not in source.with_suffix(".cpp").read_text():
            source.unlink()
    for rebuilt in run():
        (found,) = rebuilt.findings
        assert found.cause == "absent"
        assert "C++ compiler ran again" in found.summary
        assert "No miss" not in str(rebuilt)
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("an entry is made for vector instructions only where there are some")
    for failed in run(ATEN_CPU_CAPABILITY="default"):
        for result in (failed, wm.diff(cold, failed)):
            (found,) = result.findings
            assert found.cause == "load_failure"
            assert "empty TORCHINDUCTOR_CACHE_DIR" in found.advice
