"""The CUDA path, from end to end, with a table for the docs.

    make test-gpu [ARGS="--device cuda:1"]

It needs torch and whymiss's light dependencies: no pytest, JupyterLab or download. `--device cpu`
rehearses the script itself, and shows nothing about a GPU.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

NEEDED = "torch cbor2 cloudpickle filelock jinja2 msgspec numpy pandas psutil tqdm xxhash"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    if missing := [name for name in NEEDED.split() if not importlib.util.find_spec(name)]:
        sys.exit(f"The GPU checks need more: pip install {' '.join(missing)}")
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        os.environ["TMPDIR"] = tempfile.tempdir
        for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[name] = str(Path(tempfile.tempdir, name))
        sys.exit(run_all(device))


def run_all(device):
    """Print a row for each check, and return how many failed."""
    import torch

    if device != "cpu" and not torch.cuda.is_available():
        sys.exit(f"There is no GPU that torch {torch.__version__} can use, so nothing was checked.")
    from tests.gpu import checks

    hardware = "A rehearsal on the CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"{hardware}, torch {torch.__version__}, Python {sys.version.split()[0]}\n")
    print("| Check | Result | Took | Figures |\n|---|---|---|---|", flush=True)
    failures = []
    for check in checks.ALL if device != "cpu" else checks.ANYWHERE:
        began = time.perf_counter()
        try:
            result, figures = "passes", check(device)
        except Exception:
            result, figures = "**fails**", ""
            failures.append(traceback.format_exc())
        took = time.perf_counter() - began
        print(f"| {check.__doc__} | {result} | {took:.0f} s | {figures} |", flush=True)
    print(*failures, sep="\n")
    return len(failures)


if __name__ == "__main__":
    main()
