"""Arrays into one flat buffer and back, in the form that the `buckets` pass looks for."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

# XLA fuses a concatenation into its reader up to about this many operands, and beyond that writes
# it to memory.
MAX_OPERANDS = 64


def join(arrays: Sequence[Any], kept: int = 0) -> Any:
    """The elements of `arrays`, one after another, under the `kept` leading axes they share."""
    parts = [lax.reshape(x, (*x.shape[:kept], math.prod(x.shape[kept:]))) for x in arrays]
    while len(parts) > 1:
        starts = range(0, len(parts), MAX_OPERANDS)
        parts = [lax.concatenate(parts[start : start + MAX_OPERANDS], kept) for start in starts]
    return parts[0]


def cut(flat: Any, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    """Undo `join`. Leading axes, such as `vmap` and `scan` add, go to every piece."""
    pieces = lax.split(flat, [math.prod(shape) for shape in shapes], flat.ndim - 1)
    return [
        lax.reshape(piece, flat.shape[:-1] + shape)
        for piece, shape in zip(pieces, shapes, strict=True)
    ]


def cut_next(flat: Any, start: Any, shapes: Sequence[tuple[int, ...]]) -> tuple[list[Any], Any]:
    """`cut` of the elements from `start` on, which is None for the first; and where they end."""
    start, size = np.int32(0) if start is None else start, sum(map(math.prod, shapes))
    part = lax.dynamic_slice_in_dim(flat, start, size, flat.ndim - 1, allow_negative_indices=False)
    return cut(part, shapes), start + np.int32(size)
