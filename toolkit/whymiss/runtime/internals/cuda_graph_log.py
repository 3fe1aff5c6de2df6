"""Collect what Inductor logs when it skips a CUDA graph, or records one again."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from torch._guards import CompileContext
from torch._logging import _internal

from whymiss.compiles.model import CudaGraphEvent

_LOGGERS = ("torch._inductor.cudagraph_utils", "torch._inductor.cudagraph_trees")
_SKIPPED = re.compile(r"skipping cudagraphs? (?:due to )?(.*)", re.S)
_RECORDED_AGAIN = re.compile(r"\[([^\]]*)\] Re-recording .*?reason=(.*)", re.S)


@contextmanager
def tapping(receive: Callable[[CudaGraphEvent], None]) -> Iterator[None]:
    """Pass on each event. The messages that this turns on are dropped, so no log changes."""
    with ExitStack() as undo:
        for module in _LOGGERS:
            logger = _internal.getArtifactLogger(module, "cudagraphs")
            undo.enter_context(_listening(logger, receive))
        yield


@contextmanager
def _listening(logger: logging.Logger, receive: Callable[[CudaGraphEvent], None]) -> Iterator[None]:
    level, shown_from = logger.level, logger.getEffectiveLevel()

    def take(record: logging.LogRecord) -> bool:
        # Matching the template first keeps this cheap, as torch logs on every replay.
        if "skipping" in str(record.msg) and (found := _SKIPPED.match(record.getMessage())):
            compile_id = str(CompileContext.current_compile_id() or "")
            receive(CudaGraphEvent(compile_id, found[1].strip()))
        elif "Re-recording" in str(record.msg) and (
            found := _RECORDED_AGAIN.match(record.getMessage())
        ):
            receive(CudaGraphEvent(found[1], found[2].strip(), recorded_again=True))
        return record.levelno >= shown_from

    logger.filters.insert(0, take)  # First, since an outer recording's filter drops the record.
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeFilter(take)
