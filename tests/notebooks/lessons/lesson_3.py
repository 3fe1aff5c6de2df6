import shutil

from tests.notebooks.claims import causes, claim

SLOW = {"commit", "files", "opt-out", "audit"}
ATTEMPTS = {
    'needed = ("training", "bias")': "Right",
    'needed = ["seed", "bias", "training", "port"]': "Not yet: leaves the graph as it is",
    'needed = ["seed", "bias", "training"]': "Not yet: the weights' values",
    'needed = "bias"': "Not yet: outside the key changes the graph: training",
    'needed = ["bias", "training", "colour"]': "Not yet: the settings are",
}


@claim("picture", "Only one is: every field but the log level")
def one_key_is_right_for_every_change(compile_pictures):
    def is_right(policy):
        changes = compile_pictures._CHANGES
        captions = (compile_pictures.draw_two_keys(each, policy).caption for each in changes)
        return not any("wrong" in caption or "needless" in caption for caption in captions)

    assert list(filter(is_right, compile_pictures._POLICIES)) == ["all but log_level"]


@claim("version", "A hit, and the old activation.")
def a_version_misses_an_edit(stale, x, torch):
    assert stale.hit and not stale.equals_eager
    assert stale(x).allclose(torch.nn.functional.silu(x), atol=1e-5)


@claim("commit", "every commit empties the cache, even one to the README")
def a_commit_misses_for_nothing(shown):
    assert ("[needless_key] code.commit" if shutil.which("git") else "needs git") in shown


@claim("files", "The miss names the file")
def traced_files_see_an_edit(edited):
    assert not edited.hit and edited.equals_eager
    assert causes(edited) == {("graph", "activations.py")}


@claim("placeholders", "the model that should multiply by 3 adds 3")
def sections_collide(collided, activations, x):
    assert collided.hit and not collided.equals_eager
    assert collided(x).allclose(activations.activate(x) + 3, atol=1e-5)


@claim("keys", "`key` shows the difference")
def only_placeholders_tell_them_apart(shown):
    _, one, two, _, three, four = shown.split()
    assert one == two and three != four


@claim("opt-in", "It hits, and leaves the scale out.")
def a_new_field_is_forgotten(forgotten, activations, x):
    assert forgotten.hit and not forgotten.equals_eager
    assert forgotten(x).allclose(activations.activate(x), atol=1e-5)


@claim("opt-out", "Forgetting now costs a compile, rather than a wrong answer.")
def a_new_field_is_noticed(noticed):
    assert not noticed.hit and noticed.equals_eager
    assert causes(noticed) == {("setting", "config.scale")}


@claim("side-by-side", "Every wrong answer came from a hit")
def the_hits_are_the_wrong_ones(starts):
    assert all(each.hit != each.equals_eager for each in starts.values())


@claim("audit", "It lacks three", "it holds `log_level` for nothing")
def the_key_is_wrong_both_ways(audit):
    assert causes(audit) == {
        ("wrong_hit", "enable_prompt_embeds"),
        ("wrong_hit", "runner_type"),
        ("wrong_hit", "convert_type"),
        ("needless_key", "log_level"),
    }
