"""An answer of the wrong type gets a hint, and never a traceback."""

import importlib

import pytest

from tests.paths import NOTEBOOKS

pytest.importorskip("torch")

WRONG = [None, 4, 2.5, "24", [[1]], [None], {"a": 1}, {1: 2}, object, lambda *_: 1 / 0]
PROMPTS = {"fox 1": "a b c", "fox 2": "a b c"}
CHECKS = {
    "compile_checks.check_sampler": lambda check, answer: check(answer),
    "compile_checks.check_compile_sizes": lambda check, answer: check(answer),
    "compile_checks.check_key": lambda check, answer: check(print, answer),
    "compile_checks.check_cache": lambda check, answer: check(print, answer),
    "prefix_checks.check_order": lambda check, answer: check(PROMPTS, answer),
    "prefix_checks.check_salts": lambda check, answer: check(answer),
    "prefix_checks.check_client": lambda check, answer: check(answer),
    "prefix_checks.check_server": lambda check, answer: check([], answer),
}


@pytest.fixture
def course(monkeypatch):
    monkeypatch.syspath_prepend(NOTEBOOKS)
    return lambda module: importlib.import_module(f"course.{module}")


def assert_is_a_hint(capsys, answer):
    verdict = capsys.readouterr().out.partition("\n")[0]
    assert verdict.startswith("Not yet: ") and len(verdict.split()) > 5, answer


@pytest.mark.parametrize("name", CHECKS)
def test_an_exercise_hints_at_any_wrong_answer(name, course, capsys):
    module, function = name.split(".")
    for answer in WRONG:
        CHECKS[name](getattr(course(module), function), answer)
        assert_is_a_hint(capsys, answer)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("slow_start", "VLLM_ENGINE_READY_TIMEOUT_S"),
        ("low_hit_rate", ["volatile_text", "reordered"]),
    ],
)
def test_a_mystery_hints_at_any_wrong_cause_or_fix(name, cause, course, capsys):
    mysteries = course("mysteries")
    evidence, check = getattr(mysteries, name)(), getattr(mysteries, f"check_{name}")
    for answer in WRONG:
        for arguments in [(answer, {}), (cause, answer)]:
            check(evidence, *arguments)
            assert_is_a_hint(capsys, answer)
