"""The records that a finding rests on."""

from collections.abc import Sequence

from whymiss.compiles import graphs, names
from whymiss.compiles.causes import clauses, key_components
from whymiss.compiles.causes.cases.story import Story
from whymiss.compiles.causes.charges import Charge
from whymiss.compiles.causes.recompiles.root_causes import is_part_of
from whymiss.compiles.model import Compile, Trace
from whymiss.compiles.read import torch_messages
from whymiss.findings import FAILED_GUARD, SOURCE_LINE, Cause


def of(story: Story, charges: Sequence[Charge]) -> dict[str, str]:
    """Labelled excerpts. `charges` are those of all the finding's stories."""
    charge, trace = story.first, story.trace
    compiled, baseline = charge.compiled, charge.baseline
    changed = [one for one in charges[:100] if one.is_change and one.compiled.id]
    changed.sort(key=lambda one: one.compiled.start)
    each = [f"{one.compiled.id}: " + clauses.what_changed([one.change]) for one in changed]
    label = "" if charge.calls and not compiled.limit else _label(compiled, trace)
    evidence = {
        "compile": label if label != compiled.id else "",
        "compared with": _label(baseline, trace) if baseline else "",
        "each compile": "\n".join(each) if len(each) > 1 else "",
        "inputs": "\n".join(charge.change.likewise),
        "changed key components": key_components.describe(list(charge.components)),
    }
    if charge.change.cause == Cause.ABSENT:
        evidence["keys"] = "\n".join(dict.fromkeys(one.change.subject for one in charges[:100]))
    if charge.recompile and not charge.graph_break:
        evidence |= _of_recompile(story)
    if baseline and baseline.graph and compiled.graph:
        evidence["graph diff"] = graphs.diff(baseline, compiled)
    if charge.graph_break:
        evidence[SOURCE_LINE] = torch_messages.last_line_of_code(charge.graph_break.message)
        evidence["Dynamo's message"] = charge.graph_break.message
    if charge.change.cause in (Cause.COMPILE_ERROR, Cause.LOAD_FAILURE):
        evidence["error"] = compiled.error or compiled.lookups[-1].detail
    return {label: text for label, text in evidence.items() if text}


def _of_recompile(story: Story) -> dict[str, str]:
    recompile, pin = story.first.recompile, story.pin
    assert recompile
    logged = recompile.failure
    if story.first.compiled.limit:
        return {FAILED_GUARD: names.plain(logged.guard), SOURCE_LINE: logged.source_line}
    failure, change = story.failure or logged, story.change
    others = [one for one in (recompile.guarded, *recompile.besides) if not is_part_of(one, change)]
    line = story.source_line or failure.source_line
    if pin and pin.code:
        line = f"{pin.code}  # {names.place(pin.file, pin.line, pin.function)}"
    return {
        FAILED_GUARD: names.plain(failure.guard),
        "guard that torch logged": logged.guard
        if logged.guard != names.plain(failure.guard)
        else "",
        SOURCE_LINE: line,
        "torch's hint": failure.hint,
        "also changed": "\n".join(clauses.what_changed([other]) for other in others[:20]),
    }


def _label(compiled: Compile, trace: Trace) -> str:
    """An id, with what tells it from others of the same id."""
    twins = [one for one in trace.compiles if one.id == compiled.id]
    position = next((n for n, one in enumerate(twins, 1) if one is compiled), None)
    if position is None:
        return f"{compiled.id} of the earlier run"
    if compiled.rank is not None:
        return f"{compiled.id} on rank {compiled.rank}"
    return f"{compiled.id}, use {position} of {len(twins)} of that id" if twins[1:] else compiled.id
