"""Turn each instruction that does not jump into a statement.

The stack only ever holds atoms: literals, local names and temporaries. Every other result is
assigned to a temporary at once, so the statements run in exactly the order of the instructions.
Handlers take their instruction's name, as depyf's do.
"""

import ast
import keyword
import re
from typing import Any

from depyf.decompiler import Decompiler, DecompilerState

from whymiss import prose
from whymiss.compiles.bytecode.decompiler.inlining import CONSTANT, HELPERS, TEMPORARY
from whymiss.compiles.bytecode.decompiler.instructions import DecompileError, Instruction, normalize
from whymiss.compiles.bytecode.frames import SavedCode

# depyf's handlers that are right as they stand and evaluate nothing. No other is ever called.
_DEPYF_EXPRESSIONS = {
    *("BINARY_SLICE", "BINARY_SUBSCR", "BUILD_SLICE", "BUILD_TUPLE", "COMPARE_OP", "CONTAINS_OP"),
    *("GET_ITER", "GET_LEN", "IS_OP", "LIST_TO_TUPLE", "LOAD_ATTR", "LOAD_SUPER_ATTR"),
    *("UNARY_INVERT", "UNARY_NEGATIVE", "UNARY_NOT", "UNARY_POSITIVE"),
}
_DEPYF_STATEMENTS = {
    *("BUILD_LIST", "BUILD_MAP", "BUILD_SET", "COPY", "DELETE_ATTR", "LOAD_ASSERTION_ERROR"),
    *("POP_TOP", "PUSH_NULL", "RAISE_VARARGS", "RETURN_VALUE", "STORE_ATTR", "STORE_SLICE"),
    *("STORE_SUBSCR", "SWAP"),
}
_ADDERS = {
    "LIST_APPEND": "append",
    "LIST_EXTEND": "extend",
    "SET_ADD": "add",
    "SET_UPDATE": "update",
    "DICT_UPDATE": "update",
}
_CONVERSIONS = {1: "str", 2: "repr", 3: "ascii"}


class ShadowedLocal(str):
    """Marks on the stack a local that a comprehension shadows. `alias` names the shadowing one."""

    alias: str


class StatementDecompiler(Decompiler):
    def __init__(self, program: SavedCode, python: tuple[int, int]) -> None:
        # depyf's own initialiser wants a code object, which a saved frame does not have.
        self.program = program
        self.instructions = normalize(program, python)
        self.state = DecompilerState(source_code="", stack=[])
        self.caught: list[str] = []
        self.declarations: dict[str, dict[str, None]] = {"global": {}, "nonlocal": {}}
        self._constants: dict[str, str] = {}
        self._keywords: tuple[str, ...] = ()
        self._globals = {one.argval for one in self.instructions if one.opname.endswith("_GLOBAL")}

    @property
    def stack(self) -> list[Any]:
        return self.state.stack  # type: ignore[no-any-return]

    def translate(self, instruction: Instruction) -> None:
        name = instruction.opname
        if name in _ADDERS:
            value = self.stack.pop()
            self.emit(f"{self.stack[-instruction.arg]}.{_ADDERS[name]}({value})")
        elif name.isupper() and name in vars(StatementDecompiler).keys() | _DEPYF_STATEMENTS:
            getattr(self, name)(instruction)
        elif name in _DEPYF_EXPRESSIONS:
            getattr(self, name)(instruction)
            self.replace_mutable_tos_with_temp()
        else:
            raise DecompileError(f"The decompiler has no source for {prose.shorten(name)}.")

    def describe_constants(self, source: str) -> str:
        """Return a comment line for each constant in `source` that has no literal."""
        used = set(re.findall(rf"{CONSTANT}\d+", source))
        return "".join(
            f"# {name} is {text}\n" for name, text in self._constants.items() if name in used
        )

    def get_temp_name(self) -> str:
        self.temp_count += 1  # depyf counts across frames.
        return f"{TEMPORARY}{self.temp_count}"

    def emit(self, statement: str) -> None:
        self.state.source_code += statement + "\n"

    def push(self, expression: str) -> None:
        self.stack.append(expression)
        self.replace_mutable_tos_with_temp()

    def pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def spill_locals(self, only: str | None = None) -> None:
        """Copy locals that wait on the stack into temporaries, before they can change."""
        for position, atom in enumerate(self.stack):
            is_variable = type(atom) is str and atom.isidentifier()
            if atom == only if only else is_variable and not atom.startswith(TEMPORARY):
                self.replace_mutable_tos_with_temp(len(self.stack) - position)

    def local(self, name: str) -> str:
        for atom in reversed(self.stack):
            if isinstance(atom, ShadowedLocal) and atom == f"<{name}>":
                return atom.alias
        clashes = name in HELPERS or name in self._globals or name.startswith(TEMPORARY)
        return f"local_{identifier(name)}" if clashes else identifier(name)

    # Names and constants

    def LOAD_CONST(self, instruction: Instruction) -> None:
        if instruction.argval is None:
            name = f"{CONSTANT}{instruction.arg}"
            self._constants[name] = prose.shorten(instruction.argrepr, 120)
            self.stack.append(name)
        else:
            self.stack.append(f"({instruction.argval})")

    def LOAD_FAST(self, instruction: Instruction) -> None:
        if instruction.argval in (*self.program.cells, *self.program.free):
            self.LOAD_CLOSURE(instruction)
        else:
            self.stack.append(self.local(instruction.argval))

    def LOAD_CLOSURE(self, instruction: Instruction) -> None:
        self.push(f"(lambda: {self.local(instruction.argval)}).__closure__[0]")

    def LOAD_DEREF(self, instruction: Instruction) -> None:
        self.push(self.local(instruction.argval))

    def LOAD_GLOBAL(self, instruction: Instruction) -> None:
        self.push(_global(instruction.argval))

    def LOAD_FAST_AND_CLEAR(self, instruction: Instruction) -> None:
        self._refuse_cell(instruction)
        shadowed = ShadowedLocal(f"<{instruction.argval}>")
        shadowed.alias = (
            f"{identifier(instruction.argval)}_{self.get_temp_name().rpartition('_')[2]}"
        )
        self.stack.append(shadowed)

    def STORE_FAST(self, instruction: Instruction) -> None:
        self._refuse_cell(instruction)
        self.STORE_DEREF(instruction)

    def STORE_DEREF(self, instruction: Instruction) -> None:
        value = self.stack.pop()
        if isinstance(value, ShadowedLocal) and value == f"<{instruction.argval}>":
            return
        if value is None:
            raise DecompileError("A NULL is stored in a variable, which Python cannot say.")
        self.emit(f"{self._prepare_store(instruction.argval)} = {value}")

    def DELETE_FAST(self, instruction: Instruction) -> None:
        self.emit(f"del {self._prepare_store(instruction.argval)}")

    DELETE_DEREF = DELETE_FAST

    def STORE_GLOBAL(self, instruction: Instruction) -> None:
        self.emit(f"{self._prepare_global_store(instruction.argval)} = {self.stack.pop()}")

    def DELETE_GLOBAL(self, instruction: Instruction) -> None:
        self.emit(f"del {self._prepare_global_store(instruction.argval)}")

    def IMPORT_NAME(self, instruction: Instruction) -> None:
        level, names = self.pop(2)
        self.push(f"__import__({instruction.argval!r}, globals(), None, {names}, {level})")

    def IMPORT_FROM(self, instruction: Instruction) -> None:
        self.push(f"{self.stack[-1]}.{instruction.argval}")

    # Calls and functions

    def KW_NAMES(self, instruction: Instruction) -> None:
        self._keywords = ast.literal_eval(instruction.argval)

    def CALL_KW(self, instruction: Instruction) -> None:
        self._keywords = ast.literal_eval(self.stack.pop())
        self.CALL(instruction)

    def CALL(self, instruction: Instruction) -> None:
        values, keywords, self._keywords = self.pop(instruction.arg), self._keywords, ()
        labels = [""] * (len(values) - len(keywords)) + [f"{name}=" for name in keywords]
        self._call([label + value for label, value in zip(labels, values, strict=True)])

    def CALL_FUNCTION_EX(self, instruction: Instruction) -> None:
        values = self.pop(1 + (instruction.arg & 1))
        self._call([stars + one for stars, one in zip(("*", "**"), values, strict=False) if one])

    def MAKE_FUNCTION(self, instruction: Instruction) -> None:
        code = self.stack.pop()
        parts = {flag: self.stack.pop() for flag in instruction.argval}
        options = {"argdefs": parts.get(1), "closure": parts.get(8)}
        extra = "".join(f", {name}={value}" for name, value in options.items() if value)
        self.push(f"__import__('types').FunctionType({code}, globals(){extra})")
        if 2 in parts:
            self.emit(f"{self.stack[-1]}.__kwdefaults__ = {parts[2]}")
        if 16 in parts:
            self.emit(f"{self.stack[-1]}.__annotate__ = {parts[16]}")
        if 4 in parts:
            pairs = f"zip({parts[4]}[::2], {parts[4]}[1::2])"
            self.emit(f"{self.stack[-1]}.__annotations__.update({pairs})")

    # Operators and containers

    def BINARY_OP(self, instruction: Instruction) -> None:
        in_place = "=" in instruction.argrepr
        if in_place:  # depyf would rebind the variable that the left operand came from.
            self.replace_mutable_tos_with_temp(2)
        super().BINARY_OP(instruction)
        if not in_place:
            self.replace_mutable_tos_with_temp()

    def DELETE_SUBSCR(self, instruction: Instruction) -> None:
        self.emit("del {}[{}]".format(*self.pop(2)))

    def MAP_ADD(self, instruction: Instruction) -> None:
        key, value = self.pop(2)
        self.emit(f"{self.stack[-instruction.arg]}[{key}] = {value}")

    def BUILD_CONST_KEY_MAP(self, instruction: Instruction) -> None:
        keys = ast.literal_eval(self.stack.pop())
        items = zip(keys, self.pop(instruction.arg), strict=True)
        self.push("{" + ", ".join(f"{key!r}: {value}" for key, value in items) + "}")

    def UNPACK_SEQUENCE(self, instruction: Instruction) -> None:
        self._unpack([""] * instruction.arg)

    def UNPACK_EX(self, instruction: Instruction) -> None:
        after, before = divmod(instruction.arg, 256)
        self._unpack([""] * before + ["*"] + [""] * after)

    def BUILD_STRING(self, instruction: Instruction) -> None:
        self.push(f"''.join([{', '.join(self.pop(instruction.arg))}])")

    def FORMAT_VALUE(self, instruction: Instruction) -> None:
        spec = self.pop(1 if instruction.arg & 4 else 0)
        self.CONVERT_VALUE(instruction)
        self.push(f"format({', '.join([self.stack.pop(), *spec])})")

    def CONVERT_VALUE(self, instruction: Instruction) -> None:
        if conversion := _CONVERSIONS.get(instruction.arg & 3):
            self.push(f"{conversion}({self.stack.pop()})")

    def FORMAT_SIMPLE(self, instruction: Instruction) -> None:
        self.push(f"format({self.stack.pop()})")

    def FORMAT_WITH_SPEC(self, instruction: Instruction) -> None:
        self.push("format({}, {})".format(*self.pop(2)))

    # Exceptions. `flow` writes the `try`, and Python keeps track of what is being handled.

    def PUSH_EXC_INFO(self, instruction: Instruction) -> None:
        self.stack.insert(-1, "<earlier exception>")

    def POP_EXCEPT(self, instruction: Instruction) -> None:
        self.stack.pop()

    def CHECK_EXC_MATCH(self, instruction: Instruction) -> None:
        kind = self.stack.pop()
        self.push(f"isinstance({self.stack[-1]}, {kind})")

    def RERAISE(self, instruction: Instruction) -> None:
        error = self.stack.pop()
        self.emit("raise" if [error] == self.caught[-1:] else f"raise {error}")

    def BEFORE_WITH(self, instruction: Instruction) -> None:
        manager = self.stack.pop()
        self.push(f"{manager}.__exit__")
        self.push(f"{manager}.__enter__()")

    def WITH_EXCEPT_START(self, instruction: Instruction) -> None:
        error = self.stack[-1]
        self.push(
            f"{self.stack[-4 - instruction.arg]}({error}.__class__, {error}, {error}.__traceback__)"
        )

    def _call(self, arguments: list[str]) -> None:
        function, *self_argument = (atom for atom in self.pop(2) if atom is not None)
        self.push(f"{function}({', '.join([*self_argument, *arguments])})")

    def _unpack(self, stars: list[str]) -> None:
        names = [self.get_temp_name() for _ in stars]
        targets = "".join(f"{star}{name}, " for star, name in zip(stars, names, strict=True))
        self.emit(f"({targets}) = {self.stack.pop()}")
        self.stack.extend(reversed(names))

    def _prepare_store(self, variable: str) -> str:
        name = self.local(variable)
        if variable in self.program.free:
            self.declarations["nonlocal"][name] = None
        self.spill_locals(name)
        return name

    def _prepare_global_store(self, variable: str) -> str:
        if _global(variable) == variable:
            self.declarations["global"][variable] = None
        return _global(variable)

    def _refuse_cell(self, instruction: Instruction) -> None:
        if instruction.argval in (*self.program.cells, *self.program.free):
            raise DecompileError("A closure's cell is replaced, which Python cannot say.")


def identifier(name: str) -> str:
    """Make a valid identifier of a name such as `.0` or `<lambda>`."""
    if name.isidentifier() and not keyword.iskeyword(name):
        return name
    return "_" + re.sub(r"[^0-9A-Za-z_]", "_", name)


def _global(name: str) -> str:
    return name if identifier(name) == name else f"globals()[{name!r}]"
