"""Requests are found by their shape, wherever a tool has put them."""

import gzip
import json

import msgspec
import pandas as pd
import pytest

import whymiss as wm
from tests.paths import FIXTURES
from tests.prefix.logs import exports
from tests.prefix.logs.exports import CHAT, EPOCH, EXPORTS, notes, read, texts
from tests.prefix.traffic import chat
from whymiss.findings import NoteKind
from whymiss.prefix.cache.rules import Rules
from whymiss.prefix.options import ReplayOptions
from whymiss.prefix.read.log import read_log

FIELD = FIXTURES / "prefix" / "field"
PLAIN = [{"request": exports.body(n), "response": exports.completion(n)} for n in (0, 1)]


def column(log, name):
    return [getattr(request, name) for request in log.requests]


@pytest.mark.parametrize("tool", EXPORTS)
def test_every_tools_export_gives_the_same_calls(tool, tmp_path):
    (path := tmp_path / "export").write_text("\n".join(map(json.dumps, EXPORTS[tool])))
    log = wm.load(path)._analysis.simulation.log
    assert column(log, "start") == exports.STARTS
    assert column(log, "end") == [start + 2 for start in exports.STARTS]
    assert column(log, "observed") == exports.CACHED_TOKENS
    assert column(log, "observed_prompt") == exports.PROMPT_TOKENS
    assert column(log, "session") == ["s", "s"]
    assert texts(read(path)) == texts(read(PLAIN))


@pytest.mark.parametrize("tool", ["helicone", "responses chain"])
def test_a_table_of_an_export_reads_alike(tool, tmp_path):
    assert texts(read(pd.json_normalize(EXPORTS[tool]))) == texts(read(PLAIN))
    cells = pd.DataFrame(EXPORTS[tool]).map(
        lambda v: json.dumps(v) if type(v) in (dict, list) else v
    )
    cells.to_csv(path := tmp_path / "export.csv", index=False)
    assert texts(read(path)) == texts(read(PLAIN))


@pytest.mark.parametrize(
    ("name", "count"),
    [("13", 30), ("15", 7), ("16a", 3), ("16b", 3), ("16c", 6), ("16d", 3), ("16e", 3)],
)
def test_field_logs_load(name, count):
    [path] = FIELD.glob(f"{name}-*")
    replay = wm.load(path)
    assert len(replay.requests) == count
    assert replay.hit_rate > 0.25


def test_public_logs_load(outside_data):
    folder = outside_data / "request-logs"
    calls = wm.load(folder / "a-file-a-call")._analysis.simulation.log
    assert column(calls, "asks_for_caching") == [False] * 6
    assert calls.requests[1].end == pytest.approx(1757015029.09)
    assert len(wm.load(folder / "otel-spans.json.gz").requests) == 15
    [request] = wm.load(folder / "responses-websocket.jsonl.gz")._analysis.simulation.log.requests
    assert request.reply.parts == ["Hello! How can I help?"]


def test_a_folder_is_one_log(tmp_path):
    (tmp_path / "call-9.json").write_text(json.dumps(PLAIN[0], indent=1))
    (tmp_path / "call-10.json.gz").write_bytes(gzip.compress(json.dumps(PLAIN[1]).encode()))
    (tmp_path / "README").write_text("Two calls.")
    assert texts(read(tmp_path)) == texts(read(PLAIN))
    assert "Skipped 1 other file in this folder: README." in wm.load(tmp_path).notes


def test_a_transcript_of_events_gives_a_request_for_each_reply():
    log = read(exports.claude_code())
    assert texts(log)[1] == texts(read([{"traj": CHAT[1:]}]))[1]
    assert (column(log, "start"), column(log, "end")) == (exports.STARTS, [EPOCH + 2, EPOCH + 12])
    assert column(log, "observed_prompt") == exports.PROMPT_TOKENS
    assert column(log, "asks_for_caching") == [None, None]


def test_lines_that_quote_other_calls_add_none():
    lines = exports.claude_code()
    quoted = {"prompt": "p", "model": "m", "message": lines[2], "normalizedMessages": lines[1:]}
    lines[4]["toolUseResult"] = {"prompt": "p", "usage": {"input_tokens": 5}, "messages": CHAT}
    lines.insert(4, {"type": "progress", "uuid": "p", "parentUuid": "u2", "data": quoted})
    lines[5]["parentUuid"] = "p"
    assert texts(read(lines)) == texts(read(exports.claude_code()))


def test_a_resumed_session_does_not_repeat_its_past(tmp_path):
    for name, count in (("first", 4), ("resumed", 6)):
        (tmp_path / name).write_text("\n".join(map(json.dumps, exports.claude_code()[:count])))
    assert texts(read(tmp_path)) == texts(read(exports.claude_code()))


def event(role, content, **fields):
    return {"type": "message", "message": {"role": role, "content": content, **fields}}


def test_an_aborted_call_is_no_observation_and_leaves_no_history():
    zeros, counts = (
        dict(zip(("input", "cacheRead", "cacheWrite"), n, strict=True))
        for n in ((0, 0, 0), (1, 2, 4))
    )
    log = read(
        [
            event("user", "a"),
            event("assistant", [], usage=zeros),
            event("assistant", "b", usage=counts),
        ]
    )
    assert texts(log) == ["<user>a<assistant>", "<user>a<assistant>b"]
    assert (column(log, "observed"), column(log, "observed_prompt")) == ([None, 2], [None, 7])


def test_a_transcript_follows_its_branches_and_summaries():
    def line(name, parent, role):
        return event(role, name) | {"id": name, "parentId": parent}

    lines = [line("a", None, "user"), line("b", "a", "assistant")]
    lines += [line("c", "b", "user"), line("d", "b", "user"), line("e", "d", "assistant")]
    lines += [{"type": "compaction", "id": "f", "summary": "so", "firstKeptEntryId": "e"}]
    lines += [line("g", "f", "user"), line("h", "g", "assistant")]
    assert texts(read(lines))[1:] == [
        "<user>a<assistant>b<user>d<assistant>e",
        "<user>so<assistant>e<user>g<assistant>h",
    ]


def test_a_rollout_of_response_items_takes_its_usage_from_a_later_line():
    def count(n):
        usage = {"input_tokens": exports.PROMPT_TOKENS[n], "cached_input_tokens": 96 * n}
        info = {"total_token_usage": {"input_tokens": 999}, "last_token_usage": usage}
        return {"type": "event_msg", "payload": {"type": "token_count", "info": info}}

    lines = [{"type": "response_item", "payload": item} for item in exports.ITEMS]
    log = read([*lines[:2], count(0), *lines[2:], count(1)])
    assert texts(log) == texts(read([{"traj": CHAT[1:]}]))
    assert column(log, "observed_prompt") == exports.PROMPT_TOKENS


def test_what_never_reached_the_model_is_left_out():
    changes = [
        {"cache_hit": True},
        {"call_type": "embedding"},
        {"status": "failure", "response": {}},
    ]
    [row, *_] = exports.recorded("litellm-openai")
    assert len(read([row | change for change in [{}, *changes]]).requests) == 1


@pytest.mark.parametrize(
    ("rows", "lengths"),
    [
        ([chat("s", "a", "b", "c", "d"), chat("s", "e", "f")], [2, 4, 2]),
        ([{"history": chat("s", "a", "b", "c")["messages"]}], [2]),
        # Each is one request, with its reply appended.
        (
            [chat("s", "a", "b"), chat("s", "a", "b", "c", "d"), chat("s", "c", "d", "e", "f")],
            [2, 4, 4],
        ),
        ([chat("s", "1+1", "2", "a", "b"), chat("s", "1+1", "2", "c", "d")], [4, 4]),
        # Each is one request as it stands.
        ([chat("s", "a", "b", "c"), chat("s", "a", "b", "c", "d")], [4, 5]),
        ([chat("s", "a", "b", "c", "{"), chat("s", "d", "{")], [5, 3]),
        ([chat("s", "a", "b", "c", "d", max_tokens=5)], [5]),
        ([chat("s", "a", "b", "c", "d", reply="e")], [5]),
    ],
)
def test_only_whole_conversations_are_expanded(rows, lengths):
    assert [len(request.chat.messages) for request in read(rows).requests] == lengths


def test_expanded_turns_keep_their_conversation_and_their_place_in_the_row():
    log = read([{"id": "k", "traj": CHAT}, {"traj": CHAT[:3]}])
    assert column(log, "id") == ["k/1", "k/2", "2/1"]
    assert column(log, "session") == ["k", "k", "2"]
    assert log.requests[1].chat.messages[3].field == "traj[3].content"


def test_the_hashes_of_two_conversations_match_only_if_they_are_global():
    def trace(name, **scope):
        requests = [{"t": t, "in": 9 + 4 * t, "hash_ids": [1, 2, 3][: 2 + t]} for t in (0, 1)]
        return {"id": name, "block_size": 4, "requests": requests, **scope}

    assert wm.replay([trace("a"), trace("b")]).requests.cached_tokens.tolist() == [0, 0, 8, 8]
    shared = wm.replay([trace(name, hash_id_scope="global") for name in "ab"])
    assert shared.requests.cached_tokens.tolist() == [0, 8, 8, 12]


ODD = [
    {"q": {"turns": [CHAT[:2]]}, "a": ["x", "It is."], "on": {"box": box}, "at": 9 - n, "hit": 16}
    for n, box in enumerate("ab")
]
ODD_FIELDS = {"messages": "q.turns[0]", "reply": "a.-1", "replica": "on.box", "time": "at"}


def test_fields_name_what_has_no_known_shape():
    log = read(ODD, fields=ODD_FIELDS | {"cached_tokens": "hit", "duration_ms": "hit"})
    assert texts(log) == ["<system>Be brief.<user>Is the pump on?<assistant>It is."] * 2
    assert (column(log, "replica"), column(log, "observed")) == (["b", "a"], [16, 16])
    assert column(log, "end") == [8.016, 9.016]


def test_fields_name_the_columns_of_a_csv():
    log = read(
        "Asked,Pod Name\nhello,a\nagain,b\n", fields={"prompt": "Asked", "replica": "Pod Name"}
    )
    assert (texts(log), column(log, "replica")) == (["hello", "again"], ["a", "b"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (None, r'it has q.turns, a, on.box.*fields=\{"messages": "q.turns"\} \(--field messages=q'),
        ({"replca": "on.box"}, "Did you mean 'replica'"),
        (ODD_FIELDS | {"replica": "on.pod"}, "No row has on.pod, which fields gives for replica"),
        ({"messages": "q.said"}, r"rows\[0\]: has no messages at q.said"),
        ({"time": "at", "timestamp": "at"}, "both time and timestamp"),
        ({"prompt": 3}, "must be a path"),
    ],
)
def test_a_refusal_says_what_to_pass(fields, message):
    with pytest.raises(wm.WhymissError, match=message):
        read(ODD, fields=fields)


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Translate.", "input": "a", "output": "b"},
        {"model": "text-embedding-3-small", "input": "a"},
        {"url": "https://example.com/page", "text": "a"},
        {"type": "note", "text": "a"},
    ],
)
def test_what_only_looks_like_a_request_is_refused(row):
    with pytest.raises(wm.WhymissError, match=r"is not a request.*fields="):
        read([row])


@pytest.mark.parametrize(
    "extra",
    [
        {"url": "https://example.com/v2/page", "endpoint": "staging", "status": "error"},
        {"output": {"choices": 5}, "usage": {"cached_tokens": "many"}},
        {"replica": True, "base_model": 3, "mm": "no", "model_name": 3, "thread_id": 7},
        {"metadata": {"request": "{x", "status": 404, "cached_tokens": -1, "tools": ["a"]}},
    ],
)
def test_a_known_key_with_another_meaning_is_ignored(extra):
    [request] = read([chat(None, "a") | extra]).requests
    [plain] = read([chat(None, "a")]).requests
    assert msgspec.structs.replace(request, body=plain.body) == plain


def test_a_clients_extra_body_is_part_of_the_body():
    extra = {"cache_salt": "s", "lora_name": "sql"}
    log = read([{"request": chat(None, "a", cache_salt="t", extra_body=extra)}])
    assert (log.requests[0].salt, log.requests[0].adapter.name) == ("s", "sql")


def test_a_log_with_nothing_left_says_why():
    with pytest.raises(wm.WhymissError, match=r"no requests\. Left out 1 request that the server"):
        read([{"request": chat(None, "a"), "status": "4xx"}])


def test_a_key_that_may_be_the_replica_is_pointed_out():
    log = read([{"prompt": "a", "meta": {"host": host}} for host in "ab"])
    assert column(log, "replica") == [None, None]
    assert "fields={'replica': 'meta.host'}" in notes(log)


def test_time_order_is_stable_and_carries_resets_and_loads():
    load = {"path": "/v1/load_lora_adapter", "body": {"lora_name": "x", "lora_path": "new"}}
    rows = [
        {"id": name, "prompt": "p", "model": "x", "ts": t}
        for name, t in zip("abc", (5, 1, 5), strict=True)
    ]
    rows += [{"op": "reset", "ts": 2}, load | {"ts": 3}]
    log = read(rows)
    assert (column(log, "id"), log.resets) == (["b", "a", "c"], {1})
    assert [request.adapter.path for request in log.requests] == ["adapters/x", "new", "new"]
    assert "so it was sorted" in notes(log)
    assert column(log := read(rows, order="file"), "id") == ["a", "b", "c"]
    assert "not in time order, and was served in the order of the file" in notes(log)


def test_rows_without_a_time_keep_their_neighbours_when_newest_is_first():
    rows = [{"prompt": "d", "ts": 9}, {"prompt": "c"}, {"op": "reset"}, {"prompt": "a", "ts": 1}]
    log = read(rows)
    assert (texts(log), log.resets) == (["a", "c", "d"], {1})
    assert "no time for 1 request" in notes(log)


@pytest.mark.parametrize(("times", "starts"), [((0, 5), [0, 5]), ((5, 6), [0, 5])])
def test_a_bare_time_is_the_end_if_turns_would_otherwise_overlap(times, starts):
    rows = [PLAIN[n] | {"timestamp": times[n], "latency_sec": (5, 1)[n]} for n in (0, 1)]
    assert column(read(rows), "start") == starts


def test_times_that_cannot_be_used_are_noted():
    log = read([{"prompt": "a", "time": "noon"}, {"prompt": "b", "time": 1, "latency": 250}])
    assert (column(log, "start"), column(log, "end")) == ([None, 1], [None, None])
    assert "Could not read 1 time" in notes(log)
    assert "duration of 1 request was not used" in notes(log)


def test_mooncake_counts_in_milliseconds():
    assert column(read([{"timestamp": 1500, "input_length": 9, "hash_ids": [1]}]), "start") == [1.5]


def test_a_servers_log_gives_its_release_and_block_size():
    own = (FIELD / "17-own-version.log").read_text()
    assert (read(own).release, read(own).block_size) == ("vllm-0.11", None)
    assert read("INFO Setting attention block size to 528 tokens\n" + own).block_size == 528
    assert read(own.replace("0.8.5", "0.34.1")).release == "vllm-0.35"
    starts = column(read(own), "start")
    assert [start - starts[0] for start in starts] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("are_default", [True, False])
def test_a_logs_release_applies_unless_the_caller_chose_one(are_default):
    rows = [{"op": "settings", "release": "vllm-0.20"}, chat("x-anthropic-billing-header: 1", "a")]
    log = read_log(rows, ReplayOptions(rules=None if are_default else Rules(), tokenizer="bytes"))
    assert ("billing" in texts(log)[0]) == are_default


def test_logged_ids_need_no_stand_in():
    response = {"prompt_token_ids": [1, 2], "choices": [{"text": "b"}]}
    log = read([{"request": chat(None, "a"), "response": response}], None)
    assert (log.tokenizer, log.is_estimate, texts(log)) == (None, False, ["1 2"])
    assert read(PLAIN, None).is_estimate
    assert "counted another number" not in notes(read(PLAIN, None))


def test_a_template_that_drops_tools_is_a_warning():
    [warning] = [
        n for n in read(PLAIN, template="{{ messages }}").notes if n.kind == NoteKind.DAMAGE
    ]
    assert "drops the tools of 2 requests" in warning.text
    assert "drops" not in notes(read(PLAIN))


def test_what_requests_resend_is_stored_once():
    first, second = read("\n".join(map(json.dumps, PLAIN))).requests
    assert first.body["messages"][1] is second.body["messages"][1]
    assert first.chat.messages[1] is second.chat.messages[1]
    assert first.chat.tools is second.chat.tools


def test_rows_may_be_changed_once_they_are_read():
    def rows():
        message = {"role": "user"}
        for message["content"] in "ab":
            yield {"messages": [message]}

    assert texts(read(rows())) == ["<user>a<assistant>", "<user>b<assistant>"]
