"""Fixes that need no edit to the model: settings of torch, which a trial can apply and measure."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from whymiss.sensitive import fill, joined

CONFIGS = (
    "torch._dynamo.config",
    "torch._functorch.config",
    "torch._inductor.config",
    "torch.compiler.config",
    "torch.fx.experimental._config",
)
DYNAMIC_SOURCES = "torch.compiler.config.dynamic_sources"
RECOMPILE_LIMIT = "torch._dynamo.config.recompile_limit"


@dataclass(frozen=True)
class CompileFix:
    name: str
    settings: tuple[tuple[str, Any], ...]
    """Each setting's dotted name from `torch`, with its value."""

    @property
    def line(self) -> str:
        """The Python statement to paste before the first call."""
        return "; ".join(f"{name} = {value!r}" for name, value in self.settings)


CAPTURE_SCALARS = CompileFix(
    "keep .item() in the graph", (("torch._dynamo.config.capture_scalar_outputs", True),)
)
CAPTURE_DYNAMIC_OUTPUTS = CompileFix(
    "keep outputs of unknown size in the graph",
    (("torch._dynamo.config.capture_dynamic_output_shape_ops", True),),
)
OPEN_MODULE_INTEGERS = CompileFix(
    "leave modules' integers open", (("torch._dynamo.config.allow_unspec_int_on_nn_module", True),)
)
NO_DUCK_SIZING = CompileFix(
    "keep equal sizes apart", (("torch.fx.experimental._config.use_duck_shape", False),)
)
ALL_DYNAMIC = CompileFix(
    "make every input dynamic", (("torch.compiler.config.dynamic_sources", ".*"),)
)
DYNAMIC_BY_DEFAULT = CompileFix(
    "make sizes dynamic from the first call",
    (("torch._dynamo.config.assume_static_by_default", False),),
)
SIZE_ONE_IN_DYNAMIC_GRAPHS = CompileFix(
    "let dynamic graphs cover size 1",
    (("torch.fx.experimental._config.backed_size_oblivious", True),),
)
GUARD_HOOKS = CompileFix(
    "guard hooks", (("torch._dynamo.config.skip_nnmodule_hook_guards", False),)
)
OPEN_PARAMETER_SHAPES = CompileFix(
    "leave parameters' shapes open",
    (("torch._dynamo.config.force_parameter_static_shapes", False),),
)
CACHE_AUTOGRAD_FUNCTIONS = CompileFix(
    "cache graphs with an autograd.Function",
    (("torch._functorch.config.autograd_cache_allow_custom_autograd_functions", True),),
)
NO_FREEZING = CompileFix("turn freezing off", (("torch._inductor.config.freezing", False),))

# Some hints leave `config` out of the name.
_NAMED_SETTING = re.compile(r"\b(torch(?:\.\w+)*?)(?:\.config)?\.(\w+) ?= ?(True|False)\b")
_BY_SETTINGS = {
    fix.settings: fix
    for fix in (
        CAPTURE_SCALARS,
        CAPTURE_DYNAMIC_OUTPUTS,
        OPEN_MODULE_INTEGERS,
        NO_DUCK_SIZING,
        OPEN_PARAMETER_SHAPES,
    )
}


def named_in(message: str) -> tuple[CompileFix, ...]:
    """Make a fix of each setting that a message of torch's gives a value."""
    found = []
    for owner, name, value in dict.fromkeys(_NAMED_SETTING.findall(message)):
        config = owner if owner.endswith("_config") else f"{owner}.config"
        if config in CONFIGS:
            settings = ((f"{config}.{name}", value == "True"),)
            found.append(_BY_SETTINGS.get(settings) or CompileFix(f"set {name}", settings))
    return tuple(found)


def dynamic(name: str, sources: Iterable[str]) -> CompileFix:
    """Make inputs dynamic from the first call. `sources` are Dynamo's names, such as `L['x']`."""
    listed = ",".join(dict.fromkeys(sources))
    return CompileFix(fill("make {} dynamic", name), ((DYNAMIC_SOURCES, listed),))


def higher_limit(graphs: int) -> CompileFix:
    return CompileFix("raise the recompile limit", ((RECOMPILE_LIMIT, graphs),))


def together(parts: Iterable[CompileFix]) -> CompileFix:
    """Combine several fixes into one."""
    parts = list(parts)
    settings: dict[str, Any] = {}
    for name, value in (setting for part in parts for setting in part.settings):
        settings[name] = combined(name, settings[name], value) if name in settings else value
    return CompileFix(joined(" + ", (part.name for part in parts)), tuple(sorted(settings.items())))


def combined(name: str, earlier: Any, later: Any) -> Any:
    """Merge two values of a setting: lists of sources are joined, and the higher limit is kept."""
    if name == DYNAMIC_SOURCES:
        return ",".join(sorted({*earlier.split(","), *later.split(",")} - {""}))
    return max(earlier, later) if name == RECOMPILE_LIMIT else later
