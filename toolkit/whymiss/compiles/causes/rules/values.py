"""Rules for a change in a Python value. The advice depends on what the code does with it."""

import re

from whymiss import prose, sensitive
from whymiss.changes import Aspect
from whymiss.compiles import fixes, graphs, guards, names
from whymiss.compiles.causes import differences, recompiles
from whymiss.compiles.causes.rules.base import (
    Explanation,
    MissGroup,
    RuleSet,
    describe_specialization,
)
from whymiss.findings import Cause
from whymiss.sensitive import Sensitive, fill

rules = RuleSet()

_NUMBER = re.compile(r"-?[\d.]+(e[-+]?\d+)?")
_INTEGER = re.compile(r"-?\d+")
_AN_ARGUMENT = r"\((?:[^()=]|\([^()]*\))*(?:\([^()]*)?@"
_ARITHMETIC = r"[\w. +*/%-]*"
# The ways that a source line can use a variable, whose name has been replaced by @.
_USES = {
    "mutated": r"@\.(?:append|extend|insert|add|update|setdefault|pop\w*)\("
    r"|^\S*@(?:\[.*\])? *[-+*]=",
    "stored in": r"^\S*@\[.*\] *=[^=]",
    "loop": rf"\brange{_AN_ARGUMENT}",
    "branch": r"\b(?:if|elif|while|assert)\b(?:(?!\belse\b)[^:])*@",
    "slice": r"\[[^\]]*:[^\],]*@[^\]]*\]|\[[^\]]*@[^\],]*:",
    "index": rf"[\w)\]]\[(?:(?:[^\]()]|\([^()]*\))*,)?{_ARITHMETIC}@{_ARITHMETIC}[,\]]",
    "size": r"\b(?:view|reshape|expand|repeat\w*|narrow|split|chunk|topk|pad|arange|eye"
    rf"|(?:new_)?(?:zeros|ones|empty|full|randn?)){_AN_ARGUMENT}",
    "arithmetic": r"[-+*/%] *[\w.]*@|@ *[-+*/%](?!=)",
}


@rules.register(Cause.VALUE, Aspect.FILLED)
def filled_by_the_code(group: MissGroup) -> Explanation:
    return Explanation(
        "Warm up with two calls.",
        fill("the compiled code itself filled in {}", group.subject),
        remark="One graph fills it, and another uses it."
        + group.describe_other_changes(lambda other: other.cause not in (Cause.SHAPE, Cause.VALUE)),
        is_expected=True,
    )


@rules.register(Cause.VALUE, Aspect.INDEX)
def index_or_key(group: MissGroup) -> Explanation:
    baseline = group.first.baseline or group.first.compiled
    item = recompiles.find_indexed_item(group.change, baseline, group.first.compiled)
    container = sensitive.expression(re.sub(r"(\[[^\[]*\]|\.\w+)$", "", item))
    return Explanation(
        fill(
            "Pick the item outside the compiled code and pass it in, or compile the code that "
            "holds all of {}. An index or a key cannot be dynamic.",
            container,
        ),
        remark=fill("It picks an item of {}, and a graph is tied to the item.", container),
    )


@rules.register(Cause.VALUE, Aspect.LENGTH, Aspect.KEYS)
def mutated_container(group: MissGroup) -> Explanation | None:
    if not _find_uses(group) & {"mutated", "stored in"}:
        return None
    return Explanation(
        fill(
            "Move the line that changes {} out of the compiled function: return the value, and "
            "append or store it in the caller.",
            group.subject,
        ),
        remark="The compiled function changes it itself, so every call finds it different.",
    )


@rules.register(Cause.VALUE, Aspect.LENGTH, Aspect.KEYS, Aspect.VALUE)
def other_hooks(group: MissGroup) -> Explanation | None:
    if not group.change.subject.endswith("_hooks"):
        return None
    return Explanation("Register hooks before the first call, and keep them.")


@rules.register(Cause.VALUE, Aspect.LENGTH, Aspect.KEYS)
def other_keys(group: MissGroup) -> Explanation | None:
    clause = describe_key_changes(group)
    kinds = {
        differences.guarded_classes(side).get(group.change.subject, "")
        for side in group.compared_compiles
    }
    if not (
        clause or group.change.aspect == Aspect.KEYS or any("dict" in k.lower() for k in kinds)
    ):
        return None
    advice = "Give {} the same keys, in the same order, in every call."
    return Explanation(fill(advice, group.subject), clause)


@rules.register(Cause.VALUE, Aspect.LENGTH)
def other_length(group: MissGroup) -> Explanation:
    subject = group.change.subject
    inputs = (
        names.source_name(one.source, side)
        for side in group.compared_compiles
        for one in side.inputs
    )
    holds_tensors = any(re.fullmatch(rf"{re.escape(subject)}\[\d+\]", name) for name in inputs)
    other_way = ", or stack its tensors into one" if holds_tensors else ", or warm up with each"
    return Explanation(fill("Keep the length of {} fixed{}.", group.subject, other_way))


@rules.register(Cause.VALUE, Aspect.TYPE, Aspect.VALUE, Aspect.OBJECT)
def altered_module(group: MissGroup) -> Explanation | None:
    """Advise on a module that has another class or another `forward` than the graph's."""
    change = group.change
    sources = (
        source for side in group.compared_compiles[:2] for source in guards.types(side.guards)
    )
    is_module = change.aspect == Aspect.TYPE and any(
        re.search(r"\._modules\['\w+'\]$", source)
        and names.source_name(source, group.first.compiled) == change.subject
        for source in sources
    )
    if change.aspect == Aspect.TYPE and "Parametrized" in f"{change.before} {change.after}":
        return Explanation(
            "Apply weight_norm and other parametrizations before the first call. Each gives its "
            "module a class of its own, so blocks cannot share a graph: compile the whole model, "
            "or call torch.nn.utils.parametrize.remove_parametrizations for inference."
        )
    if not (is_module or change.subject.endswith(".forward")):
        return None
    return Explanation(
        "The module was replaced or wrapped, as by accelerate's hooks or by quantizing. Do that "
        "before the first call. If modules that differ so share this code, each kind needs a graph."
    )


@rules.register(Cause.VALUE, Aspect.TYPE)
def other_type(group: MissGroup) -> Explanation:
    sides = group.compared_compiles[:2]
    classes = [differences.guarded_classes(side).get(group.change.subject) for side in sides]
    if classes[1:] and classes[0] and classes[0] == classes[1]:
        return Explanation(
            "Define the class once, and not in a loop, a function or a cell that runs again.",
            remark="The classes have one name, and are different objects.",
        )
    if group.change.subject == "self":
        return Explanation(
            "Give each class a method of its own, or compile the code that calls them all.",
            remark="Classes that inherit one method share its recompile limit.",
        )
    kinds = f"{group.change.before} {group.change.after}"
    how = ": convert a numpy scalar with float() or int()" if "numpy." in kinds else ""
    return Explanation(fill("Give {} the same type in every call{}.", group.subject, how))


@rules.register(Cause.VALUE, Aspect.OBJECT)
def other_object(group: MissGroup) -> Explanation:
    advice = "Dynamo compares {} by identity. Make it once and reuse it, or warm up with each."
    return Explanation(fill(advice, group.subject), fill("{} is a different object", group.subject))


@rules.register(Cause.VALUE, Aspect.ALIASING)
def same_tensor_twice(group: MissGroup) -> Explanation:
    return Explanation(
        "Pass distinct tensors every time, or the same one every time.",
        fill("{} are the same tensor in one call and not in another", group.subject),
    )


@rules.register(Cause.VALUE, Aspect.OVERLAP)
def overlapping_views(group: MissGroup) -> Explanation:
    return Explanation(
        "The function writes to views of one tensor. Pass views that never overlap, or clone one.",
        fill("{} overlap in memory in one call and not in another", group.subject),
    )


@rules.register(Cause.VALUE, Aspect.ITERATOR)
def other_iterator(group: MissGroup) -> Explanation:
    return Explanation(fill("Take items from {} in the caller, and pass them in.", group.subject))


@rules.register(Cause.VALUE, Aspect.VALUE)
def loop_count(group: MissGroup) -> Explanation | None:
    if "loop" not in _find_uses(group):
        return None
    return Explanation(
        "Compile the loop's body and keep the loop outside, or use one count.",
        remark="It counts a loop, which Dynamo unrolls into the graph.",
    )


@rules.register(Cause.VALUE, Aspect.VALUE)
def other_number(group: MissGroup) -> Explanation | None:
    if not _NUMBER.fullmatch(group.change.before or ""):
        return None
    uses, subject = _find_uses(group), group.subject
    dynamic_fixes = _dynamic_integer_fixes(group)
    if "branch" in uses:
        advice = "A branch tests {}. Make the test in the caller and pass its result, or warm up."
        return Explanation(fill(advice, subject), fixes=dynamic_fixes)
    if group.failure and re.search(r" [<>]=? ", group.failure.guard) and not dynamic_fixes:
        advice = "{} is dynamic already, but the code tests it. Warm up on both sides of the test."
        return Explanation(fill(advice, subject))
    if group.specialization:
        remark = fill(
            "It cannot be dynamic: {} needs its value.",
            describe_specialization(group.specialization),
        )
        return Explanation(
            fill("Keep {} to a few values, and warm up with each.", subject), remark=remark
        )
    if dynamic_fixes and "index" in uses:
        advice = "Hold {} in a tensor of one element, and index with index_select or index_copy_."
        remark = "It is an index, and Dynamo needs the value of an index that is an integer."
        return Explanation(fill(advice, subject), remark=remark)
    if dynamic_fixes and uses & {"slice", "size", "mutated"}:
        role = "is a counter" if "mutated" in uses else "is a size or a slice's bound"
        advice = "{} {}, so make it a dynamic integer with `{}`."
        return Explanation(
            fill(advice, subject, role, Sensitive(dynamic_fixes[0].line)), fixes=dynamic_fixes
        )
    if uses == {"arithmetic"}:
        advice = "Hold {} in a tensor, so that its value is not part of the graph."
        return Explanation(fill(advice, subject), fixes=dynamic_fixes)
    advice = "Keep {} fixed, or warm up with each value. If only arithmetic uses it, pass a tensor."
    return Explanation(fill(advice, subject), fixes=dynamic_fixes)


@rules.register(Cause.VALUE, Aspect.REQUIRES_GRAD)
def other_requires_grad(group: MissGroup) -> Explanation:
    return Explanation(
        "Each choice of tensors that need gradients takes a graph. Warm up with each."
    )


@rules.register(Cause.VALUE)
def other_value(group: MissGroup) -> Explanation:
    advice = (
        "Keep {} fixed, or warm up with each value. If it takes many, read it in the caller and "
        "pass in tensors."
    )
    return Explanation(fill(advice, group.subject) + group.torch_hint)


def describe_key_changes(group: MissGroup) -> str:
    """Describe the keys that a container gained and lost. Empty if guards do not show them."""
    added: dict[str, None] = {}
    removed: dict[str, None] = {}
    for attribution in group.attributions[:20]:
        if attribution.baseline:
            new, gone = differences.diff_container_keys(
                attribution.change.subject, attribution.baseline, attribution.compiled
            )
            added |= dict.fromkeys(key for key in new if key.startswith("'"))
            removed |= dict.fromkeys(key for key in gone if key.startswith("'"))
    parts = [
        fill(
            "{} the {} {}",
            verb,
            "keys" if len(keys) > 1 else "key",
            prose.listing(map(Sensitive, keys)),
        )
        for verb, keys in (("gained", added), ("lost", removed))
        if keys
    ]
    return fill("{} {}", group.subject, sensitive.joined(" and ", parts)) if parts else ""


def _dynamic_integer_fixes(group: MissGroup) -> tuple[fixes.CompileFix, ...]:
    """Return the fixes that make an integer dynamic, unless it is so already."""
    is_dynamic = all(
        one.baseline and one.change.subject in differences.dynamic_values(one.baseline)
        for one in group.attributions
    )
    if is_dynamic or not _INTEGER.fullmatch(group.change.before):
        return ()
    # One setting lists them all, and any that stayed static would force the same compiles.
    with_it = (
        one for each in group.attributions if each.recompile for one in each.recompile.changes
    )
    integers = {
        names.across_layers(one.subject)
        for one in (group.change, *with_it)
        if one.aspect == Aspect.VALUE and _INTEGER.fullmatch(one.before or "")
    }
    sources = [
        source
        for side in group.compared_compiles
        for source in guards.types(side.guards)
        if names.across_layers(names.source_name(source, side)) in integers
    ]
    dynamic = (fixes.dynamic(group.change.subject, sources),) if sources else ()
    on_module = "allow_unspec_int_on_nn_module" in group.torch_hint
    return (fixes.OPEN_MODULE_INTEGERS, *dynamic) if on_module else dynamic


def _find_uses(group: MissGroup) -> set[str]:
    """Find how the traced lines use the value, as keys of `_USES`. Aliases are not followed."""
    name = re.findall(r"[A-Za-z_]\w*", group.change.subject)[-1:]
    lines = {
        group.source_line.partition("  # ")[0],
        group.specialization.code if group.specialization else "",
    }
    lines.update(line for side in group.compared_compiles[:2] for line in graphs.source_code(side))
    # A lambda's line holds the rest of its statement too.
    bodies = (re.sub(r".*?\blambda\b[^:]*: *", "", line[:500]).replace("@", "*") for line in lines)
    marked = [
        re.sub(rf"(?:\['{word}'\]|\[\"{word}\"\]|\b{word}\b)", "@", body)
        for body in bodies
        for word in name
    ]
    return {use for use, pattern in _USES.items() if any(re.search(pattern, one) for one in marked)}
