"""`expect`, `--fail-on any` and `diff` fail on a regression, and pass without one."""

import pytest
import torch
from typer.testing import CliRunner

import whymiss as wm
from whymiss.cli import app

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def warm():
    step = torch.compile(lambda tokens: tokens + 1, backend="eager")
    step(torch.ones(2))
    return step


def test_expect_passes_a_warm_call_and_explains_a_recompile_of_it():
    step = warm()
    with wm.expect() as run:
        step(torch.ones(2))
    assert list(run.calls.served_by) == ["memory"]
    explained = r"(?s)Expected no compile, and saw 1.*\[dtype\] tokens.*float64"
    with pytest.raises(AssertionError, match=explained), wm.expect():
        step(torch.ones(2).double())


def test_the_numbers_are_upper_limits():
    with wm.expect(compiles=2):
        step = warm()
    with pytest.raises(AssertionError, match="at most 1 compile, and saw 2"), wm.expect(1):
        step(torch.ones(2).int()), step(torch.ones(2).long())
    with wm.expect(compiles=None):
        step(torch.ones(2).double())


def test_expect_counts_eager_calls():
    step = warm()
    with torch.compiler.set_stance("eager_on_recompile"):
        with wm.expect(eager_calls=1):
            step(torch.ones(2).double())
        with pytest.raises(AssertionError, match="no eager call, and saw 1"), wm.expect():
            step(torch.ones(2).double())


def test_the_blocks_own_exception_comes_through():
    with pytest.raises(KeyError), wm.expect():
        warm()
        raise KeyError


@pytest.mark.parametrize("limit", [-1, 0.5, "0", True, len])
def test_a_limit_must_be_a_count(limit):
    with pytest.raises(wm.WhymissError, match="whole number"):
        wm.expect(limit)


def good():
    return warm()(torch.ones(2))


def recompiles():
    return warm()(torch.ones(2).double())


def starts_afresh():
    warm()
    torch.compiler.reset()
    return warm()


def goes_eager():
    step = warm()
    with torch.compiler.set_stance("force_eager"):
        return step(torch.ones(2))


def saved(work, path):
    torch.compiler.reset()
    return str(wm.record(work).save(path))


def status(*arguments):
    return CliRunner().invoke(app, [*arguments, "--fail-on", "any"]).exit_code


@pytest.mark.parametrize(
    ("work", "headline", "cause"),
    [
        (recompiles, "1 more compile than before (2 against 1)", "dtype"),
        (starts_afresh, "1 more compile than before (2 against 1)", "unknown"),
        (goes_eager, "1 more eager call than before (1 against 0)", "eager"),
    ],
)
def test_diff_fails_on_more_than_before_and_only_then(work, headline, cause, tmp_path):
    before, after = saved(good, tmp_path / "good.json"), saved(work, tmp_path / "new.json")
    comparison = wm.diff(before, after)
    assert repr(comparison).startswith(headline)
    assert [found.cause for found in comparison.findings] == [cause]
    assert status("diff", before, after) == 1
    assert status("diff", after, before) == status("diff", after, after) == 0


def test_a_renamed_function_is_no_regression(tmp_path):
    def renamed(tokens):
        return tokens + 1

    after = saved(lambda: torch.compile(renamed, backend="eager")(torch.ones(2)), tmp_path / "b")
    assert status("diff", saved(good, tmp_path / "a"), after) == 0


def test_a_first_compile_is_no_fault(tmp_path):
    assert status("explain", saved(good, tmp_path / "good.json")) == 0
    assert status("explain", saved(recompiles, tmp_path / "new.json")) == 1
