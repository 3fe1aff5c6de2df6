"""Finds the server's token counts, by the words that APIs and tracers name them with."""

import re
from functools import lru_cache
from typing import Any

from whymiss.errors import WhymissError
from whymiss.prefix.read import values
from whymiss.prefix.read.calls import Usage
from whymiss.prefix.read.values import MISSING, parse_number, plain_name

HOLDER = re.compile(r"(?!total_)(\w+_)?(usage(_\w+)?|metrics)|tokens|token_counts?")
"""Matches the name of an object that holds counts."""

BARE_COUNT = re.compile(r"cached|cache_(read|write|creation)s?")
"""Matches the name of a count that does not say "tokens"."""

_TOKENS = r"(tokens?_)?(total_|num_|native_tokens_)?({})(_tokens?)?(_count|_total)?"
_LIFE = re.compile(r"\d+_?[mh](_|$)")
# A nested count is named by its path. The first pattern that is found in a name gives its meaning.
_COUNT_KINDS = {
    "": r"audio|image|video|text|cost|price|rate|miss|uncached|no_?cache|non_cached|^cache_hit$",
    "written": r"cache\w*(creation|writ)|ephemeral",
    "cached": r"^(?!output|completion)\w*(cached|cache_?(read|hit))",
    "prompt": f"^{_TOKENS.format('prompt|input')}$|^tokens_in$",
    "output": f"^{_TOKENS.format('completion|output')}$",
    "total": f"^{_TOKENS.format('total')}$",
}
_BESIDE_THE_INPUT = re.compile(r"(?!\w*details|input_tokens_)(input_cache|\w*cache_?read)")
_GENERATED_KEYS = {"content", "text", "arguments", "args", "input", "logprobs", "messages"}


class Counts(dict[str, dict[str, int]]):
    """Collects a record's counts by the object that holds them, since two may count differently."""

    def add(self, name: str, value: Any, is_strict: bool = False) -> bool:
        """Take in an object of counts or a lone count, and return whether `value` is either.

        `is_strict` refuses a count of cached tokens that is no number.
        """
        if not is_counted(name):
            return False
        holder = values.unwrap(value)
        if not isinstance(holder, dict) or "details" in name.split("_")[2:]:
            name, holder = "", {name: holder}
        for path, item in values.leaves(holder, 4):
            key = plain_name(path)
            if (name or "token" in key or BARE_COUNT.fullmatch(key)) and count_kind(key):
                count = parse_number(item, is_whole=True)
                if count is not None and 0 <= count < 2**31:
                    known = self.setdefault(name, {})
                    # A stream's last event may give zero for what its first one counted.
                    known[key] = int(count) or known.get(key, 0)
                elif is_strict and key.endswith("cached_tokens") and _is_given(item):
                    raise WhymissError(f"{key} must be a count of tokens, not {item!r:.40}.")
        return True

    def search(self, value: Any, depth: int = 0) -> None:
        """Take in the counts anywhere in a response, except in what the model wrote."""
        value = values.stream_events(value) or values.unwrap(value)
        if isinstance(value, list) and value and isinstance(value[0], dict | list | str):
            for item in value if depth < values.MAX_DEPTH else ():
                self.search(item, depth + 1)
        for key, item in value.items() if isinstance(value, dict) else ():
            name = plain_name(key)
            is_words = name in _GENERATED_KEYS and not values.stream_events(item)
            if not (is_words or self.add(name, item)) and depth < values.MAX_DEPTH:
                self.search(item, depth + 1)

    def usage(self, is_traced: bool = False) -> Usage | None:
        """Return what the fullest object says, or None for the zeros of an aborted call."""
        lone = self.get("", {})
        found = [
            usage
            for counts in self.values()
            if (usage := _usage(counts, is_traced)) and usage.prompt and usage.cached is not None
        ] or [usage for counts in self.values() if (usage := _usage(lone | counts, is_traced))]
        return max(found, key=lambda one: (one.cached or 0, one.written is not None), default=None)


@lru_cache(maxsize=4096)
def count_kind(name: str) -> str:
    return next((kind for kind, pattern in _COUNT_KINDS.items() if re.search(pattern, name)), "")


@lru_cache(maxsize=4096)
def is_counted(name: str) -> bool:
    """Tell whether a name is a count's, or that of an object of counts, wherever it stands."""
    is_lone = "token" in name and count_kind(name.removesuffix("_details"))
    return bool(HOLDER.fullmatch(name) or BARE_COUNT.fullmatch(name) or is_lone)


def _usage(counts: dict[str, int], is_traced: bool) -> Usage | None:
    names: dict[str, str] = {}
    for name in sorted(counts, key=counts.__getitem__):
        names[count_kind(name)] = name  # A gateway may leave another API's field at zero.
    prompt, cached, written, output, total = (
        counts.get(names.get(kind, ""))
        for kind in ("prompt", "cached", "written", "output", "total")
    )
    if written is not None:  # Writes may be given only by how long they last.
        written = max(written, sum(counts[name] for name in counts if _LIFE.search(name)))
    if (prompt == 0 and not (cached or written)) or (prompt is None and cached is None):
        return None
    called = names.get("prompt", "")
    if cached is None and (written or called == "prompt_token_count"):
        cached = 0  # Protocol buffers, and so Gemini, leave out a zero.
    parts, cached_name = (cached or 0) + (written or 0), names.get("cached", "")
    has_room = total is None or total - (prompt or 0) - (output or 0) >= parts
    is_beside = "input" in called and _BESIDE_THE_INPUT.match(cached_name or "cache_read")
    is_sum = bool(is_beside and has_room and not is_traced)
    marker = min((name for name in counts if count_kind(name) == "written"), key=len, default="")
    whole = None if prompt is None else prompt + parts * is_sum
    return Usage(whole, cached, written, called, cached_name, marker, is_sum)


def _is_given(value: object) -> bool:
    return str(value)[:20].strip().lower() not in MISSING
