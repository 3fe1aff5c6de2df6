"""`%%whymiss`: record a cell, and show what torch.compile did in it."""

import ast
import inspect
import sys
from functools import partial
from keyword import iskeyword
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import no_var_expand
from IPython.display import display

from whymiss.runtime import code_objects, trials


def register(shell: InteractiveShell) -> None:
    @no_var_expand
    def whymiss(line: str, cell: str) -> object:
        """Record what torch.compile does in this cell. `%%whymiss NAME` binds the recording."""
        value = _record_cell(shell, line.partition("#")[0].strip(), cell)
        return None if cell.rstrip().endswith(";") else value

    shell.register_magic_function(whymiss, "cell")


def _record_cell(shell: InteractiveShell, name: str, cell: str) -> object:
    if name and (not name.isidentifier() or iskeyword(name)):
        raise UsageError(f"%%whymiss takes a variable's name for the recording, not {name!r}.")
    # The first line stands for the magic's own, so that line numbers are the cell's.
    source = shell.transform_cell("# %%whymiss\n" + cell)
    file = shell.compile.cache(source, _execution_count(shell), raw_code=source)
    codes = _compiled(shell, source, file)
    names = {one for code in codes for inner in code_objects.nested(code) for one in inner.co_names}
    variables = {key: value for key, value in shell.user_ns.items() if key in names}
    recording = None
    try:
        with trials.recording_work(partial(_run_again, codes, variables)) as recording:
            return [eval(code, shell.user_global_ns, shell.user_ns) for code in codes][-1]
    finally:  # What compiled before an error is often what explains it.
        if recording is not None:
            shell.user_ns.update({name: recording} if name else {})
            display(recording)


def _compiled(shell: InteractiveShell, source: str, file: str) -> list[CodeType]:
    """Compile a cell's statements, then any last expression, with the shell's `__future__`."""
    tree = shell.transform_ast(shell.compile.ast_parse(source, file))
    compile: Any = shell.compile  # Its stub takes only text.
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    with compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
        codes = [compile(tree, file, "exec")]
        codes += [compile(ast.Expression(last.value), file, "eval")] if last else []
    if any(code.co_flags & inspect.CO_COROUTINE for code in codes):
        raise UsageError(
            "%%whymiss cannot await. Put the cell's code under `with whymiss.record() as run:`."
        )
    return codes


def _run_again(codes: list[CodeType], variables: dict[str, Any]) -> None:
    """Run a cell in a worker, with the variables that it read as they were bound before it."""
    namespace = {"__name__": "__main__", **variables}
    for code in codes:
        eval(code, namespace)


def _execution_count(shell: InteractiveShell) -> int:
    """Return the running cell's number. IPython 9.6 and later have counted on to the next."""
    numbers, frame = shell.compile._filename_map, sys._getframe()
    while frame.f_back and frame.f_code.co_filename not in numbers:
        frame = frame.f_back
    return int(numbers.get(frame.f_code.co_filename, shell.execution_count))
