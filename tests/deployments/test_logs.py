import gzip
import json
import re

import pytest
from hypothesis import given

import whymiss as wm
from tests.mutation import mutations, read_with
from tests.paths import FIXTURES, SAMPLES
from whymiss.deployments.results import StartupLog
from whymiss.deployments.startup import reader
from whymiss.files import Source

RECORDED, MORE = SAMPLES / "vllm" / "logs", FIXTURES / "deployments" / "logs"
COLD = RECORDED / "cold.log"

ROOT = "/cache/torch_compile_cache"
AOT_PATH = f"{ROOT}/torch_aot_compile/{'ab' * 32}/rank_0_0/model"
FOLDER = f"Using cache directory: {ROOT}/0123456789/rank_0_0/backbone for vLLM's torch.compile"
DYNAMO = "Dynamo bytecode transform time: 5.00 s"
RANGE = "compile range (1, 8192)"
STORED = f"Cache the graph of {RANGE} for later use"
COMPILED = f"Compiling a graph for {RANGE} takes 20.00 s"
LOADED = f"Directly load the compiled graph(s) for {RANGE} from the cache, took 2.000 s"
AOT_HIT = f"Directly load AOT compilation from path {AOT_PATH}"
SAVED = f"saved AOT compiled function to {AOT_PATH}"
REBUILT = (
    "reconstructed serializable fn from standalone compile artifacts. num_artifacts=3 num_submods=7"
)
FAILED = f"Compiling model again due to a load failure from {AOT_PATH}, reason: "


def takes(seconds):
    return f"torch.compile takes {seconds:.2f} s in total"


def took(seconds):
    return f"torch.compile took {seconds:.2f} s in total"


GENERAL = "Compiling a graph for general shape takes {:.2f} s".format
OLD_FOLDER = FOLDER.replace("rank_0_0/backbone", "rank_0")
OLD_MISS = [
    OLD_FOLDER,
    DYNAMO,
    "Cache the graph of shape None for later use",
    GENERAL(20),
    takes(25),
]
MISS = [FOLDER, DYNAMO, STORED, COMPILED, SAVED, took(28)]
HIT = [REBUILT, AOT_HIT, took(4)]

# The messages of each period, its verdict, and the seconds that compiling took.
PERIODS = {
    "0.6 miss": ([DYNAMO, GENERAL(20), "graph compilation takes 25.00 s in total"], "miss", 25),
    "0.6 miss, renamed total": ([DYNAMO, GENERAL(20), takes(25)], "miss", 25),
    "0.7 miss": (OLD_MISS, "miss", 25),
    "0.7 hit that also says Compiling": (
        [
            OLD_FOLDER,
            DYNAMO,
            "Directly lookup the graph for shape None from the cache",
            GENERAL(0.34),
            takes(5.35),
        ],
        "hit",
        5.34,
    ),
    "0.7 with neither line": (
        [OLD_FOLDER, DYNAMO, GENERAL(0.34), takes(5.34)],
        "cannot tell",
        5.34,
    ),
    "0.8 hit": (
        [
            OLD_FOLDER,
            DYNAMO,
            "Directly load the compiled graph for shape None from the cache",
            takes(5),
        ],
        "hit",
        5,
    ),
    "0.9 hit whose total leaves out loading": (
        [OLD_FOLDER, DYNAMO, LOADED.replace(RANGE, "shape None"), takes(5)],
        "hit",
        7,
    ),
    "0.10 miss": (
        [
            FOLDER,
            DYNAMO,
            "Cache the graph for dynamic shape for later use",
            COMPILED.replace(RANGE, "dynamic shape"),
            takes(25),
        ],
        "miss",
        25,
    ),
    "0.10 hit": ([FOLDER, DYNAMO, LOADED.replace(RANGE, "dynamic shape"), takes(7)], "hit", 7),
    "0.13 miss": ([FOLDER, DYNAMO, STORED, COMPILED, takes(25)], "miss", 25),
    "0.13 AOT hit with a Dynamo line": ([FOLDER, DYNAMO, LOADED, takes(7), AOT_HIT], "hit", 7),
    "0.13 one range of two is new": (
        [FOLDER, DYNAMO, LOADED, COMPILED.replace("1, 8192", "4, 4"), takes(27)],
        "miss",
        27,
    ),
    "2026-03 miss whose total exceeds its parts": (MISS, "miss", 28),
    "2026-03 miss, saved last": ([FOLDER, DYNAMO, STORED, COMPILED, took(28), SAVED], "miss", 28),
    "2026-03 hit": ([FOLDER, DYNAMO, LOADED, AOT_HIT, took(8)], "hit", 8),
    "2026-03 graphs hit, AOT missed": ([FOLDER, DYNAMO, LOADED, SAVED, took(8)], "miss", 8),
    "0.27 hit": (HIT, "hit", 4),
    "0.27 hit, total first": ([REBUILT, took(4), AOT_HIT], "hit", 4),
    "0.27 failure after reconstructing": (
        [REBUILT, FAILED + "Bad kernel", *MISS],
        "load failure",
        28,
    ),
    "0.27 empty artifact": ([re.sub(r"=\d", "=0", REBUILT), AOT_HIT, took(1)], "load failure", 1),
    "0.35 miss": ([f"[backbone] {line}" for line in ["Starting torch.compile", *MISS]], "miss", 28),
    "0.35 cut short": (["[backbone] Starting torch.compile", DYNAMO, COMPILED], "cannot tell", 25),
    "disabled": (
        ["vLLM's torch.compile cache is disabled.", DYNAMO, COMPILED, takes(25)],
        "disabled",
        25,
    ),
}


def plain(message, second=0, process="EngineCore pid=7"):
    return f"({process}) INFO 03-01 10:{second // 60:02}:{second % 60:02} [backends.py:9] {message}"


PREFIXES = {
    "plain": plain,
    "none": lambda message, _: message,
    "early 2025": lambda message, at: f"INFO 02-18 04:51:{at:02} backends.py:577] {message}",
    "compose": lambda *line: f"vllm-1  | {plain(*line)}",
    "kubectl": lambda *line: f"[pod/llm-7d9f/vllm] 2026-03-01T18:00:00.123456789Z {plain(*line)}",
    "containerd": lambda *line: f"2026-03-01T18:00:00.1Z stdout F {plain(*line)}",
    "docker json": lambda *line: json.dumps({"log": plain(*line) + "\n", "stream": "stdout"}),
    "doubled": lambda *line: f"(EngineCore_DP0 pid=3) {plain(*line)}",
    "ray": lambda message, at: (
        "\x1b[36m"
        + plain(message, at, "RayWorkerWrapper pid=%d, ip=10.0.0.2" % (at % 3))  # noqa: UP031
        + "\x1b[32m [repeated 23x across cluster]\x1b[0m"
    ),
    "colours": lambda *line: re.sub(r"(\(Eng.*?\)|INFO)", "\x1b[1;36m\\1\x1b[0;0m", plain(*line)),
    "lost escapes": lambda *line: re.sub(r"(\(Eng.*?\))", r"[1;36m\1[0;0m", plain(*line)),
    "progress bar": lambda *line: f"Loading:  50%|#####     | 1/2 [00:01<00:01]{plain(*line)}",
    "bold": lambda message, at: plain(f"**{message}**", at),
    "wrapped": lambda *line: re.sub(r" (graph|transform|AOT|in) ", r"\n\1 ", plain(*line)),
    "custom": lambda message, at: f"2026-03-01 10:00:{at:02},120 | INFO | [vllm] {message}",
    "json formatter": lambda message, at: json.dumps(
        {"asctime": f"2026-03-01 10:00:{at:02}", "process": 7, "message": message}
    ),
}


@pytest.fixture
def load(tmp_path):
    def load(lines):
        path = tmp_path / "server.log"
        path.write_text("\n".join(lines) + "\n")
        return wm.load(path)

    return load


def timed(messages, process="EngineCore pid=7"):
    return [plain(message, at, process) for at, message in enumerate(messages)]


def causes(result):
    return [(finding.cause, finding.subject) for finding in result.findings]


@pytest.mark.parametrize("period", PERIODS)
def test_each_releases_messages_are_read_under_each_line_prefix(period, load):
    messages, verdict, seconds = PERIODS[period]
    for name, prefix in PREFIXES.items():
        log = load(prefix(message, at) for at, message in enumerate(messages))
        rows = log.verdicts[["part", "verdict", "seconds"]].values.tolist()
        assert rows == [["backbone", verdict, pytest.approx(seconds)]], name
        assert (log.findings == []) == (verdict == "hit"), name


@pytest.mark.parametrize(
    ("path", "verdict", "found"),
    [
        (COLD, "miss", ["first_compile"]),
        (RECORDED / "warm.log", "hit", []),
        (RECORDED / "env-changed.log", "miss", ["first_compile"]),
        (RECORDED / "config-changed.log", "miss", ["first_compile"]),
        (MORE / "ignored-changes.log", "hit", []),
        (MORE / "aot-off.log", "miss", ["first_compile"]),
        (MORE / "llama-cold.log.gz", "cannot tell", ["unknown"]),
        (MORE / "llama-warm.log.gz", "cannot tell", ["unknown"]),
    ],
)
def test_recorded_logs_give_their_verdicts(path, verdict, found):
    log = wm.load(path)
    assert log.verdicts["verdict"].tolist() == [verdict]
    assert [finding.cause for finding in log.findings] == found
    assert log.phases["seconds"].sum() == pytest.approx(log.seconds, abs=0.01)
    assert (log.version, log.block_size) == ("0.35.0", 16)


def test_a_log_gives_the_pool_and_the_hit_rate():
    log = wm.load(MORE / "llama-cold.log.gz")
    assert (log.block_size, log.num_blocks, log.hit_rate) == (16, 64, pytest.approx(0.478))


def test_a_block_size_that_is_not_logged_is_the_default_and_says_so(load):
    config = (
        "Initializing a V1 LLM engine (v{}) with config: model='m', dtype=torch.bfloat16".format
    )
    rates = "Prefix cache hit rate: 12.5%, External prefix cache hit rate: 99.0%"
    size = "GPU KV cache size: 613,024 tokens"
    log = load(timed([config("0.11.0"), size, rates]))
    assert (log.block_size, log.num_blocks, log.hit_rate) == (16, 38_314, 0.125)
    assert "default" in log.notes[-1]
    assert load(timed([config("0.27.0"), size])).num_blocks is None
    hybrid = load(timed([config("0.27.0"), "Setting attention block size to 528 tokens to", size]))
    assert (hybrid.block_size, hybrid.num_blocks, hybrid.notes) == (528, 1161, [])


def test_ranks_are_kept_apart_and_their_times_are_not_added(load):
    slower = [line.replace("20.00", "30.00").replace("28.00", "38.00") for line in MISS]
    ranks = [timed(MISS, "Worker_TP0 pid=1"), timed(slower, "Worker_TP1 pid=2")]
    log = load(line for lines in zip(*ranks, strict=True) for line in lines)
    assert log.verdicts["seconds"].tolist() == [28, 38]
    assert dict(log.phases.values)["inductor"] == 30
    assert [(finding.cost, len(finding.where)) for finding in log.findings] == [(38, 2)]


def test_ranks_with_no_prefix_are_not_added_either(load):
    log = load(line for line in OLD_MISS for _ in range(4))
    assert log.verdicts[["verdict", "seconds"]].values.tolist() == [["miss", 25]]


def test_rays_late_summaries_are_the_same_compile(load):
    repeated = [f"{line} [repeated 7x across cluster]" for line in MISS]
    log = load(timed(MISS, "RayWorkerWrapper pid=1") + timed(repeated, "RayWorkerWrapper pid=1"))
    rows = log.verdicts[["process", "verdict", "seconds"]].values.tolist()
    assert rows == [["every RayWorkerWrapper", "miss", 28]]


def test_rays_workers_stay_apart_when_it_merges_nothing(load):
    log = load(timed(MISS, "RayWorkerWrapper pid=1") + timed(HIT, "RayWorkerWrapper pid=2"))
    assert log.verdicts["verdict"].tolist() == ["miss", "hit"]


def test_a_rank_that_logs_no_total_still_has_two_parts(load):
    log = load(timed([REBUILT, AOT_HIT, STORED], "Worker_TP1 pid=2"))
    assert log.verdicts["verdict"].tolist() == ["hit", "miss"]


def test_two_prefixes_on_one_line_belong_to_two_lines(load):
    both = "(VllmWorker rank=0 pid=1) " + plain(LOADED, 0, "VllmWorker rank=1 pid=2")
    log = load([both, f"INFO 03-01 10:00:00 [backends.py:9] {STORED}"])
    verdicts = dict(log.verdicts[["process", "verdict"]].values)
    assert verdicts == {"VllmWorker rank=1 pid=2": "hit", "VllmWorker rank=0 pid=1": "miss"}


def test_a_miss_on_one_rank_is_blamed_on_absent_files(load):
    log = load(timed(HIT, "Worker_TP0 pid=1") + timed(MISS, "Worker_TP1 pid=2"))
    assert [(one.cause, one.where) for one in log.findings] == [("absent", ("Worker_TP1 pid=2",))]


@pytest.mark.parametrize(
    ("draft", "name"),
    [
        ([line.replace("backbone", "eagle_head") for line in MISS], "eagle_head"),
        ([f"[eagle_head] {line}" for line in MISS[1:]], "eagle_head"),
        ([DYNAMO, STORED, COMPILED, took(28)], "part 2"),
    ],
)
def test_a_draft_model_gets_its_own_verdict(draft, name, load):
    log = load(timed([REBUILT, f"[backbone] {AOT_HIT}", took(4), *draft]))
    rows = log.verdicts[["part", "verdict", "seconds"]].values.tolist()
    assert rows == [["backbone", "hit", 4], [name, "miss", 28]]


def test_a_cumulative_total_is_not_counted_twice(load):
    first = [FOLDER, DYNAMO, STORED, COMPILED, takes(25)]
    second = [FOLDER.replace("backbone", "eagle_head"), DYNAMO, STORED, COMPILED, takes(50)]
    assert load(timed(first + second)).verdicts["seconds"].tolist() == [25, 25]


def test_the_reason_for_a_failure_may_span_lines(load):
    warning = "(EngineCore pid=7) WARNING 03-01 10:00:00 [decorators.py:1] "
    reason = ["Kernel index 1 not found in id_to_kernel", "  at frame 2"]
    log = load([warning + FAILED, *(warning + line for line in reason), *timed(MISS)])
    assert causes(log) == [("load_failure", reason[0])]
    assert "at frame 2" in log.findings[0].evidence["reason"]


def test_an_artifact_that_was_never_saved(load):
    unable = f"unable to save AOT compiled function to {AOT_PATH}: [Errno 30] Read-only"
    log = load(timed([FOLDER, DYNAMO, COMPILED, unable, took(28)]))
    assert causes(log) == [("first_compile", "backbone"), ("absent", "0123456789")]


def test_a_hit_that_is_still_slow_shows_where_the_time_went(load):
    lines = {
        0: "vLLM API server version 0.8.4",
        40: "Model loading took 14.9 GiB and 10.0 seconds",
        48: "Dynamo bytecode transform time: 7.51 s",
        49: "Directly load the compiled graph for shape None from the cache",
        57: takes(7.51),
        74: "Graph capturing finished in 17 secs, took 0.5 GiB",
        75: "init engine (profile, create kv cache, warmup model) took 34.11 seconds",
        76: "Starting vLLM API server on http://0.0.0.0:8000",
        900: "Avg prompt throughput: 0.0 tokens/s",
    }
    log = load(plain(message, at) for at, message in lines.items())
    assert (log.verdict, log.findings, log.seconds) == ("hit", [], 76)
    spent = {"weights": 10, "dynamo": 7.51, "cuda_graphs": 17, "engine": 9.6, "unlogged": 31.89}
    assert dict(log.phases.values) == pytest.approx(spent)
    assert log.silences.values.tolist()[0] == [30, 1, 2]
    assert "does not spare Dynamo tracing" in " ".join(repr(log).split())


@pytest.mark.parametrize(("first", "last"), [("12-31", "01-01"), ("02-28", "03-01")])
def test_times_continue_past_midnight(first, last, load):
    lines = [
        f"INFO {first} 23:59:50 [a.py:1] {REBUILT}",
        f"INFO {last} 00:00:10 [a.py:1] {AOT_HIT}",
    ]
    assert load(lines).seconds == 20


def test_a_prompt_that_quotes_a_log_is_not_read(tmp_path):
    lines = timed([*HIT, f"Received request 1: prompt: '{STORED}'"])
    (path := tmp_path / "server.log").write_text("\n".join(lines))
    assert read_with(reader, path).verdict == "hit"
    assert reader.recognises(Source.from_bytes("log", path.read_bytes()))
    assert not reader.recognises(Source.from_bytes("log", lines[-1].encode()))


def test_eager_mode_is_no_miss(load):
    log = load(timed(["Initializing a V1 LLM engine (v0.11.0) with config: enforce_eager=True"]))
    assert (log.verdict, log.findings) == (None, [])
    assert "torch.compile was off" in repr(log)


def test_restarts_in_one_file_are_compared(load):
    names = ("cold", "warm", "config-changed")
    log = load((RECORDED / f"{name}.log").read_text() for name in names)
    assert log.verdicts[["start", "verdict"]].values.tolist() == [
        [1, "miss"],
        [2, "hit"],
        [3, "miss"],
    ]
    assert causes(log) == [("setting", "max_num_seqs"), ("first_compile", "backbone")]
    assert log.seconds == 63


@pytest.mark.parametrize(
    ("after", "found", "settings"),
    [
        (RECORDED / "warm.log", [], []),
        (RECORDED / "config-changed.log", [("setting", "max_num_seqs")], ["max_num_seqs"]),
        (RECORDED / "env-changed.log", [("unknown", "the cache key")], []),
        (MORE / "ignored-changes.log", [], ["num_gpu_blocks_override", "seed"]),
        (
            MORE / "aot-off.log",
            [("unknown", "the cache key")],
            ["compilation_config.debug_dump_path"],
        ),
        (COLD, [("absent", "094695587d")], []),
    ],
)
def test_diff_of_recorded_logs(after, found, settings):
    comparison = wm.diff(COLD, after)
    assert causes(comparison) == found
    assert comparison.table["setting"].tolist() == settings


def test_the_warm_llama_start_is_not_called_a_miss_even_beside_the_cold_one():
    (finding,) = wm.diff(MORE / "llama-cold.log.gz", MORE / "llama-warm.log.gz").findings
    assert finding.cause == "unknown"
    assert "52.1 s, then 2.3 s" in finding.summary


def start(key, version="0.20.0", args="", config="", debug=()):
    return timed(
        [
            f"non-default args: {{'model': 'm', {args}}}",
            f"Initializing a V1 LLM engine (v{version}) with config: model='m', {config}",
            *debug,
            *(line.replace("0123456789", key * 10) for line in MISS),
        ]
    )


def test_a_new_version_is_named_alone(load):
    before, after = load(start("a")), load(start("b", "0.21.0", config="new_default=3"))
    assert causes(wm.diff(before, after)) == [("version", "vLLM version")]


def test_a_setting_is_named_without_consequences_or_unrelated_changes(load):
    ranges = "compilation_config={{'compile_ranges_endpoints': [{}], 'mode': <Mode.X: 3>}}".format
    args = "'max_num_batched_tokens': {0}, 'port': {0}, 'api_key': ['sk-{0}']".format
    before, after = (
        load(start(key, args=args(n), config=ranges(n))) for key, n in [("a", 8192), ("b", 1024)]
    )
    comparison = wm.diff(before, after)
    assert [(f.subject, f.before, f.after) for f in comparison.findings] == [
        ("max_num_batched_tokens", 8192, 1024)
    ]
    assert "sk-" not in comparison.table.to_string() + str(after.settings)


def test_debug_logs_name_the_variable_or_else_the_group(load):
    def debug(env, code, host):
        hashes = f"torch.compile cache factors: env={env} cfg=1 comp=1 code={code} dir=/cache"
        return [hashes, f"Compile env factors (raw):\n{{'A': 1,\n 'SIDE_CHANNEL_HOST': '{host}'}}"]

    before = load(start("a", debug=debug(1, 1, "10.0.0.1")))
    (moved,) = wm.diff(before, load(start("b", debug=debug(2, 1, "10.0.0.2")))).findings
    assert (moved.subject, moved.after) == ("env.SIDE_CHANNEL_HOST", "10.0.0.2")
    edited = load(start("b", args="'unhashed': 1", debug=debug(1, 2, "10.0.0.1")))
    assert causes(wm.diff(before, edited)) == [("unknown", "code")]


def test_a_truncated_gzip_gives_the_lines_before_the_cut(tmp_path):
    path = tmp_path / "cut.log.gz"
    path.write_bytes(gzip.compress(COLD.read_bytes())[:-12])
    log = wm.load(path)
    assert log.verdict == "miss"
    assert "cut short" in log.notes[0]


def test_a_log_with_no_start_in_it_is_refused(load):
    with pytest.raises(wm.WhymissError, match=r"server\.log: has none of the lines"):
        load(timed(["Running: 0 reqs"]))


@given(mutations(COLD.read_bytes()))
def test_a_damaged_log_gives_a_result_or_an_error(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "mutated.log"
    path.write_bytes(data)
    try:
        log = StartupLog(read_with(reader, path))
    except wm.WhymissError:
        return
    assert repr(log)
    assert (log.phases["seconds"] >= 0).all()
    assert repr(wm.diff(COLD, log))


def test_a_log_that_was_exported_newest_first_is_refused():
    with pytest.raises(wm.WhymissError, match="newest lines first"):
        wm.load("\n".join(reversed(COLD.read_text().splitlines())))
