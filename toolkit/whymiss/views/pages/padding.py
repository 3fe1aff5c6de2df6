"""A bucket plan's chart, its warm-up calls and its line for vLLM."""

from functools import partial

from whymiss import quotes
from whymiss.compiles.padding.result import Buckets
from whymiss.compiles.padding.wording import percent
from whymiss.quotes import Quote
from whymiss.report import Code, Fold, Heading, Picture, Remark, Sections, Table
from whymiss.views.charts.padding import plot

_MOST_ROWS = 50


def sections(result: Buckets) -> Sections:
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
                Code(Quote(result._for_vllm, result._for_vllm), "shell"),
            ],
        ),
    ]


def _plans(result: Buckets) -> Table:
    rows = [
        [
            f"{plan.graphs:,}",
            percent(plan.waste),
            "yes" if result._is_within_limit(plan) else "no",
            *(", ".join(map(str, edges)) for edges in plan.edges),
        ]
        for plan in result._plans[:_MOST_ROWS]
    ]
    header = ["graphs", "padding", "within the limit", *result._demand.labels]
    return Table(header, rows, len(result._plans) - len(rows))


def _warmup(result: Buckets) -> Table:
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
    show = str if column == "shapes" else quotes.value
    items = (quotes.expression(name) + ": " + show(item) for name, item in value.items())
    return quotes.joined(", ", items)
