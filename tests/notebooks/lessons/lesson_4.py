from tests.notebooks.claims import causes, claim

SLOW = {"keyed", "guarded"}
ATTEMPTS = {
    'def open_cache(folder): return wm.CompileCache(folder, only=["ACCUMULATE"])': (
        "Not yet: Which argument puts an environment variable in the key?"
    ),
    'def open_cache(folder): return wm.CompileCache(folder / os.environ["ACCUMULATE"])': "Right",
    'def open_cache(folder): return wm.CompileCache(course.empty_folder(), env=["ACCUMULATE"])': (
        "Not yet: compiled again for nothing"
    ),
}


@claim("with-guards", "Two. The `if` is not in either graph")
def guards_make_two_graphs(run, shown):
    assert "inputs_embeds changed from None to a tensor" in shown
    assert len(run.compiles) == 2
    assert not any(
        " if " in line.partition("#")[0] for line in "".join(run.compiles.graph).split("\n")
    )


@claim("guards", "left a guard to say which")
def a_guard_names_the_branch(shown):
    assert "inputs_embeds is None" in shown and "input_ids is Tensor(" in shown


@claim("without-guards", "It hits, and crashes inside generated code")
def the_restart_crashes(broken):
    assert broken.hit and not broken.equals_eager
    assert broken.findings[0].summary.startswith("The loaded artifact raised")


@claim("both-inputs", "It ignores the embeddings.")
def the_embeddings_are_ignored(broken, model, ids, embeds, error_with_both_inputs):
    assert error_with_both_inputs(broken) > 0.1
    assert broken(ids, embeds).allclose(model(ids, None), atol=1e-5)


@claim("keyed", "The two keys now differ, so the second start misses and is right.")
def the_flag_alone_changes_the_key(keyed_off, keyed_on):
    assert keyed_off.key != keyed_on.key
    differing = [
        name for name, value in keyed_on.factors.items() if value != keyed_off.factors[name]
    ]
    assert differing == ["config.enable_prompt_embeds"]
    assert not keyed_on.hit and keyed_on.equals_eager


@claim("guarded", "the two keys are the same. But the entry's guards refuse the inputs")
def the_guards_miss_under_one_key(guarded_off, guarded_on):
    assert guarded_off.key == guarded_on.key
    assert not guarded_on.hit and guarded_on.equals_eager
    assert guarded_on.findings[0].cause == "guard_miss"


@claim(
    "remedies",
    "Only the one with guards. They refused the last two calls, which then ran uncompiled.",
    "torch cannot save all of them (see the note above)",
)
def only_guards_catch_the_new_call(outcomes, guarded_off, shown):
    assert ("guard_miss", "inputs_embeds") in causes(guarded_off)
    assert list(outcomes.loc["guards"]) == ["right"] * 3
    for server in ("no remedy", "flag in the key"):
        assert list(outcomes.loc[server]) == ["right", "crash", "wrong"]
    assert "torch could not save" in shown
