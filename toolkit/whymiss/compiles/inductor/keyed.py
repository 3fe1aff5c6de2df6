"""A graph as its key describes it. An entry and a run's lookup both come down to this."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from whymiss.compiles import names
from whymiss.compiles.inductor import entry_file
from whymiss.compiles.inductor.contents import GraphEntry, InductorContents, SourceLine
from whymiss.compiles.model import Compile, Input, Lookup, Trace

_LINE = re.compile(r"\[(\w+)\] ([^:\n]+): ?(.*)", re.S)
_TENSOR = re.compile(
    r"TensorMetadata\(dtype=torch\.(\w+), shape=torch\.Size\(\[(.*?)\]\), stride=\((.*?)\), "
    r"device=device\(type='(\w+)'(?:, index=(\d+))?\)"
)
_TOP_LEVEL_COMMA = re.compile(r",(?![^(]*\))")
_OPERATION = re.compile(r"= torch\.ops\.(\w+\.\w+)")
_HALF_CAST = re.compile(r"convert_element_type\.default\(\w+, torch\.(bfloat16|float16)\)")
_PARAMETER = re.compile(r'(\w+): "\w+\[')
# These come and go with dynamic sizes and with autocast, in code that is the same.
_INCIDENTAL = ("aten.sym_", "prims.convert_element_type")
_OF_THE_GRAPH = ("gm", "example_inputs[", "inputs_to_check[", "fx_kwargs[static_input_idxs]")


@dataclass(eq=False)
class KeyedGraph:
    id: str
    key: str
    lines: tuple[str, ...]
    function: str
    source: Sequence[SourceLine]
    torch: str
    entry: GraphEntry | None = None
    run: tuple[Compile, Lookup] | None = None

    @cached_property
    def _own(self) -> dict[str, str]:
        """The lines that describe the graph and its inputs, by name."""
        parts = map(split_line, self.lines)
        return {name: text for _, name, text in parts if not name.startswith("inductor_config")}

    @property
    def text(self) -> str:
        """The graph's code, without the line that names its class."""
        return self._own.get("gm", "").partition("\n")[2]

    @property
    def kind(self) -> str:
        """`inference`, or for a graph that needs gradients `forward` or `backward`."""
        if self._own.get("fx_kwargs[is_backward]") == "True":
            return "backward"
        return "inference" if self._own.get("fx_kwargs[is_inference]") == "True" else "forward"

    @cached_property
    def operations(self) -> tuple[str, ...]:
        found = _OPERATION.findall(self.text)
        return tuple(name for name in found if not name.startswith(_INCIDENTAL))

    @cached_property
    def half_cast(self) -> str:
        """The 16-bit dtype that it casts to although no input has it, as autocast makes it do."""
        given = {tensor.dtype for tensor in self.inputs}
        return next((dtype for dtype in _HALF_CAST.findall(self.text) if dtype not in given), "")

    @cached_property
    def settings(self) -> frozenset[tuple[str, str]]:
        """The names and hashes of all in the key that does not follow from the graph."""
        return _shared(frozenset(filter(None, map(_setting, self.lines))))

    @cached_property
    def inputs(self) -> list[Input]:
        """Its tensors, which have only their positions for names."""
        texts = (text for name, text in self._own.items() if name.startswith("example_inputs["))
        tensors = filter(None, map(_TENSOR.match, texts))
        return [
            Input(
                f"input {position}",
                _sizes(found[2]),
                _sizes(found[3]),
                found[1],
                f"{found[4]}:{found[5]}" if found[5] else found[4],
            )
            for position, found in enumerate(tensors)
        ]

    @cached_property
    def named_inputs(self) -> list[Input] | None:
        """Dynamo's record of each tensor, if a run has one that lines up with the key."""
        if not self.run or self.kind == "backward":
            return None
        compiled = self.run[0]
        by_letters = {_letters(tensor.source): tensor for tensor in compiled.inputs}
        signature = next((one for one in compiled.graph.splitlines() if "def forward" in one), "")
        found = [by_letters.get(_letters(name)) for name in _PARAMETER.findall(signature)]
        named = [tensor for tensor in found if tensor]
        if len(named) != len(found) or len(named) != len(self.inputs):
            return None
        return named if all(map(_could_be, named, self.inputs)) else None


def of_folder(contents: InductorContents) -> list[KeyedGraph]:
    return [
        KeyedGraph(
            short(entry.key),
            entry.key,
            contents.lines_of(entry),
            names.of_whole_function(Compile("", function=entry.function)),
            entry.source,
            entry.torch,
            entry=entry,
        )
        for entry in contents.entries
    ]


def of_run(trace: Trace) -> Iterator[KeyedGraph]:
    for compiled in trace.compiles:
        lookups = [one for one in compiled.lookups if one.cache == "fx" and one.key]
        source = entry_file.source_lines(compiled.graph) if lookups else []
        for lookup in lookups:
            yield KeyedGraph(
                compiled.id,
                lookup.key,
                lookup.components,
                names.of_whole_function(compiled),
                source,
                compiled.versions.get("torch", ""),
                run=(compiled, lookup),
            )


def short(key: str) -> str:
    return key[:8]


@lru_cache(maxsize=8192)
def split_line(line: str) -> tuple[str, str, str]:
    """A line of a key as its hash, its name and its text."""
    found = _LINE.match(line)
    return (found[1], found[2], found[3]) if found else ("", "", "")


@lru_cache(maxsize=8192)
def _setting(line: str) -> tuple[str, str] | None:
    digest, name, _ = split_line(line)
    return None if name.startswith(_OF_THE_GRAPH) else (name, digest)


@lru_cache(maxsize=256)
def _shared(settings: frozenset[tuple[str, str]]) -> frozenset[tuple[str, str]]:
    """One object for equal settings, so that thousands of entries compare at once."""
    return settings


def _sizes(text: str) -> tuple[int | str, ...]:
    sizes = (size.strip() for size in _TOP_LEVEL_COMMA.split(text))
    return tuple(int(one) if one.isdecimal() and len(one) < 19 else one for one in sizes if one)


def _letters(name: str) -> str:
    """What `L['self']._modules['up']` shares with its parameter, `L_self_modules_up_`."""
    return re.sub(r"[\W_]", "", name).lower()


def _could_be(named: Input, keyed: Input) -> bool:
    sizes = zip(named.shape, keyed.shape, strict=False)
    same_sizes = all(isinstance(size, str) or size == seen for seen, size in sizes)
    return named.dtype == keyed.dtype and len(named.shape) == len(keyed.shape) and same_sizes
