"""What torch.compile did, as plain data. These fields are the saved format: add, never rename."""

from typing import Literal, NamedTuple

from msgspec import Struct

from whymiss.compiles.bytecode.frames import FrameCode
from whymiss.compiles.profile import Profile

Cache = Literal["aot", "fx"]
CacheResult = Literal["hit", "miss", "bypass"]
ServedBy = Literal["compile", "disk", "memory", "eager", "error"]

AHEAD_OF_TIME = "aot"
"""The id of making or loading an ahead-of-time artifact, for which torch has none."""
EVERY_MODULE = "every module"
"""Used in place of a module's source when a hook is global."""


class _Saved(Struct, omit_defaults=True):
    pass


class Input(_Saved):
    """A tensor that a graph takes, as it was when the graph was traced."""

    source: str
    """How Dynamo reaches it, such as `L['self']._parameters['weight']`."""
    shape: tuple[int | str, ...]
    stride: tuple[int | str, ...]
    dtype: str
    device: str
    requires_grad: bool = False
    is_weight: bool = False


class Symbol(_Saved):
    """A size or an integer that Dynamo made dynamic."""

    name: str
    source: str
    value: str


class Specialization(_Saved):
    """A dynamic size or integer that became static again, because a line needed its exact value."""

    source: str
    code: str = ""
    file: str = ""
    line: int = 0
    function: str = ""


class Lookup(_Saved):
    """One lookup in the AOTAutograd cache or the FX graph cache."""

    cache: Cache
    result: CacheResult
    key: str = ""
    components: tuple[str, ...] = ()
    """What the key was made of, each as `[hash] name: text`."""
    status: str = ""
    """`full_miss` or `guard_miss`, from releases that tell them apart."""
    detail: str = ""
    """The condition of a guard miss, or the reason for a bypass."""


class GraphBreak(_Saved):
    file: str
    line: int
    reason: str
    message: str
    stack: tuple[tuple[str, int], ...] = ()
    """The function and line of each frame of the user's, outermost first."""

    @property
    def function(self) -> str:
        return self.stack[-1][0] if self.stack else "a function"


class Write(_Saved):
    """A Python object that the compiled code changes each time that it runs."""

    source: str
    type: str
    code: str = ""
    """The lines that change it."""


class Compile(_Saved):
    """One attempt by Dynamo on one frame, with all that the backend did for it."""

    id: str
    process: int = 0
    rank: int | None = None
    function: str = ""
    file: str = ""
    line: int = 0
    start: float = 0
    """Seconds since the epoch."""
    end: float = 0
    phases: dict[str, float] = {}
    """Seconds by phase. They do not overlap."""
    spans: list[tuple[str, float, float]] = []
    """Each stretch of one phase, with its start and its end in seconds after `start`."""
    inputs: list[Input] = []
    symbols: list[Symbol] = []
    pins: list[Specialization] = []
    aliases: dict[str, str] = {}
    """Parameter names for what a wrapper took as `args[0]` and so on."""
    context: dict[str, str] = {}
    """What a live recording saw of the call that no guard shows. See `Call.context`."""
    lookups: list[Lookup] = []
    used_inductor: bool = False
    cpp_runs: int = 0
    """How often the C++ compiler ran."""
    kernel_builds: int | None = None
    """How many of those runs built a kernel. Only a live recording can tell."""
    unfinished: bool = False
    """Whether the records stop before the compile does."""
    failed_guards: list[str] = []
    """Why each earlier compile of the frame could not serve the call, as `id: guard`."""
    broken_guards: tuple[str, ...] = ()
    """This compile's guards that later calls failed. A recompile log shows no others."""
    breaks: list[GraphBreak] = []
    restart_seconds: float = 0
    """The tracing that Dynamo threw away, as it does on meeting a graph break."""
    writes: list[Write] = []
    error: str = ""
    limit: str = ""
    """The recompile limit that stopped this attempt, such as `recompile_limit (8)`."""
    guards: str = ""
    graph: str = ""
    aten: list[str] = []
    """The ATen graphs, as Inductor or another backend took them: the forward, then any backward."""
    code: list[str] = []
    """Inductor's output: the forward, then any backward."""
    kernel_nodes: dict[int, dict[str, list[str]]] = {}
    """By index in `code`, each kernel's ATen nodes, from a trace that tracked provenance."""
    configs: dict[str, str] = {}
    """torch's settings as JSON, by config module."""
    versions: dict[str, str] = {}
    bytecode: FrameCode | None = None
    profile: Profile | None = None

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())

    @property
    def frame(self) -> str:
        return self.id.rpartition("/")[0]

    @property
    def capture(self) -> str:
        """The id of compiled autograd's capture that this is or belongs to, such as `!0`."""
        return self.id.partition("/")[0] if self.id.startswith("!") else ""

    @property
    def aot_cache(self) -> CacheResult | None:
        return self._result_at("aot")

    @property
    def fx_cache(self) -> CacheResult | None:
        return self._result_at("fx")

    @property
    def abandoned(self) -> bool:
        """Whether Dynamo met a graph break that it cannot resume from, and skipped the frame."""
        return bool(self.breaks) and self.error.startswith("Unsupported")

    @property
    def rebuilt_kernels(self) -> bool:
        """Whether the graph was on disk and the C++ compiler still built. A hit may run it once."""
        built = self.cpp_runs > 1 if self.kernel_builds is None else self.kernel_builds > 0
        return built and self.outcome == "hit"

    @property
    def outcome(self) -> str:
        """The compile in one word: `hit`, `miss`, `bypass`, `eager` or `error`."""
        if (self.limit and not self.error) or self.abandoned:
            return "eager"
        if self.error:
            return "error"
        return self.fx_cache or self.aot_cache or "miss"

    def _result_at(self, cache: Cache) -> CacheResult | None:
        """Return the worst result in one cache. The forward and the backward look up separately."""
        results = [lookup.result for lookup in self.lookups if lookup.cache == cache]
        worst_first: tuple[CacheResult, ...] = ("bypass", "miss", "hit")
        return next((result for result in worst_first if result in results), None)


class StaleValue(NamedTuple):
    """Something that changed after a graph built it in, and that no guard checks."""

    source: str
    was: str
    now: str
    guard_was_dropped: bool = False


class Call(_Saved):
    """One call of a compiled function. Trace files have none: only a live recording sees them."""

    function: str
    start: float
    seconds: float
    served_by: ServedBy
    shapes: dict[str, tuple[int, ...]] = {}
    values: dict[str, str] = {}
    """The arguments that are plain numbers, strings or None."""
    compiles: tuple[str, ...] = ()
    """The ids of the compiles that it caused, or of the one in memory that served it."""
    context: dict[str, str] = {}
    """For a call that ran no graph, the circumstances. Each key is there only if it applies.

    They are `called`, `frame`, `wraps`, `training`, `stance`, `turned_off`, `skipped`,
    `dispatch_mode`, `torch_function_mode`, `artifact` and `default_device`.
    """
    failed_guards: tuple[str, ...] = ()
    """Why no compile served it, or should have, under a stance. As in `Compile.failed_guards`."""
    ignored_hooks: tuple[str, ...] = ()
    """The sources of the modules whose hooks were missing from the graph that served it."""
    rank: int | None = None
    """Set where the recordings of a job's ranks were merged."""
    stale_values: tuple[StaleValue, ...] = ()

    @property
    def skipped_failing_guard(self) -> bool:
        """Whether a graph served it only because a stance left its guards unchecked."""
        return self.served_by == "memory" and bool(self.failed_guards)


class CudaGraphEvent(_Saved):
    """A CUDA graph that Inductor skipped, or recorded again, with its reason."""

    compile_id: str
    reason: str
    recorded_again: bool = False


class Trace(_Saved):
    """The compiles and calls of one run."""

    compiles: list[Compile] = []
    calls: list[Call] = []
    live: bool = False
    """Whether calls were recorded, so that an empty `calls` means that there were none."""
    notes: list[str] = []
    damage: list[str] = []
    """What could not be read."""
    unwatched: list[str] = []
    """What ran where the recording could not check it, in sentences. A gate does not pass it."""
    unrecorded_eager_calls: int = 0
    cuda_graphs: list[CudaGraphEvent] = []
