"""Turn torch's nested timing spans into phases that do not overlap."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from whymiss.compiles.model import Compile

# In the order that a compile goes through them.
PHASES = {
    "dynamo": "Dynamo tracing",
    "aot_autograd": "AOTAutograd",
    "cache_load": "Cache lookup and load",
    "inductor": "Inductor",
    "cpp": "C++ compiler",
    "triton": "Triton compiler",
    "autotune": "Autotuning",
    "cuda_graphs": "CUDA graphs",
    "backend": "Other backend",
}

# Each moment goes to the first of these with a span open. That holds even where spans come from
# several threads, and so overlap without nesting.
_SPANS_BY_PHASE = {
    "autotune": ("Benchmarker.", "CachingAutotuner.", "_template_autotuning", "pad_mm_benchmark"),
    "cpp": ("compile_file",),
    "kernels": ("async_compile.", "_template_precompiling"),
    "cuda_graphs": ("CUDAGraph", "cudagraphify"),
    "cache_load": ("inductor_load", "inductor_codecache_torch_key", "fx_graph_cache_get"),
    "inductor": ("inductor_compile", "compile_fx.", "_recursive_pre_grad_passes"),
    "aot_autograd": ("create_aot_dispatcher_function", "entire_backward_compile"),
    "backend": ("backend_compile",),
    "dynamo": ("dynamo", "entire_frame_compile", "fullgraph_capture", "compiled_autograd"),
}


class TimeSpan(NamedTuple):
    phase: str
    start: float
    end: float


def find_phase(span_name: str) -> str | None:
    """Return a span's phase, or None if its time belongs to whatever encloses it."""
    for phase, fragments in _SPANS_BY_PHASE.items():
        if any(fragment in span_name for fragment in fragments):
            return phase
    return None


def split_by_phase(spans: Iterable[TimeSpan], compiled: Compile) -> list[TimeSpan]:
    """Turn nested spans into stretches that do not overlap, each of one phase."""
    edges = sorted(
        edge for span in spans for edge in ((span.start, 1, span.phase), (span.end, -1, span.phase))
    )
    renamed = _resolve_ambiguous_phases(compiled, {phase for _, _, phase in edges})
    stretches: list[TimeSpan] = []
    depth: Counter[str] = Counter()
    since = 0.0
    for moment, step, phase in edges:
        if owner := next((name for name in _SPANS_BY_PHASE if depth[name] > 0), None):
            owner = renamed.get(owner, owner)
            goes_on = stretches and (stretches[-1].phase, stretches[-1].end) == (owner, since)
            stretches.append(TimeSpan(owner, stretches.pop().start if goes_on else since, moment))
        depth[phase] += step
        since = moment
    return stretches


def sum_by_phase(stretches: Iterable[TimeSpan]) -> dict[str, float]:
    seconds = dict.fromkeys(PHASES, 0.0)
    for phase, start, end in stretches:
        seconds[phase] += end - start
    return {phase: round(spent, 6) for phase, spent in seconds.items() if spent >= 1e-6}


def _resolve_ambiguous_phases(compiled: Compile, seen: set[str]) -> dict[str, str]:
    """Decide what the `kernels` and `backend` spans were doing in this compile."""
    uses_triton = any("async_compile.triton(" in code for code in compiled.code)
    resolved = {"kernels": "triton" if uses_triton else "cpp"}
    if compiled.aot_cache == "hit":
        resolved["backend"] = "cache_load"
    elif "aot_autograd" in seen:
        resolved["backend"] = "aot_autograd"
    return resolved
