"""Recognise a decoder's KV cache among a frame's inputs, and the recompiles that it causes."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from whymiss.changes import Aspect, Change
from whymiss.compiles import names
from whymiss.compiles.causes import differences
from whymiss.compiles.model import Compile, Input
from whymiss.findings import Cause

# The start of a name, up to the part that says it is a cache.
_CACHE = re.compile(
    r".*?(?<![a-z])(?:kv_?caches?|caches?|past(?:_key\w*|_kvs?)?|kvs)(?![a-z\d_])(?:'\])?", re.I
)
_KEYS_OR_VALUES = re.compile(r"(?<![a-z])(?:kvs?|k|keys?)(?![a-z])", re.I)
_MASK_OR_POSITIONS = re.compile(r"mask|pos", re.I)
_CAPACITY = re.compile(r"max_\w*len\w*$")


class _ResizedInput(NamedTuple):
    name: str
    before: Input
    after: Input

    @property
    def dims(self) -> list[int]:
        sizes = zip(self.before.shape, self.after.shape, strict=True)
        return [dim for dim, (was, now) in enumerate(sizes) if was != now]

    def as_change(self, subject: str, aspect: Aspect) -> Change:
        was, now = (differences.shape_text(side.shape) for side in (self.before, self.after))
        return Change(Cause.SHAPE, subject, was, now, aspect)


def find_prefill_decode_switch(before: Compile, after: Compile) -> Change | None:
    """Find an input that holds a whole prompt in one compile and a single token in the other."""
    if not _has_kv_cache(before, after):
        return None
    for tensor in _resized_inputs(before, after):
        lengths = (tensor.before.shape[1], tensor.after.shape[1]) if tensor.dims == [1] else ()
        if 1 in lengths and not _cache_name(tensor.name):
            return tensor.as_change(tensor.name, Aspect.PREFILL_DECODE)
    return None


def find_length_change(found: list[Change], before: Compile, after: Compile) -> Change | None:
    """Find a change in the KV cache's capacity, or in its length if no other tensor changed."""
    for change in found:
        if (cache := _cache_name(change.subject)) and _CAPACITY.search(change.subject):
            return Change(Cause.SHAPE, cache, change.before, change.after, Aspect.KV_RESIZED)
    resized = list(_resized_inputs(before, after))
    if not all(_grows_with_cache(one.name) for one in resized):
        return None
    caches = [one for one in resized if _cache_name(one.name) and len(one.after.shape) > 2]
    if any(0 in one.dims for one in caches):
        return None  # The batch changed.
    if not caches or not any(change.cause == Cause.SHAPE for change in found):
        return None
    cache, tensor = _cache_name(caches[0].name), caches[0]
    was, now = (side.shape[tensor.dims[0]] for side in (tensor.before, tensor.after))
    is_static = (
        "Static" in differences.guarded_classes(after).get(cache, "") or tensor.after.is_weight
    )
    return Change(
        Cause.SHAPE, cache, str(was), str(now), Aspect.KV_RESIZED if is_static else Aspect.KV_GROWS
    )


def is_consequence(change: Change, cache_change: Change) -> bool:
    """Tell whether a change follows from a change in the KV cache's length."""
    if change.cause == Cause.SHAPE:
        return all(map(_grows_with_cache, (change.subject, *change.other_subjects)))
    return _cache_name(change.subject) == cache_change.subject


def _grows_with_cache(name: str) -> bool:
    return bool(_cache_name(name) or _MASK_OR_POSITIONS.search(name))


def _cache_name(name: str) -> str:
    """Return the start of a name up to the part that says it is a cache, or an empty string."""
    return found[0] if (found := _CACHE.match(name)) else ""


def _has_kv_cache(before: Compile, after: Compile) -> bool:
    """Tell whether a cache is named for keys, or changes shape. This rules out a `cos_cache`."""
    old, new = _cache_shapes(before), _cache_shapes(after)
    return old != new or any(map(_KEYS_OR_VALUES.search, new))


def _cache_shapes(compiled: Compile) -> dict[str, differences.Shape]:
    tensors = (tensor for tensor in compiled.inputs if len(tensor.shape) > 2)
    shapes = {names.source_name(tensor.source, compiled): tensor.shape for tensor in tensors}
    return {name: shape for name, shape in shapes.items() if _cache_name(name)}


def _resized_inputs(before: Compile, after: Compile) -> Iterator[_ResizedInput]:
    earlier = {tensor.source: tensor for tensor in before.inputs}
    for tensor in after.inputs:
        old = earlier.get(tensor.source)
        if old and old.shape != tensor.shape and len(old.shape) == len(tensor.shape):
            yield _ResizedInput(names.source_name(tensor.source, after), old, tensor)
