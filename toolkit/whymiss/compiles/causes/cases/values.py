"""Cases in which a Python value changed. The advice depends on what the code does with it."""

import re

from whymiss import prose, quotes
from whymiss.compiles import fixes, graphs, guards, names
from whymiss.compiles.causes import differences
from whymiss.compiles.causes.cases.story import (
    Account,
    Cases,
    Story,
    describe_pin,
)
from whymiss.compiles.causes.recompiles import root_causes
from whymiss.findings import Cause
from whymiss.quotes import Quote, say

cases = Cases()

_NUMBER = re.compile(r"-?[\d.]+(e[-+]?\d+)?")
# What a line does with a name, which stands at the @.
_USES = {
    "mutated": r"@\.(?:append|extend|insert|add|update|setdefault|pop\w*)\("
    r"|^\S*@(?:\[.*\])? *[-+*]=",
    "stored in": r"^\S*@\[.*\] *=[^=]",
    "assigned": r"\.@ *=[^=]",
    "loop": r"\brange\([^:]*@",
    "branch": r"\b(?:if|elif|while|assert)\b(?:(?!\belse\b)[^:])*@",
    "slice": r"\[[^\]]*:[^\],]*@[^\]]*\]|\[[^\]]*@[^\],]*:",
    "index": r"[\w)\]]\[[^\]]*@",
    "size": r"\b(?:view|reshape|expand|repeat\w*|narrow|split|chunk|topk|pad|arange|eye"
    r"|(?:new_)?(?:zeros|ones|empty|full|randn?))\([^=]*@",
    "arithmetic": r"[-+*/%] *[\w.]*@|@ *[-+*/%](?!=)",
}


@cases.of(Cause.VALUE, "selects")
def picks_an_item(story: Story) -> Account:
    baseline = story.first.baseline or story.first.compiled
    item = root_causes.selected_item(story.change, baseline, story.first.compiled)
    holder = quotes.expression(re.sub(r"(\[[^\[]*\]|\.\w+)$", "", item))
    return Account(
        say(
            "Pick the item outside the compiled code and pass it in, or compile the code that "
            "holds all of {}. An index or a key cannot be dynamic.",
            holder,
        ),
        remark=say("It picks an item of {}, and a graph is tied to the item.", holder),
    )


@cases.of(Cause.VALUE, "length", "keys")
def grown_by_the_function(story: Story) -> Account | None:
    if not _uses(story) & {"mutated", "stored in"}:
        return None
    return Account(
        say(
            "Move the line that changes {} out of the compiled function: return the value, and "
            "append or store it in the caller.",
            story.subject,
        ),
        remark="The compiled function changes it itself, so every call finds it different.",
    )


@cases.of(Cause.VALUE, "length", "keys", "value")
def hooks(story: Story) -> Account | None:
    if not story.change.subject.endswith("_hooks"):
        return None
    return Account("Register hooks before the first call, and keep them.")


@cases.of(Cause.VALUE, "length", "keys")
def other_keys(story: Story) -> Account | None:
    clause = keys_clause(story)
    kinds = {differences.classes(side).get(story.change.subject, "") for side in story.sides}
    if not (clause or story.change.aspect == "keys" or any("dict" in k.lower() for k in kinds)):
        return None
    advice = "Give {} the same keys, in the same order, in every call."
    return Account(say(advice, story.subject), clause)


@cases.of(Cause.VALUE, "length")
def other_length(story: Story) -> Account:
    subject = story.change.subject
    inputs = (names.of_source(one.source, side) for side in story.sides for one in side.inputs)
    holds_tensors = any(re.fullmatch(rf"{re.escape(subject)}\[\d+\]", name) for name in inputs)
    other_way = ", or stack its tensors into one" if holds_tensors else ", or warm up with each"
    return Account(say("Keep the length of {} fixed{}.", story.subject, other_way))


@cases.of(Cause.VALUE, "type")
def other_type(story: Story) -> Account:
    kinds = f"{story.change.before} {story.change.after}"
    how = ": convert a numpy scalar with float() or int()" if "numpy." in kinds else ""
    return Account(say("Give {} the same type in every call{}.", story.subject, how))


@cases.of(Cause.VALUE, "object")
def other_object(story: Story) -> Account:
    advice = "Dynamo compares {} by identity. Make it once and reuse it, or warm up with each."
    return Account(say(advice, story.subject), say("{} is a different object", story.subject))


@cases.of(Cause.VALUE, "aliasing")
def same_tensor_twice(story: Story) -> Account:
    return Account(
        "Pass distinct tensors every time, or the same one every time.",
        say("{} are the same tensor in one call and not in another", story.subject),
    )


@cases.of(Cause.VALUE, "overlap")
def overlapping_views(story: Story) -> Account:
    return Account(
        "The function writes to views of one tensor. Pass views that never overlap, or clone one.",
        say("{} overlap in memory in one call and not in another", story.subject),
    )


@cases.of(Cause.VALUE, "iterator")
def other_iterator(story: Story) -> Account:
    return Account(say("Take items from {} in the caller, and pass them in.", story.subject))


@cases.of(Cause.VALUE, "value")
def loop_count(story: Story) -> Account | None:
    if "loop" not in _uses(story):
        return None
    return Account(
        "Compile the loop's body and keep the loop outside, or use one count.",
        remark="It counts a loop, which Dynamo unrolls into the graph.",
    )


@cases.of(Cause.VALUE, "value")
def number(story: Story) -> Account | None:
    if not _NUMBER.fullmatch(story.change.before or ""):
        return None
    uses, subject = _uses(story), story.subject
    opened = _left_open(story)
    if "branch" in uses:
        advice = "A branch tests {}. Make the test in the caller and pass its result, or warm up."
        return Account(say(advice, subject), fixes=opened)
    if story.pin:
        remark = say("It cannot be dynamic: {} needs its value.", describe_pin(story.pin))
        return Account(
            say("Keep {} to a few values, and warm up with each.", subject), remark=remark
        )
    if opened and uses & {"slice", "index", "size", "mutated"}:
        role = "is a counter" if "mutated" in uses else "is a size or an index"
        advice = "{} {}, so make it a dynamic integer with `{}`."
        return Account(say(advice, subject, role, Quote(opened[0].line)), fixes=opened)
    if uses - {"assigned"} == {"arithmetic"}:
        advice = "Hold {} in a tensor, so that its value is not part of the graph."
        return Account(say(advice, subject), fixes=opened)
    advice = "Keep {} fixed, or warm up with each value. If only arithmetic uses it, pass a tensor."
    return Account(say(advice, subject), fixes=opened)


@cases.of(Cause.VALUE, "requires_grad")
def frozen_or_thawed(story: Story) -> Account:
    return Account("Each choice of tensors that need gradients takes a graph. Warm up with each.")


@cases.of(Cause.VALUE)
def other_value(story: Story) -> Account:
    if story.change.before == "None" and "assigned" in _uses(story):
        return Account(say("The first call fills in {}. Set it before compiling.", story.subject))
    advice = say("Keep {} fixed, or warm up with each value that it will take.", story.subject)
    return Account(advice + story.torch_hint)


def keys_clause(story: Story) -> str:
    """The keys that a container gained and lost, or nothing if guards do not show them."""
    added: dict[str, None] = {}
    removed: dict[str, None] = {}
    for charge in story.charges[:20]:
        if charge.baseline:
            new, gone = differences.of_keys(charge.change.subject, charge.baseline, charge.compiled)
            added |= dict.fromkeys(key for key in new if key.startswith("'"))
            removed |= dict.fromkeys(key for key in gone if key.startswith("'"))
    parts = [
        say(
            "{} the {} {}",
            verb,
            "keys" if len(keys) > 1 else "key",
            prose.listing(map(Quote, keys)),
        )
        for verb, keys in (("gained", added), ("lost", removed))
        if keys
    ]
    return say("{} {}", story.subject, quotes.joined(" and ", parts)) if parts else ""


def _left_open(story: Story) -> tuple[fixes.CompileFix, ...]:
    """The fixes that make an integer dynamic."""
    if not re.fullmatch(r"-?\d+", story.change.before):
        return ()
    sources = [
        source
        for side in story.sides
        for source in guards.types(side.guards)
        if names.across_layers(names.of_source(source, side))
        == names.across_layers(story.change.subject)
    ]
    dynamic = (fixes.dynamic(story.change.subject, sources),) if sources else ()
    on_module = "allow_unspec_int_on_nn_module" in story.torch_hint
    return (fixes.OPEN_MODULE_INTEGERS, *dynamic) if on_module else dynamic


def _uses(story: Story) -> set[str]:
    """What the traced lines do with the value, as far as they use its own name."""
    name = re.findall(r"[A-Za-z_]\w*", story.change.subject)[-1:]
    lines = {story.source_line.partition("  # ")[0], story.pin.code if story.pin else ""}
    lines.update(line for side in story.sides[:2] for line in graphs.source_code(side))
    # A lambda's line holds the rest of its statement too.
    bodies = (re.sub(r".*?\blambda\b[^:]*: *", "", line[:500]).replace("@", "*") for line in lines)
    marked = [
        re.sub(rf"(?:\['{word}'\]|\[\"{word}\"\]|\b{word}\b)", "@", body)
        for body in bodies
        for word in name
    ]
    return {use for use, pattern in _USES.items() if any(re.search(pattern, one) for one in marked)}
