from tests.notebooks.claims import claim


@claim("starts", "No: 51 s became 12 s.")
def a_warm_start_still_takes_time(found):
    assert list(found.starts.verdict) == ["miss", "hit"]
    assert list(found.starts.seconds) == [51, 12]


@claim("requests", "The second finds six of its seven tokens, and the third finds none.")
def only_a_common_start_hits(replay):
    assert list(replay.requests.cached_tokens) == [0, 6, 0]
    assert set(replay.requests.prompt_tokens) == {7}
