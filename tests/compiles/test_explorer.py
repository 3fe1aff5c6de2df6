"""The explorer on traces and saved recordings, which need no torch."""

import gzip
import json
from pathlib import Path

import pytest

import whymiss as wm
from whymiss.compiles.explorer.analysis import CompileBrowser
from whymiss.compiles.explorer.guard_text import Owner, owner
from whymiss.compiles.explorer.source_map import SourceMap
from whymiss.compiles.model import Call, Compile, Trace

FIXTURES = Path(__file__).parents[1] / "fixtures"
TRACES = ("2.11/recompiles", "2.13/backward", "2.13/graph_breaks", "2.16/recompile_limit")
SAVED = FIXTURES / "saved/recording-v2.json.gz"
GRAPH = """class GraphModule(torch.nn.Module):
    def forward(self, x: "f32[3]"):
        # File: /m.py:2 in f, code: y = x.sin()
        sin: "f32[3]" = torch.ops.aten.sin.default(x)

        # ac_graph_id: 2 - PREFER_RECOMPUTE File: /m.py:7 in g, code: return y.tanh()
        tanh: "f32[3]" = torch.ops.aten.tanh.default(sin);  sin = None
        return (
            tanh,  # PlainAOTOutput(idx=0)
            x,  # SavedForBackwardsAOTOutput(idx=0)
        )
"""


def browser_of(*compiles, calls=()):
    return CompileBrowser(Trace(list(compiles), list(calls), live=True), lambda _: None)


@pytest.mark.parametrize(
    "path",
    [*sorted(SAVED.parent.glob("recording-*")), *(f"traces/{one}.log.gz" for one in TRACES)],
    ids=lambda path: Path(path).name,
)
def test_every_compile_opens_and_its_rows_lead_to_lines_that_are_shown(path):
    browser = wm.load(FIXTURES / path)._analysis.browser
    assert browser.titles
    for position in range(len(browser.titles)):
        page = browser.page(position)
        shown = {line for function in page.functions for line in function.lines}
        blocks = [block for stage in page.stages for block in stage.blocks]
        frames = {at for block in blocks for row in block.rows for at in row.frames}
        assert {page.frames[at][1] for at in frames} <= shown
        assert any(position in piece.positions for piece in browser.story(position).pieces)


def test_a_checkpointed_node_has_its_own_line_and_a_long_return_is_whole():
    source = SourceMap(Compile("0/0", graph=GRAPH))
    assert [source.place(node.frame)[1] for node in source.graph.nodes] == [2, 7]
    assert source.graph.returns == "return (tanh, x,)"


def test_two_functions_of_one_name_have_stories_of_their_own():
    browser = browser_of(
        Compile("0/0", function="forward", line=2),
        Compile("1/0", function="forward", line=9),
        Compile("2/0", function="torch_dynamo_resume_in_forward_at_4", line=4),
    )
    assert [piece.positions for piece in browser.story(0).pieces] == [[0], [2]]
    assert [piece.positions for piece in browser.story(1).pieces] == [[1]]


def test_a_reset_ends_a_functions_cache_entries():
    ids = ("0/0", "0/1", "0/0")
    browser = browser_of(
        *(Compile(id, function="f", guards="none", start=at) for at, id in enumerate(ids)),
        calls=[Call("f", 5, 1, "memory", compiles=("0/0",))],
    )
    stories = browser.story(0), browser.story(2)
    assert [[entry.position for entry in one.entries] for one in stories] == [[1, 0], [2]]
    assert ["A reset dropped" in one.about for one in stories] == [True, False]


@pytest.mark.parametrize(
    "profile",
    [
        {"guards": [0]},
        {"frames": [[0, "m.py", 1, "f"]]},
        {"nodes": {"sin": [-1, 3]}},
        {"kernels": [{"fused": [[-2]]}]},
    ],
)
def test_a_saved_link_that_leads_nowhere_is_damage(profile, tmp_path):
    document = json.loads(gzip.decompress(SAVED.read_bytes()))
    document["data"]["compiles"][0]["profile"] = profile
    (tmp_path / "run.json").write_text(json.dumps(document))
    with pytest.raises(wm.WhymissError, match="damaged: a link to a line or a module"):
        wm.load(tmp_path / "run.json")


def test_an_older_traces_guard_on_torch_is_not_one_on_the_users_values():
    assert owner("___check_obj_id(G['torch'].ops, 1234)") == Owner.CODE
