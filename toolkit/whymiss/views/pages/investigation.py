"""An investigation: its starts, then its serving, then the files that it read and skipped."""

from functools import partial

from whymiss import prose
from whymiss.deployments.startup import causes
from whymiss.investigation.dossier import Dossier
from whymiss.investigation.result import START_UP, Investigation
from whymiss.report import Chapter, Chip, Heading, Name, Picture, Section, Sections, Table
from whymiss.views.charts.startup import plot_starts
from whymiss.views.pages import replay, startup

_MOST_ROWS = 50
_ENDINGS = {True: "yes", False: "no", None: "unknown"}


def sections(found: Investigation) -> Sections:
    parts: list[Section | None] = []
    for chapter in found._chapters:
        parts += [chapter, *(_starts(found) if chapter.title == START_UP else _requests(found))]
    return [*parts, Chapter("Files", [], []), *_files(found._dossier)]


def _starts(found: Investigation) -> Sections:
    starts = found._starting.starts[-_MOST_ROWS:]
    timed = [(one.name, one.start) for one in starts if one.start.phases()]
    rows = [
        (
            Name(one.name),
            one.began or "–",
            prose.seconds(one.start.seconds) if one.start.seconds else "–",
            _ENDINGS[one.start.came_up],
            Chip(verdict, startup.VERDICTS[verdict]) if (verdict := one.start.verdict) else "–",
            Name(causes.key_name(key)) if (key := found._starting.key_of(one)) else "–",
        )
        for one in starts
    ]
    header = ["start", "began", "took", "came up", "compile cache", "entry"]
    picture = Picture(partial(plot_starts, timed), "Seconds in each phase of each start")
    return [
        *([Heading("Where the time went"), picture] if timed else []),
        Table(header, rows, len(found.starts) - len(rows)) if rows else None,
    ]


def _requests(found: Investigation) -> Sections:
    if not (longest := found._serving.longest_replay):
        return []
    return [Heading(f"The requests in {longest.name}"), *replay.sections(longest.result)]


def _files(dossier: Dossier) -> Sections:
    read = [(Name(prose.listing(one.files, 4)), str(one.kind)) for one in dossier.exhibits]
    skipped = [(Name(one.file), one.reason) for one in dossier.skipped]
    return [
        Table(header, rows[:_MOST_ROWS], len(rows[_MOST_ROWS:]))
        for header, rows in ((["read", "as"], read), (["skipped", "because"], skipped))
        if rows
    ]
