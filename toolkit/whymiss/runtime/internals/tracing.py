"""Observe Dynamo: its structured records, its bytecode, and the calls of compiled functions."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any, Protocol, TypeVar
from unittest.mock import patch

import torch
from torch._C._dynamo import eval_frame as dynamo_c
from torch._dynamo import aot_compile, convert_frame, eval_frame
from torch._guards import CompileContext
from torch._logging import structured

from whymiss.runtime.internals import assumptions
from whymiss.runtime.internals.profiling import Observed, Profiler

_AOT_CACHE_LOGGER = "torch._functorch._aot_autograd.autograd_cache"
_GRAPH_WRAPPER = "do not trace Dynamo-compiled graph"


class CallWatcher(Protocol):
    def began(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], context: Any
    ) -> None: ...
    def checked_guards(self, passed: bool) -> None: ...
    def ran_graph(self, frame: FrameType) -> None: ...
    def ended(self, raised: bool) -> None: ...


# Recordings can nest or overlap, and share one set of patches.
_watchers: list[CallWatcher] = []
_call_patches = ExitStack()
_compile_watchers: list[Callable[[str, Observed], None]] = []
_compile_patches = ExitStack()

Watcher = TypeVar("Watcher")


@contextmanager
def tapping_records(receive: Callable[[dict[str, Any], str], None]) -> Iterator[None]:
    """Pass on what `TORCH_TRACE` would write. Unlike it, this works after torch is imported."""

    class Tap(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            receive(record.__dict__["metadata"], record.__dict__["payload"] or "")

    logger, tap = logging.getLogger("torch.__trace"), Tap()
    # First, because torch's own handler removes itself mid-loop, which skips the one after it.
    logger.handlers.insert(0, tap)
    try:
        yield
    finally:
        logger.removeHandler(tap)


def interned_file_names() -> dict[int, str]:
    """Map the numbers that records use to file names, which torch announces once a process."""
    return {number: name for name, number in structured.INTERN_TABLE.items()}


def is_building_a_kernel() -> bool:
    """Tell whether the C++ compiler was called for a kernel, and not a header or a CPU probe."""
    callers = {frame.f_code.co_name for frame, _ in walk_stack(None)}
    return "_worker_compile_cpp" in callers and "_precompile_header" not in callers


@contextmanager
def tapping_bytecode(receive: Callable[[str, CodeType, CodeType], None]) -> Iterator[None]:
    def hook(code: CodeType, new_code: CodeType) -> None:
        # Returning anything would replace the user's code.
        receive(str(CompileContext.current_compile_id()), code, new_code)

    with convert_frame.register_bytecode_hook(hook):
        yield


def tapping_calls(watcher: CallWatcher) -> AbstractContextManager[None]:
    """Watch each call of any compiled function, whenever it was compiled."""
    return _shared(
        watcher,
        _watchers,
        _call_patches,
        _reporting_calls,
        _reporting_artifact_calls,
        assumptions.noting,
        _listing_aot_key_components,
    )


def tapping_compiles(watcher: Callable[[str, Observed], None]) -> AbstractContextManager[None]:
    """Pass on each compile's id as it starts, with what will be observed of it."""
    return _shared(watcher, _compile_watchers, _compile_patches, _reporting_compiles)


@contextmanager
def _shared(
    watcher: Watcher,
    watchers: list[Watcher],
    applied: ExitStack,
    *patches: Callable[[], AbstractContextManager[None]],
) -> Iterator[None]:
    """Add a watcher. The first one applies the patches, and the last to leave undoes them."""
    for apply in () if watchers else patches:
        applied.enter_context(apply())
    watchers.append(watcher)
    try:
        yield
    finally:
        watchers.remove(watcher)
        if not watchers:
            applied.close()


@contextmanager
def _reporting_compiles() -> Iterator[None]:
    def report(compile_id: str, observed: Observed) -> None:
        for watcher in _compile_watchers:
            watcher(compile_id, observed)

    profiler = Profiler(report)
    with profiler.patched(), tapping_records(lambda metadata, _: profiler.take_record(metadata)):
        yield


@contextmanager
def _reporting_calls() -> Iterator[None]:
    """Tell the watchers when a compiled function is called, and when it returns.

    Dynamo's `compile_wrapper` looks up two globals: one as it starts a call, and the other as it
    starts and as it ends. Frame evaluation is off at both points, so Dynamo never traces us. The
    wrapper around each graph looks up the first one too.
    """
    choose_callback = eval_frame._callback_from_stance
    set_callback = eval_frame._maybe_set_eval_frame
    starting: dict[FrameType, list[CallWatcher]] = {}
    running: dict[FrameType, list[CallWatcher]] = {}

    def on_choose(callback: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_code.co_name == "compile_wrapper" and CompileContext.try_get() is None:
            starting[caller] = list(_watchers)
            found = caller.f_locals
            with torch._C.DisableTorchFunction():  # Reading a shape must not run user code.
                for watcher in starting[caller]:
                    watcher.began(found["fn"], found["args"], found["kwargs"], found.get("self"))
        elif callback is None:
            _report_any_graph(caller)
        return choose_callback(callback)

    def on_set(callback: Any) -> Any:
        caller = sys._getframe(1)
        if caller in starting:
            running[caller] = starting.pop(caller)
        elif caller in running:
            for watcher in running.pop(caller):
                watcher.ended(raised=_is_raising(caller))
        return set_callback(callback)

    def on_guards(passed: bool) -> bool:
        passed = earlier_hook(passed) if earlier_hook else passed
        for watcher in _watchers:
            watcher.checked_guards(passed)
        return passed

    earlier_hook: Any = dynamo_c.set_guard_complete_hook(on_guards)  # type: ignore[arg-type]
    try:
        with patch.multiple(
            eval_frame, _callback_from_stance=on_choose, _maybe_set_eval_frame=on_set
        ):
            yield
    finally:
        # Anything else there is the user's own, set meanwhile, and stays.
        if (current := dynamo_c.set_guard_complete_hook(earlier_hook)) is not on_guards:
            dynamo_c.set_guard_complete_hook(current)


@contextmanager
def _reporting_artifact_calls() -> Iterator[None]:
    """Report the calls of loaded AOT functions, which pass through none of Dynamo's wrappers."""
    call = aot_compile.AOTCompiledFunction.__call__

    def on_call(artifact: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or dynamo_c.get_eval_frame_callback():
            return call(artifact, *args, **kwargs)  # It is a part of some compiled call.
        watchers, raised = list(_watchers), True
        with torch._C.DisableTorchFunction():
            for watcher in watchers:
                watcher.began(artifact, args, kwargs, None)
        try:
            returned, raised = call(artifact, *args, **kwargs), False
            return returned
        finally:
            for watcher in watchers:
                watcher.ended(raised)

    eval_frame.skip_code(on_call.__code__)
    with patch.object(aot_compile.AOTCompiledFunction, "__call__", on_call):
        yield


def _is_raising(frame: FrameType) -> bool:
    error = sys.exception()
    # Activation checkpointing raises this to end a recomputation early.
    if error is None or type(error).__name__ == "_StopRecomputationError":
        return False
    return error.__traceback__ is not None and error.__traceback__.tb_frame is frame


def _report_any_graph(frame: FrameType) -> None:
    """Report a call of a graph. `torch.compiler.disable` wraps each, and gives that reason."""
    if getattr(frame.f_locals.get("self"), "msg", None) == _GRAPH_WRAPPER:
        for watcher in _watchers:
            watcher.ran_graph(frame.f_back or frame)


@contextmanager
def _listing_aot_key_components() -> Iterator[None]:
    """Make AOTAutograd list its key, which it does only at DEBUG, and drop the added messages."""
    logger = logging.getLogger(_AOT_CACHE_LOGGER)
    level, shown_from = logger.level, logger.getEffectiveLevel()

    def as_before(record: logging.LogRecord) -> bool:
        return record.levelno >= shown_from

    logger.addFilter(as_before)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeFilter(as_before)
