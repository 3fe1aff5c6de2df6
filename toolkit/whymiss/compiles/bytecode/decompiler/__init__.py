"""Decompile Dynamo's bytecode to Python source. Importing this package imports depyf.

depyf 0.20 loses the stack at branches, ignores the exception table, cannot read Python 3.13 and
calls `eval` on constants. So its handlers for plain instructions are kept, and the rest replaced:

- `instructions` normalises the instruction sets of 3.11 to 3.14,
- `statements` turns each into a statement, with every result in a temporary,
- `flow` nests those into branches, loops and `try` blocks,
- `inlining` puts expressions back together,
- `lists` evaluates Dynamo's packing and unpacking of lists ahead of time,
- `inputs` puts the graph's arguments back as the user would write them,
- `simplify` removes the profiler's calls and dead statements.

Whatever cannot be written exactly raises DecompileError, since wrong source would mislead.
"""

import ast

from whymiss.compiles.bytecode.decompiler import simplify
from whymiss.compiles.bytecode.decompiler.flow import FrameDecompiler
from whymiss.compiles.bytecode.decompiler.instructions import DecompileError
from whymiss.compiles.bytecode.frames import FrameCode

__all__ = ["DecompileError", "decompile"]

PYTHONS = ((3, 11), (3, 12), (3, 13), (3, 14))


def decompile(frame: FrameCode) -> tuple[str, str]:
    """Return a frame's source twice: simplified for reading, and in full."""
    if frame.program is None:
        raise DecompileError("This frame's instructions were not recorded.")
    if frame.python not in PYTHONS:
        version = ".".join(map(str, frame.python))
        raise DecompileError(f"The decompiler reads Python 3.11 to 3.14, and this is {version}.")
    try:
        decompiler = FrameDecompiler(frame.program, frame.python)
        statements = decompiler.decompile_function(frame.name)
        source = simplify.unparse_simplified(_parse_function(statements))
        raw = simplify.unparse_raw(_parse_function(statements))
    except DecompileError:
        raise
    except Exception as error:  # Damaged instructions can fail in any way, but never run.
        reason = f"The instructions do not make a valid function ({type(error).__name__})."
        raise DecompileError(reason) from error
    source, raw = (f"{decompiler.describe_constants(text)}{text}\n" for text in (source, raw))
    return source, raw


def _parse_function(text: str) -> ast.FunctionDef:
    (function,) = ast.parse(text).body
    assert isinstance(function, ast.FunctionDef)
    return function
