from tests.notebooks.claims import claim


def client(*lines):
    return "\n    ".join(["def my_client(history, question, clock):", *lines])


ATTEMPTS = {
    client(
        "request = body(history, question, tools=sorted(TOOLS, key=str, reverse=True))",
        "request['messages'].append({'role': 'user', 'content': f'It is {clock}.'})",
        "return request",
    ): "Right",
    client("return body([], f'{clock} {question}')"): "Not yet: the whole conversation",
    client("return body(history, clock)"): "Not yet: the whole conversation",
    client("return body(history, question)"): "Not yet: the time",
    client("return body(history, f'10:00 {question}')"): "Not yet: the time",
    client("return body(history, f'{clock} {question}', system='Hi')"): "Not yet: instructions",
    client("return body(history, f'{clock} {question}', tools=TOOLS[:1] * 4)"): "Not yet: tools",
    client("return body(history[-2:], f'{clock} {question}')"): "Not yet: history_rewritten",
}


@claim("healthy", "each pays only for its new question")
def appending_loses_nothing(healthy):
    assert faults(healthy) == []
    missed = healthy.requests.prompt_tokens - healthy.requests.cached_tokens
    assert missed[0] > 500 and missed[1:].max() < 50


@claim("clock-first", "It is nine tokens", "To nothing.", "nearly all of it was seen before")
def a_clock_in_front_loses_everything(early, healthy):
    assert faults(early) == ["volatile_text"] and early.hit_rate == 0
    assert set(early.requests.prompt_tokens - healthy.requests.prompt_tokens) == {9}
    assert lost(early).cost > 0.9 * early.requests.prompt_tokens.sum()


@claim("clock-last", "within two points of the healthy rate")
def a_clock_behind_is_harmless(late, healthy):
    assert faults(late) == [] and healthy.hit_rate - late.hit_rate < 0.02


@claim(
    "shuffled", "about 170 tokens long", "The instructions hit", "conversation behind them is lost"
)
def shuffled_tools_lose_what_follows(unsorted):
    assert faults(unsorted) == ["reordered"]
    assert 150 < unsorted.requests.cached_tokens[1:].min() < 180
    assert unsorted.hit_rate < 0.5


@claim("sorted", "you get the rate that it forecast")
def the_forecast_comes_true(fixed, unsorted):
    assert faults(fixed) == [] and fixed.hit_rate == unsorted.what_if().hit_rate[0]


@claim(
    "template", "None of it.", "Only the last reply is lost each time", "price of longer prompts"
)
def a_template_loses_the_last_reply(templated, healthy):
    assert templated.requests.prompt_tokens.sum() < healthy.requests.prompt_tokens.sum()
    assert templated.hit_rate < healthy.hit_rate
    assert faults(templated) == ["history_rewritten"]
    table = templated.requests.set_index("id")
    for turn in (1, 2, 3):
        assert 0 <= table.prompt_tokens[f"c0-t{turn - 1}"] - table.cached_tokens[f"c0-t{turn}"] < 16


@claim(
    "trimmed",
    "None, because trimming changes the *start* of the history.",
    "It breaks 5 requests where the template broke 15, but each loses about three times as much",
    "the two cost about the same here",
    "the prompts are shorter and the work has more than doubled",
)
def trimming_breaks_fewer_requests_for_more_each(trimmed, templated, healthy):
    assert faults(trimmed) == ["history_rewritten"]
    assert trimmed.requests.cached_tokens[-5:].max() < trimmed.requests.prompt_tokens[0]
    assert (len(lost(trimmed).where), len(lost(templated).where)) == (5, 15)
    assert 0.9 < lost(trimmed).cost / lost(templated).cost < 1.1
    assert trimmed.requests.prompt_tokens.sum() < healthy.requests.prompt_tokens.sum()
    assert trimmed.misses.tokens.sum() > 2 * healthy.misses.tokens.sum()


@claim("routing", "Better than that, because every replica soon holds the shared instructions.")
def replicas_keep_the_instructions(in_turn, healthy):
    assert faults(in_turn) == ["other_replica"]
    assert healthy.hit_rate / 2 < in_turn.hit_rate < healthy.hit_rate - 0.2
    assert in_turn.requests.cached_tokens[4:].min() > 500


@claim("sticky", "All that is left is that each replica computes the instructions once.")
def sticky_routing_loses_only_the_instructions(sticky, healthy):
    behind = healthy.requests.cached_tokens - sticky.requests.cached_tokens
    assert list(behind[behind > 0]) == [healthy.requests.cached_tokens[1]] * 3


@claim("exercise", "This client has three faults.", "they come to light one at a time")
def the_first_fault_hides_the_others(serve, my_client):
    replay = serve(my_client)
    assert faults(replay) == ["volatile_text"]
    assert {"volatile_text", "reordered", "history_rewritten"} <= set(replay.plan().cause)


def faults(replay):
    return [
        found.cause for found in replay.findings if found.cause not in ("new", "block_boundary")
    ]


def lost(replay):
    return next(found for found in replay.findings if found.cause == faults(replay)[0])
