"""Hold the results of trials. These fields are the saved format: add, never rename."""

from msgspec import Struct

AS_IT_IS = "as it is"
CANCELLED = "cancelled"


class FixTrial(Struct, omit_defaults=True):
    """Records one cold run of the work. A run that failed has an error, and no figures."""

    fix: str
    line: str = ""
    graphs: int | None = None
    eager_calls: int | None = None
    seconds: float | None = None
    error: str = ""
    agrees: bool | None = None
    """Whether it returned what the work does as it is. None if that cannot be told."""
    wrong_hits: int = 0
    frames_given_up: int = 0
    bypasses: int = 0

    @property
    def score(self) -> tuple[int, ...]:
        """A sort key, lowest best. Eager calls count before graphs, since eager needs none."""
        eager = self.eager_calls or 0, self.frames_given_up
        return bool(self.error), self.wrong_hits, *eager, self.graphs or 0, self.bypasses

    def improves_on(self, baseline: "FixTrial") -> bool:
        # Mending a wrong hit is meant to change the values.
        is_sound = self.agrees is not False or self.wrong_hits < baseline.wrong_hits
        return not self.error and is_sound and self.score < baseline.score


class StartTrial(Struct, omit_defaults=True):
    """Records one way to start the work, each time in a new process."""

    way: str
    paste: str = ""
    first_seconds: float | None = None
    """The work's time on a machine that holds nothing."""
    later_seconds: float | None = None
    """Its time at the next start, with only what this way keeps."""
    warm_seconds: float | None = None
    """Its time when run again in the same process. A script has none."""
    agrees: bool | None = None
    error: str = ""
    keeps_files: bool = False
    """If so, its first start does all the usual work, and any saving there is noise."""
    busy: bool = False
    """Whether other processes took much of the machine meanwhile."""

    @property
    def is_sound(self) -> bool:
        return not self.error and self.agrees is not False


class Trials(Struct, omit_defaults=True):
    rows: list[FixTrial] = []
    """The work as it is comes first."""
    notes: list[str] = []
    unfinished: str = ""
    """Why the trials stopped early, if they did."""
    starts: list[StartTrial] = []
    """Ways to a faster start, on top of the best fix. The work as it is comes first."""

    @property
    def helpful(self) -> list[FixTrial]:
        return [row for row in self.rows[1:] if row.improves_on(self.rows[0])]

    @property
    def best(self) -> FixTrial | None:
        """The trial that helps most, and among equals the first, since single fixes come first."""
        return min(self.helpful, key=lambda row: row.score, default=None)
