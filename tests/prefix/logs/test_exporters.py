"""The same traffic gives the same requests and the same rate through every real exporter."""

import pandas as pd
import pytest

import whymiss as wm
from tests.exporters.traffic import CALLS, HIT_RATE, SYSTEM, TOOL
from tests.paths import FIXTURES
from tests.prefix.logs.exports import recorded
from whymiss.prefix.requests.chat import text_of

FOLDER = FIXTURES / "exporters"
NAMES = sorted(path.name.removesuffix(".jsonl.gz") for path in FOLDER.glob("*.jsonl.gz"))
WITHOUT_PROMPTS = ["redacted-litellm", "truncated-litellm-spend"]
USAGE = [(call.prompt_tokens, call.cached_tokens) for call in CALLS]


def usage_of(replay):
    return [(one.observed_prompt, one.observed) for one in replay._analysis.simulation.log.requests]


def words_of(message):
    arguments = [call["function"]["arguments"] for call in message.extras.get("tool_calls", ())]
    return message.role, text_of(message), *arguments


def true_words(message, name):
    if (
        message.role == "tool" and "gemini" in name and "litellm" not in name
    ):  # Its API takes a result as an object.
        return "tool", f'{{"output": "{message.text}"}}'
    return message.role, message.text, *filter(None, [message.arguments])


@pytest.mark.parametrize("name", NAMES)
def test_each_call_is_one_request_with_its_true_usage(name):
    replay = wm.load(FOLDER / f"{name}.jsonl.gz")
    assert usage_of(replay) == USAGE
    assert replay.observed_hit_rate == pytest.approx(HIT_RATE)
    assert f"The server reported {HIT_RATE:.1%} of" in replay._analysis.headline()
    assert set(replay.requests.adapter) == {None}


@pytest.mark.parametrize("name", [name for name in NAMES if name not in WITHOUT_PROMPTS])
def test_each_request_has_its_true_prompt_and_reply(name):
    replay = wm.replay(recorded(name))
    for request, call in zip(replay._analysis.simulation.log.requests, CALLS, strict=True):
        said = list(map(words_of, [*request.chat.messages, request.reply]))
        truth = [true_words(message, name) for message in (*call.messages, call.reply)]
        if name == "langsmith-gemini":  # It blanks the tool's call and result in a history.
            del said[4:-1], truth[3:-1]
        assert said == [("system", SYSTEM), *truth]
        assert [tool["function"]["name"] for tool in request.chat.tools] == [TOOL["name"]]
    faults = [one for one in replay.findings if one.cause not in ("new", "block_boundary")]
    ids = replay.requests.id
    assert [(one.cause, one.where) for one in faults] == [("unknown", (ids[4], ids[7]))]


@pytest.mark.parametrize(("name", "shown"), zip(WITHOUT_PROMPTS, [0, 200], strict=True))
def test_what_an_exporter_cut_is_unknown_and_never_a_hit(name, shown):
    replay = wm.replay(recorded(name), block_size=16)
    assert replay.requests.prompt_tokens.tolist() == [call.prompt_tokens for call in CALLS]
    assert shown * 0.7 <= replay.requests.cached_tokens.max() <= shown
    by_cause = replay.misses.groupby("cause").tokens.sum()
    assert by_cause["unknown"] > 0.9 * by_cause.sum()
    assert repr(replay).startswith("Warning: The prompts of 8 requests were truncated")


@pytest.mark.parametrize("name", ["litellm-anthropic", "sdk-bedrock", "wire-openai-chat"])
@pytest.mark.parametrize("table", [pd.DataFrame, pd.json_normalize])
def test_a_table_of_an_export_reads_alike(name, table, tmp_path):
    frame = table(recorded(name))
    frame.to_csv(tmp_path / "log.csv")
    expected = wm.replay(recorded(name)).requests
    for given in (frame, tmp_path / "log.csv"):
        assert wm.replay(given).requests.equals(expected)


@pytest.mark.parametrize("name", ["langfuse-nested", "langsmith-nested", "litellm-openai"])
def test_an_export_that_was_uploaded_twice_counts_once(name):
    assert usage_of(wm.replay(recorded(name) * 2)) == USAGE
