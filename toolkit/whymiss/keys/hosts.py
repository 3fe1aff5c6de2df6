"""Spotting values that are specific to one host, and so make every other host miss."""

import re
from typing import Any

from whymiss.changes import Change

_NAMES_A_HOST = re.compile(r"(?:^|[._])(?:host|hostname|ips?|addr|address|port|node_name)$", re.I)
_ADDRESS = re.compile(
    r"(?<![\w.])(?:(?:25[0-5]|2[0-4]\d|1?\d?\d)\.){3}\d{1,3}(?![\w.])"
    r"|^\[?(?:[0-9a-f]{0,4}:){3,7}[0-9a-f]{1,4}\]?(?::\d+)?$"
    r"|\.(?:svc|cluster\.local|internal)\b"
    r"|^(?:tcp|ipc)://",
    re.I,
)
_HOME = re.compile(r"/(?:home|Users)/")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)


def moved_prefix(before: Any, after: Any) -> tuple[str, str] | None:
    """The two prefixes, if these are one path under different roots."""
    if not (isinstance(before, str) and isinstance(after, str)) or before == after:
        return None
    old, new = before.split("/"), after.split("/")
    shared = 0
    while shared < min(len(old), len(new)) and old[-1 - shared] == new[-1 - shared]:
        shared += 1
    if not shared or shared >= min(len(old), len(new)) or not any(old[-shared:]):
        return None
    rooted = any(path.startswith(("/", "~", "<")) for path in (before, after))
    return ("/".join(old[:-shared]) or "/", "/".join(new[:-shared]) or "/") if rooted else None


def looks_specific_to_a_host(change: Change) -> bool:
    if moved_prefix(change.before, change.after) or _NAMES_A_HOST.search(change.subject):
        return True
    return any(names_a_host(change.subject, value) for value in (change.before, change.after))


def names_a_host(name: str, value: Any) -> bool:
    """Whether a value holds an address, a random id or someone's home folder."""
    if not isinstance(value, str) or "version" in name.lower():  # 12.4.1.3 is no address.
        return False
    local = value.startswith(("127.", "0.0.0.0"))
    return not local and bool(_ADDRESS.search(value) or _UUID.search(value) or _HOME.match(value))
