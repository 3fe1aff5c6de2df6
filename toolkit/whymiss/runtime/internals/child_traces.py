"""Make a forked process write `TORCH_TRACE` files. torch reads that variable only on import."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from torch._logging import _internal, structured

_folders: list[str] = []


@contextmanager
def tracing_forks(folder: str) -> Iterator[None]:
    _folders.append(folder)
    try:
        yield
    finally:
        _folders.remove(folder)


def _start_tracing() -> None:
    if not _folders:
        return
    structured.INTERN_TABLE.clear()  # So that the child's own trace names each file.
    logger = logging.getLogger("torch.__trace")
    handler = _internal.LazyTraceHandler(_folders[-1])
    handler.setFormatter(_internal.TorchLogsFormatter(trace=True))
    others = [one for one in logger.handlers if not isinstance(one, _internal.LazyTraceHandler)]
    logger.handlers[:] = [handler, *others]


os.register_at_fork(after_in_child=_start_tracing)
