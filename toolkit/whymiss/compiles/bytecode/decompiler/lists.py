"""Evaluate Dynamo's packing and unpacking of lists ahead of time.

At a graph break, Dynamo packs the live values into nested lists, then slices and splices those into
the resume function's arguments. A list that only such statements touch need not be written until
something else looks at it, and by then its contents are known.
"""

import ast
import copy
from dataclasses import dataclass, field

from whymiss.compiles.bytecode.decompiler import inlining
from whymiss.compiles.bytecode.decompiler.inlining import TEMPORARY

_EXITS = (ast.Return, ast.Raise, ast.Continue, ast.Break)
_MAX_ITEMS = 10_000


@dataclass(eq=False)
class _DeferredList:
    """A list whose contents are known, and whose assignment has not been written out yet."""

    items: "list[ast.expr | _DeferredList]"
    names: list[str] = field(default_factory=list)
    written: bool = False


def fold_lists(function: ast.FunctionDef) -> None:
    """Fold a function's list operations. Call it before inlining, while statements are simple."""
    stores, _ = inlining.count_uses(function)
    single = {name for name, count in stores.items() if count == 1 and name.startswith(TEMPORARY)}
    function.body = _ListFolder(single, {}).rewrite(function.body)


class _ListFolder:
    """Folds the list operations of one block of straight-line code."""

    def __init__(self, single: set[str], lists: dict[str, _DeferredList]) -> None:
        self._single = single
        self._lists = lists
        self._output: list[ast.stmt] = []

    def rewrite(self, block: list[ast.stmt]) -> list[ast.stmt]:
        for statement in block:
            if not self._fold(statement):
                self._keep(statement)
        if block and not isinstance(block[-1], _EXITS):
            for deferred in list(self._lists.values()):
                self._write(deferred)
        return self._output

    def _keep(self, statement: ast.stmt) -> None:
        match statement:
            case ast.If(body=[*_, ast.Return()], orelse=[]):
                self._write_what_it_touches(statement.test)
                arm = _ListFolder(self._single, copy.deepcopy(self._lists))
                statement.body = arm.rewrite(statement.body)
            case _:
                self._write_what_it_touches(statement)
                for holder in [statement, *getattr(statement, "handlers", [])]:
                    for block in (getattr(holder, "body", []), getattr(holder, "orelse", [])):
                        block[:] = _ListFolder(self._single, {}).rewrite(block)
        self._output.append(statement)

    def _fold(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if name in self._single:
                return self._bind(name, self._evaluate(value))
            case ast.Assign(targets=[ast.Subscript() as target], value=value):
                return self._assign(self._find_slot(target), self._item(value))
            case ast.Delete(targets=[ast.Subscript() as target]) if slot := self._find_slot(target):
                del slot[0].items[slot[1]]
                return True
            case ast.Expr(ast.Subscript() as unused):
                return self._find_slot(unused) is not None
            case ast.Expr(ast.Call(ast.Attribute(owner, "append" | "extend" as verb), [value], [])):
                if owned := self._list(owner):
                    item = self._item(value)
                    added = _DeferredList([item]) if item and verb == "append" else item
                    return self._assign((owned, slice(len(owned.items), None)), added)
        return False

    def _evaluate(self, value: ast.expr) -> ast.expr | _DeferredList | None:
        match value:
            case ast.List(elts=elements):
                items = [item for item in map(self._item, elements) if item]
                return _DeferredList(items) if len(items) == len(elements) else None
            case ast.Subscript() if slot := self._find_slot(value):
                found = slot[0].items[slot[1]]
                return _DeferredList(found) if isinstance(found, list) else found
            case ast.Call(ast.Name("tuple"), [argument], []) if whole := self._list(argument):
                return ast.Tuple([self._atom(item) for item in whole.items], ast.Load())
        return self._list(value)

    def _bind(self, name: str, value: ast.expr | _DeferredList | None) -> bool:
        if isinstance(value, _DeferredList) and not value.written:
            value.names.append(name)
            self._lists[name] = value
        elif value is not None:
            self._output.append(_assignment(name, self._atom(value)))
        return value is not None

    def _assign(
        self, slot: tuple[_DeferredList, int | slice] | None, value: ast.expr | _DeferredList | None
    ) -> bool:
        if slot is None or value is None or _holds(value, slot[0]):
            return False
        owner, index = slot
        if isinstance(index, int):
            owner.items[index] = value
        elif isinstance(value, _DeferredList) and len(owner.items) < _MAX_ITEMS:
            owner.items[index] = value.items
        else:
            return False
        return True

    def _list(self, node: ast.expr) -> _DeferredList | None:
        return self._lists.get(node.id) if isinstance(node, ast.Name) else None

    def _item(self, node: ast.expr) -> ast.expr | _DeferredList | None:
        return self._list(node) or (node if inlining.is_atom(node) else None)

    def _find_slot(self, node: ast.Subscript) -> tuple[_DeferredList, int | slice] | None:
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
        for deferred in list(self._lists.values()) if changed - self._single else ():
            if any(isinstance(item, ast.Name) and item.id in changed for item in deferred.items):
                self._write(deferred)

    def _write(self, deferred: _DeferredList) -> None:
        if deferred.written:
            return
        deferred.written = True
        value: ast.expr = ast.List([self._atom(item) for item in deferred.items], ast.Load())
        for name in deferred.names:
            self._output.append(_assignment(name, value))
            value = ast.Name(name, ast.Load())
            del self._lists[name]

    def _atom(self, item: ast.expr | _DeferredList) -> ast.expr:
        if isinstance(item, ast.expr):
            return item
        self._write(item)
        return ast.Name(item.names[0], ast.Load())


def _holds(value: ast.expr | _DeferredList, inner: _DeferredList) -> bool:
    level: set[ast.expr | _DeferredList] = {value}
    while level and inner not in level:
        level = {item for one in level if isinstance(one, _DeferredList) for item in one.items}
    return bool(level)


def _number(node: ast.expr | None) -> object:
    """Return an index or a slice bound, or Ellipsis if it is not a constant."""
    value = ast.literal_eval(node) if node and inlining.is_literal(node) else node and ...
    return value if value is None or type(value) is int else ...


def _assignment(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value, lineno=0)
