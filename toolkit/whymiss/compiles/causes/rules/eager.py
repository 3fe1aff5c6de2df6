"""Rules for code that ran outside a graph: eager calls, ignored hooks and graph breaks."""

import re

from whymiss import prose, sensitive
from whymiss.changes import Aspect
from whymiss.compiles import fixes, names
from whymiss.compiles.causes import phrases
from whymiss.compiles.causes.rules.base import Explanation, MissGroup, RuleSet
from whymiss.compiles.read import torch_messages
from whymiss.findings import Cause
from whymiss.sensitive import Sensitive, fill

rules = RuleSet()

_RESET = "torch.compiler.reset()"

# torch gives these for many breaks, and they say nothing of this one.
_GENERIC_HINT = re.compile(
    r"Avoid calling|file an issue|Dynamo bug|may be possible to write|Apply `@"
)


@rules.register(Cause.RECOMPILE_LIMIT)
def recompile_limit(group: MissGroup) -> Explanation:
    recompile, count = group.first.recompile, len(group.calls)
    then = f"{prose.count(count, 'call') if count else 'new cases'} then ran eagerly"
    if group.first.compiled.error:
        then = "torch raised"
    advice = (
        "Remove the cause of the recompiles. Raise torch._dynamo.config.recompile_limit only if "
        "the cases are few and known."
    )
    why = (
        fill(" as {} kept changing", phrases.describe_subject(recompile.changes[0]))
        if recompile
        else ""
    )
    if group.change.aspect == Aspect.SHARED_FRAME:
        why = " as different models or functions share one wrapper, and so its limit"
        advice = "Raise torch._dynamo.config.recompile_limit to cover them all."
    summary = fill("{} reached {}{}, and {}.", group.change.subject, group.change.after, why, then)
    return Explanation(advice, summary=summary)


@rules.register(Cause.COMPILE_ERROR)
def compile_error(group: MissGroup) -> Explanation:
    kind, _, message = group.first.compiled.error.partition(": ")
    reason = Sensitive(f" ({prose.shorten(message.splitlines()[0])})", "") if message else ""
    return Explanation(
        "The evidence has torch's message. Check first that it runs eagerly.",
        summary=fill("Compiling {} failed with {}{}.", group.function, kind, reason),
    )


@rules.register(Cause.WRONG_HIT, Aspect.HOOK)
def ignored_hook(group: MissGroup) -> Explanation:
    modules = prose.listing(
        map(sensitive.expression, (group.change.subject, *group.change.other_subjects)), 3
    )
    summary = fill(
        "There is a hook on {}, and the graph of {} was compiled without one. torch does not check "
        "for that, so {} left the hook out, and may differ from eager.",
        modules,
        group.function,
        prose.count(len(group.calls), "call"),
    )
    advice = (
        f"Set `{fixes.GUARD_HOOKS.line}` before compiling, so that torch checks. If only one "
        f"module uses this graph, it is enough to register hooks first, or to call {_RESET} after."
    )
    return Explanation(advice, summary=summary, fixes=(fixes.GUARD_HOOKS,))


@rules.register(Cause.WRONG_HIT, Aspect.UNGUARDED)
def unguarded_value(group: MissGroup) -> Explanation:
    advice = f"Call {_RESET} after each change. If it changes often, pass its value in."
    return _stale_value(group, "torch has no guard on it", advice)


@rules.register(Cause.WRONG_HIT, Aspect.GUARD_DROPPED)
def dropped_guard(group: MissGroup) -> Explanation:
    advice = f"Have guard_filter_fn keep the guard on it, or call {_RESET} after each change."
    return _stale_value(group, "its guard was dropped", advice)


@rules.register(Cause.WRONG_HIT, Aspect.GUARD_SKIPPED)
def skipped_guard(group: MissGroup) -> Explanation:
    advice = "Warm up with this case too, before you set skip_guard_eval_unsafe."
    return _stale_value(group, "skip_guard_eval_unsafe left its guard unchecked", advice)


def _stale_value(group: MissGroup, why: str, advice: str) -> Explanation:
    summary = fill(
        "{}, and {}. So {} of {} used the old value, and may differ from eager.",
        group.clause,
        why,
        prose.count(len(group.calls), "call"),
        group.function,
    )
    return Explanation(advice, summary=summary)


@rules.register(Cause.EAGER, Aspect.STANCE)
def stance(group: MissGroup) -> Explanation:
    name = group.change.after
    if name == "eager_then_compile":
        why = f"the stance {name} runs a first call that way, to learn which sizes vary"
        return Explanation("", summary=_ran_eagerly(group, why), is_expected=True)
    if name == "force_eager":
        why, advice = "turns compiling off", "Set the stance back to 'default'."
    else:
        why = "forbids a recompile, and no graph fitted"
        advice = "Warm up with such inputs before setting the stance."
    return Explanation(advice, summary=_ran_eagerly(group, f"the stance {name} {why}"))


@rules.register(Cause.EAGER, Aspect.DISPATCH_MODE)
def dispatch_mode(group: MissGroup) -> Explanation:
    mode = group.change.after
    why = f"Dynamo compiles nothing under a dispatch mode such as {mode}"
    later = sum("dispatch_mode" not in call.context for call in group.calls)
    return Explanation(
        f"Use {mode} on the function that is not compiled, or call {_RESET} after it.",
        summary=_ran_eagerly(group, why),
        remark="It then skips the function for good, even outside that mode." if later else "",
    )


@rules.register(Cause.EAGER, Aspect.TURNED_OFF)
def turned_off(group: MissGroup) -> Explanation:
    return Explanation(
        f"Unset it and TORCH_COMPILE_DISABLE, then call {_RESET}.",
        summary=_ran_eagerly(group, f"{group.change.after} was set"),
    )


@rules.register(Cause.EAGER, Aspect.DISABLED)
def disabled_function(group: MissGroup) -> Explanation:
    return Explanation(
        "Remove the decorator, or do not compile it.",
        summary=_ran_eagerly(group, "it is marked with torch.compiler.disable"),
    )


@rules.register(Cause.EAGER, Aspect.SKIP_RULES)
def skipped_code(group: MissGroup) -> Explanation:
    return Explanation(
        "Call it from a function of your own, and compile that.",
        summary=_ran_eagerly(group, "Dynamo does not start a graph in that library's code"),
    )


@rules.register(Cause.EAGER, Aspect.WRAPPER)
def skipped_inside_wrapper(group: MissGroup) -> Explanation:
    why = (
        f"its own code breaks the graph, and Dynamo then skips the {group.change.subject} inside, "
        "as it starts no graph in torch.nn's own modules"
    )
    return Explanation(
        "Compile the module before wrapping it, or give it a forward of your own.",
        summary=_ran_eagerly(group, why),
    )


@rules.register(Cause.EAGER, Aspect.GRAPH_BREAK)
def emptied_by_graph_break(group: MissGroup) -> Explanation:
    why = f"the graph break at {group.change.after} left nothing to compile, then or later"
    return Explanation("Mend that break.", summary=_ran_eagerly(group, why))


@rules.register(Cause.EAGER, Aspect.SUPPRESSED_ERROR)
def error_suppressed(group: MissGroup) -> Explanation:
    return Explanation(
        "Turn off torch._dynamo.config.suppress_errors to see it raised.",
        summary=_ran_eagerly(group, "compiling failed and the error was suppressed"),
    )


@rules.register(Cause.EAGER, Aspect.EMPTY_PATH)
def path_with_nothing_to_compile(group: MissGroup) -> Explanation:
    why = "one call took a path with no operation on tensors, and Dynamo skips it from then on"
    return Explanation(
        "Make that test in the caller, so that the compiled function always has work to do.",
        summary=_ran_eagerly(group, why),
    )


@rules.register(Cause.EAGER, Aspect.NO_OPERATIONS)
def nothing_to_compile(group: MissGroup) -> Explanation:
    return Explanation(
        "Compile the function that does the work on tensors.",
        summary=_ran_eagerly(group, "Dynamo found no operation on tensors in it"),
    )


@rules.register(Cause.EAGER)
def unknown_reason(group: MissGroup) -> Explanation:
    why = (
        "Dynamo skips it, for a reason that is unknown. It may use no tensor, or an earlier call "
        "met the recompile limit, a break that cannot be resumed, or a dispatch mode"
    )
    return Explanation(
        f"Call {_RESET} and record from the first call.", summary=_ran_eagerly(group, why)
    )


def _ran_eagerly(group: MissGroup, why: str) -> str:
    return f"{prose.count(len(group.calls), 'call')} of {group.function} ran no graph: {why}."


@rules.register(Cause.GRAPH_BREAK)
def graph_break(group: MissGroup) -> Explanation:
    """Advise on a graph break. What can be done depends on whether the line is the user's own."""
    found = group.first.graph_break
    assert found
    hints = torch_messages.hints(found.message)
    hint = next((one for one in hints if not _GENERIC_HINT.search(one)), "")
    suggested = fixes.named_in(" ".join(hints))
    if library := names.library_of(found.file):
        advice = (
            f"This line belongs to {library}, so it cannot be moved. Call that code outside the "
            "compiled function, or compile the parts around it."
        )
    elif set(suggested) & {fixes.CAPTURE_SCALARS, fixes.CAPTURE_DYNAMIC_OUTPUTS}:
        advice = "Keep the value in tensors, or let the graph hold it."
    elif "branch" in found.reason.lower():
        advice = "Choose with torch.where or torch.cond, or make the test in the caller."
    else:
        advice = "Move the line out of the compiled function."
    if suggested and library:
        advice = f"This line belongs to {library}, so it cannot be moved."
    if hint:
        advice += Sensitive(f" torch suggests: {hint}", "")
    return Explanation(
        advice, summary=_summarize_break(group, Sensitive(found.reason)), fixes=suggested
    )


def _summarize_break(group: MissGroup, reason: str) -> str:
    function = names.whole_function_name(group.first.compiled)
    if group.change.aspect == Aspect.ABANDONED:
        sentence = "Dynamo cannot resume after this line ({}), so all of {} runs eagerly."
        return fill(sentence, reason, function)
    resumes = len({one.compiled.id for one in group.consequences})
    more = f", which took {prose.count(resumes, 'more compile')}" if resumes else ""
    summary = fill("Dynamo split {} at this line ({}){}.", function, reason, more)
    if any(one.recompile for one in group.consequences):
        summary += (
            " The code after it is guarded on the line's result, and recompiled for a new one."
        )
    return summary
