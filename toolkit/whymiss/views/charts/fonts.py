"""Fonts for the characters that matplotlib's own lacks, such as Chinese ones."""

from collections.abc import Callable
from functools import cache

from matplotlib.font_manager import fontManager, get_font

_USUAL = "DejaVu Sans"


def drawable(text: str, stand_in: Callable[[str], str]) -> str:
    """Text with a stand-in for each character that no installed font has."""
    return "".join(each if each.isascii() or _family_of(each) else stand_in(each) for each in text)


def families_for(text: str) -> list[str]:
    found = (_family_of(each) for each in text if not each.isascii())
    return list(dict.fromkeys([_USUAL, *filter(None, found)]))


@cache
def _family_of(character: str) -> str | None:
    # Last Resort has a placeholder for every character.
    fonts = (one for one in fontManager.ttflist if not one.name.startswith("Last Resort"))
    upright = (one for one in fonts if one.style == "normal" and one.weight in (400, "normal"))
    for font in sorted(upright, key=lambda one: (one.name != _USUAL, one.name)):
        try:
            if get_font(font.fname).get_char_index(ord(character)):
                return font.name
        except (OSError, RuntimeError):  # It has gone since matplotlib listed it.
            continue
    return None
