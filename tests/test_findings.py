"""`Finding.expected`, which says that there is nothing to act on."""

import json

from typer.testing import CliRunner

import whymiss as wm
from tests.paths import FIXTURES
from whymiss.cli import app
from whymiss.findings import merged

TRACES = FIXTURES / "traces" / "2.13"


def explain(trace, *options):
    return CliRunner().invoke(app, ["explain", str(TRACES / f"{trace}.log.gz"), *options])


def test_only_first_compiles_and_new_tokens_are_expected_by_their_cause():
    findings = [wm.Finding(cause=cause, subject="x", summary="Expected: ") for cause in wm.Cause]
    assert [found.cause for found in findings if found.expected] == ["first_compile", "new"]


def test_merging_keeps_expected():
    found = wm.Finding(cause=wm.Cause.VALUE, subject="training", summary="", cost=1, expected=True)
    assert [(one.cost, one.expected) for one in merged([found, found])] == [(2, True)]


def test_fail_on_any_fails_only_on_a_finding_that_is_not_expected():
    for trace, exit_code in (("cold", 0), ("caches_disabled", 1)):
        ended = explain(trace, "--json", "--fail-on", "any")
        (found,) = json.loads(ended.stdout)["findings"]
        assert (ended.exit_code, found["expected"]) == (exit_code, exit_code == 0)
