"""How a factor's value, or a change to it, reads in a sentence or a table."""

import re
from typing import Any

from whymiss import credentials, prose, quotes
from whymiss.changes import UNSET, Change, is_on
from whymiss.quotes import Quote, say


def public(name: str, value: Any) -> Any:
    """A value for a table or a finding: None if it is unset, and with no credential in it."""
    return None if value is UNSET else credentials.hidden(value, name)


def public_pair(change: Change) -> tuple[Any, Any]:
    return public(change.subject, change.before), public(change.subject, change.after)


def shown(name: str, value: Any) -> str:
    """A value in a few characters."""
    if value is UNSET:
        return "unset"
    value = public(name, value)
    text = value if value and isinstance(value, str) else repr(value)
    if re.fullmatch(r"[0-9a-f]{32,}", text) and isinstance(value, str):
        return Quote(text[:10])
    return quotes.value(prose.shorten(text, 70), numbers_are_public=not isinstance(value, str))


def describe(change: Change) -> str:
    """A change as a clause, such as "dtype changed from float16 to bfloat16"."""
    name, before, after = quotes.setting(change.subject), change.before, change.after
    if credentials.is_secret(change.subject):
        return name + " changed"
    if isinstance(before, list) and isinstance(after, list) and len(before + after) > 8:
        return name + " " + _list_difference(before, after)
    if isinstance(after, dict) and not is_on(before):
        return name + " was turned on"
    if isinstance(before, dict) and not is_on(after):
        return name + " was turned off"
    old, new = shown(change.subject, before), shown(change.subject, after)
    return name + " changed" if old == new else say("{} changed from {} to {}", name, old, new)


def _list_difference(before: list[Any], after: list[Any]) -> str:
    old, new = (dict.fromkeys(map(str, items)) for items in (before, after))
    sides = {"gained": [x for x in new if x not in old], "lost": [x for x in old if x not in new]}
    parts = [
        f"{verb} " + Quote(prose.listing(map(prose.shorten, items), 4))
        for verb, items in sides.items()
        if items
    ]
    return quotes.joined(", and ", parts) or "holds the same items in another order or number"
