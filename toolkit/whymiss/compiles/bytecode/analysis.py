"""A frame's bytecode, with its source decompiled on demand."""

from functools import cached_property

from whymiss import prose
from whymiss.analysis import Analysis
from whymiss.compiles.bytecode.frames import FrameCode


class BytecodeAnalysis(Analysis):
    """One frame as Python compiled it and as Dynamo rewrote it."""

    kind = "bytecode"
    noun = "frame's bytecode"

    def __init__(self, frame: FrameCode) -> None:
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
        from whymiss.compiles.bytecode import decompiler

        try:
            return *decompiler.decompile(self._frame), None
        except decompiler.DecompileError as error:
            return None, None, str(error)

    def headline(self) -> str:
        frame = self._frame
        size = (
            f" as {prose.count(len(frame.program.steps), 'instruction')}" if frame.program else ""
        )
        return f"Dynamo rewrote {frame.name}{size} of Python {frame.python[0]}.{frame.python[1]}."
