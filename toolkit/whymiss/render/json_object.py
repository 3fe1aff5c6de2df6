"""Render a report as one JSON object, for `--json`."""

import dataclasses
import json
from typing import TYPE_CHECKING, Any

from whymiss import credentials, prose
from whymiss.report import Report

if TYPE_CHECKING:
    from pandas import DataFrame


def render(report: Report) -> str:
    tables = {name: credentials.hidden(_rows(frame)) for name, frame in report.tables().items()}
    findings = [*report.findings, *(one for part in report.chapters for one in part.findings)]
    document = {
        "summary": report.headline,
        "findings": [dataclasses.asdict(finding) for finding in findings],
        "notes": [note.text for note in report.notes],
        **tables,
    }
    return json.dumps(document, indent=2, default=str)


def _rows(frame: "DataFrame") -> Any:
    try:
        return json.loads(frame.to_json(orient="records", date_format="iso", default_handler=str))
    except UnicodeEncodeError:  # A file's name may hold a lone surrogate, which pandas refuses.
        mended = frame.map(lambda cell: prose.printable(cell) if isinstance(cell, str) else cell)
        return json.loads(mended.to_json(orient="records", date_format="iso", default_handler=str))
