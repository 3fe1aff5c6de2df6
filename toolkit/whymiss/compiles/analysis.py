"""The analysis of a recording or a trace: its tables, its findings and how two of them differ."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import msgspec

from whymiss import credentials, files, prose, saved
from whymiss.analysis import Analysis, ComparisonAnalysis
from whymiss.compiles import headlines, names, phases, regressions
from whymiss.compiles.bytecode.analysis import NOT_IN_A_TRACE, BytecodeAnalysis, bytecode_of
from whymiss.compiles.causes import cuda_graphs, diagnosis, wording
from whymiss.compiles.model import Compile, Trace
from whymiss.compiles.trials import verdict
from whymiss.compiles.trials.model import Trials
from whymiss.errors import WhymissError
from whymiss.findings import Cause, Finding, Note, damage_notes, on_slowest_rank

if TYPE_CHECKING:
    from pandas import DataFrame

    from whymiss.compiles.explorer.analysis import CompileBrowser, ExplorerAnalysis

_QUEUED = "A call on a GPU is timed until its kernels are queued. A sweep waits for them."


class _SavedRecording(Trace):
    trials: Trials | None = None


class RecordingAnalysis(Analysis):
    """What torch.compile did: each compile, each call, and why the caches missed."""

    kind = noun = "recording"

    def __init__(self, trace: Trace | Callable[[], Trace]) -> None:
        """`trace` is a function while the recording is still growing."""
        self._source = trace
        self._sealed: tuple[Trace, Trace] | None = None
        self._diagnosed: tuple[Trace, list[Finding]] | None = None
        self._bytecodes: dict[int, BytecodeAnalysis] = {}
        self._browser: CompileBrowser | None = None
        self.try_fixes: Callable[[Trace], Trials] | None = None
        """Set by whatever ran the work, and so can run it again."""
        self.trials: Trials | None = None

    @property
    def compiles(self) -> "DataFrame":
        import pandas as pd

        compiles = self.trace.compiles
        rows = [
            (
                compiled.id,
                names.function_name(compiled),
                shapes_of(compiled),
                compiled.aot_cache,
                compiled.fx_cache,
                compiled.seconds if compiled.phases else None,
                dict(compiled.phases),
                compiled.process,
                compiled.rank,
            )
            for compiled in compiles
        ]
        table = _frame(rows, "id function shapes aot_cache fx_cache seconds phases process rank")
        texts = {
            "guards": [one.guards for one in compiles],
            "graph": [one.graph for one in compiles],
            "code": ["\n\n".join(one.code) for one in compiles],
        }
        hidden = credentials.Secrets().masked(texts, credentials.hide, by_name=False)
        for name, column in hidden.items():
            # As objects, so that pandas makes no copy of most of the trace.
            table.insert(len(table.columns) - 2, name, pd.Series(column, dtype=object))
        return table.astype({"seconds": float, "rank": "Int64"})

    @property
    def calls(self) -> "DataFrame":
        rows = [
            (
                call.function,
                call.shapes,
                credentials.hidden(call.values),
                call.served_by,
                call.compiles,
                call.seconds,
                call.rank,
            )
            for call in self.trace.calls
        ]
        columns = "function shapes arguments served_by compiles seconds rank"
        return _frame(rows, columns).astype({"rank": "Int64"})

    def what_if(self) -> "DataFrame":
        if self.try_fixes is None:
            raise WhymissError(
                "what_if runs the work again, and a recording from a `with` block or a file does "
                "not hold it. Put the work in a function of no arguments and call "
                "`wm.record(work).what_if()`, or use `%%whymiss` or `whymiss run --what-if`."
            )
        self.trials = self.try_fixes(self.trace)
        return _table_of(self.trials)

    @property
    def findings(self) -> list[Finding]:
        trace = self.trace
        if self._diagnosed is None or self._diagnosed[0] is not trace:
            found = wording.findings(diagnosis.within(trace), trace)
            self._diagnosed = (
                trace,
                [*found, *cuda_graphs.findings(trace), *wording.unwatched(trace)],
            )
        return list(self._diagnosed[1])

    def notes(self) -> list[Note]:
        trace = self.trace
        devices = {tensor.device for compiled in trace.compiles for tensor in compiled.inputs}
        on_gpu = trace.calls and any(device.startswith("cuda") for device in devices)
        return [
            *damage_notes(trace.damage),
            *map(Note, [*trace.notes, *headlines.describe_processes(trace)]),
            *([Note(_QUEUED)] if on_gpu else []),
        ]

    def bytecode(self, id: str) -> BytecodeAnalysis:
        if bytecode := self.bytecode_at(self._position(id)):
            return bytecode
        raise WhymissError(f"Compile {id} has no bytecode. {NOT_IN_A_TRACE}")

    @property
    def browser(self) -> "CompileBrowser":
        from whymiss.compiles.explorer.analysis import CompileBrowser

        trace = self.trace
        if self._browser is None or self._browser.trace is not trace:
            self._browser = CompileBrowser(trace, self.bytecode_at)
        return self._browser

    def explore(self, id: str | None = None) -> "ExplorerAnalysis":
        """Open at a compile or, by default, at that of the first finding that can be acted on."""
        from whymiss.compiles.explorer.analysis import ExplorerAnalysis

        if id is not None:
            return ExplorerAnalysis(self.browser, self._position(id), "")
        compiles = self.trace.compiles
        ids = [compiled.id for compiled in compiles]
        for found in self.findings:
            if not found.expected and found.where and found.where[0] in ids:
                return ExplorerAnalysis(self.browser, ids.index(found.where[0]), found.cause)
        slowest = max(range(len(ids)), key=lambda at: compiles[at].seconds, default=0)
        return ExplorerAnalysis(self.browser, slowest, "")

    def lines(self, id: str) -> "DataFrame":
        return self.browser.lines(self._position(id))

    def to_saved(self) -> saved.SavedResult:
        fields = msgspec.structs.asdict(self.trace)
        return saved.SavedResult(self.kind, _SavedRecording(**fields, trials=self.trials))

    @classmethod
    def from_saved(cls, data: object, source: files.Source) -> Self:
        fields = msgspec.structs.asdict(saved.convert(data, _SavedRecording, source))
        trials = fields.pop("trials")
        recording = cls(Trace(**fields))
        recording.trials = trials
        return recording

    @property
    def trace(self) -> Trace:
        trace = self._source if isinstance(self._source, Trace) else self._source()
        if self._sealed is None or self._sealed[0] is not trace:
            self._sealed = trace, _with_credentials_masked(trace)
        return self._sealed[1]

    def finish(self) -> None:
        self._source = self.trace

    def _position(self, compile_id: str) -> int:
        ids = [compiled.id for compiled in self.trace.compiles]
        if compile_id not in ids:
            known = f"It has {prose.listing(ids)}." if ids else "It has none."
            raise WhymissError(f"This recording has no compile {compile_id!r}. {known}")
        return len(ids) - 1 - ids[::-1].index(compile_id)

    def bytecode_at(self, position: int) -> BytecodeAnalysis | None:
        """Return a compile's bytecode, or None if it was not recorded live."""
        trace = self.trace
        if position not in self._bytecodes and trace.live:
            self._bytecodes[position] = bytecode_of(trace.compiles, position)
        return self._bytecodes.get(position)

    def headline(self) -> str:
        headline = headlines.describe_run(self.trace)
        return f"{headline} " + verdict.summary(self.trials) if self.trials else headline

    def answer(self) -> str:
        """Add up the faults, if there are several. A single one's cost is on its own line."""
        faults = (one for one in self.findings if not one.expected and one.cause != Cause.UNKNOWN)
        costs = [one.cost for one in faults if one.unit == "seconds" and one.cost]
        return f"{prose.seconds(sum(costs))} went to {len(costs)} faults." if costs[1:] else ""

    def times(self) -> dict[str, float]:
        slowest = on_slowest_rank(
            self.trace.compiles, lambda one: one.rank, lambda one: one.seconds
        )
        spent = {
            label: sum(one.phases.get(phase, 0) for one in slowest)
            for phase, label in phases.PHASES.items()
        }
        return {label: seconds for label, seconds in spent.items() if seconds}

    def diff(self, after: Self) -> ComparisonAnalysis:
        old, new = self.trace, after.trace
        rows = [
            (run, one.id, names.function_name(one), one.aot_cache, one.fx_cache, one.seconds)
            for run, trace in (("before", old), ("after", new))
            for one in trace.compiles
        ]
        notes = [
            Note(f"{label}: " + note.text, note.kind)
            for label, side in (("Before", self), ("After", after))
            for note in side.notes()
        ]
        if new.compiles and not any(one.lookups or one.used_inductor for one in new.compiles):
            notes.append(
                Note("The later run used no disk cache, so only new recompiles are listed.")
            )
        findings = wording.findings(diagnosis.between(old, new), new)
        return ComparisonAnalysis(
            (self, after),
            regressions.opening(old, new) + headlines.describe_comparison(old, new),
            [*findings, *regressions.unexplained(old, new, findings)],
            _frame(rows, "run id function aot_cache fx_cache seconds"),
            notes,
        )

    def tables(self) -> Mapping[str, "DataFrame"]:
        brief = self.compiles.drop(columns=["guards", "graph", "code"])
        tables = {"compiles": brief, "calls": self.calls}
        return tables | {"what_if": _table_of(self.trials)} if self.trials else tables

    def printed(self) -> str:
        return "What if:\n" + verdict.as_text(self.trials) if self.trials else ""


def _with_credentials_masked(trace: Trace) -> Trace:
    """Mask each credential of an argument or the source, also where a guard has it unnamed."""
    arguments = {pair for call in trace.calls for pair in call.values.items()}
    # A number may be a size or a token's id, which the diagnosis needs.
    texts = {pair: dict([pair]) for pair in arguments if pair[1].endswith(("'", '"'))}
    secrets = credentials.Secrets(list(texts.values()))
    profiles = (compiled.profile for compiled in trace.compiles if compiled.profile)
    sources = {"\n".join(function.lines) for one in profiles for function in one.functions}
    secrets.add(list(sources), by_name=False)
    if not secrets.count:
        return trace
    plain = msgspec.to_builtins(trace)
    for call in plain["calls"]:
        for name, value in call.get("values", {}).items():
            if (name, value) in texts:
                call["values"][name] = secrets.masked(value, credentials.hide_with_digest, name)
    return msgspec.convert(
        secrets.masked(plain, credentials.hide_with_digest, by_name=False), type(trace)
    )


def shapes_of(compiled: Compile) -> dict[str, tuple[int | str, ...]]:
    return {
        names.source_name(tensor.source, compiled): tensor.shape
        for tensor in compiled.inputs
        if not tensor.is_weight
    }


def _table_of(trials: Trials) -> "DataFrame":
    from whymiss.compiles.trials import table  # It imports pandas.

    return table.to_frame(trials)


def _frame(rows: list[Any], columns: str) -> "DataFrame":
    import pandas as pd  # It takes longer to import than most traces take to read.

    # pandas may keep text in Arrow, which takes no lone surrogate.
    cells = [[files.well_formed(one) if type(one) is str else one for one in row] for row in rows]
    return pd.DataFrame(cells, columns=columns.split())
