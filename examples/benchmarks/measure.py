"""Measure sections of docs/benchmarks.md with their published options, into one JSON file each.

Each case has a process of its own. Several compile at once, and then they are timed one at a time.
"""

import argparse
import datetime
import functools
import gc
import os
import pathlib
import re
import shlex
import sys
import time
import warnings
from collections.abc import Iterator, Sequence

import jax

from examples.benchmarks import cli, report
from examples.benchmarks.cli import say
from examples.benchmarks.manual import results as files
from examples.benchmarks.manual import waves
from examples.benchmarks.manual.results import Record, Results
from examples.benchmarks.manual.sections import SECTIONS
from examples.benchmarks.race import Race

COMMAND = "python -m examples.benchmarks.measure"

_WIDEST = 16  # by default: each process holds some of the card's memory
# After one of these warnings `jf.jit` still works, but its time is that of a fallback.
_FALLBACKS = "jaxopt_fuse (skipped its|cannot run generated|runs an attention)"


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 if every case of every section is complete, else 1."""
    parser = _parser()
    options = parser.parse_args(argv)
    deadline = time.monotonic() + 60 * options.minutes
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share the card
    _check(parser, options)
    width = options.jobs or (
        1 if jax.default_backend() == "cpu" else min(os.cpu_count() or 1, _WIDEST)
    )
    sections = {name: _start(name, options, width) for name in dict.fromkeys(options.sections)}
    jobs = {
        (name, n): functools.partial(
            run_case,
            name,
            files.name_of(record),
            options.tiny,
            profiled=_profiled(name, options.profile),
            bytes_per_second=results.get("bytes_per_second"),
        )
        for name, results in sections.items()
        for n, record in enumerate(results["cases"])
        if _is_wanted(record, options.case)
    }
    if options.case and not jobs:
        parser.error(f"no case of these sections matches {options.case}")
    options.output.mkdir(parents=True, exist_ok=True)
    say(f"{report.format_environment(report.environment())}\nCases to measure: {len(jobs)}")

    turn_seconds = max(SECTIONS[name].turn_seconds for name in sections)
    for (name, n), outcome in waves.run(jobs, width, deadline, turn_seconds):
        cases = sections[name]["cases"]
        if isinstance(outcome, waves.Failure):
            outcome = {**cases[n], "failure": outcome.reason}
            say(report.format_case(outcome))
        cases[n] = outcome
        files.save(sections[name], options.output / f"{name}.json")

    faults = [x for s in sections.values() for record in s["cases"] for x in files.faults(record)]
    if faults:
        say("\nIncomplete; --resume measures only these again:", file=sys.stderr)
        say("\n".join(fault.splitlines()[0][:200] for fault in faults), file=sys.stderr)
    return 1 if faults else 0


def run_case(
    section: str,
    case: str,
    tiny: bool,
    profiled: str,
    bytes_per_second: float | None,
) -> Iterator[Record | None]:
    """A job for `waves`. The times are sent before profiling, which may fail by itself."""
    warnings.filterwarnings("error", _FALLBACKS)
    options = _options(section, tiny)
    race = Race(*cli.select(options)[case], options.only, control=options.control)
    # Threads that autotune at once hold up each other's timing kernels, which can take minutes.
    cli.compile_races([race], jobs=1)
    race.add_floor(bytes_per_second)
    gc.collect()
    gc.freeze()
    yield None
    race.measure(options.seconds)
    say(report.format_case(race.record))
    yield race.record
    if profiled and race.profile(profiled):
        say(report.format_profile(race.record, list_kernels=True))
        yield race.record


def _profiled(section: str, texts: Sequence[str]) -> str:
    """A pattern for the `case: contender` pairs that the tables or the user want profiled."""
    return "|".join(filter(None, [SECTIONS[section].profiled, *map(re.escape, texts)]))


def _options(section: str, tiny: bool) -> argparse.Namespace:
    toy = ["--tiny", "--laps", "2", "--seconds", "0.01"] if tiny else []
    return cli.make_parser().parse_args([*shlex.split(SECTIONS[section].arguments), *toy])


def _start(name: str, options: argparse.Namespace, width: int) -> Results:
    """A section's results before any case has run: what `--resume` keeps, and blanks."""
    published = _options(name, options.tiny)
    cases = cli.select(published).values()
    setting = {
        "command": f"{COMMAND} {name}",
        "arguments": SECTIONS[name].arguments,
        **report.environment(),
        "tiny": options.tiny,
    }
    results: Results = {
        **setting,
        "date": datetime.date.today().isoformat(),
        "compile_times_concurrent": width > 1,
        "cases": [],
    }
    if options.resume and (path := options.resume / f"{name}.json").exists():
        earlier = files.load(path)
        if changed := [key for key in setting if earlier.get(key) != setting[key]]:
            say(f"Measuring all of {name} again: {path} differs in {', '.join(changed)}.")
        else:
            results |= earlier
            results["compile_times_concurrent"] |= width > 1
    if "bytes_per_second" not in results and any(case.floor_bytes for _, case in cases):
        results["bytes_per_second"] = cli.bandwidth(published)

    kept = {files.name_of(record): record for record in results["cases"]}
    blanks = [
        {"workload": workload, "case": case.name, "contenders": [], "failure": "not measured"}
        for workload, case in cases
    ]
    return {**results, "cases": [kept.get(files.name_of(blank), blank) for blank in blanks]}


def _is_wanted(record: Record, texts: Sequence[str] | None) -> bool:
    if texts:
        return any(text in files.name_of(record) for text in texts)
    return bool(files.faults(record))


def _check(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.minutes <= 0 or (options.jobs is not None and options.jobs < 1):
        parser.error("--jobs and --minutes must be positive")
    if options.tiny and options.output.resolve() == files.DOCS / "results":
        parser.error("toy sizes are not for the manual; name another folder with --output")
    if options.resume and not options.resume.is_dir():
        parser.error(f"--resume names no folder: {options.resume}")
    for name in options.sections:
        wanted, found = SECTIONS[name].platform, jax.default_backend()
        if wanted != found and not options.tiny:
            advice = "set JAX_PLATFORMS=cpu" if wanted == "cpu" else "--tiny tries it anyway"
            parser.error(f"{name} is measured on a {wanted}, and JAX uses a {found}; {advice}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=COMMAND, description=__doc__)
    add = parser.add_argument
    folder = {"type": pathlib.Path, "metavar": "FOLDER"}
    names = ", ".join(SECTIONS)
    add("sections", nargs="+", choices=SECTIONS, metavar="SECTION", help=f"any of: {names}")
    add("--output", **folder, default=files.DOCS / "results", help="default: docs/results")
    add("--resume", **folder, help="keep the complete cases of the files there")
    add("--case", nargs="+", metavar="TEXT", help="only cases whose workload/name contains one")
    also = "also list the costliest kernels where 'case: contender' contains one"
    add("--profile", nargs="+", default=[], metavar="TEXT", help=also)
    add("--minutes", type=float, default=9, help="stop by then, saving what is done (default 9)")
    add("--jobs", type=int, metavar="N", help="cases to compile at once (GPU: up to 16; CPU: 1)")
    add("--tiny", action="store_true", help="toy sizes, to check that everything runs")
    return parser


if __name__ == "__main__":
    sys.exit(main())
