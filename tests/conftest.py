import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


NEED_TORCH_OR_A_BROWSER = [
    "browser",
    "runtime",
    "compiles/test_decompiler.py",
]
TAKE_LONG = ["cli", "prefix/causes/test_injected_faults.py", "test_inputs.py", "test_privacy.py"]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="without torch, a browser or long files")


def pytest_ignore_collect(collection_path, config):
    heavy = [Path(__file__).parent / name for name in NEED_TORCH_OR_A_BROWSER + TAKE_LONG]
    return (config.getoption("--quick") and collection_path in heavy) or None


def pytest_configure(config):
    """Keep every test, and every process it starts, away from the real compile cache."""
    scratch = tempfile.mkdtemp(prefix="wm-")
    config.add_cleanup(lambda: shutil.rmtree(scratch, ignore_errors=True))
    # torch puts its precompiled header under TMPDIR, whatever the cache folder is.
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/inductor"
    os.environ["TRITON_CACHE_DIR"] = f"{scratch}/triton"
    # Tests fork after a compile, and expect C++ kernels. `make test-gpu` covers CUDA.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if config.getoption("--quick"):
        sys.modules["torch"] = None  # A test that imports it after all fails.


@pytest.fixture
def outside_data():
    """Public traces that other projects own, and that are therefore not in this repository."""
    if not (folder := os.environ.get("WHYMISS_OUTSIDE_DATA")):
        pytest.skip("set WHYMISS_OUTSIDE_DATA")
    return Path(folder)


@pytest.fixture
def fresh_dynamo():
    import torch

    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def empty_disk_cache():
    """Empty the two graph caches, and give a way to do so again. Built kernels stay, for speed."""

    def empty():
        for cache in ("fxgraph", "aotautograd"):
            shutil.rmtree(Path(tempfile.gettempdir(), "inductor", cache), ignore_errors=True)

    empty()
    return empty
