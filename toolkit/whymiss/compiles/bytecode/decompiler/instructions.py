"""Normalise the bytecode of Python 3.11 to 3.14 to one instruction set, with jumps by index."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from whymiss.compiles.bytecode.frames import Handler, SavedCode, SavedInstruction

MAX_ARGUMENT = 1 << 16

# TO_BOOL only comes before a test, which source code converts by itself.
_IGNORED = {
    "NOP",
    "RESUME",
    "PRECALL",
    "EXTENDED_ARG",
    "MAKE_CELL",
    "COPY_FREE_VARS",
    "TO_BOOL",
    "NOT_TAKEN",
}
_SYNONYMS = {
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "POP_ITER": "POP_TOP",
    "JUMP_FORWARD": "JUMP",
    "JUMP_BACKWARD": "JUMP",
    "JUMP_BACKWARD_NO_INTERRUPT": "JUMP",
    "INTRINSIC_LIST_TO_TUPLE": "LIST_TO_TUPLE",
    "INTRINSIC_UNARY_POSITIVE": "UNARY_POSITIVE",
    "DICT_MERGE": "DICT_UPDATE",
}
_SUPERINSTRUCTION = re.compile(r"((?:LOAD|STORE)_FAST)_((?:LOAD|STORE)_FAST)")
_COMMON_CONSTANTS = ("AssertionError", "NotImplementedError", "tuple", "all", "any")
_SPECIAL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")
_WITH_A_NULL = ("CALL_FUNCTION_EX", "WITH_EXCEPT_START")
"""From 3.14 these have one more place on the stack, which may hold NULL."""
_FUNCTION_PARTS = (8, 4, 2, 1)
"""The flags of the closure, annotations, keyword defaults and defaults, top of the stack first."""


class DecompileError(Exception):
    """A frame cannot be decompiled. The message says why."""


@dataclass
class Instruction:
    """A normalised instruction, with the members that depyf's handlers read."""

    opname: str
    arg: int
    argval: Any
    argrepr: str
    offset: int
    handler: Handler | None = None

    @property
    def jumps(self) -> bool:
        return "JUMP" in self.opname or self.opname == "FOR_ITER"


def normalize(program: SavedCode, python: tuple[int, int]) -> list[Instruction]:
    listed: list[Instruction] = []
    for step in program.steps:
        if not 0 <= step.arg <= MAX_ARGUMENT:
            raise DecompileError(f"{step.opname} has an argument out of range.")
        if step.opname == "SET_FUNCTION_ATTRIBUTE" and listed[-1].opname == "MAKE_FUNCTION":
            listed[-1].argval.append(step.arg)
        elif step.opname not in _IGNORED:
            listed += _expand(step, python)
    offsets = [instruction.offset for instruction in listed]
    for instruction in listed:
        if instruction.jumps:
            instruction.argval = bisect_left(offsets, instruction.argval)
    for entry in program.handlers:
        start, end, target = (
            bisect_left(offsets, at) for at in (entry.start, entry.end, entry.target)
        )
        for instruction in listed[start:end]:
            instruction.handler = Handler(start, end, target, entry.depth, entry.pushes_offset)
    return listed


def _expand(step: SavedInstruction, python: tuple[int, int]) -> Iterator[Instruction]:
    name = step.description if step.opname == "CALL_INTRINSIC_1" else step.opname
    name = "BINARY_SUBSCR" if (name, step.description) == ("BINARY_OP", "[]") else name
    name = name.replace("_BORROW", "")
    name = _SYNONYMS.get(name) or re.sub("_(FORWARD|BACKWARD)_IF", "_IF", name)
    plain = Instruction(name, step.arg, step.operand, step.description, step.offset)
    if pair := _SUPERINSTRUCTION.fullmatch(name):
        for opname, variable in zip(pair.groups(), plain.argval, strict=True):
            yield replace(plain, opname=opname, argval=variable)
    elif name == "RETURN_CONST":
        yield from (replace(plain, opname="LOAD_CONST"), replace(plain, opname="RETURN_VALUE"))
    elif name == "LOAD_SMALL_INT":
        yield replace(plain, opname="LOAD_CONST", argval=str(step.arg))
    elif name == "LOAD_COMMON_CONSTANT":
        yield replace(plain, opname="LOAD_GLOBAL", argval=_COMMON_CONSTANTS[step.arg])
    elif name == "LOAD_SPECIAL":
        yield replace(plain, opname="LOAD_ATTR", argval=_SPECIAL_METHODS[step.arg])
        yield replace(plain, opname="PUSH_NULL")
    elif name in _WITH_A_NULL and python >= (3, 14):
        yield replace(plain, arg=1)
    elif name == "MAKE_FUNCTION":
        yield replace(plain, argval=[flag for flag in _FUNCTION_PARTS if step.arg & flag])
    elif _loads_a_callable(plain, python):
        yield replace(plain, opname="LOAD_ATTR" if name == "LOAD_METHOD" else name)
        yield replace(plain, opname="PUSH_NULL")
        if python < (3, 13):
            yield replace(plain, opname="SWAP", arg=2, argval=2)
    else:
        yield plain


def _loads_a_callable(instruction: Instruction, python: tuple[int, int]) -> bool:
    flagged = {"LOAD_GLOBAL"} | ({"LOAD_ATTR", "LOAD_SUPER_ATTR"} if python >= (3, 12) else set())
    name = instruction.opname
    return name == "LOAD_METHOD" or (name in flagged and instruction.arg & 1 == 1)
