"""Putting a value that is used once back where it is used, if nothing else runs in between."""

import ast
from collections import Counter
from collections.abc import Callable, Iterator

TEMPORARY = "__temp_"
CONSTANT = "__const_"
GRAPH_OUTPUT = "graph_out_"
PROFILER = "__profiler"
HELPERS = {
    *("ascii", "bool", "format", "getattr", "globals", "isinstance", "iter", "len", "repr"),
    *("set", "slice", "str", "tuple", "zip"),
}
"""The builtins that stand for instructions. No local may hide them."""

_FIXED = (CONSTANT, "__compiled_fn_", "__resume_at_", "__import_", PROFILER)
_BLOCKS = ("body", "orelse")
_ONLY_GATHER = (ast.Tuple, ast.List, ast.Slice, ast.keyword, ast.Constant)


def inline(function: ast.FunctionDef, may_go: Callable[[str], bool]) -> None:
    """Remove the variables that `may_go` allows, keeping the order of evaluation."""
    stores, loads = uses(function)
    # Any call may change a global or a cell, so reading one counts as running something.
    steady = (stores.keys() | parameters(function)) - shared(function)
    single = {name for name in steady if may_go(name) and stores[name] == loads[name] == 1}
    for block in blocks(function):
        kept: list[ast.stmt] = []
        for statement in block:
            _absorb(statement, kept, single, steady)
            kept.append(statement)
        block[:] = kept


def blocks(node: ast.AST) -> list[list[ast.stmt]]:
    found = (getattr(inner, field, None) for inner in ast.walk(node) for field in _BLOCKS)
    return [block for block in found if isinstance(block, list)]


def names(node: ast.AST) -> Iterator[ast.Name]:
    return (inner for inner in ast.walk(node) if isinstance(inner, ast.Name))


def uses(function: ast.FunctionDef) -> tuple[Counter[str], Counter[str]]:
    """How often each name is bound or deleted, and how often it is read."""
    stores, loads = Counter(parameters(function)), Counter[str]()
    for name in names(function):
        (loads if isinstance(name.ctx, ast.Load) else stores)[name.id] += 1
    for node in ast.walk(function):
        if isinstance(node, ast.AugAssign):
            loads.update(name.id for name in names(node.target))
        elif isinstance(node, ast.ExceptHandler) and node.name:
            stores[node.name] += 1
    return stores, loads


def assigned(statement: ast.stmt) -> tuple[str, ast.expr] | None:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            return name, value
    return None


class Substitute(ast.NodeTransformer):
    def __init__(self, values: dict[str, ast.expr]) -> None:
        self._values = values

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if isinstance(node.ctx, ast.Load) and node.id in self._values:
            return self.visit(self._values[node.id])  # type: ignore[no-any-return]
        return node


def _absorb(
    statement: ast.stmt, earlier: list[ast.stmt], single: set[str], steady: set[str]
) -> None:
    """Move the assignments that end `earlier` into `statement`, for as long as that is safe."""
    first_reads = _reads_before_anything_runs(_evaluated(statement), steady)
    values = {}
    while earlier and (pair := assigned(earlier[-1])) and pair[0] in single:
        name, value = pair
        if name not in first_reads:
            break
        values[name] = value
        earlier.pop()
        position = first_reads.index(name)
        end = None if None in _in_order(value, steady) else position + 1
        first_reads[position:end] = _reads_before_anything_runs([value], steady)
    if values:
        Substitute(values).visit(statement)


def _evaluated(statement: ast.stmt) -> list[ast.AST]:
    """The expressions that a statement starts with, in Python's order."""
    match statement:
        case ast.Assign():
            return [statement.value, *statement.targets]
        case ast.If():
            return [statement.test]
        case ast.For():
            return [statement.iter]
        case ast.AugAssign() | ast.Delete() | ast.Expr() | ast.Raise() | ast.Return():
            return list(ast.iter_child_nodes(statement))
    return []


def _reads_before_anything_runs(expressions: list[ast.AST], steady: set[str]) -> list[str]:
    reads: list[str] = []
    for expression in expressions:
        for event in _in_order(expression, steady):
            if event is None:
                return reads
            reads.append(event)
    return reads


def _in_order(node: ast.AST, steady: set[str]) -> Iterator[str | None]:
    """Each local as it is read, and None wherever other code may run."""
    if isinstance(node, ast.Name):
        yield node.id if node.id in steady or is_fixed(node.id) else None
        return
    children: list[ast.AST | None] = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Dict):
        children = [part for pair in zip(node.keys, node.values, strict=True) for part in pair]
    elif isinstance(node, ast.Lambda):
        children = []
    for child in children:
        if isinstance(child, ast.expr | ast.keyword):
            yield from _in_order(child, steady)
    if not (isinstance(node, _ONLY_GATHER) or is_graph_output(node)):
        yield None


def is_fixed(name: str) -> bool:
    """Constants, and the globals that Dynamo installs once."""
    return name.startswith(_FIXED) or name in HELPERS


def is_literal(node: ast.expr) -> bool:
    if isinstance(node, ast.Tuple):
        return all(map(is_literal, node.elts))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return isinstance(node.operand, ast.Constant)
    return isinstance(node, ast.Constant)


def is_graph_output(node: ast.AST) -> bool:
    """An item of the tuple that the compiled graph returned."""
    match node:
        case ast.Subscript(ast.Name(name), ast.Constant(int())):
            return name.startswith(GRAPH_OUTPUT)
    return False


def is_atom(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) or is_literal(node) or is_graph_output(node)


def slice_bounds(node: ast.expr) -> list[ast.expr] | None:
    match node:
        case ast.Call(ast.Name("slice"), [_, _, *_] as bounds, []):
            return bounds
    return None


def parameters(function: ast.FunctionDef) -> set[str]:
    return {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}


def declared(function: ast.FunctionDef) -> set[str]:
    declarations = (node for node in function.body if isinstance(node, ast.Global | ast.Nonlocal))
    return {name for node in declarations for name in node.names}


def shared(function: ast.FunctionDef) -> set[str]:
    """The variables that other functions can change: globals and cells."""
    lambdas = (node for node in ast.walk(function) if isinstance(node, ast.Lambda))
    return declared(function) | {name.id for node in lambdas for name in names(node)}
