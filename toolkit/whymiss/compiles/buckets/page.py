"""Lay out a bucket plan's page: its chart, its warm-up calls and its flag for vLLM."""

from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from whymiss import prose, sensitive
from whymiss.compiles.buckets.analysis import BucketsAnalysis
from whymiss.render import figures, palette
from whymiss.report import Code, Fold, Heading, Picture, Remark, Sections, Table
from whymiss.sensitive import Sensitive

_MOST_ROWS = 50


def sections(result: BucketsAnalysis) -> Sections:
    if not result.edges:
        return [Heading("Warm up with"), _warmup(result)]
    plans = _plans(result)
    described = "Padding against graphs: " + "; ".join(
        f"{n}: {waste}" for n, waste, *_ in plans.rows
    )
    return [
        Picture(partial(plot, result), described),
        Heading("Warm up with"),
        _warmup(result),
        Fold("Each number of graphs", [plans]),
        Fold(
            "For vLLM",
            [
                Remark("vLLM's sizes count all the tokens of a step. If these do too:"),
                Code(Sensitive(result.vllm_flag, result.vllm_flag), "shell"),
            ],
        ),
    ]


def _plans(result: BucketsAnalysis) -> Table:
    rows = [
        [
            f"{plan.graphs:,}",
            prose.percent(plan.waste),
            "yes" if result.is_within_limit(plan) else "no",
            *(", ".join(map(str, edges)) for edges in plan.edges),
        ]
        for plan in result.plans[:_MOST_ROWS]
    ]
    header = ["graphs", "padding", "within the limit", *result.histogram.labels]
    return Table(header, rows, len(result.plans) - len(rows))


def _warmup(result: BucketsAnalysis) -> Table:
    warmup = result.warmup
    columns = [name for name in warmup if name == "calls" or any(warmup[name])]
    rows = [
        [_cell(name, getattr(call, name)) for name in columns]
        for call in warmup.head(_MOST_ROWS).itertuples()
    ]
    return Table(columns, rows, len(warmup) - len(rows))


def _cell(column: str, value: object) -> str:
    if not isinstance(value, dict):
        return f"{value:,}" if isinstance(value, int) else str(value)
    show = str if column == "shapes" else sensitive.value
    items = (sensitive.expression(name) + ": " + show(item) for name, item in value.items())
    return sensitive.joined(", ", items)


_LINE = "#0072b2"
_MOST_DOTS = 48


def plot(result: BucketsAnalysis) -> figures.Chart:
    chart = figures.Chart(3.6)
    axes = figures.tidy(chart.subplots())
    title = "More graphs mean less padding, and more compiling"
    axes.set_title(title, loc="left", fontsize=11, color=figures.INK)
    table, usual = result.table, result.powers_of_two
    best = "The best sizes" if result.exact else "The best sizes found"
    dot = "o" if len(table) <= _MOST_DOTS else ""
    axes.plot(
        table.graphs, table.waste, marker=dot, color=_LINE, markersize=4, label=best, clip_on=False
    )
    last = max(table.graphs.max(), table.graphs.min() + 3)
    if usual.graphs <= 2 * last:  # Any further, and it would squash the curve.
        last = max(last, usual.graphs)
        label = f"Powers of two: {_cost(usual.graphs, usual.waste)}"
        axes.plot(usual.graphs, usual.waste, "D", color=figures.FAINT, label=label, clip_on=False)
    axes.plot(
        result.graphs,
        result.waste,
        "o",
        color=palette.WRONG if result.findings else palette.HIT,
        markersize=11,
        clip_on=False,
        label=f"This plan: {_cost(result.graphs, result.waste)}",
    )
    margin = max(0.5, last / 50)
    top = max(table.waste.max(), usual.waste, 0.01) * 1.2
    axes.set(xlim=(table.graphs.min() - margin, last + margin), ylim=(0, top))
    _shade_past_the_limit(axes, result)
    axes.set_xlabel("Graphs to compile", fontsize=9, color=figures.INK)
    axes.set_ylabel("Share of the work that is padding", fontsize=9, color=figures.INK)
    axes.xaxis.set_major_locator(MaxNLocator(16, integer=True, steps=[1, 2, 5, 10]))
    figures.in_percent(axes.yaxis)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.grid(axis="y", color="#e8eaed", linewidth=0.8)
    axes.set_axisbelow(True)
    axes.set_yticks([tick for tick in axes.get_yticks() if tick <= min(top, 1.001)])
    # Outside, where its markers cannot be taken for points, nor hide any.
    chart.legend(loc="outside lower center", ncols=3, fontsize=8.5, reverse=True, frameon=False)
    return chart


def _cost(graphs: int, waste: float) -> str:
    return f"{prose.count(graphs, 'graph')}, {prose.percent(waste)} padding"


def _shade_past_the_limit(axes: Axes, result: BucketsAnalysis) -> None:
    table, (left, right) = result.table, axes.get_xlim()
    past = table.graphs[~table.within_limit]
    if result.most_within_limit is None and past.empty:
        return
    start = max(left, (result.most_within_limit or past.min() - 1) + 0.5)
    if start < right:
        axes.axvspan(start, right, color=palette.MISS, alpha=0.14, linewidth=0)
        words = "Above the recompile limit:\nfurther shapes run uncompiled"
        axes.annotate(words, (0.99, 0.98), xycoords="axes fraction", ha="right", va="top", size=9)
