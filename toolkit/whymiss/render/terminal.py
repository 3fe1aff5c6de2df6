"""Render a report as plain text."""

import textwrap

from whymiss import prose
from whymiss.findings import FAILED_GUARD, SOURCE_LINE, Finding, describe_cost
from whymiss.report import Chapter, Report

_WIDTH = 100
_LONGEST_EXCERPT = 180


def render(report: Report) -> str:
    paragraphs = [
        *(_wrap(f"Warning: {warning}") for warning in report.warnings),
        _wrap(report.headline),
        *map(_finding, report.findings),
        *map(_chapter, report.chapters),
        report.printed(),
        *(_wrap(f"Note: {remark}") for remark in report.remarks),
    ]
    return prose.printable("\n\n".join(filter(None, paragraphs)))


def _chapter(chapter: Chapter) -> str:
    title = f"{chapter.title}\n{'-' * len(chapter.title)}"
    return "\n\n".join([title, *map(_wrap, chapter.paragraphs), *map(_finding, chapter.findings)])


def _finding(finding: Finding) -> str:
    facts = [describe_cost(finding)] if finding.cost else []
    if finding.where:
        facts.append(f"in {prose.listing(finding.where, most=4)}")
    title = f"[{finding.cause}] {finding.subject}" + (f"  ({', '.join(facts)})" if facts else "")
    body = [finding.summary]
    for label, key in (("Guard", FAILED_GUARD), ("Line", SOURCE_LINE)):
        if key in finding.evidence:
            body.append(f"{label}: {prose.shorten(finding.evidence[key], _LONGEST_EXCERPT)}")
    if finding.advice:
        body.append(f"Advice: {finding.advice}")
    return "\n".join([title.replace("\n", " "), *(_wrap(one, indent="    ") for one in body)])


def _wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
