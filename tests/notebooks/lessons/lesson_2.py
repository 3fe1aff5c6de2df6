from tests.notebooks.claims import claim

SLOW = {"five-states", "dynamic", "variants"}
ATTEMPTS = {
    "compile_sizes = (4, 2)": "Right",
    "compile_sizes = [4]": "Not yet: nothing was saved. Still pending: 2.",
    "compile_sizes = [2, 3, 4]": "Not yet: a shorter list will do",
    "compile_sizes = [-1]": "Not yet: compile_sizes",
    "compile_sizes = 4": "Not yet: give a list of whole numbers",
}


@claim(
    "five-states",
    "all but `aot` and `memory` run Dynamo",
    "`portable` hits",
    "the C++ compiler builds them again",
    "`disk` has the built kernels",
    "each shape had a graph of its own",
)
def each_state_keeps_other_stages(static, states, device):
    assert list(static.table.observed) == states * 2
    phases = static.table[: len(states)].set_index("state").phases
    assert [state for state in states if "dynamo" in phases[state]] == states[:3]
    recordings = {state: static.recording((8, 64), state) for state in ("portable", "disk")}
    assert [list(each.compiles.fx_cache) for each in recordings.values()] == [["hit"], ["hit"]]
    if device == "cpu":
        (rebuilt,) = static.findings
        assert rebuilt.subject == "built C++ kernels"
        assert rebuilt.where == ("(8, 64) portable", "(32, 64) portable")


@claim("portable", "such as this hit")
def the_recording_shows_a_hit(shown):
    assert " hit " in shown


@claim("dynamic", "One graph serves 8, 32 and 128. It does not serve 1")
def size_one_compiles_apart(dynamic):
    assert list(dynamic.table.observed) == ["cold", "memory", "memory", "cold"]


@claim("graphs", "One graph serves both layers, and it is smaller than the whole model's.")
def blocks_share_one_smaller_graph(ways, graphs):
    assert list(graphs["graphs"]) == [1, 1] and list(graphs["calls of them"]) == [1, 2]
    whole, blocks = (ways.recording((1, 32), variant=name) for name in ("whole", "layers"))
    assert list(blocks.calls.served_by) == ["compile", "memory"]
    assert len(blocks.compiles.graph[0]) < len(whole.compiles.graph[0])


@claim("variants", "No. The **break-even**", "Each first call is labelled with that number")
def each_cold_start_has_a_break_even(ways):
    assert ways.table.break_even.notna().tolist() == [True, False] * 2
    assert ways.table.break_even.min() > 100


@claim("unpadded", "After 8 graphs", "Most of them: those in the row `eager`.")
def most_calls_run_uncompiled(unpadded):
    assert (unpadded.calls.served_by == "compile").sum() == 8
    assert (unpadded.calls.served_by == "eager").mean() > 0.5


@claim("buckets", "The second graph saves far more than the sixth")
def the_curve_flattens(wm, lengths):
    waste = {graphs: wm.buckets(lengths, graphs).waste for graphs in (1, 2, 5, 6)}
    assert waste[1] - waste[2] > 5 * (waste[5] - waste[6])


@claim("padded", "No call runs uncompiled now, and the plan wastes less with as many graphs.")
def the_plan_beats_powers_of_two(padding, plan):
    planned, usual = padding.loc["the plan"], padding.loc["powers of two"]
    assert not padding["uncompiled calls"].any()
    assert planned["graphs"] == plan.graphs == usual["graphs"] == 6
    assert round(100 * plan.waste, 1) == planned["padding (%)"] < usual["padding (%)"]


@claim("never-written", "It is cold again", "8 and 16 stay pending for good")
def nothing_is_saved(restarted):
    assert not restarted.hit and not restarted.saved
    assert restarted.findings[0].after == [8, 16]


@claim("pending", "of 4, 8 and 16, only 4 ever is")
def the_picture_shows_the_sizes_that_stay(shown):
    assert "8 and 16 stay pending" in shown


@claim("written", "Now the first start saves, and the second hits.")
def the_default_saves(cold, warm):
    assert (cold.hit, cold.saved, warm.hit) == (False, True, True)


@claim("any-size", "so it is right at any size")
def no_call_runs_uncompiled(shown, warm):
    assert shown.count("True") == 3 and not warm.findings
