"""A frame's bytecode, with its source decompiled on demand."""

from collections.abc import Sequence
from functools import cached_property

from whymiss import prose
from whymiss.analysis import Analysis
from whymiss.compiles.bytecode.frames import FrameCode
from whymiss.compiles.model import AHEAD_OF_TIME, Compile

NOT_IN_A_TRACE = "A trace file holds no bytecode. Record with %%whymiss, wm.record or whymiss run."


class BytecodeAnalysis(Analysis):
    """One frame as Python compiled it and as Dynamo rewrote it."""

    kind = "bytecode"
    noun = "frame's bytecode"

    def __init__(self, frame: FrameCode, why_skipped: str = "") -> None:
        """`why_skipped` is the reason why Dynamo did not rewrite the frame, if it did not."""
        self.python = frame.python
        self._why_skipped = why_skipped
        self.original = frame.original
        self.transformed = frame.transformed
        self._frame = frame

    @property
    def source(self) -> str | None:
        return self._decompiled[0]

    @property
    def raw_source(self) -> str | None:
        return self._decompiled[1]

    @property
    def failure(self) -> str | None:
        return self._decompiled[2]

    @property
    def asked_for_source(self) -> bool:
        return "_decompiled" in vars(self)

    @cached_property
    def _decompiled(self) -> tuple[str | None, str | None, str | None]:
        if self._why_skipped:
            return None, None, self._why_skipped
        from whymiss.compiles.bytecode import decompiler

        try:
            return *decompiler.decompile(self._frame), None
        except decompiler.DecompileError as error:
            return None, None, str(error)

    def headline(self) -> str:
        frame = self._frame
        if self._why_skipped:
            return f"Dynamo did not rewrite {frame.name}."
        size = (
            f" as {prose.count(len(frame.program.steps), 'instruction')}" if frame.program else ""
        )
        return f"Dynamo rewrote {frame.name}{size} of Python {frame.python[0]}.{frame.python[1]}."


def bytecode_of(compiles: Sequence[Compile], position: int) -> BytecodeAnalysis:
    """Return a compile's bytecode. If Dynamo did not rewrite it, that is the original, and why."""
    compiled = compiles[position]
    if compiled.bytecode and compiled.bytecode.transformed:
        return BytecodeAnalysis(compiled.bytecode)
    # An attempt past the recompile limit traces nothing, but earlier ones had the same code.
    same_frame = (one for one in compiles[position::-1] if one.frame == compiled.frame)
    known = next(filter(None, (one.bytecode for one in same_frame)), None)
    python, original = (known.python, known.original) if known else ((0, 0), "")
    frame = FrameCode(compiled.function, python, original, "")
    return BytecodeAnalysis(frame, _why_skipped(compiled))


def _why_skipped(compiled: Compile) -> str:
    if compiled.id == AHEAD_OF_TIME:
        return "An ahead-of-time artifact holds its own bytecode, and loading one traces nothing."
    if compiled.limit:
        reason = f"it had reached the {compiled.limit}"
    elif compiled.breaks:
        reason = f"it could not go on from a graph break ({compiled.breaks[-1].reason})"
    elif compiled.error:
        reason = f"compiling failed ({prose.shorten(compiled.error, 200)})"
    else:
        reason = "it found nothing to compile" if not compiled.unfinished else "it did not finish"
    return f"Dynamo left this frame as it was, because {reason}."
