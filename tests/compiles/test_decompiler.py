"""Decompiled source is run in place of the code that it came from, and must do the same."""

import contextlib
import types

import msgspec
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.compiles import frames
from tests.mutation import mutations
from whymiss.compiles.bytecode.analysis import BytecodeAnalysis
from whymiss.compiles.bytecode.frames import FrameCode, SavedInstruction, snapshot
from whymiss.compiles.results import Bytecode


def decompiled(function):
    return Bytecode(BytecodeAnalysis(snapshot(function.__code__, function.__code__)))


@pytest.mark.parametrize("text", ["source", "raw_source"])
def test_every_frame_of_the_corpus_runs_in_place(text):
    count = 0
    for name, program in frames.PROGRAMS.items():
        expected = program(lambda function: function)
        with frames.decompiled_in_place(text) as seen:
            torch.testing.assert_close(program(frames.compiled), expected, msg=name)
        assert [frame.failure for frame in seen] == [None] * len(seen), name
        count += len(seen)
    assert count >= 40


@pytest.mark.slow
@pytest.mark.parametrize("name", frames.MODELS)
def test_frames_of_real_models_run_in_place(name):
    program = frames.MODELS[name]
    expected = program(lambda function: function)
    with frames.decompiled_in_place() as seen:
        torch.testing.assert_close(program(frames.compiled), expected)
    assert {frame.failure for frame in seen} == {None}


def test_running_in_place_would_notice_wrong_source(monkeypatch):
    original = frames.recompiled
    monkeypatch.setattr(
        frames, "recompiled", lambda text, like: original(text.replace("if ", "if not "), like)
    )
    program = frames.PROGRAMS["branch"]
    with frames.decompiled_in_place():
        assert not torch.equal(program(frames.compiled), program(lambda function: function))


def test_a_data_dependent_branch_decompiles_to_an_if():
    with frames.decompiled_in_place() as seen:
        frames.PROGRAMS["branch"](frames.compiled)
    _, call, test, then, otherwise = seen[0].source.splitlines()
    assert "= __compiled_fn_" in call
    assert test == "    if graph_out_0[0]:"
    assert then.startswith("        return __resume_at_")
    assert otherwise.startswith("    return __resume_at_")
    assert "record_pregraph_bytecode_enter" in seen[0].raw_source


# Dynamo copies the rest of a function into its output when it stops tracing part way.


def swaps(a, log):
    b = 2
    a, b = b, a
    pair = [a, (a := a + 1), a]
    return a, b, pair


def keeps_the_order_of_effects(a, log):
    first = log.append("first") or len(log)
    items = [a]
    alias = items
    alias += [len(log), log.append("second")]
    return {len(log): log.append("key"), "first": first}, items, items is alias


def conditions(a, log):
    if a > 2 and (a % 2 or log.append("even")):
        log.append("odd")
    elif not a:
        return None
    return (1 < a < 4, a or "none", "x" if a is None else "y", f"{a!r:>{a + 1}}|{a}")


def loops(a, log):
    for row in range(a):
        for column in range(3):
            if column == row:
                continue
            if column > 1:
                break
            log.append((row, column))
    while a > 1:
        a -= 2
        if a == 3:
            break
    else:
        log.append("else")
    return a


def comprehensions(a, log):
    x = "kept"
    return [x * 2 for x in range(a) if x != 1], {x: -x for x in range(a)}, {x + x for x in "aa"}, x


def exceptions(a, log):
    try:
        log.append(6 // a)
        if a == 2:
            raise KeyError(a)
    except ZeroDivisionError as error:
        log.append(str(error))
    else:
        log.append("else")
    finally:
        log.append("finally")
    return a


def context_managers(a, log):
    with contextlib.suppress(ZeroDivisionError), contextlib.nullcontext(a) as inner:
        log.append(1 // inner)
        log.append([0][inner])
    return "after"


def shadows_builtins(a, log):
    slice, tuple = [1, 2, 3, 4], 1
    head, *rest = slice[::tuple]
    del slice[0]
    return (*rest, head), slice[a::2]


def defines_a_function(a, log):
    def inner(x: int, y=a, *, z=3):
        return x + y + z + a

    a += 1
    return inner(1), inner.__annotations__


def outcome(function, argument):
    log = []
    try:
        return function(argument, log), log
    except Exception as error:
        return type(error), log


@pytest.mark.parametrize("text", ["source", "raw_source"])
@pytest.mark.parametrize(
    "function",
    [
        swaps,
        keeps_the_order_of_effects,
        conditions,
        loops,
        comprehensions,
        exceptions,
        context_managers,
        shadows_builtins,
        defines_a_function,
    ],
)
def test_plain_python_keeps_its_meaning(function, text):
    bytecode = decompiled(function)
    assert bytecode.failure is None
    code = frames.recompiled(getattr(bytecode, text), function.__code__)
    rebuilt = types.FunctionType(code, globals())
    for argument in range(8):
        assert outcome(rebuilt, argument) == outcome(function, argument)


def test_an_unsupported_instruction_is_refused_with_the_reason():
    def generator():
        yield 1

    bytecode = decompiled(generator)
    assert bytecode.source is None
    assert "RETURN_GENERATOR" in bytecode.failure
    assert "YIELD_VALUE" in bytecode.transformed


@pytest.mark.parametrize("opname", ["LOAD_CONST", "KW_NAMES", "CALL_FUNCTION_KW", "emit"])
def test_no_text_from_a_file_is_evaluated(opname, tmp_path):
    def keyed(f):
        return f(x=1), {"a": f, "b": f}

    marker = tmp_path / "ran"
    frame = snapshot(keyed.__code__, keyed.__code__)
    text = f"open({str(marker)!r}, 'w')"
    steps = frame.program.steps
    for index, step in enumerate(steps):
        if step.opname in ("LOAD_CONST", "KW_NAMES"):
            steps[index] = SavedInstruction(step.offset, opname, step.arg, text, text)
    assert Bytecode(BytecodeAnalysis(frame)).source is None
    assert not marker.exists()


FRAMES = [snapshot(f.__code__, f.__code__) for f in (loops, exceptions, comprehensions)]


def source_or_reason(frame):
    bytecode = Bytecode(BytecodeAnalysis(frame))
    assert (bytecode.source is None) != (bytecode.failure is None)


@given(mutations(msgspec.json.encode(FRAMES[1])))
def test_a_damaged_file_gives_source_or_a_reason(data):
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
        source_or_reason(msgspec.json.decode(data, type=FrameCode))


@given(st.sampled_from(FRAMES), st.randoms(use_true_random=False))
def test_scrambled_instructions_give_source_or_a_reason(original, random):
    frame = msgspec.json.decode(msgspec.json.encode(original), type=FrameCode)
    steps = frame.program.steps
    for step in random.sample(steps, 2):
        field = random.choice(["opname", "arg", "operand"])
        setattr(step, field, getattr(random.choice(steps), field))
    source_or_reason(frame)
