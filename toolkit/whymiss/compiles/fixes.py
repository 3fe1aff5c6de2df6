"""Fixes that need no edit to the model: settings of torch, which a trial can apply and measure."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Fix:
    name: str
    settings: tuple[tuple[str, Any], ...]
    """Each setting's dotted name from `torch`, with its value."""

    @property
    def line(self) -> str:
        """What to paste before the first call."""
        return "; ".join(f"{name} = {value!r}" for name, value in self.settings)


CAPTURE_SCALARS = Fix(
    "keep .item() in the graph", (("torch._dynamo.config.capture_scalar_outputs", True),)
)
CAPTURE_DYNAMIC_OUTPUTS = Fix(
    "keep outputs of unknown size in the graph",
    (("torch._dynamo.config.capture_dynamic_output_shape_ops", True),),
)
OPEN_MODULE_INTEGERS = Fix(
    "leave modules' integers open", (("torch._dynamo.config.allow_unspec_int_on_nn_module", True),)
)
NO_DUCK_SIZING = Fix(
    "keep equal sizes apart", (("torch.fx.experimental._config.use_duck_shape", False),)
)
ALL_DYNAMIC = Fix("make every input dynamic", (("torch.compiler.config.dynamic_sources", ".*"),))
DYNAMIC_BY_DEFAULT = Fix(
    "make sizes dynamic from the first call",
    (("torch._dynamo.config.assume_static_by_default", False),),
)
SIZE_ONE_IN_DYNAMIC_GRAPHS = Fix(
    "let dynamic graphs cover size 1",
    (("torch.fx.experimental._config.backed_size_oblivious", True),),
)
GUARD_HOOKS = Fix("guard hooks", (("torch._dynamo.config.skip_nnmodule_hook_guards", False),))


def dynamic(name: str, sources: Iterable[str]) -> Fix:
    """Make inputs dynamic from the first call. `sources` are Dynamo's names, such as `L['x']`."""
    listed = ",".join(dict.fromkeys(sources))
    return Fix(f"make {name} dynamic", (("torch.compiler.config.dynamic_sources", listed),))


def higher_limit(graphs: int) -> Fix:
    return Fix("raise the recompile limit", (("torch._dynamo.config.recompile_limit", graphs),))
