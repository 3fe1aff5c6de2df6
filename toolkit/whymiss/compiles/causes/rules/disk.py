"""Rules for a disk cache that missed, was off, or hit and still needed kernels built."""

from whymiss import sensitive
from whymiss.changes import Aspect
from whymiss.compiles import fixes, names
from whymiss.compiles.causes import differences
from whymiss.compiles.causes.rules.base import Explanation, MissGroup, RuleSet
from whymiss.compiles.explorer import costs
from whymiss.compiles.explorer.source_map import SourceMap
from whymiss.compiles.model import Compile
from whymiss.compiles.profile import NONE
from whymiss.findings import Cause
from whymiss.sensitive import Sensitive, fill

rules = RuleSet()

_ONE_FOLDER = (
    "Check that both runs use one TORCHINDUCTOR_CACHE_DIR, and that it survives between them."
)


@rules.register(Cause.FIRST_COMPILE)
def first_compile(group: MissGroup) -> Explanation:
    count = f" {group.times} times" if group.times > 1 else ""
    shared = _describe_shared_frame(group)
    dominant, remedy = _describe_repetition(group.first.compiled)
    if group.first.compiled.lookups:
        outcome = f"missed the disk cache{count}, with no earlier compile to compare with"
        advice = (
            "Expected on a first run. If an earlier run should have filled the cache, compare the "
            "two with `whymiss diff`."
        )
    else:
        outcome = f"compiled from nothing{count}, with a backend that keeps nothing on disk"
        is_repeat = group.times > 1 and not shared
        advice = "A reset, or defining the function again, starts it afresh." * is_repeat
    return Explanation(
        f"{remedy} {advice}".strip(),
        summary=f"{group.change.subject} {outcome}.{dominant}",
        remark=shared,
    )


def _describe_repetition(compiled: Compile) -> tuple[str, str]:
    """Say which repeated block or unrolled loop makes most of a graph, and what to do about it."""
    source = SourceMap(compiled)
    if not compiled.profile or not (found := costs.dominant_repetition(source)):
        return "", ""
    share = f"{found.nodes:,} of its {len(source.graph.nodes):,} graph nodes"
    if found.loop is None:
        return (
            f" {found.times} copies of {found.module} make {share}.",
            f"Call `.compile()` on each {found.module} instead of compiling the whole, so that "
            "copies can share one compile.",
        )
    return (
        f" The loop at {names.place(*found.loop, compiled.function)} was unrolled "
        f"{found.times:,} times, and makes {share}.",
        "Compile the loop's body as a function of its own, and keep the loop outside.",
    )


@rules.register(Cause.SETTING)
def other_setting(group: MissGroup) -> Explanation:
    if group.change.subject.endswith("cache_key_tag"):
        return Explanation(
            "It comes from TORCH_COMPILE_CACHE_KEY_TAG. Use the same tag in both runs."
        )
    advice = "Use the same {} in both runs, or fill the cache once for each."
    return Explanation(fill(advice, group.subject))


@rules.register(Cause.VERSION)
def other_version(group: MissGroup) -> Explanation:
    return Explanation(
        fill("Entries do not carry over. Pin {}, or fill the cache again.", group.subject),
        "torch is another build of the same version" if group.change.aspect == Aspect.BUILD else "",
    )


@rules.register(Cause.GRAPH)
def other_graph(group: MissGroup) -> Explanation:
    function = group.change.subject
    nearest = names.whole_function_name(group.first.baseline or group.first.compiled)
    if nearest != function:
        clause = f"the graph of {function} is nearly that of {nearest}, but not the same"
    elif group.change.aspect == Aspect.EDITED:
        clause = f"the code that {function} runs was edited"
    else:
        clause = f"the traced graph of {function} changed, and no input, mode or setting did"
    return Explanation(
        "Expected after an edit. Otherwise, the graph diff shows what else changed.", clause
    )


@rules.register(Cause.GUARD_MISS)
def entry_for_other_sizes(group: MissGroup) -> Explanation:
    change = group.change
    sizes = Sensitive(f" ({change.before}; now {change.after})", "") if change.after else ""
    return Explanation(
        "Warm up with the smallest and the largest sizes that you will serve.",
        fill("the key matched, but its entry is for other sizes{}", sizes),
    )


@rules.register(Cause.ABSENT, Aspect.KERNELS)
def kernels_built_again(group: MissGroup) -> Explanation:
    is_certain = group.first.compiled.kernel_builds is not None
    built = "its kernels" if is_certain else "its kernels, or the header that torch precompiles,"
    return Explanation(
        "Keep the whole of TORCHINDUCTOR_CACHE_DIR, with its .so files. Another compiler or CPU "
        "needs its own.",
        summary=f"The graph of {group.function} came from the disk cache, but {built} were not "
        "there as built files, so the C++ compiler ran again.",
    )


@rules.register(Cause.ABSENT, Aspect.NEVER_SAVED)
def never_saved(group: MissGroup) -> Explanation:
    return Explanation(_ONE_FOLDER, "the earlier run had caching off and saved nothing")


@rules.register(Cause.ABSENT, Aspect.NO_BACKWARD)
def saved_only_after_backward(group: MissGroup) -> Explanation:
    return Explanation(
        "Run backward once when warming up, or call under torch.no_grad().",
        "the key is the same as before, but the entry is saved only once backward has run",
    )


@rules.register(Cause.ABSENT)
def absent_entry(group: MissGroup) -> Explanation:
    return Explanation(_ONE_FOLDER, "the key is the same as before, but no entry was there")


@rules.register(Cause.LOAD_FAILURE)
def entry_did_not_load(group: MissGroup) -> Explanation:
    failed = "and compiling failed" if group.first.compiled.error else "so it compiled again"
    is_build = "C++ compile error" in group.change.subject
    return Explanation(
        "Start with an empty TORCHINDUCTOR_CACHE_DIR, and keep one for each kind of machine.",
        summary=f"An entry for {group.function} was found but would not load, {failed}.",
        remark="Its C++ did not build here. The key does not hold the CPU's vector instructions or "
        "the compiler's version, so it may come from another kind of machine."
        if is_build
        else "",
    )


@rules.register(Cause.UNCACHED, Aspect.CACHES_OFF)
def caches_off(group: MissGroup) -> Explanation:
    return Explanation(
        "Check force_disable_caches and fx_graph_cache in torch's config, and the TORCHINDUCTOR_ "
        "variables of those names.",
        summary=f"The disk caches are off, so {group.function} will compile again in every "
        "process.",
    )


@rules.register(Cause.UNCACHED)
def cache_bypassed(group: MissGroup) -> Explanation:
    cache = (
        "The AOTAutograd cache" if group.change.aspect == Aspect.AOT_BYPASS else "The disk cache"
    )
    advice = "torch cannot make a key for this graph. Remove what the reason names."
    if "custom" in group.change.subject and "pass" in group.change.subject:
        advice = (
            "Make the pass a CustomGraphPass with a `uuid()`, so that it can be part of the key."
        )
    lifting: tuple[fixes.CompileFix, ...] = ()
    if "FunctionCtx" in group.change.subject or "autograd_function" in group.change.subject:
        lifting = (fixes.CACHE_AUTOGRAD_FUNCTIONS,)
        advice = (
            f"The graph calls an autograd.Function. Set `{lifting[0].line}`, and empty the cache "
            "whenever you edit that function."
        )
    elif differences.read_config(group.first.compiled, "inductor").get("freezing"):
        lifting = (fixes.NO_FREEZING,)
        advice = f"Freezing puts the weights in the graph. To cache it, set `{lifting[0].line}`."
    elif "_autocast" in group.change.subject:
        advice = "Enter torch.autocast outside the compiled function, and not inside it."
    elif place := _find_operator(group.first.compiled, group.change.subject.split()[-1]):
        advice = (
            f"torch cannot cache an operation at {place}. Move it out of the compiled function."
        )
    outcome = "nothing was stored, so the next run will pay too"
    summary = f"{cache} was bypassed for {group.function}: {outcome}."
    return Explanation(advice, summary=summary, fixes=lifting)


def _find_operator(compiled: Compile, name: str) -> str:
    """Name the line that first calls a higher-order operator. Empty if none does."""
    source = SourceMap(compiled)
    for node in (node for graph in (source.graph, *source.aten) for node in graph.nodes):
        if node.frame != NONE and f"higher_order.{name}(" in node.expression:
            return names.place(*source.place(node.frame), source.frames[node.frame].function)
    return ""


@rules.register(Cause.NEEDLESS_KEY)
def precompile_id_in_the_key(group: MissGroup) -> Explanation | None:
    if group.change.subject != "caching_precompile":
        return None
    return Explanation(
        "Call torch.compiler.save_cache_artifacts() after warming up. The setting alone does not "
        "write the package to the cache folder.",
        summary=f"Under caching_precompile, Dynamo used no saved package for {group.function} and "
        "traced it again. AOTAutograd's key then holds an id that is new at every trace, so that "
        "cache missed too.",
    )


@rules.register(Cause.NEEDLESS_KEY)
def renamed_inputs(group: MissGroup) -> Explanation:
    was, now = (
        sensitive.expression(str(side)) for side in (group.change.before, group.change.after)
    )
    return Explanation(
        "Use the same argument and attribute names for graphs that are the same.",
        fill("the graph is the same, but its inputs were renamed ({} to {})", was, now),
    )


def _describe_shared_frame(group: MissGroup) -> str:
    if not any(one.compiled.failed_guards for one in group.attributions):
        return ""
    return "torch logs a recompile only because different models or functions share one wrapper."
