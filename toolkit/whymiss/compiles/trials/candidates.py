"""List the fixes to try on a run, from its diagnosis and from hints in its trace."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from whymiss import prose
from whymiss.compiles import counts, fixes, names
from whymiss.compiles.causes import diagnosis, wording
from whymiss.compiles.explorer import costs
from whymiss.compiles.explorer.source_map import SourceMap
from whymiss.compiles.fixes import CompileFix
from whymiss.compiles.model import Trace

# Past this, compiling each case costs more than anyone would wait for.
_HIGHEST_LIMIT = 64
_FEWEST_NODES = 50
"""A smaller graph's start is nearly all torch's own, and the trials would take minutes."""
# What torch's messages say where they give a setting no value.
_HINTS = {
    fixes.OPEN_MODULE_INTEGERS: r"allow_unspec_int_on_nn_module",
    fixes.NO_DUCK_SIZING: r"use_duck_shape|duck siz",
    fixes.OPEN_PARAMETER_SHAPES: r"force_parameter_static_shapes",
}
_INTEGER_GUARD = re.compile(rf"\S+: ({names.SOURCE}) == -?\d+(?:\s|$)")


def for_run(trace: Trace) -> list[CompileFix]:
    """List the fixes to try, likeliest first. Two may have the same settings."""
    advised = wording.fixes(diagnosis.within(trace), trace)
    return [*advised, *_all_that_varied(trace), *_hinted(trace), *_higher_limit(trace)]


class Prospects(NamedTuple):
    """What a run offers for a faster start."""

    block: str = ""
    """The class of module whose copies make most of a graph."""
    is_cacheable: bool = False
    is_one_inference_graph: bool = False
    builds_cpp: bool = False


def prospects(trace: Trace) -> Prospects:
    graphs = counts.graphs(trace)
    sources = [SourceMap(one) for one in graphs if one.profile]
    if sum(len(source.graph.nodes) for source in sources) < _FEWEST_NODES:
        return Prospects()
    repeated = costs.dominant_repetition(max(sources, key=lambda one: len(one.graph.nodes)))
    is_cacheable = any(one.fx_cache in ("hit", "miss") for one in graphs)
    is_inference = all('"grad_mode":false' in one.guards.replace(" ", "") for one in graphs)
    is_whole = len({one.frame for one in trace.compiles}) == 1
    return Prospects(
        repeated.module if repeated else "",
        is_cacheable,
        is_cacheable and is_inference and is_whole,
        any(one.used_inductor or one.fx_cache for one in graphs)
        and all(tensor.device == "cpu" for one in graphs for tensor in one.inputs),
    )


def on_top_of(fix: CompileFix, in_force: Mapping[str, Any]) -> CompileFix | None:
    """Merge a fix with the program's own settings. Return None if it would change nothing."""
    settings = {
        name: fixes.combined(name, in_force[name], value) if name in in_force else value
        for name, value in fix.settings
    }
    changes = [
        (name, value)
        for name, value in sorted(settings.items())
        if name not in in_force or value != fixes.combined(name, in_force[name], in_force[name])
    ]
    return CompileFix(fix.name, tuple(changes)) if changes else None


def _all_that_varied(trace: Trace) -> Iterator[CompileFix]:
    """Yield one fix that makes all varying inputs dynamic, as one alone may not help."""
    shapes: defaultdict[object, set[object]] = defaultdict(set)
    varied: dict[str, str] = {}
    for compiled in trace.compiles:
        sources = []
        for tensor in compiled.inputs:
            seen = shapes[compiled.process, compiled.frame, tensor.source, len(tensor.shape)]
            seen.add(tensor.shape)
            if len(seen) > 1:
                sources.append(tensor.source)
        for guard in compiled.failed_guards:
            if integer := _INTEGER_GUARD.match(guard):
                sources.append(_as_source(integer[1]))
        varied |= {source: names.source_name(source, compiled) for source in sources}
    if varied:
        yield fixes.dynamic(prose.listing(dict.fromkeys(varied.values()), most=3), varied)


def _as_source(name: str) -> str:
    """Restore the `L[...]` that a guard's message leaves out of a variable's name."""
    return name if re.match(r"[LG]\[", name) else re.sub(r"^\w+", r"L['\g<0>']", name)


def _hinted(trace: Trace) -> Iterator[CompileFix]:
    said = "\n".join(
        message
        for one in trace.compiles
        for message in (
            one.error,
            *one.failed_guards,
            *(found.message for found in one.breaks),
            *(lookup.detail for lookup in one.lookups),
        )
    )
    yield from fixes.named_in(said)
    yield from (fix for fix, hint in _HINTS.items() if re.search(hint, said))


def _higher_limit(trace: Trace) -> Iterator[CompileFix]:
    if any(compiled.limit for compiled in trace.compiles):
        # Each eager call might be a case of its own.
        cases = len(counts.compiles(trace)) + len(counts.eager_calls(trace))
        yield fixes.higher_limit(min(max(16, 1 << cases.bit_length()), _HIGHEST_LIMIT))
