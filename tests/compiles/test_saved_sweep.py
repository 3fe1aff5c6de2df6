"""A sweep as plain data: reopened, drawn and compared, with nothing compiled."""

import gzip
import json
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given
from msgspec.structs import replace

import whymiss as wm
from tests.mutation import mutations
from tests.paths import FIXTURES, SAMPLES
from whymiss.compiles.sweeps.measurements import (
    STATES,
    Gap,
    Measurement,
    Measurements,
    parse_shapes,
)
from whymiss.compiles.sweeps.result import Sweep

SAVED = FIXTURES / "sweeps" / "tiny.json.gz"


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
    assert run.stdout.split() == list(STATES), run.stderr


def test_the_shipped_sample_has_every_state_at_two_shapes():
    assert wm.load(SAMPLES / "sweep-tiny.json.gz").table.observed.tolist() == [*STATES, *STATES]


def test_saving_again_loses_nothing(sweep, tmp_path):
    assert wm.load(sweep.save(tmp_path / "again.json"))._data == sweep._data


def test_portable_artifacts_are_charged_for_their_kernels(sweep):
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
    sweep = Sweep(Measurements("net", [(1, 8)], ["cold", "disk", "aot", "memory"], items=items))
    assert labels(sweep) == [
        "8.0 s",
        "4.0 s   2.0×   observed: cold",
        "no result: unsupported",
        "waiting",
    ]
    with pytest.raises(wm.WhymissError, match="a graph break"):
        sweep.recording((1, 8), "aot")


def test_a_large_grid_draws_its_first_shapes_and_says_so():
    sweep = Sweep(Measurements("net", [(size,) for size in range(1, 1001)], list(STATES)))
    assert "First 12 of 1000 shapes" in sweep.plot().axes[0].get_xlabel()


def test_diff_names_what_changed_between_two_sweeps(sweep):
    assert wm.diff(sweep, sweep).findings == []
    upgraded = Sweep(replace(sweep._data, machine=sweep._data.machine | {"torch": "2.16.0"}))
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
        assert repr(result)
        assert result.to_html(path.with_suffix(".html")).exists()
