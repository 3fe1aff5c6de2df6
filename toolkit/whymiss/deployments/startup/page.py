"""Lays out a start-up log's page: where the time went, and each process's verdict."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from whymiss import prose
from whymiss.compiles.charts import PHASES
from whymiss.deployments.startup import sentences, serving_chart
from whymiss.deployments.startup.analysis import StartupLogAnalysis
from whymiss.deployments.startup.model import ServerStart, Verdict
from whymiss.deployments.startup.sentences import PHASE_WORDS
from whymiss.errors import WhymissError
from whymiss.render import figures, palette
from whymiss.report import Chip, Fold, Heading, Picture, Remark, Sections, Table, Value

VERDICTS = {
    "hit": palette.HIT,
    "miss": palette.MISS,
    "load failure": palette.WRONG,
    "disabled": palette.OUTCOMES["bypass"],
    "cannot tell": palette.NEUTRAL,
}
_MOST_VERDICTS = 32
_MOST_GAPS = 3


def sections(log: StartupLogAnalysis) -> Sections:
    started = _start(log) if log.starts else []
    if len(log.data.statistics) < 2:
        return started
    picture = Picture(partial(plot_serving, log), "Hit rate, KV cache usage and queues over time")
    served = [Heading("While it served"), picture]
    return [*served, *started] if log.is_mostly_serving else [*started, *served]


def _start(log: StartupLogAnalysis) -> Sections:
    picture = Picture(partial(plot, log), "Seconds spent in each phase of the start")
    pauses = [
        Remark(sentences.describe_gap(log.start, gap, sentences.name_line) + ".")
        for gap in log.start.gaps()[:_MOST_GAPS]
    ]
    return [
        Heading("Where the time went"),
        Remark("No line of this log gives a time.", "empty") if log.phases.empty else picture,
        Fold("The longest pauses that no line accounts for", pauses) if pauses else None,
        *_verdicts(log.verdicts),
    ]


def _verdicts(verdicts: pd.DataFrame) -> Sections:
    if verdicts.empty:
        return []
    several = verdicts["start"].nunique() > 1
    rows = [
        (
            f"start {row['start']}, {row['process']}" if several else row["process"],
            row["part"],
            Chip(row["verdict"], VERDICTS[row["verdict"]]),
            prose.seconds(row["seconds"]).replace(" ", "\xa0") if row["seconds"] else "–",
            Value(prose.shorten(row["evidence"], 110)),
        )
        for row in verdicts.head(_MOST_VERDICTS).to_dict("records")
    ]
    header = ["process", "part", "verdict", "time", "the line that says so"]
    return [Fold("Each process's verdict", [Table(header, rows, len(verdicts) - len(rows))])]


_PHASES = PHASES | {
    "download": ("Downloading weights", "#8c613c"),
    "weights": ("Loading the model", "#aa4499"),
    "compile": ("Rest of torch.compile", PHASES["aot_autograd"][1]),
    "run": ("Warm-up run", PHASES["run"][1]),
    "kernels": ("Warming up JIT kernels", "#999933"),
    "media": ("Multi-modal warm-up", "#882255"),
    "engine": ("Rest of the engine's start", PHASES["other"][1]),
    "unlogged": ("No line accounts for it", "white"),
}
_VERDICT_WORDS: dict[Verdict | None, str] = {
    Verdict.HIT: "cache hit",
    Verdict.MISS: "cache miss",
    Verdict.DISABLED: "cache disabled",
    Verdict.LOAD_FAILURE: "load failure",
}
_MOST_STARTS = 12
_LONGEST_NAME = 36


def plot_serving(log: StartupLogAnalysis) -> Figure:
    if not log.data.statistics:
        raise WhymissError("This log has none of vLLM's lines of statistics.")
    return serving_chart.chart(log.statistics, log.falls)


def plot(log: StartupLogAnalysis) -> Figure:
    figure = figures.Chart(height=0.7 + 0.3 * max(len(log.phases), 1))
    axes = figures.tidy(figure.subplots())
    total = log.phases["seconds"].sum()
    for row, (phase, seconds) in enumerate(log.phases.itertuples(index=False)):
        bar = axes.barh(row, seconds, height=0.7, **_style(phase))
        label = f"{prose.seconds(seconds)} ({seconds / total:.0%})"
        axes.bar_label(bar, [label], padding=4, fontsize=9, color=figures.INK)
    axes.set_yticks(range(len(log.phases)), [_PHASES[phase][0] for phase in log.phases["phase"]])
    axes.invert_yaxis()
    axes.margins(x=0.18)
    axes.set_xlabel("Seconds, on the slowest rank", color=figures.INK, fontsize=9)
    return figure


def plot_starts(starts: Sequence[tuple[str, ServerStart]]) -> Figure:
    """Draw a bar for each of the latest starts, split by phase."""
    starts = starts[-_MOST_STARTS:]
    spent = [start.phases() for _, start in starts]
    longest = max(sum(one.values()) for one in spent)
    shown = [name for name in PHASE_WORDS if any(one.get(name, 0) > longest / 500 for one in spent)]
    figure = figures.Chart(height=0.8 + 0.2 * -(-len(shown) // 4) + 0.36 * len(starts))
    axes = figures.tidy(figure.subplots())
    ends = [0.0] * len(starts)
    for name in PHASE_WORDS:
        widths = [one.get(name, 0) for one in spent]
        label = _PHASES[name][0] if name in shown else None
        bars = axes.barh(range(len(starts)), widths, 0.7, ends, label=label, **_style(name))
        ends = [end + width for end, width in zip(ends, widths, strict=True)]
    labels = [_bar_label(start, end) for (_, start), end in zip(starts, ends, strict=True)]
    axes.bar_label(bars, labels, padding=4, fontsize=9, color=figures.INK)
    axes.set_yticks(
        range(len(starts)), [figures.literal(_shorten_from_left(name)) for name, _ in starts]
    )
    axes.invert_yaxis()
    axes.set_xlim(0, longest * 1.4)
    axes.set_xlabel("Seconds to start, on the slowest rank", color=figures.INK, fontsize=9)
    figure.legend(loc="outside upper left", ncols=4, frameon=False, fontsize=8.5, handlelength=1)
    return figure


def _style(phase: str) -> dict[str, Any]:
    hatched = {"hatch": "////", "edgecolor": palette.NEUTRAL, "linewidth": 0}
    return {"color": _PHASES[phase][1], **(hatched if phase == "unlogged" else {})}


def _bar_label(start: ServerStart, seconds: float) -> str:
    ending = "never came up" if start.came_up is False else _VERDICT_WORDS.get(start.verdict)
    return f"{seconds:,.0f} s, {ending}" if ending else f"{seconds:,.0f} s"


def _shorten_from_left(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}"
