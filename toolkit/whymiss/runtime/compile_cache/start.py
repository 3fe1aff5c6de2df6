"""One start from a compile cache: the compiled model, and how it came to be."""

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

from whymiss import credentials, prose, saved
from whymiss.errors import WhymissError
from whymiss.findings import Finding, Note, ranked
from whymiss.keys import factors
from whymiss.results import Result
from whymiss.runtime.compile_cache import explanations
from whymiss.runtime.compile_cache.capture import Captured
from whymiss.runtime.compile_cache.entries import GENERAL, key_of
from whymiss.runtime.compile_cache.policy import Factors
from whymiss.runtime.compile_cache.sizes import Sizing
from whymiss.runtime.internals.aot import Artifact, Objection
from whymiss.runtime.internals.inputs import Inputs, Model


@dataclass(frozen=True)
class Ready:
    """An artifact that was compiled or loaded."""

    artifact: Artifact
    seconds: float
    guards_kept: int
    guards_total: int


class Start(Result):
    """A model started from a compile cache. Call it as you would the model."""

    _noun = "start"

    def __init__(self, model: Model, sizing: Sizing) -> None:
        self.hit = False
        """Whether every artifact was loaded, and none compiled."""
        self.saved = False
        """Whether this start wrote to the cache."""
        self.seconds = 0.0
        """Looking up, then loading or compiling. Once-a-process costs are not in it."""
        self.equals_eager: bool | None = None
        """Whether outputs matched the uncompiled model's. None unless `verify` was asked for."""
        self._model = model
        self._sizing = sizing
        self._factors: Factors = {}
        self._ready: dict[str, Ready] = {}
        self._captured: dict[int, Captured] = {}
        self._found: list[Finding] = []
        self._remarks: list[str] = []
        self._unhashed: list[str] = []
        self._turned_down: Counter[Objection] = Counter()
        # Kernels are read from here for as long as the model is in use.
        self._scratch = Path(tempfile.mkdtemp(prefix="whymiss-"))
        weakref.finalize(self, _remove, self._scratch, os.getpid())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run without gradients. A call that no artifact's guards accept runs uncompiled."""
        inputs = Inputs(args, kwargs)
        size = self._sizing.size_of(inputs)
        with torch.no_grad():
            for ready in filter(None, [self._ready.get(str(size)), self._ready[GENERAL]]):
                if (objection := ready.artifact.objection(self._model, inputs)) is None:
                    captured = self._captured.get(size or 0)
                    if captured and captured.fits(inputs):
                        return captured(inputs)
                    return ready.artifact(self._model, inputs)
                last = objection
            self._turned_down[last] += 1
            return inputs.fed_to(self._model)

    @property
    def key(self) -> str:
        """The name of the entry's folder."""
        return key_of(self._factors)

    @property
    def factors(self) -> dict[str, Any]:
        """All that the key was made from, by dotted name."""
        return dict(credentials.hidden(factors.flatten(self._factors)))

    @property
    def table(self) -> pd.DataFrame:
        """A row for each artifact."""
        outcome = "loaded" if self.hit else "compiled"
        return pd.DataFrame(
            [
                (size, outcome, ready.seconds, ready.guards_kept, ready.guards_total)
                for size, ready in self._ready.items()
            ],
            columns=["size", "outcome", "seconds", "guards_kept", "guards"],
        )

    @property
    def _findings(self) -> list[Finding]:
        return ranked([*self._found, *explanations.ran_eagerly(self._turned_down)])

    def _notes(self) -> list[Note]:
        notes = list(self._remarks)
        if self._unhashed and self.equals_eager is None:
            changed = f"{prose.listing(self._unhashed)} changed since the compile, outside the key."
            notes.insert(0, f"{changed} verify=True checks whether that matters.")
        return list(map(Note, notes))

    def _evidence(self) -> saved.Evidence:
        raise WhymissError("A start holds a live model. Its cache folder is what `load` opens.")

    def _headline(self) -> str:
        what = prose.count(len(self._ready), "artifact")
        deed = f"Hit on {self.key}: loaded" if self.hit else f"Miss on {self.key}: compiled"
        kept = "" if self.hit else ", and saved" if self.saved else ", and saved nothing"
        verdict = {True: " The output equals eager.", False: " The output is not eager's."}
        checked = "" if self.equals_eager is None else verdict[self.equals_eager]
        return f"{deed} {what} in {prose.seconds(self.seconds)}{kept}.{checked}"

    def _tables(self) -> Mapping[str, pd.DataFrame]:
        return {"table": self.table}


def _remove(folder: Path, owner: int) -> None:
    """Remove a folder, unless this is a forked child of its owner, such as a data loader."""
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
