"""Inline a value that is used once, if no other code runs between its assignment and its use."""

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
"""The builtins that decompiled source calls in place of instructions. No local may hide them."""

_FIXED_PREFIXES = (CONSTANT, "__compiled_fn_", "__resume_at_", "__import_", PROFILER)
_BLOCKS = ("body", "orelse")
_RUN_NO_CODE = (ast.Tuple, ast.List, ast.Slice, ast.keyword, ast.Constant)


def inline(function: ast.FunctionDef, may_inline: Callable[[str], bool]) -> None:
    """Inline the variables that `may_inline` allows, keeping the order of evaluation."""
    stores, loads = count_uses(function)
    # Any call may change a global or a cell, so reading one counts as running something.
    stable = (stores.keys() | parameters(function)) - shared(function)
    single = {name for name in stable if may_inline(name) and stores[name] == loads[name] == 1}
    for block in blocks(function):
        kept: list[ast.stmt] = []
        for statement in block:
            _inline_into(statement, kept, single, stable)
            kept.append(statement)
        block[:] = kept


def blocks(node: ast.AST) -> list[list[ast.stmt]]:
    found = (getattr(inner, field, None) for inner in ast.walk(node) for field in _BLOCKS)
    return [block for block in found if isinstance(block, list)]


def names(node: ast.AST) -> Iterator[ast.Name]:
    return (inner for inner in ast.walk(node) if isinstance(inner, ast.Name))


def count_uses(function: ast.FunctionDef) -> tuple[Counter[str], Counter[str]]:
    """Count how often each name is bound or deleted, and how often it is read."""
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


def _inline_into(
    statement: ast.stmt, earlier: list[ast.stmt], single: set[str], stable: set[str]
) -> None:
    """Move the assignments that end `earlier` into `statement`, for as long as that is safe."""
    first_reads = _reads_before_anything_runs(_leading_expressions(statement), stable)
    values = {}
    while earlier and (pair := assigned(earlier[-1])) and pair[0] in single:
        name, value = pair
        if name not in first_reads:
            break
        values[name] = value
        earlier.pop()
        position = first_reads.index(name)
        end = None if None in _evaluation_order(value, stable) else position + 1
        first_reads[position:end] = _reads_before_anything_runs([value], stable)
    if values:
        Substitute(values).visit(statement)


def _leading_expressions(statement: ast.stmt) -> list[ast.AST]:
    """List the expressions that a statement evaluates first, in Python's order."""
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


def _reads_before_anything_runs(expressions: list[ast.AST], stable: set[str]) -> list[str]:
    reads: list[str] = []
    for expression in expressions:
        for event in _evaluation_order(expression, stable):
            if event is None:
                return reads
            reads.append(event)
    return reads


def _evaluation_order(node: ast.AST, stable: set[str]) -> Iterator[str | None]:
    """Yield each local as it is read, and None wherever other code may run."""
    if isinstance(node, ast.Name):
        yield node.id if node.id in stable or is_fixed(node.id) else None
        return
    children: list[ast.AST | None] = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Dict):
        children = [part for pair in zip(node.keys, node.values, strict=True) for part in pair]
    elif isinstance(node, ast.Lambda):
        children = []
    for child in children:
        if isinstance(child, ast.expr | ast.keyword):
            yield from _evaluation_order(child, stable)
    if not (isinstance(node, _RUN_NO_CODE) or is_graph_output(node)):
        yield None


def is_fixed(name: str) -> bool:
    """Tell whether a name is a constant, or a global that Dynamo installs once."""
    return name.startswith(_FIXED_PREFIXES) or name in HELPERS


def is_literal(node: ast.expr) -> bool:
    if isinstance(node, ast.Tuple):
        return all(map(is_literal, node.elts))
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return isinstance(node.operand, ast.Constant)
    return isinstance(node, ast.Constant)


def is_graph_output(node: ast.AST) -> bool:
    """Tell whether a node is an item of the tuple that the compiled graph returned."""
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
    """Return the variables that other functions can change: globals and cells."""
    lambdas = (node for node in ast.walk(function) if isinstance(node, ast.Lambda))
    return declared(function) | {name.id for node in lambdas for name in names(node)}
