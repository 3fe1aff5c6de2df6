"""The server's count of prompt tokens, under the names that APIs and tracers give it."""

from collections.abc import Iterator
from typing import Any

import msgspec

from whymiss.prefix.read.exchange import Usage
from whymiss.prefix.read.values import MISSING, Count, Row, plain_name, shaped

# A nested count is named by its path, so `prompt_tokens_details.cached_tokens` has one name.
_WHOLE = ("prompt_tokens", "prompt_token_count", "prompt", "num_prompt_tokens")
_INPUT = ("input_tokens", "input")
_CACHED_WITHIN = (
    *("cached_tokens", "prompt_tokens_details_cached_tokens", "input_tokens_details_cached_tokens"),
    *("prompt_cache_hit_tokens", "cached_content_token_count", "cached_input_tokens"),
    *("input_token_details_cache_read", "prompt_details_cache_read", "num_cached_tokens"),
)
_CACHED_BESIDE = (
    *("cache_read_input_tokens", "cache_read", "cache_read_tokens", "prompt_cache_read_tokens"),
    *("input_cached_tokens", "input_cache_read"),
)
_WRITTEN = (
    *("cache_creation_input_tokens", "cache_write", "cache_write_tokens", "cache_creation_tokens"),
    *("cache_write_input_tokens", "prompt_cache_write_tokens", "input_cache_creation"),
    *("input_token_details_cache_creation", "prompt_details_cache_write"),
    "prompt_tokens_details_cache_write_tokens",
)
_COUNTS = {*_WHOLE, *_INPUT, *_CACHED_WITHIN, *_CACHED_BESIDE, *_WRITTEN}
_READ = {*_COUNTS, "total", "total_tokens", "output", "output_tokens"}

HOLDERS = {
    *("usage", "usage_details", "usage_metadata", "usage_object", "token_usage", "token_count"),
    "last_token_usage",
}
"""The names of objects that hold counts."""
LOOSE = {name for name in _COUNTS if "token" in name and "details" not in name}
"""The counts whose names mean the same outside such an object."""


def counts_in(holder: Row, is_strict: bool = True) -> dict[str, int]:
    """The counts in an object of usage, by their plain names.

    `is_strict` refuses a count of cached tokens that is no number, rather than leaving it out.
    """
    counts: dict[str, int] = {}
    for name, value in _flat(holder):
        if name not in _READ or str(value)[:20].strip().lower() in MISSING:
            continue
        try:
            counts[name] = shaped(value, Count, name)
        except msgspec.ValidationError:
            # Names as short as `input` may hold anything.
            if is_strict and name.endswith("cached_tokens"):
                raise
    return counts


def of(counts: dict[str, int], input_is_whole: bool = False) -> Usage | None:
    """What some counts say, or None if they say nothing, as the zeros of an aborted call do.

    `input_is_whole` is for tracers, which add the cached tokens to the input that an API gave.
    """
    whole, given, within, beside, written = (
        next((counts[name] for name in names if name in counts), None)
        for names in (_WHOLE, _INPUT, _CACHED_WITHIN, _CACHED_BESIDE, _WRITTEN)
    )
    # A gateway may fill in one convention's field and leave the other's at zero.
    cached = beside if within is None else within or beside or 0
    prompt = given if whole is None else whole
    if prompt is not None:
        apart = (cached or 0) + (written or 0)
        total = counts.get("total_tokens", counts.get("total"))
        adds_up = total == prompt + counts.get("output_tokens", counts.get("output", 0))
        is_whole = whole is not None or within is not None or input_is_whole or adds_up
        if not is_whole or prompt < (cached or 0):
            prompt += apart
    if prompt == 0 or (prompt is None and cached is None):
        return None
    return Usage(prompt, cached, written, "cache_creation_input_tokens" in counts)


def _flat(holder: Row) -> Iterator[tuple[str, Any]]:
    for key, value in holder.items():
        if isinstance(value, dict):
            yield from ((plain_name(f"{key} {inner}"), item) for inner, item in value.items())
        else:
            yield plain_name(key), value
