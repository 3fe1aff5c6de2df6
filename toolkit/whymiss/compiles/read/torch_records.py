"""The parts of torch's structured records that we read. Each is checked as it is converted."""

from msgspec import Struct, field

CONTEXT_FIELDS = frozenset(
    {"rank", "frame_id", "frame_compile_id", "compiled_autograd_id", "attempt"}
    | {"has_payload", "stack", "subgraph_name"}
)

# Kinds that torch is known to write and that say nothing about caching.
IRRELEVANT_KINDS = frozenset(
    """
    aot_joint_graph artifact
    bwd_compilation_metrics compilation_metrics_runtime compiled_autograd_graph
    create_unbacked_symbol describe_storage dump_file dynamo_guards expression_created graph_dump
    guard_added guard_added_fast guard_on_data_dependent_error inductor_input_graph
    inductor_pre_grad_graph link optimize_ddp_split_child
    optimize_ddp_split_graph
    """.split()  # noqa: SIM905
)


class Context(Struct):
    rank: int | None = None
    frame_id: int | None = None
    frame_compile_id: int | None = None
    compiled_autograd_id: int | None = None
    builds_kernel: bool | None = None
    """Added by a live recording, to the events of the C++ compiler."""

    @property
    def compile_id(self) -> str | None:
        """The id as torch prints it, less the attempt: a restarted trace is still one compile."""
        parts = [] if self.compiled_autograd_id is None else [f"!{self.compiled_autograd_id}"]
        if self.frame_id is not None:
            parts += [str(self.frame_id), str(self.frame_compile_id)]
        return "/".join(parts) or None


class EventArguments(Struct):
    compile_id: str | None = None


class Event(Struct):
    name: str
    ts: float
    ph: str
    args: EventArguments | None = None


class StackFrame(Struct):
    name: str
    line: int | None
    filename: int
    loc: str | None = None


class DynamoStart(Struct):
    stack: list[StackFrame] = []


class Described(Struct):
    describer_id: int
    id: int


class DescribedTensor(Described):
    dtype: str
    device: str
    size: tuple[int | str, ...]
    stride: tuple[int | str, ...] | None = None
    requires_grad: bool = False
    is_parameter: bool = False


class DescribedSource(Described):
    source: str


class CreatedSymbol(Struct):
    symbol: str
    source: str
    val: str


class SpecializedSymbol(Struct):
    sources: list[str] = []
    user_stack: list[StackFrame] | None = None


class Provenance(Struct):
    nodes_by_kernel: dict[str, list[str]] = field(default={}, name="cppCodeToPost")


class CacheInfo(Struct):
    key: str | None = None
    components: list[str] = []
    cache_state: str = ""
    cache_status_detailed: str | None = None
    cache_status_guard_expr: str | None = None
    cache_bypass_reason: str | None = None


class CompileMetrics(Struct):
    co_name: str | None = None
    co_filename: str | None = None
    co_firstlineno: int | None = None
    start_time: float | None = None
    entire_frame_compile_time_s: float | None = None
    backend_compile_time_s: float | None = None
    inductor_compile_time_s: float | None = None
    dynamo_time_before_restart_s: float | None = None
    fail_type: str | None = None
    fail_reason: str | None = None
    python_version: str | None = None
    pytorch_version: str | None = None
    compiler_config: str | None = None
    dynamo_config: str | None = None
    functorch_config: str | None = None
    inductor_config: str | None = None
