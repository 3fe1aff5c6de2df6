from tests.notebooks.claims import claim

SLOW = {"decoding"}
ATTEMPTS = {
    "def salt_for(step, user): return step": "Right",
    "def salt_for(step, user): return f'{step} {user}'": "Not yet: no longer share",
    "def salt_for(step, user): return user": "Not yet: at step 2, Ann reused blocks",
    "def salt_for(step, user): return 'new' if step == 2 else None": "Not yet: other weights",
}


@claim(
    "picture", "The hit rate doubles, and whichever adapter comes second gets the other's blocks."
)
def without_the_adapter_the_second_is_served_wrongly(prefix_pictures):
    assert "30%" in prefix_pictures.draw_adapter_tree(True, "sql").caption
    careless = prefix_pictures.draw_adapter_tree(False, "sql").caption
    assert "60%, and french was served blocks of sql" in careless


@claim(
    "no-adapter-key",
    "The second request hit four blocks of its prompt, and its logits are wrong.",
    "The third request is right",
)
def the_second_adapter_gets_a_wrong_hit(broken):
    assert list(broken.requests.cached_tokens) == [0, 4 * 16, 4 * 16]
    assert list(broken.requests.matches) == [True, False, True]
    assert broken.findings[0].cause == "wrong_hit"


@claim("adapter-key", "The hit rate falls, and the answers come right.", "under `adapter`")
def the_key_parts_the_adapters(fixed, broken):
    assert "adapter" in {found.cause for found in fixed.findings}
    assert fixed.requests.cached_tokens.sum() == broken.requests.cached_tokens.sum() / 2
    assert fixed.requests.matches.all()


@claim("decoding", "two blocks of the reply are wrongly reused. With it, none is.")
def replies_need_the_key_too(decoded):
    assert outcomes(decoded) == [(2 * 16, False), (0, True)]


@claim("adapter-zero", "Only on the second, where the adapter takes the base model's blocks")
def zero_collides_and_none_does_not(zeros):
    assert outcomes(zeros) == [(0, True), (64, False)]


@claim(
    "three-keys",
    "it misses needlessly after a reload, and hits wrongly when it passes to another adapter",
    "stays the same after a reload, but wrongly stays the same for a new version",
    "Name and path get all but the last row right.",
)
def each_key_fails_somewhere(table):
    assert list(table["id"]) == ["miss", "miss", "WRONG HIT", "WRONG HIT"]
    assert list(table["name"]) == ["hit", "WRONG HIT", "miss", "WRONG HIT"]
    assert list(table["name_and_path"]) == ["hit", "miss", "miss", "WRONG HIT"]


@claim("salts", "Only the first block collides", "enough to spoil the answer")
def a_bare_salt_passes_for_a_name(salted):
    assert outcomes(salted) == [(16, False), (0, True)]


def outcomes(table):
    return list(zip(table.cached_tokens, table["right answer"], strict=True))
