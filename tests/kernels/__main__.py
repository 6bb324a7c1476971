"""Checks the kernels of many random steps: on the GPU if there is one, or else on the host."""

import argparse
import contextlib
import sys

import jax

from tests.kernels.bodies import check_seed
from tests.kernels.guards import guard_all_kernels
from tests.kernels.host import kernels_on_the_host


def main():
    parser = argparse.ArgumentParser("python -m tests.kernels", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="how many steps")
    parser.add_argument("--guard-bands", action="store_true", help="around a GPU's buffers")
    options = parser.parse_args()
    if options.guard_bands:
        guard_all_kernels()
    kernels, failed = [], []
    with contextlib.nullcontext() if jax.default_backend() == "gpu" else kernels_on_the_host():
        for seed in range(options.first, options.first + options.count):
            try:
                kernels.append(check_seed(seed))
            except Exception as error:
                failed.append(seed)
                print(f"seed {seed}:", " ".join(repr(error).split())[:300], flush=True)
            if seed % 50 == 49:
                jax.clear_caches()
    print(f"{sum(map(bool, kernels))} programs had {sum(kernels)} kernels; failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
