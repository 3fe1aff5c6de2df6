"""Choose a device, and time work on it."""

import os
import re
import shutil
import time
from pathlib import Path

import torch

from whymiss.errors import WhymissError, check_choice

_NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")


def resolve(device: object) -> str:
    """Return "cpu", "cuda" or "cuda:N". "auto" takes CUDA when there is one."""
    name = str(device)
    numbered = re.fullmatch(r"cuda:(\d+)", name)
    if not numbered:
        check_choice("device", name, ["auto", "cpu", "cuda"])
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if name != "cpu" and not torch.cuda.is_available():
        why = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        raise WhymissError(
            f"device {name!r} needs CUDA, and torch {torch.__version__} {why}. "
            "Use device 'cpu' or 'auto'."
        )
    if numbered and int(numbered[1]) >= (count := torch.cuda.device_count()):
        raise WhymissError(f"There is no {name}: this machine has cuda:0 to cuda:{count - 1}.")
    return name


def is_gpu(device: str) -> bool:
    return device.startswith("cuda")


def unusable_gpu() -> str | None:
    """Explain why "auto" takes the CPU on a machine with a GPU. None in any other case."""
    if torch.cuda.is_available():
        return None
    if torch.backends.mps.is_available():
        return "The CPU was used, because whymiss does not support Apple's GPU (mps)."
    if not (_NVIDIA_DRIVER.exists() or shutil.which("nvidia-smi")):
        return None
    if not torch.version.cuda:
        why = f"torch {torch.__version__} was built without CUDA"
    elif os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        why = "CUDA_VISIBLE_DEVICES hides every GPU"
    else:
        why = (
            f"torch {torch.__version__} cannot use it. It needs a driver for CUDA "
            f"{torch.version.cuda}: compare that with what nvidia-smi shows"
        )
    return f"The CPU was used. This machine has an NVIDIA driver, but {why}."


def clock_of_all() -> float:
    """Return the time in seconds, once every GPU that this process uses has finished its work."""
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if torch.cuda.memory_reserved(index):  # Waiting for any other would start it.
            torch.cuda.synchronize(index)
    return time.perf_counter()


def clock(device: str) -> float:
    """Return the time in seconds, once the device has finished all its queued work."""
    if is_gpu(device):
        torch.cuda.synchronize(device)
    return time.perf_counter()
