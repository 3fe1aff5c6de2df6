"""What to do about each cause of a compile."""

import re
from collections.abc import Sequence

from whymiss import prose, quotes
from whymiss.compiles import fixes, names
from whymiss.compiles.causes import diagnosis
from whymiss.compiles.causes.diagnosis import Charge
from whymiss.compiles.fixes import Fix
from whymiss.compiles.model import Trace
from whymiss.compiles.read import torch_messages
from whymiss.findings import Cause
from whymiss.quotes import Quote, say

_BY_CAUSE = {
    Cause.FIRST_COMPILE: (
        "Expected on a first run. If an earlier run should have filled the cache, compare the two "
        "with `whymiss diff`."
    ),
    Cause.SHAPE: "Pad {subject} to a few sizes, or mark the dimension dynamic.",
    Cause.STRIDE: "Give {subject} one memory layout, for example with `.contiguous()`.",
    Cause.DTYPE: "Convert {subject} to one dtype before the call, or warm up with each.",
    Cause.DEVICE: "Move {subject} to one device before the call, or warm up on each.",
    Cause.VALUE: "Keep {subject} fixed, or warm up with each value that it will take.",
    Cause.GLOBAL_STATE: "Set {subject} before the first compile, and the same way every time.",
    Cause.SETTING: "Use the same {subject} in both runs, or fill the cache once for each.",
    Cause.VERSION: "Entries do not carry over. Pin {subject}, or fill the cache again.",
    Cause.GRAPH: "Expected after an edit. Otherwise, the graph diff shows what else changed.",
    Cause.GUARD_MISS: "Warm up with the smallest and the largest sizes that you will serve.",
    Cause.ABSENT: (
        "Check that both runs use one TORCHINDUCTOR_CACHE_DIR, and that it survives between them."
    ),
    Cause.UNCACHED: "torch cannot make a key for this graph. Remove what the reason names.",
    Cause.COMPILE_ERROR: "The evidence has torch's message. Check first that it runs eagerly.",
    Cause.GRAPH_BREAK: "Move the line out of the compiled function.",
    Cause.RECOMPILE_LIMIT: (
        "Remove the cause of the recompiles. Raise torch._dynamo.config.recompile_limit only if "
        "the cases are few and known."
    ),
    Cause.NEEDLESS_KEY: "Use the same argument and attribute names for graphs that are the same.",
    Cause.UNKNOWN: (
        "Read the evidence. For a disk miss, record both runs with `whymiss run`, which also lists "
        "AOTAutograd's key."
    ),
}
_BY_ASPECT = {
    "aliasing": "Pass distinct tensors every time, or the same one every time.",
    "backend": "Compile with one backend, and make its object once.",
    "dynamism": "Use the same `dynamic=` and `mark_dynamic` in both runs.",
    "keys": "Give {subject} the same keys, in the same order, in every call.",
    "length": "Keep the length of {subject} fixed, or stack its tensors into one.",
    "made": "Make the warm-up inputs and the real ones alike: all under inference_mode, or none.",
    "no_backward": "Run backward once when warming up, or call under torch.no_grad().",
    "object": (
        "Dynamo compares {subject} by identity. Make it once and reuse it, or warm up with each."
    ),
    "off": (
        "Check force_disable_caches and fx_graph_cache in torch's config, and the TORCHINDUCTOR_ "
        "variables of those names."
    ),
    "partly": "Make the inputs and make the call under inference_mode, or do neither.",
    "range": (
        "It is dynamic already. The failed guard is the condition on sizes that the code or the "
        "first call imposed: remove it, or warm up on both sides of it."
    ),
    "rank": "Give {subject} the same number of dimensions in every call, or warm up with each.",
    "size_one": (
        "Warm up with size 1 too, or mark the dimension with "
        "torch._dynamo.decorators.mark_unbacked."
    ),
    "type": "Give {subject} the same type in every call.",
}
_BY_END_OF_SUBJECT = {
    "cache_key_tag": "It comes from TORCH_COMPILE_CACHE_KEY_TAG. Use the same tag in both runs.",
    ".training": "train() and eval() each need a graph. Warm up in each mode that you will use.",
    "_hooks": "Register hooks before the first call.",
}


def advise(charges: Sequence[Charge], trace: Trace) -> str:
    charge, change = charges[0], charges[0].change
    known = [words for end, words in _BY_END_OF_SUBJECT.items() if change.subject.endswith(end)]
    general = known[0] if known else _BY_ASPECT.get(change.aspect) or _BY_CAUSE[change.cause]
    subject = quotes.expression(change.subject)
    general = say(general, subject=subject)
    if charge.graph_break:
        if "-packages/torch/" in charge.graph_break.file:
            return "This line is torch's own. To avoid it, call it outside the compiled function."
        hint = torch_messages.labelled(charge.graph_break.message, "Hint")
        return general + Quote(f" torch suggests: {hint}", "") if hint else general
    if change.cause == Cause.UNCACHED and "custom" in change.subject and "pass" in change.subject:
        return "Make the pass a CustomGraphPass with a `uuid()`, so that it can be part of the key."
    if change.cause == Cause.FIRST_COMPILE and not charge.compiled.lookups:
        return "A reset, or defining the function again, starts it afresh." if charges[1:] else ""
    if change.aspect == "value" and re.fullmatch(r"-?[\d.]+(e-?\d+)?", change.before or ""):
        return say("Hold {} in a tensor, so that its value is not part of the graph.", subject)
    if change.cause == Cause.SHAPE and change.aspect not in _BY_ASPECT:
        return quotes.joined(
            " ", filter(None, [general, _graphs_needed(_shapes_seen(charges, trace))])
        )
    return general


def fixes_for(trace: Trace) -> list[Fix]:
    """The fixes worth trying on a run, likeliest first."""
    found: list[Fix] = []
    for charge in diagnosis.within(trace):
        compiled, change = charge.compiled, charge.change
        if charge.graph_break and ".item()" in charge.graph_break.message:
            found.append(fixes.CAPTURE_SCALARS)
        elif change.aspect == "range":
            found.append(fixes.NO_DUCK_SIZING)
        elif change.cause == Cause.SHAPE:
            tensors = [one.source for one in compiled.inputs]
            sources = [one for one in tensors if names.of_source(one, compiled) == change.subject]
            found.append(fixes.dynamic(change.subject, sources))
    return list(dict.fromkeys(found))


def _shapes_seen(charges: Sequence[Charge], trace: Trace) -> set[tuple[int, ...]]:
    """Every shape that the input took, in calls that compiled and in those that did not."""
    subject = charges[0].change.subject
    compiles = [one for charge in charges for one in (charge.compiled, charge.baseline) if one]
    shapes = [
        tensor.shape
        for compiled in compiles
        for tensor in compiled.inputs
        if names.of_source(tensor.source, compiled) == subject
    ]
    for change in (charge.change for charge in charges):
        # A log gives only the size that failed.
        if dim := re.fullmatch(r"dim (\d)", change.aspect):
            sizes = (size for size in (change.before, change.after) if size and size.isdecimal())
            shapes += [(*[1] * int(dim[1]), int(size[:18])) for size in sizes]
    ids = {charge.compiled.id for charge in charges}
    functions = {call.function for call in trace.calls if not ids.isdisjoint(call.compiles)}
    calls = (call for call in trace.calls if call.function in functions)
    shapes += [call.shapes[subject] for call in calls if subject in call.shapes]
    whole = (shape for shape in shapes if all(isinstance(size, int) for size in shape))
    return {tuple(map(int, shape)) for shape in whole}


def _graphs_needed(shapes: set[tuple[int, ...]]) -> str:
    if len(shapes) < 2 or len({len(shape) for shape in shapes}) > 1:
        return ""
    columns = list(zip(*shapes, strict=True))
    dims = [dim for dim, sizes in enumerate(columns) if len(set(sizes)) > 1]
    varying = {tuple(shape[dim] for dim in dims) for shape in shapes}
    # Sizes 0 and 1 get graphs of their own even when a dimension is dynamic.
    dynamic = {tuple(min(size, 2) for size in sizes) for sizes in varying}
    step = 32 if max(map(max, varying)) > 32 else 8
    padded = {tuple(-(-size // step) for size in sizes) for sizes in varying}
    doubled = {tuple((size - 1).bit_length() for size in sizes) for sizes in varying}
    padding = f"multiples of {step} needs {len(padded)}"
    opened = f"{'dims' if len(dims) > 1 else 'dim'} {prose.listing(dims)}"
    if len(doubled) < len(padded):
        padding += f", and to powers of two {len(doubled)}"
    return (
        f"For these {len(shapes)} shapes, making {opened} dynamic needs "
        f"{prose.count(len(dynamic), 'graph')}; padding to {padding}."
    )
