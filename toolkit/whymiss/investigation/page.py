"""Lay out an investigation's page: starts, then serving, then the files read and skipped."""

from dataclasses import replace
from functools import partial

from whymiss import prose
from whymiss.deployments.startup import causes
from whymiss.deployments.startup import page as startup
from whymiss.deployments.startup.page import plot_starts
from whymiss.investigation.analysis import START_UP, InvestigationAnalysis
from whymiss.investigation.loaded import LoadedFiles
from whymiss.prefix.pages import replay
from whymiss.report import Chapter, Chip, Fold, Heading, Name, Picture, Section, Sections, Table

_MOST_ROWS = 50
_ENDINGS = {True: "yes", False: "no", None: "unknown"}


def sections(found: InvestigationAnalysis) -> Sections:
    parts: list[Section | None] = []
    for chapter in found.chapters:
        if chapter.title == START_UP:  # Its picture comes before its words.
            title, words = Chapter(chapter.title), replace(chapter, title="")
            parts += [title, _picture(found), words, _starts(found)]
        else:
            parts += [chapter, *_requests(found)]
    return [*parts, Fold("The files that were read and skipped", _files(found.loaded))]


def _picture(found: InvestigationAnalysis) -> Picture | None:
    timed = [(one.name, one.start) for one in found.startup.starts if one.start.phases()]
    return Picture(partial(plot_starts, timed), "Where each start's time went") if timed else None


def _starts(found: InvestigationAnalysis) -> Table | None:
    starts = found.startup.starts[-_MOST_ROWS:]
    rows = [
        (
            Name(one.name),
            one.began or "–",
            f"{one.start.seconds:,.0f} s" if one.start.seconds else "–",
            _ENDINGS[one.start.came_up],
            Chip(verdict, startup.VERDICTS[verdict]) if (verdict := one.start.verdict) else "–",
            Name(causes.key_name(key)) if (key := found.startup.key_of(one)) else "–",
        )
        for one in starts
    ]
    header = ["start", "began", "took", "came up", "compile cache", "entry"]
    return Table(header, rows, len(found.starts) - len(rows)) if rows else None


def _requests(found: InvestigationAnalysis) -> Sections:
    if not (longest := found.serving.longest_replay):
        return []
    title = Heading(f"The requests in {longest.name}")
    pages = (replay.lead, replay.picture, replay.sections)
    return [title, *(part for page in pages for part in page(longest.result))]


def _files(loaded: LoadedFiles) -> Sections:
    read = [(Name(prose.listing(one.files, 4)), str(one.kind)) for one in loaded.results]
    skipped = [(Name(one.file), one.reason) for one in loaded.skipped]
    return [
        Table(header, rows[:_MOST_ROWS], len(rows[_MOST_ROWS:]))
        for header, rows in ((["read", "as"], read), (["skipped", "because"], skipped))
        if rows
    ]
