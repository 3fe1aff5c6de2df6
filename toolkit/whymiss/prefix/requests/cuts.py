"""Where a text can be cut without changing its ids, judged from a tokenizer's configuration.

A fast tokenizer takes out its added tokens, then normalizes and pre-tokenizes each stretch between
them, then encodes each pre-token by itself. Whatever is not known here to be safe is not cut.
"""

import re
from collections.abc import Iterator
from typing import Any

Config = dict[str, Any]
"""What `tokenizer.json` holds, or a part of it."""

_SPACE_MARK = "▁"
_BLANK, _SOLID = rf"[\s{_SPACE_MARK}]", rf"[^\s{_SPACE_MARK}]"
WORD = re.compile(rf"{_BLANK}*+{_SOLID}++(?:(?! ){_BLANK}++{_SOLID}*+)*+|{_BLANK}+")
"""From one word's end to the next. A word ends where a space follows a solid character."""
FIRST_WORD_OF_A_LINE = re.compile(rf"\n[^\n]*?{_SOLID}(?= )")

_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# The alternatives in the patterns of GPT-2, GPT-4o, Llama 3, Qwen and Tekken. None of them looks
# behind, or takes in a space after a solid character.
_ALTERNATIVES = [
    _CONTRACTIONS,
    f"(?i:{_CONTRACTIONS})",
    r" ?\p{L}+",
    r" ?\p{N}+",
    r"[^\r\n\p{L}\p{N}]?\p{L}+",
    r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+",
    *(
        r"[^\r\n\p{L}\p{N}]?" + letters + ending
        for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
        for ending in ("", f"(?i:{_CONTRACTIONS})?")
    ),
    r"\p{N}",
    r"\p{N}{1,3}",
    *(
        signs + ending
        for signs in (r" ?[^\s\p{L}\p{N}]+", r" ?[^\s\p{L}\p{M}\p{N}]+")
        for ending in ("", r"[\r\n]*", r"[\r\n/]*")
    ),
    r"\s*[\r\n]+",
]
# The ending matches any space, so a match does start at each word's end.
_WORD_PATTERN = re.compile(
    rf"(?:(?:{'|'.join(map(re.escape, _ALTERNATIVES))})\|)*" + re.escape(r"\s+(?!\S)|\s+")
)


def is_steady(config: Config) -> bool:
    """Whether a piece's ids depend on neither chance nor the length of the whole."""
    return not (config["truncation"] or config["padding"] or config["model"].get("dropout"))


def markers(config: Config, used_in: str) -> list[str]:
    """The added tokens in `used_in` that a text can be cut before.

    A piece keeps its marker, so a prefix that only the start of a text gets is not added to it.
    """
    raw = [token for token in config["added_tokens"] if not token["normalized"]]
    return [
        marker
        for marker in (token["content"] for token in raw)
        # A neighbour may strip a space, or ask not to touch a word.
        if marker in used_in
        and re.match(r"[<\[]", marker)
        and not any(_disturbs(token, marker) for token in raw)
    ]


def ends_words(config: Config) -> bool:
    """Whether a text can be cut at the end of each `WORD`."""
    for token in config["added_tokens"]:
        if token["rstrip"] or token["single_word"] or re.search(r"\S ", token["content"]):
            return False
    if any(step["type"] != "NFC" for step in _steps(config["normalizer"], "normalizers")):
        return False
    steps = list(_steps(config["pre_tokenizer"], "pretokenizers"))
    match [step for step in steps if step["type"] != "Digits"]:
        case [{"type": "ByteLevel", "use_regex": True}]:
            return True
        case [
            {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": regex}},
            {"type": "ByteLevel"},
        ]:
            return _WORD_PATTERN.fullmatch(regex) is not None
        case [{"type": "Metaspace", "replacement": mark, "split": splits}] if mark == _SPACE_MARK:
            return splits or _merges_within_words(config["model"])
    return False


def _disturbs(token: Config, marker: str) -> bool:
    """Whether a token can reach across the start of a marker, or be passed over in its place."""
    content = token["content"]
    if content.startswith(marker) and (token["lstrip"] or token["single_word"]):
        return True
    tails = (content[at:] for at in range(1, len(content)) if content[at] == marker[0])
    return any(tail.startswith(marker) or marker.startswith(tail) for tail in tails)


def _merges_within_words(model: Config) -> bool:
    """Whether a model that sees a whole text at once has no token that joins two words."""
    whole_word_rules = ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")
    if model["type"] != "BPE" or any(map(model.get, whole_word_rules)):
        return False
    joins = re.compile(f"[^{_SPACE_MARK}]{_SPACE_MARK}").search
    return _SPACE_MARK in model["vocab"] and not any(map(joins, model["vocab"]))


def _steps(stage: Config | None, key: str) -> Iterator[Config]:
    if stage and stage["type"] == "Sequence":
        for step in stage[key]:
            yield from _steps(step, key)
    elif stage:
        yield stage
