"""Say what each way to a faster start saved, and which to take."""

from collections.abc import Callable

from whymiss import prose
from whymiss.compiles.trials.model import StartTrial, Trials
from whymiss.sensitive import Sensitive

HEADER = (
    "way to start",
    "first start",
    "saved",
    "later starts",
    "saved",
    "once warm",
    "same values",
    "error",
)
_REMARK = (
    "Each start ran once, in a new process that kept only what its way keeps. Its time leaves out "
    "starting Python and importing torch."
)

_BUSY = "Other processes kept the machine busy, so run it again on a quiet one before you choose."
_LEAST_SAVING = 0.15
"""As a share of the start. Single runs differ by nearly this much."""
_ANSWERS = {True: "yes", False: "no", None: "–"}


def best(trials: Trials) -> list[StartTrial]:
    """Return the way that most shortens a first start, then any that beats it at later ones."""
    first = _fastest(trials, lambda one: None if one.keeps_files else one.first_seconds, None)
    later = _fastest(trials, lambda one: one.later_seconds, first)
    return [one for one in (first, later) if one]


def summary(trials: Trials) -> str:
    if not trials.starts:
        return ""
    plain, sentences = trials.starts[0], []
    for way in best(trials):
        sentence = (
            f"For a faster start, {way.way}: {_time(way.first_seconds)} at the first start and "
            f"{_time(way.later_seconds)} at later ones, in place of {_time(plain.first_seconds)}."
        )
        if (ratio := slowdown(way, plain)) and ratio > 1 + _LEAST_SAVING:
            sentence += f" Once warm, the work then takes {ratio:.1f} times as long."
        sentences.append(sentence)
    return " ".join(sentences) or "No way that was tried gave a clearly faster start."


def remarks(trials: Trials) -> list[str]:
    return [_REMARK] * bool(trials.starts) + [_BUSY] * any(way.busy for way in trials.starts)


def saved(seconds: float | None, plain: StartTrial) -> float | None:
    return plain.first_seconds - seconds if seconds and plain.first_seconds else None


def slowdown(way: StartTrial, plain: StartTrial) -> float | None:
    return (
        way.warm_seconds / plain.warm_seconds if way.warm_seconds and plain.warm_seconds else None
    )


def cells(trials: Trials) -> list[list[str]]:
    """Return a row of text for each way, under `HEADER`."""
    plain = trials.starts[0]
    return [
        [
            way.way,
            _time(way.first_seconds),
            _time(saved(way.first_seconds, plain) or None),
            _time(way.later_seconds),
            _time(saved(way.later_seconds, plain) or None),
            _time(way.warm_seconds),
            _ANSWERS[way.agrees],
            Sensitive(way.error) if way.error else "",
        ]
        for way in trials.starts
    ]


def _fastest(
    trials: Trials, seconds: Callable[[StartTrial], float | None], rival: StartTrial | None
) -> StartTrial | None:
    """Find the sound way that is clearly faster than `rival`, or than the work as it is."""
    if not trials.starts or not (to_beat := seconds(rival or trials.starts[0])):
        return None
    limit = to_beat * (1 - _LEAST_SAVING)
    faster = [one for one in trials.starts[1:] if one.is_sound and (seconds(one) or limit) < limit]
    return min(faster, key=lambda one: seconds(one) or 0, default=None)


def _time(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    return "-" * (seconds < 0) + prose.seconds(abs(seconds))
