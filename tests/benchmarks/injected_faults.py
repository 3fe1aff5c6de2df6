"""How often wm.replay names a fault that was put into a log, and how often it cries wolf.

    python -m tests.benchmarks.injected_faults [--seed 0] [--logs 20] [--tokenizer NAME] [--verbose]

Prints the table in docs/benchmarks.md. A log is right if each of its faults is named, and no
finding names anything else.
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
    print("| Fault | Logs | Conversations | Right | A fault unnamed | A wrong finding |")
    print("|---|---|---|---|---|---|")
    for name, cases in rows.items():
        if options.only in name:
            scores = [_score(options, at, faults) for at, faults in enumerate(cases)]
            right = sum(not any(score) for score in scores)
            unnamed, wrong = (sum(map(bool, column)) for column in zip(*scores, strict=True))
            counts = len(cases), len(cases) * logs.CONVERSATIONS, right, unnamed, wrong
            print(f"| {name} | {' | '.join(map(str, counts))} |", flush=True)


def _score(options, number, faults):
    seed = options.seed + number
    unnamed, wrong = logs.score(logs.replayed(seed, faults, options.tokenizer), faults)
    if options.verbose and (unnamed or wrong):
        print(
            f"  {seed} {faults}: unnamed {unnamed}",
            *(one.summary[:150] for one in wrong),
            sep="\n    ",
        )
    return unnamed, wrong


if __name__ == "__main__":
    main()
