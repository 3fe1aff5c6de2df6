"""Say in words which fix to take, or that none helps."""

import textwrap

from whymiss import prose, sensitive
from whymiss.compiles.trials import starts
from whymiss.compiles.trials.model import FixTrial, Trials
from whymiss.sensitive import Sensitive, fill

HEADER = ("fix", "graphs", "eager calls", "time", "same values", "helps", "error")
SIDE_EFFECTS = "Each trial runs the work again in a private process, so its side effects repeat."

_WIDTH = 100
_ANSWERS = {True: "yes", False: "no", None: "–"}


def summary(trials: Trials) -> str:
    return sensitive.joined(" ", filter(None, [_about_fixes(trials), starts.summary(trials)]))


def pastes(trials: Trials) -> list[tuple[str, str]]:
    """Return each piece of code to paste, after a sentence that says where it goes."""
    found = [(f"To {way.way}:", way.paste) for way in starts.best(trials)]
    if best := trials.best:
        # Without the reset, a process that has met the limit or skipped a frame goes on doing so.
        found.insert(
            0, ("Paste this before the first call:", f"torch.compiler.reset()\n{best.line}")
        )
    return found


def _about_fixes(trials: Trials) -> str:
    stopped = ""
    if trials.unfinished:
        runs = prose.count(len(trials.rows), "run")
        stopped = f"The trials were {trials.unfinished} after {runs}. "
    if not trials.rows:
        return stopped.rstrip()
    baseline, tried = trials.rows[0], trials.rows[1:]
    if best := trials.best:
        return stopped + _gain(best, baseline)
    if stopped:
        return stopped + "Nothing had helped by then."
    if baseline.error:
        others = ", and no fix mends it" if tried else ", so no fix was tried"
        return fill("The work fails in a worker as it is{}: {}.", others, Sensitive(baseline.error))
    if not baseline.graphs and not baseline.eager_calls:
        return "There is nothing to fix: run again, the work compiled no graph."
    if not tried and baseline.score == FixTrial("", graphs=1).score:
        return "There is nothing to fix: the work needs 1 graph, and no call runs eagerly."
    why = _none_improved(tried) if tried else "no setting of torch's applies to its findings"
    return (
        f"Nothing helps: the work needs {_figures(baseline)}, and {why}. "
        "Look to the findings and the explorer for a change to the code or its inputs."
    )


def remarks(trials: Trials) -> list[str]:
    return [*trials.notes, *starts.remarks(trials), SIDE_EFFECTS]


def cells(trials: Trials) -> list[list[str]]:
    """Return a row of text for each trial, under `HEADER`."""
    baseline = trials.rows[0]
    return [
        [
            sensitive.expression(row.fix),
            "–" if row.graphs is None else f"{row.graphs:,}",
            "–" if row.eager_calls is None else f"{row.eager_calls:,}",
            "–" if row.seconds is None else prose.seconds(row.seconds),
            _ANSWERS[row.agrees],
            _ANSWERS[None if row is baseline else row.improves_on(baseline)],
            Sensitive(row.error) if row.error else "",
        ]
        for row in trials.rows
    ]


def as_text(trials: Trials) -> str:
    """Format the table, the line to paste and the remarks for a terminal, unredacted."""
    paragraphs = [
        _aligned([list(HEADER), *cells(trials)]) if trials.rows else "",
        *after_the_table(trials),
        wrapped(" ".join(remarks(trials))),
    ]
    return "\n\n".join(filter(None, paragraphs))


def after_the_table(trials: Trials) -> list[str]:
    """Format the ways to start and the code to paste, as paragraphs."""
    ways = [_aligned([list(starts.HEADER), *starts.cells(trials)])] if trials.starts else []
    return ways + [f"{where}\n{textwrap.indent(code, '    ')}" for where, code in pastes(trials)]


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def wrapped(text: str) -> str:
    return textwrap.fill(str(text), _WIDTH, break_long_words=False, break_on_hyphens=False)


def _gain(best: FixTrial, baseline: FixTrial) -> str:
    was = "a failure" if baseline.error else _figures(baseline)
    values = {
        True: "The returned values agree.",
        False: "The returned values change, as they should: it mends a wrong hit.",
        None: "Whether the values agree is unknown.",
    }
    return fill(
        "Best fix: {}. It gave {}, in place of {}. {}",
        sensitive.expression(best.fix),
        _figures(best),
        was,
        values[best.agrees],
    )


def _none_improved(tried: list[FixTrial]) -> str:
    intact = " with its values intact" if any(row.agrees is False for row in tried) else ""
    if len(tried) == 1:
        return f"the one fix tried did no better{intact}"
    return f"none of the {len(tried)} fixes tried did better{intact}"


def _figures(trial: FixTrial) -> str:
    troubles = {
        "eager call": trial.eager_calls,
        # Where whole calls ran eagerly, the frames behind them say nothing more.
        "uncompiled frame": 0 if trial.eager_calls else trial.frames_given_up,
        "wrong hit": trial.wrong_hits,
        "uncached graph": trial.bypasses,
    }
    counted = (prose.count(number, noun) for noun, number in troubles.items() if number)
    return prose.listing([prose.count(trial.graphs or 0, "graph"), *counted])
