"""Finding the earlier compiles that a disk miss can fairly be compared with."""

from collections import defaultdict
from collections.abc import Iterable

from whymiss.compiles import graphs, names
from whymiss.compiles.causes import disk_misses
from whymiss.compiles.model import Compile


class DiskHistory:
    """The compiles whose entries a later compile might have found on disk."""

    def __init__(self, earlier_run: list[Compile], this_run: list[Compile]) -> None:
        self._earlier_run = _Index(earlier_run)
        self._so_far = _Index([])
        self._whole_run = _Index(this_run)

    def add(self, compiled: Compile) -> None:
        self._so_far.add(compiled)

    def candidates(self, compiled: Compile) -> list[Compile]:
        if not disk_misses.missed(compiled):
            return []
        earlier_run = self._earlier_run.related(compiled, across_runs=True)
        # Ranks compile at once, so one cannot have missed another's entry.
        this_run = [
            one
            for one in self._so_far.related(compiled, across_runs=False)
            if one.rank == compiled.rank and one.end <= compiled.end
        ]
        luckier_ranks = [
            one
            for one in self._whole_run.by_id[compiled.id]
            if one.rank != compiled.rank and one.outcome == "hit"
            if one.function == compiled.function
        ]
        same_rank = [one for one in earlier_run if one.rank == compiled.rank]
        return same_rank or earlier_run or this_run or luckier_ranks


class _Index:
    def __init__(self, compiles: Iterable[Compile]) -> None:
        self.by_id: defaultdict[str, list[Compile]] = defaultdict(list)
        self._by_name: defaultdict[str, list[Compile]] = defaultdict(list)
        self._by_key: dict[tuple[str, int | None], Compile] = {}
        for compiled in compiles:
            self.add(compiled)

    def add(self, compiled: Compile) -> None:
        if compiled.lookups or compiled.used_inductor:
            self.by_id[compiled.id].append(compiled)
            self._by_name[names.of_whole_function(compiled)].append(compiled)
            for lookup in compiled.lookups:
                self._by_key[lookup.key, compiled.rank] = compiled

    def related(self, compiled: Compile, across_runs: bool) -> list[Compile]:
        """The same function or the same key. Failing that, a renamed copy with the same id."""
        namesakes = self._by_name[names.of_whole_function(compiled)]
        found = [one for one in namesakes if _same_function(one, compiled, across_runs)]
        keys = [(lookup.key, compiled.rank) for lookup in compiled.lookups if lookup.key]
        found += filter(None, map(self._by_key.get, keys))
        return found or [one for one in self.by_id[compiled.id] if graphs.resemble(one, compiled)]


def _same_function(one: Compile, other: Compile, across_runs: bool) -> bool:
    """Whether two compiles of one name, often just `forward`, are of the same function."""
    if bool(names.resumed(one)) != bool(names.resumed(other)):
        return False
    if len({names.module_class(one), names.module_class(other)} - {""}) > 1:
        return False
    if across_runs:
        return True  # The file may have been edited or moved.
    same_place = (one.file, one.line) == (other.file, other.line)
    edited_cell = names.in_notebook(one.file) and one.file != other.file
    edited_file = one.process != other.process and (one.file, one.id) == (other.file, other.id)
    return one.function == other.function and (same_place or edited_cell or edited_file)
