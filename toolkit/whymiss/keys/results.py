"""Defines the public results about compile-cache keys. Each imports its page when first shown."""

from typing import TYPE_CHECKING

from whymiss.report import Sections
from whymiss.results import Result

if TYPE_CHECKING:
    from pandas import DataFrame

    from whymiss.keys.audit import AuditAnalysis
    from whymiss.keys.cache_folder import CacheFolderAnalysis


class CacheFolder(Result["CacheFolderAnalysis"]):
    """Shows how the keys differ in a compile-cache root, one entry or one factors file."""

    @property
    def entries(self) -> "DataFrame":
        """A row for each entry, oldest first."""
        return self._analysis.entries

    @property
    def factors(self) -> "DataFrame":
        """A row for each factor and a column for each entry, with the count of distinct values."""
        return self._analysis.factors

    @property
    def varying(self) -> "DataFrame":
        """The rows of `factors` that are not the same in every entry."""
        return self._analysis.varying

    def _sections(self) -> Sections:
        from whymiss.keys import pages

        return pages.cache_folder_sections(self._analysis)


class Audit(Result["AuditAnalysis"]):
    """Shows what changing each setting alone did to the key and to the traced graph."""

    @property
    def table(self) -> "DataFrame":
        """A row for each value tried."""
        return self._analysis.table

    def _sections(self) -> Sections:
        from whymiss.keys import pages

        return pages.audit_sections(self._analysis)
