"""Stand-ins for a GPU, where there is none. They test whymiss's logic, and never CUDA itself."""

from contextlib import contextmanager, nullcontext
from unittest.mock import MagicMock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

GPU_IN_SIGHT = """
# A sitecustomize: whymiss and Dynamo see a GPU, which a fork refuses once it has been started.
import os, sys, torch

started_in = None

def is_available():
    caller = sys._getframe(1).f_globals["__name__"]
    return caller.startswith(("whymiss.", "torch._dynamo.convert_frame"))

def start_cuda(*_):
    global started_in
    if started_in not in (None, os.getpid()):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    started_in = os.getpid()

torch.cuda.is_available = is_available
torch.cuda.get_rng_state = torch.cuda.set_rng_state = start_cuda
torch.cuda.get_device_name = lambda device: "a stand-in"
"""

SPAWNING = """
# A sitecustomize: a sweep spawns its workers. torch's own interpreters are left alone.
import sys

if "whymiss.runtime" in " ".join(sys.orig_argv):
    from whymiss.runtime.workers import forking

    forking.can_fork = lambda: False
"""


def in_workers(source, folder, monkeypatch):
    """Run `source` at the start of each interpreter that whymiss starts."""
    (folder / "sitecustomize.py").write_text(source)
    monkeypatch.syspath_prepend(folder)


@contextmanager
def tf32():
    """The switch is real, though it changes no arithmetic on a CPU."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it runs the same operators again on the same memory."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        memory = [one.detach() if isinstance(one, torch.Tensor) else one for one in args]
        output = func(*args, **(kwargs or {}))
        self.steps.append((func, memory, kwargs or {}, output))
        return output

    def replay(self):
        for func, args, kwargs, output in self.steps:
            if not func.is_view:
                output.copy_(func(*args, **kwargs))


def cuda_graphs(monkeypatch):
    """Replace torch.cuda's streams and graphs. It returns the devices that were made current."""
    current = []

    @contextmanager
    def device(which):
        current.append(str(which))
        yield

    for name in (
        "Stream",
        "current_stream",
        "graph_pool_handle",
        "get_sync_debug_mode",
        "set_sync_debug_mode",
    ):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, **options: graph)
    return current
