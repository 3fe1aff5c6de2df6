"""Turn jumps and the exception table into branches, loops and `try` blocks.

Each path is followed with its own stack until it ends or meets the others. Code that paths share
short of that point is written once for each, which is longer but always means the same.
"""

import heapq
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from whymiss.compiles.bytecode.decompiler.instructions import DecompileError, Instruction
from whymiss.compiles.bytecode.decompiler.statements import StatementDecompiler, identifier
from whymiss.compiles.bytecode.frames import Handler, SavedCode

_ENDS = {"RETURN_VALUE", "RAISE_VARARGS", "RERAISE"}
_FALLS_THROUGH_IF = {
    "TRUE": "not {}",
    "FALSE": "{}",
    "NONE": "{} is not None",
    "NOT_NONE": "{} is None",
}
_MAX_REPETITION = 30
_MAX_STEPS = 200_000

Stack = list[Any]


@dataclass
class _Loop:
    head: int
    exit: int
    stack_at_head: Stack
    stack_at_exit: Stack
    can_end: bool


class FrameDecompiler(StatementDecompiler):
    def __init__(self, program: SavedCode, python: tuple[int, int]) -> None:
        super().__init__(program, python)
        # FOR_ITER skips the END_FOR of 3.12, and from 3.13 the pop after that too.
        self._skipped_after_for = min(python[1] - 11, 2)
        self._loops: list[_Loop] = []
        self._steps_left = min(_MAX_REPETITION * len(self.instructions), _MAX_STEPS)
        self._last_jump_back_to = {
            instruction.argval: index
            for index, instruction in enumerate(self.instructions)
            if instruction.jumps and instruction.argval <= index
        }

    def decompile_function(self, name: str) -> str:
        body, _ = self._block(0, None, [])
        declared = [
            f"{kind} {', '.join(names)}\n" for kind, names in self.declarations.items() if names
        ]
        parameters = ", ".join(map(self._parameter, self.program.parameters))
        return f"def {identifier(name)}({parameters}):\n" + _indented("".join([*declared, body]))

    def _parameter(self, text: str) -> str:
        name = text.lstrip("*/")
        return text.removesuffix(name) + self.local(name) if name else text

    def _block(
        self, start: int, stop: int | None, stack: Stack, opens_loop: bool = False
    ) -> tuple[str, Stack | None]:
        """Return the code from `start` to `stop`, and the stack there if any path gets there."""
        with self.new_state(list(stack)):
            index: int | None = self._advance(start, stop) if opens_loop else start
            while index is not None and index != stop:
                index = self._advance(index, stop) if self._stays_in_loop(index) else None
            return self.state.source_code, None if index is None else self.stack

    def _stays_in_loop(self, index: int) -> bool:
        for loop in reversed(self._loops):
            leaves = (
                index in (loop.exit, self._follow_jump(loop.exit))
                and self.stack == loop.stack_at_exit
            )
            if index != loop.head and not leaves:
                continue
            if loop is not self._loops[-1] or not (leaves or self.stack == loop.stack_at_head):
                raise DecompileError("It jumps between loops in a way that Python cannot say.")
            loop.can_end |= leaves
            self.emit("break" if leaves else "continue")
            return False
        return True

    def _follow_jump(self, index: int) -> int:
        """Follow a jump at `index`. From 3.12, `break` goes straight to that jump's target."""
        jumps = [one.argval for one in self.instructions[index : index + 1] if one.opname == "JUMP"]
        return jumps[0] if jumps else index

    def _advance(self, index: int, stop: int | None) -> int | None:
        """Write what starts at `index`. Return the next index, or None if the path has ended."""
        instruction = self._fetch(index)
        if instruction.opname == "FOR_ITER":
            return self._for(index, instruction)
        if index in self._last_jump_back_to and all(loop.head != index for loop in self._loops):
            return self._while(index)
        if instruction.opname == "JUMP":
            return int(instruction.argval)
        if instruction.jumps:
            return self._branch(index, stop, instruction)
        if instruction.handler:
            return self._try_block(index, stop, instruction.handler)
        self.translate(instruction)
        return None if instruction.opname in _ENDS else index + 1

    def _fetch(self, index: int) -> Instruction:
        """Return an instruction, and count it against the limit on the decompiler's work."""
        self._steps_left -= 1
        if self._steps_left < 0 or self.temp_count > _MAX_STEPS:
            raise DecompileError("Its paths are too tangled to write out as source.")
        return self.instructions[index]

    # Branches

    def _branch(self, index: int, stop: int | None, jump: Instruction) -> int | None:
        test = jump.opname.partition("_IF_")[2].removesuffix("_OR_POP")
        value = self.stack.pop()
        kept = [value] if jump.opname.endswith("_OR_POP") else []
        if jump.handler and "NONE" not in test and (clause := self._except_clause(jump.handler)):
            truth = self.get_temp_name()  # __bool__ may raise.
            self.emit(f"try:\n    {truth} = bool({value})\n{clause}")
            value = truth
        join = self._find_join(index, stop, (index + 1, jump.argval))
        then, then_stack = self._block(index + 1, join, self.stack)
        otherwise, other_stack = self._block(jump.argval, join, self.stack + kept)
        if then_stack is not None and other_stack is not None:
            for position, atoms in enumerate(zip(then_stack, other_stack, strict=True)):
                if atoms[0] != atoms[1]:
                    then_stack[position] = name = self.get_temp_name()
                    then += f"{name} = " + atoms[0] + "\n"  # A NULL fails here, as it should.
                    otherwise += f"{name} = " + atoms[1] + "\n"
        self.emit(f"if {_FALLS_THROUGH_IF[test].format(value)}:\n{_indented(then)}")
        if otherwise:
            self.emit(f"else:\n{_indented(otherwise)}")
        joined = other_stack if then_stack is None else then_stack
        self.state.stack = joined
        return None if joined is None else join

    def _find_join(self, index: int, stop: int | None, starts: Sequence[int]) -> int | None:
        """Find the first instruction that every path reaches, unless that path has ended."""
        limit = self._loops[-1].exit if self._loops else len(self.instructions)
        limit = limit if stop is None else min(limit, stop)
        ahead = sorted({start for start in starts if start > index})
        while len(ahead) > 1 and ahead[0] < limit:
            at = heapq.heappop(ahead)
            for following in self._successors(at):
                if following > at and following not in ahead:
                    heapq.heappush(ahead, following)
        return ahead[0] if len(ahead) == 1 and ahead[0] < limit else stop

    def _successors(self, index: int) -> list[int]:
        instruction = self._fetch(index)
        if instruction.opname == "FOR_ITER":
            return [index + 1, instruction.argval + self._skipped_after_for]
        onward = [] if instruction.opname in (*_ENDS, "JUMP") else [index + 1]
        return [*onward, instruction.argval] if instruction.jumps else onward

    # Loops

    def _for(self, index: int, instruction: Instruction) -> int:
        self.spill_locals()
        if instruction.handler and self._except_clause(instruction.handler):
            raise DecompileError("It has a for loop inside a try or with block.")
        item = self.get_temp_name()
        exit = instruction.argval + self._skipped_after_for
        self._loops.append(_Loop(index, exit, list(self.stack), self.stack[:-1], can_end=True))
        body, _ = self._block(index + 1, None, [*self.stack, item])
        self.emit(f"for {item} in {self.stack.pop()}:\n{_indented(body)}")
        return self._loops.pop().exit

    def _while(self, index: int) -> int | None:
        self.spill_locals()
        exit = self._last_jump_back_to[index] + 1
        loop = _Loop(index, exit, list(self.stack), list(self.stack), can_end=False)
        self._loops.append(loop)
        body, _ = self._block(index, None, self.stack, opens_loop=True)
        self._loops.pop()
        self.emit(f"while True:\n{_indented(body)}")
        return exit if loop.can_end else None

    # Exceptions

    def _try_block(self, index: int, stop: int | None, handler: Handler) -> int | None:
        """Write a run of plain instructions that reach one handler with one stack."""
        self.spill_locals()
        base = self.stack[: handler.depth]
        borders = {stop, *self._last_jump_back_to, *(loop.exit for loop in self._loops)}
        with self.new_state(list(self.stack)):
            while True:
                self.translate(self.instructions[index])
                ended = self.instructions[index].opname in _ENDS
                index += 1
                if ended or index in borders or self.stack[: handler.depth] != base:
                    break
                if (following := self._fetch(index)).jumps or following.handler != handler:
                    break
            code, stack = self.state.source_code, self.stack
        clause = code and self._except_clause(handler)
        self.emit(f"try:\n{_indented(code)}{clause}" if clause else code)
        self.state.stack = stack
        return None if ended else index

    def _except_clause(self, handler: Handler) -> str:
        """Return a handler as an `except` clause, to the end of its path. Empty if it re-raises."""
        error = self.get_temp_name()
        stack = self.stack[: handler.depth] + ["<offset>"] * handler.pushes_offset + [error]
        self.caught.append(error)
        code, _ = self._block(handler.target, None, stack)
        self.caught.pop()
        return (
            ""
            if code.strip() == "raise"
            else f"except BaseException as {error}:\n{_indented(code)}"
        )


def _indented(code: str) -> str:
    return textwrap.indent(code if code.strip() else "pass\n", "    ")
