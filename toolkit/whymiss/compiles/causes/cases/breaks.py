"""Cases of graph breaks. What can be done depends on whose line it is."""

import re

from whymiss import prose
from whymiss.compiles import fixes, names
from whymiss.compiles.causes.cases.story import (
    Account,
    Cases,
    Story,
)
from whymiss.compiles.read import torch_messages
from whymiss.findings import Cause
from whymiss.quotes import Quote, say

cases = Cases()

_SUGGESTED_SETTING = re.compile(r"`(torch\._dynamo\.config\.\w+) ?= ?(True|False)`")
# torch gives these for many breaks, and they say nothing of this one.
_EMPTY_HINT = re.compile(
    r"Avoid calling|file an issue|Dynamo bug|may be possible to write|Apply `@"
)
_NAMED_FIXES = {
    fix.settings[0][0]: fix for fix in (fixes.CAPTURE_SCALARS, fixes.CAPTURE_DYNAMIC_OUTPUTS)
}


@cases.of(Cause.GRAPH_BREAK)
def graph_break(story: Story) -> Account:
    found = story.first.graph_break
    assert found
    hints = torch_messages.hints(found.message)
    hint = next((one for one in hints if not _EMPTY_HINT.search(one)), "")
    suggested = _suggested_fixes(" ".join(hints))
    if library := names.library_of(found.file):
        advice = (
            f"This line belongs to {library}, so it cannot be moved. Call that code outside the "
            "compiled function, or compile the parts around it."
        )
    elif set(suggested) & set(_NAMED_FIXES.values()):
        advice = "Keep the value in tensors, or let the graph hold it."
    elif "branch" in found.reason.lower():
        advice = "Choose with torch.where or torch.cond, or make the test in the caller."
    else:
        advice = "Move the line out of the compiled function."
    if hint:
        advice += Quote(f" torch suggests: {hint}", "")
    return Account(advice, summary=_summary(story, Quote(found.reason)), fixes=suggested)


def _summary(story: Story, reason: str) -> str:
    function = names.of_whole_function(story.first.compiled)
    if story.change.aspect == "abandoned":
        sentence = "Dynamo cannot resume after this line ({}), so all of {} runs eagerly."
        return say(sentence, reason, function)
    pieces = len({charge.compiled.id for charge in story.followers})
    more = f", which took {prose.count(pieces, 'more compile')}" if pieces else ""
    summary = say("Dynamo split {} at this line ({}){}.", function, reason, more)
    if any(charge.recompile for charge in story.followers):
        summary += (
            " The code after it is guarded on the line's result, and recompiled for a new one."
        )
    return summary


def _suggested_fixes(hints: str) -> tuple[fixes.CompileFix, ...]:
    """The settings that torch's hints name."""
    return tuple(
        _NAMED_FIXES.get(name)
        or fixes.CompileFix(name.rpartition(".")[2], ((name, value == "True"),))
        for name, value in dict.fromkeys(_SUGGESTED_SETTING.findall(hints))
    )
