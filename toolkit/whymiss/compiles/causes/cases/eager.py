"""Cases in which a call ran no graph, or a graph that left something out."""

from whymiss import prose, quotes
from whymiss.compiles import fixes
from whymiss.compiles.causes import clauses
from whymiss.compiles.causes.cases.story import (
    Account,
    Cases,
    Story,
)
from whymiss.findings import Cause
from whymiss.quotes import say

cases = Cases()

_RESET = "torch.compiler.reset()"


@cases.of(Cause.RECOMPILE_LIMIT)
def recompile_limit(story: Story) -> Account:
    recompile, count = story.first.recompile, len(story.calls)
    then = f"{prose.count(count, 'call')} then ran" if story.trace.live else "new cases then ran"
    advice = (
        "Remove the cause of the recompiles. Raise torch._dynamo.config.recompile_limit only if "
        "the cases are few and known."
    )
    why = say(" as {} kept changing", clauses.subject(recompile.changes[0])) if recompile else ""
    if story.change.aspect == "shared_frame":
        why = " as different models or functions share one wrapper, and so its limit"
        advice = "Raise torch._dynamo.config.recompile_limit to cover them all."
    summary = say(
        "{} reached {}{}, and {} eagerly.", story.change.subject, story.change.after, why, then
    )
    return Account(advice, summary=summary)


@cases.of(Cause.COMPILE_ERROR)
def compile_error(story: Story) -> Account:
    kind = story.first.compiled.error.partition(":")[0]
    return Account(
        "The evidence has torch's message. Check first that it runs eagerly.",
        summary=f"Compiling {story.function} failed with {kind}.",
    )


@cases.of(Cause.WRONG_HIT, "hook")
def ignored_hook(story: Story) -> Account:
    modules = prose.listing(
        map(quotes.expression, (story.change.subject, *story.change.likewise)), 3
    )
    summary = say(
        "There is a hook on {}, and the graph of {} was compiled without one. torch does not check "
        "for that, so {} left the hook out, and may differ from eager.",
        modules,
        story.function,
        prose.count(len(story.calls), "call"),
    )
    advice = (
        f"Set `{fixes.GUARD_HOOKS.line}` before compiling, so that torch checks. If only one "
        f"module uses this graph, it is enough to register hooks first, or to call {_RESET} after."
    )
    return Account(advice, summary=summary, fixes=(fixes.GUARD_HOOKS,))


@cases.of(Cause.EAGER, "stance")
def stance(story: Story) -> Account:
    name = story.change.after
    if name == "eager_then_compile":
        why = f"the stance {name} runs a first call that way, to learn which sizes vary"
        return Account("", summary=_ran_eagerly(story, why), is_expected=True)
    if name == "force_eager":
        why, advice = "turns compiling off", "Set the stance back to 'default'."
    else:
        why = "forbids a recompile, and no graph fitted"
        advice = "Warm up with such inputs before setting the stance."
    return Account(advice, summary=_ran_eagerly(story, f"the stance {name} {why}"))


@cases.of(Cause.EAGER, "dispatch_mode")
def dispatch_mode(story: Story) -> Account:
    mode = story.change.after
    why = f"Dynamo compiles nothing under a dispatch mode such as {mode}"
    later = sum("dispatch_mode" not in call.context for call in story.calls)
    return Account(
        f"Use {mode} on the function that is not compiled, or call {_RESET} after it.",
        summary=_ran_eagerly(story, why),
        remark="It then skips the function for good, even outside that mode." if later else "",
    )


@cases.of(Cause.EAGER, "turned_off")
def turned_off(story: Story) -> Account:
    return Account(
        f"Unset it and TORCH_COMPILE_DISABLE, then call {_RESET}.",
        summary=_ran_eagerly(story, f"{story.change.after} was set"),
    )


@cases.of(Cause.EAGER, "disable")
def disabled_function(story: Story) -> Account:
    return Account(
        "Remove the decorator, or do not compile it.",
        summary=_ran_eagerly(story, "it is marked with torch.compiler.disable"),
    )


@cases.of(Cause.EAGER, "rules")
def skipped_code(story: Story) -> Account:
    return Account(
        "Call it from a function of your own, and compile that.",
        summary=_ran_eagerly(story, "Dynamo does not start a graph in that library's code"),
    )


@cases.of(Cause.EAGER, "wrapper")
def skipped_behind_a_wrapper(story: Story) -> Account:
    why = (
        f"its own code breaks the graph, and Dynamo then skips the {story.change.subject} inside, "
        "as it starts no graph in torch.nn's own modules"
    )
    return Account(
        "Compile the module before wrapping it, or give it a forward of your own.",
        summary=_ran_eagerly(story, why),
    )


@cases.of(Cause.EAGER, "broken")
def nothing_left_by_breaks(story: Story) -> Account:
    why = f"the graph break at {story.change.after} left nothing to compile, then or later"
    return Account("Mend that break.", summary=_ran_eagerly(story, why))


@cases.of(Cause.EAGER, "error")
def error_suppressed(story: Story) -> Account:
    return Account(
        "Turn off torch._dynamo.config.suppress_errors to see it raised.",
        summary=_ran_eagerly(story, "compiling failed and the error was suppressed"),
    )


@cases.of(Cause.EAGER, "empty_path")
def path_with_nothing_to_compile(story: Story) -> Account:
    why = "one call took a path with no operation on tensors, and Dynamo skips it from then on"
    return Account(
        "Make that test in the caller, so that the compiled function always has work to do.",
        summary=_ran_eagerly(story, why),
    )


@cases.of(Cause.EAGER, "no_operations")
def nothing_to_compile(story: Story) -> Account:
    return Account(
        "Compile the function that does the work on tensors.",
        summary=_ran_eagerly(story, "Dynamo found no operation on tensors in it"),
    )


@cases.of(Cause.EAGER)
def reason_not_seen(story: Story) -> Account:
    why = (
        "Dynamo skips it, for a reason that is unknown. It may use no tensor, or an earlier call "
        "met the recompile limit, a break that cannot be resumed, or a dispatch mode"
    )
    return Account(
        f"Call {_RESET} and record from the first call.", summary=_ran_eagerly(story, why)
    )


def _ran_eagerly(story: Story, why: str) -> str:
    return f"{prose.count(len(story.calls), 'call')} of {story.function} ran no graph: {why}."
