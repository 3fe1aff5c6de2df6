from tests.notebooks.claims import claim

ATTEMPTS = {
    "options = dict(prefix_cache_retention_interval=None, max_num_batched_tokens=320)": "Right",
    "options = dict(prefix_cache_retention_interval=32, max_num_batched_tokens=32)": (
        "Not yet: steps could be longer"
    ),
    "options = dict(prefix_cache_retention_interval=320)": "Not yet: only where a step ends",
    "options = dict(max_num_batched_tokens=320)": "Not yet: Which setting asks vLLM to keep",
    "options = dict(prefix_cache_retention_interval=128, max_num_batched_tokens=128)": (
        "Not yet: The longest hit ends at token 256, and a document at 320."
    ),
    "options = dict(groups=['full'])": "Not yet: have to stay as they are",
    "options = dict(max_num_seqs=0)": "Not yet: max_num_seqs",
    "options = {'retention_interval': 320}": "Not yet: mean prefix_cache_retention_interval?",
}


@claim("picture", "with an interval of 128, it hits in steps of 256 and not in steps of 192")
def a_step_has_to_end_at_a_checkpoint(prefix_pictures):
    for step, hit in [(256, 256), (192, 0)]:
        caption = prefix_pictures.draw_resume_points(128, step).caption
        assert caption.endswith(f"sliding window 256, recurrent {hit}.")


@claim("first-hit", "both hybrid models computed them all again", "is what Cy and Di hit")
def hybrids_miss_twice(hits):
    assert list(hits.loc["full attention"]) == [0, 320, 320, 320]
    assert list(hits.loc["sliding window"]) == list(hits.loc["recurrent"]) == [0, 0, 320, 320]


@claim("after-ann", "the only state is near the **end of Ann's prompt**")
def a_next_turn_could_resume(serve, questions):
    next_turn = {"id": "next", "prompt": questions[0]["prompt"] + " and more"}
    assert serve([questions[0], next_turn], "recurrent").requests.cached_tokens[1] == 384


@claim("after-bo", "The cause is `no_checkpoint`")
def the_second_miss_has_no_checkpoint(two):
    assert list(two.misses.query("cause == 'no_checkpoint'").tokens) == [320]


@claim("pairs", "every second question hits its document. The hybrid models hit nothing.")
def pairs_hit_only_with_full_attention(rates, serve, pairs):
    assert list(serve(pairs, "full attention").requests.cached_tokens) == [0, 320] * 20
    assert list(rates > 0) == [True, False, False]


@claim("interval", "The window resumes from 256", "The recurrent model gains nothing.")
def an_interval_helps_the_window(kept):
    assert list(kept["Bo"]) == [256, 0]


@claim("short-steps", "Now the recurrent model resumes from 256 too.")
def short_steps_help_the_state(short_steps):
    assert list(short_steps.requests.cached_tokens) == [0, 256, 320, 320]


@claim("upload", "It is still computed once, and every question hits.")
def an_upload_leaves_a_point(warmed):
    assert not warmed["upload"].any()
    assert (warmed.drop(columns="upload") == 320).all(axis=None)


@claim("rush", "The hit rate falls.", "push out the documents", "vLLM **preempts**")
def a_rush_evicts_and_preempts(calm, rush):
    assert rush.hit_rate < calm.hit_rate
    assert evicted(calm) < evicted(rush)
    assert calm.requests.preemptions.sum() == 0 < rush.requests.preemptions.sum()


def evicted(replay):
    return replay.misses.query("cause == 'evicted'").tokens.sum()
