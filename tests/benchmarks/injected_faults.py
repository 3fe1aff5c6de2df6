"""How often wm.replay names a fault that was put into a log, and how often it cries wolf.

    python -m tests.benchmarks.injected_faults [--seed 0] [--logs 20] [--tokenizer NAME] [--verbose]

Prints the table in docs/benchmarks.md. A log is right if each of its faults is named, and no
finding names anything else. The last two columns count the logs in which the plan leaves fewer
tokens missed than were called new, and those in which it leaves a cause that was not put in.
"""

import argparse
from itertools import combinations

from tests.prefix.injected import logs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=int, default=20, help="for each single fault")
    parser.add_argument("--tokenizer", default="words")
    parser.add_argument("--only", default="", help="rows whose name has this")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    pairs = [pair for pair in combinations(logs.CLIENT_FAULTS, 2) if logs.can_combine(*pair)]
    rows = {"healthy": [()] * 5 * options.logs}
    rows |= {fault: [(fault,)] * options.logs for fault in logs.FAULTS}
    rows["pairs"] = pairs * max(options.logs // 10, 1)
    print("| Fault | Logs | Conversations | Right | A fault unnamed | A wrong finding |", end="")
    print(" Too much new | A fault added |\n" + "|---" * 8 + "|")
    for name, cases in rows.items():
        if options.only in name:
            scores = [_score(options, at, faults) for at, faults in enumerate(cases)]
            right = sum(not any(score[:2]) for score in scores)
            failures = (sum(map(bool, column)) for column in zip(*scores, strict=True))
            counts = len(cases), len(cases) * logs.CONVERSATIONS, right, *failures
            print(f"| {name} | {' | '.join(map(str, counts))} |", flush=True)


def _score(options, number, faults):
    seed = options.seed + number
    replay = logs.replayed(seed, faults, options.tokenizer)
    unnamed, wrong = logs.score(replay, faults)
    fixed, misses = replay.edited(replay.plan()), replay.misses
    excess = max(misses.tokens[misses.cause == "new"].sum() - fixed.misses.tokens.sum(), 0)
    causes = {logs.FAULTS[fault][0] for fault in faults} | set(misses.cause)
    added = [one for one in logs.faults_in(fixed) if one.cause not in causes]
    if options.verbose and (unnamed or wrong or excess or added):
        print(
            f"  {seed} {faults}: unnamed {unnamed}, {excess} new tokens too many",
            *(one.summary[:150] for one in wrong + added),
            sep="\n    ",
        )
    return unnamed, wrong, excess, added


if __name__ == "__main__":
    main()
