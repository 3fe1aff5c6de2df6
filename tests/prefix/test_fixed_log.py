"""The fixed log is the original requests with only the fix applied, in their own API's form."""

import copy
import json

import pytest

import whymiss as wm
from tests.prefix.injected import logs
from tests.prefix.traffic import chat, conversations, ids, replayed, text

RULES = "\n".join(text(("rule", number), 20) for number in range(10))
MARKER = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
SETTINGS = {
    "model": "acme/base",
    "temperature": 0.2,
    "tool_choice": "auto",
    "response_format": {"type": "json_object"},
    "metadata": {"key": "sk-abcdefghijklmnopqrstuvwxyz123456"},
    "extra_body": {"top_k": 5},
}
IMAGES = {
    "chat": {"type": "image_url", "image_url": {"url": "file:///a.png", "detail": "low"}},
    "anthropic": {"type": "image", "source": {"type": "url", "url": "file:///a.png"}},
    "responses": {"type": "input_image", "image_url": "file:///a.png"},
}
PROMPT = ("messages", "input", "system", "instructions", "tools")


def written(replay, tmp_path):
    """The bodies of a replay's log, which must read back as the same tokens."""
    path = replay.save(tmp_path / "fixed.jsonl", as_log=True)
    again = wm.replay(path, chat_template=logs.TEMPLATE)
    tokens = (
        [one.tokens for one in each._analysis.simulation.log.requests] for each in (replay, again)
    )
    assert (next(tokens), replay.hit_rate) == (next(tokens), again.hit_rate)
    return [json.loads(line)["request"] for line in path.read_text().splitlines()[1:]]


def fixed(rows, tmp_path):
    replay = replayed(rows, chat_template=logs.TEMPLATE)
    return written(replay.edited(replay.plan()), tmp_path)


def dressed(row, api, has_image):
    """A row with all that a real body holds besides its text."""
    body = copy.deepcopy(row["request"]) | SETTINGS
    turns = body.get("messages") or body["input"]
    for turn in turns:
        if turn.get("role") == "user" and "tool_use_id" not in str(turn) and has_image:
            content = turn["content"]
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            turn["content"] = [IMAGES[api], *parts]
    if api == "anthropic":
        opening, _, rest = body["system"].partition("\n\n")
        blocks = filter(None, [opening, rest and "\n\n" + rest])
        body["system"] = [{"type": "text", "text": block} for block in blocks]
        for holder in (body["system"], body.get("tools", [{}]), turns[-1]["content"]):
            holder[-1] |= MARKER
    return row | {"request": body}


def outline(value, key=None):
    """A value without the text that a fix may edit, and without the order of keys and tools."""
    if key in ("text", "description", "arguments", "output", "instructions", "enum"):
        return None
    if key == "content" and isinstance(value, str):
        return None
    if isinstance(value, dict):
        return {name: outline(item, name) for name, item in value.items()}
    if not isinstance(value, list):
        return value
    if key == "system":
        return outline(value[-1])
    if key == "tools":
        plain = [{k: v for k, v in tool.items() if k not in MARKER} for tool in value]
        unordered = sorted(json.dumps(outline(tool), sort_keys=True) for tool in plain)
        return unordered, [tool.get("cache_control") for tool in value]
    return list(map(outline, value))


def pieces(body):
    """Each distinct item of a prompt, as its outline."""
    turns = body.get("messages") or body["input"]
    unmarked = json.dumps(turns).replace(", " + json.dumps(MARKER)[1:-1], "")
    return {json.dumps(outline(turn), sort_keys=True) for turn in json.loads(unmarked)}


ADD_ITEMS = ("window", "added tool", "removed tool", "swapped system", "later system")
CASES = [
    (fault, api)
    for at, fault in enumerate(logs.CLIENT_FAULTS)
    for number, api in enumerate(logs.APIS)
    if (api == "anthropic" if fault == "later system" else (at + number) % 3)
]


@pytest.mark.parametrize(("fault", "api"), CASES)
def test_only_the_fix_is_applied(fault, api, tmp_path, seed=5):
    rows = [dressed(row, api, len(fault) % 2) for row in logs.Application(seed, [fault]).rows(api)]
    before = [row["request"] for row in rows]
    replay = replayed(rows, chat_template=logs.TEMPLATE)
    mended = replay.edited(replay.plan())
    after = written(mended, tmp_path)
    assert mended.hit_rate > replay.hit_rate
    known = set().union(*map(pieces, before))
    requests = (each._analysis.simulation.log.requests for each in (replay, mended))
    for old, new, one, other in zip(before, after, *requests, strict=True):
        assert {k: v for k, v in new.items() if k not in PROMPT} == {
            k: v for k, v in old.items() if k not in PROMPT
        }
        assert (new == old) >= (one.tokens == other.tokens)
        if fault in ADD_ITEMS:
            assert pieces(new) <= known
            assert json.dumps(new).count('"ttl"') <= 3 * (api == "anthropic")
        else:
            assert outline(new) == outline(old)
        if not one.media:
            # The body alone gives the forecast's prompt, with no help from ids.
            assert "token_ids" not in (tmp_path / "fixed.jsonl").read_text()


@pytest.mark.parametrize("api", logs.APIS)
def test_a_log_with_no_fix_is_written_as_it_came(api, tmp_path):
    rows = [dressed(row, api, True) for row in logs.Application(1, ["clock"]).rows(api)]
    bodies = written(replayed(rows, chat_template=logs.TEMPLATE), tmp_path)
    assert bodies == [row["request"] for row in rows]


def test_blocks_keep_their_borders_and_markers(tmp_path):
    def body(n, *, is_fixed=False):
        clock, question = f"It is 10:{10 + n}.", text(n, 12)
        system = [RULES, text("more", 40)] if is_fixed else [f"{clock}\n", RULES, text("more", 40)]
        blocks = [{"type": "text", "text": one} for one in system]
        blocks[-2] |= MARKER
        asked = {"type": "text", "text": f"{question}\n\n{clock}" if is_fixed else question}
        return {"system": blocks, "messages": [{"role": "user", "content": [asked | MARKER]}]}

    assert fixed(map(body, range(6)), tmp_path) == [body(n, is_fixed=True) for n in range(6)]


def test_a_text_prompt_and_a_bare_input_stay_so(tmp_path):
    def bodies(key, form, **rest):
        return [{key: form.format(f"It is 10:{10 + n}.", RULES), **rest} for n in range(6)]

    for key, rest in (("prompt", {"max_tokens": 9}), ("input", {"max_output_tokens": 9})):
        assert fixed(bodies(key, "{0}\n{1}", **rest), tmp_path) == bodies(key, "{1}\n\n{0}", **rest)


def test_a_chain_of_responses_is_written_in_full(tmp_path):
    call = {"type": "function_call", "call_id": "c", "name": "find", "arguments": "{}"}
    asked = {"role": "user", "content": RULES}
    result = {"type": "function_call_output", "call_id": "c", "output": "found"}
    rows = [
        {"request": {"model": "m", "input": [asked]}, "response": {"id": "r", "output": [call]}},
        {"request": {"model": "m", "input": [result], "previous_response_id": "r"}},
    ]
    bodies = written(replayed(rows, chat_template=logs.TEMPLATE), tmp_path)
    assert bodies[1] == {"model": "m", "input": [asked, call, result]}


def test_sharing_a_salt_takes_out_only_the_salt(tmp_path):
    rows = [chat(RULES, text(n, 9), seed=n, extra_body={"cache_salt": f"s{n}"}) for n in range(4)]
    assert fixed(rows, tmp_path) == [row | {"extra_body": {}} for row in rows]


def test_a_prompt_of_ids_keeps_its_settings(tmp_path):
    def body(prompt):
        return {"model": "acme/base", "prompt": prompt, "temperature": 0}

    first, rest = ids("first", 9), ids("rest", 90)
    replay = wm.replay([body(first + ids(n, 5) + rest) for n in range(4)], 16)
    after = written(replay.edited(replay.plan()), tmp_path)
    assert after == [body(first + rest + ids(n, 5)) for n in range(4)]


def test_a_history_kept_as_ids_is_a_completion_with_the_chats_settings(tmp_path):
    template = logs.TEMPLATE.replace("m.content or ''", "m.content.split('</think>')[-1]")
    settings = {"model": "acme/base", "temperature": 0.2, "max_completion_tokens": 99}
    rows = conversations(1, 2, RULES, reply=lambda *_: f"<think>a</think>{RULES}", **settings)
    replay = replayed(rows, chat_template=template)
    mended = replay.edited(replay.plan())
    first, second = written(mended, tmp_path)
    assert "messages" in first
    assert len(second.pop("prompt")) == mended.requests.prompt_tokens[1]
    assert second == {"model": "acme/base", "temperature": 0.2, "max_tokens": 99}


@pytest.mark.parametrize("api", logs.APIS)
def test_reasoning_that_the_client_dropped_is_put_back(api, tmp_path):
    template = logs.TEMPLATE.replace("{{ m.content or '' }}", "{{ m.reasoning }}{{ m.content }}")
    rows = []
    for row in conversations(1, 3, RULES):
        reply = row["response"]["choices"][0]["message"] | {"reasoning": text("thought", 30)}
        request = logs.APIS[api]({"request": row["request"]})["request"]
        rows.append({"request": request, "response": {"choices": [{"message": reply}]}})
    replay = replayed(rows, chat_template=template)
    path = replay.edited("keep history as it was sent").save(tmp_path / "log.jsonl", as_log=True)
    *_, last = map(json.loads, path.read_text().splitlines())
    assert json.dumps(last["request"]).count(text("thought", 30)) == 2
    assert "token_ids" not in path.read_text()


def test_a_prompt_that_was_cut_or_not_logged_is_written_so(tmp_path):
    usage = {"prompt_tokens": 900, "prompt_tokens_details": {"cached_tokens": 512}}
    cut = {"role": "user", "content": "Once upon... (litellm_truncated skipped 4000 chars) ...end"}
    rows = [
        {"request": {"model": "m", "messages": [cut]}, "response": {"usage": usage}},
        {"model": "m", "usage": usage},
    ]
    replay = wm.replay(rows)
    path = replay.save(tmp_path / "fixed.jsonl", as_log=True)
    _, first, second = map(json.loads, path.read_text().splitlines())
    assert first["request"] == rows[0]["request"]
    assert "request" not in second
    with pytest.warns(UserWarning, match="holds prompts"):
        saved = replay.save(tmp_path / "replay.json")
    for again in (wm.replay(path), wm.load(saved)):
        assert again.requests.equals(replay.requests)
        assert again.misses.equals(replay.misses)
        assert again.misses.groupby("cause").tokens.sum()["unknown"] > 1790


@pytest.mark.parametrize("tokenizer", [None, "words"])
def test_completions_with_no_history_stay_text_in_the_fixed_log(tokenizer, tmp_path):
    questions = [f"Q: {text(n + 1, 5)}\nA:" for n in range(4)]
    prompts = [f"Now 2026-01-02 10:0{n}:00\n{text(0, 600)}\n{questions[n]}" for n in range(4)]
    replay = wm.replay([{"prompt": prompt} for prompt in prompts], tokenizer=tokenizer)
    assert list(replay.plan().fix) == ["move the volatile text to the end", "use 16-token blocks"]
    path = replay.edited(replay.plan().fix).save(tmp_path / "fixed.jsonl", as_log=True)
    fixed = [json.loads(line)["request"]["prompt"] for line in path.read_text().splitlines()[1:]]
    assert [sorted(prompt.split()) for prompt in fixed] == [sorted(one.split()) for one in prompts]
