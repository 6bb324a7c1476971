"""Checks many generated programs, printing each seed that fails and going on.

python -m tests.properties --first 1000 --count 5000
python -m tests.properties --first 1234 --count 1 --traceback
"""

import argparse
import collections
import sys
import time
import traceback

import jax

from tests.properties.check import check
from tests.properties.programs import generate

_CLEAR_EVERY = 50  # each compiled program holds memory mappings, and a process has only so many


def is_valid(program):
    try:
        jax.jit(program.outside(program.fun)).lower(*program.args)
    except Exception:
        return False
    return True


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.properties",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000, help="how many programs")
    parser.add_argument("--traceback", action="store_true", help="print each failure in full")
    options = parser.parse_args()

    fired, failed = collections.Counter(), []
    for seed in range(options.first, options.first + options.count):
        try:
            fired.update(check(generate(seed)))
        except Exception as error:
            if not is_valid(generate(seed)):
                print(f"seed {seed}: skipped, since plain JAX cannot trace it either")
                continue
            failed.append(seed)
            summary = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            print(f"seed {seed}: {traceback.format_exc() if options.traceback else summary}")
            sys.stdout.flush()
        if seed % _CLEAR_EVERY == 0:
            jax.clear_caches()
    print(
        f"{options.count} programs from seed {options.first} in {time.process_time():.0f} CPU "
        f"seconds; rewritten by each pass: {dict(sorted(fired.items()))}; failed: {failed}"
    )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
