"""Folders and source files that last as long as the kernel, whichever cells rerun."""

import atexit
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from types import ModuleType


def empty_folder() -> Path:
    """A new folder. A cell that starts with one does the same each time it runs."""
    folder = Path(tempfile.mkdtemp(prefix="whymiss-course-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def write_module(name: str, source: str) -> ModuleType:
    """Write a module's file in a scratch project, and import it again."""
    file = _project() / f"{name}.py"
    file.write_text(source)
    # Python's own cache goes by size and whole seconds, so it misses a quick edit.
    Path(importlib.util.cache_from_source(str(file))).unlink(missing_ok=True)
    importlib.invalidate_caches()
    return importlib.reload(importlib.import_module(name))


def commit(line: str) -> None:
    """Add a line to the scratch project's README, and commit the project with git."""
    with (_project() / "README").open("a") as readme:
        print(line, file=readme)
    author = ["-c", "user.name=lesson", "-c", "user.email=lesson@localhost"]
    record = ["commit", "--no-gpg-sign", "--no-verify", "-m", line]
    for command in (["init"], ["add", "."], record):
        git = ["git", "-C", str(_project()), *author, *command]
        subprocess.run(git, check=True, capture_output=True)


@cache
def _project() -> Path:
    folder = empty_folder()
    sys.path.insert(0, str(folder))
    return folder
