"""The sections of each kind of result's report. A page arranges what its result holds."""

from functools import singledispatch
from typing import Any

from whymiss.report import Sections
from whymiss.results import Result
from whymiss.views.charts import padding as padding_charts
from whymiss.views.charts import replay as replay_charts
from whymiss.views.charts import startup as startup_charts
from whymiss.views.charts import sweep as sweep_charts
from whymiss.views.pages import (
    audit,
    blocks,
    bytecode,
    cache_folder,
    generation,
    inductor_cache,
    investigation,
    padding,
    recording,
    replay,
    startup,
    sweep,
    tables,
)


@singledispatch
def sections(result: Result) -> Sections:
    """A result with no page of its own shows its tables."""
    return [tables.of_frame(frame) for frame in result._tables().values() if len(frame)]


@singledispatch
def lead(result: Result) -> Sections:
    """What a report shows before its findings."""
    return []


@singledispatch
def plot(result: Result, *arguments: Any) -> Any:
    raise TypeError(f"A {result._noun} has no chart.")


# Each is registered for the class that its first parameter is annotated with.
sections.register(audit.sections)
sections.register(blocks.of_capture)
sections.register(blocks.of_tree)
sections.register(bytecode.sections)
sections.register(cache_folder.sections)
sections.register(generation.sections)
sections.register(inductor_cache.sections)
sections.register(investigation.sections)
sections.register(padding.sections)
sections.register(recording.sections)
sections.register(replay.of_explanation)
sections.register(replay.sections)
sections.register(startup.sections)
sections.register(sweep.sections)
lead.register(replay.lead)
plot.register(padding_charts.plot)
plot.register(replay_charts.plot)
plot.register(startup_charts.plot)
plot.register(sweep_charts.plot)
