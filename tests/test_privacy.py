"""A redacted report holds none of the input's text, and no output holds a credential."""

import json
import re

import msgspec
import pytest

import whymiss as wm
from tests.deployments.kv_events import as_lines, message, stored
from tests.paths import FIXTURES, ROOT
from tests.prefix.injected import logs
from tests.prefix.traffic import chat, replayed, text
from tests.rendering import as_json, as_widget, markup
from tests.samples import FILES, VLLM, inductor_cache
from whymiss import credentials, files
from whymiss.compiles.analysis import RecordingAnalysis
from whymiss.compiles.bytecode.analysis import BytecodeAnalysis
from whymiss.compiles.bytecode.frames import snapshot
from whymiss.compiles.model import Call, Compile, GraphBreak, Input, Lookup, Trace
from whymiss.compiles.results import Bytecode, Recording, Sweep
from whymiss.compiles.sweeps.analysis import SweepAnalysis
from whymiss.compiles.sweeps.measurements import Gap, Measurement, Measurements
from whymiss.keys.audit import AuditAnalysis, Traced, Trial
from whymiss.keys.results import Audit
from whymiss.report import Code, Report, Table, sanitized
from whymiss.sensitive import Sensitive, fill

MARK, NUMBER = "zebra", 987654
COLD = files.read_text(VLLM / "logs" / "cold.log")


def recording(variant=0):
    """Each compile fails another kind of guard, and has the marker wherever torch puts text."""
    tensor = f"L['batch']['{MARK} key']"
    failures = [
        f"L['name'] == '{MARK}'",
        f"L['ids'][3] == {NUMBER}",
        f"L['table'][{NUMBER}] == 1",
        f"list(dict.keys(L['options']))[0] == '{MARK}'",
        f"L['options'][('{MARK}', 1)] == 2",
        f"KeyError on L['options']['{MARK}']",
        f"tensor '{tensor}' size mismatch at index 0. expected 4, actual 8",
        f"tensor '{tensor}' requires_grad mismatch. expected requires_grad=1",
        f"2 <= {tensor}.size()[0]",
        f"{tensor} is L['x']",
        f"not ___dict_contains('{MARK}', L['given'])",
        f"getattr(L['thing'], '{MARK}@x') == 1",
    ]
    compiles = [
        Compile(
            f"0/{number}",
            function="step",
            start=number,
            phases={"dynamo": 1.0},
            inputs=[Input(tensor, (4 + 4 * number,), (1,), "float32", "cpu")],
            lookups=[
                Lookup(
                    "fx",
                    "miss",
                    f"key{variant}",
                    (f"[h{variant}] inductor_config[tag]: {MARK}{variant}",),
                )
            ],
            failed_guards=[f"0/{number - 1}: {failures[number - 1]}  # {MARK}()"] if number else [],
            guards=f"+- EQUALS_MATCH: L['name'] == '{MARK}{number}'",
            graph=f"def forward():\n    return '{MARK}'",
            code=[f"# {MARK}"],
        )
        for number in range(len(failures) + 1)
    ]
    broken = GraphBreak("a.py", 3, f"call of {MARK}", f"Graph break\n  Hint: remove {MARK}")
    compiles += [
        Compile("1/0", function="split", breaks=[broken]),
        Compile("2/0", function="fails", error=f"ValueError: {MARK}"),
        Compile("3/0", function="hidden", lookups=[Lookup("fx", "bypass", detail=f"no {MARK}")]),
        Compile(
            "4/0",
            function="sized",
            lookups=[Lookup("fx", "miss", status="guard_miss", detail=f"{tensor} < 5")],
        ),
        Compile(
            "0/99",
            function="step",
            start=99,
            limit="recompile_limit (8)",
            failed_guards=[f"0/0: {failures[5]}"],
        ),
    ]
    calls = [Call("step", 0, 1, "compile", {f"batch['{MARK}']": (4,)}, {"name": f"'{MARK}'"})]
    return Recording(RecordingAnalysis(Trace(compiles, calls)))


def sweep(variant=0):
    items = [
        Measurement((1,), "cold", "cold", {"dynamo": 1}, recording()._analysis.trace, note=MARK),
        Measurement((1,), "disk", gap=Gap("compile failed", f"ValueError: {MARK}{variant}")),
    ]
    return Sweep(SweepAnalysis(Measurements("net", [(1,)], ["cold", "disk"], items=items)))


def requests():
    filler, schema = text(0, 60), {"type": "string", "description": text(1, 40)}

    def call(arguments):
        function = {"name": f"{MARK}_tool", "arguments": json.dumps(arguments)}
        return {"role": "assistant", "tool_calls": [{"id": MARK, "function": function}]}

    for n in range(3):
        yield chat(f"{MARK} 09:0{n} {filler}", MARK, reply=MARK, session_id=MARK)
        yield chat(text(2, 60), "hi", cache_salt=f"{MARK}{n}")
        yield chat(
            text(3, 60),
            "hi",
            lora_name="sql",
            lora_path=f"/{MARK}/{n}",
            weights_version=f"{MARK}{n}",
        )
        properties = {f"{MARK}@example.org": {"title": text(n, 12), **schema}}
        tool = {"function": {"name": MARK, "parameters": {"properties": properties}}}
        yield chat(text(4, 30), text(5, 60), tools=[tool])
        yield chat(text(6, 30), "go", call({MARK: text(n, 12)}), text(7, 60))
        yield chat(text(8, 30), [{"type": "image_url", "image_url": f"{MARK}{n}"}, text(9, 40)])
    yield {
        "prompt_token_ids": [NUMBER] * 40,
        "mm": [{"identifier": MARK, "offset": 0, "length": 9}],
    }


def replay(variant=0):
    return replayed(list(requests())[variant:], rules=wm.Rules(adapter="name", salt=True))


def generation():
    document = json.loads(files.read_text(FIXTURES / "saved" / "generation-v1.json.gz"))
    for output in document["data"]["outputs"]:
        output[0] = output[1] = list(MARK.encode())
    pieces = {str(code): msgspec.to_builtins(bytes([code])) for code in range(256)}
    document["data"]["replay"]["vocabulary"]["pieces"] = pieces
    return wm.load(json.dumps(document))


def log(variant=0):
    return wm.load(log_text(variant))


def log_text(variant):
    return (
        f"INFO 01-02 03:04:0{variant} [utils.py:1] non-default args: "
        f"{{'model': '{MARK}{variant}', 'hf_overrides': {{'names': {[MARK] * (9 + variant)}}}}}\n"
        f"WARNING 01-02 03:04:05 [decorators.py:1] Compiling model again due to a load failure "
        f"from /{MARK}/a, reason: {MARK} is missing\n"
        f"INFO 01-02 03:04:06 [monitor.py:1] torch.compile took 1.00 s in total\n"
        f"INFO 01-02 03:04:07 [backends.py:1] Using cache directory: /{MARK}{variant}/"
        f"torch_compile_cache/0123456789/rank_0_0/eagle_head for vLLM's torch.compile\n"
        f"INFO 01-02 03:04:08 [backends.py:1] Cache the graph of shape None for later use\n"
        f"WARNING 01-02 03:04:09 [decorators.py:1] "
        f"unable to save AOT compiled function to /{MARK}: {MARK}\n"
        f"INFO 01-02 03:04:10 [worker.py:1] Waiting for {MARK}\n"
        f"ERROR 01-02 03:14:10 [core.py:1] RuntimeError: {MARK}\n"
    )


def folder(root, *settings):
    for number, setting in enumerate(settings):
        (entry := root / f"entry{number}").mkdir(parents=True)
        (entry / "cache_key_factors.json").write_text(json.dumps(setting))
    return wm.load(root)


def marked_factors(n):
    config = {"model": {"model": f"{MARK}{n}"}, "list": [f"{MARK}{n}{at}" for at in range(9)]}
    config["map"] = {f"{MARK}@example.org": n, f"/{MARK}/a": n}
    config["label2id"] = {MARK: n, "other": 0}
    return {"env": {"HOME_DIR": f"/{MARK}{n}/models/a", "NOTE": f"{MARK}{n}"}, "config": config}


def events(variant=0):
    block = stored(1 + variant, tokens=[NUMBER, 1], extra_keys=[[MARK]])
    return wm.load(as_lines([message(0, block, topic=MARK.encode())]).decode())


def metrics():
    return wm.load(files.read_text(FILES["metrics"]).replace("smol", MARK))


def audit():
    before, after = (Traced("key", f"{MARK}{n}", f"{MARK}{n}", False) for n in (0, 1))
    return Audit(
        AuditAnalysis(
            [Trial("mode", MARK, NUMBER, before, after), Trial("size", 1, 2, problem=MARK)]
        )
    )


def bytecode():
    code = compile(f"name = '{MARK}'", "a.py", "exec")
    return Bytecode(BytecodeAnalysis(snapshot(code, code)))


def bucket_plan():
    calls = [
        Call("step", 0, 1, "memory", {f"batch['{MARK}']": (n, n + m), "y": (n,)}, {"name": name})
        for n in (2, 3, 9)
        for m in (1, 50)
        for name in (f"'{MARK}'", str(NUMBER))
    ]
    compiles = [
        Compile(f"0/{n}", guards=f"+- EQUALS_MATCH: L['args'][0]['{MARK}'] == '{MARK}{n}'")
        for n in (0, 1)
    ]
    calls[0].compiles, calls[2].compiles = ("0/0",), ("0/1",)
    return wm.buckets(Recording(RecordingAnalysis(Trace(compiles, calls))), 12)


def inductor_entries(root, variant=0):
    """The marker is in the folder's path, a source line, the graph and a setting."""
    (entry,) = (folder := inductor_cache(root / f"{MARK}{variant}")).glob("fxgraph/*/*/*")
    setting = f"{variant}] inductor_config[halide.gpu_target]: {MARK}-00{variant}"
    data = entry.read_bytes().replace(b"x + self.down", f"{MARK}{variant}".encode().ljust(13))
    data = data.replace(b"addmm", MARK.encode())
    data = data.replace(b"g] inductor_config[halide.gpu_target]: host-cuda", setting.encode())
    entry.unlink()
    (key := entry.parent.with_name("f" + "ab"[variant] * 51)).mkdir()
    (key / "entry").write_bytes(data)
    (key / "stray").write_text(MARK)
    return wm.load(folder)


def investigations(root):
    """Of every kind of file, in a folder with the marker in its name, and the same reopened."""
    folder(root := root / MARK, *map(marked_factors, range(2)))
    contents = {
        "first.log": log_text(0),
        "second.log": log_text(1),
        "requests.jsonl": "\n".join(map(json.dumps, requests())),
        "events.jsonl": as_lines([message(0, stored(1, tokens=[NUMBER, 1]))]).decode(),
        "metrics.txt": files.read_text(FILES["metrics"]).replace("smol", MARK),
        "notes.txt": MARK,
        "refused.jsonl": json.dumps({"messages": [{"role": MARK, "content": [{"type": MARK}]}]}),
    }
    for name, content in contents.items():
        (root / name).write_text(content)
    found = wm.investigate(root, tokenizer="words")
    return [found, wm.load(found.save(root / "saved.json"))]


MARKED = {
    "Audit": lambda _: [audit()],
    "BlockTree": lambda _: [replay().tree(), events().tree()],
    "Buckets": lambda _: [bucket_plan()],
    "Bytecode": lambda _: [bytecode()],
    "CacheFolder": lambda root: [folder(root, *map(marked_factors, range(3)))],
    "Capture": lambda _: [events()],
    "Comparison": lambda root: [
        *(wm.diff(make(0), make(1)) for make in (recording, sweep, replay, log)),
        wm.diff(*(wm.investigate(log_text(n)) for n in (0, 1))),
        wm.diff(*(folder(root / str(n), marked_factors(n)) for n in (0, 1))),
        wm.diff(*(inductor_entries(root, n) for n in (0, 1))),
    ],
    "Explanation": lambda _: [replay().explain(number) for number in (6, 9, 10)],
    "Explorer": lambda _: [recording().explore()],
    "Generation": lambda _: [generation()],
    "InductorCache": lambda root: [inductor_entries(root)],
    "Investigation": investigations,
    "Metrics": lambda _: [metrics()],
    "MetricsChange": lambda _: [wm.diff(metrics(), metrics())],
    "Recording": lambda _: [recording()],
    "Replay": lambda _: [replay()],
    "StartupLog": lambda _: [log()],
    "Sweep": lambda _: [sweep()],
}
# A listener's report is its capture's. A start needs torch: see test_start.py.
COVERED_ELSEWHERE = {"Listener", "Start"}


def marks_in(page):
    return {
        mark
        for mark in (MARK, str(NUMBER), f"{NUMBER:,}")
        if mark in re.sub(r'src="[^"]*"', "", page)
    }


def test_every_kind_of_result_is_marked():
    sources = "".join(path.read_text() for path in (ROOT / "toolkit").rglob("*.py"))
    bases = dict(re.findall(r"^class (\w+)\((\w+)", sources, re.M))
    results = {"Result"}
    while more := {name for name, base in bases.items() if base in results} - results:
        results |= more
    assert results - {"Result"} == {*MARKED, *COVERED_ELSEWHERE}


@pytest.mark.parametrize("kind", MARKED)
def test_a_redacted_report_holds_none_of_the_inputs_text(kind, tmp_path):
    for result in MARKED[kind](tmp_path):
        assert type(result).__name__ == kind
        assert marks_in(result.to_html(tmp_path / "whole.html").read_text())
        redacted = result.to_html(tmp_path / "redacted.html", redact=True).read_text()
        assert marks_in(redacted) == set()
        assert "This report is redacted" in redacted


@pytest.mark.parametrize("fault", ["added tool", "recalled notes", "shuffled keys"])
def test_a_finding_that_names_what_changed_is_redacted_too(fault, tmp_path):
    replay, names = logs.replayed(0, [fault]), re.compile(r"tool_4|Recalled|field_\d")
    assert names.search(replay.to_html(tmp_path / "whole.html").read_text())
    assert not names.search(replay.to_html(tmp_path / "redacted.html", redact=True).read_text())


def test_a_redacted_report_keeps_names_shapes_and_each_blocks_counts(tmp_path):
    page = recording().to_html(tmp_path / "r.html", redact=True).read_text()
    assert "The shape of batch[redacted] took 13 values ((4,), (8,)" in page
    page = replay().to_html(tmp_path / "r.html", redact=True).read_text()
    assert "tools[0].function.parameters.[redacted]" in page
    facts = json.loads(re.search('"application/json">([^<]*)', page)[1])["facts"]["0:0"]
    assert (facts["stored by"], facts["tokens"], facts["text"]) == ("0", "0 to 15", "[redacted]")


def test_a_new_view_is_safe_without_knowing_of_redaction():
    def sections():
        return [Code(MARK), Table(["why"], [[fill("It said {}.", Sensitive(MARK))]])]

    code, table = sanitized(Report("title", "", sections=sections), redact=True).sections()
    assert (code.text, table.rows) == ("[redacted]", [["It said [redacted]."]])
    with pytest.raises(TypeError, match="would make it public"):
        f"{Sensitive(MARK)}"


SECRETS = [
    ("VLLM_PLUGIN_TOKEN", "s3cret{n}"),
    ("extra", {"remote": {"token": "s3cret{n}"}}),
    ("extra", '{"apiKey": "s3cret{n}"}'),
    ("extra", [["aws_secret_access_key", "s3cret{n}"], ["region", "eu"]]),
    ("extra", ["--port", "1", "--api-key", "s3cret{n}"]),
    ("headers", {"Authorization": "Bearer s3cret{n}"}),
    ("headers", "Authorization: Bearer s3cret{n}"),
    ("mirrors", ["https://a.example/x", "redis://user:s3cret{n}@b.example/0"]),
    ("weights", "https://a.example/m?X-Amz-Signature=s3cret{n}&X-Amz-Expires=60"),
    ("weights", "https://a.example/" + "long/" * 9 + "m?sv=1&sig=s3cret{n}" + "x" * 80),
    ("OPENAI_KEY", "s3cret{n}"),
    ("REDIS_PASS", "s3cret{n}"),
    ("env", [{"name": "HF_TOKEN", "value": "s3cret{n}"}]),
    ("extra", ["--api-key", "first-one", "s3cret{n}", "--port", "1"]),
    ("headers", "Authorization: ApiKey s3cret{n}"),
    ("headers", "Cookie: a=1; sid=s3cret{n}"),
    ("pem", "-----BEGIN PRIVATE KEY----- s3cret{n} -----END PRIVATE KEY-----"),
    ("mirror", "https://user:a/b#s3cret{n}@b.example/0"),
    ("database", "password=mypassword(s3cret{n}"),
    ("database", "host=db password=s3cret{n}"),
    ("note", "hf_s3cret{n}abcdefghijklmnopqrstuvwxyz"),
]


@pytest.mark.parametrize(("name", "value"), SECRETS, ids=range(len(SECRETS)))
def test_a_credential_is_in_no_output_and_its_change_still_shows(name, value, tmp_path):
    settings = [json.loads(json.dumps({name: value}).replace("{n}", str(n))) for n in (0, 1)]
    logs = [
        COLD.replace("non-default args: {", f"non-default args: {repr(one)[:-1]}, ")
        for one in settings
    ]
    root = folder(tmp_path / "root", *({"env": one} for one in settings))
    logs_compared = wm.diff(*logs)
    assert name in root.findings[0].subject
    assert name in logs_compared.table.setting[0]
    outputs = [
        root.factors.to_json(),
        logs_compared.table.to_json(),
        repr(wm.load(logs[0]).settings),
    ]
    for result in (root, logs_compared):
        path = result.save(tmp_path / "saved.json")
        assert wm.load(path).findings == result.findings
        outputs += [
            repr(result),
            as_json(result),
            markup(as_widget(result)),
            path.read_text(),
        ]
        outputs += [repr(vars(found)) for found in result.findings]
    assert [output for output in outputs if "s3cret" in output] == []


def test_a_model_that_is_named_by_a_url_shows_no_password(tmp_path):
    rows = [chat(text(0, 40), "hi", lora_name="https://u:s3cret@a.example/x")] * 2
    assert "s3cret" not in replayed(rows).to_html(tmp_path / "r.html", redact=True).read_text()


def test_a_credential_passed_to_a_compiled_function_or_in_a_prompt_is_hidden(tmp_path):
    run = wm.load("Recompiling function f in a.py:1\n    - 0/0: L['api_key'] == 's3cret'\n")
    prompts = replayed(
        chat(f"At 09:0{n} use Bearer s3cret9. {text(0, 40)}", "hi") for n in range(3)
    )
    for result in (run, prompts):
        assert "s3cret" not in repr(result) + as_json(result)
    assert "s3cret" not in run.to_html(tmp_path / "run.html").read_text()


@pytest.mark.parametrize(
    "harmless",
    [
        {"max_num_batched_tokens": 8192, "tokenizer": "a/b", "eos_token": "</s>", "token": 5},
        {"use_auth_token": True, "hf_token": None, "pad_token_id": 1234567, "key": "0123456789"},
        {"think_token": "<think>", "PWD": "/srv/app", "token": "cat", "custom_post_pass": "fuse"},
        'def forward(self, L_token_: "f32[4]", token: torch.Tensor): g(cur_token=self.embed)',
        "git+ssh://git@a.example/b and https://a.example:8000/x?sort_key=name, in Basic HTML",
        "It diverged at token 8, and the next token: the one after.",
        "Basic usage: model(token=token), or a bearer of news at https://a.example/a@b?q=1",
    ],
)
def test_what_only_looks_like_a_credential_is_kept(harmless):
    assert credentials.hidden(harmless) == harmless


@pytest.mark.parametrize(
    "name", ["\x1b]0;title\x07\x1b[2J", "\x9b2J\u202e", "half \ud83d"], ids=range(3)
)
def test_names_cannot_drive_a_terminal_or_fail_to_encode(name, tmp_path):
    rows = [
        chat(text(0, 40), name, id=f"{name}{n}", lora_name=f"{name}{n}", cache_salt=name)
        for n in (0, 1)
    ]
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    compiled = Compile("0/0", function=name, graph="x", phases={"dynamo": 1})
    for result in (
        replayed(rows),
        wm.replay(path, 16, tokenizer="words"),
        Recording(RecordingAnalysis(Trace([compiled]))),
    ):
        printed = "".join([repr(result), as_json(result), *map(repr, result.findings)])
        assert printed.replace("\n", "").isprintable()
        assert result.to_html(tmp_path / "report.html").read_text()
        assert wm.load(result.save(tmp_path / "saved.json")).findings
    with pytest.raises(wm.WhymissError) as refused:
        wm.replay([{name: 1}])
    assert str(refused.value).isprintable()


def test_a_reopened_replays_notes_read_the_same_and_are_redacted_the_same(tmp_path):
    (log := tmp_path / "log.csv").write_text(f"prompt,{MARK}\nhello there,1\nhello again,2\n")
    replay = wm.replay(log)
    reopened = wm.load(replay.save(tmp_path / "saved.json"))
    assert reopened.notes == replay.notes and MARK in " ".join(replay.notes)
    assert MARK not in reopened.to_html(tmp_path / "report.html", redact=True).read_text()
