"""Turn the `vary` argument into a list of single changes to try."""

import os
import re
import typing
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any

from whymiss.errors import WhymissError, check_choice
from whymiss.keys import configs

MAX_VARIANTS = 1000

_NO_VALUE = ...


@dataclass(frozen=True)
class Variant:
    name: str
    before: Any
    after: Any
    path: tuple[str, ...] | None
    """Where the field is in the config. None for an environment variable."""

    @property
    def environment(self) -> dict[str, str | None]:
        return {} if self.path else {self.name: self.after}

    def applied_to(self, config: Any) -> Any:
        return _replace_field(config, self.path, self.after) if self.path else config


@dataclass(frozen=True)
class _ConfigField:
    path: tuple[str, ...]
    value: Any
    others: list[Any]
    """The rest of its values, if its type lists them."""


def plan(config: Any, vary: Mapping[str, Any] | Iterable[str] | None) -> list[Variant]:
    if _members(config) is None:
        raise WhymissError(f"config must be a dict or a dataclass, not {type(config).__name__}.")
    fields = {".".join(field.path): field for field in _fields(config, ())}
    if vary is None:
        vary = [name for name, field in fields.items() if field.others]
    if isinstance(vary, str):
        vary = [vary]
    if not isinstance(vary, Iterable):
        raise WhymissError(f"vary must be a dict of other values or a list of names, not {vary!r}.")
    pairs = vary.items() if isinstance(vary, Mapping) else ((name, _NO_VALUE) for name in vary)
    planned: list[Variant] = []
    for name, value in pairs:
        planned += _variants(str(name), value, fields)
        if len(planned) > MAX_VARIANTS:
            raise WhymissError(f"An audit tries at most {MAX_VARIANTS:,} values. Split it up.")
    if not planned:
        raise WhymissError("There is nothing to vary. Name a field or an environment variable.")
    return planned


def _variants(name: str, value: Any, fields: Mapping[str, _ConfigField]) -> list[Variant]:
    if name not in fields and (name in os.environ or re.fullmatch(r"[A-Z_][A-Z0-9_]*", name)):
        if isinstance(value, bool):
            value = int(value)
        text = value if value is None or value is _NO_VALUE else str(value)
        return [_check_differs(Variant(name, os.environ.get(name), text, None))]
    check_choice("A name in vary that is no ENVIRONMENT_VARIABLE", name, fields)
    field = fields[name]
    if field.others and (value is None or value is _NO_VALUE):
        return [Variant(name, field.value, other, field.path) for other in field.others]
    if isinstance(field.value, Enum):
        with suppress(ValueError):
            value = type(field.value)(value)
    return [_check_differs(Variant(name, field.value, value, field.path))]


def _check_differs(variant: Variant) -> Variant:
    name, before, after = variant.name, variant.before, variant.after
    if after is _NO_VALUE:
        raise WhymissError(f"{name} is no boolean or enum, so vary must give its other value.")
    if type(before) is type(after) and (before == after) is True:
        raise WhymissError(f"{name} is {before!r} already, so vary must give another value.")
    return variant


def _fields(
    section: Any, path: tuple[str, ...], within: tuple[int, ...] = ()
) -> Iterator[_ConfigField]:
    if id(section) in within:
        return
    for name, value in (_members(section) or {}).items():
        yield _ConfigField((*path, name), value, _other_values(section, name, value))
        yield from _fields(value, (*path, name), (*within, id(section)))


def _members(section: Any) -> dict[str, Any] | None:
    if isinstance(section, Mapping):  # Keys that are no names cannot be varied, but others can.
        return {name: value for name, value in section.items() if isinstance(name, str)}
    return configs.fields_of(section)


def _other_values(section: Any, name: str, value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, Enum):
        return [member for member in type(value) if member is not value]
    with suppress(Exception):  # An annotation may name what no longer exists.
        annotation = typing.get_type_hints(type(section))[name]
        if typing.get_origin(annotation) is typing.Literal:
            return [choice for choice in typing.get_args(annotation) if choice != value]
    return []


def _replace_field(section: Any, path: tuple[str, ...], value: Any) -> Any:
    name, *deeper = path
    if deeper:
        value = _replace_field(configs.field_of(section, name), tuple(deeper), value)
    return configs.with_field(section, name, value)
