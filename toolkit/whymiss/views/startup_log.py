"""Where a start's time went, and each process's verdict."""

from markupsafe import Markup
from matplotlib.figure import Figure

from whymiss import prose
from whymiss.deployments.logs.log import StartupLog
from whymiss.views import figures, html, palette
from whymiss.views.html import tag

_PHASES = palette.PHASES | {
    "download": ("Downloading weights", "#8c613c"),
    "weights": ("Loading the model", "#aa4499"),
    "compile": ("Rest of torch.compile", palette.PHASES["aot_autograd"][1]),
    "run": ("Warm-up run", palette.PHASES["run"][1]),
    "engine": ("Rest of the engine's start", palette.PHASES["other"][1]),
    "unlogged": ("No line accounts for it", "white"),
}
_VERDICTS = {
    "hit": palette.HIT,
    "miss": palette.MISS,
    "load failure": palette.WRONG,
    "disabled": palette.OUTCOMES["bypass"],
    "cannot tell": palette.NEUTRAL,
}
_MOST_VERDICTS = 32
_MOST_SILENCES = 3


def still(log: StartupLog, redact: bool) -> Markup:
    if log.phases.empty:
        picture = html.empty("No line of this log gives a time.")
    else:
        picture = figures.image(plot(log), "Seconds spent in each phase of the start")
    return html.join(
        [html.heading("Where the time went"), picture, _silences(log), _verdicts(log, redact)]
    )


def plot(log: StartupLog) -> Figure:
    figure = figures.Chart(height=0.7 + 0.3 * max(len(log.phases), 1))
    axes = figures.tidy(figure.subplots())
    total = log.phases["seconds"].sum()
    for row, (phase, seconds) in enumerate(log.phases.itertuples(index=False)):
        style = {"hatch": "////", "edgecolor": palette.NEUTRAL} if phase == "unlogged" else {}
        bar = axes.barh(row, seconds, height=0.7, color=_PHASES[phase][1], **style)  # type: ignore[arg-type]
        label = f"{prose.seconds(seconds)} ({seconds / total:.0%})"
        axes.bar_label(bar, [label], padding=4, fontsize=9, color=figures.INK)
    axes.set_yticks(range(len(log.phases)), [_PHASES[phase][0] for phase in log.phases["phase"]])
    axes.invert_yaxis()
    axes.margins(x=0.18)
    axes.set_xlabel("Seconds, on the slowest rank", color=figures.INK, fontsize=9)
    return figure


def _silences(log: StartupLog) -> Markup | None:
    pauses = [
        f"{seconds:,.0f} s after line {after:,}"
        for seconds, after, _ in log.silences.head(_MOST_SILENCES).itertuples(index=False)
    ]
    return (
        html.note(f"The longest unexplained pauses: {prose.listing(pauses)}.") if pauses else None
    )


def _verdicts(log: StartupLog, redact: bool) -> Markup | None:
    verdicts = log.verdicts
    if verdicts.empty:
        return None
    several = verdicts["start"].nunique() > 1
    rows = [
        [
            f"start {row['start']}, {row['process']}" if several else row["process"],
            row["part"],
            html.chip(row["verdict"], _VERDICTS[row["verdict"]]),
            tag("span.wm-chip", prose.seconds(row["seconds"]) if row["seconds"] else "–"),
            # The reason for a failure may quote source.
            "–" if redact else tag("span.wm-value", prose.shorten(row["evidence"], 110)),
        ]
        for row in verdicts.head(_MOST_VERDICTS).to_dict("records")
    ]
    more = len(verdicts) - len(rows)
    return html.join(
        [
            html.heading("Verdicts"),
            html.grid(["process", "part", "verdict", "time", "the line that says so"], rows),
            html.note(f"And {prose.count(more, 'more row')} in verdicts.") if more else None,
        ]
    )
