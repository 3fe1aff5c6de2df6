"""Traffic as users report it. Each fault must give one finding, and healthy traffic none."""

import json
import random
import uuid

import pytest

import whymiss as wm
from tests.prefix.traffic import alarms, chat, conversations, ids, prompts, replayed, text

SYSTEM = text("system", 200)
IN_SYSTEM = "messages[0].content"
STAMPS = {
    "clock": lambda n: f"{9 + n // 7:02}:{n * 17 % 60:02}",
    "iso": lambda n: f"2026-03-{n + 1:02}T08:{n * 7 % 60:02}:{n * 13 % 60:02}Z",
    "uuid": lambda n: str(uuid.UUID(int=random.Random(n).getrandbits(128))),
    "nonce": lambda n: f"{random.Random(n).getrandbits(20):05x}",
    "counter": lambda n: str(n + 5),
    "name": lambda n: text(("name", n), 2),
}


def question(seed):
    return text(("question", seed), 12)


def tools(random_order=None, shuffle="keys"):
    made = []
    for name in "abcd":
        keys = [f"{name}{word}" for word in ("city", "date", "unit", "size")]
        if random_order and shuffle == "keys":
            random_order.shuffle(keys)
        properties = {key: {"type": "string", "description": text(key, 8)} for key in keys}
        function = {"name": name, "description": text(name, 20), "parameters": properties}
        made.append({"type": "function", "function": function})
    if random_order and shuffle == "list":
        random_order.shuffle(made)
    return made


@pytest.fixture
def run(tokenizer):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if loop.first and tools %}{{ tools | tojson }}{% endif %}"
        "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )

    def replay(rows, change=("", ""), **options):
        return replayed(
            rows, tokenizer=tokenizer, chat_template=template.replace(*change), **options
        )

    return replay


def best_fix(replay):
    return replay.what_if().iloc[0]


@pytest.mark.parametrize("block_size", [16, 64])
@pytest.mark.parametrize("stamp", STAMPS)
def test_a_changing_value_in_the_system_prompt(run, stamp, block_size):
    rows = [chat(f"Now: {STAMPS[stamp](n)}\n{SYSTEM}", question(n)) for n in range(12)]
    replay = run(rows, block_size=block_size)
    assert alarms(replay) == [("volatile_text", IN_SYSTEM)]
    assert replay.hit_rate < 0.05
    moved = [chat(SYSTEM, f"{question(n)}\n\nNow: {STAMPS[stamp](n)}") for n in range(12)]
    really = run(moved, block_size=block_size).hit_rate
    assert best_fix(replay).hit_rate == really


def test_a_clock_that_ticks_between_the_turns_of_conversations(run):
    replay = run(conversations(3, 5, lambda _, turn: f"It is 10:{turn * 9:02}. {SYSTEM}"))
    assert alarms(replay) == [("volatile_text", IN_SYSTEM)]
    assert replay.explain(7).closest == "4"
    assert best_fix(replay).gain > 0.2


def test_two_changing_values_far_apart_are_both_moved(run):
    rows = [
        chat(
            f"{STAMPS['clock'](n)} {SYSTEM} Ticket {STAMPS['uuid'](n)} {text(1, 300)}", question(n)
        )
        for n in range(10)
    ]
    assert best_fix(run(rows)).hit_rate > 0.78


def test_a_changing_value_at_the_head_of_the_user_message(run):
    rows = [chat(SYSTEM, f"[{STAMPS['iso'](n)}] {text(1, 100)} {question(n)}") for n in range(6)]
    assert alarms(run(rows)) == [("volatile_text", "messages[1].content")]


def test_a_changing_value_in_a_tool(run):
    rows = [chat(SYSTEM, question(n), tools=tools()) for n in range(6)]
    for n, row in enumerate(rows):
        row["tools"][1]["function"]["description"] += f" Today is {STAMPS['iso'](n)}."
    assert alarms(run(rows)) == [("volatile_text", "tools[1].function.description")]


def test_a_changing_template_argument(run):
    rows = [
        chat(SYSTEM, question(n), chat_template_kwargs={"now": STAMPS["iso"](n)}) for n in range(4)
    ]
    replay = run(rows, change=("{% for m in", "{{ now }} {% for m in"))
    assert alarms(replay) == [("volatile_text", "chat_template_kwargs.now")]


@pytest.mark.parametrize("shuffle", ["keys", "list"])
def test_tools_in_another_order(run, shuffle):
    order = random.Random(0)
    replay = run(chat(SYSTEM, question(n), tools=tools(order, shuffle)) for n in range(10))
    [(cause, subject)] = alarms(replay)
    assert (cause, subject[:5]) == ("reordered", "tools")
    steady = run(chat(SYSTEM, question(n), tools=tools()) for n in range(10))
    assert best_fix(replay).hit_rate == pytest.approx(steady.hit_rate, abs=0.02)


@pytest.mark.parametrize("words", [3, 60])
def test_passages_in_another_order(run, words):
    passages = [text(("passage", n), words) for n in range(5)]
    orders = [random.Random(n).sample(passages, 5) for n in range(8)]
    replay = run(chat("\n".join([*order, SYSTEM]), question(n)) for n, order in enumerate(orders))
    assert alarms(replay) == [("reordered", IN_SYSTEM)]
    assert best_fix(replay).hit_rate > 0.75


def test_json_inside_a_message_in_another_order(run):
    items = [(f"key{letter}", n) for n, letter in enumerate("abcdef")]
    profiles = [json.dumps(dict(random.Random(n).sample(items, 6))) for n in range(6)]
    rows = [chat(f"Profile: {each}\n{SYSTEM}", question(n)) for n, each in enumerate(profiles)]
    assert alarms(run(rows)) == [("reordered", IN_SYSTEM)]


def test_the_arguments_of_a_past_call_in_another_order(run):
    def turn(arguments, *more):
        call = {"function": {"name": "find", "arguments": json.dumps(arguments)}}
        asked = {"role": "assistant", "content": None, "tool_calls": [call]}
        return chat(SYSTEM, question(0), asked, {"role": "tool", "content": text(2, 99)}, *more)

    rows = [turn({"a": 1, "b": 2}), turn({"b": 2, "a": 1}, text(3, 20), question(1))]
    assert alarms(run(rows)) == [("reordered", "messages[2].tool_calls[0].function.arguments")]


def thoughtful(number, turn):
    return f"<think>{text(('thought', number, turn), 30)}</think>{text((number, turn), 60)}"


def test_a_template_that_drops_reasoning(run):
    rows = list(conversations(2, 4, SYSTEM, reply=thoughtful))
    replay = run(rows, change=("m.content", "m.content.split('</think>')[-1]"))
    assert alarms(replay) == [("history_rewritten", "messages[2].content")]
    assert best_fix(replay).hit_rate == pytest.approx(run(rows).hit_rate, abs=0.02)


def test_a_template_that_opens_each_reply_with_an_empty_thought(run):
    opening = ("assistant\n{% endif", "assistant\n<think>\n\n</think>\n\n{% endif")
    replay = run(conversations(2, 4, SYSTEM), change=opening)
    assert alarms(replay) == [("history_rewritten", "messages[2].content")]


@pytest.mark.parametrize("system", [SYSTEM, None], ids=["system", "no system"])
@pytest.mark.parametrize("replies", [True, False])
def test_a_client_that_keeps_only_the_last_turns(run, system, replies):
    rows = conversations(2, 7, system, history=lambda past: past[-6:])
    replay = run(row if replies else row["request"] for row in rows)
    assert alarms(replay) == [("history_rewritten", f"messages[{int(bool(system))}].content")]
    assert best_fix(replay).fix == "drop old turns many at once"
    assert best_fix(replay).gain > 0.15


def test_a_client_that_blanks_old_turns(run):
    def blanked(past):
        return [past[0], "[removed]", *past[2:]] if len(past) > 4 else past

    replay = run(conversations(2, 5, SYSTEM, history=blanked))
    assert alarms(replay) == [("history_rewritten", "messages[2].content")]


def test_context_that_only_the_newest_message_carries(run):
    rows = list(conversations(2, 4, SYSTEM))
    for n, row in enumerate(rows):
        newest = row["request"]["messages"][-1]
        newest["content"] = f"[{STAMPS['iso'](n)}] {newest['content']}"
    assert alarms(run(rows)) == [("history_rewritten", "messages[1].content")]


@pytest.mark.parametrize("edit", ["Refunds take 60 days.", text("policy", 40), ""])
def test_a_system_prompt_that_was_edited_once(run, edit):
    versions = [f"{text(1, 40)} {part} {SYSTEM}" for part in ("Refunds take 30 days.", edit)]
    rows = [chat(versions[n >= 4], question(n)) for n in range(8)]
    assert alarms(run(rows)) == [("edited", IN_SYSTEM)]


def test_a_long_question_ahead_of_a_shared_document(run):
    rows = [chat(None, f"{text(n, 50)}\n{SYSTEM}") for n in range(6)]
    assert alarms(run(rows)) == [("edited", IN_SYSTEM)]


def test_a_document_that_is_edited_here_and_there(run):
    words, rows = text("draft", 600).split(), []
    for n, place in enumerate([400, 100, 500, 250, 30]):
        words[place] = "changed"
        rows.append(chat(SYSTEM, " ".join([*words, question(n)])))
    assert alarms(run(rows)) == [("edited", "messages[1].content")]


@pytest.mark.parametrize("block_size", [4, 16, 64])
@pytest.mark.parametrize("replies", [True, False])
def test_healthy_conversations(run, block_size, replies):
    rows = conversations(5, 5, SYSTEM, tools=tools())
    replay = run((row if replies else row["request"] for row in rows), block_size=block_size)
    assert alarms(replay) == []


@pytest.mark.parametrize("replies", [True, False])
def test_healthy_conversations_that_all_get_a_canned_reply(run, replies):
    rows = conversations(4, 4, SYSTEM, reply=lambda *_: text("sorry", 80))
    assert alarms(run(row if replies else row["request"] for row in rows)) == []


def test_healthy_retries_branches_and_unrelated_applications(run):
    rows = [chat(SYSTEM, question(0), reply=text(n, 50)) for n in range(3)]
    rows += [chat(SYSTEM, question(0), text(1, 50), question(n)) for n in range(1, 4)]
    rows += [chat(text(("other", n % 2), 90), question(n + 9)) for n in range(6)]
    assert alarms(run(rows)) == []


def test_turns_that_land_on_other_replicas(run):
    rows = list(conversations(5, 6, SYSTEM))
    replay = run(rows, replicas=4)
    assert alarms(replay) == [("other_replica", "routing")]
    sticky = run(rows, replicas=4, routing="conversation")
    assert sticky.requests.replica.tolist() == [0, 1, 2, 3, 0] * 6
    assert tuple(best_fix(replay)[["fix", "hit_rate"]]) == (
        "route by conversation",
        sticky.hit_rate,
    )


def test_a_shared_prefix_shorter_than_a_block():
    rows = [{"prompt_token_ids": ids("shared", 240) + ids(n, 700)} for n in range(5)]
    replay = wm.replay(rows, 784)
    assert replay.misses.groupby("cause").tokens.sum().to_dict() == {
        "block_boundary": 960,
        "new": 3740,
    }
    assert best_fix(replay).saved_tokens == 960


def test_asking_for_prompt_logprobs_skips_the_cache():
    rows = [{"prompt": ids(0, 40)}, {"prompt": ids(0, 40), "prompt_logprobs": 1}]
    assert alarms(wm.replay(rows, 16)) == [("uncached", "prompt_logprobs")]


def test_a_reset_is_blamed_only_for_blocks_that_were_stored():
    rows = [{"prompt_token_ids": ids(0, 33)}, {"op": "reset"}, {"prompt_token_ids": ids(0, 50)}]
    misses = wm.replay(rows, 16).misses
    assert misses.to_numpy().tolist()[1:] == [
        ["1", "reset", 32],
        ["1", "block_boundary", 1],
        ["1", "new", 17],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("pieces", [3, 300])
def test_a_reply_that_tokenizes_differently_when_sent_back(smol, pieces):
    prompt, reply = smol.encode(SYSTEM + "\n"), text("reply", 60)
    spelled = [number for letter in reply[:pieces] for number in smol.encode(letter)]
    rows = [
        {
            "prompt_token_ids": prompt,
            "output_token_ids": [*spelled, *smol.encode(reply[pieces:]), 2],
        },
        {"prompt_token_ids": smol.encode(f"{SYSTEM}\n{reply} {question(0)}")},
    ]
    replay = wm.replay(rows, 16, tokenizer=smol)
    assert alarms(replay) == [("retokenized", "prompt_token_ids")]
    assert replay.findings[1].cost >= len(smol.encode(reply)) - 2


A, B, C, D = (ids(name, 80) for name in "abcd")


@pytest.mark.parametrize(
    ("prompts", "cause"),
    [
        ([A[:9] + ids(n, 5) + B + ids(-n, 9) for n in range(1, 5)], "volatile_text"),
        ([A + B + C + D, A + C + B + D], "reordered"),
        ([A + B + C, A + C + D], "history_rewritten"),
        ([A + B + C, A + D + C], "edited"),
        ([[*A, 1, *B], [*A, 2, *B]], "edited"),
    ],
)
def test_causes_from_token_ids_alone(prompts, cause):
    replay = wm.replay([{"prompt_token_ids": prompt} for prompt in prompts], 16)
    assert alarms(replay) == [(cause, "prompt_token_ids")]


def test_without_a_tokenizer_a_retokenized_reply_is_unknown():
    first = {"prompt_token_ids": A, "output_token_ids": [1, 2, *B]}
    replay = wm.replay([first, {"prompt_token_ids": [*A, 3, *B, *C]}], 16)
    assert alarms(replay) == [("unknown", "prompt_token_ids")]


def test_the_closest_request_is_not_the_one_with_the_longest_prefix():
    prompts = {"most": [*A, 1, *B, *C], "prefix": [*A, 2, *D], "mine": [*A, 2, *B, *C]}
    replay = wm.replay(
        [{"id": name, "prompt_token_ids": each} for name, each in prompts.items()], 16
    )
    explained = replay.explain("mine")
    assert (explained.closest, explained.first_difference) == ("most", 80)
    assert explained.spans[["end", "outcome"]].to_numpy().tolist() == [
        [80, "hit"],
        [81, "block_boundary"],
        [241, "edited"],
    ]


@pytest.mark.parametrize(("repeated", "found"), [(15, False), (16, True)])
def test_a_repeat_must_be_at_least_one_block_long(repeated, found):
    rows = [{"prompt_token_ids": ids(n, 50) + A[:repeated] + ids(-n, 9)} for n in (1, 2)]
    assert bool(alarms(wm.replay(rows, 16))) == found


def test_a_log_too_large_to_index_in_full_still_gets_its_cause(monkeypatch):
    monkeypatch.setattr("whymiss.prefix.causes.alignment._FULLY_INDEXED", 10)
    rows = [{"prompt_token_ids": ids(n, 4) + ids(("app", n % 3), 400)} for n in range(30)]
    [found] = [found for found in wm.replay(rows, 16).findings if found.cause == "volatile_text"]
    assert found.cost == 27 * 400


def test_the_placeholders_of_different_images_are_no_repeat():
    def row(n):
        image = {"type": "image_url", "image_url": {"url": f"{n}.png"}}
        return chat(f"It is 10:{10 + n}. Describe it.", [image])

    assert alarms(replayed(map(row, range(6)))) == []


def test_fixes_that_only_help_together_are_one_step_of_the_plan():
    rows = [chat(f"It is 10:{10 + n}. {SYSTEM}", "Hi", cache_salt=f"s{n}") for n in range(6)]
    replay = replayed(rows)
    assert 'helps together with "share one salt"' in replay.findings[0].advice
    assert replay.what_if().empty
    [step] = replay.plan().itertuples()
    assert step.fix == "move the volatile text to the end, then share one salt"
    assert replay.edited(step.fix).hit_rate == step.hit_rate > 0.7


def test_a_fix_that_gains_nothing_is_not_advice():
    rows = [chat(f"It is 10:{10 + n}. {SYSTEM}", "Hi", lora_name=f"a{n}") for n in range(6)]
    replay = replayed(rows)
    [finding] = [found for found in replay.findings if found.cause == "volatile_text"]
    assert (finding.advice, len(replay.what_if()), len(replay.plan())) == ("", 0, 0)


def test_salts_that_keep_weights_apart_are_not_shared():
    def fixes(version):
        labels = ({"cache_salt": f"s{n}", "weights_version": version(n)} for n in range(4))
        return list(replayed(chat(SYSTEM, "Hi", **each) for each in labels).what_if().fix)

    assert (fixes(lambda n: "v1"), fixes(lambda n: f"v{n}")) == (["share one salt"], [])


@pytest.mark.parametrize(
    ("usage", "options", "fixes"),
    [
        (None, {}, ["use 16-token blocks"]),
        ({"prompt_tokens": 999, "cached_tokens": 0}, {}, []),
        ({"prompt_tokens": 999, "cached_tokens": 0}, {"num_blocks": 99}, ["use 16-token blocks"]),
        ({"input_tokens": 9, "cache_creation_input_tokens": 990}, {"num_blocks": 99}, []),
    ],
    ids=["no counts", "counted another way", "own pool", "cache writes"],
)
def test_vllm_settings_are_not_advised_for_a_hosted_api(usage, options, fixes):
    rows = [{"request": chat(SYSTEM, question(n)), "usage": usage} for n in range(6)]
    replay = replayed(rows, 512, **options)
    [finding] = [found for found in replay.findings if found.cause == "block_boundary"]
    assert (list(replay.what_if().fix), bool(finding.advice)) == (fixes, bool(fixes))


@pytest.mark.parametrize(
    "label",
    [
        lambda n: {"lora_int_id": n},
        lambda n: {"lora_path": f"/models/{n}"},
        lambda n: {"adapter": f"tuned-{n}"},
        lambda n: {"lora_request": {"lora_name": f"tuned-{n}"}},
    ],
)
def test_an_adapter_counts_however_a_row_names_it(label):
    rows = [{"prompt_token_ids": ids(0, 33), **label(n)} for n in (1, 2, 1)]
    assert list(wm.replay(rows, 16).requests.cached_tokens) == [0, 0, 32]


def test_a_diff_of_two_logs_names_only_what_got_worse():
    healthy = replayed(chat(SYSTEM, question(n)) for n in range(12))
    clocked = replayed(chat(f"It is 10:{10 + n}. {SYSTEM}", question(n)) for n in range(12))
    worse = wm.diff(healthy, clocked)
    assert alarms(worse) == [("volatile_text", IN_SYSTEM)]
    assert worse.table.change.sum() == pytest.approx(healthy.hit_rate - clocked.hit_rate)
    assert alarms(wm.diff(clocked, healthy)) == []


def test_a_fix_keeps_all_that_a_call_gathered_from_other_agents(run):
    tasks = [(text(("task", n), 60), text(("report", n), 200)) for n in range(3)]
    rows = [chat(text(("agent", n), 9), task, reply=done) for n, (task, done) in enumerate(tasks)]
    gathered = chat(text("lead", 9), *(turn for pair in tasks for turn in pair), question(0))
    replay = run(row | {"session_id": "one"} for row in [*rows, {"request": gathered}])
    prompt = prompts(replay.edited(replay.plan()))[-1]
    assert all(message["content"] in prompt for message in gathered["messages"])


def test_no_fix_drops_turns_that_were_inserted_into_a_history(run):
    first = [question(0), text(1, 90), question(1)]
    longer = [*first[:2], text(2, 300), text(3, 50), first[2], text(4, 90), question(2)]
    rows = [chat(SYSTEM, *first, reply=text(4, 90)), {"request": chat(SYSTEM, *longer)}]
    replay = run(row | {"session_id": "one"} for row in rows)
    assert alarms(replay) == [("history_rewritten", "messages[3].content")]
    assert replay.plan().empty
