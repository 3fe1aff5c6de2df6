"""Render a bar split into shares: as HTML whose parts lead to findings, and as a picture."""

from collections.abc import Mapping

from markupsafe import Markup

from whymiss import prose
from whymiss.findings import Cause
from whymiss.render import figures, palette
from whymiss.render.markup import tag
from whymiss.report import Share, SplitBar

_CHARACTERS_IN_A_BAR = 80


def of_tokens(title: str, tokens: Mapping[str, int]) -> SplitBar:
    """Split tokens by what became of them. Each cause leads to its findings."""

    def share(name: str) -> Share:
        is_part_of_the_hit = name == "hit" and Cause.WRONG_HIT in tokens
        label = "right hit" if is_part_of_the_hit else name
        return Share(
            label, tokens[name], palette.TOKENS[name], name if name in palette.CAUSES else None
        )

    return SplitBar(title, list(map(share, tokens)))


def markup(split: SplitBar) -> Markup:
    parts, keys = [], []
    for share in split.shares:
        label = f"{share.name} {percentage(share, split)}"
        colours = f"background:{share.colour};color:{palette.ink_on(share.colour)}"
        style, title = f"flex-grow:{share.amount};{colours}", f"{label}: {share.amount:,} tokens"
        parts.append(_leading(share, _inside(share, split), style=style, title=title, tabindex=-1))
        sign = tag("span", "■", style=f"color:{share.colour}", aria_hidden="true")
        keys.append(_leading(share, sign, f" {label}", title=title))
    return tag(
        "div.wm-split",
        tag("div.wm-label", split.title),
        tag("div.wm-split-bar", *parts, aria_hidden="true"),
        tag("div.wm-split-keys", *keys),
    )


def picture(split: SplitBar) -> figures.Chart:
    rows_of_keys = -(-len(split.shares) // figures.KEYS_IN_A_ROW)
    chart = figures.Chart(0.7 + 0.2 * rows_of_keys)
    axes, left = chart.subplots(), 0
    for share in split.shares:
        axes.barh(0, share.amount, 1, left, color=share.colour, linewidth=0)
        ink, middle = palette.ink_on(share.colour), left + share.amount / 2
        axes.text(middle, 0, _inside(share, split), color=ink, size=9, ha="center", va="center")
        left += share.amount
    axes.set(xlim=(0, left), ylim=(-0.5, 0.5))
    axes.set_axis_off()
    axes.set_title(split.title, loc="left", fontsize=9, color=figures.FAINT, pad=3)
    keys = [(f"{one.name} {percentage(one, split)}", one.colour) for one in split.shares]
    figures.legend(chart, keys, below=True)
    return chart


def describe(split: SplitBar) -> str:
    parts = (f"{share.name} {percentage(share, split)}" for share in split.shares)
    return f"{split.title}: {', '.join(parts)}"


def percentage(share: Share, split: SplitBar) -> str:
    return prose.percent(share.amount / split.total)


def _inside(share: Share, split: SplitBar) -> str:
    """Return as much of its label as a share has room for."""
    fraction, number = share.amount / split.total, percentage(share, split)
    labels = (f"{share.name} {number}", number)
    return next((one for one in labels if len(one) < fraction * _CHARACTERS_IN_A_BAR), "")


def _leading(share: Share, *children: object, **attributes: object) -> Markup:
    if share.cause is None:
        return tag("span", *children, **attributes)
    return tag("button", *children, data_cause=share.cause, **attributes)
