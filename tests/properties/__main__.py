"""Checks many generated programs on JAX's default device, printing each that fails and going on.

python -m tests.properties --first 1000 --count 5000 --jobs 16 --seconds 540
python -m tests.properties --kind step --first 1234 --count 1 --traceback
"""

import argparse
import collections
import contextlib
import math
import os
import sys

from tests.properties.workers import run_all

# The kind of each seed, in turn. The length shares no factor with the cycles of `programs`.
MIX = (*["step"] * 5, "card", "card", "kernel", "kernel", "total", "attention")


def main(argv=None):
    parser = _parser()
    options = parser.parse_args(argv)
    if min(options.count, options.jobs, options.seconds, options.patience) <= 0:
        parser.error("--count, --jobs, --seconds and --patience must be positive")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share a GPU
    seeds = range(options.first, options.first + options.count)
    tasks = [(options.kind or MIX[seed % len(MIX)], seed) for seed in seeds]
    limits = options.jobs, options.patience, options.seconds
    outcomes = []
    with contextlib.suppress(KeyboardInterrupt):
        for outcome in run_all("tests.properties.kinds:run", tasks, *limits):
            outcomes.append(outcome)
            if outcome.failure:
                text = (options.traceback and outcome.details) or outcome.failure
                print(f"{_named(outcome.task)}: {text}", flush=True)
    print(summary(tasks, outcomes))
    return 1 if not outcomes or any(outcome.failure for outcome in outcomes) else 0


def summary(tasks, outcomes):
    fired, seconds = collections.Counter(), collections.defaultdict(list)
    for outcome in outcomes:
        if not outcome.failure:
            fired.update(outcome.result[0])
            seconds[outcome.task[0]].append(outcome.result[1])
    failed = [_named(outcome.task) for outcome in outcomes if outcome.failure]
    left = sorted(seed for _, seed in set(tasks) - {outcome.task for outcome in outcomes})
    lines = [f"{len(outcomes)} programs ran, and {len(failed)} failed."]
    lines += [
        f"{len(each):8} of kind {kind} passed, in {sum(each) / len(each):.2f} CPU seconds each"
        for kind, each in sorted(seconds.items())
    ]
    lines += ["Programs that each pass, and each of its rewrites and back ends, acted on:"]
    lines += [f"{count:8} {name}" for name, count in sorted(fired.items())]
    lines += [f"Stopped early. Go on with --first {left[0]}."] if left else []
    return "\n".join(lines + [f"Failed: {name}" for name in failed])


def _named(task):
    """The options that run it again."""
    return "--kind {} --first {} --count 1".format(*task)


def _parser():
    parser = argparse.ArgumentParser(
        prog="python -m tests.properties",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--first", type=int, default=0, help="the first seed")
    add("--count", type=int, default=5000, help="how many programs")
    add("--kind", choices=sorted(set(MIX)), help="only this kind, in place of a mix of all")
    add("--jobs", type=int, default=1, metavar="N", help="how many processes")
    add("--seconds", type=float, default=math.inf, help="stop and report after this long")
    add("--patience", type=float, default=300, help="seconds until a program counts as hung")
    add("--traceback", action="store_true", help="print each failure in full")
    return parser


if __name__ == "__main__":
    sys.exit(main())
