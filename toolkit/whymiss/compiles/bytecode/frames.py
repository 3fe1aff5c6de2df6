"""A frame's bytecode before and after Dynamo, as plain data.

Instructions are kept decoded. No code object is ever rebuilt from them, so a damaged or hostile
file can neither run nor crash the interpreter, and any Python can read what another saved.
"""

import dis
import inspect
import math
import reprlib
import sys
from types import CodeType

import msgspec

from whymiss import prose


class SavedInstruction(msgspec.Struct, array_like=True):
    """One instruction, decoded."""

    offset: int
    opname: str
    arg: int
    operand: int | str | tuple[str, ...] | None
    """A jump's target, a name, or a constant as source. None if the constant has no literal."""
    description: str


class Handler(msgspec.Struct, array_like=True):
    """An entry of the exception table. `end` is exclusive."""

    start: int
    end: int
    target: int
    depth: int
    pushes_offset: bool


class SavedCode(msgspec.Struct):
    """The parts of a code object that the decompiler needs."""

    parameters: list[str]
    """The parameters as a `def` lists them, with "/", "*" and "**" in place."""
    cells: list[str]
    free: list[str]
    steps: list[SavedInstruction]
    handlers: list[Handler]


class FrameCode(msgspec.Struct):
    name: str
    python: tuple[int, int]
    original: str
    transformed: str
    program: SavedCode | None = None


def snapshot(original: CodeType, transformed: CodeType | None) -> FrameCode:
    """Copy both code objects to plain data. Never raises, since it runs in the user's compile."""
    frame = FrameCode(original.co_name, sys.version_info[:2], "", "")
    try:
        frame.original = _disassemble(original)
        if transformed is None:  # Dynamo left the frame as it was.
            return frame
        transformed = transformed.replace(
            co_consts=tuple(map(_replace_non_literal, transformed.co_consts))
        )
        frame.transformed = _disassemble(transformed)
        frame.program = _save_code(transformed)
    except Exception as error:
        frame.transformed = frame.transformed or f"(dis failed with {type(error).__name__})"
    return frame


class _Placeholder:
    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def _replace_non_literal(constant: object) -> object:
    """Replace a constant that has no literal, such as a module's globals, by a placeholder."""
    if _is_literal(constant) or isinstance(constant, CodeType):
        return constant
    if type(constant) is dict and "__builtins__" in constant:
        return _Placeholder(f"<globals of {constant.get('__name__')}>")
    brief = reprlib.Repr()
    brief.maxother = 100
    return _Placeholder(brief.repr(constant))


def _disassemble(code: CodeType) -> str:
    return _encodable(dis.Bytecode(code).dis())


def _save_code(code: CodeType) -> SavedCode:
    listing = dis.Bytecode(code)
    steps = [
        SavedInstruction(
            instruction.offset,
            instruction.opname,
            instruction.arg or 0,
            _operand(instruction, code),
            _encodable(prose.shorten(instruction.argrepr, 200)),
        )
        for instruction in listing
    ]
    handlers = [Handler(*entry) for entry in listing.exception_entries]  # type: ignore[attr-defined]
    return SavedCode(
        _parameters(code), list(code.co_cellvars), list(code.co_freevars), steps, handlers
    )


def _parameters(code: CodeType) -> list[str]:
    names = iter(code.co_varnames)
    positional = [next(names) for _ in range(code.co_argcount)]
    keywords = [next(names) for _ in range(code.co_kwonlyargcount)]
    if code.co_posonlyargcount:
        positional.insert(code.co_posonlyargcount, "/")
    if code.co_flags & inspect.CO_VARARGS:
        positional.append(f"*{next(names)}")
    elif keywords:
        positional.append("*")
    if code.co_flags & inspect.CO_VARKEYWORDS:
        keywords.append(f"**{next(names)}")
    return positional + keywords


def _operand(instruction: dis.Instruction, code: CodeType) -> int | str | tuple[str, ...] | None:
    if instruction.opcode in dis.hasconst:
        constant = code.co_consts[instruction.arg or 0]
        return repr(constant) if _is_literal(constant) else None
    value = instruction.argval
    if isinstance(value, tuple):
        return value if all(isinstance(name, str) for name in value) else None
    return value if isinstance(value, int | str) else None


def _is_literal(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_literal, value))
    if type(value) is slice:  # A constant from Python 3.14.
        return _is_literal((value.start, value.stop, value.step))
    if type(value) is float:
        return math.isfinite(value)
    return value is None or value is ... or type(value) in (bool, int, str, bytes)


def _encodable(text: str) -> str:
    """Escape lone surrogates, which JSON cannot carry."""
    return text.encode(errors="backslashreplace").decode()
