"""Define `whymiss lab`, which opens the tour in JupyterLab."""

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from whymiss.errors import WhymissError

_DEFAULT_FOLDER = "whymiss-lab"
_OPEN_THE_TOUR = "--LabApp.default_url=/lab/tree/notebooks/00-tour.ipynb"
_STARTER_FILES = ("notebooks/*.ipynb", "notebooks/course/*.py", "data/**/*")
_PACKAGE = Path(__file__).parent.parent


def lab(
    context: typer.Context,
    folder: Annotated[
        str, typer.Argument(metavar="[DIR]", help="Where to put the notebooks and samples.")
    ] = _DEFAULT_FOLDER,
) -> None:
    """Copy the notebooks and samples, keeping any that are there, and open the tour.

    Other options, such as --no-browser or --port=9000, go to JupyterLab.
    """
    options = list(context.args)
    if folder.startswith("-"):  # With no DIR, JupyterLab's first option lands in its place.
        folder, options = _DEFAULT_FOLDER, [folder, *options]
    target = Path(folder).expanduser().resolve()
    copy_starter_files(target)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.append("--allow-root")
    typer.echo(f"Notebooks and samples are in {target}")
    os.chdir(target)

    from jupyterlab.labapp import main

    from whymiss.cli.lab_export import sanitize

    sanitizer = f"--TemplateExporter.filters=clean_html={sanitize.__module__}.{sanitize.__name__}"
    sys.argv = ["jupyter-lab", _OPEN_THE_TOUR, sanitizer, *options]
    main()


def copy_starter_files(target: Path) -> None:
    # A wheel carries them inside the package, and a checkout beside it.
    source = _PACKAGE / "starter" if (_PACKAGE / "starter").is_dir() else _PACKAGE.parent.parent
    try:
        for file in (file for pattern in _STARTER_FILES for file in source.glob(pattern)):
            copy = target / file.relative_to(source)
            if file.is_file() and not os.path.lexists(copy):
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
    except OSError as error:
        raise WhymissError.at(target, None, f"cannot be written: {error.strerror}.") from None
