"""Copies the leaves out of a bucket, compiling as little as it can.

XLA compiles a kernel for each result of a program, so one program for a whole bucket would take
longer to compile than a train step.
"""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxopt_fuse._host.arguments import is_concrete
from jaxopt_fuse._host.syncs import unlisted
from jaxopt_fuse._ir import is_tracing
from jaxopt_fuse._packing import flat
from jaxopt_fuse._packing.buffers import in_own_memory, placement_of, reshaped
from jaxopt_fuse._packing.layout import Shape
from jaxopt_fuse._target import locate

_cut = jax.jit(flat.cut, static_argnums=1)
_cut_next = jax.jit(flat.cut_next, static_argnums=2)
_COMMON = 4  # pieces that take as long to compile as a program of their own does


def cut_out(bucket: Any, shapes: Sequence[Shape]) -> list[Any]:
    """`flat.cut` for an array, a tracer or a shape. The pieces are placed as `bucket` is."""
    if isinstance(bucket, jax.ShapeDtypeStruct):
        return [reshaped(bucket, bucket.shape[:-1] + shape) for shape in shapes]
    cut = _cut if is_tracing() else _cut_eagerly
    return in_own_memory(lambda arrays: cut(arrays[0], shapes), [bucket])


def _cut_eagerly(bucket: Any, shapes: Sequence[Shape]) -> list[Any]:
    return (_cut_in_numpy if _suits_numpy(bucket) else _cut_by_shape)(bucket, shapes)


def _suits_numpy(bucket: Any) -> bool:
    """Whether it lies in the host's memory, and its pieces have types that NumPy can express."""
    return (
        is_concrete(bucket)
        and not isinstance(bucket.sharding, jax.sharding.NamedSharding)
        and len(bucket.sharding.device_set) == 1
        and locate([bucket.sharding]).shares_host_memory
        and isinstance(bucket.dtype, np.dtype)
        and not bucket.weak_type
        and jax.sharding.get_abstract_mesh().empty
    )


def _cut_in_numpy(bucket: Any, shapes: Sequence[Shape]) -> list[Any]:
    # An array may cache its NumPy view, and its buffer cannot be donated while that lives.
    alias = jax.make_array_from_single_device_arrays(bucket.shape, bucket.sharding, [bucket])
    with unlisted():  # no accelerator is kept waiting
        whole = np.asarray(alias)
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    pieces = [
        piece.copy().reshape(whole.shape[:-1] + shape)  # JAX may adopt the memory that it is given
        for piece, shape in zip(np.split(whole, ends[:-1], -1), shapes, strict=True)
    ]
    return jax.device_put(pieces, placement_of(bucket))


def _cut_by_shape(bucket: Any, shapes: Sequence[Shape]) -> list[Any]:
    """A common shape gets one program, which takes the offset as an argument."""
    counts = collections.Counter(shapes)
    pieces, start = [], None
    for is_common, run in itertools.groupby(shapes, lambda shape: counts[shape] >= _COMMON):
        for group in zip(run, strict=True) if is_common else [tuple(run)]:
            more, start = _cut_next(bucket, start, group)
            pieces += more
    return pieces
