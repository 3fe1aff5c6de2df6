"""Make decompiled statements readable without changing what they compute."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Callable

from whymiss.compiles.bytecode.decompiler import inlining, inputs, lists
from whymiss.compiles.bytecode.decompiler.inlining import GRAPH_OUTPUT, PROFILER, TEMPORARY

_DYNAMO_VARIABLE = re.compile(rf"({TEMPORARY}|tmp_|{GRAPH_OUTPUT})\d+")
_PROFILER_CALL = re.compile(r"record_pregraph_bytecode_(enter|exit)")
_PROFILER_FLAG = "_is_profiler_enabled"
_MAX_PASSES = 20


def unparse_raw(function: ast.FunctionDef) -> str:
    inlining.inline(function, lambda name: name.startswith(TEMPORARY))
    return _unparse(function)


def unparse_simplified(function: ast.FunctionDef) -> str:
    """Return the function's source as it runs with no profiler attached, less dead statements."""
    passes = [_ProfilerOff().visit, _UseIdioms().visit, _drop_dead_statements, _propagate_constants]
    _run_until_unchanged(function, *passes)
    lists.fold_lists(function)
    inputs.inline_fetches(function)
    _run_until_unchanged(
        function, *passes, lambda function: inlining.inline(function, _is_dynamo_variable)
    )
    inputs.name_temporaries(function)
    return inputs.wrap_graph_call(_unparse(function))


def _run_until_unchanged(
    function: ast.FunctionDef, *passes: Callable[[ast.FunctionDef], object]
) -> None:
    text = ""
    for _ in range(_MAX_PASSES):
        for one_pass in passes:
            one_pass(function)
        text, before = ast.unparse(function), text
        if text == before:
            return


def _unparse(function: ast.FunctionDef) -> str:
    _, loads = inlining.count_uses(function)
    _UseIdioms().visit(function)
    _DropUnusedTemporaries(loads).visit(function)
    numbers: dict[str, str] = defaultdict(lambda: f"{TEMPORARY}{len(numbers) + 1}")
    return re.sub(rf"\b{TEMPORARY}\d+\b", lambda match: numbers[match[0]], ast.unparse(function))


class _DropUnusedTemporaries(ast.NodeTransformer):
    """Drops the temporaries that nothing reads, or that only rename a loop's variable."""

    def __init__(self, loads: Counter[str]) -> None:
        self._loads = loads

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        name = ast.unparse(node.targets[0])
        unread = name.isidentifier() and name.startswith(TEMPORARY) and not self._loads[name]
        return ast.Expr(node.value) if unread else node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        node.name = node.name if node.name and self._loads[node.name] else None
        return self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        match node.target, node.body:
            case ast.Name(item), [ast.Assign([target], ast.Name(read)), _, *_] if read == item:
                if self._loads[item] == 1:
                    node.target, node.body = target, node.body[1:]
        if len(node.body) > 1 and isinstance(node.body[-1], ast.Continue):
            node.body.pop()
        return node


class _UseIdioms(ast.NodeTransformer):
    """Rewrites a few constructs as people write them, such as `x[slice(1, None)]` as `x[1:]`."""

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.UnaryOp(ast.Not(), ast.Compare(left, [ast.Is()], right)):
                return ast.Compare(left, [ast.IsNot()], right)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if bounds := inlining.slice_bounds(node.slice):
            node.slice = ast.Slice(*bounds)
        return node

    def visit_Slice(self, node: ast.Slice) -> ast.AST:
        self.generic_visit(node)
        bounds = (node.lower, node.upper, node.step)
        return ast.Slice(*(None if getattr(one, "value", 0) is None else one for one in bounds))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match node.args:
            case [ast.Starred(ast.Tuple(elements) | ast.List(elements))]:
                node.args = elements
        return node


class _ProfilerOff(ast.NodeTransformer):
    """Replaces the profiler's flag by False, and a call of one of its functions by None."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        return ast.Constant(None) if ast.unparse(node.func) == PROFILER else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr == _PROFILER_FLAG and isinstance(node.ctx, ast.Load):
            return ast.Constant(False)
        if _PROFILER_CALL.fullmatch(node.attr) and isinstance(node.ctx, ast.Load):
            return ast.Name(PROFILER, ast.Load())
        return self.generic_visit(node)


def _is_dynamo_variable(name: str) -> bool:
    return _DYNAMO_VARIABLE.fullmatch(name) is not None


def _drop_dead_statements(function: ast.FunctionDef) -> None:
    _, loads = inlining.count_uses(function)
    declared = inlining.declared(function)

    def prune(statement: ast.stmt) -> list[ast.stmt]:
        match statement:
            case ast.Assign([ast.Name(name)], value) if (
                _is_dynamo_variable(name) and not loads[name]
            ):
                return prune(ast.Expr(value))
            case ast.Delete([ast.Name(name)]) if name not in declared:
                return []  # It only frees memory early.
            case ast.Expr(value) if _does_nothing(value):
                return []
            case ast.If(test, body, orelse) if (truth := _known_truth(test)) is not None:
                return [kept for inner in (body if truth else orelse) for kept in prune(inner)]
            case ast.Pass():
                return []
        return [statement]

    for block in reversed(inlining.blocks(function)):
        block[:] = [kept for statement in block for kept in prune(statement)]
    for node in ast.walk(function):
        if getattr(node, "body", None) == []:
            node.body = [ast.Pass()]  # type: ignore[attr-defined]


def _propagate_constants(function: ast.FunctionDef) -> None:
    """Replace each of Dynamo's variables that only ever holds one fixed value by that value."""
    stores, _ = inlining.count_uses(function)
    parameters = inlining.parameters(function) - inlining.shared(function)
    values = defaultdict(list)
    for block in inlining.blocks(function):
        for name, value in filter(None, map(inlining.assigned, block)):
            keeps_its_name = name.startswith(GRAPH_OUTPUT)
            if (
                _is_dynamo_variable(name)
                and not keeps_its_name
                and _is_invariant(value, stores, parameters)
            ):
                values[name].append(value)
    fixed = {
        name: held[0]
        for name, held in values.items()
        if len(held) == stores[name] and len(set(map(ast.dump, held))) == 1
    }
    inlining.Substitute(fixed).visit(function)


def _is_invariant(node: ast.expr, stores: Counter[str], parameters: set[str]) -> bool:
    if isinstance(node, ast.Name):
        bound_once = stores[node.id] == 1 and (
            _is_dynamo_variable(node.id) or node.id in parameters
        )
        return bound_once or inlining.is_fixed(node.id)
    if inlining.is_graph_output(node):
        return all(stores[name.id] == 1 for name in inlining.names(node))
    return all(map(inlining.is_literal, inlining.slice_bounds(node) or [node]))


def _known_truth(test: ast.expr) -> bool | None:
    match test:
        case ast.Constant(value):
            return bool(value)
        case ast.UnaryOp(ast.Not(), ast.Constant(value)):
            return not value
        case ast.Compare(ast.Constant(value), [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
            return (value is None) == isinstance(op, ast.Is)
    return None


def _does_nothing(node: ast.expr) -> bool:
    if isinstance(node, ast.Tuple | ast.List):
        return all(map(_does_nothing, node.elts))
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
        return all(map(_does_nothing, [node.left, *node.comparators]))
    return all(map(inlining.is_atom, inlining.slice_bounds(node) or [node]))
