"""Run two versions of a function side by side, on copies of whatever they would consume."""

import contextlib
import math
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_fuse._packing.api import open_tree, snapshot
from jaxopt_fuse._report.findings import Difference, Measurement
from jaxopt_fuse._report.program import Program
from jaxopt_fuse._step.call.signature import Arguments, Key
from jaxopt_fuse._step.donation.in_place import consuming

_ROUNDS = 5
_ROUND_SECONDS = 0.05
_MOST_CALLS = 50
_MOST_BYTES_IN_FLIGHT = 256 * 2**20


def measure(before: Program, after: Program, takes_objects: bool) -> Measurement:
    """A function of nnx objects returns their new states, a note of its own, and the result."""
    with _restoring(before.refs):
        old = _result(before)
    with _restoring(after.refs):
        new = _result(after)
    parts = [("objects", old[0], new[0]), ("result", old[2], new[2])] if takes_objects else []
    differences = [x for part in parts or [("result", old, new)] for x in _differences(*part)]
    programs = before, after
    with _restoring(before.refs):
        sizes = [_calls_per_round(program) for program in programs]
        # Taking turns spreads any drift in the machine's speed over both.
        rounds = [list(map(_seconds_per_call, programs, sizes)) for _ in range(_ROUNDS)]
    before_seconds, after_seconds = map(statistics.median, zip(*rounds, strict=True))
    return Measurement(before_seconds, after_seconds, differences)


@contextlib.contextmanager
def _restoring(refs: list[Any]) -> Iterator[None]:
    """The function closes over these, so it can't be given copies."""
    values = [ref[...] for ref in refs]
    try:
        yield
    finally:
        for ref, value in zip(refs, values, strict=True):
            ref[...] = value


def _expendable(program: Program) -> Arguments:
    """The arguments, with a copy of whatever a call would delete or change."""
    donated, static = program.donated, program.step.static_keys(program.call)

    def copy(key: Key, tree: Any) -> Any:
        if key in static:
            return tree
        return snapshot(tree) if key in donated else jax.tree.map(_copy_if_mutable, tree)

    return program.call.map(copy)


def _copy_if_mutable(leaf: Any) -> Any:
    return jax.new_ref(leaf[...]) if isinstance(leaf, jax.Ref) else leaf


def _result(program: Program) -> Any:
    return jax.tree.map(_to_host, open_tree(_expendable(program).apply(program.jitted)))


def _to_host(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    if leaf.is_fully_addressable:
        return np.array(leaf)
    return np.concatenate([np.ravel(shard.data) for shard in leaf.addressable_shards])


def _calls_per_round(program: Program) -> int:
    fit_in_time = math.ceil(_ROUND_SECONDS / _seconds_per_call(program, 1))
    fit_in_memory = _MOST_BYTES_IN_FLIGHT // max(1, program.peak_bytes)
    return max(1, min(fit_in_time, fit_in_memory, _MOST_CALLS))


def _seconds_per_call(program: Program, count: int) -> float:
    """Calls follow one another without a wait, as in a training loop."""
    calls = [_expendable(program) for _ in range(count)]
    jax.block_until_ready([call.values() for call in calls])
    start = time.perf_counter()
    with consuming():
        for call in calls:
            result = call.apply(program.jitted)
    jax.block_until_ready(result)
    jax.effects_barrier()
    return (time.perf_counter() - start) / count


def _differences(name: str, before: Any, after: Any) -> Iterator[Difference]:
    pairs = zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True)
    for (path, old), new in pairs:
        if isinstance(old, np.ndarray) and old.dtype != jax.dtypes.float0:
            yield difference(name + jax.tree_util.keystr(path), old, new)


def difference(name: str, old: np.ndarray, new: np.ndarray) -> Difference:
    """A NaN or Inf in both arrays is no difference, and one in only one of them is infinite."""
    wide = np.complex128 if np.iscomplexobj(old) else np.float64
    old, new = old.astype(wide), new.astype(wide)
    with np.errstate(invalid="ignore"):
        gaps = np.abs(new - old)
    same = (old == new) | (np.isnan(old) & np.isnan(new))
    gaps = np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps))
    magnitude = np.max(np.abs(old), where=np.isfinite(old), initial=0)
    return Difference(name, float(gaps.max(initial=0)), float(magnitude))
