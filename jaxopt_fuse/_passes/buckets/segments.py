"""Array functions on a flat buffer that is made of segments of known sizes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxopt_fuse._packing.flat import join
from jaxopt_fuse._target import WIDEST_FUSED_ROW

REDUCERS = {"reduce_sum": lax.reduce_sum, "reduce_and": lax.reduce_and, "reduce_or": lax.reduce_or}


def expand(scalars: Any, sizes: Sequence[int]) -> Any:
    """Repeat `scalars[i]` over segment `i`."""
    parts, start = [], 0
    for size, run in itertools.groupby(sizes):
        count = len(list(run))
        column = lax.slice(scalars, (start,), (start + count,))
        parts.append(lax.broadcast_in_dim(column, (count, size), (0,)))
        start += count
    return join(parts)


def selector(chosen: Sequence[bool], sizes: Sequence[int]) -> Any:
    """True over the chosen segments. It is made of broadcasts, so it is never a large constant."""
    runs = itertools.groupby(zip(chosen, sizes, strict=True), key=lambda pair: pair[0])
    return join([lax.broadcast(np.bool_(flag), (sum(n for _, n in run),)) for flag, run in runs])


def reduce_segments(flat: Any, sizes: Sequence[int], op: str, spare_work: int) -> Any:
    """One result per segment, in a few kernels and without a scatter, so deterministically.

    Neighbouring segments are cut into rows of a common length. The rows are reduced, and then each
    segment picks its rows with a mask. `spare_work` is the number of mask elements that cost no
    more than a kernel launch.
    """
    reduce, results, start = REDUCERS[op], [], 0
    for run in _runs(sizes, spare_work):
        total, width = sum(run), math.gcd(*run)
        block = lax.reshape(lax.slice(flat, (start,), (start + total,)), (total // width, width))
        rows = reduce(_apart_on_cpu(block) if 1 < width <= WIDEST_FUSED_ROW else block, (1,))
        if rows.size > len(run):
            rows = reduce(_spread(rows, np.array(run) // width, op == "reduce_and"), (1,))
        results.append(rows)
        start += total
    return join(results)


def _apart_on_cpu(block: Any) -> Any:
    """Keep an `expand` out of the reduction's kernel.

    For AVX-512, the LLVM of JAX 0.11.2 vectorizes that kernel with one lane's index for all lanes.
    """
    return lax.platform_dependent(block, cpu=lax.optimization_barrier, default=lambda x: x)


def _spread(rows: Any, counts: np.ndarray, identity: bool) -> Any:
    """One line per segment: its own rows, and the reduction's identity elsewhere."""
    shape = (len(counts), rows.size)
    ends = np.cumsum(counts).astype(np.int32)
    first = lax.broadcast_in_dim((ends - counts).astype(np.int32), shape, (0,))
    row = lax.broadcasted_iota(np.int32, shape, 1)
    own = (row >= first) & (row < lax.broadcast_in_dim(ends, shape, (0,)))
    lines = lax.broadcast_in_dim(rows, shape, (1,))
    return lax.select(own, lines, lax.full_like(lines, identity))


def _runs(sizes: Sequence[int], spare_work: int) -> Iterator[list[int]]:
    """Neighbours whose mask is no more work than reading them, or than `spare_work`."""
    run: list[int] = []
    total = width = 0
    for size, group in itertools.groupby(sizes):
        equal = list(group)
        total, width = total + sum(equal), math.gcd(width, size)
        if run and (len(run) + len(equal)) * (total // width) > max(total, spare_work):
            yield run
            run, total, width = [], sum(equal), size
        run += equal
    yield run
