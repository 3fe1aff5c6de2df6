"""Run a script or a module in this process, as `python` would."""

import importlib.util
import runpy
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from whymiss.errors import WhymissError

INTERRUPTED = 130

_TORCHRUN = "torch.distributed.run"
_LAUNCHERS = (_TORCHRUN, "torch.distributed.launch")


class ExitStatus(NamedTuple):
    status: int = 0
    error: BaseException | None = None


@dataclass(frozen=True)
class Script:
    target: str
    """A path, or a module's name."""
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    @classmethod
    def from_command(cls, first: str, *rest: str) -> Self:
        """Parse what would follow `python` on a command line, or `torchrun` and its arguments."""
        if first.startswith("-m") and not Path(first).is_file():
            name, *arguments = (first[2:], *rest) if first[2:] else rest or ("",)
            _check_module(name)
            return cls(name, tuple(arguments), is_module=True)
        if Path(first).name == "torchrun":
            return cls(_TORCHRUN, rest, is_module=True)
        if not Path(first).is_file():
            raise WhymissError.at(first, None, "there is no such script.")
        return cls(first, rest)

    @property
    def launches_ranks(self) -> bool:
        return self.is_module and self.target in _LAUNCHERS

    def run(self) -> ExitStatus:
        sys.argv = [self.target, *self.arguments]
        try:
            if self.is_module:
                sys.path.insert(0, str(Path.cwd()))
                runpy.run_module(self.target, run_name="__main__", alter_sys=True)
            else:
                path = Path(self.target)
                sys.path.insert(0, str(path.resolve().parent))
                runpy.run_path(str(path.absolute()), run_name="__main__")
        except SystemExit as stop:
            if isinstance(stop.code, int | None):
                return ExitStatus(stop.code or 0)
            print(stop.code, file=sys.stderr)
            return ExitStatus(1, stop)
        except KeyboardInterrupt:
            return ExitStatus(INTERRUPTED)
        except Exception as error:
            traceback.print_exc()
            return ExitStatus(1, error)
        return ExitStatus()


def _check_module(name: str) -> None:
    """Look for the outermost package alone, since finding any other would run its parent."""
    if not name or name.startswith(("-", ".")):
        raise WhymissError("-m needs the name of a module after it.")
    package = name.partition(".")[0]
    sys.path.insert(0, str(Path.cwd()))
    try:
        found = package in sys.modules or importlib.util.find_spec(package)
    finally:
        del sys.path[0]
    if not found:
        raise WhymissError(f"There is no module named {package!r}.")
