"""Making decompiled statements readable without changing what they compute."""

import ast
import re

from whymiss.compiles.decompiler import inlining
from whymiss.compiles.decompiler.inlining import TEMPORARY

_DYNAMO_VARIABLE = re.compile(rf"({TEMPORARY}|tmp_|graph_out_)\d+")
_PROFILER_CALLS = ("record_pregraph_bytecode_enter", "record_pregraph_bytecode_exit")
_PROFILER_FLAG = "_is_profiler_enabled"
_MAX_PASSES = 20


def without_temporaries(function: ast.FunctionDef) -> ast.FunctionDef:
    inlining.inline(function, lambda name: name.startswith(TEMPORARY))
    _, loads = inlining.uses(function)
    for block in inlining.blocks(function):
        for index, statement in enumerate(block):
            pair = inlining.assigned(statement)
            if pair and pair[0].startswith(TEMPORARY) and not loads[pair[0]]:
                block[index] = ast.Expr(pair[1])
    for node in ast.walk(function):
        if isinstance(node, ast.ExceptHandler) and node.name and not loads[node.name]:
            node.name = None
        elif isinstance(node, ast.For):
            _name_the_item(node, loads[ast.unparse(node.target)])
    return function


def without_clutter(function: ast.FunctionDef) -> ast.FunctionDef:
    """The function as it runs while no profiler is attached, less what has no effect."""
    _ProfilerOff().visit(function)
    text = ""
    for _ in range(_MAX_PASSES):
        _drop_dead_statements(function)
        _spread_constants(function)
        inlining.inline(function, _is_dynamos)
        text, before = ast.dump(function), text
        if text == before:
            break
    return function


def _name_the_item(loop: ast.For, reads: int) -> None:
    """`for t in xs: x = t` is `for x in xs`."""
    match loop.body:
        case [ast.Assign(targets=[target], value=ast.Name(id=name)), *rest] if (
            rest and reads == 1 and name == ast.unparse(loop.target)
        ):
            loop.target, loop.body = target, rest
    if isinstance(loop.body[-1], ast.Continue) and len(loop.body) > 1:
        loop.body.pop()


class _ProfilerOff(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Attribute) and node.func.attr in _PROFILER_CALLS:
            return ast.Constant(None)
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr == _PROFILER_FLAG and isinstance(node.ctx, ast.Load):
            return ast.Constant(False)
        return self.generic_visit(node)


def _is_dynamos(name: str) -> bool:
    return _DYNAMO_VARIABLE.fullmatch(name) is not None


def _drop_dead_statements(function: ast.FunctionDef) -> None:
    _, loads = inlining.uses(function)

    def alive(statement: ast.stmt) -> list[ast.stmt]:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)]) if _is_dynamos(name) and not loads[name]:
                return alive(ast.Expr(statement.value))
            case ast.Delete(targets=[ast.Name(id=name)]) if name not in declared:
                return []  # It only frees memory early.
            case ast.Expr() if _does_nothing(statement.value):
                return []
            case ast.If() if (truth := _known_truth(statement.test)) is not None:
                taken = statement.body if truth else statement.orelse
                return [kept for inner in taken for kept in alive(inner)]
            case ast.If(body=[ast.Pass()], orelse=[]) if _does_nothing(statement.test, tested=True):
                return []
            case ast.Pass():
                return []
        return [statement]

    declared = inlining.declared(function)
    for block in reversed(inlining.blocks(function)):
        block[:] = [kept for statement in block for kept in alive(statement)]
    for node in ast.walk(function):
        if getattr(node, "body", None) == []:
            node.body = [ast.Pass()]  # type: ignore[attr-defined]


def _spread_constants(function: ast.FunctionDef) -> None:
    """Replace each of Dynamo's variables that only ever holds one constant or imported module."""
    stores, _ = inlining.uses(function)
    values: dict[str, list[ast.expr]] = {}
    for block in inlining.blocks(function):
        for name, value in filter(None, map(inlining.assigned, block)):
            if _is_dynamos(name) and (isinstance(value, ast.Constant) or _is_module(value)):
                values.setdefault(name, []).append(value)
    fixed = {
        name: held[0]
        for name, held in values.items()
        if len(held) == stores[name] and len(set(map(ast.dump, held))) == 1
    }
    inlining.Substitute(fixed).visit(function)


def _is_module(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) and node.id.startswith("__import_")


def _known_truth(test: ast.expr) -> bool | None:
    match test:
        case ast.Constant(value=value):
            return bool(value)
        case ast.UnaryOp(op=ast.Not(), operand=ast.Constant(value=value)):
            return not value
        case ast.Compare(
            left=ast.Constant(value=value),
            ops=[ast.Is() | ast.IsNot() as operator],
            comparators=[ast.Constant(value=None)],
        ):
            return (value is None) == isinstance(operator, ast.Is)
    return None


def _does_nothing(node: ast.expr, tested: bool = False) -> bool:
    match node:
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            return all(map(_does_nothing, [node.left, *node.comparators]))
        case ast.Tuple() | ast.List():
            return all(map(_does_nothing, node.elts))
    return isinstance(node, ast.Constant) or (isinstance(node, ast.Name) and not tested)
