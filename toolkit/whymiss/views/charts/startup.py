"""Where a server's start spent its time."""

from matplotlib.figure import Figure

from whymiss import prose
from whymiss.deployments.startup.result import StartupLog
from whymiss.views import palette
from whymiss.views.charts import figures

_PHASES = palette.PHASES | {
    "download": ("Downloading weights", "#8c613c"),
    "weights": ("Loading the model", "#aa4499"),
    "compile": ("Rest of torch.compile", palette.PHASES["aot_autograd"][1]),
    "run": ("Warm-up run", palette.PHASES["run"][1]),
    "kernels": ("Warming up JIT kernels", "#999933"),
    "media": ("Multi-modal warm-up", "#882255"),
    "engine": ("Rest of the engine's start", palette.PHASES["other"][1]),
    "unlogged": ("No line accounts for it", "white"),
}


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
