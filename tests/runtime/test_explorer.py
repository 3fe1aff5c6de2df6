"""Each line of source leads to its own guards, nodes, kernels and time, and to no other line's."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from traitlets.config import Config

import whymiss as wm
from tests.rendering import as_page
from tests.runtime import explored
from tests.runtime.explored import line_of


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture(scope="module")
def kernels():
    return explored.record_look_alikes()


@pytest.fixture(scope="module")
def net():
    return explored.record_net()


def by_line(run, column, id="0/0"):
    table = run.lines(id)
    return {line: value for line, value in zip(table.line, table[column], strict=True) if value}


def stage(run, name, position=0):
    page = run._analysis.browser.page(position)
    return next(one for one in page.stages if one.name == name)


def test_look_alike_lines_lead_to_their_own_kernels(kernels):
    first, second, third = (line_of(f"* {factor}") for factor in (2, 3, 5))
    assert by_line(kernels, "kernels") == {
        first: ["cpp_fused_mul_tanh_0"],
        first + 1: ["extern_kernels.mm"],
        second: ["cpp_fused_mul_tanh_1"],
        second + 1: ["extern_kernels.mm"],
        third: ["cpp_fused_mul_tanh_2"],
    }
    code = {one.title: str(one.rows) for one in stage(kernels, "Kernels").blocks}
    for number, factor in enumerate((2, 3, 5)):
        assert f"({factor}.0)" in code[f"cpp_fused_mul_tanh_{number}"]


def test_a_saved_recording_has_the_same_lines_without_torch(kernels, tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None; import whymiss as wm;"
        "print(wm.load(sys.argv[1]).lines('0/0').to_json()); assert 'depyf' not in sys.modules"
    )
    command = [sys.executable, "-c", script, kernels.save(tmp_path / "run.json")]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.strip() == kernels.lines("0/0").to_json()


def test_recording_changes_no_key_and_a_cache_hit_guesses_no_kernel():
    def keyed(x):
        return x.cos() * 17

    patched = InstructionTranslatorBase.step, torch.fx.GraphModule.print_readable
    expected = torch.compile(keyed)(torch.ones(5))
    torch.compiler.reset()
    with wm.record() as run:
        assert torch.equal(torch.compile(keyed)(torch.ones(5)), expected)
    assert run.compiles[["aot_cache", "fx_cache"]].to_numpy().tolist() == [["hit", "hit"]]
    assert by_line(run, "kernels") == {}
    assert "not known: the code came from the disk cache" in stage(run, "Kernels").about
    assert patched == (InstructionTranslatorBase.step, torch.fx.GraphModule.print_readable)


def test_nodes_and_guards_belong_to_the_innermost_line(net):
    assert by_line(net, "nodes") == {
        line_of("self.up(self.norm"): [
            *("layer_norm", "linear", "relu", "x"),
            *("layer_norm_1", "linear_1", "relu_1", "x_1"),
        ],
        line_of("torch.tanh(h) * k"): ["tanh", "x_2"],
    }
    assert by_line(net, "guards")[line_of("if step == 0")] == ["step == 0"]
    table = net.lines("0/0").set_index("line")
    assert table.total_seconds[line_of("x = block(x)")] > table.seconds[line_of("x = block(x)")]
    assert 0 < table.tracing_seconds.sum() <= net.compiles.phases[0]["dynamo"]
    assert table.seconds.sum() <= net.compiles.seconds[0]


def test_the_backward_graph_has_lines(net):
    page = net._analysis.browser.page(0)
    (backward,) = (one for one in stage(net, "ATen").blocks if one.title == "Backward")
    lines = {page.lines[page.frames[at][1]].number for row in backward.rows for at in row.frames}
    assert lines == {line_of("self.up(self.norm"), line_of("torch.tanh(h) * k")}


def test_modules_count_their_copies_and_their_own_nodes(net):
    counts = net.modules.set_index("type")[["copies", "nodes"]].T.to_dict("list")
    assert counts == {"Net": [1, 2], "Block": [2, 8], "LayerNorm": [2, 4], "Linear": [2, 4]}


def test_the_margin_shows_the_failed_guard_and_the_break(net):
    lines = net._analysis.browser.page(2).lines
    assert {one.number: one.failed for one in lines if one.failed} == {
        line_of("if step == 0"): "step == 0"
    }
    assert [one.number for one in lines if one.broke] == [line_of('print(end="")')]


def test_a_story_lists_entries_as_torch_tries_them_and_links_the_resume_function(net):
    browser = net._analysis.browser
    assert browser.titles == [
        "Net.forward, 1st compile",
        f"Net.forward after line {line_of('print(end=')}",
        "Net.forward, 2nd compile",
    ]
    story = browser.story(0)
    assert [entry.position for entry in story.entries] == [2, 0]
    assert (story.entries[1].guards[0].text, story.entries[1].guards[0].style) == (
        "step == 0",
        "failed",
    )
    assert [(piece.positions, [to for _, to in piece.breaks]) for piece in story.pieces] == [
        ([0, 2], [[1]]),
        ([1], []),
    ]
    targets = {to for row in browser.python(0).blocks[0].rows for to in row.links.values()}
    assert targets == {"stage:Graph", "compile:1"}


def test_an_entry_that_serves_a_call_moves_to_the_front():
    scale = torch.compile(lambda x, name: x * len(name), backend="eager")
    run = wm.record(lambda: [scale(torch.ones(2), name) for name in ("a", "bb", "ccc", "a")])
    assert [entry.position for entry in run._analysis.browser.story(0).entries] == [0, 2, 1]


def test_decompiled_source_names_the_graphs_inputs(net):
    source = net.bytecode("0/0").source
    assert "        self.blocks[1].up.weight,\n" in source
    assert "__temp_" not in source


def test_a_redacted_report_holds_no_source(net, tmp_path):
    assert "self.norm(x)" in as_page(net)
    assert "self.norm" not in net.to_html(tmp_path / "run.html", redact=True).read_text()


def test_a_first_compile_names_the_repeated_block_or_the_loop():
    def unrolled(x):
        for _ in range(300):
            x = x.sin()
        return x

    model = torch.nn.Sequential(*(explored.Block() for _ in range(24)))
    with wm.record() as run:
        torch.compile(model, backend="eager")(torch.ones(2, 8))
        torch.compile(unrolled, backend="eager")(torch.ones(2))
    summaries = " ".join(found.summary for found in run.findings)
    assert "24 copies of Block make 96 of its 96 graph nodes" in summaries
    assert "was unrolled 300 times, and makes 300 of its 300 graph nodes" in summaries


def test_first_compiles_are_named_by_class():
    class Encoder(torch.nn.Module):
        def forward(self, x):
            return x.sin()

    run = wm.record(lambda: torch.compile(Encoder(), backend="eager")(torch.ones(2)))
    assert [found.subject for found in run.findings] == ["Encoder.forward"]


def test_a_tensors_line_is_its_first_operation_and_not_a_wrapper_or_torchs_own():
    table = torch.nn.Embedding(9, 2)

    def embed(ids):
        if not isinstance(ids, torch.Tensor):
            raise TypeError
        return table(ids)

    compiled = torch.compile(embed, backend="eager")
    run = wm.record(lambda: [compiled(torch.arange(length)) for length in (4, 8)])
    (found,) = (one for one in run.findings if one.cause == "shape")
    assert found.evidence["source line"].startswith("return table(ids)  # test_explorer.py:")
    flagged = [one.text.strip() for one in run._analysis.browser.page(1).lines if one.failed]
    assert flagged == ["return table(ids)"]


def test_a_closure_variable_has_its_own_name():
    def shifted(window):
        return lambda x: x + len(window)

    apply = torch.compile(lambda function, x: function(x), backend="eager")
    run = wm.record(lambda: [apply(shifted(window), torch.ones(2)) for window in ("a", "bb")])
    assert [found.subject for found in run.findings if found.cause == "value"] == ["window"]


def test_closures_with_variables_of_one_name_are_kept_apart():
    def shifted(window):
        return lambda x: x + len(window)

    first, second = shifted("a"), shifted("bb")
    apply = torch.compile(lambda x, both: second(first(x)) if both else first(x), backend="eager")
    run = wm.record(lambda: [apply(torch.ones(2), both) for both in (False, True)])
    assert [found.subject for found in run.findings if found.cause == "value"] == ["both"]


def test_a_frame_that_dynamo_skipped_has_its_bytecode_and_the_reason():
    def total(x):
        for _ in range(2):
            x = x.sin()
            print(end="")
        return x

    run = wm.record(lambda: torch.compile(total, backend="eager")(torch.ones(3)))
    bytecode = run.bytecode("0/0")
    assert ("FOR_ITER" in bytecode.original, bytecode.transformed, bytecode.source) == (
        True,
        "",
        None,
    )
    assert "could not go on from a graph break" in bytecode.failure
    assert [one.text.strip() for one in run._analysis.browser.page(0).lines if one.broke] == [
        'print(end="")'
    ]


def test_a_credential_in_the_source_is_masked_in_a_guard_that_does_not_name_it(tmp_path):
    given = ["Zq81" + "xT5vLm93Kd"]

    def check(x):
        password = "Zq81xT5vLm93Kd"
        return x + (given[0] == password)

    run = wm.record(lambda: torch.compile(check, backend="eager")(torch.ones(2)))
    assert "given[0] == '(hidden" in run.lines("0/0").to_json()
    for path in (run.save(tmp_path / "run.json"), run.to_html(tmp_path / "run.html")):
        assert given[0] not in path.read_text()


CELL = """%%whymiss run
step = torch.compile(lambda x: x.sin() * scale, backend="eager")
for n in (8, 32):
    step(torch.ones(n))
"""


@pytest.fixture
def shell(tmp_path):
    main = sys.modules["__main__"]
    made = InteractiveShell.instance(
        config=Config(HistoryManager={"enabled": False}), ipython_dir=str(tmp_path)
    )
    made.run_cell("%load_ext whymiss\nimport torch\nscale = 2", store_history=True)
    yield made
    InteractiveShell.clear_instance()
    sys.modules["__main__"] = main


def test_the_magic_binds_a_recording_whose_code_is_named_by_its_cell(shell):
    shell.run_cell(CELL, store_history=True).raise_error()
    run = shell.user_ns["run"]
    assert run.lines("0/1")[["file", "line"]].to_numpy().tolist() == [["In[2]", 2]]
    (found,) = (one for one in run.findings if one.cause == "shape")
    assert re.search(r"# In\[2\]:2 in <lambda>$", found.evidence["source line"])
    assert shell.user_ns["n"] == 32


def test_a_cell_that_raises_still_binds_what_compiled(shell):
    assert isinstance(shell.run_cell(CELL + "1 / 0").error_in_exec, ZeroDivisionError)
    assert len(shell.user_ns["run"].compiles) == 2
    assert "variable's name" in str(shell.run_cell("%%whymiss a b\npass").error_in_exec)


@pytest.mark.slow
def test_the_magics_recording_can_try_fixes(shell):
    shell.run_cell(CELL, store_history=True).raise_error()
    table = shell.user_ns["run"].what_if()
    assert (table.graphs.iloc[0], table.graphs.min()) == (2, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", explored.MODELS)
def test_nearly_every_node_of_a_real_model_has_a_line_and_every_compile_opens(name):
    run = wm.record(explored.MODELS[name]())
    browser, linked, nodes = run._analysis.browser, 0, 0
    for position, id in enumerate(run.compiles.id):
        nodes += len(browser._source(position).graph.nodes)
        table = run.lines(id)
        linked += sum(map(len, table.nodes[table.source != ""]))
        assert browser.page(position).stages and browser.story(position).pieces
        assert run.bytecode(id).source or run.bytecode(id).failure
    assert linked >= 0.95 * nodes > 20
    assert Path(run.lines(run.compiles.id[0]).file[0]).exists()


def test_the_magic_runs_a_cell_as_the_shell_would(shell):
    assert shell.run_cell("%%whymiss\nx = 3\nx * scale").result == 6
    assert shell.run_cell("%%whymiss\nx * scale;").result is None
    shell.run_cell("from __future__ import annotations")
    assert shell.run_cell("%%whymiss\ndef f(x: Later): ...\nf.__annotations__").result == {
        "x": "Later"
    }
    assert "cannot await" in str(shell.run_cell("%%whymiss\nawait f(1)").error_in_exec)


def eager(function, *inputs):
    return wm.record(lambda: torch.compile(function, backend="eager")(*inputs))


def test_nodes_have_lines_where_torch_keeps_no_stack():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8)
    run = eager(torch.nn.TransformerEncoder(layer, 3, None, False), torch.ones(2, 2, 8))
    assert run.modules.set_index("type").nodes[["Linear", "LayerNorm"]].tolist() == [6, 6]
    assert "3 copies of TransformerEncoderLayer" in run.findings[0].summary

    torch.compiler.reset()
    exec("def made(x):\n    y = x.sin()\n    return y * 2", namespace := {})
    run = eager(namespace["made"], torch.ones(2))
    assert by_line(run, "nodes") == {2: ["y"], 3: ["mul"]}
    assert "Python has no source" in str(run._analysis.browser.page(0))


def test_subgraphs_stand_apart_and_every_variable_is_defined():
    def choose(x, X):
        return torch.cond(X.sum() > 0, lambda v: v.sin(), lambda v: v.cos(), (x,))

    blocks = stage(eager(choose, torch.ones(2), torch.ones(3)), "Graph").blocks
    rows = {one.title: [row.text for row in one.rows if not row.style] for one in blocks}
    assert rows["Inputs"] == ["X: f32[3]", "x: f32[2]"]
    assert rows[""][0] == "sum_1: f32[] = X.sum()"
    assert rows["cond_true_0(x)"] == ["sin: f32[2] = x.sin()", "return (sin,)"]
    assert rows["cond_false_0(x)"] == ["cos: f32[2] = x.cos()", "return (cos,)"]


def test_a_guard_on_a_class_is_not_one_on_the_users_values():
    def quiet(x):
        with torch.no_grad():
            return x.sin()

    run = eager(quiet, torch.ones(2))
    (block,) = (one for one in stage(run, "Guards").blocks if "no_grad" in str(one.rows))
    assert block.is_folded
    assert "torch.no_grad is <the same class>" in [row.text for row in block.rows]


def test_a_name_need_not_be_ascii():
    scale = torch.compile(lambda x, 名前: x * len(名前), backend="eager")
    run = wm.record(lambda: [scale(torch.ones(2), name) for name in ("é", "日本")])
    assert {found.subject for found in run.findings} == {"<lambda>", "名前"}


def test_a_password_in_the_source_is_hidden_in_the_bytecode_too(tmp_path):
    def login(x):
        password = "hunter2hunter2"
        print(end="")
        return x * len(password)

    run = eager(login, torch.ones(2))
    assert "'(hidden" in run.bytecode("0/0").original
    assert "hunter2" not in run.bytecode("0/0").source + as_page(run)
    assert "hunter2" not in run.save(tmp_path / "run.json").read_text()


def test_the_branches_of_one_graph_break_have_titles_of_their_own():
    @torch.compile(backend="eager")
    def branching(x):
        if x.sum() > 0:
            return x.sin()
        return x.cos()

    with wm.record() as run:
        branching(torch.ones(2)), branching(-torch.ones(2))
    _, one, other = run._analysis.browser.titles
    assert one != other and one.split(" (")[0] == other.split(" (")[0]
