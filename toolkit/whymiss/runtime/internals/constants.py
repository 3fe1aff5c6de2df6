"""Note the values that Dynamo puts in a graph with no guard on them.

It leaves some environment variables unguarded, and a `guard_filter_fn` may drop any guard.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CodeType
from typing import Any, NamedTuple
from unittest.mock import patch
from weakref import WeakKeyDictionary

from torch._dynamo import convert_frame, guards
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.utils import ExactWeakKeyDictionary
from torch._guards import CompileContext

_READS_A_VARIABLE = type(os.environ).__getitem__.__code__
_PLAIN_TYPES = (bool, int, float, str, type(None))
_GUARDS_ON_VALUES = ("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH")


class Constant(NamedTuple):
    source: str
    expression: CodeType
    value: object


# By a compile's bytecode. It outlasts a recording, so that a later one can check the same graph.
_by_code = ExactWeakKeyDictionary()
_by_compile: WeakKeyDictionary[Any, dict[str, Constant]] = WeakKeyDictionary()


def of_code(code: CodeType) -> dict[str, Constant] | None:
    """Return the constants of Dynamo's bytecode by source, or None if no recording saw it made."""
    found: dict[str, Constant] | None = _by_code.get(code)
    return found


def changed(
    constants: dict[str, Constant], scope: dict[str, Any]
) -> Iterator[tuple[Constant, object]]:
    """Yield each constant whose source now has another value, with that value."""
    scope = {**scope, "os": os}
    for constant in constants.values():
        with suppress(Exception):  # The frame may have dropped a variable by now.
            # Dynamo wrote this expression in this process, for a guard to follow.
            now = eval(constant.expression, scope)
            if type(now) in _PLAIN_TYPES and repr(now) != repr(constant.value):
                yield constant, now


@contextmanager
def noting() -> Iterator[None]:
    inline = InliningInstructionTranslator.inline_call_
    make_entry: Any = getattr(guards, "make_guard_filter_entry", None)  # Older releases nest it.

    def on_inline(translator: Any) -> Any:
        if translator.f_code is _READS_A_VARIABLE:
            with suppress(Exception):  # The name may not be a constant.
                name = translator.symbolic_locals["key"].as_python_constant()
                _note(f"os.environ[{name!r}]", os.environ.get(name), f"os.environ.get({name!r})")
        return inline(translator)

    def on_filter(guard: Any, builder: Any) -> Any:
        entry = make_entry(guard, builder)
        if entry.guard_type in _GUARDS_ON_VALUES and entry.has_value:
            _note(guard.name, entry.value, guard.name)
        return entry

    def on_bytecode(code: CodeType, new_code: CodeType) -> None:
        _by_code[new_code] = _of_this_compile()

    with (
        patch.object(InliningInstructionTranslator, "inline_call_", on_inline),
        patch.object(guards, "make_guard_filter_entry", on_filter, create=True),
        convert_frame.register_bytecode_hook(on_bytecode),
    ):
        yield


def _note(source: str, value: object, expression: str) -> None:
    if type(value) in _PLAIN_TYPES:
        with suppress(SyntaxError):
            _of_this_compile()[source] = Constant(
                source, compile(expression, "<guard>", "eval"), value
            )


def _of_this_compile() -> dict[str, Constant]:
    context = CompileContext.try_get()
    return _by_compile.setdefault(context, {}) if context else {}
