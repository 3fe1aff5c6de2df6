"""Numbers and lists as they read in a sentence, the same way everywhere."""

import difflib
import re
from collections.abc import Iterable

from whymiss import credentials, sensitive

# They would restyle a terminal, reverse the direction of a line, or fail to encode.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def ordinal(number: int) -> str:
    ending = {1: "st", 2: "nd", 3: "rd"}.get(0 if 10 < number % 100 < 14 else number % 10, "th")
    return f"{number}{ending}"


def seconds(value: float) -> str:
    if value >= 100:
        return f"{value:,.0f} s"
    if value >= 1:
        return f"{value:.1f} s"
    if value >= 0.01:
        return f"{value * 1000:.0f} ms"
    return f"{value * 1000:.2g} ms"


def duration(seconds: float) -> str:
    """Format a long wait roughly, in seconds, minutes or hours."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def percent(share: float) -> str:
    return "under 0.1%" if 0 < share < 0.0005 else f"{share:.1%}" if share else "0%"


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join items as `a, b and c`, or past `most` items as `a, b and 7 more`."""
    words = [item if isinstance(item, str) else str(item) for item in items]
    if len(words) > most:
        words = [*words[:most], f"{len(words) - most:,} more"]
    if len(words) < 2:
        return sensitive.joined("", words)
    return sensitive.fill("{} and {}", sensitive.joined(", ", words[:-1]), words[-1])


def shorten(text: str, width: int = 80) -> str:
    """Cut text to one line of at most `width` characters."""

    def cut(whole: str) -> str:
        line = " ".join(whole.split())
        if len(line) <= width:
            return line
        # Half a credential would no longer be recognised as one.
        line = " ".join(credentials.hidden(whole).split())
        return line[: width - 1] + "…"

    return sensitive.derived(cut, text)


def printable(text: str, backslash: str = "\\") -> str:
    """Write control characters and lone surrogates as escapes, such as \\x1b."""
    return _UNPRINTABLE.sub(lambda found: backslash + ascii(found[0])[2:-1], text)


def unified_diff(before: str, after: str, labels: tuple[str, str] = ("before", "after")) -> str:
    lines = difflib.unified_diff(before.splitlines(), after.splitlines(), *labels, lineterm="", n=2)
    return "\n".join(lines)
