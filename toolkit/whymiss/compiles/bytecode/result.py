"""A frame's bytecode as a result, with its source on demand."""

from functools import cached_property

from whymiss import prose
from whymiss.compiles.bytecode.frames import FrameCode
from whymiss.results import Result


class Bytecode(Result):
    """One frame as Python compiled it and as Dynamo rewrote it."""

    _noun = "frame's bytecode"

    def __init__(self, frame: FrameCode) -> None:
        self.original = frame.original
        self.transformed = frame.transformed
        self._frame = frame

    @property
    def source(self) -> str | None:
        """The transformed code as Python, tidied for reading. None if it cannot be decompiled."""
        return self._decompiled[0]

    @property
    def raw_source(self) -> str | None:
        """The same with its profiler calls, temporaries and dead statements."""
        return self._decompiled[1]

    @property
    def failure(self) -> str | None:
        """Why there is no source."""
        return self._decompiled[2]

    @property
    def _asked_for_source(self) -> bool:
        return "_decompiled" in vars(self)

    @cached_property
    def _decompiled(self) -> tuple[str | None, str | None, str | None]:
        from whymiss.compiles.bytecode import decompiler

        try:
            return *decompiler.decompile(self._frame), None
        except decompiler.DecompileError as error:
            return None, None, str(error)

    def _headline(self) -> str:
        frame = self._frame
        size = (
            f" as {prose.count(len(frame.program.steps), 'instruction')}" if frame.program else ""
        )
        return f"Dynamo rewrote {frame.name}{size} of Python {frame.python[0]}.{frame.python[1]}."
