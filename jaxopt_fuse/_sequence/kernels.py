"""The maths of the masked operations, on arguments that are already checked.

Padding is selected away on the way in, so that it reaches no value, and again on the way out,
so that a cotangent at a padded step reaches no gradient.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxopt_fuse._sequence.indexing import reverse_rows, take_one, valid_only
from jaxopt_fuse._sequence.padding import (
    clamp,
    count_steps,
    fill_padding,
    is_mask,
    last_step,
    per_row,
    valid_steps,
)


def _kernel(fun: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Compile `fun` together with the clamp of its lengths, so an eager call is one dispatch."""

    @functools.wraps(fun)
    def clamped(x: jax.Array, valid: jax.Array, axis: int, *extra: Any) -> jax.Array:
        return fun(x, clamp(valid, x.shape[axis]), axis, *extra)

    return jax.jit(clamped, static_argnums=2)


@_kernel
def mask(x: jax.Array, valid: jax.Array, axis: int, value: ArrayLike) -> jax.Array:
    return fill_padding(x, valid, axis, value)


@_kernel
def last(x: jax.Array, valid: jax.Array, axis: int) -> jax.Array:
    if not x.shape[axis]:
        return x.sum(axis, dtype=x.dtype)
    index = per_row(last_step(valid, axis), x.ndim, axis)
    return _zero_empty_rows(take_one(x, index, axis), count_steps(valid, axis))


@_kernel
def reverse(x: jax.Array, valid: jax.Array, axis: int) -> jax.Array:
    return reverse_rows(x, valid, axis) if x.size else x


@_kernel
def total(x: jax.Array, valid: jax.Array, axis: int) -> jax.Array:
    kept = fill_padding(x, valid, axis)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return kept.sum(axis)
    return widen(kept).sum(axis).astype(x.dtype)


@_kernel
def mean(x: jax.Array, valid: jax.Array, axis: int) -> jax.Array:
    x = _inexact(x)
    sums = widen(fill_padding(x, valid, axis)).sum(axis)
    counts = per_row(jnp.maximum(count_steps(valid, axis), 1), sums.ndim, 1)
    return (sums / counts.astype(sums.dtype)).astype(x.dtype)


@_kernel
def maximum(x: jax.Array, valid: jax.Array, axis: int) -> jax.Array:
    return _zero_empty_rows(_valid_max(x, valid, axis), count_steps(valid, axis))


@_kernel
def softmax(x: jax.Array, valid: jax.Array, axis: int) -> jax.Array:
    return _valid_softmax(_for_several_passes(_inexact(x), valid, axis), valid, axis)


@_kernel
def log_softmax(x: jax.Array, valid: jax.Array, axis: int) -> jax.Array:
    x = _for_several_passes(_inexact(x), valid, axis)
    largest = jnp.expand_dims(_valid_max(lax.stop_gradient(x), valid, axis), axis)
    shifted = fill_padding(widen(x) - widen(largest), valid, axis, -jnp.inf)
    is_empty = per_row(count_steps(valid, axis) == 0, x.ndim, axis)
    sums = jnp.exp(shifted).sum(axis, keepdims=True) + is_empty.astype(shifted.dtype)
    # Without the barrier, XLA takes the logarithm again for every step.
    normaliser = lax.optimization_barrier(jnp.log(sums))
    return fill_padding((shifted - normaliser).astype(x.dtype), valid, axis, -jnp.inf)


@_kernel
def cross_entropy(logits: jax.Array, valid: jax.Array, axis: int, labels: jax.Array) -> jax.Array:
    if labels.dtype.itemsize < 4:  # the vocabulary size may not fit the dtype
        labels = labels.astype(jnp.int32)
    known = (labels >= 0) & (labels < logits.shape[-1])
    index = jnp.where(known, labels, 0).astype(jnp.int32)[..., None]
    chosen = fill_padding(widen(take_one(logits, index, logits.ndim - 1)), valid, axis)
    losses = jax.nn.logsumexp(widen(fill_padding(logits, valid, axis)), axis=-1) - chosen
    tokens = count_steps(valid, axis).sum().astype(losses.dtype) * math.prod(labels.shape[2:])
    loss = fill_padding(losses, valid, axis).sum() / jnp.maximum(tokens, 1)
    # 0 / 0 rather than a NaN constant, which `jax_debug_nans` would report for good labels too.
    all_known = fill_padding(known, valid, axis, True).all().astype(loss.dtype)
    return loss * (all_known / all_known)


def widen(x: jax.Array) -> jax.Array:
    """Cast `x` to the dtype its sums accumulate in: inexact, and at least float32."""
    x = _inexact(x)
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def _inexact(x: jax.Array) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return x.astype(jnp.float64 if x.dtype.itemsize == 8 else jnp.float32)


def _for_several_passes(x: jax.Array, valid: jax.Array, axis: int) -> jax.Array:
    """`x`, with padding that a GPU does not load."""
    may_be_empty = any(jax.export.is_symbolic_dim(size) or size == 0 for size in x.shape)
    if is_mask(valid) or may_be_empty or not jax.typeof(x).sharding.mesh.empty:
        return x
    return lax.platform_dependent(x, cuda=lambda x: valid_only(x, valid, axis), default=lambda x: x)


def _zero_empty_rows(rows: jax.Array, counts: jax.Array) -> jax.Array:
    return fill_padding(rows[None], counts, 0)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _valid_softmax(x: jax.Array, valid: jax.Array, axis: int) -> jax.Array:
    # An empty row is filled with zeros, because a softmax of nothing but -inf is NaN.
    absent = per_row(jnp.where(count_steps(valid, axis) > 0, -jnp.inf, 0.0), x.ndim, axis)
    scores = fill_padding(widen(x), valid, axis, absent)
    return fill_padding(jax.nn.softmax(scores, axis).astype(x.dtype), valid, axis)


@_valid_softmax.defjvp
def _valid_softmax_jvp(
    axis: int, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """Work from the result, so that the backward pass keeps no float32 exponentials."""
    x, valid = primals
    weights = _valid_softmax(x, valid, axis)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def push_forward(tangent: jax.Array) -> jax.Array:
        wide, tangent = widen(weights), widen(fill_padding(tangent, valid, axis))
        centred = tangent - (wide * tangent).sum(axis, keepdims=True)
        return fill_padding((wide * centred).astype(x.dtype), valid, axis)

    return weights, push_forward(tangents[0])


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _valid_max(x: jax.Array, valid: jax.Array, axis: int) -> jax.Array:
    lowest = _lowest(x.dtype)
    return fill_padding(x, valid, axis, lowest).max(axis, initial=lowest)


@_valid_max.defjvp
def _valid_max_jvp(
    axis: int, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """Share the tangent among valid ties only: padding ties with a maximum of -inf."""
    x, valid = primals
    largest = _valid_max(x, valid, axis)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def mean_over_ties(tangent: jax.Array) -> jax.Array:
        ties = valid_steps(valid, x.shape, axis) & (x == jnp.expand_dims(largest, axis))
        sums = widen(jnp.where(ties, tangent, 0)).sum(axis)
        return (sums / jnp.maximum(ties.sum(axis, dtype=sums.dtype), 1)).astype(x.dtype)

    return largest, mean_over_ties(tangents[0])


def _lowest(dtype: Any) -> ArrayLike:
    if dtype == jnp.bool_:
        return False
    if jnp.issubdtype(dtype, jnp.integer):
        return dtype.type(jnp.iinfo(dtype).min)
    infinity = dtype.type(-jnp.inf)
    return infinity if infinity < 0 else jnp.finfo(dtype).min  # some float8 types have none
