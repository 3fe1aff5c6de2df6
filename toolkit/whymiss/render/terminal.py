"""Render a report as plain text."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace

from whymiss import prose
from whymiss.findings import FAILED_GUARD, SOURCE_LINE, Finding, describe_cost
from whymiss.report import Chapter, Report

_WIDTH = 100
_LONGEST_EXCERPT = 180
_UNFOLD = "Add --all for more."


def render(report: Report, *, is_folded: bool = False) -> str:
    """Write a report. A folded one explains its worst fault, and has a line for each other."""
    chapters = [_chapter(chapter, is_folded) for chapter in report.chapters]
    if is_folded:
        findings = _faults(report.actionable, report.answers)
        in_full = [found for found in report.actionable[:1] if not report.answers(found)]
        has_more = report.findings[len(in_full) :] or report.chapters or report.remarks
        closing = [_UNFOLD] if has_more else []
    else:
        findings = list(map(_finding, [*report.actionable, *report.unavoidable]))
        closing = [_wrap(f"Note: {remark}") for remark in report.remarks]
    opening = [
        *(_wrap(f"Warning: {warning}") for warning in report.warnings),
        "\n".join(map(_wrap, filter(None, [report.headline, report.answer]))),
    ]
    paragraphs = [*opening, *findings, *chapters, report.printed(), *closing]
    return prose.printable("\n\n".join(filter(None, paragraphs)))


def _chapter(chapter: Chapter, is_folded: bool) -> str:
    faults = [found for found in chapter.findings if not found.expected]
    if is_folded and faults:
        body = _faults(faults, lambda _: False)
    else:
        body = [*map(_wrap, chapter.paragraphs), *map(_finding, chapter.findings)]
    return "\n\n".join(filter(None, [f"{chapter.title}\n{'-' * len(chapter.title)}", *body]))


def _faults(faults: Sequence[Finding], is_answered: Callable[[Finding], bool]) -> list[str]:
    """Explain the first fault, with its advice unless that was given, and list the rest."""
    if not faults:
        return []
    first, *others = (replace(one, where=()) for one in faults)
    if is_answered(first):
        first = replace(first, advice="")
    if first.summary.startswith(first.subject) and len(first.summary) < _WIDTH - 30:
        first = replace(first, subject=first.summary, summary="")
    return [_finding(first), "\n".join(map(_title, others))]


def _title(finding: Finding) -> str:
    facts = [describe_cost(finding)] if finding.cost else []
    if finding.where:
        facts.append(f"in {prose.listing(finding.where, most=4)}")
    title = f"[{finding.cause}] {finding.subject}" + (f"  ({', '.join(facts)})" if facts else "")
    return title.replace("\n", " ")


def _finding(finding: Finding) -> str:
    body = [finding.summary]
    for label, key in (("Guard", FAILED_GUARD), ("Line", SOURCE_LINE)):
        if key in finding.evidence:
            body.append(f"{label}: {prose.shorten(finding.evidence[key], _LONGEST_EXCERPT)}")
    if finding.advice:
        body.append(f"Advice: {finding.advice}")
    return "\n".join([_title(finding), *(_wrap(one, indent="    ") for one in body if one)])


def _wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
