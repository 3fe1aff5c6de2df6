"""Recognising a decoder's KV cache among a frame's inputs, and the changes that come of it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from whymiss.changes import Change
from whymiss.compiles import names
from whymiss.compiles.causes import differences
from whymiss.compiles.model import Compile, Input
from whymiss.findings import Cause

# The start of a name, up to the part that says it is a cache.
_CACHE = re.compile(
    r".*?(?<![a-z])(?:kv_?caches?|caches?|past(?:_key\w*|_kvs?)?|kvs)(?![a-z\d_])(?:'\])?", re.I
)
_KEYS_OR_VALUES = re.compile(r"(?<![a-z])(?:kvs?|k|keys?)(?![a-z])", re.I)
_FOLLOWS_THE_CACHE = re.compile(r"mask|pos", re.I)
_CAPACITY = re.compile(r"max_\w*len\w*$")


class _Resized(NamedTuple):
    name: str
    before: Input
    after: Input

    @property
    def dims(self) -> list[int]:
        sizes = zip(self.before.shape, self.after.shape, strict=True)
        return [dim for dim, (was, now) in enumerate(sizes) if was != now]

    def as_change(self, subject: str, aspect: str) -> Change:
        was, now = (differences.shape_text(side.shape) for side in (self.before, self.after))
        return Change(Cause.SHAPE, subject, was, now, aspect)


def prefill_or_decode(before: Compile, after: Compile) -> Change | None:
    """The input that has a whole prompt in one compile and a single token in the other."""
    if not _has_kv_cache(before, after):
        return None
    for tensor in _resized(before, after):
        lengths = (tensor.before.shape[1], tensor.after.shape[1]) if tensor.dims == [1] else ()
        if 1 in lengths and not _cache_in(tensor.name):
            return tensor.as_change(tensor.name, "prefill_decode")
    return None


def length_change(found: list[Change], before: Compile, after: Compile) -> Change | None:
    """The cache's capacity, or its length where that is all that changed among the tensors."""
    for change in found:
        if (cache := _cache_in(change.subject)) and _CAPACITY.search(change.subject):
            return Change(Cause.SHAPE, cache, change.before, change.after, "kv_resized")
    resized = list(_resized(before, after))
    if not all(_goes_with_the_cache(one.name) for one in resized):
        return None
    caches = [one for one in resized if _cache_in(one.name) and len(one.after.shape) > 2]
    if any(0 in one.dims for one in caches):
        return None  # The batch changed.
    if not caches or not any(change.cause == Cause.SHAPE for change in found):
        return None
    cache, tensor = _cache_in(caches[0].name), caches[0]
    was, now = (side.shape[tensor.dims[0]] for side in (tensor.before, tensor.after))
    is_static = "Static" in differences.classes(after).get(cache, "") or tensor.after.is_weight
    return Change(Cause.SHAPE, cache, str(was), str(now), "kv_resized" if is_static else "kv_grows")


def follows(change: Change, cache_change: Change) -> bool:
    """Whether a change comes with one in the cache's length."""
    if change.cause == Cause.SHAPE:
        return all(map(_goes_with_the_cache, (change.subject, *change.likewise)))
    return _cache_in(change.subject) == cache_change.subject


def _goes_with_the_cache(name: str) -> bool:
    return bool(_cache_in(name) or _FOLLOWS_THE_CACHE.search(name))


def _cache_in(name: str) -> str:
    return found[0] if (found := _CACHE.match(name)) else ""


def _has_kv_cache(before: Compile, after: Compile) -> bool:
    """Whether a cache holds keys, or is filled between the two. A table of cosines is neither."""
    old, new = _cache_shapes(before), _cache_shapes(after)
    return old != new or any(map(_KEYS_OR_VALUES.search, new))


def _cache_shapes(compiled: Compile) -> dict[str, differences.Shape]:
    tensors = (tensor for tensor in compiled.inputs if len(tensor.shape) > 2)
    shapes = {names.of_source(tensor.source, compiled): tensor.shape for tensor in tensors}
    return {name: shape for name, shape in shapes.items() if _cache_in(name)}


def _resized(before: Compile, after: Compile) -> Iterator[_Resized]:
    earlier = {tensor.source: tensor for tensor in before.inputs}
    for tensor in after.inputs:
        old = earlier.get(tensor.source)
        if old and old.shape != tensor.shape and len(old.shape) == len(tensor.shape):
            yield _Resized(names.of_source(tensor.source, after), old, tensor)
