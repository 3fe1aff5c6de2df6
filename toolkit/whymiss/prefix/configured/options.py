"""A command's or a form's options as `replay`'s `server=`."""

from collections.abc import Iterable
from pathlib import Path

from whymiss.errors import WhymissError


def as_server(paths: Iterable[Path], interval: str | None, **given: object) -> list[object] | None:
    """None stands for an option that was left out, and with all left out there is no server."""
    arguments = {name: value for name, value in given.items() if value is not None}
    if interval is not None:
        arguments["prefix_cache_retention_interval"] = _interval(interval)
    return [*paths, *([arguments] if arguments else [])] or None


def _interval(text: str) -> int | None:
    if text.lower() in ("all", "none"):  # vLLM spells it None.
        return None
    try:
        return int(text.replace(",", ""))
    except ValueError:
        raise WhymissError(
            f"The retention interval must be a number of tokens, or all, not {text!r:.60}."
        ) from None
