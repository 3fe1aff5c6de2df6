"""The rules that explain a miss. Each matches one kind, and gives its summary, advice and fixes."""

from itertools import product

from whymiss.compiles.causes.rules import disk, eager, libraries, modes, shapes, values
from whymiss.compiles.causes.rules.base import Explanation, MissGroup

# Rules for a particular library come before the general ones.
_IN_ORDER = (libraries, shapes, values, modes, eager, disk)


def apply_rules(group: MissGroup) -> Explanation:
    """Return the explanation of the first rule that fits. Rules for an aspect are tried first."""
    for by_aspect, module in product((True, False), _IN_ORDER):
        for rule in module.rules.matching(group.change, by_aspect=by_aspect):
            explanation: Explanation | None = rule(group)
            if explanation:
                return explanation
    return Explanation(
        "We know of no fix. Compare the two compiles in the explorer. For a disk miss, record both "
        "runs with `whymiss run`, which also lists AOTAutograd's key.",
        clause="something changed that the records do not name",
    )
