"""Choosing the sizes to pad to, from sizes and from calls."""

import itertools
import json
import math
import random
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import whymiss as wm
from tests.paths import FIXTURES
from tests.rendering import as_json
from tests.samples import FILES
from whymiss.compiles.analysis import RecordingAnalysis
from whymiss.compiles.buckets.recorded import padding_for
from whymiss.compiles.model import Call, Compile, Trace
from whymiss.compiles.results import Recording

SIZES = [3, 3, 3, 4, 9, 10, 10, 30]


def up(size, edges):
    return min(edge for edge in edges if edge >= size)


def padded_work(counts, edges):
    return sum(up(size, edges) * count for size, count in counts.items())


def call(function="f", served_by="memory", values=None, **shapes):
    return Call(function, 0, 0, served_by, shapes, values or {})


def recording(calls, compiles=()):
    return Recording(RecordingAnalysis(Trace(list(compiles), list(calls), live=True)))


@given(
    st.dictionaries(
        st.integers(0, 40) | st.integers(0, 2**53),
        st.integers(1, 9) | st.integers(1, 2**40),
        min_size=1,
        max_size=9,
    ),
    st.integers(1, 6),
)
def test_the_plan_equals_brute_force(counts, max_graphs):
    *smaller, largest = sorted(counts)
    least = min(
        padded_work(counts, [*others, largest])
        for number in range(max_graphs)
        for others in itertools.combinations(smaller, number)
    )
    plan = wm.buckets(counts, max_graphs)
    assert padded_work(counts, plan.edges) == least
    assert plan.exact
    assert plan.graphs == len(plan.edges) <= max_graphs
    work = sum(size * count for size, count in counts.items())
    assert plan.waste == pytest.approx((least - work) / (least or 1), abs=1e-12)


@pytest.mark.parametrize("distinct", [63, 64, 65, 200])
def test_every_row_of_the_table_equals_the_plain_recurrence(distinct):
    rng = random.Random(distinct)
    counts = {size: rng.choice([1, 1, 2, 90]) for size in sorted(rng.sample(range(999), distinct))}
    sizes, total = np.array(list(counts)), np.cumsum(list(counts.values()))
    work = sizes * total
    table = wm.buckets(counts).table
    assert list(table.graphs) == list(range(1, 17))
    for edges in table.edges:
        assert padded_work(counts, edges) == work[-1]
        work = [(work + size * (total[j] - total))[: j + 1].min() for j, size in enumerate(sizes)]


@pytest.mark.parametrize(
    "sizes",
    [
        SIZES,
        tuple(reversed(SIZES)),
        iter(SIZES),
        Counter(SIZES) | {99: 0},
        {**Counter(SIZES), 99: 0},
        np.array(SIZES, np.uint8),
        np.array(SIZES, np.float16),
        np.array(SIZES)[:, None],
        [float(size) for size in SIZES],
        pd.Series(SIZES, index=list("abcdefgh")),
        pd.Series(SIZES, dtype="Int64", name="count"),
        pd.Series(SIZES).value_counts(),
        pd.Series([(2, size) for size in SIZES]),
        pd.DataFrame({"batch": 2, "length": SIZES}),
        Counter((2, size, 64) for size in SIZES),
    ],
    ids=lambda sizes: type(sizes).__name__,
)
def test_sizes_come_in_any_container(sizes):
    plan = wm.buckets(sizes, max_graphs=np.int64(3))
    assert json.dumps(plan.edges) == json.dumps(plan.compile_sizes) == "[4, 10, 30]"
    assert plan.waste == pytest.approx(4 / 76)
    assert list(plan.warmup.calls) == [4, 3, 1]


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ([], "no sizes"),
        ({}, "no sizes"),
        ({4: 0}, "no sizes"),
        ([(), ()], "no sizes"),
        ([4, -1], "size must be 0 or more, not -1"),
        ([4, 2.5], "size must be a whole number, not 2.5"),
        ([4, math.nan], "whole number, not nan"),
        ([4, math.inf], "whole number, not inf"),
        (pd.Series([4, None], dtype="Int64"), "whole number, not (nan|<NA>)"),
        ([4, None], "whole number, not None"),
        ([4, "8"], "whole number, not '8'"),
        ([True, False], "whole number, not True"),
        ([4, 2**63], "at most 9,007,"),
        ([4, 10**5000], "at most .* not a huge integer"),
        ({4: -1}, "count must be 0 or more"),
        ({4: 0.5}, "count must be a whole number"),
        ({4: (1, 2)}, "one count"),
        ([(1, 2), (1, 2, 3)], r"one number of dimensions, unlike \(1, 2\) and \(1, 2, 3\)"),
        ([4, (1, 2)], "one number of dimensions"),
        (np.ones((3, 100), int), "give their lengths"),
        (np.ones((2, 2, 2), int), "not an array of 3 dimensions"),
        (7, "takes sizes, .* not 7"),
        (None, "takes sizes, .* not None"),
        (b"abc", "takes sizes"),
        (FILES["metrics"], "not a metrics"),
        (FIXTURES / "traces" / "recompiles.txt", "holds no calls"),
        (recording([]), "no call of a compiled function"),
        (recording([call(served_by="error", x=(2,))]), "No call in this recording returned"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_sizes_are_refused_with_the_reason(sizes, cause):
    with pytest.raises(wm.WhymissError, match=cause):
        wm.buckets(sizes)


@pytest.mark.parametrize("max_graphs", [0, -1, 2.5, "8", None, True])
def test_max_graphs_is_a_whole_number_of_at_least_one(max_graphs):
    with pytest.raises(wm.WhymissError, match="max_graphs must be a whole number of at least 1"):
        wm.buckets(SIZES, max_graphs)


def test_spare_graphs_go_unused_and_too_many_are_refused():
    plan = wm.buckets(SIZES, 10**9)
    assert (plan.edges, plan.waste) == ([3, 4, 9, 10, 30], 0)
    assert wm.buckets([0, 0]).edges == [0]
    with pytest.raises(wm.WhymissError, match="at most 1,024 graphs"):
        wm.buckets(range(2000), 1025)


def test_a_plan_above_the_recompile_limit_says_so():
    assert not wm.buckets(range(1, 99), 8).findings
    plan = wm.buckets(range(1, 99), 9)
    (found,) = plan.findings
    assert (found.cause, found.before, found.after) == ("recompile_limit", 8, 9)
    assert "above the recompile limit" in json.loads(as_json(plan))["summary"]
    assert list(plan.table.within_limit) == [graphs <= 8 for graphs in plan.table.graphs]


@pytest.mark.parametrize(
    "compiled",
    [
        Compile("0/0", limit="recompile_limit (3)"),
        Compile(
            "0/0", configs={"dynamo": '{"accumulated_recompile_limit": 256, "recompile_limit": 3}'}
        ),
    ],
)
def test_the_limit_is_the_recordings_own(compiled):
    calls = [call(x=(size,)) for size in SIZES]
    calls[0].compiles = ("0/0",)
    run = recording(calls, [compiled])
    assert not wm.buckets(run, 3).findings
    assert "recorded recompile limit of 3" in wm.buckets(run, 4).findings[0].summary
    estimate = padding_for(run._analysis.trace, "f")
    assert estimate == ([("dim 0 of x", (4, 10, 30))], 3, pytest.approx(4 / 76))


@pytest.mark.slow
@given(st.lists(st.tuples(*[st.integers(1, 12)] * 3), min_size=1, max_size=25), st.integers(1, 12))
def test_a_plan_for_several_dimensions_takes_the_graphs_that_it_states(shapes, max_graphs):
    plan = wm.buckets(shapes, max_graphs)
    assert plan.graphs == len(set(plan.warmup.shapes)) <= max_graphs
    assert plan.warmup.calls.sum() == len(shapes)
    for shape in shapes:
        assert any(np.all(np.array(shape) <= padded) for padded in plan.warmup.shapes)
    if isinstance(plan.edges, dict) and len(plan.edges) == 3:
        padded = [tuple(map(up, shape, plan.edges.values())) for shape in shapes]
        assert set(padded) == set(plan.warmup.shapes)
        share = sum(map(math.prod, shapes)) / sum(map(math.prod, padded))
        assert plan.waste == pytest.approx(1 - share)
        assert plan.exact == (plan.waste == 0)


def test_graphs_go_to_the_dimension_where_they_save_most():
    lengths = range(100, 110)
    plan = wm.buckets(
        [(batch, length) for batch in (1, 64) for length in lengths] + [(1, 99)] * 99, 2
    )
    assert plan.edges == {"dim 0": [1, 64], "dim 1": [109]}
    assert plan.compile_sizes == [109, 64 * 109]
    assert not plan.exact
    assert "not an exact one" in " ".join(repr(plan).split())


def test_a_note_warns_of_size_combinations_that_never_occurred():
    plan = wm.buckets([(2**power, 2 ** (9 - power)) for power in range(4)])
    assert plan.graphs == 4
    assert "would take 16 graphs, which is above the recompile limit of 8" in plan.notes[0]


def test_dimensions_that_move_together_are_one():
    run = recording(
        call(values={"n": str(n)}, ids=(2, n), mask=(n, n), labels=(2 * n - 1,)) for n in SIZES
    )
    plan = wm.buckets(run, 3)
    assert (plan.edges, plan.exact) == ([4, 10, 30], True)
    assert plan.warmup.shapes[1] == {"ids": (2, 10), "mask": (10, 10), "labels": (19,)}
    assert plan.warmup.arguments[1] == {"n": "10"}
    assert "dim 1 of ids, dim 0 of mask, dim 1 of mask, dim 0 of labels and n" in plan.notes[0]


def test_two_calls_are_too_few_to_link_dimensions():
    assert set(wm.buckets([(2, 10), (4, 30)]).edges) == {"dim 0", "dim 1"}


def test_functions_that_take_the_same_sizes_share_edges_and_graphs():
    run = recording(call(name, x=(size,)) for size in SIZES for name in ("encode", "decode"))
    plan = wm.buckets(run, 7)
    assert (plan.edges, plan.graphs, plan.exact) == ([4, 10, 30], 6, True)
    assert not wm.buckets(run, 10).findings  # Each has a limit of its own.


def test_functions_with_other_sizes_get_their_own_edges():
    calls = [call("text", ids=(size,)) for size in SIZES]
    calls += [call("image", x=(size, 3)) for size in (100, 101, 500)] + [call("fixed", y=(7,))]
    plan = wm.buckets(recording(calls), 6)
    assert plan.edges == {"dim 0 of ids in text": [4, 10, 30], "dim 0 of x in image": [101, 500]}
    assert plan.graphs == len(plan.warmup) == 6


def test_values_and_optional_arguments_multiply_graphs():
    calls = [call(values={"causal": flag}, x=(n,)) for n in SIZES for flag in ("True", "False")]
    calls += [call(values={"causal": "True"}, x=(n,), mask=(n,)) for n in SIZES]
    plan = wm.buckets(recording(calls), 9)
    assert (plan.edges, plan.graphs) == ([4, 10, 30], 9)
    assert plan.findings[0].cause == "recompile_limit"
    with pytest.raises(wm.WhymissError, match=r"still take 3\. .* They differ in causal and mask"):
        wm.buckets(recording(calls), 2)
    assert padding_for(Trace(calls=calls), "f", most_shapes=2) is None


def test_sizes_that_are_fixed_in_each_case_are_not_padded():
    calls = [call(values={"mode": mode}, x=(n,)) for mode, n in (("'train'", 32), ("'eval'", 64))]
    plan = wm.buckets(recording(calls))
    assert (plan.edges, plan.graphs, plan.compile_sizes) == ([], 2, [])
    assert list(plan.warmup.shapes) == [{"x": (32,)}, {"x": (64,)}]
    assert "nothing to pad" in repr(plan)
    assert padding_for(Trace(calls=calls), "f") is None


def test_a_saved_recording_is_planned_from_its_path_and_a_saved_plan_again(tmp_path):
    plan = wm.buckets(str(FIXTURES / "saved" / "recording-v1.json.gz"), 1)
    assert list(plan.warmup.shapes) == [{"x": (8, 8)}]
    assert wm.buckets(plan.save(tmp_path / "plan.json"), 2).edges == [4, 8]


def test_the_chart_shows_the_table_the_plan_and_the_limit():
    plan = wm.buckets(range(1, 99), 4)
    (axes,) = (chart := plan.plot()).axes
    assert axes.lines[0].get_xydata().tolist() == plan.table[["graphs", "waste"]].values.tolist()
    labels = [text.get_text() for text in (*chart.legends[0].get_texts(), *axes.texts)]
    assert f"This plan: 4 graphs, {plan.waste:.1%} padding" in labels
    assert any("recompile limit" in label for label in labels)


@pytest.mark.slow
def test_edges_line_up_where_long_sequences_come_in_small_batches():
    shapes = [(1024 // length, length) for length in range(16, 257)]
    plan = wm.buckets(shapes, 4)
    lengths = [32, 64, 128, 256]
    batches = [max(b for b, n in shapes if up(n, lengths) == edge) for edge in lengths]
    by_hand = sum(up(b, batches) * up(n, lengths) for b, n in shapes)
    assert plan.waste <= 1 - sum(b * n for b, n in shapes) / by_hand
