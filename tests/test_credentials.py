"""A credential is in nothing that is shown or saved, and masking it changes no count or cause."""

import base64
import json
import lzma
import random
import re

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import whymiss as wm
from tests.deployments.kv_events import as_lines, message, stored
from tests.prefix.test_credentials_in_prompts import block_texts
from tests.prefix.traffic import chat, replayed, text
from tests.rendering import as_json
from tests.samples import FILES, inductor_cache
from tests.test_privacy import COLD, folder
from whymiss import credentials, files
from whymiss.compiles.analysis import RecordingAnalysis
from whymiss.compiles.model import Call, Compile, Lookup, Trace
from whymiss.compiles.results import Recording, Sweep
from whymiss.compiles.sweeps.analysis import SweepAnalysis
from whymiss.compiles.sweeps.measurements import Gap, Measurement, Measurements
from whymiss.formats import SAVED_KINDS
from whymiss.keys.audit import AuditAnalysis, Traced, Trial
from whymiss.keys.results import Audit
from whymiss.prefix.analysis.generation import GenerationAnalysis, Output
from whymiss.prefix.results import Generation

# Nothing else here has these letters, so any three in a row come from a secret.
LETTERS = "QJKVqjkv"
LEAK = re.compile(rf"[{LETTERS}]{{3}}")
WHOLE_LEAK = re.compile(rf"[{LETTERS}]{{5}}7")
"""For results that hold hashes, in which three may meet by chance."""


def secret(seed):
    chance = random.Random(seed)
    return "7".join("".join(chance.choices(LETTERS, k=5)) for _ in range(4))


PLACES = {
    "flag": lambda value: {"args": ["run", "--api-key", value, "--port", "80"]},
    "second value": lambda value: {"args": ["--api-key", "none", value]},
    "variable": lambda value: {"env": [{"name": "DB_PASSWORD", "value": value}]},
    "value first": lambda value: {"env": [{"value": value, "name": "DB_PASSWORD"}]},
    "pair": lambda value: {"headers": [["x-api-key", value], ["accept", "json"]]},
    "list": lambda value: {"api_keys": ["none", value]},
    "object": lambda value: {"credentials": {"prod": {"id": value}}, "port": "80"},
    "two words": lambda value: {"api key": value},
    "after a newline": lambda value: {"note": f"use\nsk-{value}"},
}
SPELLINGS = {
    "json": json.dumps,
    "compact": lambda value: json.dumps(value, separators=(",", ":")),
    "indented": lambda value: json.dumps(value, indent=2),
    "python": repr,
    "json in json": lambda value: json.dumps({"arguments": json.dumps(value, indent=1)}),
    "cut short": lambda value: json.dumps(value).rstrip("}"),
}
HOLDERS = st.tuples(st.sampled_from(list(PLACES)), st.sampled_from(list(SPELLINGS)))


def holding(value, place="flag", spelling="json"):
    return SPELLINGS[spelling](PLACES[place](value))


@pytest.mark.parametrize("place", PLACES)
@given(st.sampled_from(list(SPELLINGS)), *[st.text("ab {}[],:é中\n", max_size=20)] * 2)
@settings(max_examples=25)
def test_json_inside_any_text_loses_its_credential_and_nothing_else(place, spelling, before, after):
    def prompt(value):
        return f"{before} {holding(value, place, spelling)}\n{after}"

    assert credentials.hidden(prompt(secret(0))) == prompt("(hidden)").replace("sk-(", "(")


ASSIGNMENTS = [
    *("api_key = {}", "api_key\t=\t{}", "API_KEY ={}", "password:\t{}", "apiKey := {}"),
    *('api_key: str = "{}"', "api_key: str | None = '{}'", "api_key: Optional[str] = {}"),
    *('apiKey := "{}"', 'var apiKey string = "{}"', "'api_key' => '{}'", 'token: str="{}"'),
    *("My API key: {}", "**API key:** `{}`", "**Secret key**: {}", "the API key is {}"),
]


@pytest.mark.parametrize("form", ASSIGNMENTS)
@pytest.mark.parametrize("spell", [str, json.dumps])
def test_a_named_credential_is_hidden_in_any_languages_assignment(form, spell):
    assert credentials.hidden(spell(form.format(secret(0)))) == spell(form.format("(hidden)"))


@pytest.mark.parametrize("prefix", ["sk_live_", "gsk_", "glpat-", "xai-", "nvapi-", "ya29."])
def test_a_well_known_key_is_hidden_with_no_name_and_after_saving(prefix, tmp_path):
    replay = replayed([{"prompt": f"use {prefix}{secret(0)} now"}], tokenizer="bytes")
    for one in (replay, wm.load(replay.save(tmp_path / "saved.json"))):
        assert "".join(one.explain(one.requests.id[0]).spans.text) == "use (hidden) now"


@pytest.mark.parametrize(
    "code",
    [
        *('api_key = os.environ["KEY"]', "password = input()", "token = arg0_1", "token = word"),
        *("api_key: str = None", "api_key = settings.api_key", "def f(token: Tensor, n = 123456)"),
        *("xai-grok-2-vision-latest", "the sort key: name_2026", "The password is required."),
    ],
)
def test_code_that_only_handles_a_credential_is_kept(code):
    assert credentials.hidden(code) == code


def test_a_key_that_names_requests_is_masked_and_still_tells_them_apart(tmp_path):
    keys = [f"sk-{secret(n // 2)}" for n in range(4)]
    rows = [
        chat(f"At 09:0{n} {text(0, 60)}", "hi", id=keys[n], session_id=keys[n]) for n in range(4)
    ]
    replay = replayed(rows)
    outputs = [*shown(replay, tmp_path), unpacked(replay.save(tmp_path / "saved.json"))]
    assert leaks(outputs, WHOLE_LEAK) == []
    assert [name.partition("#")[2] for name in replay.requests.id] == ["", "2", "", "2"]


def test_a_schema_that_asks_for_a_password_holds_none():
    field = {"type": "string", "description": "The user's own", "minLength": 8}
    schema = {"properties": {"password": field}, "required": ["password", "username"]}
    assert credentials.hidden(json.dumps(schema)) == json.dumps(schema)
    assert credentials.hidden(schema["properties"]) == schema["properties"]


def unpacked(path):
    """All the text in a saved file, with what is compressed or in base64 opened."""
    whole = files.read_text(path)
    parts = [re.sub(r'"(tables|tokens|payload)":"[^"]*"', "", whole)]
    for name, data in re.findall(r'"(tables|payload)":"([^"]*)"', whole):
        opened = base64.b64decode(data)
        parts.append((lzma.decompress(opened) if name == "tables" else opened).decode("latin-1"))
    return "\n".join(parts)


def shown(result, folder):
    """Every way to look at a result."""
    page = result.to_html(folder / "report.html").read_text()
    members = [getattr(result, name) for name in dir(result) if not name.startswith("_")]
    tables = [one.to_csv() for one in members if isinstance(one, pd.DataFrame)]
    own = re.sub(r'src="[^"]*"|<script.*?</script>|<style.*?</style>', "", page, flags=re.S)
    findings = [repr(vars(found)) for found in result.findings]
    return [repr(result), as_json(result), own, *tables, *findings]


def leaks(texts, leak=LEAK):
    return [
        text[max(at.start() - 60, 0) : at.end() + 20] for text in texts if (at := leak.search(text))
    ]


def tool_call(value):
    function = {"name": "run", "arguments": json.dumps(PLACES["flag"](value))}
    return {"role": "assistant", "tool_calls": [{"id": "c", "function": function}]}


TRAFFIC = {
    "system": lambda n, said, _: chat(f"{text(0, 40)} {said} {text(1, 60)}", f"hi {n}"),
    "after a clock": lambda n, said, _: chat(
        f"At 09:0{n} {text(0, 40)} {said} {text(1, 40)}", "hi"
    ),
    "own line": lambda n, said, _: chat(f"{text(0, 40)}\n{said}\n{text(1, 60)}", "hi"),
    "completion": lambda n, said, _: {"prompt": f"{text(0, 30)} {said} {text(1, 60)}"},
    "echoed": lambda n, said, value: chat(text(0, 40), said if n else "hi", reply=f"{value} works"),
    "tool call": lambda n, _, value: chat(text(0, 40), "go", tool_call(value), text(1, 60)),
    "tool": lambda n, said, _: chat(
        text(0, 40), text(1, 60), tools=[{"function": {"name": "f", "description": said}}]
    ),
}
# The same one, unrelated ones, and ones that differ in the middle or in their length.
ROTATIONS = [
    lambda n: secret(0),
    secret,
    lambda n: f"{secret(0)}{n}{secret(1)}",
    lambda n: f"{secret(0)}{str(n) * (n + 1)}{secret(1)}",
]


@given(
    st.sampled_from(list(TRAFFIC)),
    HOLDERS,
    st.sampled_from(ROTATIONS),
    st.sampled_from(["words", "bytes"]),
)
@settings(max_examples=40)
def test_a_saved_replay_holds_no_credential_and_opens_the_same(
    tmp_path_factory, traffic, holder, rotation, tokenizer
):
    values = [rotation(0), rotation(0), rotation(1), rotation(2)]
    if holder[0] == "after a newline":
        holder = "flag", holder[1]
    rows = [TRAFFIC[traffic](n, holding(one, *holder), one) for n, one in enumerate(values)]
    replay = replayed(rows, tokenizer=tokenizer)
    reopened = wm.load(path := replay.save(tmp_path_factory.mktemp("saved") / "replay.json"))
    log = reopened._analysis.simulation.log
    prompts = [log.text(one, 0, len(one.ids())) for one in log.requests]
    assert leaks([unpacked(path), *prompts]) == []
    assert reopened.requests.equals(replay.requests)
    assert reopened.misses.equals(replay.misses)
    assert reopened.findings == replay.findings
    assert block_texts(reopened.tree()) == block_texts(replay.tree())
    explained = [repr(replay.explain(name)) for name in replay.requests.id]
    assert leaks([*block_texts(replay.tree()), *explained, as_json(replay)]) == []


@pytest.mark.parametrize("tokenizer", ["words", "bytes"])
def test_a_saved_replay_is_the_same_whatever_the_credential(tmp_path, tokenizer):
    def saved(key):
        rows = [chat(f"{text(0, 40)} password={key}&", f"hi {n}") for n in range(2)]
        replay = replayed(rows, tokenizer=tokenizer)
        return len(replay._analysis.simulation.log.requests[0].tokens), replay.save(
            tmp_path / key
        ).read_text()

    assert saved("7Q8J9K") == saved("3V4Q5R")


def test_the_servers_ids_are_not_saved_beside_a_prompt_that_holds_one(tmp_path):
    prompts = [f"{text(0, 20)} sk-{secret(n // 2)} {text(1, 30)}" for n in range(4)]
    rows = [
        {
            "request": {"messages": [{"role": "user", "content": prompt}]},
            "response": {"prompt_token_ids": list(prompt.encode()), "choices": []},
        }
        for prompt in prompts
    ]
    replay = wm.replay(rows)
    reopened = wm.load(replay.save(tmp_path / "saved.json"))
    assert replay._analysis.simulation.log.requests[0].ids().tolist() == list(prompts[0].encode())
    assert min(one.ids().min() for one in reopened._analysis.simulation.log.requests) > 255
    assert reopened.misses.equals(replay.misses)


def test_only_the_fixed_log_keeps_a_credential(tmp_path):
    replay = replayed([chat(holding(secret(0)), "hi")])
    replay.save(tmp_path / "saved.json")
    assert secret(0) in replay.save(tmp_path / "log.jsonl", as_log=True).read_text()


def url(n):
    return f"https://me:{secret(n)}@a.example/x"


def trace(n):
    values = [f"'{secret(n + at)}'" for at in (0, 9)]
    compiles = [
        Compile(
            f"0/{at}",
            function="step",
            start=at,
            phases={"dynamo": 1.0},
            lookups=[Lookup("fx", "miss", f"k{n}", (f"[h{n}] inductor_config[url]: {url(n)}",))],
            failed_guards=[f"0/0: L['args'][0] == {values[0]}"] * at,
            guards=f"+- EQUALS_MATCH: L['args'][0] == {value}",
            graph=f"def forward():\n    return {value}",
            code=[f"# {holding(secret(5))}"],
        )
        for at, value in enumerate(values)
    ]
    calls = [
        Call("step", at, 1, "compile", {"x": (4 + at,)}, {"api_key": value}, (f"0/{at}",))
        for at, value in enumerate(values)
    ]
    return Trace(compiles, calls, live=True)


def sweep(n):
    items = [
        Measurement(
            (1,),
            "cold",
            "cold",
            {"dynamo": 1},
            Recording(RecordingAnalysis(trace(n)))._analysis.trace,
        ),
        Measurement((1,), "disk", gap=Gap("compile failed", f"OSError: {url(n)}")),
    ]
    return Sweep(SweepAnalysis(Measurements("net", [(1,)], ["cold", "disk"], items=items)))


def requests(n):
    said = f"{text(0, 40)} {holding(secret(n))} {text(1, 40)}"
    return [
        chat(f"At 09:0{at} {said}", "hi", lora_name=url(n), lora_path=url(n)) for at in range(3)
    ]


def generation(n):
    simulation = replayed(requests(n), tokenizer="bytes")._analysis.simulation
    reply = list(f"It is {secret(n)}.".encode())
    return Generation(GenerationAnalysis(simulation, [Output(reply, reply, 0, 1, 1, 1)] * 3, []))


def log(n):
    setting = f"'model': '{url(n)}', 'extra': {PLACES['flag'](secret(n))}, "
    failure = f"ERROR 01-02 03:14:10 [core.py:1] RuntimeError: {holding(secret(n))}\n"
    return COLD.replace("non-default args: {", "non-default args: {" + setting) + failure


def events(n):
    return as_lines([message(0, stored(1, lora_name=url(n), extra_keys=[[url(n)]]))]).decode()


def metrics(n):
    return files.read_text(FILES["metrics"]).replace("smol", url(n))


def inductor(root, n):
    (entry,) = (cache := inductor_cache(root / str(n))).glob("fxgraph/*/*/*")
    line = b"inductor_config[halide.gpu_target]: host-cuda"
    setting = f"inductor_config[api_key]: {secret(n)}".encode()[: len(line)].ljust(len(line))
    entry.write_bytes(entry.read_bytes().replace(line, setting))
    return wm.load(cache)


def investigation(root, n):
    (root := root / str(n)).mkdir()
    (root / "server.log").write_text(log(n))
    (root / "requests.jsonl").write_text("\n".join(map(json.dumps, requests(n))))
    (root / "events.jsonl").write_text(events(n))
    (root / "metrics.txt").write_text(metrics(n))
    return wm.investigate(root, tokenizer="words")


def audit(n):
    before, after = (Traced("key", f"f('{secret(at)}')", f"{at}", False) for at in (n, 9))
    return Audit(AuditAnalysis([Trial("api_key", secret(n), secret(9), before, after)]))


PLANTED = {
    "audit": lambda _, n: audit(n),
    "buckets": lambda _, n: wm.buckets(Recording(RecordingAnalysis(trace(n)))),
    "cache_folder": lambda root, n: folder(root / str(n), {"env": PLACES["variable"](secret(n))}),
    "capture": lambda _, n: wm.load(events(n)),
    "generation": lambda _, n: generation(n),
    "inductor_cache": inductor,
    "investigation": investigation,
    "metrics": lambda _, n: wm.load(metrics(n)),
    "recording": lambda _, n: Recording(RecordingAnalysis(trace(n))),
    "replay": lambda _, n: replayed(requests(n)),
    "startup_log": lambda _, n: wm.load(log(n)),
    "sweep": lambda _, n: sweep(n),
}


def test_every_saved_kind_has_a_credential_test():
    assert set(PLANTED) == set({*SAVED_KINDS, "investigation"})


@pytest.mark.parametrize("kind", PLANTED)
def test_no_kind_of_result_shows_or_saves_a_credential(kind, tmp_path):
    results = [PLANTED[kind](tmp_path, 0)]
    if kind not in ("audit", "buckets"):
        results.append(wm.diff(results[0], PLANTED[kind](tmp_path, 1)))
    for result in results:
        path = result.save(tmp_path / "saved.json")
        assert "hidden" in unpacked(path) or kind in ("replay", "generation")
        assert leaks([unpacked(path), *shown(result, tmp_path)], WHOLE_LEAK) == []
        causes = [
            [(one.cause, one.cost) for one in each.findings] for each in (result, wm.load(path))
        ]
        assert causes[0] == causes[1]
