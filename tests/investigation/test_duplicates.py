"""When two files, starts, models or servers count as one, and when they do not."""

import gzip
import os
import re

import pytest

import whymiss as wm
from tests.investigation.evidence import (
    CACHE,
    CHANGED_KEY,
    MADE_UP,
    VARIABLE,
    causes,
    filled,
    log,
    skipped,
    two_starts,
    words,
)
from tests.paths import SAMPLES
from tests.samples import FILES

REQUESTS = (SAMPLES / "support-desk.jsonl").read_text().splitlines(keepends=True)
OFF = (MADE_UP / "caching-off.log").read_text()
ON_LATER = OFF.replace("03-02", "03-03").replace("caching=False", "caching=True")
ON_LATER = ON_LATER.replace("caching': False", "caching': True")


def costs(result):
    return [(found.cause, found.cost) for found in result.findings]


@pytest.mark.parametrize(
    ("name", "lines"),
    [("requests.jsonl", REQUESTS), ("s.log", (log("cold") + log("env-changed")).splitlines(True))],
    ids=["requests", "starts"],
)
@pytest.mark.parametrize(("ending", "share"), [(".gz", 1), (".1", 0.5), (".2.gz", 0.7)])
def test_a_packed_or_earlier_copy_of_a_log_changes_nothing(name, lines, ending, share, tmp_path):
    alone = wm.investigate(filled(tmp_path, {name: "".join(lines)}))
    copy = "".join(lines[: int(share * len(lines))]).encode()
    packed = gzip.compress(copy) if ending.endswith(".gz") else copy
    found = wm.investigate(filled(tmp_path, {name + ending: packed}))
    assert costs(found) == costs(alone) != []
    assert skipped(found) == {name + ending: f"{name} holds all of it."}


def test_rotated_requests_are_replayed_oldest_first(tmp_path):
    parts = {"r.jsonl.2": REQUESTS[:5], "r.jsonl.1": REQUESTS[5:11], "r.jsonl": REQUESTS[11:]}
    found = wm.investigate(filled(tmp_path, {name: "".join(one) for name, one in parts.items()}))
    assert costs(found) == costs(wm.investigate("".join(REQUESTS)))
    assert "separate runs" not in words(found)


def test_numbered_files_that_were_joined_are_all_named(tmp_path):
    contents = {"run1.jsonl": "".join(REQUESTS[:9]), "run2.jsonl": "".join(REQUESTS[9:])}
    said = words(wm.investigate(filled(tmp_path, contents)))
    assert "by a replay of run1.jsonl and run2.jsonl." in said and "separate runs" in said


def test_a_replica_with_caching_off_is_not_hidden_by_one_that_started_later(tmp_path):
    apart = wm.investigate(filled(tmp_path / "1", {"a/s.log": OFF, "b/s.log": ON_LATER}))
    (off,) = (found for found in apart.findings if found.subject == "enable_prefix_caching")
    assert [place.partition(":")[0] for place in off.where] == ["a/s.log"]
    together = wm.investigate(filled(tmp_path / "2", {"a.log": OFF, "b.log": ON_LATER}))
    assert ("uncached", "enable_prefix_caching") not in causes(together)
    assert "Prefix caching was off in a.log." in words(together)


def test_pages_of_two_processes_give_a_range(tmp_path):
    page = FILES["metrics"].read_text()
    other = re.sub(r"(_created\S*) \S+", r"\1 5.0", page).replace("} 848.0", "} 2825.0")
    said = words(wm.investigate(filled(tmp_path, {"a.txt": page, "b.txt": other})))
    assert "ranges from 30.0% in a.txt to 100.0% in b.txt" in said


def test_a_start_that_two_investigations_share_is_no_miss(tmp_path):
    before = wm.investigate(two_starts(tmp_path))
    for after in (before, wm.investigate(tmp_path, FILES["metrics"])):
        compared = wm.diff(before, after)
        assert causes(compared) == [] and "the same start" in words(compared)


def test_models_in_folders_of_one_name_differ_by_their_architecture(tmp_path):
    other = log("env-changed").replace("models/", "other/").replace("GPT2LMHeadModel", "Qwen3")
    found = wm.investigate(filled(tmp_path, {"a.log": log("cold"), "b.log": other}))
    assert list(found.starts.compared_with) == [None, None]


def test_notes_and_printed_reports_are_not_logs(tmp_path):
    printed = repr(wm.investigate(two_starts(tmp_path)))
    notes = "We suspected that the torch.compile cache is disabled, but it is not.\n"
    found = wm.investigate(filled(tmp_path, {"NOTES.md": notes, "report.txt": printed}))
    assert causes(found) == [("setting", VARIABLE)]
    assert skipped(found).keys() == {"NOTES.md", "report.txt"}
    assert len(wm.investigate(tmp_path / "NOTES.md").starts) == 1


def test_a_log_without_its_headers_is_still_one(tmp_path):
    bare = re.sub(r"(?m)^.*?\.py:\d+\] ", "", log("cold"))
    assert list(wm.investigate(filled(tmp_path, {"bare.txt": bare})).starts.verdict) == ["miss"]


def test_entries_of_the_same_age_are_not_ordered(tmp_path):
    def summary():
        return next(
            one.summary for one in wm.investigate(tmp_path).findings if one.subject == VARIABLE
        )

    for path in filled(tmp_path, {"cache": CACHE}).rglob("*.json"):
        os.utime(path, (1e9, 1e9))
    assert summary().endswith("do not show which came first.")
    os.utime(next(tmp_path.rglob(f"{CHANGED_KEY}/**/*.json")), (2e9, 2e9))
    assert summary().endswith("changed from 600 to 1234.")
