"""Record the programs that the passes emit, to see what a change to the compiler does to them.

    python -m tests.replay record /tmp/programs     # before the change
    python -m tests.replay compare /tmp/programs    # after it

Nothing is compiled or run, so the programs for a GPU need none. A recording holds for one release
of JAX. `compare` leaves each program that differs beside the recorded one, as `<name>.new`.
"""

import argparse
import functools
import pathlib
import re
import sys

import jax

import jaxopt_fuse as jf
from examples.benchmarks import cli
from examples.benchmarks.case import Contender
from jaxopt_fuse._report.program import with_options
from jaxopt_fuse._step.jitted import Jitted
from tests.properties.check import small_loops_rewritten
from tests.properties.programs import generate

TARGETS = "cpu", "gpu"
SEEDS = range(150)
# How these are scheduled depends on their size. The others would only take longer to trace.
AT_FULL_SIZE = {"padding_rnn", "rnn", "scan_lengths", "scan_memory", "scans", "sweep"}


def programs():
    """Each name, with a function that takes a target and returns the program's text."""
    for seed in SEEDS:
        yield f"generated {seed}", functools.partial(_generated, seed)
    for workload in cli.workload_names():
        for case in cli.cases_of(workload, tiny=workload not in AT_FULL_SIZE):
            yield (
                f"{workload} {case.name}",
                functools.partial(_benchmarked, functools.cache(case.build)),
            )


def _generated(seed, target):
    program = generate(seed)
    first, *others = program.args
    jitted = jf.jit(program.fun, memory_budget=program.memory_budget and "sqrt")
    with small_loops_rewritten():
        return _text(jitted, (jax.eval_shape(program.pack, first), *others), target)


def _benchmarked(build, target):
    texts = []
    for contender in build():
        is_ours = isinstance(contender, Contender) and isinstance(contender.fn, Jitted)
        # A budget in bytes is searched for by compiling.
        if is_ours and not isinstance(contender.fn._step.options.memory_budget, int):
            args = jax.eval_shape(contender.setup or (lambda *args: args), *contender.args)
            texts += [f"# {contender.name}", _text(contender.fn, args, target)]
    return "\n".join(texts)


def _text(jitted, args, target):
    jaxpr = with_options(jitted, target=target).trace(*args).jaxpr
    return re.sub(r"0x[0-9a-f]+", "", str(jaxpr))


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.replay", description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--only", default="", metavar="TEXT", help="names that contain this")
    options = parser.parse_args(argv)
    options.folder.mkdir(parents=True, exist_ok=True)
    count, changed = 0, 0
    for name, emit in programs():
        for target in TARGETS if options.only in name else ():
            path, text = options.folder / re.sub(r"\W+", "-", f"{name} {target}"), emit(target)
            count += 1
            if options.action == "record":
                path.write_text(text)
            elif not path.exists() or path.read_text() != text:
                changed += 1
                path.with_suffix(".new").write_text(text)
                print(f"differs: {path}", flush=True)
    print(f"{count} programs" + (f", {changed} changed" if options.action == "compare" else ""))
    return 1 if changed or not count else 0


if __name__ == "__main__":
    sys.exit(main())
