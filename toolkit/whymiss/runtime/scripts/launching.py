"""Recording a script. If it is torchrun, each rank that it starts is recorded instead."""

import os
import pickle
import sys
import tempfile
import traceback
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch.distributed

from whymiss.compiles import merging
from whymiss.compiles.model import Trace
from whymiss.errors import WhymissError
from whymiss.results import analysis_of
from whymiss.runtime.recorder import record
from whymiss.runtime.scripts import rank
from whymiss.runtime.scripts.script import INTERRUPTED, Ending, Script


class Recorded(NamedTuple):
    trace: Trace
    ending: Ending
    first_rank: int = 0
    """Above 0 on the other nodes of a job."""


def recorded(script: Script, settings: Mapping[str, Any] | None = None) -> Recorded:
    """Run and record. `settings` are a trial's, for ranks, which inherit none of this process's."""
    if script.launches_ranks:
        return _recorded_ranks(script, settings)
    with record() as recording:
        ending = script.run()
    return Recorded(analysis_of(recording).trace, ending)


def _recorded_ranks(launcher: Script, settings: Mapping[str, Any] | None) -> Recorded:
    if not torch.distributed.is_available():
        raise WhymissError("torchrun needs torch.distributed, which this build of torch lacks.")
    options = _options(launcher)
    script = Script.of(*(["-m"] if options.module else []), options.training_script)
    options.training_script, options.module, options.run_path = rank.__name__, True, False
    with tempfile.TemporaryDirectory(prefix="whymiss-ranks-") as name:
        folder = Path(name)
        (folder / rank.JOB).write_bytes(pickle.dumps((script, settings)))
        with patch.dict(os.environ, {rank.FOLDER_VARIABLE: name}):
            ending = _launch(options)
        started = rank.started_in(folder)
        trace = merging.merged(rank.traces_in(folder), started)
        if ending.error and (error := rank.first_error_in(folder)):
            ending = ending._replace(error=error)
        return Recorded(trace, ending, min(started, default=0))


def _options(launcher: Script) -> Any:
    sys.argv[0] = "torchrun"  # It is named so in argparse's messages.
    options = import_module(launcher.target).parse_args(list(launcher.arguments))
    if options.no_python:
        raise WhymissError(
            "With --no-python, torchrun starts no script that whymiss can record. Have that "
            "command call `whymiss run`, or set TORCH_TRACE and open its folder."
        )
    return options


def _launch(options: Any) -> Ending:
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import run

    try:
        run(options)
    except (KeyboardInterrupt, SignalException):
        return Ending(INTERRUPTED)
    except ChildFailedError as error:
        print(error, file=sys.stderr)
        return Ending(1, error)
    except Exception as error:
        traceback.print_exc()
        return Ending(1, error)
    return Ending()
