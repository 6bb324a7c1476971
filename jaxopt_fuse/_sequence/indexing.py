"""Gathers whose backward pass needs no scatter.

JAX transposes a gather into a scatter, which fuses with nothing. Taking one entry transposes
into a select instead, a permutation into its inverse, and a reversal into itself.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_fuse._sequence.padding import (
    count_steps,
    is_mask,
    last_step,
    leading,
    per_row,
    positions,
)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def take_one(x: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    """Take one entry along `axis`, dropping it. `index` has the rank of `x` and is in bounds."""
    return _take(x, index, axis).squeeze(axis)


@take_one.defjvp
def _take_one_jvp(
    axis: int, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    x, index = primals
    return take_one(x, index, axis), _take_by_select(tangents[0], index, axis)


@functools.partial(jax.checkpoint, static_argnums=2, prevent_cse=False)
def _take_by_select(x: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    return jnp.where(positions(x.shape, axis) == index, x, 0).sum(axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def valid_only(x: jax.Array, lengths: jax.Array, axis: int) -> jax.Array:
    """`x` for a reader that selects its padding away, which would load the padding all the same.

    Here padded steps load the row's last valid one, which is in a GPU's cache already.
    """
    last = per_row(last_step(lengths, axis), x.ndim, axis)
    return _take(x, jnp.minimum(positions(x.shape, axis), last), axis)


valid_only.defjvp(lambda axis, primals, tangents: (valid_only(*primals, axis), tangents[0]))


def reverse_rows(x: jax.Array, valid: jax.Array, axis: int) -> jax.Array:
    """Reverse the valid steps of each row among themselves."""
    if is_mask(valid):
        order, places = valid_first(valid, axis)
        source = _take(order, _mirror(places, count_steps(valid, axis), axis), axis)
        return permute_rows(x, source, source, axis)

    def reverse(rows: jax.Array) -> jax.Array:
        return _take(rows, _mirror(positions(rows.shape, axis), valid, axis), axis)

    return _permute(x, reverse, reverse)


def valid_first(mask: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """Return the permutation that moves each row's true steps to its front, and its inverse."""
    step, steps = positions(mask.shape, axis), mask.shape[axis]
    order = lax.sort(jnp.where(mask, step, step + steps), dimension=axis, is_stable=False) % steps
    so_far = jnp.cumsum(mask, axis, dtype=jnp.int32)
    count = per_row(count_steps(mask, axis), 2, axis)
    return order, jnp.where(mask, so_far - 1, count + step - so_far)


def permute_rows(x: jax.Array, source: jax.Array, inverse: jax.Array, axis: int) -> jax.Array:
    """Take each step of each row from its `source`, a permutation laid out like a mask."""
    return _permute(
        x,
        lambda rows: _take(rows, leading(source, rows.ndim), axis),
        lambda rows: _take(rows, leading(inverse, rows.ndim), axis),
    )


def _permute(
    x: jax.Array, move: Callable[[jax.Array], jax.Array], undo: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return move(x)
    # A permutation's transpose is its inverse. Stating it as a solve tells JAX so, and unlike
    # `custom_vjp` keeps forward mode.
    return lax.custom_linear_solve(
        undo, x, lambda _, rows: move(rows), lambda _, rows: undo(rows), symmetric=move is undo
    )


def _mirror(step: jax.Array, lengths: jax.Array, axis: int) -> jax.Array:
    length = per_row(lengths, step.ndim, axis)
    return jnp.where(step < length, length - 1 - step, step)


def _take(x: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    return jnp.take_along_axis(x, index, axis, mode="promise_in_bounds")
