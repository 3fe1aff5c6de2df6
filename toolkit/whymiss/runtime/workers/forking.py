"""Decide whether workers can be forked, and warm up the compiler that they will use."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from whymiss.runtime.internals import inductor
from whymiss.runtime.recorder import record
from whymiss.runtime.workers.processes import PLATFORM_CAN_FORK


def can_fork() -> bool:
    """Return whether a process that has compiled can still fork its workers.

    A fork cannot use CUDA once its parent has started it. Where there is a GPU, even a compile
    for the CPU starts CUDA.
    """
    return PLATFORM_CAN_FORK and not torch.cuda.is_available()


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Keep torch to one thread, since a process that has started OpenMP's cannot be forked."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def warm_up_folder() -> Path:
    """Return the cache folder that the warm-ups of one job share."""
    return Path(tempfile.gettempdir(), "warm-up")


@contextmanager
def warming_up() -> Iterator[None]:
    """Compile into the warm-up folder, and start no threads."""
    with inductor.cache_folder(warm_up_folder()), inductor.without_threads():
        yield


def compile_trivial(backend: str, device: str, backward: bool = False) -> None:
    """Compile and run a tiny function, to pay what only the first compile of a process pays."""
    try:
        with record():
            example = torch.ones(32, device=device, requires_grad=backward)
            output = torch.compile(trivial, backend=backend)(example)
            if backward:
                output.sum().backward()
    finally:
        inductor.forget_compiles()


def trivial(x: torch.Tensor) -> torch.Tensor:
    return x.sin() + 1
