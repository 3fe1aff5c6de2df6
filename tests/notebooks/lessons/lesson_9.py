from tests.notebooks.claims import causes, claim

TIMEOUT = "VLLM_ENGINE_READY_TIMEOUT_S"
ATTEMPTS = {
    f"cause = {TIMEOUT!r}; fix = {{cause: '600'}}": "Right",
    f"cause = {TIMEOUT!r}": "Not yet: that is the cause",
    f"cause = {TIMEOUT!r}; fix = {{cause: 1234}}": f"Not yet: differs in env.{TIMEOUT}",
    f"cause = {TIMEOUT!r}; fix = {{cause: 600, 'max_num_seqs': 8}}": "Not yet: max_num_seqs",
    "cause = 'max_num_seqs'; fix = {cause: 4}": "Not yet: was the same",
    "cause = 'the weather'": "Not yet: no factor named",
}


@claim("evidence", "The third was as slow as the first", "so only the cache's factors could tell")
def the_logs_alone_do_not_solve_it_and_the_folder_does(wm, evidence):
    logs, everything = wm.investigate(evidence / "logs"), wm.investigate(evidence)
    first, _, third = logs.starts.seconds
    assert list(logs.starts.verdict) == ["miss", "hit", "miss"] and abs(first - third) < 2
    assert TIMEOUT not in str(logs)
    assert ("setting", f"env.{TIMEOUT}") in causes(everything)


@claim("first-look", "It compiled the model again. One log cannot say why")
def the_first_look_hides_the_cause(slow, shown):
    assert slow.verdict == "miss" and TIMEOUT not in shown
