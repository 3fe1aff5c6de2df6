"""Cases in which a disk cache missed, was off, or hit and still cost a build."""

from whymiss import quotes
from whymiss.compiles import names
from whymiss.compiles.causes.cases.story import (
    Account,
    Cases,
    Story,
)
from whymiss.findings import Cause
from whymiss.quotes import Quote, say

cases = Cases()

_ONE_FOLDER = (
    "Check that both runs use one TORCHINDUCTOR_CACHE_DIR, and that it survives between them."
)


@cases.of(Cause.FIRST_COMPILE)
def first_compile(story: Story) -> Account:
    count = f" {story.times} times" if story.times > 1 else ""
    if story.first.compiled.lookups:
        return Account(
            "Expected on a first run. If an earlier run should have filled the cache, compare the "
            "two with `whymiss diff`.",
            summary=f"{story.function} missed the disk cache{count}, with no earlier compile to "
            "compare with.",
            remark=_shared_frame(story),
        )
    is_repeat = story.times > 1 and not _shared_frame(story)
    return Account(
        "A reset, or defining the function again, starts it afresh." if is_repeat else "",
        summary=f"{story.function} compiled from nothing{count}, with a backend that keeps nothing "
        "on disk.",
        remark=_shared_frame(story),
    )


@cases.of(Cause.SETTING)
def other_setting(story: Story) -> Account:
    if story.change.subject.endswith("cache_key_tag"):
        return Account("It comes from TORCH_COMPILE_CACHE_KEY_TAG. Use the same tag in both runs.")
    advice = "Use the same {} in both runs, or fill the cache once for each."
    return Account(say(advice, story.subject))


@cases.of(Cause.VERSION)
def other_version(story: Story) -> Account:
    return Account(
        say("Entries do not carry over. Pin {}, or fill the cache again.", story.subject),
        "torch is another build of the same version" if story.change.aspect == "build" else "",
    )


@cases.of(Cause.GRAPH)
def other_graph(story: Story) -> Account:
    function = story.change.subject
    nearest = names.of_whole_function(story.first.baseline or story.first.compiled)
    if nearest != function:
        clause = f"the graph of {function} is nearly that of {nearest}, but not the same"
    elif story.change.aspect == "edited":
        clause = f"the code that {function} runs was edited"
    else:
        clause = f"the traced graph of {function} changed, and no input, mode or setting did"
    return Account(
        "Expected after an edit. Otherwise, the graph diff shows what else changed.", clause
    )


@cases.of(Cause.GUARD_MISS)
def entry_for_other_sizes(story: Story) -> Account:
    change = story.change
    sizes = Quote(f" ({change.before}; now {change.after})", "") if change.after else ""
    return Account(
        "Warm up with the smallest and the largest sizes that you will serve.",
        say("the key matched, but its entry is for other sizes{}", sizes),
    )


@cases.of(Cause.ABSENT, "kernels")
def kernels_built_again(story: Story) -> Account:
    is_certain = story.first.compiled.kernel_builds is not None
    built = "its kernels" if is_certain else "its kernels, or the header that torch precompiles,"
    return Account(
        "Keep the whole of TORCHINDUCTOR_CACHE_DIR, with its .so files. Another compiler or CPU "
        "needs its own.",
        summary=f"The graph of {story.function} came from the disk cache, but {built} were not "
        "there as built files, so the C++ compiler ran again.",
    )


@cases.of(Cause.ABSENT, "never_saved")
def never_saved(story: Story) -> Account:
    return Account(_ONE_FOLDER, "the earlier run had caching off and saved nothing")


@cases.of(Cause.ABSENT, "no_backward")
def saved_only_after_backward(story: Story) -> Account:
    return Account(
        "Run backward once when warming up, or call under torch.no_grad().",
        "the key is the same as before, but the entry is saved only once backward has run",
    )


@cases.of(Cause.ABSENT)
def entry_gone(story: Story) -> Account:
    return Account(_ONE_FOLDER, "the key is the same as before, but no entry was there")


@cases.of(Cause.LOAD_FAILURE)
def entry_did_not_load(story: Story) -> Account:
    failed = "and compiling failed" if story.first.compiled.error else "so it compiled again"
    is_build = "C++ compile error" in story.change.subject
    return Account(
        "Start with an empty TORCHINDUCTOR_CACHE_DIR, and keep one for each kind of machine.",
        summary=f"An entry for {story.function} was found but would not load, {failed}.",
        remark="Its C++ did not build here. The key does not hold the CPU's vector instructions or "
        "the compiler's version, so it may come from another kind of machine."
        if is_build
        else "",
    )


@cases.of(Cause.UNCACHED, "off")
def caches_off(story: Story) -> Account:
    return Account(
        "Check force_disable_caches and fx_graph_cache in torch's config, and the TORCHINDUCTOR_ "
        "variables of those names.",
        summary=f"The disk caches are off, so {story.function} will compile again in every "
        "process.",
    )


@cases.of(Cause.UNCACHED)
def cache_bypassed(story: Story) -> Account:
    cache = "The AOTAutograd cache" if story.change.aspect == "aot_bypass" else "The disk cache"
    advice = "torch cannot make a key for this graph. Remove what the reason names."
    if "custom" in story.change.subject and "pass" in story.change.subject:
        advice = (
            "Make the pass a CustomGraphPass with a `uuid()`, so that it can be part of the key."
        )
    outcome = "nothing was stored, so the next run will pay too"
    return Account(advice, summary=f"{cache} was bypassed for {story.function}: {outcome}.")


@cases.of(Cause.NEEDLESS_KEY)
def renamed_inputs(story: Story) -> Account:
    was, now = (quotes.expression(str(side)) for side in (story.change.before, story.change.after))
    return Account(
        "Use the same argument and attribute names for graphs that are the same.",
        say("the graph is the same, but its inputs were renamed ({} to {})", was, now),
    )


def _shared_frame(story: Story) -> str:
    if not any(charge.compiled.failed_guards for charge in story.charges):
        return ""
    return "torch logs a recompile only because different models or functions share one wrapper."
