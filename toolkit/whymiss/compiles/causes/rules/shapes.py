"""Rules for a change in a tensor's shape, layout, dtype or device."""

from whymiss import prose, sensitive
from whymiss.changes import Aspect
from whymiss.compiles import fixes, names
from whymiss.compiles.causes import differences
from whymiss.compiles.causes.attribution import Attribution
from whymiss.compiles.causes.rules.base import (
    Explanation,
    MissGroup,
    RuleSet,
    changed_dims,
    changed_sizes,
    describe_specialization,
)
from whymiss.findings import Cause
from whymiss.sensitive import fill

rules = RuleSet()


@rules.register(Cause.SHAPE, Aspect.SIZE_ONE)
def size_one(group: MissGroup) -> Explanation:
    shape = f", {group.change.after}" if group.change.after else ""
    return Explanation(
        "Warm up with that size too, drop or pad a last batch of one, or mark the dimension with "
        "torch._dynamo.decorators.mark_unbacked.",
        fill(
            "{} has a dimension of size 1 or 0{}, and a dynamic graph covers sizes from 2",
            group.subject,
            shape,
        ),
        fixes=(fixes.SIZE_ONE_IN_DYNAMIC_GRAPHS,),
    )


@rules.register(Cause.SHAPE, Aspect.OUT_OF_RANGE)
def duck_sizing(group: MissGroup) -> Explanation | None:
    if not (group.failure and "duck sizing" in group.failure.comment):
        return None
    equality = sensitive.expression(names.plain(group.failure.guard))
    return Explanation(
        f"Turn duck sizing off with `{fixes.NO_DUCK_SIZING.line}`, or warm up with sizes "
        "that differ.",
        fill(
            "two sizes were equal at first, so duck sizing assumed {}. Now {}",
            equality,
            group.clause,
        ),
        fixes=(fixes.NO_DUCK_SIZING,),
    )


@rules.register(Cause.SHAPE, Aspect.OUT_OF_RANGE)
def outside_the_range(group: MissGroup) -> Explanation:
    shape = f", {group.change.after}," if group.change.after else ""
    condition = sensitive.expression(names.plain(group.failure.guard)) if group.failure else ""
    return Explanation(
        "It is dynamic already. Remove the condition on its size from the code, or warm up on both "
        "sides of it." + group.torch_hint,
        fill("the shape of {}{} is outside what its dynamic graph covers", group.subject, shape),
        remark=fill("That graph assumed {}.", condition) if condition else "",
        fixes=(fixes.NO_DUCK_SIZING,) if " == " in condition else (),
    )


@rules.register(Cause.SHAPE, Aspect.EACH_PARAMETER)
def each_parameter(group: MissGroup) -> Explanation:
    return Explanation(
        "Pass all the parameters in one list, and loop over them inside the compiled function: "
        "that is one graph. Parameters cannot be padded.",
        remark="It is a parameter, and each shape of parameter takes a graph.",
        fixes=(fixes.ALL_DYNAMIC,),
    )


@rules.register(Cause.SHAPE, Aspect.RANK)
def other_rank(group: MissGroup) -> Explanation:
    advice = "Give {} the same number of dimensions in every call, or warm up with each."
    return Explanation(fill(advice, group.subject))


@rules.register(Cause.SHAPE, Aspect.DYNAMIC_DIMS)
def other_dynamic_dimensions(group: MissGroup) -> Explanation:
    return Explanation("Use the same `dynamic=` and `mark_dynamic` in both runs.")


@rules.register(Cause.SHAPE, Aspect.DIM_MARKS)
def other_marks(group: MissGroup) -> Explanation:
    return Explanation(
        "Mark the same dimensions in every call, the warm-up included. A mark stays on its tensor.",
        fill("{} has other marks from mark_dynamic, or its kin, than before", group.subject),
    )


@rules.register(Cause.SHAPE)
def refused_by_artifact(group: MissGroup) -> Explanation | None:
    if not any("artifact" in call.context for call in group.calls):
        return None
    advice = "An artifact never compiles again. Use mark_dynamic on {}, or build one a shape."
    return Explanation(fill(advice, group.subject))


@rules.register(Cause.SHAPE)
def other_weights(group: MissGroup) -> Explanation | None:
    if group.change.aspect != Aspect.WEIGHTS and "on a parameter" not in group.torch_hint:
        return None
    return Explanation(
        "Weights cannot be padded, and mark_dynamic does not reach them. Warm up with each size, "
        "or compile the model that holds them all. what_if measures whether they can be dynamic.",
        remark="Modules whose weights differ in size share this code, and each size takes a graph.",
        fixes=(*_dynamic_shape_fixes(group), fixes.ALL_DYNAMIC),
    )


@rules.register(Cause.SHAPE)
def specialized_dimension(group: MissGroup) -> Explanation | None:
    if not group.specialization:
        return None
    return Explanation(
        fill(
            "Marking it dynamic cannot help while that line stays. Pad {} to a few sizes, which "
            "wm.buckets chooses. If the line is a loop, compile its body and loop outside.",
            group.subject,
        ),
        remark=fill(
            "It cannot be dynamic: {} needs the exact size.",
            describe_specialization(group.specialization),
        ),
        fixes=_dynamic_shape_fixes(group),
    )


@rules.register(Cause.SHAPE)
def to_or_from_size_one(group: MissGroup) -> Explanation | None:
    """Advise on a size of 1, which Dynamo specializes on even where sizes are dynamic."""
    is_one = all(one.recompile and _has_size_one(one) for one in group.attributions)
    if not is_one or group.is_static:
        return None
    return Explanation(
        "Warm up with size 1 and with a larger size, or mark the dimension with "
        "torch._dynamo.decorators.mark_unbacked.",
        remark="A size of 1 gets a graph of its own, even with dynamic=True.",
        fixes=(*_dynamic_shape_fixes(group), fixes.SIZE_ONE_IN_DYNAMIC_GRAPHS),
    )


@rules.register(Cause.SHAPE)
def new_shape(group: MissGroup) -> Explanation:
    dims = sorted({dim for one in group.attributions for dim in changed_dims(one)})
    which = f"{'dims' if dims[1:] else 'dim'} {prose.listing(dims)}" if dims else "the dimension"
    advice = fill(
        "Make {} of {} dynamic from the first call: what_if measures whether that works here. Or "
        "pad it to a few sizes, which wm.buckets chooses.",
        which,
        group.subject,
    )
    return Explanation(
        advice + _advise_padding(group),
        remark="With dynamic=False, each shape takes a graph." if group.is_static else "",
        fixes=_dynamic_shape_fixes(group),
    )


@rules.register(Cause.STRIDE)
def other_layout(group: MissGroup) -> Explanation:
    # `.contiguous()` leaves the stride of a dimension of size 1 as it is, and guards check it.
    compiled = group.first.compiled
    has_size_one = any(
        1 in one.shape and names.source_name(one.source, compiled) == group.change.subject
        for one in compiled.inputs
    )
    how = "clone(memory_format=torch.contiguous_format)" if has_size_one else "contiguous()"
    return Explanation(
        fill("Give {} one memory layout, for example with `.{}`.", group.subject, how)
    )


@rules.register(Cause.DTYPE)
def other_dtype(group: MissGroup) -> Explanation:
    advice = "Convert {} to one dtype before the call, or warm up with each."
    return Explanation(fill(advice, group.subject))


@rules.register(Cause.DEVICE)
def other_device(group: MissGroup) -> Explanation:
    advice = "Move {} to one device before the call, or warm up on each."
    return Explanation(fill(advice, group.subject))


def _has_size_one(attribution: Attribution) -> bool:
    change = attribution.change
    return change.dim is None and any("1" in sizes for sizes in changed_sizes(change).values())


def _advise_padding(group: MissGroup) -> str:
    """If the frame hit the recompile limit, describe the best padding that stays within it."""
    compiled, trace = group.first.compiled, group.trace
    is_at_limit = any(one.limit and one.frame == compiled.frame for one in trace.compiles)
    if not (is_at_limit and trace.calls):
        return ""
    # Imported here because it loads NumPy, which most traces never need.
    from whymiss.compiles.buckets.recorded import padding_for

    callers = (call.function for call in trace.calls if compiled.id in call.compiles)
    if not (best := padding_for(trace, next(callers, ""))):
        return ""
    sizes = (fill("{} to {}", name, prose.listing(edges)) for name, edges in best.edges)
    return fill(
        " To stay within the recompile limit, pad {}. Then {} of these calls' work is padding.",
        sensitive.joined("; ", sizes),
        f"{best.waste:.0%}",
    )


def _dynamic_shape_fixes(group: MissGroup) -> tuple[fixes.CompileFix, ...]:
    """Return the fix that makes each resized tensor dynamic, in resume functions too."""
    changes = [one.change for one in group.attributions]
    wanted = {name for change in changes for name in (change.subject, *change.other_subjects)}
    sources = [
        tensor.source
        for side in group.compared_compiles
        for tensor in side.inputs
        if names.source_name(tensor.source, side) in wanted
    ]
    for attribution in group.consequences:
        if attribution.baseline:
            sources += differences.resized_sources(attribution.baseline, attribution.compiled)
    return (fixes.dynamic(group.change.subject, sources),) if sources else ()
