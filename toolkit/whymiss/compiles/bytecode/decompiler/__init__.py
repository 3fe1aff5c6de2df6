"""Dynamo's bytecode as Python source, built on depyf. Importing this package imports depyf.

depyf 0.20 loses the stack at branches, ignores the exception table, cannot read Python 3.13 and
calls `eval` on constants. So its handlers for plain instructions are kept, and the rest replaced:

- `dialects` says the instructions of 3.11 to 3.13 in one way,
- `statements` turns each into a statement, with every result in a temporary,
- `flow` nests those into branches, loops and `try` blocks,
- `inlining` puts expressions back together,
- `lists` works out what Dynamo's shuffling of lists comes to,
- `tidy` folds away the profiler's calls and dead statements.

Whatever cannot be said exactly raises DecompileError: no source is better than wrong source.
"""

import ast

from whymiss.compiles.bytecode.decompiler import tidy
from whymiss.compiles.bytecode.decompiler.dialects import DecompileError
from whymiss.compiles.bytecode.decompiler.flow import FrameDecompiler
from whymiss.compiles.bytecode.frames import FrameCode

__all__ = ["DecompileError", "decompile"]

PYTHONS = ((3, 11), (3, 12), (3, 13))


def decompile(frame: FrameCode) -> tuple[str, str]:
    """The source tidied for reading, and in full."""
    if frame.program is None:
        raise DecompileError("This frame's instructions were not recorded.")
    if frame.python not in PYTHONS:
        version = ".".join(map(str, frame.python))
        raise DecompileError(f"The decompiler reads Python 3.11 to 3.13, and this is {version}.")
    try:
        decompiler = FrameDecompiler(frame.program, frame.python)
        statements = decompiler.function(frame.name)
        source, raw = tidy.without_clutter(_parsed(statements)), tidy.in_full(_parsed(statements))
    except DecompileError:
        raise
    except Exception as error:  # Damaged instructions can fail in any way, but never run.
        reason = f"The instructions do not make a valid function ({type(error).__name__})."
        raise DecompileError(reason) from error
    return decompiler.legend(source) + source + "\n", decompiler.legend(raw) + raw + "\n"


def _parsed(text: str) -> ast.FunctionDef:
    (function,) = ast.parse(text).body
    assert isinstance(function, ast.FunctionDef)
    return function
