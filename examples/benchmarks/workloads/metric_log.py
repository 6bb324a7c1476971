"""The deep MLP's packed train step, in loops that log nothing, `float(loss)` or four metrics.

On a GPU, this counts each loop's device-to-host copies in a profiler trace of 100 steps:

    python -m examples.benchmarks.workloads.metric_log
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

import jaxopt_fuse as jf
from examples.benchmarks import device_trace
from examples.benchmarks.case import Args, Case, Contender
from examples.benchmarks.program import Program
from examples.benchmarks.workloads.loss_scaling import State, Steps, packed

STEPS_PER_FLUSH = 100


def run(step: Any, args: Args | list[Any], calls: int, log: Callable[[Any], object]) -> Args:
    args = args if isinstance(args, list) else list(args)
    for _ in range(calls):
        args[0], metrics = step(*args)
        log(metrics)
    return tuple(args)


def with_metric_log(step: Any, args: Args | list[Any], calls: int) -> Args:
    with jf.MetricLog(every=STEPS_PER_FLUSH) as log:
        return run(step, args, calls, log.add)


LOOPS: dict[str, Callable[[Any, Any, int], Args]] = {
    "float(loss) on every step": functools.partial(run, log=lambda m: float(m["loss"])),
    "no logging": functools.partial(run, log=lambda m: None),
    "MetricLog, four metrics": with_metric_log,
}


def contenders(tiny: bool) -> list[Contender]:
    """One compiled step, so that only the loops differ."""
    steps = Steps(tiny)

    @jf.jit
    def step(state: State, x: jax.Array, y: jax.Array) -> Args:
        state, loss = steps.loss_scaled(state, x, y)
        scale, skipped, total_skipped, _ = jf.loss_scale_status(state["opt"])
        return state, {"loss": loss, "scale": scale, "skipped": skipped, "total": total_skipped}

    base = steps.contender("", step, functools.partial(packed, steps.scaled_tx))
    return [dataclasses.replace(base, name=name, loop=loop) for name, loop in LOOPS.items()]


def cases(tiny: bool) -> Iterator[Case]:
    calls = 1 if tiny else 3 * STEPS_PER_FLUSH
    yield Case("deep MLP", functools.partial(contenders, tiny), tolerance=3e-2, min_calls=calls)


def copies_to_host(tiny: bool = False) -> dict[str, int]:
    """For each loop, the device-to-host copies that the profiler sees in 100 warm steps."""
    counts = {}
    for contender in contenders(tiny):
        runner = Program(contender).start(check_calls=1)
        hundred_steps = functools.partial(runner.run, STEPS_PER_FLUSH)
        hundred_steps()
        names = [event.name.lower() for event in device_trace.record(hundred_steps)]
        counts[contender.name] = sum("memcpy" in n and ("d2h" in n or "dtoh" in n) for n in names)
    return counts


if __name__ == "__main__":
    if jax.default_backend() != "gpu":
        raise SystemExit("This needs a GPU: on CPU, reading an array copies nothing.")
    for loop_name, count in copies_to_host().items():
        print(f"{loop_name}: {count} device-to-host copies in {STEPS_PER_FLUSH} steps")
