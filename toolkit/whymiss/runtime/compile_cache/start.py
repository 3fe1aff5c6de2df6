"""Define the result of `CompileCache.compile`: a callable model, with its hit or miss."""

import os
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from whymiss import credentials, prose
from whymiss.analysis import Analysis
from whymiss.errors import WhymissError
from whymiss.findings import Finding, Note, ranked
from whymiss.keys import factors
from whymiss.results import Result
from whymiss.runtime.compile_cache import explanations
from whymiss.runtime.compile_cache.cuda_graphs import CudaGraph
from whymiss.runtime.compile_cache.entries import GENERAL, key_of
from whymiss.runtime.compile_cache.policy import Factors
from whymiss.runtime.compile_cache.sizes import SizedInputs
from whymiss.runtime.internals.aot import Artifact, FailedGuard
from whymiss.runtime.internals.inputs import Inputs, Model
from whymiss.saved import SavedResult


@dataclass(frozen=True)
class LoadedArtifact:
    """Holds an artifact that is ready to run, and the time taken to compile or load it."""

    artifact: Artifact
    seconds: float
    guards_kept: int
    guards_total: int


class StartAnalysis(Analysis):
    """Runs a start's artifacts, and holds the findings from loading or compiling them."""

    kind = noun = "start"

    def __init__(self, model: Model, sizing: SizedInputs) -> None:
        self.hit = self.saved = False
        self.seconds = 0.0
        self.equals_eager: bool | None = None
        self.crashed = False
        self._model = model
        self._sizing = sizing
        self.key_factors: Factors = {}
        self.ready: dict[str, LoadedArtifact] = {}
        self.captured: dict[int, CudaGraph] = {}
        self.recorded_findings: list[Finding] = []
        self.remarks: list[str] = []
        self.unhashed: list[str] = []
        self._guard_failures: Counter[FailedGuard] = Counter()
        # Kernels are read from here for as long as the model is in use.
        self.scratch = Path(tempfile.mkdtemp(prefix="whymiss-"))
        weakref.finalize(self, _remove, self.scratch, os.getpid())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = Inputs(args, kwargs)
        size = self._sizing.size_of(inputs)
        with torch.no_grad():
            for ready in filter(None, [self.ready.get(str(size)), self.ready[GENERAL]]):
                if (failed_guard := ready.artifact.failed_guard(self._model, inputs)) is None:
                    captured = self.captured.get(size or 0)
                    if captured and captured.fits(inputs):
                        return captured(inputs)
                    return ready.artifact(self._model, inputs)
                last = failed_guard
            self._guard_failures[last] += 1
            return inputs.pass_to(self._model)

    @property
    def key(self) -> str:
        return key_of(self.key_factors)

    @property
    def factors(self) -> dict[str, Any]:
        return dict(credentials.hidden(factors.flatten(self.key_factors)))

    @property
    def table(self) -> pd.DataFrame:
        outcome = "loaded" if self.hit else "compiled"
        return pd.DataFrame(
            [
                (size, outcome, ready.seconds, ready.guards_kept, ready.guards_total)
                for size, ready in self.ready.items()
            ],
            columns=["size", "outcome", "seconds", "guards_kept", "guards"],
        )

    @property
    def findings(self) -> list[Finding]:
        return ranked([*self.recorded_findings, *explanations.ran_eagerly(self._guard_failures)])

    def notes(self) -> list[Note]:
        notes = list(self.remarks)
        if self.unhashed and self.equals_eager is None:
            changed = f"{prose.listing(self.unhashed)} changed since the compile, outside the key."
            notes.insert(0, f"{changed} verify=True checks whether that matters.")
        return list(map(Note, notes))

    def to_saved(self) -> SavedResult:
        raise WhymissError("A start holds a live model. Its cache folder is what `load` opens.")

    def headline(self) -> str:
        what = prose.count(len(self.ready), "artifact")
        deed = f"Hit on {self.key}: loaded" if self.hit else f"Miss on {self.key}: compiled"
        kept = "" if self.hit else ", and saved" if self.saved else ", and saved nothing"
        verdict = {True: " The output equals eager.", False: " The output is not eager's."}
        checked = "" if self.equals_eager is None else verdict[self.equals_eager]
        if self.crashed:
            checked = " It crashed when it was run."
        return f"{deed} {what} in {prose.seconds(self.seconds)}{kept}.{checked}"

    def tables(self) -> Mapping[str, pd.DataFrame]:
        return {"table": self.table}


class Start(Result[StartAnalysis]):
    """Runs a model that was started from a compile cache. Call it as you would the model."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run without gradients. A call that no artifact's guards accept runs uncompiled."""
        return self._analysis(*args, **kwargs)

    @property
    def hit(self) -> bool:
        """Whether every artifact was loaded, and none compiled."""
        return self._analysis.hit

    @property
    def saved(self) -> bool:
        """Whether this start wrote to the cache."""
        return self._analysis.saved

    @property
    def seconds(self) -> float:
        """The time to look up, then load or compile. Once-a-process costs are not in it."""
        return self._analysis.seconds

    @property
    def equals_eager(self) -> bool | None:
        """Whether outputs matched the uncompiled model's. None unless `verify` was asked for."""
        return self._analysis.equals_eager

    @property
    def key(self) -> str:
        """The name of the entry's folder."""
        return self._analysis.key

    @property
    def factors(self) -> dict[str, Any]:
        """All that the key was made from, by dotted name."""
        return self._analysis.factors

    @property
    def table(self) -> pd.DataFrame:
        """A row for each artifact."""
        return self._analysis.table


def _remove(folder: Path, owner: int) -> None:
    """Remove a folder, unless this is a forked child of its owner, such as a data loader."""
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
