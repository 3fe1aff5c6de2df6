"""Choosing a device, and timing work on it."""

import re
import time

import torch

from whymiss.errors import WhymissError, check_choice


def resolve(device: object) -> str:
    """One of "cpu", "cuda" and "cuda:N". "auto" takes CUDA when there is one."""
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


def clock(device: str) -> float:
    """Seconds, read once the device has finished all that was queued on it."""
    if device != "cpu":
        torch.cuda.synchronize(device)
    return time.perf_counter()
