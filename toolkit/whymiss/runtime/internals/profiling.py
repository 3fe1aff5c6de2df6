"""Observe which lines Dynamo traces, and which of them each node, guard and kernel came from.

Each patch wraps a function of torch's and only reads. None sets a config, since Inductor's own
provenance tracking is part of the cache key.
"""

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
from torch._dynamo import guards
from torch._dynamo.output_graph import OutputGraph, SubgraphTracer
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._guards import CompileContext

from whymiss.compiles.profile import node_key

Stack = tuple[tuple[str, int, str], ...]
"""The file, line and function of each frame, outermost first."""
Modules = tuple[tuple[str, str], ...]
"""The class and identity of each module being called, outermost first."""
Nodes = dict[str, tuple[str, Modules]]
"""Each node's stack trace, as text, and its modules."""


@dataclass
class Observed:
    """What was seen of one compile. It goes on growing until any backward is compiled."""

    code: CodeType
    root_module: Modules
    traced: set[CodeType] = field(default_factory=set)
    seconds: defaultdict[tuple[Stack, Modules], float] = field(
        default_factory=lambda: defaultdict(float)
    )
    iterations: Counter[tuple[Stack, Modules]] = field(default_factory=Counter)
    guards: dict[str, Any] = field(default_factory=dict)
    """Each guard's `StackSummary`, by its code."""
    graphs: dict[int, Nodes] = field(default_factory=dict)
    """By the hash of the graph's printed text."""
    kernels: list[dict[str, list[set[str]]]] = field(default_factory=lambda: [{}])
    """For each graph that Inductor wrote, the stack traces behind each call of each kernel."""
    resume_functions: dict[str, CodeType] = field(default_factory=dict)


class _Call(NamedTuple):
    """A function that Dynamo is tracing."""

    observed: Observed
    callers: Stack
    modules: Modules
    translator: Any

    @property
    def stack(self) -> Stack:
        code = self.translator.f_code
        return (*self.callers, (code.co_filename, self.translator.lineno, code.co_name))


class Profiler:
    """Wraps parts of Dynamo and Inductor, and reports an `Observed` as each compile starts."""

    def __init__(self, report: Callable[[str, Observed], None]) -> None:
        self._report = report
        self._by_id: dict[str, Observed] = {}
        self._calls: list[_Call] = []
        self._made_at = WeakKeyDictionary[torch.fx.Node, Stack]()
        self._nested_seconds = 0.0
        self._patches = ExitStack()
        self._watches_inductor = False

    @contextmanager
    def patched(self) -> Iterator[None]:
        with self._patches:
            self._wrap(InstructionTranslatorBase, "run", self._run)
            self._wrap(InstructionTranslatorBase, "step", self._step)
            self._wrap(OutputGraph, "compile_subgraph", self._compile_subgraph)
            self._wrap(SubgraphTracer, "create_node", self._create_node)
            self._wrap(guards, "get_verbose_code_part", self._describe_guard)
            self._wrap(torch.fx.GraphModule, "print_readable", self._print_graph)
            yield

    def take_record(self, metadata: dict[str, Any]) -> None:
        """Note one of torch's structured records, which show Inductor's progress."""
        # Importing Inductor here would cost a second, and other backends never need it.
        if not self._watches_inductor and (cpp := _loaded("codegen.cpp", "CppScheduling")):
            self._watches_inductor = True
            self._wrap(cpp, "codegen_comment", self._write_kernel)
            self._wrap(_loaded("ir", "ExternKernel"), "codegen_comment", self._write_library_call)
        if "inductor_output_code" in metadata and (observed := self._current()):
            observed.kernels.append({})

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self._patches.enter_context(patch.object(owner, name, wrapped))

    def _current(self) -> Observed | None:
        return self._by_id.get(str(CompileContext.current_compile_id()))

    def _run(self, run: Callable[[Any], Any], translator: Any) -> Any:
        if translator.parent is not None and self._calls:
            observed, callers = self._calls[-1].observed, self._calls[-1].stack
        else:
            observed, callers = self._begin(translator), ()
        observed.traced.add(_before_breaks(translator.f_code))
        modules = _modules_of(translator.nn_module_stack)
        self._calls.append(_Call(observed, callers, modules, translator))
        try:
            return run(translator)
        finally:
            self._calls.pop()
            if not callers:
                observed.resume_functions = _resume_functions(translator.output)

    def _begin(self, translator: Any) -> Observed:
        """Start on a compile, or on another attempt at it, as after a graph break."""
        trace_id = CompileContext.current_trace_id()
        if trace_id and trace_id.attempt and (observed := self._current()):
            observed.iterations.clear()
            return observed
        owner = translator.f_locals.get("self")
        is_module = issubclass(type(owner), torch.nn.Module)
        root = ((type(owner).__name__, str(id(owner))),) if is_module else ()
        observed = Observed(translator.f_code, root)
        if trace_id:
            self._by_id[str(trace_id.compile_id)] = observed
            self._report(str(trace_id.compile_id), observed)
        return observed

    def _step(self, step: Callable[[Any], Any], translator: Any) -> Any:
        if not self._calls:  # The recording began inside a compile.
            return step(translator)
        call, pointer = self._calls[-1], translator.instruction_pointer
        outer, self._nested_seconds, began = self._nested_seconds, 0.0, time.perf_counter()
        try:
            return step(translator)
        finally:
            spent, place = time.perf_counter() - began, (call.stack, call.modules)
            call.observed.seconds[place] += spent - self._nested_seconds
            self._nested_seconds = outer + spent
            is_loop = translator.current_instruction.opname == "FOR_ITER"
            if is_loop and translator.instruction_pointer - 1 == pointer:
                call.observed.iterations[place] += 1

    def _compile_subgraph(
        self, compile: Callable[..., Any], output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Keep the backend's time from the return or the break during whose step it runs."""
        outer, began = self._nested_seconds, time.perf_counter()
        try:
            return compile(output, *args, **kwargs)
        finally:
            self._nested_seconds = outer + time.perf_counter() - began

    def _create_node(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        node = create(*args, **kwargs)
        if self._calls:
            self._made_at[node] = self._calls[-1].stack
        return node

    def _describe_guard(self, describe: Callable[..., str], code: str, guard: Any) -> str:
        if guard is not None and guard.user_stack and (observed := self._current()):
            observed.guards.setdefault(code, guard.user_stack)
        return describe(code, guard)

    def _print_graph(self, show: Callable[..., str], graph: Any, *args: Any, **kwargs: Any) -> str:
        text = show(graph, *args, **kwargs)
        if observed := self._current():
            observed.graphs[hash(text)] = _nodes_of(graph, self._trace_of)
        return text

    def _trace_of(self, node: Any) -> str:
        """torch gives a node no stack if all of it is in `torch.nn`'s layers or from `exec`."""
        return node.meta.get("stack_trace") or "".join(
            f'  File "{file}", line {line}, in {function}\n'
            for file, line, function in self._made_at.get(node, ())
        )

    def _write_kernel(
        self, write: Callable[..., Any], scheduling: Any, nodes: Any, kernel_name: Any = None
    ) -> Any:
        with suppress(AttributeError):  # A kind of node that has no operation behind it.
            operations = [one.node for fused in nodes for one in fused.get_nodes()]
            self._note_kernel(kernel_name, operations)
        return write(scheduling, nodes, kernel_name)

    def _write_library_call(
        self, write: Callable[..., Any], operation: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._note_kernel(operation.name, [operation])
        return write(operation, *args, **kwargs)

    def _note_kernel(self, name: str, operations: list[Any]) -> None:
        if observed := self._current():
            traces = {trace for one in operations for trace in one.get_stack_traces()}
            observed.kernels[-1].setdefault(name, []).append(traces)


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(f"torch._inductor.{module}"), name, None)


def _before_breaks(code: CodeType) -> CodeType:
    """Return the code that a resume function was made from, or any other as it is."""
    made_from = ContinueExecutionCache.generated_code_metadata.get(code)
    return made_from.code if made_from else code


def _resume_functions(output: Any) -> dict[str, CodeType]:
    """Find the code behind each `__resume_at` global that a compile installed."""
    names = (name for name in output.installed_globals if name.startswith("__resume_at"))
    installed = {name: output.global_scope.get(name) for name in names}
    return {name: getattr(one, "__code__", one) for name, one in installed.items()}


def _modules_of(stack: dict[str, tuple[str, Any]]) -> Modules:
    # A key is the module's id, with a suffix from its second call on.
    return tuple(
        (getattr(kind, "__name__", str(kind)), key.partition("@")[0])
        for key, (_, kind) in stack.items()
    )


def _nodes_of(root: Any, trace_of: Callable[[Any], str]) -> Nodes:
    return {
        node_key(number, node.name): (trace, _modules_of(node.meta.get("nn_module_stack") or {}))
        for number, graph in enumerate(_subgraphs(root))
        for node in graph.nodes
        if node.op != "placeholder" and (trace := trace_of(node))
    }


def _subgraphs(module: Any) -> Iterator[Any]:
    """Yield a module's graph and its children's, in the order that they print."""
    yield module.graph
    for child in module.children():
        if hasattr(child, "graph"):
            yield from _subgraphs(child)
