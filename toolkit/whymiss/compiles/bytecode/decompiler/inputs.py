"""Name the values in Dynamo's code as the user would, such as `self.blocks[0].weight`.

Before it calls the graph, Dynamo's code only fetches values, sharing what it can in temporaries.
Nothing changes meanwhile, so each fetch can be written out where it is used.
"""

import ast
import copy
import itertools
import keyword
import re
from collections import Counter

from whymiss.compiles.bytecode.decompiler import inlining

_MEMBERS = ("_modules", "_parameters", "_buffers")
_WIDTH = 100


def inline_fetches(function: ast.FunctionDef) -> None:
    stores, loads = inlining.count_uses(function)
    last = next((at for at, one in enumerate(function.body) if _graph_call(one)), None)
    if last is None:
        return
    *before, statement = function.body[: last + 1]
    call = _graph_call(statement)
    assert call
    early = Counter(name.id for one in (*before, call) for name in inlining.names(one))
    fetches = {
        name: value
        for name, value in filter(None, map(inlining.assigned, before))
        if name.startswith((inlining.TEMPORARY, "tmp_")) and stores[name] == 1
        if _is_fetch(value, stores)
    }
    substitute = inlining.Substitute(copy.deepcopy(fetches))
    call.args = [_Members().visit(substitute.visit(argument)) for argument in call.args]
    # One that is read after the call keeps the value from before it, so it has to stay.
    dropped = {name for name in fetches if early[name] == 1 + loads[name]}
    function.body[:last] = [
        _Members().visit(substitute.visit(one))
        for one in before
        if (inlining.assigned(one) or [""])[0] not in dropped
    ]


def name_temporaries(function: ast.FunctionDef) -> None:
    """Name each temporary that is left after what it holds, such as `dynamic_cache`."""
    stores, loads = inlining.count_uses(function)
    taken, renamed = {*stores, *loads, *keyword.kwlist}, dict[str, str]()
    for name, value in filter(None, map(inlining.assigned, function.body)):
        stem = _describe(value, renamed).lstrip("_")
        if name.startswith(inlining.TEMPORARY) and stores[name] == 1 and loads[name] and stem:
            numbered = (f"{stem}_{number}" for number in itertools.count(2))
            free = (one for one in itertools.chain([stem], numbered) if one not in taken)
            taken.add(renamed.setdefault(name, next(free)))
    for node in inlining.names(function):
        node.id = renamed.get(node.id, node.id)


def _describe(value: ast.expr, renamed: dict[str, str]) -> str:
    match value:
        case ast.Call(ast.Attribute(_, "__new__"), [ast.Name(kind), *_]) if kind in renamed:
            return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", renamed[kind]).lower()
        case ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name if name.lstrip("_").isidentifier() else ""
    return ""


def wrap_graph_call(source: str) -> str:
    """Put each argument of a long call of the graph on a line of its own."""
    calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    for call in calls:
        name, text = ast.unparse(call.func), ast.unparse(call)
        if name.startswith("__compiled_fn_") and name.isidentifier() and len(text) > _WIDTH:
            listed = "".join(f"        {ast.unparse(one)},\n" for one in call.args)
            source = source.replace(text, f"{name}(\n{listed}    )")
    return source


def _graph_call(statement: ast.stmt) -> ast.Call | None:
    match statement:
        case ast.Assign(value=ast.Call(ast.Name(name)) as call) | ast.Expr(
            ast.Call(ast.Name(name)) as call
        ) if name.startswith("__compiled_fn_"):
            return call
    return None


def _is_fetch(node: ast.expr, stores: Counter[str]) -> bool:
    match node:
        case ast.Attribute(owner) | ast.Subscript(owner, ast.Constant()):
            return _is_fetch(owner, stores)
        case ast.Name(name):
            return stores[name] <= 1 or not name.startswith((inlining.TEMPORARY, "tmp_"))
    return False


class _Members(ast.NodeTransformer):
    """Rewrites a module's `_modules['up']` as `.up`, and a container's `_modules['0']` as `[0]`."""

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        match node:
            case ast.Subscript(ast.Attribute(owner, kind), ast.Constant(str(key))) if (
                kind in _MEMBERS
            ):
                if key.isdecimal():
                    return ast.Subscript(self.visit(owner), ast.Constant(int(key)), ast.Load())
                if key.isidentifier() and not keyword.iskeyword(key):
                    return ast.Attribute(self.visit(owner), key, ast.Load())
        return self.generic_visit(node)
