"""One colour and one word for each thing, in every view. Hues follow Okabe and Ito and Paul Tol,
whose sets stay distinct for colour-blind readers."""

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

# In the order that a compile goes through them.
PHASES = {
    "dynamo": ("Dynamo tracing", "#0072b2"),
    "aot_autograd": ("AOTAutograd", "#56b4e9"),
    "cache_load": ("Cache lookup and load", HIT),
    "inductor": ("Inductor", "#ddcc77"),
    "cpp": ("C++ compiler", "#d55e00"),
    "triton": ("Triton compiler", "#882255"),
    "autotune": ("Autotuning", "#cc79a7"),
    "cuda_graphs": ("CUDA graphs", "#332288"),
    "backend": ("Other backend", "#999933"),
    "other": ("Other", "#cfd2d6"),
    "run": ("Running the model", NEUTRAL),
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
}
