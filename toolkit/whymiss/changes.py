"""`Change`, one difference between two runs, and functions that find changes and their causes."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Any, TypeVar

from whymiss.findings import Cause, grouped

Key = TypeVar("Key")


class _Unset(Enum):
    UNSET = "(not set)"

    def __str__(self) -> str:
        return self.value


UNSET = _Unset.UNSET
"""The value of a name that only the other side has."""


class Aspect(StrEnum):
    """The kind of change within a cause. It selects the rule that explains a compile."""

    # Cause.VALUE. The first six are what a guard can check of a Python object.
    VALUE = auto()
    LENGTH = auto()
    TYPE = auto()
    OBJECT = auto()  # Its identity.
    ITERATOR = auto()
    KEYS = auto()
    INDEX = auto()  # The value selects an item of a container.
    REQUIRES_GRAD = auto()
    ALIASING = auto()
    OVERLAP = auto()
    FILLED = auto()  # It was empty, and the compiled code itself filled it.

    # Cause.SHAPE
    RANK = auto()
    DYNAMIC_DIMS = auto()  # The sizes are the same, but other dimensions are dynamic.
    DIM_MARKS = auto()  # Those of mark_dynamic and the like.
    EACH_PARAMETER = auto()  # A function is called on one parameter after another.
    WEIGHTS = auto()  # A module's weights changed size, and any input with them.
    SIZE_ONE = auto()
    OUT_OF_RANGE = auto()
    PREFILL_DECODE = auto()
    KV_GROWS = auto()
    KV_RESIZED = auto()

    # Cause.GLOBAL_STATE
    TRAIN_EVAL = auto()  # Cause.VALUE too, if the guard was on `.training`.
    INFERENCE_TENSOR = auto()  # A tensor was under inference_mode in only one call.
    MIXED_INFERENCE = auto()  # It was made under the mode and used outside it, or the reverse.

    # Cause.SETTING, Cause.VERSION and Cause.GRAPH
    MODE_PRESET = auto()  # Several of the Inductor settings that `mode=` turns on.
    COMPILE_OPTION = auto()
    INDUCTOR_OPTION = auto()
    BACKEND = auto()
    CUSTOM_BACKEND = auto()
    BUILD = auto()  # Another build of the same torch version.
    EDITED = auto()

    # Cause.ABSENT and Cause.UNCACHED
    KERNELS = auto()  # The graph was cached, and its built kernels were not.
    NEVER_SAVED = auto()
    NO_BACKWARD = auto()
    CACHES_OFF = auto()
    BYPASS = auto()
    AOT_BYPASS = auto()

    # Cause.GRAPH_BREAK, Cause.RECOMPILE_LIMIT and Cause.WRONG_HIT
    ABANDONED = auto()  # Dynamo could not resume after the break.
    OPTIMIZER = auto()
    DDP = auto()
    SHARED_FRAME = auto()  # Several functions share a wrapper's frame, and so its limit.
    HOOK = auto()
    UNGUARDED = auto()  # The graph holds a value that torch has no guard for.
    GUARD_DROPPED = auto()
    GUARD_SKIPPED = auto()

    # Cause.EAGER
    STANCE = auto()
    TURNED_OFF = auto()
    DISPATCH_MODE = auto()
    DISABLED = auto()  # By torch.compiler.disable.
    SKIP_RULES = auto()  # Dynamo's trace rules skip this code.
    WRAPPER = auto()  # A library's wrapper breaks the graph around one of torch.nn's modules.
    GRAPH_BREAK = auto()
    SUPPRESSED_ERROR = auto()
    EMPTY_PATH = auto()  # One path has no tensor operation, so Dynamo skips the frame from then on.
    NO_OPERATIONS = auto()


@dataclass(frozen=True)
class Change:
    """A named thing, with its value before and after. In a trace, None is a value not logged."""

    cause: Cause
    subject: str
    before: Any = None
    after: Any = None
    aspect: Aspect | None = None
    other_subjects: tuple[str, ...] = ()
    """Other inputs that changed in the same way."""
    is_uncertain: bool = False
    """Whether this is one of several differences, and the records do not say which mattered."""
    dim: int | None = None
    """The dimension, if `before` and `after` are one size or stride and not the whole tensor's."""

    @property
    def comes_or_goes(self) -> bool:
        return self.before is UNSET or self.after is UNSET


def differing(
    before: Mapping[Key, Any], after: Mapping[Key, Any], *, in_both: bool = False
) -> Iterator[tuple[Key, Any, Any]]:
    """Yield each key whose value differs, with both values. `in_both` skips one-sided keys."""
    for key in {**after, **before}:
        old, new = before.get(key, UNSET), after.get(key, UNSET)
        if old != new and not (in_both and (old is UNSET or new is UNSET)):
            yield key, old, new


def between(before: Any, after: Any, name: str = "") -> Iterator[Change]:
    """Yield the leaves that differ between two trees of settings, by dotted name.

    A section that only one side has is a single change.
    """
    if before is after or fingerprint(before) == fingerprint(after):
        return
    # An empty section is one that is off, but an empty group, such as `config`, just lacks fields.
    is_group = "." not in name
    if isinstance(before, dict) and isinstance(after, dict) and (is_group or (before and after)):
        keys = list({**before, **after})
    else:
        keys = _only_key(before, after) or _only_key(after, before)
    if not keys:
        yield Change(Cause.SETTING, name, before, after)
    for key in keys:
        yield from between(_child(before, key), _child(after, key), _dotted(name, key))


def roots(
    found: Sequence[Change], cause_of: Callable[[Change], Change | None]
) -> list[tuple[Change, list[Change]]]:
    """Return the root causes among `found`, each with its consequences.

    `cause_of` returns the change that directly caused a change, if any did.
    """
    parents = {id(change): cause_of(change) for change in found}

    def root_of(change: Change) -> int:
        passed = set()
        while (parent := parents[id(change)]) and id(change) not in passed:
            passed.add(id(change))
            change = parent
        return id(change)

    families = grouped(found, root_of)
    return [
        (change, [other for other in families[id(change)] if other is not change])
        for change in found
        if id(change) in families
    ]


def leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value in a tree of settings, with its dotted name."""
    if not isinstance(tree, dict):
        yield name, tree
        return
    for key, value in tree.items():
        yield from leaves(value, _dotted(name, key))


_FINGERPRINTS = json.JSONEncoder(sort_keys=True, default=str)


def fingerprint(value: Any) -> str:
    """Serialise a value so that it compares as vLLM's hash would: 1, 1.0 and True all differ."""
    return _FINGERPRINTS.encode(value)


def is_on(section: Any) -> bool:
    return section is not UNSET and bool(section)


def _only_key(section: Any, other: Any) -> list[str]:
    """Return the only key of a section that `other` lacks, so that the key can name the change."""
    alone = isinstance(section, dict) and len(section) == 1 and not is_on(other)
    return list(section) if alone else []


def _child(tree: Any, key: str) -> Any:
    return tree.get(key, UNSET) if isinstance(tree, dict) else UNSET


def _dotted(name: str, key: str) -> str:
    return f"{name}.{key}" if name else key
