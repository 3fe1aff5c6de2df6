"""Note what a graph assumes that none of its guards checks, and check it when the graph is reused.

A `guard_filter_fn` may drop any guard. For speed, Dynamo guards an attribute where it found it, so
it misses a method that is replaced and an attribute that is shadowed. It also leaves some
environment variables unguarded, and the state of a `random.Random`.
"""

import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from functools import cached_property
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch._dynamo import convert_frame, guards
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.utils import ExactWeakKeyDictionary
from torch._dynamo.variables.misc import RandomVariable
from torch._guards import CompileContext

from whymiss import credentials, prose
from whymiss.compiles import names
from whymiss.compiles.model import StaleValue

_READS_A_VARIABLE = type(os.environ).__getitem__.__code__
_PLAIN_TYPES = (bool, int, float, str, type(None))
_ON_A_VALUE = re.compile(r"(CONSTANT|EQUALS|BOOL|NONE)_MATCH")
_ON_AN_OBJECT = re.compile(
    r"(ID|CLOSURE|FUNCTION|BUILTIN|CLASS|DICT_KEYS)_MATCH|SEQUENCE_LENGTH|EMPTY_NN_MODULE_HOOKS_DICT"
)
_ON_A_CLASS_ATTRIBUTE = "NOT_PRESENT_IN_GENERIC_DICT"
_REGISTERED = re.compile(r"(.+)\._(?:modules|parameters|buffers)\['(\w+)'\]")
_DYNAMIC_SOURCE = re.compile(rf"(?=[LG]\[){names.SOURCE}(?:\.\w+\(\)(?:\[\d+\])?)?")
_LAST_NAME = re.compile(r"(\w*)(?:'\])?$")


class _Assumption(NamedTuple):
    owner: str
    """The source of an object, as Dynamo writes it."""
    probe: str
    """An expression, in which `{0}` stands for the owner."""
    expected: object
    """What the probe gave at compile time. It keeps none of the user's objects alive."""
    was: str
    was_guarded: bool


class Assumptions:
    """The unguarded assumptions of one compile."""

    def __init__(self) -> None:
        self._noted: dict[str, _Assumption] = {}
        self.generators: dict[str, bool] = {}
        """For each `random.Random` by source, whether the frame used it before seeding it."""

    def note(
        self,
        scope: dict[str, Any],
        owner: str,
        subject: str = "{0}",
        probe: str = "",
        was_guarded: bool = False,
    ) -> None:
        """Note what a probe of an object gives now. A change in it is reported as `subject`."""
        probe, subject = probe or f"fingerprint({subject})", subject.format(owner)
        with suppress(Exception):  # Not every source is an expression.
            expected, was = eval(probe.format(owner), scope), _show(subject, scope)
            self._noted.setdefault(subject, _Assumption(owner, probe, expected, was, was_guarded))

    def broken(self, frame: FrameType) -> Iterator[StaleValue]:
        """Yield each assumption that no longer holds in a frame."""
        with suppress(Exception):
            if not self._noted or self._all_hold(frame.f_locals, frame.f_globals):
                return
        scope = _scope(frame.f_locals, frame.f_globals)
        changed: list[str] = []
        for subject in sorted(self._noted, key=lambda subject: len(names.plain(subject))):
            one, name = self._noted[subject], names.plain(subject)
            if any(re.search(rf"(?<![\w.]){re.escape(part)}(?!\w)", name) for part in changed):
                continue  # It follows from a change to what holds it.
            with suppress(Exception):  # The frame may have dropped a variable by now.
                if eval(one.probe.format(one.owner), scope) != one.expected:
                    changed.append(name)
                    yield StaleValue(subject, one.was, _show(subject, scope), one.was_guarded)

    @cached_property
    def _all_hold(self) -> Any:
        """Every probe as one function, which reaches each module once: it runs in every call."""
        variables: dict[str, str] = {}
        lines = ["def all_hold(L, G):"]
        for owner in sorted({one.owner for one in self._noted.values()}):
            parent = owner.rpartition("._modules[")[0]
            shorter = variables[parent] + owner[len(parent) :] if parent in variables else owner
            variables[owner] = f"v{len(variables)}"
            lines.append(f"{variables[owner]} = {shorter}")
        probes = (one.probe.format(variables[one.owner]) for one in self._noted.values())
        lines.append(f"return [{', '.join(probes)}] == expected")
        scope = {**_scope({}, {}), "expected": [one.expected for one in self._noted.values()]}
        # Dynamo wrote these sources in this process, for its guards to follow.
        exec("\n ".join(lines), scope)
        return scope["all_hold"]


# By a compile's bytecode. It outlasts a recording, so that a later one can check the same graph.
_by_code = ExactWeakKeyDictionary()
_by_compile: WeakKeyDictionary[Any, Assumptions] = WeakKeyDictionary()


def of_code(code: CodeType) -> Assumptions | None:
    """Return the assumptions of Dynamo's bytecode, or None if no recording saw it made."""
    found: Assumptions | None = _by_code.get(code)
    return found


@contextmanager
def noting() -> Iterator[None]:
    inline = InliningInstructionTranslator.inline_call_
    call_random = RandomVariable.call_method
    build = guards.CheckFunctionManager.build_guards

    def on_inline(translator: Any) -> Any:
        if translator.f_code is _READS_A_VARIABLE:
            with suppress(Exception):  # The name may not be a constant.
                name = repr(translator.symbolic_locals["key"].as_python_constant())
                _of_this_compile().note(_scope({}, {}), name, "os.environ[{0}]", "os.getenv({0})")
        return inline(translator)

    def on_random(generator: Any, translator: Any, name: str, *args: Any) -> Any:
        if generator.source:
            uses_state = name not in ("seed", "setstate")
            _of_this_compile().generators.setdefault(generator.source.name, uses_state)
        return call_random(generator, translator, name, *args)

    def on_bytecode(code: CodeType, new_code: CodeType) -> None:
        _by_code[new_code] = noted = _of_this_compile()
        if "setstate" not in new_code.co_names:  # With that, it writes back the state it traced.
            noted.generators.clear()

    def on_guards(manager: Any, kept: list[Any], *args: Any, **kwargs: Any) -> Any:
        if CompileContext.try_get():
            graph, noted = manager.output_graph, _of_this_compile()
            scope = _scope(graph.local_scope, graph.global_scope)
            _note_dropped(noted, set(graph.guards) - set(kept), scope)
            _note_lookups(noted, graph.guards, scope)
            for source in filter(noted.generators.get, noted.generators):
                noted.note(scope, source, probe="hash({0}.getstate())")
        return build(manager, kept, *args, **kwargs)

    with (
        patch.object(InliningInstructionTranslator, "inline_call_", on_inline),
        patch.object(RandomVariable, "call_method", on_random),
        patch.object(guards.CheckFunctionManager, "build_guards", on_guards),
        convert_frame.register_bytecode_hook(on_bytecode),
    ):
        yield


def _note_dropped(noted: Assumptions, dropped: Iterable[Any], scope: dict[str, Any]) -> None:
    """Note what dropped guards checked, other than tensors, which are the graph's inputs."""
    # A test of a value says more than one of its type, and the first to be noted is kept.
    for guard in sorted(dropped, key=lambda guard: guard.create_fn_name() == "TYPE_MATCH"):
        kind = guard.create_fn_name()
        if _ON_A_VALUE.match(kind) or _ON_AN_OBJECT.match(kind):
            noted.note(scope, guard.name, was_guarded=True)
        elif kind == "TYPE_MATCH":
            noted.note(scope, guard.name, probe="type({0}).__name__", was_guarded=True)
        elif kind == _ON_A_CLASS_ATTRIBUTE:
            _note_unshadowed(noted, scope, guard.name, guard.create_fn.keywords["attr"], True)
        elif kind == "SHAPE_ENV":
            _note_conditions(noted, guard.code_list or (), scope)


def _note_conditions(noted: Assumptions, conditions: Iterable[str], scope: dict[str, Any]) -> None:
    """Note what the code tested of each dynamic size or integer. Every size is taken to be 2 up."""
    by_source: dict[str, list[str]] = {}
    for condition in (part for one in conditions for part in one.split(" and ")):
        sources = set(_DYNAMIC_SOURCE.findall(condition))
        if len(sources) == 1 and condition != f"2 <= {(source := sources.pop())}":
            by_source.setdefault(source, []).append(condition.replace(source, "{0}"))
    for source, tests in by_source.items():
        noted.note(scope, source, probe=f"({' and '.join(tests)})", was_guarded=True)


def _note_lookups(noted: Assumptions, asked: Iterable[Any], scope: dict[str, Any]) -> None:
    """Note that Python would still find each attribute where Dynamo's guards look for it."""
    by_kind = [(guard.create_fn_name(), guard) for guard in asked]
    constants = {
        _LAST_NAME.findall(one.name)[0] for kind, one in by_kind if _ON_A_VALUE.match(kind)
    }
    in_classes: dict[tuple[type, str], str] = {}
    for kind, guard in by_kind:
        if registered := _REGISTERED.fullmatch(guard.name):
            _note_unshadowed(noted, scope, registered[1], registered[2])
        if kind == _ON_A_CLASS_ATTRIBUTE:
            with suppress(Exception):
                owner_type = type(eval(guard.name, scope))
                in_classes.setdefault((owner_type, guard.create_fn.keywords["attr"]), guard.name)
    for (owner_type, name), owner in in_classes.items():
        found = next((vars(one)[name] for one in owner_type.__mro__ if name in vars(one)), ...)
        is_method = isinstance(found, FunctionType | staticmethod | classmethod)
        if is_method or (name in constants and type(found) in _PLAIN_TYPES):
            noted.note(scope, owner, f"type({{0}}).{name}")


def _note_unshadowed(
    noted: Assumptions, scope: dict[str, Any], owner: str, name: str, was_guarded: bool = False
) -> None:
    if name.isidentifier():
        noted.note(scope, owner, f"{{0}}.{name}", f"{name!r} in {{0}}.__dict__", was_guarded)


def _of_this_compile() -> Assumptions:
    context = CompileContext.try_get()
    return _by_compile.setdefault(context, Assumptions()) if context else Assumptions()


def _scope(variables: dict[str, Any], in_module: dict[str, Any]) -> dict[str, Any]:
    own = {"L": variables, "G": in_module, "os": os, "math": math, "fingerprint": _fingerprint}
    return {**guards._get_closure_vars(), **own}


def _fingerprint(value: Any) -> object:
    """Return what a graph may have built in of a value."""
    if type(value) in (FunctionType, MethodType):
        return value.__code__
    if isinstance(value, dict | tuple):
        return type(value).__name__, *map(_fingerprint, value)
    return _describe(value)


def _show(subject: str, scope: dict[str, Any]) -> str:
    try:
        value = eval(subject, scope)
    except KeyError:  # An environment variable is not set.
        value = None
    is_text = type(value) in (str, tuple)
    return prose.shorten(_describe(credentials.hidden(value, subject) if is_text else value), 40)


def _describe(value: Any) -> str:
    """Describe a value without running the user's code."""
    if type(value) in _PLAIN_TYPES or isinstance(value, torch.dtype | torch.device):
        return repr(value)
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if type(value) is tuple:
        return f"({', '.join(map(_describe, value))})"
    if isinstance(value, list | dict | set):
        return f"{type(value).__name__} of {len(value)}"
    is_named = isinstance(value, type | FunctionType | MethodType | type(len))
    return str((value if is_named else type(value)).__name__)
