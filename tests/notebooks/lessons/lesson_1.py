from tests.notebooks.claims import causes, claim

SLOW = {"trim", "loop"}
ATTEMPTS = {
    # The reciprocal, in another shape and dtype.
    """
compiled_cool = torch.compile(lambda x, by: (x * by).softmax(-1), backend="eager")
def probabilities(logits, temperature):
    return compiled_cool(logits, logits.new_tensor([1 / temperature]).double())
""": "Right",
    """
softmax = torch.compile(lambda x: x.softmax(-1), backend="eager")
def probabilities(logits, temperature): return softmax(logits / temperature)
""": "Right",
    "probabilities = cool": "Not yet: has to run in a compiled graph",
    "def probabilities(logits, temperature): return compiled_cool(logits, 0.5)": (
        "Not yet: wrong at a temperature of 0.7"
    ),
    """
def probabilities(logits, temperature):
    return (compiled_cool if temperature == 0.5 else cool)(logits, temperature)
""": "Not yet: only 1 of the five calls",
    """
def probabilities(logits, temperature):
    compiled_cool(logits, 1.0)
    return cool(logits, temperature)
""": "Not yet: ignores the graph's output",
    "def probabilities(logits, temperature): pass": "Not yet: wrong",
    "probabilities = 0.5": "Not yet: has to return a tensor",
}


@claim("rewrite", "One: Inductor has put both operations in the same loop.")
def two_operations_make_one_kernel(run):
    assert len({name for names in run.lines("0/0").kernels for name in names}) == 1


@claim("lines", "Each line made one **node**", "both went into one kernel")
def each_line_has_a_node_in_that_kernel(lines):
    assert list(lines.nodes.map(len)) == list(lines.kernels.map(len)) == [0, 1, 1]


@claim("source", "It does neither.")
def the_new_bytecode_neither_multiplies_nor_reads_factor(rewritten):
    assert "BINARY_OP" in rewritten.original and "BINARY_OP" not in rewritten.transformed
    assert "factor" in rewritten.original and "factor" not in rewritten.transformed


@claim("source", "All that is left is one call of `__compiled_fn_…`")
def one_call_is_left(rewritten):
    body = rewritten.source.split("\n", 1)[1]
    assert body.count("__compiled_fn_") == 1 and "factor" not in body


@claim("graph", "The 2 is *in* the graph")
def the_number_is_a_constant(shown):
    assert "* 2" in shown


@claim("guards", "only right while `factor` is 2")
def the_number_is_guarded(shown):
    assert "factor == 2" in shown


@claim(
    "five-calls", "The first, third and fourth compile.", "advice for `dtype`", "fifth call hits"
)
def dtype_and_number_compile(five_calls):
    assert " ".join(five_calls.calls.served_by) == "compile memory compile compile memory"
    assert {("dtype", "x"), ("value", "factor")} <= causes(five_calls)
    assert any("warm up" in each.advice for each in five_calls.findings if each.cause == "dtype")


@claim("broken", "Three. This is a **graph break**.", "compiled although no guard failed")
def each_branch_is_a_frame(broken):
    assert len(broken.compiles) == 3
    assert list(broken.calls.served_by) == ["compile", "compile"]
    assert {cause for cause, _ in causes(broken)} <= {"graph_break", "first_compile"}
    assert "graph_break" in dict(causes(broken))


@claim("mended", "One compile now serves both calls, with the same results.")
def where_stays_in_the_graph(mended, normalise, normalise_in_one_graph, x):
    assert list(mended.calls.served_by) == ["compile", "memory"] and len(mended.compiles) == 1
    assert all(normalise_in_one_graph(each).allclose(normalise(each)) for each in (x, -x))


@claim("trim", "Four: one before the break", "One setting keeps the number inside the graph")
def a_setting_makes_four_graphs_one(trials):
    best = trials.loc[trials.graphs.idxmin()]
    assert (trials.graphs[0], best.graphs, best.agrees) == (4, 1, True)


@claim("loop", "No. Dynamo unrolls the loop")
def no_setting_helps_a_loop(loop_trials):
    assert len(loop_trials) > 1 and not loop_trials.helps.any()


@claim("expect", "Only an edit helps.")
def the_edit_gives_the_same_sums(sums, add_rows, x):
    assert all(total.allclose(add_rows(x[:rows])) for rows, total in enumerate(sums, 2))


@claim("decompiling", "From 16 layers to 64, the bytecode and its source grow three to four times.")
def bytecode_grows_with_the_model(costs):
    for column in ("lines of bytecode", "characters of source"):
        assert 3 < costs[column][64] / costs[column][16] < 4.5
