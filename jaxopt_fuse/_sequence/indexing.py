"""Gathers whose backward pass needs no scatter.

JAX transposes a gather into a scatter, which fuses with nothing. Taking one entry transposes
into a select instead, and a reversal is its own transpose.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_fuse._sequence.lengths import per_row, positions


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def take_one(x: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    """Take one entry along `axis`, dropping it. `index` has the rank of `x` and is in bounds."""
    return jnp.take_along_axis(x, index, axis, mode="promise_in_bounds").squeeze(axis)


@take_one.defjvp
def _take_one_jvp(
    axis: int, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    x, index = primals
    return take_one(x, index, axis), _take_by_select(tangents[0], index, axis)


@functools.partial(jax.checkpoint, static_argnums=2, prevent_cse=False)
def _take_by_select(x: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    return jnp.where(positions(x.shape, axis) == index, x, 0).sum(axis)


def reverse_rows(x: jax.Array, lengths: jax.Array, axis: int) -> jax.Array:
    """Reverse the valid steps of each row, given int32 `lengths` within `[0, T]`."""

    def reverse(rows: jax.Array) -> jax.Array:
        step, length = positions(rows.shape, axis), per_row(lengths, rows.ndim, axis)
        source = jnp.where(step < length, length - 1 - step, step)
        return jnp.take_along_axis(rows, source, axis, mode="promise_in_bounds")

    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return reverse(x)
    # A reversal is symmetric and its own inverse. Stating it as a solve tells JAX both, and
    # unlike `custom_vjp` keeps forward mode.
    return lax.custom_linear_solve(reverse, x, lambda _, rows: reverse(rows), symmetric=True)
