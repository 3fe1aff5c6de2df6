"""Define the public result of `investigate`."""

from functools import cached_property
from typing import TYPE_CHECKING

from whymiss import provenance
from whymiss.prefix.results import Replay
from whymiss.report import Sections
from whymiss.results import Result

if TYPE_CHECKING:
    from pandas import DataFrame

    from whymiss.investigation.analysis import InvestigationAnalysis


class Investigation(Result["InvestigationAnalysis"]):
    """Reports what a server's files show about its starts and its prefix cache."""

    @property
    def files(self) -> "DataFrame":
        """A row for each file and what it was read as. One that was `skipped` has the reason."""
        return self._analysis.files

    @property
    def starts(self) -> "DataFrame":
        """A row for each start, oldest first, with its cache entry and its baseline start."""
        return self._analysis.starts

    @cached_property
    def replay(self) -> Replay | None:
        """The replay of the requests, or of the longest log if there are several."""
        longest = self._analysis.replay
        return provenance.inherit(Replay(longest), self) if longest else None

    def _sections(self) -> Sections:
        from whymiss.investigation import page

        return page.sections(self._analysis)
