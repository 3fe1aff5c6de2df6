"""Why did the cache miss? A toolkit for torch.compile's caches and vLLM-style prefix caching."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from whymiss.errors import WhymissError
from whymiss.findings import Cause, Finding

if TYPE_CHECKING:
    from whymiss.app import workbench
    from whymiss.compiles.padding.result import buckets
    from whymiss.deployments.events.listener import listen
    from whymiss.investigation.result import investigate
    from whymiss.loading import diff, load
    from whymiss.prefix.cache.rules import Rules
    from whymiss.prefix.cache.server import Server
    from whymiss.prefix.results.replaying import replay
    from whymiss.runtime.audit import audit
    from whymiss.runtime.compile_cache import CompileCache
    from whymiss.runtime.gate import expect
    from whymiss.runtime.generate import generate
    from whymiss.runtime.sweep import sweep
    from whymiss.runtime.trials import record

__version__ = "0.1.0"

__all__ = [
    "Cause",
    "CompileCache",
    "Finding",
    "Rules",
    "Server",
    "WhymissError",
    "audit",
    "buckets",
    "diff",
    "expect",
    "generate",
    "investigate",
    "listen",
    "load",
    "record",
    "replay",
    "sweep",
    "workbench",
]

# Imported on first use, so that `import whymiss` loads neither torch nor matplotlib.
_HOMES = {
    "CompileCache": "runtime.compile_cache",
    "Rules": "prefix.cache.rules",
    "Server": "prefix.cache.server",
    "audit": "runtime.audit",
    "buckets": "compiles.padding.result",
    "diff": "loading",
    "expect": "runtime.gate",
    "generate": "runtime.generate",
    "investigate": "investigation.result",
    "listen": "deployments.events.listener",
    "load": "loading",
    "record": "runtime.trials",
    "replay": "prefix.results.replaying",
    "sweep": "runtime.sweep",
    "workbench": "app",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'whymiss' has no attribute {name!r}")
    return getattr(import_module(f"whymiss.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
