"""What every view opens and closes with: the headline, the findings and the notes."""

from markupsafe import Markup

from whymiss import prose
from whymiss.findings import Cause, Finding, describe_cost
from whymiss.results import Result
from whymiss.views import html, palette
from whymiss.views.html import tag

_FINDINGS_IN_SIGHT = 5


def around(result: Result, body: Markup, redact: bool) -> Markup:
    return opening(result, redact) + body + closing(result)


def opening(result: Result, redact: bool = False) -> Markup:
    cards = [_card(finding, redact) for finding in result.findings]
    shown, rest = cards[:_FINDINGS_IN_SIGHT], cards[_FINDINGS_IN_SIGHT:]
    more = html.fold(prose.count(len(rest), "more finding"), *rest) if rest else None
    warnings = map(html.error, result._warnings())
    return html.join([*warnings, tag("div.wm-headline", result._headline()), *shown, more])


def closing(result: Result) -> Markup:
    return html.join(html.note(note) for note in result._remarks())


def _card(finding: Finding, redact: bool) -> Markup:
    colour = palette.CAUSES[finding.cause]
    title = tag(
        "div.wm-finding-title",
        html.chip(finding.cause, colour),
        tag("span.wm-subject", finding.subject),
        tag("span.wm-cost", describe_cost(finding)) if finding.cost else None,
    )
    return tag(
        "div.wm-finding",
        title,
        tag("div", _summary(finding, redact)),
        tag("div.wm-advice", html.with_code(finding.advice)) if finding.advice else None,
        _evidence(finding, redact),
        style=f"border-left-color:{colour}",
    )


def _summary(finding: Finding, redact: bool) -> str:
    """These two causes quote their values, and a string among them may be a prompt."""
    quotes_text = finding.cause in (Cause.VALUE, Cause.SETTING) and not all(
        isinstance(value, int | float | None) for value in (finding.before, finding.after)
    )
    return "Its values are left out." if redact and quotes_text else finding.summary


def _evidence(finding: Finding, redact: bool) -> Markup | None:
    facts: dict[str, object] = {"where": prose.listing(finding.where, most=20) or None}
    if not redact:
        facts |= {"before": finding.before, "after": finding.after}
    parts = [
        tag("div", tag("span.wm-label", label), tag("span.wm-value", str(value)))
        for label, value in facts.items()
        if value is not None
    ]
    for label, excerpt in () if redact else finding.evidence.items():
        language = "diff" if label.endswith("diff") else None
        parts.append(tag("div.wm-label", label) + html.code(excerpt, language))
    return html.fold("Evidence", *parts) if parts else None
