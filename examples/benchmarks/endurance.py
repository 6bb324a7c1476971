"""Call a train step many times, and print the memory of the host and of the device as it goes.

python -m examples.benchmarks.endurance --calls 100000
"""

import argparse
import gc
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxopt_fuse as jf
from examples.benchmarks import data

_READINGS = 4
_WARM_UP = 1000


class Reading(NamedTuple):
    """`device_bytes` are the allocator's count, or on a CPU those of the live arrays."""

    calls: int
    peak_host_bytes: int
    python_blocks: int
    device_bytes: int


def _step(params: Any, x: Any) -> tuple[Any, Any]:
    def loss(params: Any) -> Any:
        return sum(jnp.mean(jnp.tanh(x @ w) ** 2) for w in params)

    value, grads = jax.value_and_grad(loss)(params)
    return jax.tree.map(lambda w, g: w - 1e-3 * g, params, grads), value


def _read(calls: int) -> Reading:
    gc.collect()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    stats = jax.devices()[0].memory_stats()
    device = stats["bytes_in_use"] if stats else sum(x.nbytes for x in jax.live_arrays())
    unit = 1 if sys.platform == "darwin" else 1024
    return Reading(calls, peak * unit, sys.getallocatedblocks(), device)


def train(store: Callable[[Any], Any], calls: int, keep_every: int) -> Iterator[Reading]:
    """Readings after a warm-up and at even intervals. Every so often, a state is kept."""
    step, x = jf.jit(_step), jnp.asarray(data.normal((4, 8)))
    state = store([jnp.asarray(data.normal((8, 8), seed=seed)) for seed in range(8)])
    kept = [None]
    for reading in range(_READINGS + 1):
        for call in range(calls // _READINGS if reading else min(calls, _WARM_UP)):
            state, _ = step(state, x)
            if keep_every and call % keep_every == 0:
                kept[0] = state
        jax.block_until_ready(state)
        yield _read(reading * (calls // _READINGS))


def main(argv: Sequence[str] | None = None) -> None:
    """Print a table for each way to hold the state."""
    parser = argparse.ArgumentParser("python -m examples.benchmarks.endurance", description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000, help="for each way to hold the state")
    calls = parser.parse_args(argv).calls
    if calls < _READINGS:
        parser.error(f"--calls must be at least {_READINGS}")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    ways = {"plain": (list, 0), "packed": (jf.pack, 0), "plain, every tenth kept": (list, 10)}
    for name, (store, keep_every) in ways.items():
        print(f"\n{name}\n" + "".join(f"{field:>17}" for field in Reading._fields))
        for reading in train(store, calls, keep_every):
            print("".join(f"{number:17,}" for number in reading), flush=True)


if __name__ == "__main__":
    main()
