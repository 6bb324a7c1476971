"""Wall time per call, in the steady state of a loop that doesn't wait for the device."""

import gc
import math
import statistics
import time
from collections.abc import Callable

import jax
import numpy as np

_SLOW_CALL_SECONDS = 0.03  # beside a call this long, filling the pipeline costs nothing
_FEWEST_PIPELINED_CALLS = 5


class Stopwatch:
    """Times batches of calls.

    A batch also pays once for filling and draining the pipeline, which would count against a
    contender with many arguments. A lone call pays the same, so its time is taken off.
    """

    def __init__(self, run: Callable[[int], None], lap_seconds: float, min_calls: int = 1) -> None:
        """Warm `run` up, and size the batches to take about `lap_seconds` each."""
        self._run = run
        self._lone_calls: list[float] = []
        self._batches: list[float] = []

        # The first batch can pay for one-off work, such as recording a CUDA graph.
        per_call = min(self._time(min_calls) / min_calls, self._time(1))
        self.calls = min_calls
        if per_call < _SLOW_CALL_SECONDS:
            trial = math.ceil(lap_seconds / 4 / per_call)
            per_call = self._time(trial) / trial
            wanted = math.ceil(lap_seconds / per_call)
            self.calls = max(wanted, min_calls, _FEWEST_PIPELINED_CALLS)

    def lap(self) -> None:
        """Time one more batch."""
        # The first call after another contender's finds the caches cold. If the two share an
        # executable, it also has to point the CUDA graph at its own buffers.
        self._run(1)
        if self.calls > 1:
            self._lone_calls.append(self._time(1))
        self._batches.append(self._time(self.calls))

    def seconds_per_call(self) -> list[float]:
        """One figure for each lap."""
        if self.calls == 1:
            return list(self._batches)
        # On a busy host a lone call can outlast a whole batch.
        lone_call = min(statistics.median(self._lone_calls), min(self._batches) / 2)
        return [(batch - lone_call) / (self.calls - 1) for batch in self._batches]

    def _time(self, calls: int) -> float:
        gc.disable()
        try:
            start = time.perf_counter()
            self._run(calls)
            return time.perf_counter() - start
        finally:
            gc.enable()


def memory_bandwidth(size_bytes: int, seconds: float, laps: int = 5) -> float:
    """Bytes read plus bytes written per second, by one elementwise kernel working in place."""
    increment = jax.jit(lambda x: x + 1, donate_argnums=0)
    array = increment(jax.numpy.zeros(size_bytes // 4, np.float32)).block_until_ready()

    def run(calls: int) -> None:
        nonlocal array
        for _ in range(calls):
            array = increment(array)
        array.block_until_ready()

    stopwatch = Stopwatch(run, seconds / laps)
    for _ in range(laps):
        stopwatch.lap()
    return 2 * size_bytes / statistics.median(stopwatch.seconds_per_call())
