"""Holds `jf.jit` to `jax.jit` on one generated program."""

import contextlib
import dataclasses
import functools
import math
import re
import warnings
from unittest import mock

import jax
import numpy as np

import jaxopt_fuse as jf
from jaxopt_fuse._packing.packed import assemble, is_packed
from jaxopt_fuse._passes.loops.analyse import network
from jaxopt_fuse._passes.record import Context, UserError
from tests.properties.agreement import assert_same_maths
from tests.properties.arithmetic import EFFECTS
from tests.properties.programs import gradient, unchanged

# What a kernel's verdict says of each way to map a row to the card. The first that matches counts.
_MAPPINGS = {"on the chip": "by-team", "threads": "by-group", "": "by-thread"}


def _is_known(option, value):
    try:
        jax.jit(lambda: 0).lower().compile({option: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


@functools.cache
def quickly():
    """Compiler options for programs that take far longer to compile than to run."""
    options = {
        "xla_backend_optimization_level": 0,
        "xla_llvm_disable_expensive_passes": True,
        "xla_cpu_use_fusion_emitters": False,
        "xla_cpu_parallel_codegen_split_count": 1,
    }
    return {name: value for name, value in options.items() if _is_known(name, value)}


@contextlib.contextmanager
def small_loops_rewritten():
    """Generated programs are too small to gain, and are rewritten all the same."""
    with mock.patch.object(network, "_is_tiny", return_value=False):
        yield


def check(program, platform="cpu"):
    """Raise if the two differ on `program`. Returns what `watching_passes` saw."""
    plain = jax.jit(program.outside(program.fun), compiler_options=quickly())

    def theirs(*args):
        return _with_effects(plain, args)

    def reference(*args):
        with jax.enable_x64(True):
            return theirs(*args)

    with (
        jax.default_device(jax.devices(platform)[0]),
        small_loops_rewritten(),
        watching_passes() as fired,
    ):
        # A pass may drop the unread part of a result. A gradient taken afterwards then has a plain
        # zero there, where JAX would have multiplied a zero by a NaN.
        lenient = program.outside is gradient
        functions = _Ours(program), theirs, reference
        assert_same_maths(*functions, program.args, program.rounding, may_lose_nans=lenient)
    return fired


def passes_that_fire(program):
    """What `check` would return, from a trace alone. A budget in bytes would take compiling."""
    first, *others = program.args
    program = dataclasses.replace(program, memory_budget=program.memory_budget and "sqrt")
    with small_loops_rewritten(), watching_passes() as fired:
        _compile(program).trace(_pack(program.pack, first), *others)
    return fired


class _Ours:
    """The program through jaxopt_fuse, with a check on what each call does to its arguments."""

    def __init__(self, program):
        self.program = program
        self.compiled = _compile(program)

    def __call__(self, first, *others):
        packed = _pack(self.program.pack, first)
        given = packed, *others
        args = jax.tree.map(jax.device_put, jax.tree.map(np.copy, given))
        try:
            result, effects = _with_effects(self.compiled, args)
        except UserError as error:
            # A budget that is too small is refused, with the least that would do.
            (least,) = re.findall(r"(\d+) bytes", str(error))
            self.compiled = _compile(dataclasses.replace(self.program, memory_budget=int(least)))
            result, effects = _with_effects(self.compiled, args)
        needed = slice(self.program.replaces_first, None)
        for after, before in zip(*map(jax.tree.leaves, (args[needed], given[needed])), strict=True):
            assert not after.is_deleted(), "an argument that is not replaced was donated"
            assert np.array(after).tobytes() == before.tobytes(), "an argument was overwritten"
        return _unpack(result), effects


def _compile(program):
    options = {"memory_budget": program.memory_budget, "target": program.target}
    if program.outside is unchanged:
        return jf.jit(program.fun, **options, compiler_options=quickly())
    return jax.jit(program.outside(jf.jit(program.fun, **options)), compiler_options=quickly())


def _pack(pack, tree):
    """`pack(tree)` in NumPy, which saves a compilation and does not trust the code under test."""
    leaves = iter(jax.tree.leaves(tree))

    def fill(node):
        if not is_packed(node):
            return next(leaves)
        layout = node._layout
        own = [next(leaves) for _ in layout.shapes]
        buckets = [np.concatenate([own[i].ravel() for i in b.members]) for b in layout.buckets]
        return assemble(layout, [*buckets, *(own[i] for i in layout.loose)])

    return jax.tree.map(fill, jax.eval_shape(pack, tree), is_leaf=is_packed)


def _unpack(tree):
    def cut(node):
        if not is_packed(node):
            return node
        layout, arrays = node._layout, jax.tree.leaves(node)
        leaves = dict(zip(layout.loose, arrays[len(layout.buckets) :], strict=True))
        for bucket, array in zip(layout.buckets, arrays, strict=False):
            ends = np.cumsum([math.prod(shape) for shape in layout.shapes_of(bucket)])
            for index, piece in zip(bucket.members, np.split(np.array(array), ends), strict=False):
                leaves[index] = piece.reshape(layout.shapes[index])
        return layout.treedef.unflatten(leaves[index] for index in sorted(leaves))

    return jax.tree.map(cut, tree, is_leaf=is_packed)


def _with_effects(fun, args):
    """The result of a call, and what its callbacks saw. The order is part of the structure."""
    EFFECTS.clear()
    result = jax.block_until_ready(fun(*args))
    jax.effects_barrier()
    return result, [{tag: value} for tag, value in EFFECTS]


@contextlib.contextmanager
def watching_passes():
    """Yields a set that gains "pass" and "pass/code" for each rewrite. A failing pass raises."""
    fired, applied = set(), Context.applied

    def note(context, node, code, message, *details):
        fired.update([context.pass_name, f"{context.pass_name}/{code}"])
        if code == "one-kernel":
            fired.add(f"kernels/{next(x for text, x in _MAPPINGS.items() if text in message)}")
        applied(context, node, code, message, *details)

    with mock.patch.object(Context, "applied", note), warnings.catch_warnings():
        warnings.filterwarnings("error", "jaxopt_fuse skipped|Some donated buffers")
        yield fired
