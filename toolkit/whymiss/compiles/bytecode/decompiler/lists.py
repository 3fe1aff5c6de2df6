"""Working out, ahead of time, what Dynamo's shuffling of lists comes to.

At a graph break, Dynamo packs the live values into nested lists, then slices and splices those
into the resume function's arguments. A list that only such statements touch need not be written
until something else looks at it, and by then its contents are known.
"""

import ast
import copy
from dataclasses import dataclass, field

from whymiss.compiles.bytecode.decompiler import inlining
from whymiss.compiles.bytecode.decompiler.inlining import TEMPORARY

_LEAVES = (ast.Return, ast.Raise, ast.Continue, ast.Break)
_MAX_ITEMS = 10_000


@dataclass(eq=False)
class _Unwritten:
    items: "list[ast.expr | _Unwritten]"
    names: list[str] = field(default_factory=list)
    written: bool = False


def resolve(function: ast.FunctionDef) -> None:
    """Needs each statement to do one thing, as it does before inlining."""
    stores, _ = inlining.uses(function)
    single = {name for name, count in stores.items() if count == 1 and name.startswith(TEMPORARY)}
    function.body = _StraightLine(single, {}).rewritten(function.body)


class _StraightLine:
    def __init__(self, single: set[str], lists: dict[str, _Unwritten]) -> None:
        self._single = single
        self._lists = lists
        self._output: list[ast.stmt] = []

    def rewritten(self, block: list[ast.stmt]) -> list[ast.stmt]:
        for statement in block:
            if not self._absorbed(statement):
                self._keep(statement)
        if block and not isinstance(block[-1], _LEAVES):
            for unwritten in list(self._lists.values()):
                self._write(unwritten)
        return self._output

    def _keep(self, statement: ast.stmt) -> None:
        match statement:
            case ast.If(body=[*_, ast.Return()], orelse=[]):
                self._write_what_it_touches(statement.test)
                arm = _StraightLine(self._single, copy.deepcopy(self._lists))
                statement.body = arm.rewritten(statement.body)
            case _:
                self._write_what_it_touches(statement)
                for holder in [statement, *getattr(statement, "handlers", [])]:
                    for block in (getattr(holder, "body", []), getattr(holder, "orelse", [])):
                        block[:] = _StraightLine(self._single, {}).rewritten(block)
        self._output.append(statement)

    def _absorbed(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if name in self._single:
                return self._bind(name, self._evaluated(value))
            case ast.Assign(targets=[ast.Subscript() as target], value=value):
                return self._assign(self._place(target), self._item(value))
            case ast.Delete(targets=[ast.Subscript() as target]) if place := self._place(target):
                del place[0].items[place[1]]
                return True
            case ast.Expr(ast.Subscript() as unused):
                return self._place(unused) is not None
            case ast.Expr(ast.Call(ast.Attribute(owner, "append" | "extend" as verb), [value], [])):
                if owned := self._list(owner):
                    item = self._item(value)
                    added = _Unwritten([item]) if item and verb == "append" else item
                    return self._assign((owned, slice(len(owned.items), None)), added)
        return False

    def _evaluated(self, value: ast.expr) -> ast.expr | _Unwritten | None:
        match value:
            case ast.List(elts=elements):
                items = [item for item in map(self._item, elements) if item]
                return _Unwritten(items) if len(items) == len(elements) else None
            case ast.Subscript() if place := self._place(value):
                found = place[0].items[place[1]]
                return _Unwritten(found) if isinstance(found, list) else found
            case ast.Call(ast.Name("tuple"), [argument], []) if whole := self._list(argument):
                return ast.Tuple([self._atom(item) for item in whole.items], ast.Load())
        return self._list(value)

    def _bind(self, name: str, value: ast.expr | _Unwritten | None) -> bool:
        if isinstance(value, _Unwritten) and not value.written:
            value.names.append(name)
            self._lists[name] = value
        elif value is not None:
            self._output.append(_assignment(name, self._atom(value)))
        return value is not None

    def _assign(
        self, place: tuple[_Unwritten, int | slice] | None, value: ast.expr | _Unwritten | None
    ) -> bool:
        if place is None or value is None or _holds(value, place[0]):
            return False
        owner, index = place
        if isinstance(index, int):
            owner.items[index] = value
        elif isinstance(value, _Unwritten) and len(owner.items) < _MAX_ITEMS:
            owner.items[index] = value.items
        else:
            return False
        return True

    def _list(self, node: ast.expr) -> _Unwritten | None:
        return self._lists.get(node.id) if isinstance(node, ast.Name) else None

    def _item(self, node: ast.expr) -> ast.expr | _Unwritten | None:
        return self._list(node) or (node if inlining.is_atom(node) else None)

    def _place(self, node: ast.Subscript) -> tuple[_Unwritten, int | slice] | None:
        if (owner := self._list(node.value)) is None:
            return None
        match node.slice:
            case ast.Slice(lower, upper, None):
                bounds = [_number(bound) for bound in (lower, upper)]
                return None if ... in bounds else (owner, slice(*bounds))
            case single:
                index = _number(single)
                within = isinstance(index, int) and -len(owner.items) <= index < len(owner.items)
                return (owner, index) if isinstance(index, int) and within else None

    def _write_what_it_touches(self, node: ast.AST) -> None:
        names = list(inlining.names(node))
        changed = {name.id for name in names if not isinstance(name.ctx, ast.Load)}
        for name in names:
            if name.id in self._lists:
                self._write(self._lists[name.id])
        for unwritten in list(self._lists.values()) if changed - self._single else ():
            if any(isinstance(item, ast.Name) and item.id in changed for item in unwritten.items):
                self._write(unwritten)

    def _write(self, unwritten: _Unwritten) -> None:
        if unwritten.written:
            return
        unwritten.written = True
        value: ast.expr = ast.List([self._atom(item) for item in unwritten.items], ast.Load())
        for name in unwritten.names:
            self._output.append(_assignment(name, value))
            value = ast.Name(name, ast.Load())
            del self._lists[name]

    def _atom(self, item: ast.expr | _Unwritten) -> ast.expr:
        if isinstance(item, ast.expr):
            return item
        self._write(item)
        return ast.Name(item.names[0], ast.Load())


def _holds(value: ast.expr | _Unwritten, inner: _Unwritten) -> bool:
    level: set[ast.expr | _Unwritten] = {value}
    while level and inner not in level:
        level = {item for one in level if isinstance(one, _Unwritten) for item in one.items}
    return bool(level)


def _number(node: ast.expr | None) -> object:
    """An index or a bound of a slice, or Ellipsis if it is not a constant."""
    value = ast.literal_eval(node) if node and inlining.is_literal(node) else node and ...
    return value if value is None or type(value) is int else ...


def _assignment(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value, lineno=0)
