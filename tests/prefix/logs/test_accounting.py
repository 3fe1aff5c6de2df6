"""Every request is counted once, with its tokens, however its source writes them."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import whymiss as wm
from tests.prefix.logs.exports import read, texts
from tests.prefix.traffic import chat, ids, text
from whymiss.cli import app

# Each takes the whole prompt, the cached tokens and the written ones.
SPELLINGS = {
    "OpenAI": lambda n, c, w: {"prompt_tokens": n, "prompt_tokens_details": {"cached_tokens": c}},
    "vLLM, null on a miss": lambda n, c, w: {
        "prompt_tokens": n,
        "prompt_tokens_details": {"cached_tokens": c} if c else None,
    },
    "Responses": lambda n, c, w: {"input_tokens": n, "input_tokens_details": {"cached_tokens": c}},
    "DeepSeek": lambda n, c, w: {
        "prompt_tokens": n,
        "prompt_cache_hit_tokens": c,
        "prompt_cache_miss_tokens": n - c,
    },
    "Anthropic": lambda n, c, w: {
        "input_tokens": n - c - w,
        "cache_read_input_tokens": c,
        "cache_creation_input_tokens": w,
        "cache_creation": {"ephemeral_5m_input_tokens": w, "ephemeral_1h_input_tokens": 0},
    },
    "a gateway's two conventions": lambda n, c, w: {
        "prompt_tokens": n,
        "prompt_tokens_details": {"cached_tokens": 0},
        "cache_read_input_tokens": c,
    },
    "writes by their life": lambda n, c, w: {
        "input": n - c - w,
        "input_cache_read": c,
        "input_cache_creation_5m": w // 2,
        "input_cache_creation_1h": w - w // 2,
    },
    "a service tier": lambda n, c, w: {
        "input_tokens": n,
        "input_token_details": {"flex_cache_read": c, "flex": n - c, "audio": 7},
    },
    "Gemini": lambda n, c, w: (
        {"promptTokenCount": n} | ({"cachedContentTokenCount": c} if c else {})
    ),
    "an agent": lambda n, c, w: {"input": n - c - w, "cacheRead": c, "cacheWrite": w},
    "the AI SDK": lambda n, c, w: {
        "inputTokens": n,
        "inputTokenDetails": {"noCacheTokens": n - c - w, "cacheReadTokens": c},
    },
}
PLACES = {
    "the response": lambda usage: {"response": {"usage": usage}},
    "the row": lambda usage: {"usage": usage},
    "metadata": lambda usage: {"metadata": {"usage_object": json.dumps(usage)}},
    "a stream": lambda usage: {"response": {"raw": f"data: {json.dumps({'usage': usage})}\n\n"}},
    "a cut stream": lambda usage: {"sse": f'data: {json.dumps({"usage": usage})}\n\ndata: {{"a'},
    "deep in the response": lambda usage: {"response": {"a": [{"b": {"tokenUsage": usage}}]}},
}
COUNTS = st.lists(
    st.tuples(st.integers(1, 5000), st.sampled_from([0, 0, 64, 3000]), st.integers(0, 2000)),
    min_size=1,
    max_size=6,
).map(lambda counts: [(rest + c + w, c, w) for rest, c, w in [*counts, (9, 128, 0)]])


def counted(replay):
    return [(one.observed_prompt, one.observed) for one in replay._analysis.simulation.log.requests]


def faults(replay):
    return [one for one in replay.findings if one.cause not in ("new", "block_boundary")]


@pytest.mark.parametrize("spelling", SPELLINGS)
@given(counts=COUNTS, place=st.sampled_from(list(PLACES)))
def test_the_rate_is_the_true_one_in_any_spelling_and_place(spelling, counts, place):
    rows = [{"request": {"prompt": [1]}, **PLACES[place](SPELLINGS[spelling](*c))} for c in counts]
    replay = wm.replay(rows)
    assert counted(replay) == [(whole, cached) for whole, cached, _ in counts]
    assert replay.observed_hit_rate == sum(c[1] for c in counts) / sum(c[0] for c in counts)


def test_one_call_shows_that_a_whole_source_leaves_the_cached_out_of_its_input():
    usages = [{"prompt_tokens": rest, "cached_tokens": 1000} for rest in (4000, 5)]
    replay = wm.replay([{"prompt": [1], "usage": usage} for usage in usages])
    assert counted(replay) == [(5000, 1000), (1005, 1000)]


@given(st.integers(3, 40), st.data())
def test_one_odd_row_changes_only_itself(size, data):
    counts = [(1000, 800)] * size
    counts[at := data.draw(st.integers(0, size - 1))] = 10, 800
    rows = [{"prompt": [1], "prompt_tokens": whole, "cached_tokens": c} for whole, c in counts]
    counts[at] = 810, 800
    assert counted(wm.replay(rows)) == counts


@pytest.mark.parametrize("name", ["input_tokens", "prompt_tokens"])
@pytest.mark.parametrize("includes", [True, False])
@pytest.mark.parametrize("tokenizer", [None, "bytes"])
@pytest.mark.parametrize("shares", [[0, 0.4, 0.4, 0.4], [0.45] * 3, [0.9] * 3])
def test_the_prompts_size_shows_whether_a_count_includes_the_cached(
    name, includes, tokenizer, shares
):
    bodies = [chat(text(0, 400), text(n, 100)) for n in range(len(shares))]
    sizes = wm.replay(bodies, tokenizer=tokenizer).requests.prompt_tokens
    truth = [(size + 9, int(size * share)) for size, share in zip(sizes, shares, strict=True)]
    usages = [{name: n - c * (not includes), "cache_read_input_tokens": c} for n, c in truth]
    rows = [{"request": body, "usage": usage} for body, usage in zip(bodies, usages, strict=True)]
    assert counted(wm.replay(rows, tokenizer=tokenizer)) == truth


@pytest.mark.parametrize(("total", "whole"), [(1010, 1000), (1050, 1000), (1810, 1800)])
def test_the_total_shows_whether_the_input_includes_the_cached(total, whole):
    usage = {"input_tokens": 1000, "cache_read_input_tokens": 800, "output_tokens": 10}
    replay = wm.replay([{"prompt": [1], "usage": usage | {"total_tokens": total}}])
    assert counted(replay) == [(whole, 800)]


def test_a_model_that_gives_no_count_is_unreported_beside_one_that_counts_hits():
    calls = [("a", None), ("a", 96), ("b", None), ("b", None)]
    rows = [{"model": m, "prompt": [1], "prompt_tokens": 100, "cached_tokens": c} for m, c in calls]
    assert [cached for _, cached in counted(wm.replay(rows))] == [0, 96, None, None]


@pytest.mark.parametrize(
    ("columns", "cells", "expected"),
    [
        ("Input Tokens,Cache Read,Cache Write", ["10,0,90", "4,96,0"], [(100, 0), (100, 96)]),
        ("Prompt Tokens,Cached", ["100,0", "100,96"], [(100, 0), (100, 96)]),
        ("Prompt Tokens,Cached", ["100,0", "100,1"], [(100, None), (100, None)]),
    ],
)
def test_a_column_need_not_say_tokens_unless_it_is_a_flag(columns, cells, expected):
    table = "\n".join([f"Prompt,{columns}", *(f"a,{row}" for row in cells), ""])
    assert counted(wm.replay(table)) == expected


@given(st.lists(st.sampled_from([None, 0, 96]), max_size=8))
def test_a_rate_over_part_of_a_log_is_not_the_headline(counts):
    counts = [0, 96, None, *counts]
    replay = wm.replay([{"prompt": ids(0, 100), "cached_tokens": count} for count in counts])
    least, most = (sum(count for count in map(fill, counts)) for fill in FILLS)
    bounds = f"between {least / len(counts):.1f}% and {most / len(counts):.1f}%"
    assert replay._analysis.headline().startswith(f"The server cached {bounds}")
    assert sum(replay._analysis.reported_shares.values()) == 100 * len(counts)


FILLS = (lambda count: count or 0, lambda count: 100 if count is None else count)


def test_the_gate_on_the_rate_counts_unreported_requests_as_misses(tmp_path):
    rows = [{"prompt": ids(0, 100), "cached_tokens": count} for count in (0, 96, 96, None)]
    (path := tmp_path / "log.json").write_text(json.dumps(rows))
    codes = [
        CliRunner().invoke(app, ["replay", str(path), "--min-hit-rate", rate]).exit_code
        for rate in ("0.48", "0.49")
    ]
    assert codes == [0, 1]


def turn(number, counts):
    """A question, and its answer with the whole prompt, the cached and the written tokens."""
    return text(f"question {number}", 30), text(f"answer {number}", 10), *counts


def gemini_cli(turns):
    messages = [{"id": "i", "type": "info", "content": "Logged in."}]
    for n, (question, answer, whole, cached, _) in enumerate(turns):
        tokens = {"input": whole, "output": 5, "cached": cached, "thoughts": 9, "total": whole + 14}
        call = {"id": f"c{n}", "name": "ls", "args": {"dir": n}, "result": [{"text": "a.py"}]}
        reply = {"type": "gemini", "content": answer, "tokens": tokens, "toolCalls": [call]}
        messages += [{"id": f"q{n}", "type": "user", "content": [{"text": question}]}]
        messages += [{"id": f"a{n}", "model": "m", **reply}]
    return [{"sessionId": "s", "projectHash": "h", "messages": messages}]


def gemini_cli_lines(turns):
    [session] = gemini_cli(turns)
    lines = [{"sessionId": "s", "projectHash": "h"}]
    for message in session["messages"]:
        if "tokens" in message:  # A reply is written when it starts, and again when it is whole.
            lines += [message | {"tokens": None, "toolCalls": []}, {"$set": {"lastUpdated": 1}}]
        lines.append(message)
    return lines


def cline(turns):
    messages = []
    for question, answer, whole, cached, _ in turns:
        metrics = {"tokens": {"prompt": whole, "completion": 5, "cached": cached}, "cost": 0.1}
        messages.append({"role": "user", "content": [{"type": "text", "text": question}]})
        messages.append({"role": "assistant", "content": answer, "metrics": metrics})
    return messages


def invocation_log(turns):
    rows, history = [], []
    for n, (question, answer, whole, cached, written) in enumerate(turns):
        history = [*history, {"role": "user", "content": [{"text": question}]}]
        reply = {"role": "assistant", "content": [{"text": answer}]}
        # A large body goes to S3.
        body = (
            {"inputBodyS3Path": "s3://b/k"} if n == 2 else {"inputBodyJson": {"messages": history}}
        )
        counts = {"cacheReadInputTokenCount": cached, "cacheWriteInputTokenCount": written}
        sent = {**body, "inputTokenCount": whole - cached - written, **counts}
        output = {"outputBodyJson": {"output": {"message": reply}}, "outputTokenCount": 5}
        rows.append({"requestId": n, "modelId": "m", "input": sent, "output": output})
        history = [*history, reply]
    return rows


def batch(turns):
    asked, results = [], []
    for n, (question, answer, *counts) in enumerate(turns):
        message = {"role": "assistant", "content": answer, "usage": SPELLINGS["Anthropic"](*counts)}
        asked.append({"custom_id": n, "params": chat("s", question, max_tokens=5)})
        results.append({"custom_id": n, "result": {"type": "succeeded", "message": message}})
    asked.append({"custom_id": "late", "params": chat("s", "q", max_tokens=5)})
    return [*results[::-1], {"custom_id": "late", "result": {"type": "expired"}}, *asked]


TRANSCRIPTS = [gemini_cli, gemini_cli_lines, cline, lambda turns: [{"messages": cline(turns)}]]


@pytest.mark.parametrize("source", [*TRANSCRIPTS, invocation_log, batch])
@given(COUNTS)
def test_usage_is_found_in_transcripts_invocation_logs_and_batches(source, counts):
    rows = source([turn(*pair) for pair in enumerate(counts)])
    replay = wm.load(json.dumps(rows, indent=1))
    assert counted(replay) == [(whole, cached) for whole, cached, _ in counts]


def test_an_agents_tool_calls_and_results_are_in_its_history():
    turns = [("Hi", "Looking.", 50, 0, 0), ("And?", "Done.", 70, 50, 0)]
    history = '<user>Hi<assistant>Looking.{"arguments": {"dir": 0}, "name": "ls"}<tool>a.py'
    for source in (gemini_cli, gemini_cli_lines):
        assert texts(read(source(turns)))[1].startswith(f"{history}<user>And?<assistant>Done.")


@pytest.mark.parametrize("source", TRANSCRIPTS)
@given(st.integers(2, 7), st.integers(300, 20_000))
def test_a_fall_in_the_servers_count_is_a_finding_whatever_the_log_leaves_out(source, at, fall):
    wholes = [20_000 + 45 * n for n in range(8)]
    cached = [0, *wholes[:-1]]
    cached[at] = cached[at - 1] - fall
    replay = wm.replay(source([turn(n, (wholes[n], cached[n], 0)) for n in range(8)]), 16)
    [finding] = faults(replay)
    assert (finding.cause, finding.where) == ("unknown", (replay.requests.id[at],))
    assert finding.cost == pytest.approx(wholes[at - 1] - cached[at], abs=16)


def conversation(cached, settings):
    """Turns that each go on from the last, with a request id that always changes."""
    rows, history = [], [text("opening", 2000)]
    for n, (count, setting) in enumerate(zip(cached, settings, strict=True)):
        body = chat(None, *history, seed=n) | {"model": "m"} | setting
        usage = {"prompt_tokens": 2300 + 50 * n, "cached_tokens": count}
        rows.append({"session_id": "s", "request": body, "usage": usage})
        history += [text(f"a{n}", 20), text(f"q{n}", 20)]
    return rows


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("tool_choice", "auto", "required"),
        ("thinking", {"budget_tokens": 1024}, {"budget_tokens": 4096}),
        ("prompt_cache_key", "a", "b"),
        ("model", "large", "small"),
    ],
)
def test_a_fall_names_the_setting_that_changed_and_no_other(name, before, after):
    settings = [{name: value} for value in [before] * 3 + [after] * 2]
    [finding] = faults(wm.replay(conversation([0, 2300, 2350, 0, 2450], settings), 16))
    assert (finding.subject, finding.where) == (name, ("3",))
    assert finding.cause == ("setting" if name == "model" else "unknown")
    assert f"{name} went from {before} to {after}." in finding.summary


def test_a_redacted_report_names_a_setting_without_its_values(tmp_path):
    settings = [{"user": name} for name in ["alice-77"] * 3 + ["bob-88"] * 2]
    replay = wm.replay(conversation([0, 2300, 2350, 0, 2450], settings), 16)
    page = replay.to_html(tmp_path / "report.html", redact=True).read_text()
    assert ("user went from" in page, "alice-77" in page) == (True, False)


SERVER_LOG = """\
INFO 08-05 12:00:00 [api.py:1] vLLM API server version 0.35.0
INFO 08-05 12:00:00 [api.py:2] non-default args: {{'model': 'acme/base', {arguments}}}
INFO 08-05 12:00:09 [kv.py:3] GPU KV cache size: 64,000 tokens
INFO 08-05 12:10:00 [loggers.py:4] Engine 000: Running: 4 reqs, Prefix cache hit rate: {rate}%
"""


@pytest.mark.parametrize(
    ("cached", "rate", "warning", "observed"),
    [
        ([0] * 5, 94.0, "usage is not reported", None),
        ([0, 0, 0, 0, 2400], 94.0, "gives 20.0%", 0.2),
        ([0, 2300, 2300, 2200, 2200], 80.0, "", 0.75),
        ([0] * 5, 0.0, "", 0),
    ],
)
def test_sources_that_disagree_say_so_first(cached, rate, warning, observed):
    server = SERVER_LOG.format(arguments="'port': 1", rate=rate)
    replay = wm.replay(conversation(cached, [{}] * 5), server=server)
    assert replay.observed_hit_rate == observed
    assert repr(replay).startswith("Warning: The sources disagree") == bool(warning)
    assert warning in replay.notes[0]


@pytest.mark.parametrize(
    ("usage", "options", "server", "advised"),
    [
        ({}, {}, None, []),
        ({"cache_creation_input_tokens": 0}, {}, None, ["cache_control"]),
        ({"cacheWriteInputTokens": 0}, {}, None, ["cachePoint"]),
        ({}, {"prompt_cache_options": {"mode": "explicit"}}, None, ["prompt_cache_breakpoint"]),
        ({"cache_creation_input_tokens": 0}, {}, wm.Server(), ["--enable-prefix-caching"]),
    ],
)
def test_advice_names_only_the_flag_of_the_server_at_hand(usage, options, server, advised):
    rows = conversation([0] * 5, [options] * 5)
    replay = wm.replay([row | {"usage": row["usage"] | usage} for row in rows], server=server)
    advice = " ".join(finding.advice for finding in replay.findings)
    flags = ["cache_control", "cachePoint", "prompt_cache_breakpoint", "--enable-prefix-caching"]
    assert [flag for flag in flags if flag in advice] == advised


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "expired"),
        ({"prompt_cache_options": {"ttl": "30m"}}, "unknown"),
        ({"prompt_cache_retention": "24h"}, "unknown"),
        ({"cache_control": {"type": "ephemeral", "ttl": "1h"}}, "unknown"),
    ],
)
def test_nothing_expires_within_the_life_that_a_request_states(options, cause):
    rows = conversation([0, 2300, 0], [options] * 3)
    timed = [row | {"timestamp": time} for row, time in zip(rows, (0, 60, 660), strict=True)]
    assert [finding.cause for finding in faults(wm.replay(timed, 16))] == [cause]


@pytest.mark.parametrize(("cached", "found"), [(0, ["x-anthropic-billing-header"]), (2300, [])])
def test_a_changing_billing_line_is_named_only_where_the_server_missed(cached, found):
    lines = [{"type": "text", "text": f"x-anthropic-billing-header: cch={n};"} for n in range(5)]
    rows = conversation([0, *[cached] * 4], [{"system": [line]} for line in lines])
    assert [finding.subject for finding in faults(wm.replay(rows, 16))] == found


def span(name, number, start, end, parent=None, has_prompt=True):
    """A span of call `number`, which has its own prompt but the same usage as every other."""
    messages = {"input": [{"role": "user", "content": f"Question {number}"}], "output": "Yes."}
    usage = {"prompt_tokens": 90, "cached_tokens": 64}
    times = {"start_time": start, "end_time": end, "parent_id": parent}
    record = {"id": f"{name}{number}", "name": name, "type": "generation", "model": "m", **times}
    return record | {"usage": usage} | (messages if has_prompt else {})


RECORDERS = {
    "alone": lambda n, t: [span("sdk", n, t, t + 3)],
    "two libraries": lambda n, t: [span("chain", n, t, t + 3), span("sdk", n, t + 0.01, t + 2.9)],
    "a wrapper": lambda n, t: [span("a", n, t, t + 3), span("b", n, t, t + 2, f"a{n}")],
    "a grandparent": lambda n, t: [
        span("a", n, t, t + 3),
        {"id": f"step{n}", "type": "chain", "parent_id": f"a{n}"},
        span("b", n, t + 1, t + 2, f"step{n}"),
    ],
    "a span with no prompt": lambda n, t: [
        span("sdk", n, t, t + 3),
        span("http", n, t + 0.01, t + 3, has_prompt=False),
    ],
}


@given(st.lists(st.sampled_from(list(RECORDERS)), min_size=1, max_size=5), st.integers(0, 99))
def test_one_call_is_one_request_however_many_spans_it_has(ways, seed):
    # The calls overlap, and differ only in their question.
    spans = [one for n, way in enumerate(ways) for one in RECORDERS[way](n, 1.7e9 + n / 2)]
    random.Random(seed).shuffle(spans)
    expected = [f"<user>Question {n}<assistant>Yes." for n in range(len(ways))]
    assert sorted(texts(read(spans))) == expected


def test_equal_calls_that_one_library_made_together_stay_apart():
    spans = [span("sdk", 0, 5, 8) | {"id": str(n)} for n in range(3)]
    assert len(wm.replay([*spans, span("other", 1, 50, 51)]).requests) == 4


@pytest.mark.parametrize("has_reply", [True, False])
def test_another_call_inside_a_span_is_another_request(has_reply):
    spans = [span("a", 0, 5, 9), span("b", 1, 6, 7, "a0")]
    spans = [one | {"output": "Yes." if has_reply else None} for one in spans]
    assert list(wm.replay(spans).requests.id) == ["a0", "b1"]


def test_a_wrapper_that_logs_only_the_question_is_the_same_call():
    inner = span("b", 0, 6, 7, "a0") | {"input": [{"role": "user", "content": "Doc. Question 0"}]}
    assert list(wm.replay([span("a", 0, 5, 9), inner]).requests.id) == ["b0"]


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        (span("a", 0, 5, None), span("a", 0, 5, None), 1),
        (span("a", 0, None, None), span("a", 0, None, None), 1),
        (span("a", 0, 5, None), span("a", 0, 5, 8), 1),
        (span("a", 0, 5, None), span("b", 0, 5.01, None), 1),
        (span("a", 0, 5, None), span("a", 0, 9, None), 2),
        (span("a", 0, 5, None), span("b", 0, 9, None), 2),
        (span("a", 0, 5, None), span("a", 0, 5, None) | {"output": "No."}, 2),
        ({"id": "x", "prompt": "a"}, {"id": "x", "prompt": "a"}, 2),
    ],
)
def test_records_with_no_end_are_one_call_unless_something_tells_them_apart(first, second, count):
    assert len(wm.replay([first, second]).requests) == count


@pytest.mark.parametrize("role", ["function", "ipython", "system", "prompter", "critic"])
@pytest.mark.parametrize("keys", [("conversations", "from", "value"), ("traj", "role", "content")])
def test_a_turn_of_the_assistant_is_a_request_after_any_other_role(role, keys):
    turns = [("user", "a"), ("assistant", "b"), (role, "c"), ("assistant", "d")]
    log = read([{keys[0]: [dict(zip(keys[1:], one, strict=True)) for one in turns]}])
    assert [request.reply.parts for request in log.requests] == [["b"], ["d"]]


@pytest.mark.parametrize(
    ("length", "ending", "key"),
    [(1024, "", "messages"), (777, "...", "inputs"), (777, "…", "inputs"), (1000, "", "inputs")],
)
def test_a_cut_with_no_mark_shows_in_the_servers_count(length, ending, key, tmp_path):
    messages = chat(text(0, 2000)[:length] + ending, "Hello")["messages"]
    rows = [{"model": "m", key: messages, "usage": {"prompt_tokens": 9000}}] * 2
    replay = wm.replay(rows, 1, tokenizer="bytes")
    assert replay.requests.prompt_tokens.tolist() == [9000, 9000]
    assert replay.requests.cached_tokens[1] == pytest.approx(length + len("system: "), abs=2)
    assert {found.cause for found in replay.findings} == {"new", "unknown"}
    if key == "messages":
        fixed = replay.save(tmp_path / "fixed.jsonl", as_log=True)
        assert wm.replay(fixed, 1).requests.equals(replay.requests)


@pytest.mark.parametrize(("other_length", "is_cut"), [(900, True), (1000, True), (1234, False)])
def test_a_round_length_is_a_cut_only_if_the_log_bears_out_such_a_limit(other_length, is_cut):
    systems = text(0, 2000)[:1000], text(5000, 2000)[:other_length]
    rows = [chat(one, "Hello") | {"model": "m", "prompt_tokens": 9000} for one in systems]
    assert (wm.replay(rows, 1, tokenizer="bytes").requests.prompt_tokens[0] == 9000) == is_cut


@pytest.mark.parametrize("key", ["inputs", "messages"])
def test_a_short_prompt_with_no_sign_of_a_cut_is_kept_with_a_warning(key):
    row = {"model": "m", key: chat("Be brief.", "Hello")["messages"], "prompt_tokens": 9000}
    replay = wm.replay([row])
    assert replay.requests.prompt_tokens[0] < 20
    assert repr(replay).startswith("Warning: The server counted over twice")


@pytest.mark.parametrize(("whole", "is_cut"), [(70, False), (5000, True)])
def test_a_tools_own_mark_of_a_cut_is_part_of_the_prompt(whole, is_cut):
    body = chat(text(0, 40), "line one [output truncated] line two")
    log = read([{"request": body, "usage": {"prompt_tokens": whole}}], "words")
    assert (log.requests[0].logged_length is not None) == is_cut


def in_a_message(part):
    return lambda value: chat(None, [part(value), {"type": "text", "text": text(0, 300)}])


VARYING = {
    "a file": in_a_message(lambda v: {"type": "file", "file": {"file_id": v}}),
    "a PDF": in_a_message(lambda v: {"type": "document", "source": {"type": "url", "url": v}}),
    "a text": in_a_message(lambda v: {"type": "document", "source": {"type": "text", "data": v}}),
    "a search result": in_a_message(lambda v: {"type": "search_result", "source": v}),
    "a Bedrock document": in_a_message(lambda v: {"document": {"source": {"bytes": v}}}),
    "a tool's file": in_a_message(
        lambda v: {"type": "tool_result", "content": [{"type": "document", "source": {"url": v}}]}
    ),
    "a custom tool": lambda v: chat(
        "s", text(0, 300), tools=[{"type": "custom", "custom": {"name": v}}]
    ),
    "a hosted tool": lambda v: {
        "instructions": "s",
        "input": text(0, 300),
        "tools": [{"type": "file_search", "vector_store_ids": [v]}],
    },
    "a custom call": lambda v: {
        "input": [
            {"type": "custom_tool_call", "name": "patch", "input": v},
            {"role": "user", "content": text(0, 300)},
        ]
    },
    "a Gemini file": lambda v: {
        "contents": [{"parts": [{"fileData": {"fileUri": v}}, {"text": text(0, 300)}]}]
    },
}


@pytest.mark.parametrize("kind", VARYING)
def test_no_content_part_or_tool_refuses_a_log_or_vanishes(kind):
    rows = [{"request": VARYING[kind](value)} for value in ("one", "two", "one")]
    table = wm.replay(rows, 16, skip_bad_lines=False).requests
    assert (table.cached_tokens[1] < 100, table.cached_tokens[2] > 280) == (True, True)


def models_of(replay):
    requests = replay._analysis.simulation.log.requests
    return [one.adapter.name.upper() if one.adapter else one.base_model for one in requests]


@pytest.mark.parametrize(
    ("asked", "served", "expected"),
    [
        (["one", "two"], [None, None], ["one", "two"]),
        (["a/small", "b/big"], [None, None], ["a/small", "b/big"]),
        (["sql", "a/small"], [None, None], ["SQL", None]),
        (["m", "a/other"], ["m-2026", None], ["m-2026", "a/other"]),
        (["m", "m-2026", "m"], ["m-2026", "m-2026", None], [None, None, None]),
        (["auto", "auto"], ["small", "big"], ["small", "big"]),
        (["small", "big"], ["alias", "alias"], ["small", "big"]),
        ([None, None], ["small", "big"], ["small", "big"]),
    ],
)
def test_the_request_and_the_reply_say_which_model_served(asked, served, expected):
    pairs = zip(asked, served, strict=True)
    rows = [{"prompt": [1], "model": one, "response": {"model": other}} for one, other in pairs]
    assert models_of(wm.replay(rows)) == expected


@pytest.mark.parametrize("path", ["/v1beta/models/{}:generateContent", "/model/{}/converse"])
def test_the_path_says_which_model_served(path):
    rows = [{"path": path.format(name), "request": chat(None, "a")} for name in ("one", "two")]
    assert models_of(wm.replay(rows)) == ["one", "two"]


@given(
    st.lists(st.from_regex(r"([a-z]{2}/)?[a-z]{3}-\db", fullmatch=True), unique=True, max_size=4)
)
def test_a_servers_log_says_which_names_are_adapters_whatever_they_look_like(names):
    modules = ", ".join(f"LoRAModulePath(name='{name}', path='/w/{name}')" for name in names[1:])
    arguments = f"'served_model_name': ['x', 'y'], 'enable_lora': True, 'lora_modules': [{modules}]"
    rows = [{"model": name, "prompt": [1]} for name in (*names, "x", "y")]
    replay = wm.replay(rows, server=SERVER_LOG.format(arguments=arguments, rate=0))
    assert models_of(replay) == [*map(str.upper, names), None, None]
    paths = [one.adapter.path for one in replay._analysis.simulation.log.requests[1:-2]]
    assert paths == [f"/w/{name}" for name in names[1:]]
