from tests.notebooks.claims import causes, claim


@claim("replay", "a base model and three LoRA adapters", "each adapter has branches of its own")
def the_log_has_three_adapters(replay):
    assert replay.requests.adapter.isna().any()
    assert replay.requests.adapter.nunique() == replay.tree().table.adapter.nunique() == 3


@claim("what-if", "replays the log with each fix that the findings suggest")
def there_are_fixes_to_try(replay):
    assert (replay.what_if().gain > 0).any()


@claim("five-calls", "Three did.", "the third length ran from memory", "The flag changed a branch")
def three_calls_compile(run):
    assert " ".join(run.calls.served_by) == "compile memory compile memory compile"
    assert {("shape", "input_ids"), ("value", "last_only")} <= causes(run)


@claim(
    "saved-sweep",
    "A `portable` cache *hits* and is still slow",
    "`disk` cache skips the C++ compiler, but Dynamo traces again",
    "An `aot` artifact skips that too",
)
def each_state_skips_more(saved):
    assert "built C++ kernels" in [found.subject for found in saved.findings]
    for shape, rows in saved.table.groupby("shape"):
        seconds, phases = (rows.set_index("state")[name] for name in ("seconds", "phases"))
        assert set(saved.recording(shape, "portable").compiles.fx_cache) == {"hit"}
        assert seconds["cold"] / 2 < seconds["portable"] > 2 * seconds["disk"] > seconds["aot"]
        assert "dynamo" in phases["disk"] and "dynamo" not in phases["aot"]
