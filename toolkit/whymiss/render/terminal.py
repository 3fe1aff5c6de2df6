"""Render a report as plain text."""

import textwrap

from whymiss import prose
from whymiss.findings import FAILED_GUARD, SOURCE_LINE, Finding, describe_cost
from whymiss.report import Chapter, Report

_WIDTH = 100
_LONGEST_EXCERPT = 180


def render(report: Report, *, is_folded: bool = False) -> str:
    """Write a report. A folded one has a line for each finding after the first, and no notes."""
    actionable, unavoidable = report.actionable, report.unavoidable
    opening = [
        *(_wrap(f"Warning: {warning}") for warning in report.warnings),
        "\n".join(map(_wrap, filter(None, [report.headline, report.answer]))),
        *map(_finding, actionable[:1]),
    ]
    if is_folded:
        others = ["\n".join(_title(found, most_places=1) for found in actionable[1:])]
        closing = [_wrap(_what_is_folded(report))]
    else:
        others = list(map(_finding, [*actionable[1:], *unavoidable]))
        closing = [_wrap(f"Note: {remark}") for remark in report.remarks]
    paragraphs = [*opening, *others, *map(_chapter, report.chapters), report.printed(), *closing]
    return prose.printable("\n\n".join(filter(None, paragraphs)))


def _what_is_folded(report: Report) -> str:
    counts = {
        "more finding": len(report.actionable[1:] + report.unavoidable),
        "note": len(report.remarks),
    }
    parts = [prose.count(number, noun) for noun, number in counts.items() if number]
    return f"To read {prose.listing(parts)}, add | less" if parts else ""


def _chapter(chapter: Chapter) -> str:
    title = f"{chapter.title}\n{'-' * len(chapter.title)}"
    return "\n\n".join([title, *map(_wrap, chapter.paragraphs), *map(_finding, chapter.findings)])


def _title(finding: Finding, most_places: int) -> str:
    facts = [describe_cost(finding)] if finding.cost else []
    if finding.where:
        facts.append(f"in {prose.listing(finding.where, most=most_places)}")
    title = f"[{finding.cause}] {finding.subject}" + (f"  ({', '.join(facts)})" if facts else "")
    return title.replace("\n", " ")


def _finding(finding: Finding) -> str:
    body = [finding.summary]
    for label, key in (("Guard", FAILED_GUARD), ("Line", SOURCE_LINE)):
        if key in finding.evidence:
            body.append(f"{label}: {prose.shorten(finding.evidence[key], _LONGEST_EXCERPT)}")
    if finding.advice:
        body.append(f"Advice: {finding.advice}")
    return "\n".join([_title(finding, most_places=4), *(_wrap(one, indent="    ") for one in body)])


def _wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
