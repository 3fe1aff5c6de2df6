"""Starts in time order, a start with its cache entry, and a server with its requests."""

import gzip
import json
import os
import re
import shutil

import pytest
from typer.testing import CliRunner

import whymiss as wm
from tests.investigation.evidence import (
    CACHE,
    CHANGED_KEY,
    COLD_KEY,
    MADE_UP,
    VARIABLE,
    causes,
    filled,
    line_at,
    log,
    skipped,
    two_starts,
    words,
)
from tests.paths import FIXTURES, SAMPLES
from tests.prefix.traffic import ids
from tests.rendering import as_widget, markup
from tests.samples import FILES, inductor_cache
from whymiss.cli import app

METRICS = FILES["metrics"].read_text()


def shared_prompts(**fields):
    return [{"prompt_token_ids": ids("shared", 40) + ids(n, 9), **fields} for n in range(3)]


@pytest.mark.parametrize("packing", [None, "gztar", "tar", "bztar", "xztar", "zip"])
def test_two_logs_and_the_cache_give_one_finding_with_the_variable_and_its_cost(packing, tmp_path):
    folder = two_starts(tmp_path / "evidence")
    given = shutil.make_archive(tmp_path / "packed", packing, folder) if packing else folder
    (found,) = wm.investigate(given).findings
    assert (found.cause, found.subject, found.before, found.after) == (
        "setting",
        VARIABLE,
        600,
        1234,
    )
    assert (found.cost, found.unit) == (pytest.approx(43.1, abs=0.05), "seconds")
    (place,) = found.where
    assert place.startswith("env-changed.log:")
    assert "saved AOT compiled function" in line_at(folder, place)


def test_the_command_takes_several_paths_and_every_output(tmp_path):
    paths = list(map(str, two_starts(tmp_path / "evidence").iterdir()))
    outputs = ["--html", tmp_path / "r.html", "--save", tmp_path / "r.json", "--fail-on", "setting"]
    ended = CliRunner().invoke(app, ["investigate", *paths, "--json", *map(str, outputs)])
    printed = json.loads(ended.stdout)
    assert (ended.exit_code, [one["subject"] for one in printed["findings"]]) == (1, [VARIABLE])
    assert [one["entry"] for one in printed["starts"]] == [COLD_KEY, CHANGED_KEY]
    assert causes(wm.load(tmp_path / "r.json")) == [("setting", VARIABLE)]


def test_start_up_and_serving_stand_apart_in_every_medium(tmp_path):
    found = wm.investigate(two_starts(tmp_path / "evidence"), SAMPLES / "multi-lora.jsonl")
    page = found.to_html(tmp_path / "report.html").read_text()
    for shown in (repr(found), page, markup(as_widget(found))):
        order = f"Start-up.*{VARIABLE}.*env-changed.log:28.*Serving.*volatile_text.*lora.jsonl:13"
        assert re.search(order, shown, re.S)


def test_the_factor_is_named_at_its_line_in_a_file_as_vllm_indents_it(tmp_path):
    for path in two_starts(tmp_path).rglob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2))
    place = re.search(r"factor is at (\S+)\.", wm.investigate(tmp_path).findings[0].summary)[1]
    assert '"VLLM_ENGINE_READY_TIMEOUT_S": 1234' in line_at(tmp_path, place)
    (found, _) = wm.investigate(tmp_path / "torch_compile_cache").findings
    for place in found.where:
        assert found.subject.rpartition(".")[2] in line_at(tmp_path / "torch_compile_cache", place)


def test_without_the_cache_it_is_unknown_and_asks_for_the_entries(tmp_path):
    folder = filled(tmp_path, {"a.log": log("cold"), "b.log": log("env-changed")})
    (found,) = wm.investigate(folder).findings
    assert found.cause == "unknown"
    assert f"{COLD_KEY} and {CHANGED_KEY}" in found.advice


def test_a_start_whose_entry_is_missing_does_not_hide_the_variable(tmp_path):
    between = log("cold").replace(COLD_KEY, "0" * 10).replace("02:51:", "02:52:")
    between = between.replace("8588cace", "0" * 8)
    found = wm.investigate(filled(two_starts(tmp_path), {"between.log": between}))
    assert sorted(causes(found)) == [("setting", VARIABLE), ("unknown", "the cache key")]


def test_factors_that_were_copied_out_under_their_keys_still_join(tmp_path):
    loose = {f"{key}.json": next((CACHE / key).rglob("*.json")) for key in (COLD_KEY, CHANGED_KEY)}
    folder = filled(tmp_path, {"a.log": log("cold"), "b.log": log("env-changed"), **loose})
    assert causes(wm.investigate(folder)) == [("setting", VARIABLE)]


def test_one_log_blames_an_entry_only_if_that_is_clearly_older(tmp_path):
    folder = filled(tmp_path, {"start.log": log("env-changed"), ".cache/vllm/root": CACHE})
    for path in folder.rglob("*.json"):
        os.utime(path, (1e9, 1e9))
    costs = {found.subject: found.cost for found in wm.investigate(folder).findings}
    assert (costs["backbone"] > 40, costs[VARIABLE]) == (True, 0)
    os.utime(next(folder.rglob(f"{CHANGED_KEY}/**/*.json")), (2e9, 2e9))
    (found,) = wm.investigate(folder).findings
    assert (found.subject, found.cost) == (VARIABLE, costs["backbone"])


@pytest.mark.parametrize(
    "listing",
    [
        f"./torch_compile_cache/{COLD_KEY}/rank_0_0/backbone/vllm_compile_cache.py\n",
        f"total 8\ndrwxr-xr-x 3 app app 4096 Dec 25 02:51 {COLD_KEY}\n"
        "drwxr-xr-x 3 app app 4096 Dec 25 02:51 torch_aot_compile\n",
    ],
)
def test_a_listing_shows_which_entries_the_cache_lacks(listing, tmp_path):
    contents = {"a.log": log("cold"), "b.log": log("env-changed"), "ls.txt": listing}
    assert f"this cache lacks: {CHANGED_KEY}." in words(wm.investigate(filled(tmp_path, contents)))
    assert list(wm.load(listing + "\n" + listing).entries.entry) == [COLD_KEY]


@pytest.mark.parametrize("dates", [("12-25", "12-25"), ("12-31", "01-01"), ("06-30", "07-02")])
def test_starts_go_by_their_clocks_and_not_their_names(dates, tmp_path):
    first, second = (
        log(name).replace(" 12-25 ", f" {date} ")
        for name, date in zip(("cold", "config-changed"), dates, strict=True)
    )
    found = wm.investigate(filled(tmp_path, {"z.log": first, "a.log": second}))
    assert list(found.starts.file) == ["z.log", "a.log"]
    assert [(one.before, one.after) for one in found.findings] == [(4, 8)]


def test_paths_of_one_name_are_told_apart_and_a_saved_log_joins_them(tmp_path):
    filled(tmp_path, {"old/s.log": log("cold"), "new/s.log": log("config-changed")})
    saved = wm.load(log("warm")).save(tmp_path / "warm.json")
    found = wm.investigate(tmp_path / "new" / "s.log", tmp_path / "old" / "s.log", saved)
    places = [["old/s.log", 1], ["warm.json", None], ["new/s.log", 1]]
    assert found.starts[["file", "line"]].values.tolist() == places


def test_where_clocks_tie_a_miss_comes_before_its_hit(tmp_path):
    contents = {"a.log": MADE_UP / "next-start.log", "z.log": MADE_UP / "died.log"}
    found = wm.investigate(filled(tmp_path, contents))
    assert found.starts[["file", "came_up"]].values.tolist() == [["z.log", False], ["a.log", True]]
    assert causes(found) == [("first_compile", "eagle_head")]
    assert words(found).startswith("The start in z.log never came up.")


def test_a_start_that_was_collected_twice_counts_once(tmp_path):
    early = "\n".join(log("cold").split("\n")[:25])
    contents = {"all.log": log("restarts"), "cold.log": log("cold"), "early.log": early}
    found = wm.investigate(filled(tmp_path, contents))
    assert list(found.starts.verdict) == ["miss", "hit", "miss"]
    assert causes(found) == [("setting", "max_num_seqs")]


def test_a_start_runs_on_through_rotated_files_and_keeps_their_line_numbers(tmp_path):
    lines = (log("cold") + log("config-changed")).splitlines(keepends=True)
    oldest, older, newest = ("".join(part) for part in (lines[:9], lines[9:-10], lines[-10:]))
    contents = {"s.log.2.gz": gzip.compress(oldest.encode()), "s.log.1": older, "s.log": newest}
    found = wm.investigate(filled(tmp_path, contents))
    assert list(found.starts.came_up) == [True, True]
    assert "saved AOT compiled function" in line_at(tmp_path, *found.findings[0].where)


def test_another_models_start_is_no_baseline(tmp_path):
    other = log("env-changed").replace("distilgpt2", "other-model")
    found = wm.investigate(filled(tmp_path, {"a.log": log("cold"), "b.log": other}))
    assert list(found.starts.compared_with) == [None, None]
    assert causes(found) == [("first_compile", "backbone")]


def test_requests_are_replayed_on_the_server_beside_them_and_found_by_line(tmp_path):
    rows = [{"id": f"r{n}", "start_time": 9 - n, **row} for n, row in enumerate(shared_prompts())]
    rows[0]["lora_name"] = "sql"
    wide = METRICS.replace('block_size="16"', 'block_size="32"')
    contents = {"a/requests.jsonl": rows, "a/metrics": wide, "b/metrics": METRICS}
    found = wm.investigate(filled(tmp_path, contents))
    assert found.replay.requests.equals(wm.replay(rows, server=wide).requests)
    assert "32-token blocks" in words(found)
    assert {one.cause: one.where for one in found.findings}["adapter"] == ("a/requests.jsonl:1",)


def test_requests_go_to_the_start_of_the_model_that_they_name(tmp_path):
    other = log("warm").replace("distilgpt2", "other-model")
    contents = {"a.log": log("cold"), "b.log": other, "r.jsonl": shared_prompts(model="distilgpt2")}
    assert "with the settings in a.log." in words(wm.investigate(filled(tmp_path, contents)))


def test_a_block_size_in_the_requests_outranks_one_that_was_assumed(tmp_path):
    rows = [{"op": "settings", "block_size": 8}, *shared_prompts()]
    found = wm.investigate(filled(tmp_path, {"s.log": MADE_UP / "next-start.log", "r.jsonl": rows}))
    assert "vllm-0.20, 8-token blocks" in words(found)


def test_a_servers_log_gives_its_start_and_its_requests(tmp_path):
    received = "".join(
        f"INFO 12-25 03:00:0{n} [logger.py:41] Received request r{n}: prompt: None, "
        f"prompt_token_ids: {row['prompt_token_ids']}, lora_request: None.\n"
        for n, row in enumerate(shared_prompts())
    )
    found = wm.investigate(filled(tmp_path, {"server.log": log("cold") + received}))
    assert list(found.files.kind) == ["start-up log", "request log"]
    assert list(found.replay.requests.cached_tokens) == [0, 32, 32]
    assert "Received request r0" in line_at(tmp_path, found.findings[1].where[0])


def test_numbered_files_are_one_log_and_others_are_not(tmp_path):
    first, *rest = shared_prompts()
    contents = {"day-9.jsonl": [first], "day-10.jsonl": rest, "other.jsonl": [first]}
    found = wm.investigate(filled(tmp_path, contents), block_size=16)
    assert list(found.replay.requests.cached_tokens) == [0, 32, 32]
    assert "other.jsonl: 0.0% of prompt tokens" in words(found)


def test_two_logs_of_the_same_requests_give_their_findings_once(tmp_path):
    reported = [row | {"cached_tokens": 0} for row in shared_prompts()]
    found = wm.investigate(filled(tmp_path, {"a.jsonl": shared_prompts(), "b.jsonl": reported}))
    assert skipped(found) == {"a.jsonl": "its requests are those of b.jsonl."}


def test_disabled_caching_comes_first_and_no_predicted_rate_is_the_headline(tmp_path):
    text = (MADE_UP / "caching-off.log").read_text().partition("INFO 03-02 09:00:40")[0]
    found = wm.investigate(filled(tmp_path, {"s.log": text, "r.jsonl": shared_prompts()}))
    assert causes(found)[0] == ("uncached", "enable_prefix_caching")
    assert "enable_prefix_caching=False" in line_at(tmp_path, *found.findings[0].where)
    assert "The prefix cache's hit rate is" not in words(found)


def test_two_pages_of_one_process_give_the_rate_between_them(tmp_path):
    later = METRICS.replace("} 848.0", "} 1748.0").replace("} 2825.0", "} 3825.0")
    said = words(wm.investigate(filled(tmp_path, {"a.txt": later, "b.txt": METRICS})))
    assert "b.txt to a.txt: The hit rate is 90.0%" in said
    assert "hit rate is 45.7%, by a.txt" in said


def test_a_trace_is_compared_with_the_nearest_earlier_run(tmp_path):
    traces = FIXTURES / "traces" / "2.13"
    contents = {"z.log.gz": traces / "cold.log.gz", "a.log.gz": traces / "change_dtype.log.gz"}
    contents["b.log.gz"] = traces / "change_threads.log.gz"
    found = wm.investigate(filled(tmp_path, contents)).findings
    assert {one.cause: one.where for one in found} == {
        "dtype": ("a.log.gz:1",),
        "global_state": ("b.log.gz:1",),
    }


def test_every_file_is_read_or_has_a_reason(tmp_path):
    inductor_cache(tmp_path / "inductor")
    wm.load(FILES["metrics"]).save(tmp_path / "saved.json")
    wm.load(log("cold")).to_html(tmp_path / "report.html")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(tmp_path)
    contents = {
        "events": FILES["capture"],
        "torch.txt": FIXTURES / "traces" / "recompiles.txt",
        "empty.log": "",
        "notes.md": "It was slow on Monday.",
        "weights.bin": bytes(range(256)),
        "stats.log": "INFO 01-02 03:04:05 [loggers.py:1] Avg prompt throughput: 1.0 tokens/s\n",
        "sweep.json.gz": FILES["sweep"],
        ".git/HEAD": log("cold"),
    }
    found = wm.investigate(filled(tmp_path, contents))
    assert dict(found.files.dropna(subset="kind")[["file", "kind"]].values) == {
        "inductor/cache": "Inductor cache",
        "saved.json": "saved metrics page",
        "events": "KV events",
        "torch.txt": "recompile messages",
    }
    reasons = {
        ".git": "holds no evidence",
        "empty.log": "is empty",
        "loop": "link to a folder",
        "notes.md": "not a trace or a log",
        "pipe": "not a regular file",
        "report.html": "is a report",
        "stats.log": "none of the lines that vLLM prints while it starts",
        "sweep.json.gz": "saved sweep",
        "weights.bin": "not a text file",
    }
    assert skipped(found).keys() == reasons.keys()
    assert [name for name, why in skipped(found).items() if reasons[name] not in why] == []
    assert all(found.where for found in found.findings)


def test_two_investigations_compare_through_their_caches():
    before = wm.investigate(log("cold"), CACHE / COLD_KEY)
    after = wm.investigate(log("env-changed"), CACHE / CHANGED_KEY)
    assert causes(wm.diff(before, after)) == [("setting", VARIABLE)]


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([], {}, "takes a folder, an archive or paths"),
        (7, {}, "not 7"),
        ("nowhere", {}, "nowhere: cannot be read"),
        (SAMPLES / "README.md", {}, "README.md: this is not a trace or a log"),
        (FILES["replay"], {"tokeniser": "words"}, "Did you mean 'tokenizer'"),
        ([FILES["replay"], FILES["metrics"]], {"block_size": 0}, "^block_size must be"),
    ],
)
def test_bad_input_is_refused_clearly(given, options, message):
    with pytest.raises(wm.WhymissError, match=message):
        wm.investigate(given, **options)
