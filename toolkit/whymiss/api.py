"""The public functions that need no torch. Paths become analyses here, and analyses results."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, cast

from whymiss import files, formats, loading, prose, provenance
from whymiss.analysis import Analysis, compare
from whymiss.compiles.results import Buckets, InductorCache, Recording, Sweep
from whymiss.deployments.results import Capture, Listener, Metrics, MetricsChange, StartupLog
from whymiss.errors import WhymissError, check_choice
from whymiss.investigation.results import Investigation
from whymiss.keys.results import Audit, CacheFolder
from whymiss.prefix.options import ReplayOptions
from whymiss.prefix.results import Generation, Replay
from whymiss.results import AnyResult, Comparison, Result, analysis_of

if TYPE_CHECKING:
    from whymiss.prefix.cache.rules import Rules

_RESULTS: dict[str, Callable[[Any], AnyResult]] = {
    "audit": Audit,
    "buckets": Buckets,
    "cache_folder": CacheFolder,
    "capture": Capture,
    "comparison": Comparison,
    "generation": Generation,
    "inductor_cache": InductorCache,
    "investigation": Investigation,
    "metrics": Metrics,
    "metrics_change": MetricsChange,
    "recording": Recording,
    "replay": Replay,
    "startup_log": StartupLog,
    "sweep": Sweep,
}
"""The public class for each `Analysis.kind`."""


@provenance.tracked
def load(path: files.Readable) -> AnyResult:
    """Open a trace, a log, a cache folder, an event capture or a saved result.

    `path` may also be a pipe, "-" for standard input, or pasted text.
    """
    if not isinstance(path, str | os.PathLike | files.Source) or path == "":
        raise WhymissError(f"load takes a path, not {prose.shorten(repr(path), 40)}.")
    kinds = formats.SAVED_KINDS | {"investigation": _saved_investigation}
    return _result_of(loading.read(path, kinds))


@provenance.tracked
def diff(before: files.PathLike | AnyResult, after: files.PathLike | AnyResult) -> Comparison:
    """Say why `after` missed what `before` had cached. Each is a path or a result."""
    if all(not isinstance(side, Result) and str(side) == "-" for side in (before, after)):
        raise WhymissError("Only one side of a diff can be standard input.")
    old, new = (side if isinstance(side, Result) else load(side) for side in (before, after))
    return cast("Comparison", _result_of(compare(analysis_of(old), analysis_of(new))))


@provenance.tracked
def replay(
    path_or_rows: object,
    block_size: int | None = None,
    num_blocks: int | None = None,
    rules: "str | Rules | None" = None,
    tokenizer: object = None,
    chat_template: files.PathLike | None = None,
    replicas: int = 1,
    routing: str = "round_robin",
    *,
    adapters: Mapping[str, files.PathLike] | None = None,
    base_model: str | None = None,
    skip_bad_lines: bool | None = None,
    progress: bool = False,
    fields: Mapping[str, str] | None = None,
    order: str = "time",
    server: object = None,
) -> Replay:
    """Serve a request log from vLLM's prefix cache, and charge each missed token to a cause.

    Args:
        path_or_rows: A file, "-", pasted text, a list of files, a DataFrame or a list of dicts.
        block_size: Tokens in a block. By default the file's own, or else the release's.
        num_blocks: Blocks in each replica's pool, counting vLLM's null block. None is unbounded.
        rules: "vllm-0.35", "vllm-0.20", "vllm-0.11" or a `Rules`. By default the release that
            a server's own log names, or else the latest.
        tokenizer: A Hugging Face name, folder or object, or the built-in "words" or "bytes".
        chat_template: A path or the template's text. By default the tokenizer's.
        replicas: How many servers share the traffic.
        routing: What is dealt to them in turn: "round_robin", "conversation" or "adapter". Or
            "prefix", which follows the longest known prefix while the load allows.
        adapters: The LoRA adapters that the server started with, from name to path.
        base_model: The `model` that is not an adapter.
        skip_bad_lines: By default a line that cannot be read is left out, with a warning,
            unless most are such. True always goes on, and False stops at the first.
        progress: Show a bar while a long file is read.
        fields: Where each row holds a thing, as in {"replica": "upstream.pod"}.
        order: "time" serves requests by their times, and "file" as they are listed.
        server: A `Server`, for sliding windows, recurrent state and requests that overlap. Or
            vLLM's start-up log or metrics page, as a path or a result. A list joins several, and
            a `Server` or a dict of its arguments in that list outranks what they say.
    """
    options: dict[str, Any] = dict(locals())
    return replay_with(options.pop("path_or_rows"), ReplayOptions(**options))


@provenance.tracked
def replay_with(requests: object, options: ReplayOptions) -> Replay:
    """Replay with the options that a command or a form has made."""
    return Replay(loading.replay(requests, options))


def investigate(
    paths: files.PathLike | Iterable[files.PathLike], *more: files.PathLike, **options: Any
) -> Investigation:
    """Read all the evidence in some folders, archives and files, and join it into one report.

    Args:
        paths: A folder, a tar or zip archive, a file, or a list of those.
        more: Further paths.
        options: For any request logs, the options of `replay`, such as `tokenizer`.
    """
    is_several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes | Mapping)
    given: list[Any] = [*(paths if is_several else [paths]), *more]  # type: ignore[misc]
    for path in given or [given]:
        if not isinstance(path, str | os.PathLike) or path == "":
            what = f"a {analysis_of(path).noun}" if isinstance(path, Result) else repr(path)
            takes = "investigate takes a folder, an archive or paths"
            raise WhymissError(f"{takes}, not {prose.shorten(what, 40)}.")
    for name in options:
        check_choice("An option of investigate", name, [one.name for one in fields(ReplayOptions)])
    stated = {name: value for name, value in options.items() if value is not None}
    return investigate_with(given, ReplayOptions(**stated))


@provenance.tracked
def investigate_with(paths: Sequence[files.PathLike], options: ReplayOptions) -> Investigation:
    """Investigate with the options that a command or a form has made."""
    from whymiss.investigation import analysis

    return Investigation(analysis.investigate(paths, options))


@provenance.tracked
def buckets(sizes_or_recording: object, max_graphs: int = 8) -> Buckets:
    """Choose the sizes to pad to, so that at most `max_graphs` graphs waste the least padding.

    It takes sizes, shapes, a mapping of either to counts, a recording or a recording's path.

    A call's work is the product of its sizes that vary. Dimensions that move together count as one,
    and those that vary apart take a graph for each combination that occurs. The recompile limit is
    the recording's, or else 8. With very many distinct sizes, fewer graphs are planned.
    """
    from whymiss.compiles.buckets import analysis

    given = sizes_or_recording
    given = load(given) if isinstance(given, str | os.PathLike) else given
    given = analysis_of(given) if isinstance(given, Result) else given
    return Buckets(analysis.plan_buckets(given, max_graphs))


def listen(
    endpoint: str | Sequence[str],
    *,
    bind: bool | None = None,
    replay: str | Sequence[str] | None = None,
    topic: str = "",
) -> Listener:
    """Follow the KV events of a running vLLM until `stop()`.

    Give an endpoint for each data-parallel rank. By default this binds to one that has a `*`
    and connects to any other. `replay` names the replay sockets that fill gaps, in the same order.
    """
    from whymiss.deployments.events import listener

    return Listener(listener.listen(endpoint, bind, replay, topic))


def _result_of(analysis: Analysis) -> AnyResult:
    return _RESULTS[analysis.kind](analysis)


def _saved_investigation() -> formats.FromSaved:
    """Return the reader that the table of formats cannot hold, since it uses that table."""
    from whymiss.investigation.analysis import InvestigationAnalysis

    return InvestigationAnalysis.from_saved
