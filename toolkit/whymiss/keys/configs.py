"""Reads and replaces the fields of a config, whatever kind of object holds them."""

import copy
import dataclasses
from argparse import Namespace
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any


def fields_of(section: object) -> dict[str, Any] | None:
    """Return the fields of a config or one of its sections, or None for a single value."""
    if isinstance(section, type):
        return None
    if isinstance(section, Mapping):
        return dict(section) if all(isinstance(name, str) for name in section) else None
    if dataclasses.is_dataclass(section):
        return {field.name: getattr(section, field.name) for field in dataclasses.fields(section)}
    if isinstance(section, SimpleNamespace | Namespace):
        return dict(vars(section))
    # Hugging Face's configs, and pydantic's.
    for method in ("to_dict", "model_dump"):
        if callable(getattr(section, method, None)):
            return fields_of(getattr(section, method)())
    return None


def with_field(section: Any, name: str, value: object) -> Any:
    """Copy a config or a section, with one field changed."""
    if isinstance(section, Mapping):
        changed: Any = copy.copy(section) if isinstance(section, dict) else dict(section)
        changed[name] = value
        return changed
    if dataclasses.is_dataclass(section) and not isinstance(section, type):
        return dataclasses.replace(section, **{name: value})
    if callable(getattr(section, "model_copy", None)):
        return section.model_copy(update={name: value})
    changed = copy.copy(section)
    setattr(changed, name, value)
    return changed


def field_of(section: Any, name: str) -> Any:
    """Return a field as the config holds it, where `fields_of` may convert it to a dict."""
    return section[name] if isinstance(section, Mapping) else getattr(section, name)
