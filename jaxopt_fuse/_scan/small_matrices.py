"""Factorizations and solves of small matrices, written in operations that XLA fuses.

The algorithms are the unblocked, right-looking ones (Golub and Van Loan call them outer-product
forms), so a step updates all remaining rows at once. Loops are unrolled in Python. Matrices are the
last two axes, and a row, a column or an element keeps both, so that it broadcasts.

NaN and Inf spread as in the reference LAPACK, which JAX's CPU results follow from 0.12. Older
releases call OpenBLAS, which leaves some of the elements that depend on them finite.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_ROWS, _COLUMNS = -2, -1


def cholesky(matrix: Array) -> Array:
    """The factor of the lower triangle, with the upper one passed through, as `potrf` does.

    A matrix that is not positive definite gives NaN throughout.
    """
    side = matrix.shape[-1]
    rest, columns = matrix, []
    for k in range(side):
        square = _block(rest, 0, 1, 0, 1)
        root = lax.sqrt(square)
        pieces = [_block(matrix, 0, k, k, k + 1), root] if k else [root]
        if k + 1 < side:
            below = lax.div(_block(rest, 1, None, 0, 1), root)
            rest = lax.sub(_block(rest, 1, None, 1, None), lax.mul(below, below.mT))
            pieces.append(below)
        columns.append(_join(pieces, _ROWS))
    # An earlier square that is not positive makes the last one NaN or -Inf.
    return jnp.where(square > 0, _join(columns, _COLUMNS), np.array(np.nan, matrix.dtype))


def lu(matrix: Array) -> tuple[Array, Array, Array]:
    """What `lax.linalg.lu` returns, with partial pivoting as in `getrf`."""
    height, width = matrix.shape[-2:]
    column_number = _numbers(matrix, _COLUMNS)
    # Every kernel must see the same bits of the input: see `_rounded`.
    rest, finished, swaps = _rounded(lax.optimization_barrier(matrix)), [], []
    for k in range(min(height - 1, width)):
        choice = _first_largest(_part(rest, k, k + 1, _COLUMNS))
        rows = _pieces(rest, _ROWS)
        pivot_row = pick(choice, rows)
        finished.append(pivot_row)
        swaps.append(choice + k)

        rest = _part(rest, 1, None, _ROWS)
        rest = jnp.where(_numbers(rest, _ROWS) == choice - 1, rows[0], rest)
        pivot = _part(pivot_row, k, k + 1, _COLUMNS)
        scale = lax.reciprocal(jnp.where(pivot == 0, 1, pivot))  # under a zero lie only zeros
        factors = lax.mul(_part(rest, k, k + 1, _COLUMNS), scale)
        kept = jnp.where(column_number == k, factors, rest)
        reduced = lax.sub(rest, _rounded(lax.mul(factors, pivot_row)))
        rest = jnp.where(column_number > k, reduced, kept)
    if height <= width:  # the last row has no other to swap with
        swaps.append(lax.full_like(_block(matrix, 0, 1, 0, 1), height - 1, np.int32))
    swaps = [lax.squeeze(swap, [_ROWS]) for swap in swaps]
    return _join([*finished, rest], _ROWS), _join(swaps, -1), _compose(swaps, height)


def lu_pivots_to_permutation(pivots: Array, *, permutation_size: int) -> Array:
    """The order of the rows after row `k` has been swapped with row `pivots[k]`, for each `k`."""
    return _compose(_pieces(pivots, -1), permutation_size)


def triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    """Substitution, for real operands. It slices `a`, so the other triangle is never read."""
    side = a.shape[-1]
    if transpose_a:
        a, lower = a.mT, not lower
    axis, across = (_ROWS, _COLUMNS) if left_side else (_COLUMNS, _ROWS)
    forward = lower == left_side
    rest, solved = b, []
    for k in range(side) if forward else reversed(range(side)):
        unknown = _part(rest, 0, 1, axis) if forward else _part(rest, k, k + 1, axis)
        if not unit_diagonal:
            unknown = lax.div(unknown, _block(a, k, k + 1, k, k + 1))
        solved.append(unknown)
        if len(solved) < side:
            spans = {axis: (k + 1, side) if forward else (0, k), across: (k, k + 1)}
            weights = _block(a, *spans[_ROWS], *spans[_COLUMNS])
            rest = _part(rest, 1, None, axis) if forward else _part(rest, 0, k, axis)
            rest = lax.sub(rest, lax.mul(weights, unknown))
    return _join(solved if forward else solved[::-1], axis)


def pick(index: Array, options: Sequence[Array]) -> Array:
    """`options[index]` for each element, with the index clamped as `gather` clamps it."""
    chosen = options[0]
    for number, option in enumerate(options[1:], 1):
        chosen = jnp.where(index >= number, option, chosen)
    return chosen


def sort_by_key(keys: Array, values: Array, *, axis: int) -> tuple[Array, Array]:
    """A stable sort by integer keys: each goes to the place that counts those before it."""
    place = _numbers(keys, axis)
    each_key = _pieces(keys, axis)
    ranks = lax.full_like(keys, 0, np.int32)
    for number, key in enumerate(each_key):
        ranks += jnp.where(place > number, key <= keys, key < keys).astype(np.int32)
    for rank, key, value in zip(_pieces(ranks, axis), each_key, _pieces(values, axis), strict=True):
        keys, values = jnp.where(place == rank, key, keys), jnp.where(place == rank, value, values)
    return keys, values


def _first_largest(column: Array) -> Array:
    """The number of the first row of largest magnitude. A NaN never displaces another row."""
    best, *others = _pieces(lax.abs(column), _ROWS)
    choice = lax.full_like(best, 0, np.int32)
    for number, magnitude in enumerate(others, 1):
        is_larger = magnitude > best
        best = lax.select(is_larger, magnitude, best)
        choice = jnp.where(is_larger, np.int32(number), choice)
    return choice


def _rounded(product: Array) -> Array:
    """The same values, behind a select that keeps them out of a fused multiply-add.

    XLA repeats cheap work in each kernel that needs it, and may contract one copy but not another.
    Near a tie the copies would choose different pivots, and the factors would not fit the
    permutation. Rounding also lets a row cancel its multiple exactly, as it does in LAPACK.
    """
    return lax.select(lax.ne(product, product), lax.full_like(product, np.nan), product)


def _compose(swaps: Sequence[Array], size: int) -> Array:
    """Follows each final row back through the swaps, which takes no indexing."""
    shape = (*swaps[0].shape[:-1], size)
    source = lax.broadcasted_iota(np.int32, shape, len(shape) - 1)
    for k, other in reversed(list(enumerate(swaps))):
        source = jnp.where(source == k, other, jnp.where(source == other, np.int32(k), source))
    return source


def _numbers(array: Array, axis: int) -> Array:
    """0, 1, ... along one axis of `array`, with length one along the others."""
    shape = [1] * array.ndim
    shape[axis] = array.shape[axis]
    return lax.broadcasted_iota(np.int32, shape, axis % array.ndim)


def _part(array: Array, start: int, stop: int | None, axis: int) -> Array:
    stop = array.shape[axis] if stop is None else stop
    if stop - start == array.shape[axis]:
        return array
    return lax.slice_in_dim(array, start, stop, axis=axis % array.ndim)


def _block(array: Array, top: int, bottom: int | None, left: int, right: int | None) -> Array:
    return array[..., top:bottom, left:right]


def _pieces(array: Array, axis: int) -> list[Array]:
    return [_part(array, k, k + 1, axis) for k in range(array.shape[axis])]


def _join(pieces: Sequence[Array], axis: int) -> Array:
    return lax.concatenate(pieces, axis % pieces[0].ndim)
