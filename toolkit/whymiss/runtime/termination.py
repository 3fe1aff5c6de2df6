"""Let a run that is terminated, as by a cluster's scheduler, end in order and keep its results."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

TERMINATED = 128 + signal.SIGTERM


@contextmanager
def raising(error: BaseException) -> Iterator[None]:
    """Raise `error` in the block on SIGTERM. Only the main thread can ask for that."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    process = os.getpid()

    def end(*_: object) -> None:
        if os.getpid() != process:  # A fork, such as a data loader's worker.
            os._exit(TERMINATED)
        raise error

    earlier = signal.signal(signal.SIGTERM, end)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)
