"""Each kind of miss, with how to recognise it, its sentence, its advice and its fixes."""

from itertools import product

from whymiss.compiles.causes.cases import breaks, disk, eager, libraries, modes, shapes, values
from whymiss.compiles.causes.cases.story import Account, Story

# What is known of a library comes before the general cases.
_IN_ORDER = (libraries, shapes, values, modes, breaks, eager, disk)


def explain(story: Story) -> Account:
    """The account of the first case that fits. Those for one aspect go before the catch-alls."""
    for by_aspect, module in product((True, False), _IN_ORDER):
        for case in module.cases.fitting(story.change, by_aspect=by_aspect):
            account: Account | None = case(story)
            if account:
                return account
    return Account(
        "Read the evidence. For a disk miss, record both runs with `whymiss run`, which also lists "
        "AOTAutograd's key.",
        clause="something changed that the records do not name",
    )
