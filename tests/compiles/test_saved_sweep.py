"""A sweep as plain data: reopened, drawn and compared, with nothing compiled."""

import gzip
import json
import math
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given
from msgspec.structs import replace

import whymiss as wm
from tests.mutation import mutations
from tests.paths import FIXTURES, SAMPLES
from whymiss.compiles.results import Sweep
from whymiss.compiles.sweeps.analysis import SweepAnalysis
from whymiss.compiles.sweeps.measurements import (
    Gap,
    Measurement,
    Measurements,
    Quartiles,
    parse_shapes,
)

SAVED = FIXTURES / "sweeps" / "tiny.json.gz"
CACHE_STATES = ["cold", "portable", "disk", "aot", "memory"]


@pytest.fixture(scope="module")
def sweep():
    return wm.load(SAVED)


def labels(sweep):
    return [text.get_text() for text in sweep.plot().axes[0].texts]


def test_a_saved_sweep_opens_and_draws_without_torch():
    script = (
        "import sys; sys.modules['torch'] = None; import whymiss as wm;"
        f"sweep = wm.load({str(SAVED)!r}); sweep.plot(); print(*sweep.table.observed)"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout.split() == CACHE_STATES, run.stderr


def test_the_shipped_sample_has_every_state_at_two_shapes():
    assert wm.load(SAMPLES / "sweep-tiny.json.gz").table.observed.tolist() == CACHE_STATES * 2


def test_saving_again_loses_nothing(sweep, tmp_path):
    assert wm.load(sweep.save(tmp_path / "again.json"))._analysis.data == sweep._analysis.data


def test_portable_artifacts_get_a_finding_for_rebuilt_kernels(sweep):
    (found,) = sweep.findings
    assert (found.cause, found.where) == ("absent", ("(1, 8) portable",))
    assert found.cost == sweep.table.phases[1]["cpp"]


def test_the_chart_stacks_each_bar_to_its_seconds(sweep):
    ends = {}
    for piece in sweep.plot().axes[0].patches:
        ends[piece.get_y()] = piece.get_x() + piece.get_width()
    assert list(ends.values()) == pytest.approx(sweep.table.seconds.tolist())


def test_the_chart_labels_speed_ups_gaps_and_surprises():
    items = [
        Measurement((1, 8), "cold", "cold", {"cpp": 8}),
        Measurement((1, 8), "disk", "cold", {"cpp": 4}),
        Measurement((1, 8), "aot", gap=Gap("unsupported", "a graph break")),
    ]
    data = Measurements("net", [(1, 8)], ["cold", "disk", "aot", "memory"], items=items)
    sweep = Sweep(SweepAnalysis(data, is_running=True))
    assert labels(sweep) == [
        "8.0 s",
        "4.0 s   2.0×   observed: cold",
        "no result: unsupported",
        "waiting",
    ]
    with pytest.raises(wm.WhymissError, match="a graph break"):
        sweep.recording((1, 8), "aot")


def test_a_later_call_is_not_compared_with_a_compile(sweep):
    assert "×" not in labels(sweep)[-1]


def test_a_sweep_saved_midway_marks_the_rest_as_not_measured(sweep, tmp_path):
    midway = Sweep(
        SweepAnalysis(
            replace(sweep._analysis.data, items=sweep._analysis.data.items[:1]), is_running=True
        )
    )
    reopened = wm.load(midway.save(tmp_path / "midway.json"))
    assert labels(reopened)[1:] == ["not measured"] * 4
    assert "saved before it finished, with 4 left" in reopened.notes[0]


def race(later_by_variant, shapes=((1, 8),), spread=0.0, busy=False):
    """Eager takes 1/8 s, and each variant 10 s at first."""
    items = [Measurement(shape, "eager", "eager", {"run": 1 / 8}, busy=busy) for shape in shapes]
    for shape in shapes:
        for name, later in later_by_variant.items():
            ratio = 1 / 8 / later
            paired = Quartiles(ratio - spread, ratio, ratio + spread)
            items += [
                Measurement(shape, "cold", "cold", {"cpp": 10}, variant=name),
                Measurement(
                    shape, "memory", "memory", {"run": later}, variant=name, over_eager=paired
                ),
            ]
    variants = list(later_by_variant)
    return Sweep(
        SweepAnalysis(
            Measurements("net", list(shapes), ["cold", "eager"], items=items, variants=variants)
        )
    )


def test_the_break_even_is_the_first_count_of_calls_that_is_no_slower(tmp_path):
    sweep = wm.load(race({"fast": 1 / 16, "slow": 1 / 4}).save(tmp_path / "race.json"))
    cold = sweep.table[sweep.table.state == "cold"].set_index("variant")
    calls = next(n for n in range(1, 1000) if 10 + (n - 1) / 16 <= n / 8)
    assert cold.break_even.to_dict() == {"fast": calls, "slow": math.inf}
    assert labels(sweep) == ["10.0 s   pays off after 160 calls", "10.0 s   never pays off"]
    later = [text.get_text() for text in sweep.plot().axes[1].texts]
    assert later == [
        "62 ms",
        "eager 125 ms   2.00× eager's speed",
        "250 ms, eager 125 ms   0.50× eager's speed",
    ]
    assert wm.diff(sweep, sweep).table.variant.tolist() == ["fast", "fast", "slow", "slow"]


def test_a_saved_sweep_of_variants_keeps_its_verdicts():
    cold = wm.load(SAVED.with_name("variants.json.gz")).table.query("state == 'cold'")
    assert cold.variant.tolist() == ["whole", "blocks"] * 2
    assert cold.break_even.tolist() == [5205, 931, 1476, 338]
    assert cold.note.tolist()[:2] == ["no clear gain over eager", "pays off after 930 calls"]


def test_a_gain_within_the_noise_and_a_busy_machine_are_flagged():
    sweep = race({"default": 0.12}, spread=0.05, busy=True)
    assert sweep.table.note.tolist() == ["no clear gain over eager", "machine busy"]
    assert sweep.table.busy.tolist() == [False, True]
    assert "busy during 1 of 3 measurements" in sweep.notes[0]
    assert "× to " in " ".join(str(sweep).split()).partition("eager's speed")[0][-20:]


def test_only_measurements_that_were_made_are_counted():
    data = race({"default": 0.12}, busy=True)._analysis.data
    gap = Measurement((2, 8), "cold", gap=Gap("cancelled", ""))
    sweep = Sweep(SweepAnalysis(replace(data, items=[*data.items, gap])))
    assert any("busy during 1 of 3 measurements" in note for note in sweep.notes)


def test_a_shape_that_another_shapes_compile_served_has_no_break_even():
    data = race({"default": 1 / 16}, shapes=((4, 8), (6, 8)))._analysis.data
    served = Measurement((6, 8), "cold", "memory", {"run": 1 / 16})
    items = [served if one.cell == served.cell else one for one in data.items]
    cold = Sweep(SweepAnalysis(replace(data, items=items))).table.query("state == 'cold'")
    assert cold.break_even.fillna(0).tolist() == [159, 0]
    assert "pays off" not in cold.note.iloc[1]


def test_the_verdict_does_not_follow_a_machine_that_was_faster_when_eager_was_timed():
    steady = race({"default": 1 / 16})
    eager, *compiled = steady._analysis.data.items
    drifted = Sweep(
        SweepAnalysis(
            replace(steady._analysis.data, items=[replace(eager, phases={"run": 0.01}), *compiled])
        )
    )
    assert drifted.table.break_even[0] == steady.table.break_even[0] == 159
    assert "a later call takes 62 ms (2.00× eager's speed)" in " ".join(str(drifted).split())
    (mark,) = drifted.plot().axes[1].collections
    assert mark.get_segments()[0][0][0] == 125


def test_many_shapes_are_drawn_as_time_against_size():
    shapes = [(4, size) for size in range(200, 0, -1)]
    chart = race({"fast": 1 / 16, "slow": 1 / 4}, shapes).plot()
    chart.draw_without_rendering()
    first, later, paying = chart.axes
    assert paying.get_xlabel() == "n, in the shape (4, n)"
    assert [line.get_label() for line in later.lines] == ["eager", "memory, fast", "memory, slow"]
    assert list(first.lines[0].get_xdata()) == list(range(1, 201))
    assert set(paying.lines[0].get_ydata()) == {159}


def test_many_shapes_draw_before_any_is_measured():
    data = Measurements("net", [(2**n,) for n in range(9)], ["cold"])
    (chart := Sweep(SweepAnalysis(data, is_running=True)).plot()).draw_without_rendering()
    assert chart.axes[0].get_xscale() == "log"


def test_the_source_names_each_parameter_as_the_user_would(sweep):
    source = sweep.recording((1, 8)).bytecode("0/0").source
    assert "        self.layers[1].mlp.up_proj.weight,\n" in source
    assert "__temp_" not in source


def test_diff_names_what_changed_between_two_sweeps(sweep):
    assert wm.diff(sweep, sweep).findings == []
    upgraded = Sweep(
        SweepAnalysis(
            replace(
                sweep._analysis.data, machine=sweep._analysis.data.machine | {"torch": "2.16.0"}
            )
        )
    )
    compared = wm.diff(sweep, upgraded)
    assert [(found.cause, found.subject) for found in compared.findings] == [("version", "torch")]
    assert compared.table.ratio.tolist() == [1] * 5


@pytest.mark.parametrize("text", ["1x8,2x32", " 1 × 8  2X32 ", "(1, 8), (2, 32)", "[[1,8],[2,32]]"])
def test_shapes_are_read_as_people_write_them(text):
    assert parse_shapes(text) == [(1, 8), (2, 32)]


@pytest.mark.parametrize("text", ["", "1x", "1x0", "1x-8", "eight", "(1, 8", "()", "1.5x2"])
def test_other_text_is_no_shapes(text):
    with pytest.raises(wm.WhymissError, match="Write shapes like"):
        parse_shapes(text)


def without_traces():
    """Mutations would otherwise nearly all land inside generated code."""
    document = json.loads(gzip.decompress(SAVED.read_bytes()))
    for item in document["data"]["items"]:
        item["trace"] = {}
    return json.dumps(document).encode()


@given(mutations(without_traces()))
def test_a_damaged_sweep_gives_a_result_or_a_whymiss_error(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "mutated-sweep.json"
    path.write_bytes(data)
    with suppress(wm.WhymissError):
        result = wm.load(path)
        assert (result.table.seconds.dropna() >= 0).all()
        assert repr(result)
        assert result.to_html(path.with_suffix(".html")).exists()
