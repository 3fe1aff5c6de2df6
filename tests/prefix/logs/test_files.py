"""However a log was saved it reads the same, and whatever is wrong with it is named."""

import contextlib
import copy
import csv
import io
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import whymiss as wm
from tests.mutation import mutations
from tests.prefix.logs.exports import EXPORTS, OTHERS
from tests.prefix.logs.exports import read as read_only
from tests.prefix.traffic import chat, ids, text

ROWS = [chat(text(0, 40) + " café \u2028", f"question {n}", reply="yes") for n in range(3)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(delimiter):
    writer = csv.writer(output := io.StringIO(), delimiter=delimiter)
    writer.writerow(["time", "request_json", "response_json", "status_code"])
    writer.writerows(
        [0, json.dumps(row["request"]), json.dumps(row["response"]), 200] for row in ROWS
    )
    return output.getvalue().encode()


SAVED = {
    "joined with cat": b"".join(line.encode("utf-8-sig") + b"\n" for line in LINES.split("\n")),
    "blank lines": ("\n" + LINES.replace("\n", "\n \n")).encode(),
    "array": json.dumps(ROWS).encode(),
    "indented array": json.dumps(ROWS, indent=2).encode(),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "csv": as_csv(","),
    "semicolons": as_csv(";"),
}


def read(folder, data, **options):
    (path := folder / "log.txt").write_bytes(data if isinstance(data, bytes) else data.encode())
    return wm.replay(path, 4, tokenizer="words", **options)


@pytest.mark.parametrize("way", SAVED)
def test_any_way_of_saving_gives_the_same_blocks(way, tmp_path):
    replay, clean = read(tmp_path, SAVED[way]), wm.replay(ROWS, 4, tokenizer="words")
    assert replay.requests.equals(clean.requests)
    assert replay.block_hashes(2) == clean.block_hashes(2)


@pytest.mark.parametrize(
    "table",
    [
        'id,prompt\na,"one two, three four"\nb,"one two, three five"\n',
        'ID, Prompt \na, "one two, three four"\n  \nb, "one two, three five"\n',
        "prompt_token_ids;id\n[1, 2, 3, 4, 5];a\n[1, 2, 3, 4, 6];b\n",
    ],
)
def test_a_csv_may_hold_a_request_in_its_columns(table, tmp_path):
    requests = read(tmp_path, table).requests
    assert list(zip(requests.id, requests.cached_tokens, strict=True)) == [("a", 0), ("b", 4)]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"prompt": ', "is not valid JSON"),
        ("a title", "is not valid JSON"),
        ("[1, 2]", "is a list"),
        ('{"question": "?"}', "is not a request: it has question"),
        ('{"prompt_token_ids": []}', "the prompt is empty"),
        ('{"prompt_token_ids": [1, -1]}', "prompt_token_ids must be a list of whole numbers"),
        ('{"prompt_token_ids": "12"}', "prompt_token_ids must be a list of whole numbers"),
        (
            '{"messages": [{"content": "x"}]}',
            r"Object missing required field `role` - at `messages\[0\]`",
        ),
        ('{"op": "restart"}', "Invalid enum value 'restart'"),
        ('{"prompt": ' + "[" * 5000 + "]" * 5000 + "}", "nests deeper"),
    ],
)
@pytest.mark.parametrize("place", [0, 2])
def test_a_bad_line_is_named_or_skipped(bad, cause, place, tmp_path):
    lines = LINES.split("\n")
    lines.insert(place, bad)
    with pytest.raises(wm.WhymissError, match=f"log.txt, line {place + 1}: {cause}"):
        read(tmp_path, "\n".join(lines), skip_bad_lines=False)
    replay = read(tmp_path, "\n".join(lines))
    assert len(replay.requests) == 3
    assert f"Skipped 1 bad line ({place + 1})" in " ".join(replay.notes)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "holds no requests"),
        ("[]", "holds no requests"),
        (json.dumps(ROWS)[:30], "not valid JSON"),
        (json.dumps([ROWS[0], {}]), "item 2, line 1: is not a request"),
        (json.dumps([{"prompt": "x"}, {"prompt": 1.5}], indent=1), "line 5: prompt must be"),
        (b"\x80\x04\x95pickle", "is not a request log"),
    ],
)
def test_a_bad_file_is_named(data, message, tmp_path):
    with pytest.raises(wm.WhymissError, match=message):
        read(tmp_path, data, skip_bad_lines=False)


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "hi"}] * 2001},
        chat(None, [{"type": "image_url", "image_url": "u"}] * 20_000),
        {"block_size": 1 << 20, "input_length": 20_000 << 20, "hash_ids": [0] * 20_000},
    ],
    ids=["turns", "images", "hashes"],
)
def test_a_small_row_that_would_fill_memory_is_refused(row):
    with pytest.raises(wm.WhymissError, match="more than the limit"):
        wm.replay([row], 16, tokenizer="words")


@pytest.mark.filterwarnings("ignore::whymiss.errors.HoldsPromptsWarning")
def test_replaying_a_saved_result_says_to_use_load(tmp_path):
    path = wm.replay([{"prompt_token_ids": [1, 2, 3]}]).save(tmp_path / "saved.json")
    with pytest.raises(wm.WhymissError, match=r"saved\.json.* Open it with wm\.load"):
        wm.replay(path)


def test_text_without_a_tokenizer_is_a_labelled_estimate():
    replay = wm.replay(ROWS, 4)
    assert replay.requests.equals(wm.replay(ROWS, 4, tokenizer="words").requests)
    assert "tokens of 3 requests are an estimate" in " ".join(replay.notes)


def test_a_file_cannot_start_a_download():
    with pytest.raises(wm.WhymissError, match="tokenizer must be one of 'words', 'bytes'"):
        wm.replay([{"op": "settings", "tokenizer": "someone/model"}])


def test_an_error_in_the_template_names_the_template():
    with pytest.raises(wm.WhymissError, match="the chat template fails on it: no system"):
        wm.replay(ROWS, tokenizer="words", chat_template="{{ raise_exception('no system') }}")


_CALL = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
_TOOL = {"function": {"name": "f", "parameters": {"required": ["a"]}}}
_USAGE = {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 0}}
EXAMPLES = {
    "tokens": {
        "id": "a",
        "prompt_token_ids": ids(0, 9),
        "output_token_ids": [1, 2],
        "lora_name": "x",
        "lora_int_id": 1,
        "cache_salt": "s",
        "mm": [{"identifier": "i", "offset": 1, "length": 2}],
    },
    "openai": {
        "path": "/v1/chat/completions",
        "request": chat(
            "s",
            [{"type": "text", "text": "t"}, {"type": "image_url", "image_url": {"url": "u"}}],
            {"role": "assistant", "tool_calls": [_CALL]},
            tools=[_TOOL],
            model="m",
        ),
        "response": {
            "choices": [{"index": 0, "message": {"tool_calls": [_CALL]}}],
            "usage": _USAGE,
        },
    },
    "anthropic": chat(
        None, [{"type": "tool_result", "content": "r"}, {"type": "image", "source": {}}]
    )
    | {"system": [{"type": "text", "text": "s"}], "tools": [{"name": "f", "input_schema": {}}]},
    "batch": {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": ["a", "b"], "n": 2}},
    "sharegpt": {"conversations": [{"from": "human", "value": "a"}], "tools": '[{"name": "f"}]'},
    "mooncake": {"input_length": 600, "hash_ids": [0, 1]},
}
_VALUES = [None, True, -1, 0, 1.5, 10**30, "", "x", "\ud83d", [], [None], [[]], {}, {"type": 1}]


def survives(source, **options):
    try:
        replay = wm.replay(source, 4, tokenizer="words", **options)
    except wm.WhymissError as error:
        return str(error)
    return repr(
        replay
    ), replay.tree()._analysis.outline.branches and replay.tree()._analysis.block_facts(0, 0)


@pytest.mark.parametrize("name", EXAMPLES)
@settings(max_examples=40)
@given(data=st.data())
def test_damaged_bytes_give_a_result_or_our_error(name, tmp_path_factory, data):
    line = json.dumps(EXAMPLES[name])
    good = data.draw(st.sampled_from([f"{line}\n{line}\n", f"[{line},\n{line}]"]))
    (path := tmp_path_factory.getbasetemp() / "damaged.jsonl").write_bytes(
        data.draw(mutations(good.encode()))
    )
    assert survives(path)


@given(mutations(SAVED["csv"]))
def test_a_damaged_csv_gives_a_result_or_our_error(tmp_path_factory, data):
    (path := tmp_path_factory.getbasetemp() / "damaged.csv").write_bytes(data)
    assert survives(path)


def _places(value, path=(), most=2):
    keys = (
        value
        if isinstance(value, dict)
        else range(len(value[:most]))
        if isinstance(value, list)
        else ()
    )
    for key in keys:
        yield (*path, key)
        yield from _places(value[key], (*path, key), most)


@pytest.mark.parametrize("name", EXAMPLES)
def test_any_value_in_any_field_gives_a_result_or_our_error(name):
    for *parents, last in _places(EXAMPLES[name]):
        for value in _VALUES:
            holder = row = copy.deepcopy(EXAMPLES[name])
            for key in parents:
                holder = holder[key]
            holder[last] = value
            assert survives([EXAMPLES[name], row])


@pytest.mark.parametrize("name", EXPORTS | OTHERS)
def test_any_value_anywhere_in_an_export_gives_a_log_or_our_error(name):
    rows, values = (EXPORTS | OTHERS)[name], itertools.cycle(_VALUES)
    saved, counts = json.dumps(rows), set()
    for *parents, last in _places(rows, most=9):
        for value in itertools.islice(values, 3):
            holder = damaged = json.loads(saved)
            for key in parents:
                holder = holder[key]
            holder[last] = value
            with contextlib.suppress(wm.WhymissError):
                counts.add(len(read_only(damaged).requests))
    assert len(read_only(rows).requests) in counts


def test_a_chain_of_responses_that_loops_is_refused():
    row = {"request": {"input": "a", "previous_response_id": "r"}, "response": {"id": "r"}}
    with pytest.raises(wm.WhymissError, match="more than the limit"):
        read_only([row])


def test_a_row_that_holds_itself_is_refused():
    row = chat(None, "a")
    row["messages"][0]["content"] = [row]
    with pytest.raises(wm.WhymissError, match="nests deeper"):
        read_only([row])
