"""Run named workloads beside their peers, check that the results agree, and print the figures."""

import argparse
import dataclasses
import functools
import gc
import importlib
import json
import pathlib
import pkgutil
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from examples.benchmarks import report, workloads
from examples.benchmarks.case import Case
from examples.benchmarks.race import Race
from examples.benchmarks.timing import memory_bandwidth

say = functools.partial(print, flush=True)


def workload_names() -> list[str]:
    """The modules of `examples.benchmarks.workloads`."""
    return sorted(module.name for module in pkgutil.iter_modules(workloads.__path__))


def cases_of(workload: str, tiny: bool) -> list[Case]:
    """The cases of a workload. None of them is built yet."""
    return list(importlib.import_module(f"{workloads.__name__}.{workload}").cases(tiny))


def select(options: argparse.Namespace) -> dict[str, tuple[str, Case]]:
    """The workload and the case of each `workload/name` that the options choose."""
    return {
        f"{name}/{case.name}": (name, dataclasses.replace(case, laps=options.laps or case.laps))
        for name in dict.fromkeys(options.names)
        for case in cases_of(name, options.tiny)
        if not options.case or any(text in f"{name}/{case.name}" for text in options.case)
    }


def bandwidth(options: argparse.Namespace) -> float:
    """The device's bytes per second, on an array too large for its caches."""
    size = 2**20 if options.tiny else 2**28 if jax.default_backend() == "cpu" else 2**31
    return memory_bandwidth(size, options.seconds)


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 if every contender ran and agreed with its baseline, else 1."""
    parser = make_parser()
    options = parser.parse_args(argv)
    if options.jobs < 1 or options.seconds <= 0 or (options.laps is not None and options.laps < 1):
        parser.error("--jobs, --laps and --seconds must be positive")
    cases = select(options)
    if not cases:
        parser.error(f"no case matches {options.case}; --list without --case shows them all")
    if options.list:
        say("\n".join(cases))
        return 0

    races = [Race(*chosen, options.only, control=options.control) for chosen in cases.values()]
    races = [race for race in races if race.record["contenders"] or race.failed]
    if not races:
        parser.error(f"no contender's name contains any of {options.only}")
    run(races, options)
    failed = [f"{race.record['workload']}/{race.case.name}" for race in races if race.failed]
    if failed:
        say(f"\nFailed or disagreed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


def run(races: list[Race], options: argparse.Namespace) -> None:
    """Compile everything, then measure case by case, saving the results after each."""
    results = {
        **report.environment(),
        "tiny": options.tiny,
        "compile_times_concurrent": options.jobs > 1,
        "cases": [],
    }
    say(report.format_environment(results))
    _save(results, options.json)
    compile_races(races, options.jobs)
    if any(race.case.floor_bytes for race in races):
        results["bytes_per_second"] = bandwidth(options)

    gc.freeze()  # the traced programs stay alive, and would make each collection take seconds
    for race in races:
        race.measure(options.seconds)
        gc.collect()
        race.add_floor(results.get("bytes_per_second"))
        results["cases"].append(race.record)
        say(report.format_case(race.record))
        _save(results, options.json)
    gc.unfreeze()

    # Last, because a profiler that has once been attached can slow later launches.
    if options.device_time or options.profile:
        for race in races:
            race.profile()
            say(report.format_profile(race.record, list_kernels=options.profile))
            _save(results, options.json)


class _OneAtATime(ThreadPoolExecutor):
    """Finishes each task before the next is traced, so that compile times are undisturbed."""

    def submit(self, *args: Any, **kwargs: Any) -> Any:
        future = super().submit(*args, **kwargs)
        future.exception()
        return future


def compile_races(races: list[Race], jobs: int) -> None:
    """Trace one contender after another, and compile them in `jobs` threads."""
    start = time.perf_counter()
    with (ThreadPoolExecutor if jobs > 1 else _OneAtATime)(jobs) as pool:
        for race in races:
            race.trace(pool)
        traced = time.perf_counter() - start
        for race in races:
            race.wait_for_compiler()
    say(f"Traced after {traced:.0f} s, compiled after {time.perf_counter() - start:.0f} s.")


def _save(results: dict[str, Any], path: pathlib.Path | None) -> None:
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results, indent=1) + "\n")


def make_parser() -> argparse.ArgumentParser:
    """The options of `python -m examples.benchmarks`."""
    parser = argparse.ArgumentParser(prog="python -m examples.benchmarks", description=__doc__)
    add = parser.add_argument
    names = workload_names()
    add("names", nargs="+", choices=names, metavar="NAME", help=f"any of: {', '.join(names)}")
    add("--case", nargs="+", metavar="TEXT", help="only cases whose workload/name contains one")
    add("--only", nargs="+", metavar="TEXT", help="only contenders whose name contains one")
    add("--list", action="store_true", help="name the cases and stop")
    add("--tiny", action="store_true", help="toy sizes, to check that everything runs")
    add("--json", type=pathlib.Path, metavar="FILE", help="also write the results here")
    add("--jobs", type=int, default=1, metavar="N", help="compile in N threads (default 1)")
    add("--seconds", type=float, default=0.3, help="timing per contender (default 0.3)")
    add("--laps", type=int, metavar="N", help="turns that share those seconds (default 5)")
    add("--control", action="store_true", help="time the baseline twice, to show the noise")
    add("--device-time", action="store_true", help="add device time, from a profiler trace")
    add("--profile", action="store_true", help="add device time and the costliest kernels")
    return parser
