"""Each kind of miss, with how to recognise it, its sentence, its advice and its fixes."""

from whymiss.compiles.causes.cases import breaks, disk, eager, libraries, modes, shapes, values
from whymiss.compiles.causes.cases.story import Account, Story

# What is known of a library comes before the general cases.
_IN_ORDER = (libraries, shapes, values, modes, breaks, eager, disk)


def explain(story: Story) -> Account:
    for module in _IN_ORDER:
        account: Account | None = module.cases.explain(story)
        if account:
            return account
    return Account(
        "Read the evidence. For a disk miss, record both runs with `whymiss run`, which also lists "
        "AOTAutograd's key.",
        clause="something changed that the records do not name",
    )
