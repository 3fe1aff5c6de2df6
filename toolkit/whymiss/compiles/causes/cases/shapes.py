"""Cases in which a tensor's shape, layout, dtype or device changed."""

from whymiss import prose, quotes
from whymiss.compiles import fixes, names
from whymiss.compiles.causes import differences
from whymiss.compiles.causes.cases.story import (
    Account,
    Cases,
    Story,
    changed_dims,
    describe_pin,
)
from whymiss.findings import Cause
from whymiss.quotes import say

cases = Cases()


@cases.of(Cause.SHAPE, "size_one")
def size_one(story: Story) -> Account:
    shape = f", {story.change.after}" if story.change.after else ""
    return Account(
        "Warm up with size 1 too, drop or pad a last batch of one, or mark the dimension with "
        "torch._dynamo.decorators.mark_unbacked.",
        say(
            "{} has a dimension of size 1 or 0{}, and a dynamic graph covers sizes from 2",
            story.subject,
            shape,
        ),
        fixes=(fixes.SIZE_ONE_IN_DYNAMIC_GRAPHS,),
    )


@cases.of(Cause.SHAPE, "range")
def duck_sizing(story: Story) -> Account | None:
    if not (story.failure and "duck sizing" in story.failure.comment):
        return None
    tied = quotes.expression(names.plain(story.failure.guard))
    return Account(
        f"Turn duck sizing off with `{fixes.NO_DUCK_SIZING.line}`, or warm up with sizes "
        "that differ.",
        say("two sizes were equal at first, so duck sizing assumed {}. Now {}", tied, story.clause),
        fixes=(fixes.NO_DUCK_SIZING,),
    )


@cases.of(Cause.SHAPE, "range")
def outside_the_range(story: Story) -> Account:
    shape = f", {story.change.after}," if story.change.after else ""
    condition = quotes.expression(names.plain(story.failure.guard)) if story.failure else ""
    return Account(
        "It is dynamic already. Remove the condition on its size from the code, or warm up on both "
        "sides of it." + story.torch_hint,
        say("the shape of {}{} is outside what its dynamic graph covers", story.subject, shape),
        remark=say("That graph assumed {}.", condition) if condition else "",
        fixes=(fixes.NO_DUCK_SIZING,) if " == " in condition else (),
    )


@cases.of(Cause.SHAPE, "rank")
def other_rank(story: Story) -> Account:
    advice = "Give {} the same number of dimensions in every call, or warm up with each."
    return Account(say(advice, story.subject))


@cases.of(Cause.SHAPE, "dynamism")
def other_dynamic_dimensions(story: Story) -> Account:
    return Account("Use the same `dynamic=` and `mark_dynamic` in both runs.")


@cases.of(Cause.SHAPE, "marking")
def other_marks(story: Story) -> Account:
    return Account(
        "Mark the same dimensions in every call, the warm-up included. A mark stays on its tensor.",
        say("{} has other marks from mark_dynamic, or its kin, than before", story.subject),
    )


@cases.of(Cause.SHAPE)
def pinned_dimension(story: Story) -> Account | None:
    if not story.pin:
        return None
    return Account(
        say(
            "Marking it dynamic cannot help while that line stays. Pad {} to a few sizes, which "
            "wm.buckets chooses. If the line is a loop, compile its body and loop outside.",
            story.subject,
        ),
        remark=say("It cannot be dynamic: {} needs the exact size.", describe_pin(story.pin)),
        fixes=_made_dynamic(story),
    )


@cases.of(Cause.SHAPE)
def other_weights(story: Story) -> Account | None:
    compiled = story.first.compiled
    weights = {names.of_source(one.source, compiled) for one in compiled.inputs if one.is_weight}
    is_weight = story.change.subject in weights or "on a parameter" in story.torch_hint
    if not (is_weight and story.first.recompile):
        return None
    return Account(
        "Weights cannot be padded, and mark_dynamic does not reach them. Warm up with each size, "
        f"or make them dynamic with `{fixes.ALL_DYNAMIC.line}`." + story.torch_hint,
        remark="Modules whose weights differ in size share this code, and each size takes a graph.",
        fixes=(*_made_dynamic(story), fixes.ALL_DYNAMIC),
    )


@cases.of(Cause.SHAPE)
def new_shape(story: Story) -> Account:
    dims = sorted({dim for charge in story.charges for dim in changed_dims(charge)})
    which = f"{'dims' if dims[1:] else 'dim'} {prose.listing(dims)}" if dims else "the dimension"
    advice = say(
        "Make {} of {} dynamic from the first call: what_if measures whether that works here. Or "
        "pad it to a few sizes, which wm.buckets chooses.",
        which,
        story.subject,
    )
    return Account(advice + _cost_of_padding(story), fixes=_made_dynamic(story))


@cases.of(Cause.STRIDE)
def other_layout(story: Story) -> Account:
    advice = "Give {} one memory layout, for example with `.contiguous()`."
    return Account(say(advice, story.subject))


@cases.of(Cause.DTYPE)
def other_dtype(story: Story) -> Account:
    advice = "Convert {} to one dtype before the call, or warm up with each."
    return Account(say(advice, story.subject))


@cases.of(Cause.DEVICE)
def other_device(story: Story) -> Account:
    advice = "Move {} to one device before the call, or warm up on each."
    return Account(say(advice, story.subject))


def _cost_of_padding(story: Story) -> str:
    """A sentence on the best padding within the recompile limit, if the calls passed that limit."""
    compiled, trace = story.first.compiled, story.trace
    is_at_limit = any(one.limit and one.frame == compiled.frame for one in trace.compiles)
    if not (is_at_limit and trace.calls):
        return ""
    # Most traces never get here, and are spared the import of NumPy.
    from whymiss.compiles.padding.estimate import padding_for

    callers = (call.function for call in trace.calls if compiled.id in call.compiles)
    if not (best := padding_for(trace, next(callers, ""))):
        return ""
    sizes = (say("{} to {}", name, prose.listing(edges)) for name, edges in best.edges)
    return say(
        " To stay within the recompile limit, pad {}. Then {} of these calls' work is padding.",
        quotes.joined("; ", sizes),
        f"{best.waste:.0%}",
    )


def _made_dynamic(story: Story) -> tuple[fixes.CompileFix, ...]:
    """The fix that leaves open each tensor whose shape changed, in every piece of the function."""
    changes = [charge.change for charge in story.charges]
    wanted = {name for change in changes for name in (change.subject, *change.likewise)}
    sources = [
        tensor.source
        for side in story.sides
        for tensor in side.inputs
        if names.of_source(tensor.source, side) in wanted
    ]
    for charge in story.followers:
        if charge.baseline:
            sources += differences.resized_sources(charge.baseline, charge.compiled)
    return (fixes.dynamic(story.change.subject, sources),) if sources else ()
