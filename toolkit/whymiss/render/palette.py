"""One colour and one word for each thing, in every view.

Hues follow Okabe and Ito and Paul Tol, whose sets stay distinct for colour-blind readers.
"""

from whymiss.findings import Cause

NEUTRAL = "#9aa0a6"
HIT = "#009e73"
MISS = "#e69f00"
WRONG = "#cc3311"

OUTCOMES = {
    "hit": HIT,
    "miss": MISS,
    "bypass": "#aa4499",
    "memory": "#56b4e9",
    "eager": NEUTRAL,
    "error": WRONG,
}

SERVED_BY = {
    "error": ("Raised an error", WRONG),
    "compile": ("Compiled", MISS),
    "disk": ("Loaded from the disk cache", HIT),
    "eager": ("Ran eagerly", NEUTRAL),
    "memory": ("Served from memory", OUTCOMES["memory"]),
}

PHASES = {
    "dynamo": "#0072b2",
    "aot_autograd": "#56b4e9",
    "cache_load": HIT,
    "inductor": "#ddcc77",
    "cpp": "#d55e00",
    "triton": "#882255",
    "autotune": "#cc79a7",
    "cuda_graphs": "#332288",
    "backend": "#999933",
}

# A compile miss is coloured as a miss. Prefix causes share charts, so each has its own colour.
CAUSES = dict.fromkeys(Cause, MISS) | {
    Cause.WRONG_HIT: WRONG,
    Cause.COMPILE_ERROR: WRONG,
    Cause.LOAD_FAILURE: WRONG,
    Cause.UNCACHED: OUTCOMES["bypass"],
    Cause.FIRST_COMPILE: NEUTRAL,
    Cause.UNKNOWN: NEUTRAL,
    Cause.NEW: NEUTRAL,
    Cause.BLOCK_BOUNDARY: "#cfd2d6",
    Cause.EVICTED: "#0072b2",
    Cause.RESET: "#332288",
    Cause.OTHER_REPLICA: "#56b4e9",
    Cause.ADAPTER: "#aa4499",
    Cause.SALT: "#cc79a7",
    Cause.MEDIA: "#882255",
    Cause.VOLATILE_TEXT: MISS,
    Cause.REORDERED: "#ddcc77",
    Cause.HISTORY_REWRITTEN: "#d55e00",
    Cause.RETOKENIZED: "#999933",
    Cause.EDITED: "#8c613c",
    Cause.REJECTED: "#555555",
    Cause.EXPIRED: "#ee6677",
    Cause.CONCURRENT: "#6699cc",
    Cause.NO_CHECKPOINT: "#44aa99",
}

TOKENS: dict[str, str] = {cause.value: colour for cause, colour in CAUSES.items()} | {
    "hit": HIT,
    "hit in CPU memory": "#8fd9b6",
    "other misses": NEUTRAL,
    "unreported": "#e4e4e4",
    # Side by side in one bar, these must not pass for new text, an adapter's miss or a hit.
    Cause.UNKNOWN: "#b58fd6",
    Cause.UNCACHED: "#994455",
    Cause.NO_CHECKPOINT: "#ee7733",
}
"""What became of a prompt's tokens."""

REUSE = {
    0: ("never hit", NEUTRAL),
    1: ("hit once", "#b5de2b"),
    2: ("hit 2 to 9 times", "#35b779"),
    10: ("10 to 29 times", "#21a5b8"),
    30: ("30 to 99 times", "#2f74b5"),
    100: ("100 to 999 times", "#5b3fd1"),
    1000: ("1,000 times or more", "#c2279b"),
}
"""A label and a colour, by the fewest hits that they stand for."""


def ink_on(colour: str) -> str:
    """Pick black or white, whichever reads better on a colour."""
    red, green, blue = bytes.fromhex(colour.removeprefix("#"))
    return "#000000" if 0.299 * red + 0.587 * green + 0.114 * blue > 135 else "#ffffff"


def translucent(colour: str) -> str:
    """Make a colour faint enough to stand behind text, in either theme."""
    red, green, blue = bytes.fromhex(colour.removeprefix("#"))
    return f"rgba({red},{green},{blue},0.33)"
