import subprocess
import sys

import msgspec
import pytest

from tests.paths import FIXTURES
from whymiss.compiles.bytecode.analysis import BytecodeAnalysis
from whymiss.compiles.bytecode.frames import FrameCode, snapshot
from whymiss.compiles.results import Bytecode

SAVED = FIXTURES / "bytecode"
CREDENTIAL = "must not be saved"


def double(x):
    return x * 2


def with_constant(constant):
    code = double.__code__
    constants = tuple(constant if value == 2 else value for value in code.co_consts)
    return snapshot(code, code.replace(co_consts=constants))


def run(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_source_needs_no_torch_and_imports_depyf_only_when_read():
    printed = run(f"""
import sys, msgspec
sys.modules["torch"] = None
from whymiss.compiles.results import Bytecode
from whymiss.compiles.bytecode.analysis import BytecodeAnalysis
from whymiss.compiles.bytecode.frames import FrameCode
from whymiss.results import report_of
from whymiss.render import notebook, widgets
frame = msgspec.json.decode(open({str(SAVED / "python3.11.json")!r}).read(), type=FrameCode)
bytecode = Bytecode(BytecodeAnalysis(frame))
repr(bytecode), notebook.still_outputs(report_of(bytecode), []), widgets.render(report_of(bytecode))
assert "depyf" not in sys.modules
print(bytecode.source)
assert "depyf" in sys.modules and bytecode.source is bytecode.source
""")
    assert "if graph_out_0[0]:" in printed


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_any_python_reads_what_another_saved(python):
    frame = msgspec.json.decode((SAVED / f"python{python}.json").read_bytes(), type=FrameCode)
    bytecode = Bytecode(BytecodeAnalysis(frame))
    assert f"Python {python}" in repr(bytecode)
    assert "POP_JUMP" in bytecode.original
    assert bytecode.source.count("return __resume_at_") == 2


def test_an_unknown_python_still_shows_its_listing():
    frame = with_constant(3)
    frame.python = (3, 20)
    bytecode = Bytecode(BytecodeAnalysis(frame))
    assert bytecode.source is None
    assert "3.20" in bytecode.failure
    assert "RETURN_VALUE" in bytecode.transformed


def test_a_modules_globals_are_named_and_not_copied():
    frame = with_constant(globals())
    assert CREDENTIAL.encode() not in msgspec.json.encode(frame)
    assert Bytecode(BytecodeAnalysis(frame)).source.startswith(
        f"# __const_1 is <globals of {__name__}>"
    )


def test_any_constant_survives_saving():
    class Awkward:
        def __repr__(self):
            raise RuntimeError

    for constant in (Awkward(), "\ud800", float("nan"), (1, [2]), 10**5000):
        frame = with_constant(constant)
        assert msgspec.json.decode(msgspec.json.encode(frame), type=FrameCode) == frame
        assert "LOAD_FAST" in frame.original


def test_a_redacted_report_has_no_code(tmp_path):
    bytecode = Bytecode(BytecodeAnalysis(with_constant("a prompt")))
    assert "a prompt" in bytecode.to_html(tmp_path / "full.html").read_text()
    assert "a prompt" not in bytecode.to_html(tmp_path / "safe.html", redact=True).read_text()
