"""Start a model from the cache: load a matching entry, or compile and save one."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from whymiss import prose
from whymiss.errors import WhymissError
from whymiss.findings import Finding
from whymiss.runtime import devices, outputs
from whymiss.runtime.compile_cache import entries, explanations, hashing
from whymiss.runtime.compile_cache.cuda_graphs import CudaGraph
from whymiss.runtime.compile_cache.entries import GENERAL, Manifest, StoredEntry
from whymiss.runtime.compile_cache.policy import Factors, KeyPolicy, field_digests
from whymiss.runtime.compile_cache.sizes import SizedInputs
from whymiss.runtime.compile_cache.start import LoadedArtifact, StartAnalysis
from whymiss.runtime.internals import aot, inductor
from whymiss.runtime.internals.inputs import Inputs, Model
from whymiss.runtime.workers.processes import reason
from whymiss.sensitive import Sensitive, fill


class Startup:
    """Performs the steps of one start, and records their outcome in `start`."""

    def __init__(
        self,
        folder: Path,
        policy: KeyPolicy,
        model: Model,
        sizing: SizedInputs,
        config: object,
        compile_sizes: Sequence[int],
    ) -> None:
        self._folder, self._policy, self._model, self._sizing = folder, policy, model, sizing
        self._compile_sizes = compile_sizes
        self._known: Factors = policy.settings(config) | {
            "code": policy.code(model),
            "compiler": policy.compiler(model, sizing.device, compile_sizes),
        }
        self._lock = hashing.digest(self._known)[:16]
        self._fields = dict(field_digests(config))
        self.start = StartAnalysis(model, sizing)

    def load_or_compile(self, pending: set[int]) -> None:
        """Load a matching entry, or compile. It saves only if that leaves no size `pending`."""
        start, device = self.start, self._sizing.device
        self._warm_up()
        began = devices.clock(device)
        with entries.locked(self._folder, self._lock):
            stored, damaged = entries.scan(self._folder)
            refusals = [found for entry in self._matching(stored) for found in self._load(entry)]
            if start.hit:
                found = []
            else:
                waiting = devices.clock(device)
                inductor.start_compile_workers(device)
                began += devices.clock(device) - waiting  # A process pays that once.
                unsaved = self._compile_and_save(pending)
                if start.key in damaged:
                    refusals.append(explanations.load_failure(start.key, damaged.pop(start.key)))
                found = refusals[:1] or explanations.miss(self._model, start.key_factors, stored)
                # If nothing is ever saved, the empty folder follows from that and is not reported.
                found = unsaved + [item for item in found if stored or refusals or not unsaved]
        start.seconds = devices.clock(device) - began
        start.recorded_findings += [
            replace(item, cost=start.seconds / len(found)) for item in found
        ]
        start.remarks += [*self._guard_notes(), *(f"Skipped {why}" for why in damaged.values())]
        if device != "cpu":
            start.remarks.append(
                "GPU kernels are tuned on their first call, at every start. That is not timed here."
            )

    def capture(self, sizes: Sequence[int]) -> None:
        """Record a CUDA graph for each size. No file can hold one, so every start does."""
        module = getattr(self._model, "__self__", self._model)
        if not sizes:
            return
        if not devices.is_gpu(self._sizing.device):
            self.start.remarks.append("capture_sizes are for CUDA graphs, so none was captured.")
        elif not isinstance(module, torch.nn.Module):
            self.start.remarks.append(
                "No CUDA graph was captured: only a module's tensors can be watched for a move."
            )
        else:
            self._capture_each(sizes, module)

    def _capture_each(self, sizes: Sequence[int], module: torch.nn.Module) -> None:
        ready, pool = self.start.ready, torch.cuda.graph_pool_handle()
        skipped: dict[str, list[int]] = {}
        with inductor.cache_folder(self._new_scratch()):
            # The largest comes first, so that the others fit in its memory.
            for size in sorted(sizes, reverse=True):
                artifact, inputs = (
                    ready.get(str(size), ready[GENERAL]).artifact,
                    self._sizing.at(size),
                )
                if artifact.failed_guard(self._model, inputs):
                    skipped.setdefault("its guards refuse that", []).insert(0, size)
                    continue
                try:
                    run = partial(artifact, self._model)
                    self.start.captured[size] = CudaGraph(run, inputs, module, pool)
                except Exception as error:  # A wrong hit may raise, and `verify` explains that.
                    skipped.setdefault(Sensitive(reason(error), "it raised"), []).insert(0, size)
        self.start.remarks += [
            fill("No CUDA graph was captured at size {}: {}.", prose.listing(own), why)
            for why, own in skipped.items()
        ]

    def verify(self) -> None:
        start = self.start
        mismatches = (
            outputs.find_mismatch(start, self._model, item) for _, item in self._examples()
        )
        mismatch = next(filter(None, mismatches), None)
        start.equals_eager = mismatch is None
        start.crashed = mismatch is not None and mismatch.raised
        if mismatch and start.hit:
            wrong_hit = explanations.wrong_hit(
                mismatch.description, start.unhashed, has_placeholders=self._policy.placeholders
            )
            start.recorded_findings.append(wrong_hit)
        elif mismatch:
            start.remarks.append(
                fill("The new artifact {}. Is the model random or stateful?", mismatch.description)
            )

    def _warm_up(self) -> None:
        """Probe the device. That takes seconds, so the results stay in the folder if they can."""
        probes = self._new_scratch()
        if os.access(self._folder, os.W_OK):
            probes = self._folder / ".probes"
        with inductor.cache_folder(probes):
            inductor.warm_up(self._sizing.device)

    def _examples(self) -> Iterator[tuple[str, Inputs]]:
        yield GENERAL, self._sizing.example
        for size in self._compile_sizes:
            yield str(size), self._sizing.at(size)

    def _factors(self, traced: list[hashing.Source]) -> Factors:
        listed = {"files": traced} if self._policy.source == "files" else {}
        return self._known | {"code": self._known["code"] | listed}

    def _matching(self, stored: Sequence[StoredEntry]) -> Iterator[StoredEntry]:
        """Yield the entries whose key matches, after rehashing the files that each one traced."""
        for entry in stored:
            code = entry.factors["code"]
            if self.start.hit or entry.factors["config"] != self._known["config"]:
                continue
            now = self._factors(hashing.rehash(self._model, code.get("files", ())))
            if entries.key_of(now) == entries.key_of(entry.factors):
                yield entry

    def _load(self, entry: StoredEntry) -> Iterator[Finding]:
        """Load the first archive whose guards pass.

        Yield a finding for each one rejected before it.
        """
        if not (archives := entry.archives()):
            yield explanations.emptied(entry.folder.name)
        for archive in archives:
            try:
                manifest = entries.read_manifest(archive)
                ready = self._unpacked(archive, manifest)
            except Exception as error:  # Unpickling can raise anything.
                with suppress(OSError):
                    archive.unlink()
                yield explanations.load_failure(entry.folder.name, reason(error))
                continue
            unhashed = explanations.unhashed_changes(self._model, self._fields, manifest)
            if failed_guard := ready[GENERAL].artifact.failed_guard(
                self._model, self._sizing.example
            ):
                yield explanations.guard_miss(failed_guard, unhashed)
                continue
            self.start.hit, self.start.ready, self.start.key_factors = True, ready, entry.factors
            self.start.unhashed = unhashed
            return

    def _unpacked(self, archive: Path, manifest: Manifest) -> dict[str, LoadedArtifact]:
        scratch, device, ready = self._new_scratch(), self._sizing.device, {}
        artifacts = entries.unpack(archive, scratch)
        with inductor.cache_folder(scratch):
            for size, guards in manifest.guards.items():
                began = devices.clock(device)
                artifact = aot.Artifact(artifacts[size])
                ready[size] = LoadedArtifact(artifact, devices.clock(device) - began, *guards)
        return ready

    def _compile_and_save(self, pending: set[int]) -> list[Finding]:
        start, scratch, built = self.start, self._new_scratch(), {}
        with inductor.cache_folder(scratch), inductor.without_tuning_files(self._sizing.device):
            for size, inputs in self._examples():
                built[size] = self._compile(size, inputs)
                if size != GENERAL:
                    pending.discard(int(size))
        modules = {module for item in built.values() for module in item.traced_modules}
        traced = hashing.hashed_sources(self._model, modules)
        start.key_factors = self._factors(traced)
        if pending:
            return [explanations.never_saved(start.key, pending)]
        guards = {size: (item.guards_kept, item.guards_total) for size, item in built.items()}
        artifacts = {size: item.data for size, item in built.items()}
        archive = entries.pack(Manifest(guards, self._fields, traced), artifacts, scratch)
        try:
            entries.store(self._folder, start.key_factors, archive, self._lock)
        except (WhymissError, OSError) as error:
            return [explanations.not_writable(start.key, str(error))]
        start.saved = True
        return []

    def _compile(self, size: str, inputs: Inputs) -> aot.Built:
        began = devices.clock(self._sizing.device)
        dynamic = self._sizing.dims if size == GENERAL else []
        try:
            built = aot.build(self._model, inputs, dynamic, guards=self._policy.guards)
            artifact = aot.Artifact(built.data)
        except Exception as error:
            raise WhymissError(
                f"{hashing.name_of(self._model)} cannot be compiled as one graph and saved, for "
                f"{'the general size' if size == GENERAL else f'size {size}'}: {reason(error)}."
            ) from error
        seconds = devices.clock(self._sizing.device) - began
        self.start.ready[size] = LoadedArtifact(
            artifact, seconds, built.guards_kept, built.guards_total
        )
        return built

    def _guard_notes(self) -> Iterator[str]:
        kept, total = (general := self.start.ready[GENERAL]).guards_kept, general.guards_total
        if not self._policy.guards:
            yield "Guards were dropped: nothing checks that a call suits its artifact."
        elif not kept:
            yield "torch could save none of this model's guards: nothing checks its calls."
        elif kept < total:
            yield f"torch could not save {total - kept:,} of {total:,} guards."

    def _new_scratch(self) -> Path:
        """Make a new folder, because overwriting a loaded kernel crashes the process."""
        return Path(tempfile.mkdtemp(dir=self.start.scratch))
