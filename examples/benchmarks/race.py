"""Takes the contenders of one case through compiling, checking, timing and profiling."""

import contextlib
import importlib.util
import math
import re
import statistics
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from examples.benchmarks import agreement, device_trace
from examples.benchmarks.case import Case, Contender, Peer, Runner
from examples.benchmarks.program import Program
from examples.benchmarks.timing import Stopwatch

_PROFILE_MICROSECONDS = 20_000
_MOST_PROFILED_CALLS = 20


@dataclass
class _Entry:
    """A contender's progress; `row` gathers what is reported about it."""

    contender: Contender | Peer
    row: dict[str, Any] = field(default_factory=dict)
    program: Program | None = None
    compiling: Future[dict[str, Any]] | None = None
    twin: "_Entry | None" = None  # the baseline, whose program a control runs

    def start(self, check_calls: int) -> Runner:
        if isinstance(self.contender, Peer):
            return self.contender.start()
        assert self.program is not None
        return self.program.start(check_calls)


class Race:
    """One case. A contender that raises is reported and dropped, and the others go on."""

    def __init__(
        self, workload: str, case: Case, only: Sequence[str] = (), *, control: bool = False
    ) -> None:
        self.case = case
        self.record: dict[str, Any] = {"workload": workload, "case": case.name}
        if case.steps is not None:
            self.record["steps"] = case.steps
        self._entries: list[_Entry] = []
        with _failure_noted_in(self.record):
            chosen = [c for c in case.build() if not only or any(text in c.name for text in only)]
            self._entries = [_Entry(contender, {"name": contender.name}) for contender in chosen]
            if control and chosen:
                again = replace(chosen[0], name=f"{chosen[0].name} again")
                self._entries.append(_Entry(again, {"name": again.name}, twin=self._entries[0]))
        self.record["contenders"] = [entry.row for entry in self._entries]

    @property
    def failed(self) -> bool:
        """Whether anything raised or disagreed."""
        rows = [self.record, *self.record["contenders"]]
        return any("failure" in row or row.get("agrees") is False for row in rows)

    def trace(self, pool: Executor) -> None:
        """Trace each jitted contender and hand it to `pool` for compiling. Import the peers."""
        for entry in self._entries:
            contender = entry.contender
            if entry.twin is not None and entry.twin.program is not None:
                entry.program, entry.compiling = entry.twin.program, entry.twin.compiling
            elif isinstance(contender, Contender):
                with _failure_noted_in(entry.row):
                    entry.program = Program(contender)
                    entry.compiling = pool.submit(entry.program.compile)
            elif contender.requires and importlib.util.find_spec(contender.requires) is None:
                entry.row["skipped"] = f"{contender.requires} is not installed"
            elif contender.requires:
                with _failure_noted_in(entry.row):
                    importlib.import_module(contender.requires)

    def wait_for_compiler(self) -> None:
        """Collect what `trace` started."""
        for entry in self._running():
            if entry.compiling is not None:
                with _failure_noted_in(entry.row):
                    entry.row.update(entry.compiling.result())

    def measure(self, seconds: float) -> None:
        """Check the results, then time the contenders in turns, so that drift hits all alike."""
        stopwatches = self._start_and_check(seconds)
        for _ in range(self.case.laps):
            for entry in self._running():
                with _failure_noted_in(entry.row):
                    stopwatches[entry.contender.name].lap()
        baseline = None
        for entry in self._running():
            stopwatch = stopwatches[entry.contender.name]
            laps = stopwatch.seconds_per_call()
            baseline = baseline or laps
            median = statistics.median(laps)
            entry.row.update(
                wall_us=median * 1e6,
                spread=(max(laps) - min(laps)) / median,
                speedup=statistics.median(b / lap for b, lap in zip(baseline, laps, strict=True)),
                laps_us=[lap * 1e6 for lap in laps],
                calls_per_lap=stopwatch.calls,
            )

    def add_floor(self, bytes_per_second: float | None) -> None:
        """Add the time that the case's bytes take to move, if it counts them."""
        if (floor := self.case.floor_bytes) and bytes_per_second:
            floor_bytes = floor() if callable(floor) else floor
            self.record["floor_us"] = floor_bytes / bytes_per_second * 1e6

    def profile(self, pattern: str = "") -> bool:
        """Add device times and costliest kernels, if any `case: contender` matches `pattern`."""
        name = self.case.name
        chosen = [x for x in self._running() if re.search(pattern, f"{name}: {x.contender.name}")]
        for entry in chosen:
            with _failure_noted_in(entry.row):
                entry.row.update(self._profile(entry))
        return bool(chosen)

    def _profile(self, entry: _Entry) -> dict[str, Any]:
        if entry.row.get("kernels") == 0:
            return {"device_us": 0.0, "launches": 0, "top_kernels": []}
        runner = entry.start(self.case.check_calls)
        calls = min(math.ceil(_PROFILE_MICROSECONDS / entry.row["wall_us"]), _MOST_PROFILED_CALLS)
        return device_trace.summarize(device_trace.record(lambda: runner.run(calls)), calls)

    def _start_and_check(self, seconds: float) -> dict[str, Stopwatch]:
        stopwatches = {}
        reference = None
        for entry in self._running():
            with _failure_noted_in(entry.row), contextlib.ExitStack() as counting:
                counting.enter_context(_compiles_counted_in(entry.row))
                runner = entry.start(self.case.check_calls)
                if isinstance(entry.contender, Contender) and entry.contender.loop is not None:
                    counting.close()  # a custom loop may have small programs of its own
                if runner.result is not None:
                    reference = runner.result if reference is None else reference
                    distance = agreement.distance(runner.result, reference)
                    entry.row["distance"] = distance if math.isfinite(distance) else None
                    entry.row["agrees"] = distance <= self.case.tolerance
                stopwatch = Stopwatch(runner.run, seconds / self.case.laps, self.case.min_calls)
                stopwatches[entry.contender.name] = stopwatch
        return stopwatches

    def _running(self) -> list[_Entry]:
        return [entry for entry in self._entries if not {"failure", "skipped"} & entry.row.keys()]


@contextlib.contextmanager
def _failure_noted_in(row: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        traceback.print_exc(limit=-6)
        row["failure"] = f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def _compiles_counted_in(row: dict[str, Any]) -> Iterator[None]:
    """Count compiles after the ahead-of-time one: a step that needs any has unstable types."""

    def listen(event: str, duration_secs: float, **_: Any) -> None:
        row["late_compiles"] += event.endswith("backend_compile_duration")

    row["late_compiles"] = 0
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
